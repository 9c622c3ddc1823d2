"""A lane kernel as data: channels lie across a warp's threads, and coefficients are unrolled as constants.

A job is a group of terms and a block of its channels. It walks its run a few rows at a time, and what is the same all
along the run stays in registers.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from stp.codegen.device import Device
from stp.codegen.factoring import Sum
from stp.codegen.grouping import Element
from stp.codegen.runs import Axis, RunKernel, is_graph
from stp.ir import BATCHED, SHARED, Access, Sizes

LONGEST_RUN = 1024  # rows
LONGEST_SUM = 192  # steps; a longer float32 sum has over twice the error of the library's matrix product
# From 30 products on an H100: a run repays its shared operands once it streams `SHARED_COST * (3 + step)` times as
# much. Longer runs took up to 1.7 times as long, as their jobs drift apart.
SHARED_COST = 6
UNCUT = 6  # a graph's nodes stay whole if they fill one in so many of the places for warps
# Elements at consecutive offsets, which move between memory and registers as one tile. This makes `mul_ir` free.
Bundle = tuple[Access, ...]


@dataclass(frozen=True)
class Write:
    elements: Bundle
    target: Access  # where the first element goes
    folded: bool = False  # whether its elements are summed across threads together, as they are written
    atomic: bool = False
    spread: tuple[int, ...] = ()  # for each axis, how far apart the partial sums of its blocks go


@dataclass(frozen=True)
class Prefetch:
    """Columns of an input to call into the cache a step before they are loaded."""

    buffer: int
    offsets: tuple[int, ...]
    wide: bool  # whether they move with the block of channels


@dataclass(frozen=True)
class Computed:
    """A feature of an input."""

    element: Access
    value: Sum
    inverse_root: bool


@dataclass(frozen=True)
class Stage:
    """The arithmetic of about one path, the writes that it completes, and loads for it and for later stages."""

    loads: tuple[Bundle, ...]
    features: tuple[Computed, ...]
    values: tuple[tuple[int, Sum], ...]
    sums: tuple[tuple[Access, Sum], ...]
    settled: tuple[Access, ...]  # output elements whose shares so far are now summed across threads
    writes: tuple[Write, ...]


@dataclass(frozen=True)
class Group:
    axes: tuple[Axis, ...]
    rows: int  # rows of a step
    vector: int  # neighbouring channels that one thread has
    prefetches: tuple[Prefetch, ...]
    before: tuple[Bundle, ...]  # loaded once a run
    stages: tuple[Stage, ...]
    after: tuple[Write, ...]  # summed along the run and written once
    scales: tuple[tuple[Element, float], ...]  # of held elements: after a load, or before a write
    carried: frozenset[Access]  # scattered elements, summed for as long as their row stays the same
    steady: frozenset[Access]  # output elements with a term that is the same for every row of a run
    subtotals: bool  # whether a stage adds up its share of a sum along the run before it adds that to the total
    terms: int
    registers: int  # that a thread needs for elements of the operands
    instructions: int  # of a step, estimated
    cycles: float  # of one multiprocessor for one row, estimated

    @property
    def jobs(self) -> int:
        return math.prod(axis.blocks for axis in self.axes)

    @property
    def tile(self) -> str:
        return " x ".join([str(self.rows), *(str(axis.block) for axis in self.axes)])

    @property
    def writes(self) -> tuple[Write, ...]:
        return (*(write for stage in self.stages for write in stage.writes), *self.after)


@dataclass(frozen=True)
class LaneKernel(RunKernel):
    groups: tuple[Group, ...]
    least_rows: int  # of a run, for a program to be worth starting

    def run_length(self, sizes: Sizes, device: Device) -> int:
        """The most rows in a run: enough to repay starting it and writing its sums, but with work for every warp."""
        filling, least = sizes.batch * self.jobs // (32 * device.processors), super().run_length(sizes, device)
        if self.owner is not None:
            typical = sizes.batch // max(1, sizes.indexed[self.owner])
            # Unlike species, a graph's nodes have about as many rows each. Cutting them pays only on an idle device.
            uncut = self.on_graph and typical <= UNCUT * filling
            length = max(16, min(max(128, 2 * typical), self.most_rows, sizes.batch if uncut else filling))
        elif any(group.after for group in self.groups):
            length = max(least, self.least_rows, 8, min(filling // 2, self.most_rows, self.repaying_rows))
        else:
            length = max(least, min(self.least_rows, filling))
        return length + -length % self.step

    @functools.cached_property
    def on_graph(self) -> bool:
        return is_graph(self.program)

    @functools.cached_property
    def most_rows(self) -> int:
        sums = () if self.double else (LONGEST_SUM * group.rows for group in self.groups if group.after)
        return min([LONGEST_RUN, *sums])

    @functools.cached_property
    def repaying_rows(self) -> int:
        buffers = (*self.program.inputs, *self.program.outputs)
        shared, batched = (sum(b.size for b in buffers if b.rows == rows) for rows in (SHARED, BATCHED))
        return SHARED_COST * (3 + self.step) * shared // max(1, batched)

    @functools.cached_property
    def step(self) -> int:
        return max(group.rows for group in self.groups)

    def describe(self) -> list[str]:
        lines = [] if self.owner is None else [f"a run is the rows that share a value of index {self.owner}"]
        for number, group in enumerate(self.groups):
            channels = " x ".join(str(axis.extent) for axis in group.axes) or "no"
            atomic = ", adds atomically" if any(write.atomic for write in group.writes) else ""
            lines.append(
                f"group {number}: {group.terms} terms, {channels} channels, tiles of {group.tile}, "
                f"{group.registers} registers{atomic}"
            )
        return lines
