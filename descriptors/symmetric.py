"""A minimal basis of the equivariant polynomials of one channel. Its order and signs give saved weights their meaning."""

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
from stp.descriptors.irreps import Irrep
from stp.limits import Limit

Array = NDArray[np.float64]
Monomial = tuple[int, ...]

CHOICES = Limit("choices of input blocks and an output block in a symmetric contraction", 20_000)
COUPLED = Limit("entries in the couplings of a symmetric contraction", 2**26)

# Of a coupling of norm one, rounding leaves under 1e-14, and what is new is over 1e-3.
_INDEPENDENT = 1e-7
_ROUNDING = 1e-13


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


@functools.lru_cache(maxsize=1024)
def _forms(irreps: tuple[Irrep, ...], blocks: tuple[int, ...], output: Irrep) -> list[Array]:
    """Gram-Schmidt on the symmetrised couplings. Other factors have other monomials, so the basis stays sparse."""
    kept: list[Array] = []
    for chain in _chains(irreps, output):
        rest = symmetrized(_coupled(irreps, chain), blocks)
        for earlier in kept * 2:  # the second round removes the first one's rounding
            rest -= (rest * earlier).sum() * earlier
        if (norm := math.sqrt(np.square(rest).sum())) > _INDEPENDENT:
            kept.append(rest / norm)
    monomials = [_by_monomial(symmetric, blocks) for symmetric in kept]
    return [array / math.sqrt(_mean_square(array[..., 0], blocks)) for array in monomials]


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

    return extended((irreps[0].l,)) if math.prod(ir.p for ir in irreps) == output.p else iter(())


def _coupled(irreps: Sequence[Irrep], chain: Sequence[int]) -> Array:
    """The factors coupled one by one from the left, with norm one."""
    array = np.eye(irreps[0].dim)
    for ir, (before, after) in zip(irreps[1:], itertools.pairwise(chain), strict=True):
        array = np.einsum("...a,abc->...bc", array, clebsch_gordan(before, ir.l, after))
    return array / math.sqrt(np.square(array).sum())


def _by_monomial(symmetric: Array, blocks: Sequence[int]) -> Array:
    """Move all orders of each monomial's factors to the sorted one."""
    *factors, component = positions = np.nonzero(np.abs(symmetric) > _ROUNDING)
    shifts = np.array(blocks)[:, None] * max(symmetric.shape)
    array = np.zeros(symmetric.shape)
    np.add.at(array, (*np.sort(factors + shifts, axis=0) - shifts, component), symmetric[positions])
    return array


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
