"""Descriptors of tensor products of irreps. The operands are "weight" (if there are any), "x", "y" and "output"."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stp import limits
from stp.descriptors import couplings
from stp.descriptors.assembly import COMPONENT_MODES, Blocks, Path, Piece, assemble, choose_layouts
from stp.descriptors.coefficients import clebsch_gordan
from stp.descriptors.instructions import CONNECTIONS, Coupling, Instruction, normalize_instructions
from stp.descriptors.irreps import Irreps, IrrepsLike
from stp.polynomial import Descriptor

type Degrees = tuple[int, int, int]
type Coefficients = Mapping[Degrees, NDArray[np.float64]]


def tensor_product(
    irreps_in1: IrrepsLike,
    irreps_in2: IrrepsLike,
    irreps_out: IrrepsLike,
    instructions: Iterable[Sequence[Any]],
    *,
    in1_var: Iterable[float] | None = None,
    in2_var: Iterable[float] | None = None,
    out_var: Iterable[float] | None = None,
    irrep_normalization: str | None = None,
    path_normalization: str | None = None,
    coefficients: Coefficients | None = None,
    layout: str = "mul_ir",
    layout_in1: str | None = None,
    layout_in2: str | None = None,
    layout_out: str | None = None,
) -> Descriptor:
    """e3nn's general product, with instructions `(i_in1, i_in2, i_out, mode, has_weight[, path_weight[, solution]])`.

    `solution` picks among several independent couplings, which O(3) and SO(3) do not have.
    `coefficients` replaces the Clebsch-Gordan arrays of some triples of degrees.
    """
    coupling = Coupling(Irreps(irreps_in1), Irreps(irreps_in2), Irreps(irreps_out), list(instructions))
    normalized = normalize_instructions(coupling, in1_var, in2_var, out_var, irrep_normalization, path_normalization)
    layouts = choose_layouts(layout, layout_in1=layout_in1, layout_in2=layout_in2, layout_out=layout_out)
    return describe_product(coupling, normalized, layouts, coefficients or {})


def fully_connected_tensor_product(
    irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, irreps_out: IrrepsLike, **options: Any
) -> Descriptor:
    """output[w] = sum over u, v of weight[u, v, w] x[u] (x) y[v]. The options are `tensor_product`'s."""
    return tensor_product(*couplings.fully_connected(irreps_in1, irreps_in2, irreps_out), **options)


def channelwise_tensor_product(
    irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, filter_ir_out: IrrepsLike | None = None, **options: Any
) -> Descriptor:
    """output[u] = sum over v of weight[u, v] x[u] (x) y[v]. The options are `tensor_product`'s."""
    return tensor_product(*couplings.channelwise(irreps_in1, irreps_in2, filter_ir_out), **options)


def full_tensor_product(
    irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, filter_ir_out: IrrepsLike | None = None, **options: Any
) -> Descriptor:
    """output[u, v] = x[u] (x) y[v]. The options are `tensor_product`'s."""
    return tensor_product(*couplings.full(irreps_in1, irreps_in2, filter_ir_out), **options)


def elementwise_tensor_product(
    irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, filter_ir_out: IrrepsLike | None = None, **options: Any
) -> Descriptor:
    """output[u] = x[u] (x) y[u]. The options are `tensor_product`'s."""
    return tensor_product(*couplings.elementwise(irreps_in1, irreps_in2, filter_ir_out), **options)


