"""Makes one term of a triangle: terms that each take the next run of a buffer, one shorter than the last.

A sum over the pairs u < v is one. With that buffer padded to a rectangle, it takes twice the arithmetic, but a few
large products in place of several small ones for each u.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stp.codegen.matmul_builder import Builder
from stp.codegen.matmul_steps import View
from stp.ir import Access, Term

FEWEST_RUNS = 4  # fewer take no more calls than the padding does


class Triangle(NamedTuple):
    terms: list[Term]  # from the longest to the shortest
    mode: int  # which gets shorter


def join_triangles(terms: Sequence[Term], builder: Builder) -> list[Term]:
    """The same sum, over the builder's buffers and the padded ones that this adds to them."""
    left, joined, padded = Counter(terms), [], functools.cache(functools.partial(_padded, builder))
    for triangle in _triangles(terms):
        if all(left[term] for term in triangle.terms) and (steps := _steps(triangle)):
            joined.append(_rectangle(triangle, steps, padded))
            left.subtract(triangle.terms)
    return [*left.elements(), *joined]


def _triangles(terms: Sequence[Term]) -> Iterator[Triangle]:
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
                yield Triangle(found, mode)


def _is_run(access: Access, extents: Sequence[int], mode: int) -> bool:
    """Whether the access spans a whole stride, and no more, for each position along the mode."""
    reach = sum(stride * (extents[m] - 1) for m, stride in enumerate(access.strides) if m != mode)
    return reach + 1 == access.strides[mode]


def _steps(triangle: Triangle) -> list[int | None]:
    """How far each access moves from term to term when all are padded in front, or None if its runs are packed.

    The list is empty if an access does neither.
    """
    terms, mode = triangle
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


def _rectangle(triangle: Triangle, steps: Sequence[int | None], padded: Callable[..., int]) -> Term:
    terms, mode = triangle
    first, length, accesses = terms[0], terms[0].extents[mode], []
    for n, (access, step) in enumerate(zip(first.accesses, steps, strict=True)):
        buffer, offset, stride = access.buffer, access.offset, access.strides[mode]
        if step is None:
            buffer, offset, step = padded(n == 0, buffer, offset, (len(terms), length, stride)), 0, length * stride
        accesses.append(Access(buffer, offset, (*access.strides, step)))
    return Term(accesses[0], tuple(accesses[1:]), (*first.extents, len(terms)), first.coefficients)


def _padded(builder: Builder, is_output: bool, buffer: int, offset: int, shape: tuple[int, int, int]) -> int:
    """The number of a new buffer of this shape, whose upper triangle stands for the runs from this offset."""
    upper = np.triu(np.ones(shape[:2], bool)).repeat(shape[2], axis=1)
    positions = np.flatnonzero(upper)
    runs = View.whole((builder.outputs if is_output else builder.inputs)[buffer]).narrow(1, offset, len(positions))
    rectangle = builder.scratch((runs.shape[0], upper.size))
    if is_output:
        return builder.add_output(rectangle.storage, positions, runs)
    builder.emit("zero", rectangle)
    builder.emit("scatter", rectangle, runs, builder.constant(positions), adds=True)
    return builder.add_input(rectangle.storage)
