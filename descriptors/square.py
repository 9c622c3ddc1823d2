"""The product of irreps with themselves. The operands are "weight" (if there are any), "x" and "output"."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from stp import limits
from stp.descriptors import couplings
from stp.descriptors.assembly import choose_layouts
from stp.descriptors.instructions import Coupling, choose_irrep_normalization, irrep_weight
from stp.descriptors.irreps import Irrep, Irreps, IrrepsLike
from stp.descriptors.products import tensor_product
from stp.polynomial import Descriptor, SegmentedPolynomial, as_polynomial

_WEIGHTED = {"uvuv": "uvw", "uvu<v": "u<vw", "uuu": "uuw"}


class _Product(NamedTuple):
    """`mul` distinct products of two blocks' channels, coupled to one irrep."""

    i: int
    j: int
    mul: int
    ir: Irrep
    mode: str
    path_weight: float


def tensor_square(
    irreps_in: IrrepsLike,
    irreps_out: IrrepsLike | None = None,
    filter_ir_out: IrrepsLike | None = None,
    irrep_normalization: str | None = None,
    **options: Any,
) -> Descriptor:
    """e3nn's `TensorSquare`: every distinct product of two channels, mixed by weights if `irreps_out` is given.

    The options are `tensor_product`'s, with one `layout_in`.
    """
    coupling = square_coupling(irreps_in, irreps_out, filter_ir_out, irrep_normalization)
    return join_inputs(tensor_product(*coupling, **product_options(**options)))


def square_coupling(
    irreps_in: IrrepsLike,
    irreps_out: IrrepsLike | None,
    filter_ir_out: IrrepsLike | None,
    irrep_normalization: str | None,
) -> Coupling:
    """The square as a product of two inputs. The path weights already normalise the irreps."""
    if irreps_out is not None and filter_ir_out is not None:
        raise ValueError("give irreps_out for a square with weights or filter_ir_out for one without, but not both")
    normalization = choose_irrep_normalization(irrep_normalization)
    source = Irreps(irreps_in).simplify()
    limits.PATHS.check(math.comb(len(source) + 1, 2))
    products = list(_products(source, normalization))
    if irreps_out is None:
        kept = {block.ir for block in couplings.full(source, source, filter_ir_out).irreps_out}
        products = [product for product in products if product.ir in kept]
        target, place, _ = Irreps((product.mul, product.ir) for product in products).sort()
        instructions = [(p.i, p.j, k, p.mode, False, p.path_weight) for p, k in zip(products, place, strict=True)]
    else:
        target = Irreps(irreps_out).simplify()
        instructions = [
            (p.i, p.j, k, _WEIGHTED[p.mode], True, p.path_weight)
            for p in products
            for k, block in enumerate(target)
            if block.ir == p.ir
        ]
        instructions.sort(key=lambda instruction: instruction[:3])
    return Coupling(source, source, target, instructions)


def product_options(*, layout: str = "mul_ir", layout_in: str | None = None, **options: Any) -> dict[str, Any]:
    """A square's options as those of the product of `square_coupling`."""
    if given := sorted(options.keys() & {"layout_in1", "layout_in2"}):
        raise TypeError(f"a tensor square has one input, so it takes layout_in, but got {given[0]}")
    (own,) = choose_layouts(layout, layout_in=layout_in)
    return dict(irrep_normalization="none", layout=layout, layout_in1=own, layout_in2=own, **options)


def join_inputs(product: Descriptor) -> SegmentedPolynomial:
    """The polynomial that reads its last input wherever the product reads either of its last two."""
    polynomial = as_polynomial(product)
    last = len(polynomial.inputs) - 2
    operations = [(found, [min(n, last) for n in inputs], output) for found, inputs, output in polynomial.operations]
    return SegmentedPolynomial(polynomial.inputs[:-1], polynomial.outputs, operations)


def _products(irreps: Irreps, normalization: str) -> Iterator[_Product]:
    for (i, x), (j, y) in itertools.combinations_with_replacement(enumerate(irreps), 2):
        for ir in x.ir * y.ir:
            independent = irrep_weight(x.ir, y.ir, ir, normalization)
            if i != j:
                yield _Product(i, j, x.mul * y.mul, ir, "uvuv", independent)
                continue
            if x.mul > 1:
                yield _Product(i, i, x.mul * (x.mul - 1) // 2, ir, "uvu<v", independent)
            if ir.l % 2 == 0:  # odd degrees are antisymmetric, so they vanish between a channel and itself
                yield _Product(i, i, x.mul, ir, "uuu", _diagonal_weight(x.ir.dim, ir, normalization))


def _diagonal_weight(dim: int, ir: Irrep, normalization: str) -> float:
    """A channel is not independent of itself: these come from the fourth moments of a Gaussian or a unit vector."""
    if ir.l == 0:
        return {"component": 1 / (dim + 2), "norm": dim, "none": 1}[normalization]
    return {"component": ir.dim / 2, "norm": dim * (dim + 2) / 2, "none": 1}[normalization]
