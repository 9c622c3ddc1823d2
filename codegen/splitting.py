"""Split a term into a plain matrix product and a rest, which meet in scratch space.

The product takes the term's matrix and one *side*: an access that alone shares one of the matrix's modes. So in
`output[k, w] += weight[u, v, w] * x[i, u] * y[j, v]`, either `x` goes through the matrix before it is coupled, or the
coupled pairs `[k, u, v]` go through it afterwards. One kernel then uses tensor cores, and another the sparsity.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stp.ir import BATCHED, SHARED, Access, Buffer, Indexed, Program, Term, sparse
from stp.passes import normalize

MOST_UNROLLED_ROWS = 256  # of the operand that meets a matrix
_SCRATCH = -1  # stands for the scratch buffer until it has a place


class Pair(NamedTuple):
    """A matrix and its side, over the modes (*stack, contracted, column), and which of them is the output, if any."""

    matrix: Access
    side: Access
    stack: tuple[int, ...]
    depth: int
    width: int
    written: str

    @property
    def size(self) -> int:
        """Of its scratch space."""
        return math.prod(self.stack) * self.width

    def term(self, buffer: int, offset: int) -> Term:
        strides = (math.prod(self.stack[number + 1 :]) * self.width for number in range(len(self.stack)))
        place = Access(buffer, offset, (*strides, 0, 1))
        output, *factors = {
            "": (place, self.matrix, self.side),
            "matrix": (self.matrix, self.side, place),
            "side": (self.side, self.matrix, place),
        }[self.written]
        return Term(output, tuple(factors), (*self.stack, self.depth, self.width), sparse(np.ones(self.stack)))


class Split(NamedTuple):
    pair: Pair
    rest: Term  # with scratch in place of the pair; its strides there are those of the columns
    stacked: tuple[int, ...]  # for each mode of the rest, its stride through the stack

    @property
    def others(self) -> list[Access]:
        return [access for access in self.rest.accesses if access.buffer != _SCRATCH]

    @property
    def content(self) -> Hashable:
        """About equal for splits that can use the same scratch space."""
        pair, read = self.pair, frozenset(access.buffer for access in self.others)
        return (read, pair.matrix.offset, pair.side.offset, pair.size) if pair.written else pair

    def placed(self, column: int, width: int) -> Term:
        """The rest, when the pair's columns are part of so many."""

        def place(access: Access) -> Access:
            strides = (across + down * width for across, down in zip(access.strides, self.stacked, strict=True))
            return Access(_SCRATCH, column, tuple(strides))

        return _in_scratch(self.rest, place)


def in_one_list(program: Program) -> tuple[list[Buffer], list[Term]]:
    """The inputs and then the outputs, to which scratch space can be appended, and the terms that count them so."""
    shift = len(program.inputs)
    terms = [replace(term, output=replace(term.output, buffer=term.output.buffer + shift)) for term in program.terms]
    return [*program.inputs, *program.outputs], terms


def splits(term: Term, buffers: Sequence[Buffer]) -> Iterator[Split]:
    """Every way to split a term."""
    for matrix, side in itertools.permutations(range(len(term.accesses)), 2):
        if buffers[term.accesses[side].buffer].rows != SHARED and (split := _split(term, matrix, side)):
            yield split


