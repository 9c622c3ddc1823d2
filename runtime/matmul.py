"""Runs a batched-matmul plan with torch, on any device."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stp.codegen.device import MIB
from stp.codegen.matmul import MatmulPlan
from stp.codegen.matmul_steps import View
from stp.ir import Buffer, Indexed, Shared, Sizes
from stp.runtime.matmul_operations import Table, function, function_of_parts, rows_per_sum
from stp.runtime.tracing import lasting_tensor

# Outputs that sum over rows are set aside after this many blocks or more, so that no running float32 sum gets long.
BLOCKS_PER_SUM = 32
MOST_SPECIES = 128  # an index into no more rows, or with more entries for each, is not taken for a graph's

HUGE_PAGE = 2 * MIB

# The CPU's scratch that no call is using, by dtype and size. New memory would fault on every page, and need new views.
_IDLE: dict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)

_Call = tuple[Callable[..., None], list[int]]  # a function, and the places of its operands in a block's list


class _Block(NamedTuple):
    """The calls and operands of all steps for one number of rows. Views of a call's own tensors are left to be made."""

    first: list[_Call]
    later: list[_Call]  # for the blocks after the first
    operands: list[Any]
    # A place, a tensor's number, a shape, strides, an offset, and what a row adds to that, or None for all the tensor.
    gaps: list[tuple[int, int, Sequence[int], Sequence[int], int, int | None]]


