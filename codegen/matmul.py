"""The batched-matmul plan: any program as a short list of tensor operations on one block of rows at a time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from numpy.typing import NDArray

from stp.codegen.device import MIB, Device
from stp.codegen.matmul_builder import Builder
from stp.codegen.matmul_costs import NARROW, STRIDED_ELEMENT, TYPICAL_ROWS, calls, flops, nanoseconds
from stp.codegen.matmul_features import emit_features, spelled_out
from stp.codegen.matmul_order import order_products
from stp.codegen.matmul_polynomials import emit_polynomials
from stp.codegen.matmul_products import emit_products
from stp.codegen.matmul_steps import Step, Storage, volume
from stp.codegen.matmul_terms import couples_each_channel, partition
from stp.codegen.matmul_triangles import join_triangles
from stp.ir import Program, Shared

GPU_BUDGET = 512 * MIB  # for a block's intermediates
CPU_CACHES = 4  # a step touches only part of a block: of budgets from 0.5 to 28 MiB, 8 was fastest on a Zen 5 core
ALIGNMENT = 16  # elements
SHORTEST_PART = 192  # rows. Steps on fewer are too small for torch to use threads

# A float32 sum of n numbers in a row is off by about 2e-8 * sqrt(n). A CPU's BLAS sums so if a factor is narrow.
DEPTH, SHORT_DEPTH = 1024, 64


@dataclass(frozen=True, eq=False)
class MatmulPlan:
    program: Program
    transposed: bool  # whether the rows are innermost in scratch
    setup: tuple[Step, ...]  # once for a call
    steps: tuple[Step, ...]  # once for a block
    constants: tuple[NDArray, ...]
    starts: Mapping[Storage, int]  # where scratch begins: among the elements of each row if batched, else of the call
    row_scratch: int  # elements
    call_scratch: int
    row_bytes: int  # all that a row of the block occupies, with what torch allocates within steps
    block: int  # the most rows that are computed at once
    lasting: int  # elements of scratch that a CPU keeps between calls, for all plans together
    depth: int  # a matrix product sums over rows in parts of at least this length

    def scratch(self, rows: int) -> int:
        """The elements that a block of this many rows needs."""
        return self.call_scratch + rows * self.row_scratch

    def divide(self, batch: int, threads: int) -> tuple[int, int]:
        """The rows of a block, and the number of parts in it that are each transposed on their own.

        Torch shares a step among threads by its outermost axis. Unless that is a part, each step of a transposed block
        gives a thread other elements than the last one did, which it must fetch from another core's cache.
        """
        if threads > 1 and batch >= 2 * SHORTEST_PART and self.has_parts:
            room = (self.lasting - self.call_scratch - 1) // max(self.row_scratch, 1)
            rows = batch // -(-batch // max(self.block, min(threads * self.block, room)))
            if (parts := min(threads, rows // SHORTEST_PART)) > 1:
                return rows - rows % parts, parts
        return -(-batch // -(-batch // self.block)), 1

    @cached_property
    def has_parts(self) -> bool:
        """Threads share a table of polynomials by its slots in any case."""
        return self.transposed and all(step.operation != "polynomials" for step in self.steps)

    def depth_of(self, step: Step) -> int:
        return _depth(step, self.depth)

    @property
    def flops(self) -> int:
        """For each row."""
        return sum(map(flops, self.steps))

    @property
    def launches(self) -> int:
        """About how many torch calls a call with one block makes."""
        return sum(map(calls, self.setup + self.steps))

    def nanoseconds(self, itemsize: int) -> float:
        """An estimate for each row, on a CPU."""
        return sum(nanoseconds(step, min(self.block, TYPICAL_ROWS), itemsize) for step in self.setup + self.steps)

    def describe(self) -> list[str]:
        counts = Counter(step.operation.replace("_", " ") for step in self.setup + self.steps)
        return [
            f"{self.launches} calls: " + (", ".join(f"{n} {name}" for name, n in counts.most_common()) or "none"),
            f"{self.flops:,} FLOPs and {self.row_bytes:,} bytes of intermediates a row",
            f"blocks of up to {self.block:,} rows" + ", which lie innermost" * self.transposed,
        ]

    def source(self) -> str:
        lines = ["# storage+offset[extent:stride, ...] is a strided view"]
        lines += ["# in storage.T, the rows are innermost, and other strides count in whole blocks"] * self.transposed
        lines += [*map(str, self.setup), f"for each block of n <= {self.block} rows:"]
        return "\n".join(lines + ([f"    {step.later()}" for step in self.steps] or ["    pass"])) + "\n"


def plan_matmul(program: Program, device: Device, itemsize: int) -> MatmulPlan:
    """Plan a normalised program. A CPU is slow along short axes, so there it may pay to put the rows innermost."""
    plan = arrange(program, device, itemsize, transposed=False)
    columns = sum(buffer.size for buffer in program.inputs + program.outputs if not isinstance(buffer.rows, Shared))
    if device.runs_triton or plan.nanoseconds(itemsize) <= STRIDED_ELEMENT * columns:  # too quick to transpose
        return plan
    ways = (False, True) if any(map(couples_each_channel, program.terms)) else (False,)
    others = (arrange(program, device, itemsize, transposed=True, outer=outer) for outer in ways)
    return min(plan, *others, key=lambda plan: plan.nanoseconds(itemsize))


def arrange(program: Program, device: Device, itemsize: int, transposed: bool, outer: bool = False) -> MatmulPlan:
    """The plan with the rows outermost in scratch, or innermost. See `partition` for `outer`."""
    program = spelled_out(program) if any(buffer.features for buffer in program.inputs) else program
    dense, polynomials = partition(program.terms, device.runs_triton, outer)
    builder = Builder(program, device.runs_triton, transposed, dense)
    for number, buffer in enumerate(program.inputs):
        if buffer.features:
            emit_features(number, builder)
    emit_products(order_products(join_triangles(dense, builder), builder), builder)
    for terms in polynomials:
        emit_polynomials(terms, builder)
    steps, setup = tuple(builder.finish()), tuple(builder.setup)

    starts, row_scratch, call_scratch = _allocate(setup + steps)
    depth = DEPTH if device.runs_triton else SHORT_DEPTH
    row_bytes = itemsize * (row_scratch + max((_temporary(step, depth) for step in steps), default=0))
    # Every block passes over the shared operands, so smaller blocks than those would save no traffic.
    shared = itemsize * sum(storage.size for storage in builder.inputs + builder.outputs if not storage.batched)
    budget = GPU_BUDGET if device.runs_triton else max(CPU_CACHES * device.cache, shared)
    block = max(1, budget // max(row_bytes, 1))
    constants = tuple(builder.constants)
    lasting = 2 * CPU_CACHES * device.cache // itemsize
    sizes = row_scratch, call_scratch, row_bytes, block, lasting
    return MatmulPlan(program, transposed, setup, steps, constants, starts, *sizes, depth)


def _allocate(steps: Sequence[Step]) -> tuple[dict[Storage, int], int, int]:
    """Place the scratch. Rows reuse memory that no later step reads, which keeps a block in the cache."""
    last = {view.storage: n for n, step in enumerate(steps) for view in step.views}
    starts: dict[Storage, int] = {}
    live: list[tuple[int, int, int]] = []  # start, stop, last use
    row_scratch = call_scratch = 0
    for n, step in enumerate(steps):
        for storage in (view.storage for view in step.views):
            if storage.kind != "scratch" or storage in starts:
                continue
            size = storage.size + -storage.size % ALIGNMENT
            if not storage.batched:
                starts[storage], call_scratch = call_scratch, call_scratch + size
                continue
            live, start = sorted(entry for entry in live if entry[2] >= n), 0
            for begin, stop, _ in live:
                if begin - start >= size:
                    break
                start = stop
            live.append((start, start + size, last[storage]))
            starts[storage], row_scratch = start, max(row_scratch, start + size)
    return starts, row_scratch, call_scratch


def _depth(step: Step, least: int) -> int:
    """Wider products take longer parts, whose results then stay small beside their factors."""
    return min(DEPTH, max(least, least * min(step.target.shape[-2:]) // NARROW))


def _temporary(step: Step, depth: int) -> int:
    """The elements for each row that torch allocates during a step."""
    if step.sums_rows:
        return math.ceil(volume(step.target.shape) * -step.sources[0].shape[-1] / _depth(step, depth))
    return volume(step.target.shape) if step.operation in ("sum", "polynomials") and step.target.batched else 0
