"""Real spherical harmonics by coupling each degree with the vector to make the next. Unlike monomials, it is stable."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stp.descriptors.assembly import Blocks
from stp.descriptors.coefficients import clebsch_gordan
from stp.descriptors.harmonics import harmonic_scale
from stp.descriptors.irreps import Irreps
from stp.ir import Access, Buffer, Feature, Polynomial, Program, Term, sparse
from stp.lower import Recurrence
from stp.operand import Operand

AXES = range(3)
INVERSE_NORM = 3  # the column after the vector's


@dataclass(frozen=True)
class HarmonicRecurrence(Recurrence):
    irreps_in: Irreps
    irreps_out: Irreps
    normalize: bool
    normalization: str
    layout: str

    @property
    def inputs(self) -> tuple[Operand, ...]:  # type: ignore[override]
        return (Blocks.of_irreps("x", self.irreps_in, self.layout).operand(),)

    @property
    def outputs(self) -> tuple[Operand, ...]:  # type: ignore[override]
        return (Blocks.of_irreps("output", self.irreps_out, self.layout).operand(),)

    def program(self) -> Program:
        terms = []
        for (mul, ir), columns in zip(self.irreps_out, self.irreps_out.slices(), strict=True):
            channel, component = (1, mul) if self.layout == "ir_mul" else (ir.dim, 1)
            coefficients = (((), harmonic_scale(ir.l, self.normalization)),)
            for m in range(ir.dim):
                factors = tuple(Access(0, column, (0,)) for column in _columns(ir.l, m, self.normalize))
                terms.append(Term(Access(0, columns.start + m * component, (channel,)), factors, (mul,), coefficients))
        features = _features(max((ir.l for _, ir in self.irreps_out), default=0), self.normalize)
        return Program((Buffer(3, features=features),), (Buffer(self.irreps_out.dim),), tuple(terms))


def _columns(l: int, m: int, normalize: bool) -> tuple[int, ...]:
    """The factors of a harmonic of unit norm. Degree 1 is the vector itself, or follows its inverse norm."""
    return (l * l + m - 1 + (INVERSE_NORM + 1) * normalize,) if l else ()


@functools.cache
def _features(lmax: int, normalize: bool) -> tuple[Feature, ...]:
    def column(l: int, m: int) -> tuple[int, ...]:
        return _columns(l, m, normalize)

    def slope(l: int, m: int, axis: int) -> Polynomial:
        solid = tuple((l * c, column(l - 1, below)) for (below,), c in sparse(_raising(l)[:, axis, m]))
        if not normalize:
            return solid
        # Only the part across the radius remains, and it shrinks with the distance.
        across = (*solid, (-float(l), column(1, axis) + column(l, m)))
        return tuple((c, (INVERSE_NORM, *columns)) for c, columns in across)

    features: list[Feature] = []
    if normalize and lmax:
        slopes = tuple(((-1.0, (INVERSE_NORM, INVERSE_NORM, *column(1, axis))),) for axis in AXES)
        features.append(Feature(tuple((1.0, (axis, axis)) for axis in AXES), slopes, inverse_root=True))
    for l in range(1 if normalize else 2, lmax + 1):
        for m in range(2 * l + 1):
            entries = sparse(_raising(l)[:, :, m])
            value = tuple((c, column(1, axis) + column(l - 1, below)) for (below, axis), c in entries)
            value = value if l > 1 else ((1.0, (m, INVERSE_NORM)),)
            features.append(Feature(value, tuple(slope(l, m, axis) for axis in AXES)))
    return tuple(features)


@functools.cache
def _raising(l: int) -> NDArray[np.float64]:
    """`Y[l, k] = sum of raising[i, j, k] * Y[l - 1, i] * x[j]`, for harmonics that are 1 at m = 0 on the polar axis."""
    coupling = clebsch_gordan(l - 1, 1, l)
    return coupling * math.copysign(math.sqrt((2 * l + 1) * (2 * l - 1) / l), coupling[l - 1, 1, l])
