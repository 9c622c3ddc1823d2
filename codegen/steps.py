"""Build the steps of a plan, once it is known which back end takes which terms.

In here, every access counts its buffer in one list: the program's inputs, its outputs, then scratch space.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from stp.codegen.contractions import Contraction
from stp.codegen.lane_groups import phases, schedule
from stp.codegen.lane_kernel import Group, LaneKernel
from stp.codegen.lane_stages import HIGH_DEGREE
from stp.codegen.lane_writes import Writers, separate
from stp.codegen.matmul import plan_matmul
from stp.codegen.pad_kernel import plan_padding
from stp.codegen.plan import Step, Target
from stp.codegen.relayout import relayout, reverse, strided
from stp.codegen.row_kernel import RowProduct, plan_rows
from stp.codegen.runs import is_graph, owned, scattered
from stp.codegen.tile_kernel import Precision
from stp.codegen.tiles import plan_tiles
from stp.codegen.triangles import Packed
from stp.ir import BATCHED, Access, Batched, Buffer, Indexed, Program, Rows, Shared, Term
from stp.passes import normalize

LEAST_JOB_BYTES = 4096  # an H100 starts programs no faster than it moves about this much
# That a lane kernel unrolls, for one element and in all. Compile time grows with the square of a function's loads.
MOST_COPIES, MOST_PARTIAL_SUMS = 128, 4096


class Steps:
    def __init__(self, buffers: Sequence[Buffer], target: Target, itemsize: int) -> None:
        self.buffers, self.target, self.itemsize = list(buffers), target, itemsize
        self.steps: list[Step] = []
        self.in_pieces = False  # whether the steps run several times, each time on a piece of the batch
        self.pairs: dict[tuple[int, int], int] = {}  # of each padded triangle, by its buffer and offset

    def padded_pairs(self, term: Term) -> int:
        """How many pairs of channels its float32 matrix has, if that is padded.

        Tile kernels scale for the largest product, even one that only meets the padding. So they must have the pairs
        as one mode, where each gets a scale of its own.
        """
        found = (self.pairs.get((access.buffer, access.offset), 0) for access in term.accesses)
        return max(found) if self.itemsize == 4 else 0

    def rows(self, access: Access) -> Rows:
        return self.buffers[access.buffer].rows

    def scratch(self, size: int, rows: Rows) -> int:
        self.buffers.append(Buffer(size, rows))
        return len(self.buffers) - 1

    def matmul(self, terms: Sequence[Term], reason: str, over: Rows = BATCHED) -> None:
        program, inputs, outputs = self._extract(terms, over)
        kernel = plan_matmul(normalize(program), self.target.device, self.itemsize)
        self.steps.append(Step(kernel, tuple(inputs), tuple(outputs), reason, over))

    def tiles(self, contractions: Sequence[Contraction], owner: int | None, precision: Precision, reason: str) -> None:
        terms, device = [contraction.term for contraction in contractions], self.target.device
        program, inputs, outputs = self._extract(terms, BATCHED)
        local = [contraction._replace(term=term) for contraction, term in zip(contractions, program.terms, strict=True)]
        kernel = plan_tiles(program, local, owner, self._started(outputs, BATCHED), device, precision)
        if isinstance(kernel, int):
            needs = f"the smallest tile needs {-(-kernel // 1024)} kB of shared memory"
            self.matmul(terms, f"{needs}; the device has {device.shared_memory // 1024} kB")
        else:
            self.steps.append(Step(kernel, tuple(inputs), tuple(outputs), reason))

    def row_products(self, products: Sequence[RowProduct], reason: str) -> None:
        program, inputs, outputs = self._extract([product.term for product in products], BATCHED)
        local = [product._replace(term=term) for product, term in zip(products, program.terms, strict=True)]
        kernel = plan_rows(program, local, self._started(outputs, BATCHED), self.target.device, self.itemsize == 8)
        self.steps.append(Step(kernel, tuple(inputs), tuple(outputs), reason))

    def padding(self, source: int, target: int, places: Mapping[Packed, int], reason: str) -> None:
        over, read, written = self.buffers[source].rows, self.buffers[source].size, self.buffers[target].size
        kernel = plan_padding(Buffer(read), Buffer(written), places, bool(self._started([target], over)))
        self.steps.append(Step(kernel, (source,), (target,), reason, over))

    def side_by_side(self, contractions: Sequence[Contraction]) -> list[Contraction]:
        """Transpose once an input that goes through many wide matrices, instead of for each of them."""
        terms = [contraction.term for contraction in contractions]
        plain = [contraction for contraction in contractions if len(contraction.term.factors) == 2]
        for buffer in _buffers_of(terms):
            uses = [c.extents[1] for c in plain if any(factor.buffer == buffer for factor in c.term.factors)]
            if self.buffers[buffer].rows == BATCHED and sum(uses) >= 1024 and strided(terms, buffer):
                terms = self._transposed(terms, buffer, BATCHED)
        return [contraction._replace(term=term) for contraction, term in zip(contractions, terms, strict=True)]

    def _transposed(self, terms: Sequence[Term], buffer: int, rows: Rows) -> list[Term]:
        moved, size, copies = relayout(terms, buffer, len(self.buffers))
        self.scratch(size, rows)
        self._lanes(copies, None, "puts an input's channels side by side", rows)
        return moved

    def lanes(self, terms: Sequence[Term], reason: str) -> None:
        owner = self._owner([term for term in terms if not isinstance(self.rows(term.output), Shared)])
        # Summing a shared output over owners would need a partial sum for each of them.
        apart = {term for term in terms if owner is not None and isinstance(self.rows(term.output), Shared)}
        for part, index in (([term for term in terms if term not in apart], owner), (sorted(apart), None)):
            if part:
                self._lanes_with_relayout(part, index, reason)

    def _owner(self, terms: Sequence[Term]) -> int | None:
        """The grouped index that spares the most traffic when its rows stay in registers."""
        # Polynomials of a high degree are bound by arithmetic, and need the registers more than fewer loads.
        high = any(len(term.factors) >= HIGH_DEGREE for term in terms)
        if high and all(self.rows(term.output) == BATCHED for term in terms):
            return None
        columns: dict[int, int] = defaultdict(int)
        for buffer in _buffers_of(terms):
            rows = self.buffers[buffer].rows
            if isinstance(rows, Indexed) and rows.index in self.target.grouped:
                columns[rows.index] += self.buffers[buffer].size
        return max(columns, key=columns.__getitem__, default=None)

    def _lanes_with_relayout(self, terms: Sequence[Term], owner: int | None, reason: str) -> None:
        """Rows that are gathered or scattered once an edge are transposed once a row instead."""
        written = {term.output.buffer for term in terms}
        afterwards = []
        for buffer in _buffers_of(terms):
            rows = self.buffers[buffer].rows
            if owner is None or self.target.few_rows or not scattered(rows, owner) or not strided(terms, buffer):
                continue
            if buffer not in written and not self.buffers[buffer].features:
                terms = self._transposed(terms, buffer, rows)
            elif buffer in written and not self.target.deterministic:
                terms, size, copies = relayout(terms, buffer, len(self.buffers))
                self.scratch(size, rows)
                afterwards.append(([reverse(copy) for copy in copies], rows))
        self._lanes(terms, owner, reason)
        for copies, rows in afterwards:
            self._lanes(copies, None, "restores the layout of scattered rows", rows)

    def _lanes(
        self, terms: Sequence[Term], owner: int | None, reason: str, over: Rows = BATCHED, final: bool = False
    ) -> None:
        program, inputs, outputs = self._extract(terms, over)
        program = normalize(program)
        groups, registers = schedule(program, owner, self.target.device, self.itemsize)
        writers = Writers(program, owner, groups)
        contended = [n for n in range(len(outputs)) if self.target.deterministic and writers.contended(n)]
        if contended and final:
            self.matmul(terms, reason, over)
            return
        sums = []
        for number in contended:
            groups, scratch, added = separate(groups, number, program.outputs[number], owner)
            program = replace(program, outputs=(*program.outputs[:number], scratch, *program.outputs[number + 1 :]))
            parts = self.scratch(scratch.size, scratch.rows if over == BATCHED else over)
            sums.append([_renumber(term, {0: parts}, {0: outputs[number]}) for term in added])
            outputs[number] = parts
        writers = Writers(program, owner, groups) if contended else writers

        started, spilled = self._started(outputs, over), owned(program, owner)
        # Atomic adds cost less than another launch, but a species would take too many of them to stay accurate.
        if self.target.few_rows and not self.target.deterministic and is_graph(program):
            started, spilled = started | {*spilled}, ()
        kernel = LaneKernel(
            program=program,
            owner=owner,
            phases=phases(groups),
            zeroed=writers.incomplete() | started,
            spilled=spilled,
            double=self.itemsize == 8,
            warps=1,
            registers=registers,
            stages=1,
            groups=tuple(writers.with_atomics(started)),
            least_rows=_least_rows(program, groups, self.itemsize),
        )
        if groups:
            self.steps.append(Step(kernel, tuple(inputs), tuple(outputs), reason, over))
        for added in sums:
            self._add_up(added)

    def _add_up(self, terms: Sequence[Term]) -> None:
        source, rows = self.rows(terms[0].factors[0]), self.rows(terms[0].output)
        index = rows.index if isinstance(rows, Indexed) and source == BATCHED else None
        reason, copies = "adds partial sums in a fixed order", [len(term.coefficients) for term in terms]
        if max(copies) > MOST_COPIES or sum(copies) > MOST_PARTIAL_SUMS:
            self.matmul(terms, reason, source)
        else:
            self._lanes(terms, index, reason, source, final=True)

    def _started(self, outputs: Sequence[int], over: Rows) -> frozenset[int]:
        """Which outputs may hold a value already. Shared ones do not count: each run writes a partial sum."""
        earlier = {output for step in self.steps for output in step.outputs}
        return frozenset(
            number
            for number, output in enumerate(outputs)
            if (over != BATCHED or not isinstance(self.buffers[output].rows, Shared))
            and (output in earlier or (self.in_pieces and over == BATCHED != self.buffers[output].rows))
        )

    def _extract(self, terms: Sequence[Term], over: Rows) -> tuple[Program, list[int], list[int]]:
        """These terms as a program of their own, and the buffers that it reads and writes."""
        inputs = sorted({factor.buffer for term in terms for factor in term.factors})
        outputs = sorted({term.output.buffer for term in terms})
        sides = [
            tuple(self.buffers[n] if over == BATCHED else Buffer(self.buffers[n].size) for n in side)
            for side in (inputs, outputs)
        ]
        numbers = [{buffer: n for n, buffer in enumerate(side)} for side in (inputs, outputs)]
        return Program(sides[0], sides[1], tuple(_renumber(term, *numbers) for term in terms)), inputs, outputs


def _least_rows(program: Program, groups: Sequence[Group], itemsize: int) -> int:
    """Of a run, for its jobs to be worth starting."""
    moved = sum(b.size for b in (*program.inputs, *program.outputs) if isinstance(b.rows, Batched)) * itemsize
    least = max([group.rows for group in groups], default=1)
    while least * max(moved, 64) < LEAST_JOB_BYTES * sum(group.jobs for group in groups):
        least *= 2
    return least


def _buffers_of(terms: Sequence[Term]) -> list[int]:
    return sorted({access.buffer for term in terms for access in term.accesses})


def _renumber(term: Term, inputs: dict[int, int], outputs: dict[int, int]) -> Term:
    factors = tuple(replace(factor, buffer=inputs[factor.buffer]) for factor in term.factors)
    return replace(term, output=replace(term.output, buffer=outputs[term.output.buffer]), factors=factors)
