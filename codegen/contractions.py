"""Find the matrix products among a program's terms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from stp.ir import Access, Buffer, Term
from stp.passes import flatten

View = tuple[Access, tuple[int, ...]]  # an access and its extents


class Contraction(NamedTuple):
    """A term seen as a matrix product, in one of two ways.

    The matrix is a factor and the output has its outer mode, or the matrix is the output (`reduces`). A term with no
    matrix, such as a bias, is an addend to another's output.
    """

    term: Term
    matrix: int | None  # among the term's accesses
    modes: tuple[int, ...]  # the matrix's inner mode, its outer mode, then those looped over; an addend's only mode

    @property
    def matrix_access(self) -> Access:
        """For an addend, its output."""
        return self.term.accesses[self.matrix or 0]

    @property
    def reduces(self) -> bool:
        return self.matrix == 0

    @property
    def tiles(self) -> list[Access]:
        """The factors that a tile kernel loads along the inner mode."""
        factors = (factor for number, factor in enumerate(self.term.factors, 1) if number != self.matrix)
        return [factor for factor in factors if factor.strides[self.modes[0]]]

    @property
    def extents(self) -> tuple[int, ...]:
        return (1,) * (self.matrix is None) + tuple(self.term.extents[mode] for mode in self.modes)

    @property
    def length(self) -> int:
        """The number of scalar terms."""
        return self.term.products // math.prod(self.extents)

    def scalar_terms(self) -> Iterator[tuple[Access | None, Term]]:
        """The matrix, and each term with one coefficient without it, over the modes of `extents`."""
        for term in flatten(self.term, self.modes):
            if self.matrix is None:
                output, *factors = (replace(access, strides=(0, *access.strides)) for access in term.accesses)
                yield None, Term(output, tuple(factors), self.extents, term.coefficients)
                continue
            matrix, factors = self.matrix_access, list(term.factors)
            matrix = replace(matrix, strides=tuple(matrix.strides[mode] for mode in self.modes))
            if not self.reduces:
                factors.remove(matrix)
            yield matrix, replace(term, factors=tuple(factors))

    def written(self) -> set[View]:
        return {self.view(term.output) for _, term in self.scalar_terms()}

    def view(self, output: Access) -> View:
        return (
            (output, self.extents)
            if self.reduces
            else (replace(output, strides=output.strides[1:2]), self.extents[1:2])
        )


def as_contraction(term: Term, position: int) -> Contraction | None:
    """The largest matrix product around one of the term's accesses, if the others allow any."""
    matrix = term.accesses[position]
    modes = [mode for mode, stride in enumerate(matrix.strides) if stride]
    if len(modes) < 2 or modes[0] < term.rank:
        return None
    others = [factor for number, factor in enumerate(term.factors, 1) if number != position]
    written = [mode for mode in modes if term.output.strides[mode]]
    stacked = [1 if mode in modes else extent for mode, extent in enumerate(term.extents)]
    found = []
    for inner, outer in itertools.permutations(modes, 2):
        left, right = ([factor for factor in others if factor.strides[mode]] for mode in (inner, outer))
        if position == 0:
            legal = len(right) == 1 and sum(bool(right[0].strides[mode]) for mode in modes) == 1
            tie = -sum(factor.size(stacked) for factor in right), term.extents[inner]
        else:
            legal, tie = written == [outer] and not right, (-sum(factor.size(stacked) for factor in left), 0)
        if legal and left and not any(factor.strides[outer] for factor in left):
            order = (inner, outer, *(mode for mode in modes if mode not in (inner, outer)))
            found.append((term.extents[inner] * term.extents[outer], tie, -matrix.strides[outer], order))
    return Contraction(term, position, max(found)[-1]) if found else None


def as_addend(term: Term) -> Contraction | None:
    modes = [mode for mode in range(term.rank, len(term.extents)) if term.output.strides[mode]]
    return Contraction(term, None, (max(modes, key=term.extents.__getitem__),)) if modes else None


class _Writer(Protocol):
    @property
    def term(self) -> Term: ...

    def written(self) -> set[View]: ...


def without_overlap[Writer: _Writer](contractions: Sequence[Writer], buffers: Sequence[Buffer]) -> list[Writer]:
    """Those whose outputs one writer each can take, as any two are equal or disjoint."""
    taken = {buffer: np.zeros(buffers[buffer].size, bool) for buffer in {c.term.output.buffer for c in contractions}}
    kept: list[Writer] = []
    views: set[View] = set()
    for contraction in contractions:
        fresh = contraction.written() - views
        columns = [access.positions(extents) for access, extents in fresh]
        if not any(taken[contraction.term.output.buffer][found].any() for found in columns):
            for found in columns:
                taken[contraction.term.output.buffer][found] = True
            kept.append(contraction)
            views |= fresh
    return kept
