"""Triton source for a row kernel."""

from __future__ import annotations

from collections.abc import Sequence

from stp.codegen.emit_runs import emit_runs, named_buffers
from stp.codegen.emit_stacks import span, within
from stp.codegen.row_kernel import RowGroup, RowKernel
from stp.codegen.runs import Axis
from stp.codegen.source import Source, address, load, store
from stp.ir import Access, Indexed


def emit_rows(kernel: RowKernel) -> str:
    def emit_group(source: Source, number: int) -> None:
        _emit_group(source, kernel, kernel.groups[number])

    return emit_runs(kernel, [group.jobs for group in kernel.groups], emit_group, {}, inline=len(kernel.groups) == 1)


def _emit_group(source: Source, kernel: RowKernel, group: RowGroup) -> None:
    buffers, rows, columns = named_buffers(kernel), group.rows, group.columns

    def tile(side: str, access: Access, *axes: tuple[str, Axis]) -> tuple[str, Sequence[str]]:
        """Its pointers and masks. A stride of zero is spelled out, as the tile needs both axes."""
        name = f"{side}{access.buffer}"
        kind, size = buffers[name].rows, buffers[name].size
        row = f"tl.load(index{kind.index} + position)" if isinstance(kind, Indexed) else "position"
        steps = [(f"{index} * {stride}", 1) for (index, _), stride in zip(axes, access.strides, strict=True)]
        masks = [mask for index, axis in axes for mask in within(index, axis)]
        return address(name, access.offset, [(f"tl.cast({row}, tl.int64)", size), *steps]), masks

    source.line(f"# {group.describe()}")
    source.line(f"row = job // {columns.blocks} * {rows.block} + {span(rows.block, 0)}")
    source.line(f"column = job % {columns.blocks} * {columns.block} + {span(columns.block, 1)}")
    with source.block("for position in range(first, last):"):
        source.line(f"total = tl.zeros([{rows.block}, {columns.block}], tl.float{64 if kernel.double else 32})")
        for found in group.passes:
            coefficient, left, right, inner = found
            start = "step" if found.unrolled else "start"  # an unrolled loop's variable outlives it
            across, down = (f"({start} + {span(inner.block, axis)})" for axis in (1, 0))
            first = load(*tile("in", left, ("row", rows), (across, inner)))
            second = load(*tile("in", right, (down, inner), ("column", columns)))
            if found.unrolled:
                with source.block(f"for step in tl.static_range({inner.extent}):"):
                    source.line(f"total += {first} * {coefficient!r} * {second}")
                continue
            with source.block(f"for start in range(0, {inner.extent}, {inner.block}):"):
                source.line(f"left = {first}")
                source.line(f"right = {second}")
                source.line(f'total += tl.dot(left, right, input_precision="{group.precision}") * {coefficient!r}')
        pointer, masks = tile("out", group.output, ("row", rows), ("column", columns))
        source.line(store(pointer, "total", masks, group.output.buffer in kernel.atomic))
