"""Choose the triangles that kernels take as rectangles in scratch space, instead of unrolling each run."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stp.codegen.lane_groups import scalar_terms
from stp.codegen.runs import whole_vectors
from stp.codegen.steps import Steps
from stp.codegen.triangles import Packed, Triangle, find_triangles
from stp.ir import BATCHED, Program, Term
from stp.passes import normalize

MOST_UNPADDED_TERMS = 2000  # of scalar terms; more take ten seconds or longer to compile


class Padding:
    """`terms` is the same sum over padded buffers, which `pad` fills beforehand and `unpad` empties afterwards.

    Padding what many rows share costs only a launch. In each row it takes five times the traffic, so it has to be
    `needed`.
    """

    def __init__(self, steps: Steps, terms: Sequence[Term], needed: bool) -> None:
        self.steps, self.terms = steps, list(terms)
        wanted = needed or (steps.target.backend != "lane" and sum(map(scalar_terms, terms)) > MOST_UNPADDED_TERMS)
        legal = (found for found in find_triangles(terms if wanted else ())[0] if _is_legal(steps, found))
        chosen = [found for found in legal if needed or not _is_in_each_row(steps, found)]
        unfit = _overlapping(sorted({packed for found in chosen for packed in found.packed.values() if packed.written}))
        chosen = [found for found in chosen if unfit.isdisjoint(found.packed.values())]
        self.places: dict[int, dict[Packed, int]] = defaultdict(dict)  # by the buffer that holds them packed
        self.scratch: dict[int, int] = {}
        every = sorted({packed for triangle in chosen for packed in triangle.packed.values()})
        for buffer, found in itertools.groupby(every, lambda packed: packed.buffer):
            size = 0
            for packed in found:
                self.places[buffer][packed], size = size, size + whole_vectors(packed.padded_size)
            self.scratch[buffer] = scratch = steps.scratch(size, steps.buffers[buffer].rows)
            steps.pairs |= {(scratch, offset): p.height * p.length for p, offset in self.places[buffer].items()}
        if chosen:
            joined = {term for triangle in chosen for term in triangle.terms}
            rectangles = [t.rectangle(lambda p: (self.scratch[p.buffer], self.places[p.buffer][p])) for t in chosen]
            others = [term for term in terms if term not in joined]
            self.terms = list(normalize(Program((), (), (*others, *rectangles))).terms)

    def pad(self) -> None:
        for buffer, places in self.places.items():
            if not next(iter(places)).written:
                self.steps.padding(buffer, self.scratch[buffer], places, "pads triangles to rectangles")

    def unpad(self) -> None:
        for buffer, places in self.places.items():
            if next(iter(places)).written:
                self.steps.padding(self.scratch[buffer], buffer, places, "takes triangles out of rectangles")


def _is_in_each_row(steps: Steps, triangle: Triangle) -> bool:
    return any(steps.buffers[packed.buffer].rows == BATCHED for packed in triangle.packed.values())


def _is_legal(steps: Steps, triangle: Triangle) -> bool:
    """Features are not stored, and a kernel takes each element of a term's output for another place."""
    if any(steps.buffers[factor.buffer].features for factor in triangle.terms[0].factors):
        return False
    term = triangle.rectangle(lambda packed: (packed.buffer, 0))
    positions = term.output.positions(term.extents)
    return np.unique(positions).size == positions.size


def _overlapping(ordered: Sequence[Packed]) -> set[Packed]:
    """Those that start within an earlier one. One kernel writes all the others."""
    found, end = set(), (0, 0)
    for packed in ordered:
        if (packed.buffer, packed.offset) < end:
            found.add(packed)
        else:
            end = packed.buffer, packed.offset + packed.size
    return found
