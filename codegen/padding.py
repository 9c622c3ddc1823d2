"""Choose the triangles that kernels take as rectangles in scratch space, instead of unrolling each run."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stp.codegen.lane_groups import scalar_terms
from stp.codegen.runs import whole_vectors
from stp.codegen.steps import Steps
from stp.codegen.triangles import Runs, Triangle, find_triangles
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
        self.places: dict[int, dict[Runs, int]] = defaultdict(dict)  # by the buffer that holds them packed
        self.scratch: dict[int, int] = {}
        every = sorted({runs for triangle in chosen for runs in triangle.packed.values()})
        if not chosen or _overlap([runs for runs in every if runs.written]):
            return
        for buffer, found in itertools.groupby(every, lambda runs: runs.buffer):
            size = 0
            for runs in found:
                self.places[buffer][runs], size = size, size + whole_vectors(runs.padded_size)
            self.scratch[buffer] = steps.scratch(size, steps.buffers[buffer].rows)
        joined = {term for triangle in chosen for term in triangle.terms}
        rectangles = [t.rectangle(lambda r: (self.scratch[r.buffer], self.places[r.buffer][r])) for t in chosen]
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
    return any(steps.buffers[runs.buffer].rows == BATCHED for runs in triangle.packed.values())


def _is_legal(steps: Steps, triangle: Triangle) -> bool:
    """Features are not stored, and a kernel takes each element of a term's output for another place."""
    if any(steps.buffers[factor.buffer].features for factor in triangle.terms[0].factors):
        return False
    term = triangle.rectangle(lambda runs: (runs.buffer, 0))
    positions = term.output.positions(term.extents)
    return np.unique(positions).size == positions.size


def _overlap(ordered: Sequence[Runs]) -> bool:
    return any(a.buffer == b.buffer and a.offset + a.size > b.offset for a, b in itertools.pairwise(ordered))
