"""Make one term of a triangle: terms that each take the next run of a buffer, one shorter than the last.

A sum over the pairs u < v is one. With that buffer padded to a rectangle, it takes twice the arithmetic, but is one
large product in place of a small one for each u.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stp.ir import Access, Program, Term
from stp.passes import normalize

FEWEST_RUNS = 4  # fewer take no more calls than the padding does


class Packed(NamedTuple):
    """Columns of a buffer that stand for the upper triangle of a matrix, whose entries have `width` numbers each."""

    written: bool
    buffer: int
    offset: int
    height: int
    length: int  # of the first and longest
    width: int

    @property
    def size(self) -> int:
        return self.padded_size - self.width * self.height * (self.height - 1) // 2

    @property
    def padded_size(self) -> int:
        return self.height * self.length * self.width

    def places(self) -> NDArray[np.int64]:
        """Of the columns in the rectangle."""
        return np.flatnonzero(np.triu(np.ones((self.height, self.length), bool)).repeat(self.width, axis=1))


class Triangle(NamedTuple):
    terms: list[Term]  # from the longest to the shortest
    mode: int  # which gets shorter
    steps: list[int | None]  # how far each access moves from term to term once all are padded; None for packed runs

    @property
    def packed(self) -> dict[int, Packed]:
        """By the access's position in a term."""
        first, count = self.terms[0], len(self.terms)
        return {
            n: Packed(n == 0, access.buffer, access.offset, count, first.extents[self.mode], access.strides[self.mode])
            for n, access in enumerate(first.accesses)
            if self.steps[n] is None
        }

    def rectangle(self, padded: Callable[[Packed], tuple[int, int]]) -> Term:
        """The same sum, given the buffer and offset at which packed runs lie padded with zeros."""
        first, packed, accesses = self.terms[0], self.packed, []
        for n, (access, step) in enumerate(zip(first.accesses, self.steps, strict=True)):
            if step is None:
                access, step = Access(*padded(packed[n]), access.strides), packed[n].length * packed[n].width
            accesses.append(replace(access, strides=(*access.strides, step)))
        return Term(accesses[0], tuple(accesses[1:]), (*first.extents, len(self.terms)), first.coefficients)


def find_triangles(terms: Sequence[Term]) -> tuple[list[Triangle], list[Term]]:
    """The triangles among normalised terms, and the other terms."""
    left, triangles = Counter(terms), []
    for found, mode in _shrinking(terms):
        if all(left[term] for term in found) and (steps := _steps(found, mode)):
            left.subtract(found)
            triangles.append(Triangle(found, mode, steps))
    for triangle in triangles:
        if (tip := _tip(triangle)) and left[tip]:
            left[tip] -= 1
            triangle.terms.append(tip)
    return triangles, [*left.elements()]


def _shrinking(terms: Sequence[Term]) -> Iterator[tuple[list[Term], int]]:
    runs: dict[tuple, dict[tuple[int, int], Term]] = {}
    for term in terms:
        for mode in range(term.rank, len(term.extents)):
            others = term.extents[:mode] + term.extents[mode + 1 :]
            kind = term.coefficients, others, *((access.buffer, access.strides) for access in term.accesses)
            for n, access in enumerate(term.accesses):
                if _is_run(access, term.extents, mode):
                    runs.setdefault((mode, n, kind), {})[access.offset, term.extents[mode]] = term
    for (mode, n, _), alike in runs.items():
        for offset, length in sorted(alike):
            found = []
            while (offset, length) in alike:
                found.append(term := alike.pop((offset, length)))
                offset, length = offset + length * term.accesses[n].strides[mode], length - 1
            if len(found) >= FEWEST_RUNS:
                yield found, mode


def _is_run(access: Access, extents: Sequence[int], mode: int) -> bool:
    """Whether the access spans a whole stride, and no more, for each position along the mode."""
    reach = sum(stride * (extents[m] - 1) for m, stride in enumerate(access.strides) if m != mode)
    return reach + 1 == access.strides[mode]


def _steps(terms: Sequence[Term], mode: int) -> list[int | None]:
    """Empty if an access neither moves evenly nor has packed runs."""
    lengths = np.array([term.extents[mode] for term in terms[:-1]])
    steps: list[int | None] = []
    for n, access in enumerate(terms[0].accesses):
        moves, stride = np.diff([term.accesses[n].offset for term in terms]), access.strides[mode]
        if (moves == moves[0]).all() and moves[0] >= stride:
            steps.append(int(moves[0]) - stride)
        elif _is_run(access, terms[0].extents, mode) and (moves == lengths * stride).all():
            steps.append(None)
        else:
            return []
    return steps


def _tip(triangle: Triangle) -> Term | None:
    """The term with a run of one that would come next. Its normal form lacks the mode, so it looks like no other."""
    (*_, last), mode = triangle.terms, triangle.mode
    if last.extents[mode] != 2:
        return None
    output, *factors = (
        replace(access, offset=access.offset + access.strides[mode] + (access.strides[mode] if step is None else step))
        for access, step in zip(last.accesses, triangle.steps, strict=True)
    )
    tip = Term(output, tuple(factors), (*last.extents[:mode], 1, *last.extents[mode + 1 :]), last.coefficients)
    return next(iter(normalize(Program((), (), (tip,))).terms), None)
