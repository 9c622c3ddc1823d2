"""A pad kernel copies packed triangles into rectangles that it fills with zeros, or back out of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from stp.codegen.emit_runs import emit_runs
from stp.codegen.runs import RunKernel
from stp.codegen.source import Source, load, store
from stp.codegen.triangles import Packed
from stp.ir import Buffer, Program

BLOCK, WARPS = 1024, 4


@dataclass(frozen=True)
class PadKernel(RunKernel):
    groups: tuple[tuple[Packed, int], ...]  # each with the offset of its rectangle
    adds: bool  # to what an earlier step wrote

    def describe(self) -> list[str]:
        shapes = (f"{triangle.height} x {triangle.length} x {triangle.width}" for triangle, _ in self.groups)
        return [f"group {number}: {shape}" for number, shape in enumerate(shapes)]


def plan_padding(source: Buffer, target: Buffer, places: Mapping[Packed, int], adds: bool) -> PadKernel:
    """For triangles of one buffer that are all read or all written, and then do not overlap."""
    complete = not next(iter(places)).written or sum(triangle.size for triangle in places) == target.size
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
    source_size, target_size = kernel.program.inputs[0].size, kernel.program.outputs[0].size

    def emit_group(source: Source, number: int) -> None:
        triangle, offset = kernel.groups[number]
        line = triangle.length * triangle.width
        source.line(f"place = job * {BLOCK} + tl.arange(0, {BLOCK})")
        source.line(f"u, inside = place // {line}, place < {triangle.padded_size}")
        source.line(f"upper = inside & (place % {line} >= u * {triangle.width})")
        packed, padded = f"({triangle.offset} + place - u * (u + 1) // 2 * {triangle.width})", f"({offset} + place)"
        read, written = (padded, packed) if triangle.written else (packed, padded)
        with source.block("for position in range(first, last):"):
            source.line("row = tl.cast(position, tl.int64)")
            value = load(f"in0 + row * {source_size} + {read}", ["upper"])
            mask = "upper" if triangle.written else "inside"
            source.line(store(f"out0 + row * {target_size} + {written}", value, [mask], kernel.adds))

    return emit_runs(kernel, [_jobs(triangle) for triangle, _ in kernel.groups], emit_group, {}, inline=True)


def _jobs(triangle: Packed) -> int:
    return -(-triangle.padded_size // BLOCK)
