"""A minimal basis of the equivariant polynomials of one channel. It gives saved weights their meaning."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stp.descriptors.coefficients import clebsch_gordan
from stp.descriptors.groups import O3
from stp.descriptors.irreps import Irrep
from stp.limits import Limit
from stp.merging import sort_factors

Array = NDArray[np.float64]
Monomial = tuple[int, ...]

CHOICES = Limit("choices of input blocks and an output block in a symmetric contraction", 20_000)
COUPLED = Limit("entries in the couplings of a symmetric contraction", 2**25)

# Each lies in a wide gap between rounding and true values, so the basis is the same on every machine.
_INDEPENDENT = 1e-7  # the part of a coupling of norm one that earlier ones do not span
_ZERO = 1e-11  # a coefficient of a form of norm one
_EQUAL = 1e-9  # the relative difference of two ratios of coefficients


class Form(NamedTuple):
    """A homogeneous polynomial of some input blocks, whose value is one output block.

    `coefficients` has an axis for each factor, then one for the output. A monomial has one entry, with sorted factors.
    """

    factors: tuple[int, ...]
    output: int
    coefficients: Array


def symmetric_basis(source: Sequence[Irrep], target: Sequence[Irrep], degrees: Sequence[int]) -> list[Form]:
    """The basis by output block, degree, factors and coupling.

    For standard normal inputs, the squares of the forms of one output component have a mean that adds up to one.
    """
    CHOICES.check(len(target) * sum(math.comb(len(source) + degree - 1, degree) for degree in degrees))
    choices = [
        (factors, tuple(source[block] for block in factors), output)
        for output in range(len(target))
        for degree in degrees
        for factors in itertools.combinations_with_replacement(range(len(source)), degree)
    ]
    entries = 0
    for _, irreps, output in choices:
        for _ in _chains(irreps, target[output]):
            entries += math.prod(ir.dim for ir in (*irreps, target[output]))
            COUPLED.check(entries)

    forms = [
        Form(factors, output, coefficients)
        for factors, irreps, output in choices
        for coefficients in _forms(irreps, tuple(map(factors.index, factors)), target[output])
    ]
    counts = Counter(form.output for form in forms)
    return [form._replace(coefficients=form.coefficients / math.sqrt(counts[form.output])) for form in forms]


def symmetrized(array: Array, blocks: Sequence[int]) -> Array:
    """The mean over all orders of those leading axes that stand for the same block."""
    axes = range(len(blocks))
    orders = [order for order in itertools.permutations(axes) if [blocks[axis] for axis in order] == list(blocks)]
    total = np.zeros(array.shape)
    for order in orders:
        total += array.transpose(*order, *range(len(blocks), array.ndim))
    return total / len(orders)


@functools.lru_cache(maxsize=256)
def _forms(irreps: tuple[Irrep, ...], blocks: tuple[int, ...], output: Irrep) -> list[Array]:
    """The forms of one choice of factors, each with a mean square of one. Other choices have other monomials."""
    kept: list[Array] = []
    for chain in _chains(irreps, output):
        rest = symmetrized(_coupled(irreps, chain), blocks)
        for earlier in kept * 2:  # the second round removes the first one's rounding
            rest -= (rest * earlier).sum() * earlier
        if np.square(rest).sum() > _INDEPENDENT**2:
            kept.append(_unit(rest))
    if not kept:
        return []
    equal = [[[axis] for axis, other in enumerate(blocks) if other == block] for block in set(blocks)]
    forms = np.array([_unit(sort_factors(symmetric, equal)) for symmetric in kept])
    used = forms.any(axis=0)
    forms[:, used] = _sparsified(forms[:, used])
    return [form / math.sqrt(_mean_square(form[..., 0], blocks)) for form in forms]


def _sparsified(rows: Array) -> Array:
    """Subtract from one row a multiple of another, for as long as that removes terms. Terms are what kernels cost."""
    while True:
        before = np.count_nonzero(rows)
        for changed, other in itertools.permutations(range(len(rows)), 2):
            if (both := (rows[changed] != 0) & (rows[other] != 0)).any():
                trial = _unit(rows[changed] - _commonest(rows[changed, both] / rows[other, both]) * rows[other])
                if np.count_nonzero(trial) < np.count_nonzero(rows[changed]):
                    rows[changed] = trial
        if np.count_nonzero(rows) == before:
            return rows


def _commonest(values: Array) -> float:
    """The first of those that occur most often."""
    ordered, margin = np.sort(values), _EQUAL * np.abs(values)
    return values[np.argmax(ordered.searchsorted(values + margin) - ordered.searchsorted(values - margin))]


def _unit(array: Array) -> Array:
    scaled = array / math.sqrt(np.square(array).sum())
    return np.where(np.abs(scaled) > _ZERO, scaled, 0.0)


def _chains(irreps: Sequence[Irrep], output: Irrep) -> Iterator[tuple[int, ...]]:
    """The degrees of the product of the first factor, the first two, and so on up to the output, in sorted order."""

    def extended(chain: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        rest = [ir.l for ir in irreps[len(chain) :]]
        sides = [chain[-1], *rest, output.l]
        if 2 * max(sides) > sum(sides):  # they close no polygon
            return
        if not rest:
            yield chain
            return
        for l in range(abs(chain[-1] - rest[0]), chain[-1] + rest[0] + 1):
            yield from extended((*chain, l))

    if output.group is O3 and math.prod(ir.p for ir in irreps) != output.p:
        return iter(())
    return extended((irreps[0].l,))


def _coupled(irreps: Sequence[Irrep], chain: Sequence[int]) -> Array:
    """The factors coupled one by one from the left, with norm one."""
    array = np.eye(irreps[0].dim)
    for ir, (before, after) in zip(irreps[1:], itertools.pairwise(chain), strict=True):
        array = np.einsum("...a,abc->...bc", array, clebsch_gordan(before, ir.l, after))
    return _unit(array)


def _mean_square(coefficients: Array, blocks: Sequence[int]) -> float:
    """For standard normal variables, by writing the polynomial in Hermite's, which are orthogonal."""
    hermite: dict[Monomial, float] = defaultdict(float)
    for position in np.argwhere(coefficients).tolist():
        variables = tuple(at * len(blocks) + block for at, block in zip(position, blocks, strict=True))
        for left in _unpaired(variables):
            hermite[left] += coefficients[tuple(position)]
    return sum(value**2 * math.prod(map(math.factorial, Counter(left).values())) for left, value in hermite.items())


def _unpaired(variables: Monomial) -> Iterator[Monomial]:
    """What is left by each way to remove pairs of equal variables."""
    if not variables:
        yield ()
        return
    first, rest = variables[0], variables[1:]
    yield from ((first, *left) for left in _unpaired(rest))
    for n, other in enumerate(rest):
        if other == first:
            yield from _unpaired(rest[:n] + rest[n + 1 :])
