"""Decides which terms become dense tensor products, and which become sparse polynomials."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from stp.ir import Access, Term
from stp.passes import flatten

MAX_FILL = 64  # large coefficient arrays are made dense only if that stores at most this many for each non-zero one
LONG_TERM = 512  # elements, from which a CPU's time is in passing over them and not in the call
POLYNOMIAL_CALLS = 32  # terms that would take more calls than this one by one are evaluated together


def partition(terms: Sequence[Term], on_gpu: bool, outer: bool) -> tuple[list[Term], list[list[Term]]]:
    """The dense terms, and groups of flattened terms that have the same channel modes.

    With `outer`, a term that couples each channel on its own stays dense: an outer product times its coefficients.
    """

    def lacks_matrices(term: Term) -> bool:
        return term.rank == len(term.extents) or (couples_each_channel(term) and not outer) or _is_sparse(term)

    dense: list[Term] = []
    groups: dict[tuple[int, ...], list[Term]] = defaultdict(list)
    for term in _unflatten(terms, on_gpu):
        channels = term.extents[term.rank :]
        is_scalar = len(channels) <= 1 and len(term.coefficients) == 1
        (groups[channels] if is_scalar or lacks_matrices(term) else dense).append(term)

    polynomials = []
    for group in groups.values():
        if any(map(lacks_matrices, group)) or sum(len(term.factors) or 1 for term in group) > POLYNOMIAL_CALLS:
            polynomials.append([flat for term in group for flat in flatten(term, range(term.rank, len(term.extents)))])
        else:
            dense += group
    return dense, polynomials


def _is_sparse(term: Term) -> bool:
    return math.prod(term.extents[: term.rank]) > MAX_FILL * max(len(term.coefficients), MAX_FILL)


def couples_each_channel(term: Term) -> bool:
    """Whether the coefficients would make a tiny matrix for each channel."""
    couples = len(term.factors) > 1 and 0 < term.rank < len(term.extents)
    return couples and all(all(access.strides[term.rank :]) for access in term.accesses)


def _is_long_elementwise(term: Term) -> bool:
    """With two operands as large as the whole term, joining it to others would only enlarge the intermediates."""
    return math.prod(term.extents) >= LONG_TERM and sum(all(access.strides) for access in term.accesses) > 1


def _unflatten(terms: Sequence[Term], on_gpu: bool) -> Iterator[Term]:
    """Give coefficient modes back to flattened terms that mix channels with the same matrix."""
    alike: dict[Hashable, list[Term]] = defaultdict(list)
    for term in terms:
        if term.rank or len(term.extents) < 2 or (not on_gpu and _is_long_elementwise(term)):
            yield term
        else:
            alike[term.extents, *((access.buffer, access.strides) for access in term.accesses)].append(term)
    for group in alike.values():
        uses = [set(accesses) for accesses in zip(*(term.accesses for term in group), strict=True)]
        matrix = max(range(len(uses)), key=lambda n: (group[0].accesses[n].size(group[0].extents), -len(uses[n])))
        paths: dict[Access, list[Term]] = defaultdict(list)
        for term in group:
            paths[term.accesses[matrix]].append(term)
        for path in paths.values():
            yield from _join(path)


def _join(terms: list[Term]) -> list[Term]:
    """One term for all, with a coefficient mode for each access that moves, if their offsets are evenly spaced."""
    offsets = [sorted({a.offset for a in accesses}) for accesses in zip(*(t.accesses for t in terms), strict=True)]
    steps = {n: math.gcd(*(at - found[0] for at in found)) for n, found in enumerate(offsets) if len(found) > 1}
    extents = {n: (offsets[n][-1] - offsets[n][0]) // step + 1 for n, step in steps.items()}
    output, *factors = (
        Access(access.buffer, offsets[n][0], (*(step * (m == n) for m, step in steps.items()), *access.strides))
        for n, access in enumerate(terms[0].accesses)
    )
    entries = tuple(
        (tuple((term.accesses[n].offset - offsets[n][0]) // step for n, step in steps.items()), term.coefficients[0][1])
        for term in terms
    )
    joined = Term(output, tuple(factors), (*extents.values(), *terms[0].extents), entries)
    return terms if _is_sparse(joined) or any(extents[n] > 2 * len(offsets[n]) for n in steps) else [joined]