class MatmulRunner:
    """Holds a plan's constants on a device. A call has its scratch to itself, so threads and streams may share this."""

    def __init__(self, plan: MatmulPlan, device: torch.device, dtype: torch.dtype) -> None:
        self.plan, self.device, self.dtype = plan, device, dtype
        views = list(dict.fromkeys(view for step in plan.setup + plan.steps for view in step.views))
        places = {view: n for n, view in enumerate(views)}
        self.calls = functools.cache(functools.partial(_calls, plan, places))
        self.tables = {places[step.sources[0]]: step for step in plan.steps if step.operation == "polynomials"}
        self.fixed: list[Tensor | None] = [None] * len(views)
        self.varying: list[tuple[int, View, Tensor | int]] = []  # with a constant, or a position in scratch or the call
        inputs, outputs = len(plan.program.inputs), len(plan.program.outputs)
        firsts = {"input": 0, "output": inputs, "index": inputs + outputs}
        constant = functools.cache(self._constant)
        with torch.inference_mode(False):
            for place, view in enumerate(views):
                kind, number = view.storage.kind, view.storage.number
                if kind != "constant":
                    position = plan.starts[view.storage] if kind == "scratch" else firsts[kind] + number
                    self.varying.append((place, view, position))
                elif view.batched:
                    self.varying.append((place, view, constant(number)))
                else:
                    self.fixed[place] = constant(number).as_strided(view.shape, view.strides, view.offset)
        self.on_cpu = device.type == "cpu"
        self.lasting = plan.lasting if self.on_cpu else 0  # elsewhere, a stream may still be using it
        self.idle = _IDLE[dtype, self.lasting]
        self._known_block = functools.lru_cache(maxsize=4)(self._block)

    def _constant(self, number: int) -> Tensor:
        array = self.plan.constants[number]
        return lasting_tensor(array, self.dtype if array.dtype.kind == "f" else torch.int64, self.device)

    def __call__(self, inputs: Sequence[Tensor], indices: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        plan, batch = self.plan, sizes.batch
        outputs = [
            (torch.empty if batch and not isinstance(buffer.rows, Indexed) else torch.zeros)(
                sizes.rows(buffer), buffer.size, dtype=self.dtype, device=self.device
            )
            for buffer in plan.program.outputs
        ]
        if not batch:
            return outputs
        if self.on_cpu:
            for output in outputs:
                _ask_for_huge_pages(output)
        rows, parts = plan.divide(batch, torch.get_num_threads() if self.on_cpu else 1)
        size = plan.scratch(rows)
        lasts = size < self.lasting
        try:
            scratch = (self.idle if lasts else []).pop()
        except IndexError:
            scratch = torch.empty(max(size, self.lasting), dtype=self.dtype, device=self.device)
        # index_add_ takes three times as long with int32 on the CPU.
        given, block = [*inputs, *outputs, *map(Tensor.long, indices)], self._known_block if lasts else self._block
        with torch.inference_mode():  # views and writes that torch need not track take a sixth less time
            first = block(scratch, rows, parts)
            _run(first.first, first, given, 0)
            if rows < batch:
                last = block(scratch, batch % rows, 1) if batch % rows else first
                self._run_others(first, last, given, outputs, range(rows, batch, rows))
        if lasts:
            self.idle.append(scratch)
        return outputs

    def _run_others(self, block: _Block, last: _Block, given: list[Tensor], outputs: list[Tensor], rest: range) -> None:
        """The blocks after the first, which begin at these rows."""
        scratch, buffers = self.plan.scratch(rest.step), self.plan.program.outputs
        periods = (_period(buffer, output, rest, scratch) for buffer, output in zip(buffers, outputs, strict=True))
        totals = [
            (torch.zeros_like(output), output, period)
            for output, period in zip(outputs, periods, strict=True)
            if period <= len(rest)
        ]
        for count, first in enumerate(rest, 1):
            for total, output, period in totals:
                if count % period == 0:
                    total.add_(output)
                    output.zero_()
            current = block if count < len(rest) else last
            _run(current.later, current, given, first)
        for total, output, _ in totals:
            output.add_(total)

    def _block(self, scratch: Tensor, rows: int, parts: int) -> _Block:
        block = _Block(*self.calls(parts > 1), self.fixed.copy(), [])
        for place, view, base in self.varying:
            storage, (shape, strides, offset) = view.storage, view.sized(rows, parts)
            if not isinstance(base, int):
                block.operands[place] = base.as_strided(shape, strides, offset)
            elif storage.kind == "scratch":
                start = self.plan.call_scratch + rows * base if storage.batched else base
                block.operands[place] = scratch.as_strided(shape, strides, start + offset)
            else:
                row = storage.size * storage.batched if storage.size else None
                block.gaps.append((place, base, shape, strides, offset, row))
        for place, step in self.tables.items():
            block.operands[place] = Table(step, block.operands[place], rows, self.plan.transposed)
        return block


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Malloc often returns new memory, whose small pages take longer to fault in than to compute. NumPy asks too."""
    if tensor.nbytes >= 2 * HUGE_PAGE and sys.platform == "linux":
        skipped = -tensor.data_ptr() % HUGE_PAGE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)


def _calls(plan: MatmulPlan, places: dict[View, int], in_parts: bool) -> tuple[list[_Call], list[_Call]]:
    make = function_of_parts if in_parts else function
    first, later = (
        [(make(step, plan), [places[view] for view in step.views]) for step in steps]
        for steps in (plan.setup + plan.steps, [step.later() for step in plan.steps])
    )
    return first, later


def _run(calls: Sequence[_Call], block: _Block, given: Sequence[Tensor], first: int) -> None:
    """Compute the block that begins with row `first`."""
    operands = block.operands.copy()
    for place, number, shape, strides, offset, row in block.gaps:
        x = given[number]
        operands[place] = x if row is None else x.as_strided(shape, strides, x.storage_offset() + offset + first * row)
    operand = operands.__getitem__
    for call, places in calls:
        call(*map(operand, places))


def _period(buffer: Buffer, output: Tensor, rest: range, scratch: int) -> float:
    """The blocks after which an output is set aside. A large graph has no room for that second output."""
    usual, indexed = max(BLOCKS_PER_SUM, math.isqrt(len(rest))), isinstance(buffer.rows, Indexed)
    period = usual if isinstance(buffer.rows, Shared) or (indexed and output.numel() <= scratch) else math.inf
    if indexed and output.dtype != torch.float64 and len(output) <= max(MOST_SPECIES, rest.stop // MOST_SPECIES):
        return min(period, -(-rows_per_sum(output) // rest.step))  # all rows may go to one species
    return period