def describe_product(
    coupling: Coupling, instructions: Sequence[Instruction], layouts: Sequence[str], coefficients: Coefficients
) -> Descriptor:
    """The descriptor of instructions that are already checked and normalised."""
    weight = Blocks.of_sizes("weight", (math.prod(ins.path_shape) for ins in instructions if ins.has_weight))
    x, y, output = map(Blocks.of_irreps, ("x", "y", "output"), coupling[:3], layouts)

    def paths() -> Iterator[Path]:
        weight_blocks = itertools.count()
        arrangements: dict[tuple[int, str], dict[Piece, int]] = defaultdict(dict)
        for ins in instructions:
            weight_block = next(weight_blocks) if ins.has_weight else -1
            if 0 in ins.path_shape:
                continue
            modes, extents = CONNECTIONS[ins.connection_mode], coupling.extents(*ins[:3])
            array = ins.path_weight * path_coefficients(coupling, ins, coefficients)
            roles = [
                (weight, weight_block, modes.weight, ""),
                (x, ins.i_in1, modes.x, "i"),
                (y, ins.i_in2, modes.y, "j"),
                (output, ins.i_out, modes.output, "k"),
            ][0 if ins.has_weight else 1 :]
            if "q" in modes.weight:
                yield from _pair_paths(roles, extents, array)
            else:
                pieces = tuple(b.whole(n, {m: extents[m] for m in channels}, c) for b, n, channels, c in roles)
                # `uvuv` may arrange one output block as 2 x 3 for one path and as 3 x 2 for another.
                seen = arrangements[ins.i_out, pieces[-1].modes]
                yield Path(pieces, COMPONENT_MODES, array, seen.setdefault(pieces[-1], len(seen)))

    return assemble([weight, x, y] if weight.size else [x, y], output, paths())


def path_coefficients(coupling: Coupling, ins: Instruction, replacements: Coefficients) -> NDArray[np.float64]:
    if replacements:
        return coefficient_array(coupling.degrees(ins), replacements)
    return coupling.irreps_out.group.coefficients(*coupling.irreps(ins), ins.solution)


def coefficient_array(degrees: Degrees, replacements: Coefficients) -> NDArray[np.float64]:
    standard = clebsch_gordan(*degrees)
    array = np.asarray(replacements.get(degrees, standard))
    if array.shape != standard.shape:
        raise ValueError(f"the coefficients of degrees {degrees} need shape {standard.shape}, got {array.shape}")
    return array


def _pair_paths(
    roles: Sequence[tuple[Blocks, int, str, str]], extents: Mapping[str, int], array: NDArray[np.float64]
) -> Iterator[Path]:
    """The paths of a sum over u < v. For one u, the channels v > u and their pairs q are two runs of equal length."""
    mul = extents["u"]
    # In `ir_mul` a run of channels is contiguous within one component only, so each component gets its own paths.
    apart = [c for blocks, _, channels, c in roles if blocks.layout == "ir_mul" and channels != "w"]
    kept = "".join(c for c in COMPONENT_MODES if c not in apart)
    ranges: list[Sequence[Any]] = [
        range(n) if c in apart else [slice(None)] for c, n in zip(COMPONENT_MODES, array.shape, strict=True)
    ]
    parts = [(dict(zip(COMPONENT_MODES, at, strict=True)), array[at]) for at in itertools.product(*ranges)]
    parts = [(at, part) for at, part in parts if part.any()]

    def run(role: tuple[Blocks, int, str, str], u: int, at: Mapping[str, Any]) -> Piece:
        blocks, block, channels, component = role
        if channels == "w":
            return blocks.whole(block, {"w": extents["w"]}, component)
        pairs_before, later = u * (2 * mul - u - 1) // 2, mul - u - 1
        first, shape = {
            "u": (u, {"u": 1}),
            "v": (u + 1, {"v": later}),
            "q": (pairs_before, {"v": later}),
            "qw": (pairs_before * extents["w"], {"v": later, "w": extents["w"]}),
        }[channels]
        width, components = blocks.shapes[block]
        if component in apart:
            return blocks.whole(block, shape)._replace(offset=at[component] * width + first)
        return blocks.whole(block, shape, component)._replace(offset=first * components)

    limits.OPERATIONS.check(mul - 1)
    limits.PATHS.check((mul - 1) * len(parts))
    for u, (at, part) in itertools.product(range(mul - 1), parts):
        yield Path(tuple(run(role, u, at) for role in roles), kept, part, ("pairs", u))
