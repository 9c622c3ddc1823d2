"""A pad kernel copies triangles of packed runs into rectangles that it fills with zeros, or back out of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from stp.codegen.device import Device
from stp.codegen.emit_runs import emit_runs
from stp.codegen.runs import RunKernel
from stp.codegen.source import Source, load, store
from stp.codegen.triangles import Runs
from stp.ir import Buffer, Program, Sizes

BLOCK, WARPS = 1024, 4


@dataclass(frozen=True)
class PadKernel(RunKernel):
    groups: tuple[tuple[Runs, int], ...]  # each with the offset of its rectangle
    adds: bool  # to what an earlier step wrote

    def run_length(self, sizes: Sizes, device: Device) -> int:
        return 1 + (sizes.batch * self.jobs >> 30)  # the grid has fewer than 2**31 programs

    def describe(self) -> list[str]:
        shapes = (f"{runs.height} x {runs.length} x {runs.width}" for runs, _ in self.groups)
        return [f"group {number}: {shape}" for number, shape in enumerate(shapes)]


def plan_padding(source: Buffer, target: Buffer, places: Mapping[Runs, int], adds: bool) -> PadKernel:
    """For runs of one buffer that are all read or all written, and then do not overlap."""
    complete = not next(iter(places)).written or sum(runs.size for runs in places) == target.size
    return PadKernel(
        program=Program((source,), (target,), ()),
        owner=None,
        phases=(sum(map(_jobs, places)),),
        zeroed=frozenset(() if complete and not adds else (0,)),
        spilled=(),
        double=False,
        warps=WARPS,
        stages=1,
        registers=None,
        groups=tuple(places.items()),
        adds=adds,
    )


def emit_padding(kernel: PadKernel) -> str:
    (source_size,), (target_size,) = (
        [b.size for b in side] for side in (kernel.program.inputs, kernel.program.outputs)
    )

    def emit_group(source: Source, number: int) -> None:
        runs, offset = kernel.groups[number]
        row = runs.length * runs.width
        source.line(f"place = job * {BLOCK} + tl.arange(0, {BLOCK})")
        source.line(f"run, inside = place // {row}, place < {runs.padded_size}")
        source.line(f"upper = inside & (place % {row} >= run * {runs.width})")
        packed, padded = f"({runs.offset} + place - run * (run + 1) // 2 * {runs.width})", f"({offset} + place)"
        read, written = (padded, packed) if runs.written else (packed, padded)
        with source.block("for position in range(first, last):"):
            source.line("row = tl.cast(position, tl.int64)")
            value = load(f"in0 + row * {source_size} + {read}", ["upper"])
            mask = "upper" if runs.written else "inside"
            source.line(store(f"out0 + row * {target_size} + {written}", value, [mask], kernel.adds))

    return emit_runs(kernel, [_jobs(runs) for runs, _ in kernel.groups], emit_group, {}, inline=True)


def _jobs(runs: Runs) -> int:
    return -(-runs.padded_size // BLOCK)
