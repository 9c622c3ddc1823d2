"""Triton source that finds a program's run and job, and that adds spill runs to their owners."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from stp.codegen.runs import RunKernel, constant_in_run, next_power_of_two, owned
from stp.codegen.source import Source
from stp.ir import Buffer, Indexed, Shared

SPILL_COLUMNS, SPILL_TILE = 512, 8192  # the widest tile that adds up spills, and its elements
SPILL_REGISTERS = 96  # with no limit, the assembler takes fewer, and waits for each load before the next
SPILL_RUNS = 16  # that one program looks at: their owners are served one after another


def named_buffers(kernel: RunKernel) -> dict[str, Buffer]:
    inputs = {f"in{n}": buffer for n, buffer in enumerate(kernel.program.inputs)}
    return inputs | {f"out{n}": buffer for n, buffer in enumerate(kernel.program.outputs)}


def emit_runs(
    kernel: RunKernel,
    jobs: Sequence[int],
    emit_group: Callable[[Source, int], None],
    extras: Mapping[str, Buffer],
    inline: bool,
) -> str:
    """A kernel that calls one function for each group of jobs, with the run's positions `first` to `last`.

    Its arguments are the inputs, the outputs, the `extras`, a spill buffer for each spilled output, the prepared
    indices, and three counts. A buffer whose row is constant in a run reaches the groups pointing at that row.
    """
    source, buffers = Source(), named_buffers(kernel) | dict(extras)
    indices = [f"index{index}" for index in kernel.indices]
    passed = [*buffers, *indices, "first", "last", *(["order"] if kernel.owner is not None else [])]
    for number in range(len(jobs)):
        with source.function(f"group{number}", [*passed, "job"], inline=inline):
            emit_group(source, number)

    spills = [f"spill{number}" for number in kernel.spilled]
    with source.function("kernel", [*buffers, *spills, *indices], counts=["batch", "length", "spills"]):
        _find_job(source, kernel.phases)
        _find_run(source, kernel.owner)
        if kernel.owner is not None and kernel.zeroed >= set(owned(kernel.program, kernel.owner)):
            with source.block("if first == last:"):
                source.line("return")
        for name, buffer in buffers.items():
            if isinstance(buffer.rows, Shared) and name.startswith("out"):
                source.line(f"{name} += run.to(tl.int64) * {buffer.size}  # a partial sum for each run")
            elif isinstance(buffer.rows, Indexed) and constant_in_run(buffer.rows, kernel.owner):
                source.line(f"{name} += owner.to(tl.int64) * {buffer.size}")
        for number in kernel.spilled:
            with source.block("if spilling:"):
                source.line(f"out{number} = spill{number} + run.to(tl.int64) * {buffers[f'out{number}'].size}")
        for number, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(jobs)])):
            with source.block(f"if (job >= {start}) & (job < {end}):"):
                source.line(f"group{number}({', '.join(passed)}, job - {start})")
    return str(source)


def _find_job(source: Source, phases: Sequence[int]) -> None:
    """Phases follow one another through the grid. Within one, a run's jobs are neighbours."""
    source.line(f"program, runs = tl.program_id(0), tl.num_programs(0) // {sum(phases)}")
    source.line(f"run, job = program // {phases[0]}, program % {phases[0]}")
    for start, jobs in zip(itertools.accumulate(phases), phases[1:], strict=False):
        with source.block(f"if program >= runs * {start}:"):
            source.line(f"run = (program - runs * {start}) // {jobs}")
            source.line(f"job = (program - runs * {start}) % {jobs} + {start}")


def _find_run(source: Source, owner: int | None) -> None:
    if owner is None:
        source.line("first = run * length")
        source.line("last = first + tl.minimum(length, batch - first)")
        return
    source.line("# An owner with more than `length` rows stops at a multiple of it; spill runs take the rest.")
    source.line(f"order, owner, spilling = index{owner} + batch, run - spills, run < spills")
    with source.block("if spilling:"):
        source.line(f"owner = tl.load(index{owner} + tl.load(order + run * length))")
    source.line("first, last = tl.load(order + batch + owner), tl.load(order + batch + owner + 1)")
    with source.block("if last - first > length:"):
        source.line("cut = tl.where(spilling, run + 1, tl.cdiv(first, length)) * length")
        source.line("first, last = tl.where(spilling, run * length, first), tl.minimum(cut, last)")
    with source.block("elif spilling:"):
        source.line("return")


def emit_spills(size: int) -> str:
    """A program takes some spill runs and a block of columns. An owner's first spill run adds all of its others."""
    source, blocks, width = Source(), -(-size // SPILL_COLUMNS), min(SPILL_COLUMNS, next_power_of_two(size))
    height = min(256, SPILL_TILE // width)
    with source.function("find", ["index", "run", "batch", "length"]):
        source.line("owner = tl.load(index + tl.load(index + batch + run * length))")
        source.line("first, last = tl.load(index + batch + batch + owner), tl.load(index + batch + batch + owner + 1)")
        source.line("return owner, last, (last - first > length) & (run == tl.cdiv(first, length))")
    with source.function("kernel", ["out", "spill", "index"], counts=["batch", "length", "spills"]):
        source.line(f"start, block = tl.program_id(0) // {blocks} * {SPILL_RUNS}, tl.program_id(0) % {blocks}")
        source.line(f"column = block * {width} + tl.arange(0, {width})")
        source.line(f"own = tl.minimum(start + tl.arange(0, {SPILL_RUNS}), spills - 1)")
        source.line("waiting = find(index, own, batch, length)[2]")
        with source.block("while tl.max(waiting.to(tl.int32)) > 0:"):
            source.line("run = tl.min(tl.where(waiting, own, spills))")
            source.line("waiting &= own != run")
            source.line("owner, last, _ = find(index, run, batch, length)")
            source.line(f"total = tl.zeros([{width}], out.dtype.element_ty)")
            with source.block(f"for first in range(run, tl.cdiv(last, length), {height}):"):
                source.line(f"runs = (first + tl.arange(0, {height})[:, None]).to(tl.int64)")
                source.line(f"live = (runs < tl.cdiv(last, length)) & (column < {size})")
                source.line(f"total += tl.sum(tl.load(spill + runs * {size} + column, mask=live, other=0), 0)")
            source.line(f"row = out + owner.to(tl.int64) * {size} + column")
            source.line(f"tl.store(row, tl.load(row, mask=column < {size}) + total, mask=column < {size})")
    return str(source)


def spill_programs(size: int, spills: int) -> int:
    return -(-size // SPILL_COLUMNS) * -(-spills // SPILL_RUNS)
