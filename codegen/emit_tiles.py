"""Triton source for a tile kernel, and for the kernel that splits and packs its right operands beforehand."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from stp.codegen.emit_precision import guess_scales, multiply, scale_left, split_right
from stp.codegen.emit_runs import emit_runs
from stp.codegen.emit_stacks import StackEmitter, Tables, span, within
from stp.codegen.source import Source, address, load, store
from stp.codegen.tile_kernel import PACKED_ROWS, Coupled, Matrix, Plain, Product, Reduction, TileKernel
from stp.ir import BATCHED, SHARED, Buffer, Indexed


class TileSource(NamedTuple):
    """Both kernels take `packed`, `scales` and the two tables after the operands."""

    kernel: str
    packer: str  # also takes the indices, and the number of rows of `packed`
    packer_jobs: int
    packer_rows: int  # that one of its programs takes
    packed: Buffer
    scales: Buffer
    tables: Tables


class _Packing:
    """Where each right operand lies in a row of `packed` and of `scales`."""

    def __init__(self, kernel: TileKernel) -> None:
        self.parts = kernel.precision.parts
        self.starts: dict[Matrix | Plain, tuple[int, int]] = {}
        packed = scales = 0
        for operand in kernel.right_operands:
            self.starts[operand] = packed, scales
            scales += operand.packed_rows
            packed += operand.packed_rows * operand.outer.block * self.parts
        rows = BATCHED if kernel.reduces else SHARED if kernel.owner is None else Indexed(kernel.owner)
        self.packed, self.scales = Buffer(packed, rows), Buffer(scales, rows)

    def of_matrix(self, matrix: Matrix, step: str) -> tuple[list[str], str]:
        """The parts and scales of tile (`block`, `step`)."""
        (packed, scales), inner, outer = self.starts[matrix], matrix.inner.block, matrix.outer.block
        tile = f"(block * {matrix.steps} + {step})"
        steps = [
            (f"tl.cast({tile}, tl.int64)", self.parts * inner * outer),
            (span(inner, 0), 1),
            (span(outer, 1), inner),
        ]
        parts = [address("packed", packed + part * inner * outer, steps) for part in range(self.parts)]
        return parts, address("scales", scales, [(tile, inner), (f"tl.arange(0, {inner})", 1)])

    def of_rows(self, plain: Plain) -> tuple[list[str], str]:
        """The parts and scales of (`row`, `component`, `block`)."""
        (packed, scales), outer = self.starts[plain], plain.outer.block
        line, row = f"(block * {plain.height} + component)", "row.to(tl.int64)"
        steps = [(row, self.packed.size), (line, self.parts * outer), (span(outer, 1), 1)]
        parts = [address("packed", packed + part * outer, steps) for part in range(self.parts)]
        return parts, address("scales", scales, [(row, self.scales.size), (line, 1)])


def emit_tiles(kernel: TileKernel) -> TileSource:
    packing, tables = _Packing(kernel), Tables()

    def emit_group(source: Source, number: int) -> None:
        group, emitter = kernel.groups[number], _GroupEmitter(source, kernel, tables, packing)
        source.line(f"# {group.describe()}")
        if isinstance(group, Product):
            emitter.product(group)
        else:
            emitter.reduction(group)

    extras = {"packed": packing.packed, "scales": packing.scales, "offsets": Buffer(0), "coefficients": Buffer(0)}
    text = emit_runs(kernel, [group.jobs for group in kernel.groups], emit_group, extras, inline=not kernel.calls)
    source, first, rows = Source(), 0, PACKED_ROWS if kernel.reduces else 1
    jobs = sum(operand.packer_jobs for operand in kernel.right_operands)
    inputs = [f"in{number}" for number in range(len(kernel.program.inputs))]
    with source.function("kernel", [*inputs, *extras, *(f"index{index}" for index in kernel.indices)], ["last"]):
        source.line(f"first, number = tl.program_id(0) // {jobs} * {rows}, tl.program_id(0) % {jobs}")
        for operand in kernel.right_operands:
            with source.block(f"if (number >= {first}) & (number < {first + operand.packer_jobs}):"):
                source.line(f"job = number - {first}")
                _GroupEmitter(source, kernel, tables, packing).pack(operand)
            first += operand.packer_jobs
    return TileSource(text, str(source), jobs, rows, packing.packed, packing.scales, tables)


def _loops(matrix: Matrix, step: str) -> list[str]:
    """The values of the looped modes at a step. The blocks of the inner mode go fastest."""
    periods = (matrix.inner.blocks * math.prod(matrix.loops[:number]) for number in range(len(matrix.loops)))
    return [f"({step} // {period} % {extent})" for period, extent in zip(periods, matrix.loops, strict=True)]


class _GroupEmitter:
    def __init__(self, source: Source, kernel: TileKernel, tables: Tables, packing: _Packing) -> None:
        self.source, self.kernel, self.packing, self.precision = source, kernel, packing, kernel.precision
        self.stacks = StackEmitter(source, kernel, tables)

    def pack(self, operand: Matrix | Plain) -> None:
        source, masks = self.source, []
        if isinstance(operand, Matrix):
            source.line(f"block, step, row = job // {operand.steps}, job % {operand.steps}, first.to(tl.int64)")
            base = f"in{operand.access.buffer} + row * {self.kernel.program.inputs[operand.access.buffer].size}"
            source.line(f"value = {load(*self._locate(base, operand, 'step'))}")
            pointers, scales = self.packing.of_matrix(operand, "step")
            pointers = [f"{pointer} + row * {self.packing.packed.size}" for pointer in pointers]
            scales += f" + row * {self.packing.scales.size}"
        else:
            blocks, height = operand.outer.blocks, operand.height
            source.line(f"block, stacked = job % {blocks}, job // {blocks} * {PACKED_ROWS} + {span(PACKED_ROWS, 0)}")
            source.line(f"component, live = stacked % {height}, stacked // {height} < last - first")
            source.line(f"outer = block * {operand.outer.block} + {span(operand.outer.block, 1)}")
            self.stacks.hoist_here()
            self.stacks.point(f"first + stacked // {height}", operand.operand, ordered=False)
            self.stacks.couple("value", operand.operand, "outer", operand.outer, [], PACKED_ROWS)
            (pointers, scales), masks = self.packing.of_rows(operand), ["live"]
        parts, scale = split_right(source, self.precision, "value")
        for pointer, part in zip(pointers, parts, strict=True):
            source.line(store(pointer, part, masks, atomic=False))
        if self.precision.scaled:
            source.line(store(scales, scale + ("[:, None]" if masks else ""), masks, atomic=False))

    def product(self, group: Product) -> None:
        source, rows, height, columns = self.source, self.kernel.rows, group.height, group.columns
        blocks, resident = group.jobs // height, self.kernel.resident
        start = f"job // {blocks} * {rows}"
        source.line(f"below, count = {start} + {span(rows, 0)}, (last - first) * {height}")
        source.line(f"component, block = below % {height}, job % {blocks}")
        self.stacks.hoist_here()
        with source.block(
            f"for done in range(0, count - {start}, {rows * height}):" if resident else f"if {start} < count:"
        ):
            source.line(f"stacked = {'done + below' if resident else 'below'}")
            self.stacks.point(f"first + stacked // {height}")
            self._multiply(group)
            if group.addend:
                self.stacks.couple("addend", group.addend, "outer", columns, [], rows)
                source.line("total += addend")
            pointer, masks = self.stacks.pointer("out", group.output, "outer", []), within("outer", columns)
            source.line(
                store(pointer, "total", ["(stacked < count)", *masks], group.output.buffer in self.kernel.atomic)
            )

    def _multiply(self, group: Product) -> None:
        source, columns = self.source, group.columns
        source.line(f"total = tl.zeros([{self.kernel.rows}, {columns.block}], {self.stacks.dtype})")
        for operand, matrix in group.passes:
            self._leave_loops()
            if self.kernel.resident:
                for step in range(matrix.steps):
                    self._step(operand, matrix, str(step))
            else:
                if group.subtotals:
                    source.line("earlier, total = total, tl.zeros_like(total)")
                with source.block(f"for step in range({matrix.steps}):"):
                    self._step(operand, matrix, "step")
                if group.subtotals:
                    source.line("total += earlier")
        self._leave_loops()
        source.line(f"outer = block * {columns.block} + {span(columns.block, 1)}")

    def _step(self, operand: Coupled, matrix: Matrix, step: str) -> None:
        inner = matrix.inner
        self.source.line(f"inner = {step} % {inner.blocks} * {inner.block} + {span(inner.block, 1)}")
        self.stacks.couple("left", operand, "inner", inner, _loops(matrix, step), self.kernel.rows)
        pointers, scales = self.packing.of_matrix(matrix, step)
        right, scale = [load(pointer, []) for pointer in pointers], f"{load(scales, [])}[None, :]"
        if self.kernel.ragged:
            # Triton gives loads of one shape one layout. With this one's, a row's maximum takes far fewer shuffles.
            scale = load(f"({scales})[None, :] + 0 * below", [])
        if self.kernel.resident:
            right, scale = [self.stacks.hoist(part) for part in right], self.stacks.hoist(scale)
        right, undo = self._named(right), scale_left(self.source, "left", scale) if self.precision.scaled else ""
        self.source.line(f"total += {multiply(self.source, self.precision, 'left', right)}{undo}")

    def _leave_loops(self) -> None:
        if not self.kernel.resident:
            self.stacks.hoist_here()

    def reduction(self, group: Reduction) -> None:
        source, matrix = self.source, group.matrix
        inner, outer = matrix.inner, matrix.outer
        source.line(f"block, inner_block = job % {outer.blocks}, job // {outer.blocks} % {inner.blocks}")
        source.line(f"step = job // {outer.blocks * inner.blocks} * {group.copies * inner.blocks} + inner_block")
        source.line(f"columns = inner_block * {inner.block} + {span(inner.block, 1)}")
        steps = {f"total{copy}": f"(step + {copy * inner.blocks})" for copy in range(group.copies)}
        if not self.precision.scaled:
            self._sum_rows(group, steps, "last")
            self._store_matrix(matrix, steps, "")
            return
        source.line("# Four attempts: measure a few rows to guess the scales, sum, and only if another row")
        source.line("# overflowed, measure all rows and sum again.")
        source.line(f"attempt, largest = 0, tl.zeros([{inner.block}], tl.float32)")
        with source.block("while attempt < 4:"):
            source.line("measuring, end = attempt % 2 == 0, tl.where(attempt == 0, tl.minimum(first + 1, last), last)")
            undo = guess_scales(source, "largest", "factor")
            source.line("factor = tl.where(measuring, 0, factor)")
            self._sum_rows(group, steps, "end")
            finite = " & ".join(f"(tl.abs({total}) < float('inf'))" for total in steps)
            with source.block(f"if (attempt == 3) | ((attempt == 1) & (tl.min(({finite}).to(tl.int32)) > 0)):"):
                self._store_matrix(matrix, steps, undo)
                source.line("attempt += 4")
            source.line("attempt += 1")

    def _sum_rows(self, group: Reduction, steps: dict[str, str], end: str) -> None:
        source, rows, matrix, scaled = self.source, self.kernel.rows, group.matrix, self.precision.scaled
        for total in steps:
            source.line(f"{total} = tl.zeros([{matrix.inner.block}, {matrix.outer.block}], {self.stacks.dtype})")
        for left, plain in group.passes:
            height = plain.height
            source.line(f"below, component = {span(rows, 0)} // {height}, {span(rows, 0)} % {height}")
            self.stacks.hoist_here()
            if scaled:  # neighbouring rows can all be small, as are the edges into one node
                spread = f"tl.maximum((last - first) // {rows // height}, 1)"
                source.line(f"ahead = below * tl.where(attempt == 0, {spread}, 1)")
            with source.block(f"for position in range(first, {end}, {rows // height}):"):
                source.line(f"live = below < tl.minimum(last - position, {rows // height})")
                self.stacks.point(f"position + {'ahead' if scaled else 'below'}", left)
                pointers, scales = self.packing.of_rows(plain)
                right = self._named([load(pointer, []) for pointer in pointers])
                source.line(f"scale = tl.where(live, {load(scales, []) if scaled else 1}, 0)")
                for total, step in steps.items():
                    self.stacks.couple("left", left, "columns", matrix.inner, _loops(matrix, step), rows)
                    source.line("left *= scale")
                    if scaled:
                        with source.block("if measuring:"):
                            source.line("largest = tl.maximum(largest, tl.max(tl.abs(left), 0))")
                        source.line("left *= factor")
                    source.line(f"{total} += {multiply(source, self.precision, 'left', right, turned=True)}")

    def _store_matrix(self, matrix: Matrix, steps: dict[str, str], undo: str) -> None:
        for total, step in steps.items():
            pointer, masks = self._locate(f"out{matrix.access.buffer}", matrix, step)
            self.source.line(store(pointer, total + undo, masks, matrix.access.buffer in self.kernel.atomic))

    def _named(self, parts: Sequence[str]) -> list[str]:
        names = ["right_high", "right_low"][: len(parts)]
        for name, part in zip(names, parts, strict=True):
            self.source.line(f"{name} = {part}")
        return names

    def _locate(self, base: str, matrix: Matrix, step: str) -> tuple[str, list[str]]:
        inner, outer = matrix.inner, matrix.outer
        self.source.line(f"inner = {step} % {inner.blocks} * {inner.block} + {span(inner.block, 0)}")
        self.source.line(f"outer = block * {outer.block} + {span(outer.block, 1)}")
        names = itertools.chain(["inner", "outer"], _loops(matrix, step))
        pointer = address(base, matrix.access.offset, zip(names, matrix.access.strides, strict=True))
        return pointer, within("inner", inner) + within("outer", outer)
