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
INVERSE_NORM, INVERTED_VECTOR, UNIT_VECTOR = 3, 4, 7  # the columns of 1 / |x|, x / |x|^2 and x / |x|, after those of x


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
    """The factors of a harmonic of unit norm. Degree 1 is the vector itself, unless that is normalised."""
    return (l * l - 1 + m + UNIT_VECTOR * normalize,) if l else ()


@functools.cache
def _features(lmax: int, normalize: bool) -> tuple[Feature, ...]:
    features = _norm_features() if normalize and lmax else []
    for l in range(1 if normalize else 2, lmax + 1):
        for m in range(2 * l + 1):
            value = tuple(
                (c, _columns(1, axis, normalize) + _columns(l - 1, below, normalize))
                for (below, axis), c in sparse(_raising(l)[:, :, m])
            )
            slopes = tuple((_slope_on_sphere if normalize else _slope)(l, m, axis) for axis in AXES)
            features.append(Feature(value if l > 1 else ((1.0, (m, INVERSE_NORM)),), slopes))
    return tuple(features)


def _norm_features() -> list[Feature]:
    slopes = tuple(((-1.0, (INVERSE_NORM, INVERTED_VECTOR + axis)),) for axis in AXES)
    features = [Feature(tuple((1.0, (axis, axis)) for axis in AXES), slopes, inverse_root=True)]
    for own in AXES:
        diagonal = ((1.0, (INVERSE_NORM, INVERSE_NORM)),)
        by_axis = (
            ((-2.0, (INVERTED_VECTOR + own, INVERTED_VECTOR + axis)), *diagonal * (axis == own)) for axis in AXES
        )
        features.append(Feature(((1.0, (own, INVERSE_NORM, INVERSE_NORM)),), tuple(by_axis)))
    return features


def _slope(l: int, m: int, axis: int) -> Polynomial:
    return tuple((l * c, _columns(l - 1, below, False)) for (below,), c in sparse(_raising(l)[:, axis, m]))


def _slope_on_sphere(l: int, m: int, axis: int) -> Polynomial:
    """`cross(L Y, x / |x|^2)`, with the angular momentum L. Taking the radial part off `_slope` would cancel."""
    coupling = clebsch_gordan(l, 1, l)
    momentum = coupling * l / coupling[0, 1, -1]  # about the polar axis, it turns sin(l a) into l cos(l a)
    following, last = (axis + 1) % 3, (axis + 2) % 3
    return tuple(
        (sign * c, (INVERTED_VECTOR + arm, *_columns(l, other, True)))
        for sign, turn, arm in ((1, following, last), (-1, last, following))
        for (other,), c in sparse(momentum[m, turn])
    )


@functools.cache
def _raising(l: int) -> NDArray[np.float64]:
    """`Y[l, k] = sum of raising[i, j, k] * Y[l - 1, i] * x[j]`, for harmonics that are 1 at m = 0 on the polar axis."""
    coupling = clebsch_gordan(l - 1, 1, l)
    return coupling * math.copysign(math.sqrt((2 * l + 1) * (2 * l - 1) / l), coupling[l - 1, 1, l])
