"""Runs a batched-matmul plan with torch, on any device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from stp.codegen.matmul import MatmulPlan
from stp.codegen.matmul_polynomials import PADDING
from stp.codegen.matmul_steps import Step, Storage, View
from stp.ir import Batched, Buffer, Indexed, Shared, Sizes
from stp.runtime.tracing import lasting_tensor

# Outputs that sum over rows are set aside after this many blocks or more, so that no running float32 sum gets long.
BLOCKS_PER_SUM = 32


class MatmulRunner:
    """Holds a plan's constants on a device. Calls keep no state, so threads and streams may share a runner."""

    def __init__(self, plan: MatmulPlan, device: torch.device, dtype: torch.dtype) -> None:
        self.plan, self.device, self.dtype = plan, device, dtype
        views = list(dict.fromkeys(view for step in plan.setup + plan.steps for view in step.views))
        slots = {view: n for n, view in enumerate(views)}
        self.setup, self.steps = (
            [(self._function(step), [slots[view] for view in step.views]) for step in steps]
            for steps in (plan.setup, plan.steps)
        )
        storages = list(dict.fromkeys(view.storage for view in views))
        numbers = {storage: n for n, storage in enumerate(storages)}
        with torch.inference_mode(False):
            self.storages = [(s, plan.starts.get(s, 0), self._constant(s)) for s in storages]
            self.fixed: list[Tensor] = [torch.empty(0)] * len(views)
            # Views are made anew when the number of rows changes (sized), or for every block (moving).
            self.sized, self.moving = [], []
            for slot, view in enumerate(views):
                constant = self.storages[numbers[view.storage]][2]
                if constant is not None and not view.batched:
                    self.fixed[slot] = constant.as_strided(view.shape, view.strides, view.offset)
                elif view.storage.batched and view.storage.kind != "scratch":
                    self.moving.append((slot, numbers[view.storage], view))
                else:
                    self.sized.append((slot, numbers[view.storage], view))

    def _constant(self, storage: Storage) -> Tensor | None:
        if storage.kind != "constant":
            return None
        array = self.plan.constants[storage.number]
        return lasting_tensor(array, self.dtype if array.dtype.kind == "f" else torch.int64, self.device)

    def _function(self, step: Step) -> Callable[..., object]:
        if step.operation == "matmul" and step.sources[0].shape[-1] < 0:
            return partial(_long_matmul, self.plan.depth, step.scale, step.accumulate)
        return partial(OPERATIONS[step.operation], step.scale, step.accumulate)

    def __call__(self, inputs: Sequence[Tensor], indices: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        outputs = [
            (torch.empty if isinstance(buffer.rows, Batched) else torch.zeros)(
                sizes.rows(buffer), buffer.size, dtype=self.dtype, device=self.device
            )
            for buffer in self.plan.program.outputs
        ]
        if sizes.batch:
            with torch.inference_mode():  # views and writes that torch need not track take a sixth less time
                self._fill(outputs, inputs, indices, sizes.batch)
        return outputs

    def _fill(self, outputs: list[Tensor], inputs: Sequence[Tensor], indices: Sequence[Tensor], batch: int) -> None:
        plan = self.plan
        blocks = -(-batch // plan.block)
        block = -(-batch // blocks)
        scratch = torch.empty(plan.call_scratch + block * plan.row_scratch, dtype=self.dtype, device=self.device)
        # index_add_ takes three times as long with int32 on the CPU.
        given = {"input": inputs, "output": outputs, "index": [index.long() for index in indices]}
        bases = []
        for storage, start, constant in self.storages:
            if storage.kind == "scratch":
                bases.append((scratch, plan.call_scratch + block * start if storage.batched else start))
            else:
                tensor = given[storage.kind][storage.number] if constant is None else constant
                bases.append((tensor, int(tensor.storage_offset())))

        tensors = list(self.fixed)
        period = max(BLOCKS_PER_SUM, math.isqrt(blocks))
        totals = [
            (torch.zeros_like(output), output)
            for output, buffer in zip(outputs, plan.program.outputs, strict=True)
            if blocks > period and _is_set_aside(buffer, output, scratch)
        ]
        for count, first in enumerate(range(0, batch, block), 1):
            rows = min(block, batch - first)
            if first == 0 or rows < block:
                _bind(tensors, self.sized, bases, 0, rows)
            _bind(tensors, self.moving, bases, first, rows)
            for function, slots in self.steps if first else self.setup + self.steps:
                function(*[tensors[slot] for slot in slots])
            if count % period == 0:
                for total, output in totals:
                    total.add_(output)
                    output.zero_()
        for total, output in totals:
            output.add_(total)


def _is_set_aside(buffer: Buffer, output: Tensor, scratch: Tensor) -> bool:
    """An indexed output is, if a second one costs little: all rows may go to one species of a small table."""
    return isinstance(buffer.rows, Shared) or (isinstance(buffer.rows, Indexed) and output.numel() <= scratch.numel())


def _bind(
    tensors: list[Tensor],
    views: Sequence[tuple[int, int, View]],
    bases: Sequence[tuple[Tensor, int]],
    first: int,
    rows: int,
) -> None:
    """Point views at the block of `rows` rows that begins with row `first`."""
    for slot, number, view in views:
        tensor, offset = bases[number]
        if view.storage.size:
            shape = [extent if extent >= 0 else -extent * rows for extent in view.shape]
            tensor = tensor.as_strided(shape, view.strides, offset + view.offset + first * view.storage.size)
        tensors[slot] = tensor


def _zero(scale: float, accumulate: bool, target: Tensor) -> None:
    target.zero_()


def _copy(scale: float, accumulate: bool, target: Tensor, source: Tensor) -> None:
    if accumulate:
        target.add_(source, alpha=scale)
    elif scale == 1:
        target.copy_(source)
    else:
        torch.mul(source, scale, out=target)


def _sum(scale: float, accumulate: bool, target: Tensor, source: Tensor) -> None:
    axes = tuple(range(source.dim() - target.dim()))
    if accumulate or scale != 1:
        _copy(scale, accumulate, target, source.sum(axes))
    else:
        torch.sum(source, axes, out=target)


def _multiply(scale: float, accumulate: bool, target: Tensor, left: Tensor, right: Tensor) -> None:
    if accumulate:
        target.addcmul_(left, right, value=scale)
    else:
        torch.mul(left, right, out=target)
        if scale != 1:
            target.mul_(scale)


def _inverse_root(scale: float, accumulate: bool, target: Tensor, source: Tensor) -> None:
    limits = torch.finfo(source.dtype)
    torch.threshold(source, limits.tiny * (1 - limits.eps), math.inf, out=target).sqrt_().reciprocal_()


def _matmul(scale: float, accumulate: bool, target: Tensor, left: Tensor, right: Tensor) -> None:
    beta = int(accumulate)
    if target.dim() == 3:
        target.baddbmm_(left, right, beta=beta, alpha=scale)
    # cuBLASLt, which adds to a matrix, rejects the arbitrary stride that an axis of length one may have.
    elif accumulate and target.shape[0] == 1:
        target[0].addmv_(right.T, left[0], alpha=scale)
    elif accumulate and target.shape[1] == 1:
        target[:, 0].addmv_(left, right[:, 0], alpha=scale)
    else:
        target.addmm_(left, right, beta=beta, alpha=scale)


def _long_matmul(depth: int, scale: float, accumulate: bool, target: Tensor, left: Tensor, right: Tensor) -> None:
    parts = left.shape[-1] // depth
    if parts > 1:
        stop = parts * depth
        lefts = left[..., :stop].unflatten(-1, (parts, depth)).movedim(-2, 0)
        rights = right[..., :stop, :].unflatten(-2, (parts, depth)).movedim(-3, 0)
        _sum(scale, accumulate, target, torch.matmul(lefts, rights, out=target.new_empty(parts, *target.shape)))
        left, right, accumulate = left[..., stop:], right[..., stop:, :], True
    _matmul(scale, accumulate, target, left, right)


def _gather(scale: float, accumulate: bool, target: Tensor, source: Tensor, positions: Tensor) -> None:
    torch.gather(source, -1, positions, out=target)


def _scatter(scale: float, accumulate: bool, target: Tensor, source: Tensor, positions: Tensor) -> None:
    target.scatter_add_(1, positions.expand_as(source), source if scale == 1 else source * scale)


def _gather_rows(scale: float, accumulate: bool, target: Tensor, source: Tensor, index: Tensor) -> None:
    torch.index_select(source, 0, index, out=target)


def _scatter_rows(scale: float, accumulate: bool, target: Tensor, source: Tensor, index: Tensor) -> None:
    target.index_add_(0, index, source)


def _polynomials(scale: float, accumulate: bool, target: Tensor, workspace: Tensor, *sources: Tensor) -> None:
    """The table lies slot by slot, so that every operation runs along rows and channels together."""
    summands, starts, weights, *stages = sources
    width = workspace.shape[0] * workspace.shape[2]
    padded = _padded(width)
    table = workspace.as_strided((workspace.numel() // padded, padded), (padded, 1))
    filled = 0
    for stage in stages:
        if stage.is_floating_point():
            count = stage.shape[1]
            slots = table[filled : filled + count]
            _by_row(slots, stage.shape).copy_(stage)
            if padded > width:
                slots[:, width:].zero_()
        else:
            count = stage.shape[0] // 2
            factors = torch.index_select(table[:filled], 0, stage, out=table[filled : filled + 2 * count])
            Tensor.mul_(*factors.chunk(2))
        filled += count
    sums = torch.embedding_bag(table, summands, starts, per_sample_weights=weights)[0]
    if sums.shape[0] > target.shape[1]:
        sums = sums.view(target.shape[1], -1, padded).sum(1)
    _copy(scale, accumulate, target, _by_row(sums, target.shape))


def _padded(width: int) -> int:
    """A table's width: one of few, and no large power of two, at which all slots would compete for one cache set.

    On the CPU, embedding_bag compiles code for each width that it meets and keeps it: 0.8 MB at a width of 4,000.
    """
    step = 1 << max(0, (width // (2 * PADDING)).bit_length() - 1)
    return width + -width % step + (16 if step >= 16 else 0)


def _by_row(slots: Tensor, shape: Sequence[int]) -> Tensor:
    """View slots of a table with the shape [rows, slots, *channels]."""
    row, *channels = (math.prod(shape[axis:]) for axis in range(2, len(shape) + 1))
    return slots.as_strided(shape, (row, slots.shape[1], *channels))


OPERATIONS: dict[str, Callable[..., None]] = {
    "zero": _zero,
    "copy": _copy,
    "sum": _sum,
    "multiply": _multiply,
    "inverse_root": _inverse_root,
    "matmul": _matmul,
    "gather": _gather,
    "scatter": _scatter,
    "gather_rows": _gather_rows,
    "scatter_rows": _scatter_rows,
    "polynomials": _polynomials,
}
