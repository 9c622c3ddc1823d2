"""MACE's symmetric contraction: a weighted sum of the equivariant polynomials of each channel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stp import checks, limits
from stp.descriptors.assembly import Blocks, Path, assemble, choose_layouts
from stp.descriptors.irreps import Irreps, IrrepsLike, common_group
from stp.descriptors.symmetric import Array, Form, symmetric_basis, symmetrized
from stp.operand import LAYOUTS
from stp.polynomial import Descriptor

MAX_CONTRACTION_DEGREE = 4
STACKED = "stacked"  # [channels, the components of all blocks]

_FACTOR_MODES = "ijlm"
_EQUIVARIANT = 1e-5  # leaves room for coefficients that were once float32


def symmetric_contraction(
    irreps_in: IrrepsLike,
    irreps_out: IrrepsLike,
    degree: int | Iterable[int],
    *,
    layout: str = "mul_ir",
    layout_in: str | None = None,
    layout_out: str | None = None,
) -> Descriptor:
    """output[u] = sum over b of weight[b, u] P_b(x[u]), for a basis P of the polynomials of degree 1 to `degree`.

    A list gives exactly those degrees. `layout_in="stacked"` takes x as [channels, components of all blocks].

    >>> symmetric_contraction("8x0e+8x1o", "8x0e", 2)
    <SegmentedPolynomial: sizes (24, 32) -> (8,), 2 operations>
    """
    return Contraction.of(irreps_in, irreps_out, degree, layout, layout_in, layout_out).descriptor()


@dataclass(frozen=True)
class Contraction:
    """The checked arguments of a symmetric contraction."""

    source: Irreps
    target: Irreps
    degrees: tuple[int, ...]
    channels: int
    layout_in: str
    layout_out: str

    @staticmethod
    def of(
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike,
        degree: int | Iterable[int],
        layout: str,
        layout_in: str | None,
        layout_out: str | None,
    ) -> Contraction:
        source, target = (Irreps(irreps).remove_zero_multiplicities() for irreps in (irreps_in, irreps_out))
        common_group(irreps_in=source, irreps_out=target)
        if len(channels := {block.mul for block in source + target}) > 1:
            raise ValueError(
                f"a symmetric contraction needs one multiplicity in all blocks, but got '{source}' -> '{target}'"
            )
        common, layout_out = choose_layouts(layout, layout_in=None, layout_out=layout_out)
        layout_in = common if layout_in is None else checks.choose("layout_in", layout_in, (*LAYOUTS, STACKED))
        return Contraction(source, target, _degrees(degree), max(channels, default=0), layout_in, layout_out)

    @cached_property
    def basis(self) -> list[Form]:
        return symmetric_basis([ir for _, ir in self.source], [ir for _, ir in self.target], self.degrees)

    @property
    def components(self) -> int:
        """How many numbers one channel of the input has."""
        return sum(ir.dim for _, ir in self.source)

    def descriptor(self) -> Descriptor:
        weight = Blocks.of_sizes("weight", [self.channels] * len(self.basis))
        output = Blocks.of_irreps("output", self.target, self.layout_out)
        if stacked := self.layout_in == STACKED:
            x = Blocks("x", ((self.channels, self.components),))
            limits.COEFFICIENTS.check(sum(math.prod(self._stacked_shape(form)) for form in self.basis))
        else:
            x = Blocks.of_irreps("x", self.source, self.layout_in)

        def paths() -> Iterator[Path]:
            channels = {"u": self.channels}
            for number, form in enumerate(self.basis):
                modes = _FACTOR_MODES[: len(form.factors)]
                factors = (x.whole(0 if stacked else n, channels, m) for n, m in zip(form.factors, modes, strict=True))
                pieces = (weight.whole(number, channels), *factors, output.whole(form.output, channels, "k"))
                yield Path(pieces, modes + "k", self._stacked(form) if stacked else form.coefficients)

        return assemble([weight, x], output, paths())

    def coordinates(self, polynomials: Array, output: int, name: str) -> Array:
        """Write polynomials of one degree in the basis, as a column each.

        They have an axis over a channel's components for each factor, one for block `output`, and one that lists them.
        """
        degree, count = polynomials.ndim - 2, polynomials.shape[-1]
        numbers = [n for n, form in enumerate(self.basis) if (form.output, len(form.factors)) == (output, degree)]
        rest = symmetrized(polynomials, [0] * degree).reshape(-1, count)
        forms = np.zeros((len(rest), len(numbers)))
        for column, number in enumerate(numbers):
            forms[:, column] = symmetrized(self._stacked(self.basis[number]), [0] * degree).ravel()
        used, found = forms.any(axis=1), np.zeros((len(self.basis), count))
        found[numbers] = np.linalg.lstsq(forms[used], rest[used], rcond=None)[0]
        rest[used] -= forms[used] @ found[numbers]
        if not (error := np.abs(rest).max(initial=0)) <= _EQUIVARIANT * np.abs(polynomials).max(initial=0):
            raise ValueError(
                f"{name} must be equivariant from '{self.source}' to {self.target[output].ir}, "
                f"but is off by {error:.1e}"
            )
        return found

    def _stacked_shape(self, form: Form) -> tuple[int, ...]:
        return (self.components,) * len(form.factors) + form.coefficients.shape[-1:]

    def _stacked(self, form: Form) -> Array:
        """The coefficients over the components of all blocks."""
        ends = list(itertools.accumulate((ir.dim for _, ir in self.source), initial=0))
        array = np.zeros(self._stacked_shape(form))
        array[tuple(slice(ends[block], ends[block + 1]) for block in form.factors)] = form.coefficients
        return array


def _degrees(degree: int | Iterable[int]) -> tuple[int, ...]:
    listed = isinstance(degree, Iterable) and not isinstance(degree, str)
    given = sorted(checks.integer(n, "degree") for n in (checks.sequence(degree, "degree") if listed else [degree]))
    if not given or len(set(given)) < len(given) or not 1 <= given[0] <= given[-1] <= MAX_CONTRACTION_DEGREE:
        raise ValueError(
            f"degree must be from 1 to {MAX_CONTRACTION_DEGREE}, or a list of such degrees with none repeated, "
            f"but is {checks.brief(degree)}"
        )
    return tuple(given if listed else range(1, given[0] + 1))