def _split(term: Term, m: int, s: int) -> Split | None:
    """At the accesses with these positions."""
    matrix, side, modes = term.accesses[m], term.accesses[s], range(len(term.extents))
    others = [access for position, access in enumerate(term.accesses) if position not in (m, s)]
    common = [mode for mode in modes if matrix.strides[mode] and side.strides[mode]]
    if len(common) != 1 or any(matrix.strides[: term.rank]) or any(other.strides[common[0]] for other in others):
        return None
    (contracted,) = common
    columns = [stride * (mode != contracted) for mode, stride in enumerate(matrix.strides)]
    unit = min(filter(None, columns), default=1)
    place = Access(_SCRATCH, 0, tuple(stride // unit for stride in columns))
    width, depth = place.size(term.extents), term.extents[contracted]
    if width == 1 or side.size(term.extents) > MOST_UNROLLED_ROWS * depth:
        return None
    if any(stride % unit for stride in columns) or place.positions(term.extents).max() != width - 1:
        return None
    stack = sorted((n for n in modes if side.strides[n] and n != contracted), key=lambda n: -side.strides[n])
    heights = tuple(term.extents[mode] for mode in stack)
    pair = Pair(
        replace(matrix, strides=(*[0] * len(stack), matrix.strides[contracted], unit)),
        replace(side, strides=(*(side.strides[mode] for mode in stack), side.strides[contracted], 0)),
        heights,
        depth,
        width,
        "matrix" if m == 0 else "side" if s == 0 else "",
    )
    output, *factors = [place, *others] if pair.written else [*others, place]
    extents = tuple(1 if mode == contracted else extent for mode, extent in enumerate(term.extents))
    stacked = tuple(math.prod(heights[stack.index(mode) + 1 :]) if mode in stack else 0 for mode in modes)
    return Split(pair, Term(output, tuple(factors), extents, term.coefficients), stacked)


def radial_splits(terms: Sequence[Term], buffers: Sequence[Buffer]) -> dict[Term, Split]:
    """Those that take `vector @ matrix` out of a term that gathers or scatters, where it gives each edge's weights."""

    def is_radial(split: Split) -> bool:
        pair, others = split.pair, split.others
        (place,) = (access for access in split.rest.accesses if access.buffer == _SCRATCH)
        users = sum(any(a and b for a, b in zip(other.strides, place.strides, strict=True)) for other in others)
        rows = [buffers[access.buffer].rows for access in (pair.matrix, pair.side, *others)]
        indexed = any(isinstance(kind, Indexed) for kind in rows)
        return rows[:2] == [SHARED, BATCHED] and indexed and not pair.stack and users >= 2

    return {term: split for term in terms if (split := next(filter(is_radial, splits(term, buffers)), None))}


def staged(terms: Sequence[Term], chosen: Mapping[Term, Split], buffers: list[Buffer]) -> list[list[Term]]:
    """Terms in three stages, each of which may read what those before it wrote. Appends scratch to `buffers`."""
    before: list[Term] = []
    middle = [term for term in terms if term not in chosen]
    after: list[Term] = []
    places: dict[Hashable, tuple[int, int]] = {}
    scratch: dict[Hashable, int] = {}
    for pair, rests in _joined([chosen[term] for term in terms if term in chosen]):
        parts = normalize(Program((), (), tuple(rests))).terms
        # The gradients of the matrix and of its side are made from the same sum, which is computed once.
        key = (parts, pair.size) if pair.written else pair
        if fresh := key not in places:
            read = [f for part in parts for f in part.factors] if pair.written else [pair.matrix, pair.side]
            # Widths that are not whole vectors stay apart, so that the others stay aligned.
            kind = bool(pair.written), frozenset(access.buffer for access in read), pair.width % 4 == 0
            if kind not in scratch:
                scratch[kind] = len(buffers)
                buffers.append(Buffer(0))
            places[key] = scratch[kind], buffers[scratch[kind]].size
            buffers[scratch[kind]] = Buffer(places[key][1] + pair.size)
        buffer, offset = places[key]
        if fresh or not pair.written:
            middle += [_moved(part, buffer, offset) for part in parts]
        (after if pair.written else before).append(pair.term(buffer, offset))
    return [before, middle, after]


def _joined(found: Sequence[Split]) -> list[tuple[Pair, list[Term]]]:
    """Each product with its rests. Pairs whose columns follow one another in their matrix make one wide product."""
    by_pair = defaultdict(list)
    for split in found:
        by_pair[split.pair].append(split)
    runs: list[list[Pair]] = []
    open_ends: dict[Pair, list[Pair]] = {}
    for pair in sorted(by_pair):
        run = open_ends.pop(pair._replace(width=0), [])
        if not run or not _rows_stay_apart(pair, pair.width + sum(earlier.width for earlier in run)):
            runs.append(run := [])
        run.append(pair)
        end = replace(pair.matrix, offset=pair.matrix.offset + pair.width * pair.matrix.strides[-1])
        open_ends[pair._replace(matrix=end, width=0)] = run
    joined = []
    for run in runs:
        *columns, width = itertools.accumulate((pair.width for pair in run), initial=0)
        rests = [s.placed(column, width) for pair, column in zip(run, columns, strict=True) for s in by_pair[pair]]
        joined.append((run[0]._replace(width=width), rests))
    return joined


def _rows_stay_apart(pair: Pair, width: int) -> bool:
    """Whether its matrix can be so wide. If two entries had one place, a kernel would store only one's gradient."""
    down, across = pair.matrix.strides[-2:]
    return (width - 1) * across < down or (pair.depth - 1) * down < across


def _moved(term: Term, buffer: int, offset: int) -> Term:
    return _in_scratch(term, lambda access: Access(buffer, offset + access.offset, access.strides))


def _in_scratch(term: Term, change: Callable[[Access], Access]) -> Term:
    output, *factors = (change(access) if access.buffer == _SCRATCH else access for access in term.accesses)
    return replace(term, output=output, factors=tuple(factors))
