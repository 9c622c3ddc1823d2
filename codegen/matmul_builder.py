"""Collects the steps of a matmul plan, and brings each block's rows into scratch and back where that is needed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stp.codegen.matmul_steps import ROWS, Step, Storage, View, volume
from stp.ir import BATCHED, Buffer, Indexed, Program, Shared, Term

WIDE = 32  # columns from which a CPU transposes faster in tiles, as torch does if the target is contiguous


class Builder:
    """Collects a plan's steps, and knows which parts of the outputs have been written."""

    def __init__(self, program: Program, on_gpu: bool, transposed: bool, dense: Sequence[Term]) -> None:
        """Only `dense` terms need their buffers transposed: polynomials copy theirs in any case."""
        self.program, self.on_gpu, self.transposed = program, on_gpu, transposed
        self.constants: list[NDArray] = []
        self.setup: list[Step] = []  # steps that are the same for every block
        self.steps: list[Step] = []
        self._numbers = itertools.count()
        self._varying: set[Storage] = set()
        read, written = {f.buffer for term in dense for f in term.factors}, {term.output.buffer for term in dense}
        self.inputs = [self._storage("input", n, buffer, n in read) for n, buffer in enumerate(program.inputs)]
        self.outputs = [self._storage("output", n, buffer, n in written) for n, buffer in enumerate(program.outputs)]
        self._written = {storage: np.zeros(storage.size, bool) for storage in self.outputs}
        self._assigned = {storage: written.copy() for storage, written in self._written.items()}
        self._taken: list[tuple[Storage, NDArray[np.int64], View]] = []
        self.one = self.constant(np.ones(()))

    def _storage(self, kind: Literal["input", "output"], number: int, buffer: Buffer, dense: bool) -> Storage:
        """Rows that are indexed, transposed or followed by features pass through scratch, a block at a time."""
        transposes = self.transposed and dense and buffer.rows == BATCHED
        if isinstance(buffer.rows, Indexed) or transposes or buffer.features:
            return self.scratch((ROWS, buffer.size + len(buffer.features))).storage
        return Storage(kind, number, buffer.size, not isinstance(buffer.rows, Shared))

    def scratch(self, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """New memory. The rows are outermost, or innermost if transposed, and the other axes lie in this order."""
        batched = math.prod(shape) < 0
        storage = Storage("scratch", next(self._numbers), volume(shape), batched, batched and self.transposed)
        order = sorted(range(len(shape)) if order is None else order, key=lambda axis: shape[axis] >= 0)
        return View(storage, 0, (math.prod(shape),), (1,)).split([order], shape)

    def constant(self, array: NDArray) -> View:
        storage = Storage("constant", len(self.constants), array.size, batched=False)
        self.constants.append(array.ravel())
        return View(storage, 0, (array.size,), (1,)).split([range(array.ndim)], array.shape)

    def add_input(self, storage: Storage) -> int:
        """Number scratch as one more input."""
        self.inputs.append(storage)
        return len(self.inputs) - 1

    def add_output(self, storage: Storage, positions: NDArray[np.int64], target: View) -> int:
        """Number scratch as one more output. At the end of a block, these positions of it are added to `target`."""
        self.outputs.append(storage)
        self._varying.add(storage)
        self._written[storage], self._assigned[storage] = np.zeros((2, storage.size), bool)
        self._taken.append((storage, positions, target))
        return len(self.outputs) - 1

    def emit(self, operation: str, target: View, *sources: View, scale: float = 1.0, adds: bool = False) -> None:
        """Add a step. It sets scratch unless it `adds`, and adds to what earlier steps left in an output."""
        is_output = target.storage in self.outputs
        step = Step(operation, target, sources, scale, (is_output and not self._claim(target, operation)) or adds)
        if is_output or any(view.batched or view.storage in self._varying for view in step.views):
            self._varying.add(target.storage)
            self.steps.append(step)
        else:
            self.setup.append(step)

    def _claim(self, target: View, operation: str) -> bool:
        """Note a write to an output, and say whether it sets its elements: only the first to all of them may."""
        written, assigned = (_part(marks[target.storage], target) for marks in (self._written, self._assigned))
        # Other operations take more calls to set a shared output than clearing it does.
        first = (target.batched or operation == "matmul") and not written.any()
        written[...] = True
        assigned[...] |= first
        return first

    def gather(self, target: View, storage: Storage, positions: NDArray[np.int64]) -> None:
        """Fill `target`, whose first axis is the rows or has extent one, from these positions of a storage's rows."""
        strides = storage.row_stride * storage.batched, *(0,) * (positions.ndim - 2), 1
        source = View(storage, 0, (*target.shape[:-1], storage.size), strides)
        table = self.constant(positions)
        self.emit("gather", target, source, replace(table, shape=target.shape, strides=(0, *table.strides[1:])))

    def scatter(self, storage: Storage, positions: NDArray[np.int64], source: View, scale: float = 1.0) -> None:
        """Add `source`, whose first axis is the rows or has extent one, to these positions of an output's rows."""
        groups = [[0], range(1, len(source.shape))]
        if (flat := source.merge(groups)) is None:
            self.emit("copy", packed := self.scratch(source.shape), source)
            return self.scatter(storage, positions, packed, scale)
        self._written[storage][positions] = True
        self.steps.append(Step("scatter", View.whole(storage), (flat, self.constant(positions.ravel())), scale, True))

    def finish(self) -> list[Step]:
        """The steps of a block, with the clearing of outputs and the traffic between buffers and scratch added."""
        for storage, positions, target in self._taken:
            self.gather(taken := self.scratch(target.shape), storage, positions[None])
            self.emit("copy", target, taken)
        before: list[Step] = []
        after: list[Step] = []
        used = {view.storage for step in self.steps for view in step.views}
        outputs = list(zip(self.program.outputs, self.outputs, strict=False))  # without those that were added
        used |= {storage for buffer, storage in outputs if not isinstance(buffer.rows, Indexed)}
        for storage, assigned in self._assigned.items():
            if storage in used and not assigned.all():
                start, stop = int(assigned.argmin()), storage.size - int(assigned[::-1].argmin())
                clear = Step("zero", View.whole(storage).narrow(1, start, stop - start))
                (before if storage.batched or storage.kind == "scratch" else self.setup).append(clear)
        for number, (buffer, storage) in enumerate(zip(self.program.inputs, self.inputs, strict=False)):
            if storage.kind == "scratch" and storage in used:
                before += self._loads(number, buffer, View.whole(storage).narrow(1, 0, buffer.size))
        for number, (buffer, storage) in enumerate(outputs):
            if storage.kind == "scratch" and storage in used:
                after += self._stores(number, buffer, View.whole(storage))
        return before + self.steps + after

    def _loads(self, number: int, buffer: Buffer, block: View) -> list[Step]:
        stored = Storage("input", number, buffer.size, not isinstance(buffer.rows, Shared))
        if not isinstance(buffer.rows, Indexed):
            return [_copy(block, View(stored, 0, block.shape, (stored.size * stored.batched, 1)))]
        rows = self._by_row(block)
        return [Step("gather_rows", rows, _indexed(stored, buffer.rows))] + [_copy(block, rows)] * (rows != block)

    def _stores(self, number: int, buffer: Buffer, block: View) -> list[Step]:
        stored = Storage("output", number, buffer.size, True)
        if not isinstance(buffer.rows, Indexed):
            return [_copy(View.whole(stored), block)]
        rows, (target, index) = self._by_row(block), _indexed(stored, buffer.rows)
        return [_copy(rows, block)] * (rows != block) + [Step("scatter_rows", target, (rows, index), accumulate=True)]

    def _by_row(self, block: View) -> View:
        """Contiguous scratch for the block, with the rows outermost."""
        if block.strides == (block.shape[1], 1) and not block.storage.transposed:
            return block
        return View.whole(Storage("scratch", next(self._numbers), block.shape[1], True))


def _part(row: NDArray, view: View) -> NDArray:
    """The view's elements in an array that stands for one row of its storage."""
    strides = [stride * row.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(row[view.offset :], [abs(extent) for extent in view.shape], strides)


def _copy(target: View, source: View) -> Step:
    transposes = target.storage.transposed != source.storage.transposed
    axes = (1, 0) if transposes and target.storage.transposed == (target.shape[1] >= WIDE) else (0, 1)
    return Step("copy", target.permute(axes), (source.permute(axes),))


def _indexed(stored: Storage, rows: Indexed) -> tuple[View, View]:
    """An indexed buffer, which has no axes here because steps take all of it, and the block's part of its index."""
    index = View(Storage("index", rows.index, 1, True), 0, (ROWS,), (1,))
    return View(replace(stored, size=0, batched=False), 0, (), ()), index
