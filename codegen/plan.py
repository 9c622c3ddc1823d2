"""A plan: the kernels and library calls that run a program, as data that can print itself."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stp.codegen.device import KIB, Device
from stp.codegen.emit_lanes import emit_lanes
from stp.codegen.emit_rows import emit_rows
from stp.codegen.emit_tiles import emit_tiles
from stp.codegen.lane_kernel import LaneKernel
from stp.codegen.matmul import MatmulPlan
from stp.codegen.pad_kernel import PadKernel, emit_padding
from stp.codegen.row_kernel import RowKernel
from stp.codegen.tile_kernel import TileKernel
from stp.ir import BATCHED, Buffer, Program, Rows, Sizes

Kernel = LaneKernel | TileKernel | RowKernel | PadKernel | MatmulPlan
KINDS = {LaneKernel: "lane", TileKernel: "tile", RowKernel: "row", PadKernel: "pad", MatmulPlan: "matmul"}


@dataclass(frozen=True)
class Target:
    """Everything that a plan depends on besides the program."""

    device: Device
    itemsize: int
    backend: str = "auto"
    grouped: frozenset[int] = frozenset()  # the indices whose rows are also listed by value
    deterministic: bool = False
    tf32: bool = False
    few_rows: bool = False  # whether further launches would cost more than they save


@dataclass(frozen=True)
class Step:
    """One kernel. It adds to its outputs if an earlier step has written them."""

    kernel: Kernel
    inputs: tuple[int, ...]  # positions in `Plan.buffers`
    outputs: tuple[int, ...]
    reason: str
    over: Rows = BATCHED  # its batch is the rows of a buffer of this kind

    def source(self) -> str:
        if isinstance(self.kernel, TileKernel):
            emitted = emit_tiles(self.kernel)
            return f"{emitted.packer}\n\n{emitted.kernel}"
        if isinstance(self.kernel, MatmulPlan):
            return self.kernel.source()
        if isinstance(self.kernel, PadKernel):
            return emit_padding(self.kernel)
        return emit_lanes(self.kernel) if isinstance(self.kernel, LaneKernel) else emit_rows(self.kernel)


@dataclass(frozen=True)
class Plan:
    program: Program
    target: Target
    buffers: tuple[Buffer, ...]  # the program's inputs, its outputs, then scratch space
    steps: tuple[Step, ...]
    double: bool  # whether the arithmetic is float64
    piece: int | None = None  # rows that the steps take at once, if scratch space would be large
    quick_rows: float = math.inf  # from which a plan for few rows gives way, even below `planner.many_rows`

    def piece_of(self, sizes: Sizes) -> int | None:
        """Pieces cost copies, which a batch of only two would not repay."""
        return self.piece if self.piece is not None and sizes.batch > 2 * self.piece else None

    def source(self) -> str:
        return "\n\n".join(f"# Step {n}: {step.reason}\n{step.source()}" for n, step in enumerate(self.steps))

    def explain(self, sizes: Sizes) -> str:
        program, device = self.program, self.target.device
        limits = f"{device.shared_memory // KIB} kB of shared memory, {device.registers} registers a thread"
        elements = sum(sizes.rows(buffer) * buffer.size for buffer in (*program.inputs, *program.outputs))
        flops = 2 * sizes.batch * sum(term.products for term in program.terms)
        lines = [
            f"{device.name}{f' ({limits})' if device.runs_triton else ''}, float{64 if self.double else 32}",
            f"{sizes.batch:,} rows, {len(program.terms):,} paths, "
            f"{_scaled(elements * self.target.itemsize)}B of operands, {_scaled(flops)}FLOP",
        ]
        if piece := self.piece_of(sizes):
            lines.append(f"in pieces of {piece:,} rows")
        for number, step in enumerate(self.steps):
            lines.append(f"step {number}   {KINDS[type(step.kernel)]:<8} {step.reason}")
            lines.extend(f"    {line}" for line in step.kernel.describe())
        return "\n".join(lines)


def _scaled(number: float) -> str:
    for prefix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.3g} {prefix}"
        number /= 1000
    return f"{number:.3g} T"
