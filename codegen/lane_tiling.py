"""What terms cost in registers, instructions and time, once their modes are laid across a warp's threads."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stp.codegen.device import Device
from stp.codegen.factoring import Expressions, Sum, Value, axes_of
from stp.codegen.grouping import Element, Piece, components, fill, pack, peak
from stp.codegen.lane_features import ancestry
from stp.codegen.runs import Axis, constant_in_run, scattered
from stp.ir import Access, Batched, Program, Rows
from stp.passes import drop_zeros, merge_terms

VECTOR_BYTES = 16  # the widest load of a thread
# An H100 slows down past about 2,000. SevenNet's gradient took 5.4 ms with all its code running at once, else 2.4.
MOST_INSTRUCTIONS = 1800
FEATURE_INSTRUCTIONS = 6
SPARE_REGISTERS = 24  # that a budget leaves for intermediate values
SPARE_FOR_LOADS = 6  # of those; with 24, the convolutions of SevenNet and NequIP were 10 to 17% slower
# What one multiprocessor of an H100 gets through in a cycle.
ISSUE_RATE, MEMORY_BYTES, CACHE_BYTES = 2.3, 13, 32
ATOMIC_COST = 6  # in loads; with less, SevenNet's gradient repeats its atomic adds in more groups, and is 8% slower


def vector_width(each: int, itemsize: int, axes: Sequence[Axis]) -> int:
    """The neighbouring channels of a thread that has so many elements. Triton allows none that the last axis cuts."""
    return math.gcd(each, VECTOR_BYTES // itemsize, axes[-1].block, axes[-1].extent) if axes else 1


class _Arithmetic(NamedTuple):
    instructions: int
    registers: int  # for values that are used more than once


class Tiling:
    """One choice of blocks for the terms that have the same extents."""

    def __init__(
        self, program: Program, owner: int | None, device: Device, itemsize: int, axes: tuple[Axis, ...], rows: int
    ) -> None:
        self.program, self.owner, self.device, self.itemsize = program, owner, device, itemsize
        self.axes, self.rows = axes, rows
        self.weight, self.cost = functools.cache(self._weight), functools.cache(self._cost)
        self._arithmetic = functools.cache(self._measure)

        # As Triton lays a tile out: a vector for each thread along the last axis, then threads from the inside out.
        threads, blocks = device.lanes, [axis.block for axis in axes]
        self.vector = vector_width(max(1, rows * math.prod(blocks) // threads), itemsize, axes)
        self.per_thread = [1] * len(axes)
        for number, block in reversed(list(enumerate(blocks))):
            across = max(1, min(threads, block // (self.vector if number == len(axes) - 1 else 1)))
            self.per_thread[number], threads = block // across, threads // across

    def cut(self, pieces: Sequence[Piece], registers: float) -> list[list[Piece]]:
        def wide(element: Element) -> bool:
            return any(element.access.strides)

        def streamed(element: Element) -> bool:
            return wide(element) and isinstance(self.rows_of(element), Batched)

        fits = functools.partial(self.fits, registers=registers)
        if not self.axes:
            return fill(pieces, fits)
        # Short jobs stream memory best, so unrelated pieces share a group only to spare a loop or a sum across threads.
        spares = any(self.held(e) or (e.written and not wide(e)) for piece in pieces for e in piece.elements)
        parts = [pieces] if spares else components(pieces, lambda piece: filter(wide, piece.elements))
        return [group for part in parts for group in pack(part, fits, (wide, streamed))]

    def fits(self, pieces: Sequence[Piece], registers: float) -> bool:
        # Factoring takes longest, so it is left out for pieces whose elements alone are too many.
        if (live := self._live(pieces)) > registers:
            return False
        return live + self._temporaries(pieces) <= registers and self.instructions(pieces) <= MOST_INSTRUCTIONS

    def registers(self, pieces: Sequence[Piece]) -> int:
        return self._live(pieces) + self._temporaries(pieces)

    def instructions(self, pieces: Sequence[Piece]) -> int:
        """Of one step."""
        total = 30 + sum(self._arithmetic(piece).instructions for piece in pieces)
        if any(buffer.features for buffer in self.program.inputs):
            total += FEATURE_INSTRUCTIONS * len(ancestry(self.program, Piece.join(pieces).elements))
        for element in self._moved(pieces):
            total += 1 + -(-self.weight(element) // self.vector)
            if element.written:
                interleaved = max(element.access.strides[-1:], default=0) > 1
                total += self._reduction(element.access) + 3 * self.weight(element) * interleaved
        # With no channels to spread them over, float64 constants take two instructions each.
        return total if self.axes or self.itemsize == 4 else total * 3 // 2

    def cycles(self, pieces: Sequence[Piece]) -> float:
        """Of one multiprocessor for one row: a soft maximum of three limits, which overlap but not perfectly."""
        blocks = [axis.block for axis in self.axes]
        sizes = {element: element.access.size(blocks) * self.itemsize for element in self._moved(pieces)}
        issue = self.instructions(pieces) * self.itemsize / 4 / self.rows / ISSUE_RATE
        streamed = sum(size for element, size in sizes.items() if isinstance(self.rows_of(element), Batched))
        # With the widest vectors more rows are open at once, which measured 3% slower.
        memory = streamed / MEMORY_BYTES * (1.03 if self.vector == 4 and self.owner is None else 1)
        cache = sum(size * self._cache_cost(element) for element, size in sizes.items()) / CACHE_BYTES
        return float(math.prod(axis.blocks for axis in self.axes) * (issue**3 + memory**3 + cache**3) ** (1 / 3))

    def expressions(self) -> Expressions:
        return Expressions(self.cost, lambda access: self.held(Element(False, access)))

    def sums(self, expressions: Expressions, piece: Piece) -> dict[Access, Sum]:
        """For each output element of the piece. Terms may cancel, which leaves an empty sum."""
        sums = expressions.add(drop_zeros(merge_terms(self.program.with_terms(piece.terms))).terms)
        return sums | {term.output: () for term in piece.terms if term.output not in sums}

    def rows_of(self, element: Element) -> Rows:
        return (self.program.outputs if element.written else self.program.inputs)[element.access.buffer].rows

    def held(self, element: Element) -> bool:
        return constant_in_run(self.rows_of(element), self.owner)

    def _cost(self, axes: frozenset[int]) -> int:
        """The numbers that a thread has of a value with these axes."""
        return math.prod(self.per_thread[axis] for axis in axes)

    def _cache_cost(self, element: Element) -> int:
        return ATOMIC_COST if element.written and scattered(self.rows_of(element), self.owner) else 1 + element.written

    def _live(self, pieces: Sequence[Piece]) -> int:
        held = frozenset(filter(self.held, frozenset().union(*(piece.elements for piece in pieces))))
        moving = peak(pieces, lambda e: 0 if e in held else self.weight(e))
        if self.owner is not None:  # a walk has all of a step's loads in flight at once, or else it spills
            moving = max(moving, sum(self.weight(e) for e in self._moved(pieces) if not e.written) - SPARE_FOR_LOADS)
        live = sum(map(self.weight, held)) + moving
        # With several rows a step, addresses and masks differ between threads and take their registers.
        return live + 32 * (self.rows > 1)

    def _temporaries(self, pieces: Sequence[Piece]) -> int:
        return max(0, max(self._arithmetic(piece).registers for piece in pieces) - SPARE_REGISTERS)

    def _weight(self, element: Element) -> int:
        return self.cost(axes_of(element.access)) * self.itemsize // 4

    def _moved(self, pieces: Sequence[Piece]) -> set[Element]:
        elements = frozenset().union(*(piece.elements for piece in pieces))
        stored = (e for e in elements if e.written or not self.program.inputs[e.access.buffer].computes(e.access))
        return {element for element in stored if not self.held(element)}

    def _measure(self, piece: Piece) -> _Arithmetic:
        expressions = self.expressions()
        sums = [*self.sums(expressions, piece).values(), *expressions.values]
        uses = Counter(f for total in sums for addend in total for f in addend.factors if isinstance(f, Value))
        kept = sum(self.cost(value.axes) for value, count in uses.items() if count > 1 and value.axes)
        return _Arithmetic(expressions.instructions(sums), kept * self.itemsize // 4)

    def _reduction(self, output: Access) -> int:
        """The instructions that sum over the axes an output lacks: within a thread, then by shuffles."""
        lacking = [number for number, stride in enumerate(output.strides) if not stride]
        shuffles = sum((self.axes[n].block // self.per_thread[n]).bit_length() - 1 for n in lacking)
        return self.cost(axes_of(output)) * (self.cost(frozenset(lacking)) - 1 + 2 * shuffles)
