"""The torch calls behind each operation of a matmul plan. All take a scale, whether to add, a target and sources."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stp.codegen.matmul import MatmulPlan
from stp.codegen.matmul_costs import VECTOR
from stp.codegen.matmul_polynomials import PADDING
from stp.codegen.matmul_steps import Step, View

# The largest number that is not a normal one.
_SUBNORMAL = {dtype: torch.finfo(dtype).tiny * (1 - torch.finfo(dtype).eps) for dtype in (torch.float32, torch.float64)}


def function(step: Step, plan: MatmulPlan) -> Callable[..., None]:
    if step.sums_rows:
        return partial(_long_matmul, plan.depth_of(step), step.scale, step.accumulate)
    if step.operation == "sum":
        return partial(_sum, _summed(step), step.scale, step.accumulate)
    return partial(_OPERATIONS[step.operation], step.scale, step.accumulate)


def function_of_parts(step: Step, plan: MatmulPlan) -> Callable[..., None]:
    """The same for a block in parts, where all operands with rows have one more axis in front."""
    batched = [view.batched for view in step.views]
    if step.operation == "sum" and batched == [False, True]:
        return partial(_sum, (0, *_summed(step)), step.scale, step.accumulate)
    if step.operation == "matmul" and step.target.batched and len(step.target.shape) == 2:
        return partial(_matmul_of_parts, step.scale, step.accumulate)
    if step.operation in ("matmul", "gather_rows", "scatter_rows") and any(batched):
        later = step if step.target.batched else replace(step, accumulate=True)
        return partial(_part_by_part, function(step, plan), function(later, plan), batched)
    return function(step, plan)


def _summed(step: Step) -> tuple[int, ...]:
    return tuple(range(-len(step.sources[0].shape), -len(step.target.shape)))


def _part_by_part(first: Callable[..., None], later: Callable[..., None], batched: list[bool], *views: Tensor) -> None:
    for part in range(len(views[batched.index(True)])):
        (later if part else first)(*(view[part] if own else view for view, own in zip(views, batched, strict=True)))


class Table:
    """The scratch of a `polynomials` step. It lies slot by slot, so that each call runs along rows and channels."""

    def __init__(self, step: Step, memory: Tensor, rows: int, transposed: bool) -> None:
        self.rows, self.transposed, width = rows, transposed, rows * step.sources[0].shape[2]
        pitch = _padded(width)
        self.slots = memory.as_strided((memory.numel() // pitch, pitch), (pitch, 1))
        self.loads, self.rounds, filled = [], [], 0
        for stage in step.sources[4:]:
            if len(stage.shape) > 1:
                count = stage.shape[1]
                self.loads.append(self.slots[filled:].as_strided(*self.by_row(stage)))
                self.padding = self.slots[: filled + count, width:] if pitch > width else None
            else:
                count = stage.shape[0] // 2
                factors = self.slots[filled : filled + 2 * count]
                self.rounds.append((self.slots[:filled], factors, *factors.chunk(2)))
            filled += count
        self.sums = self.by_row(step.target)

    def by_row(self, view: View) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides of slots as [rows, slots, *channels]."""
        row, *channels = (math.prod(view.shape[axis:]) for axis in range(2, len(view.shape) + 1))
        if self.transposed:
            row, channels = 1, [stride * self.rows for stride in channels]
        return (self.rows, *view.shape[1:]), (row, self.slots.shape[1], *channels)


def _padded(width: int) -> int:
    """A table's width: one of few, and no large power of two, at which all slots would compete for one cache set.

    On the CPU, embedding_bag compiles code for each width that it meets and keeps it: 0.8 MB at a width of 4,000.
    """
    step = 1 << max(0, (width // (2 * PADDING)).bit_length() - 1)
    return width + -width % step + (16 if step >= 16 else 0)


def _zero(scale: float, accumulate: bool, target: Tensor) -> None:
    target.zero_()


def _copy(scale: float, accumulate: bool, target: Tensor, source: Tensor) -> None:
    if accumulate:
        target.add_(source, alpha=scale)
    elif scale == 1:
        target.copy_(source)
    else:
        torch.mul(source, scale, out=target)


def _sum(axes: tuple[int, ...], scale: float, accumulate: bool, target: Tensor, source: Tensor) -> None:
    if accumulate or scale != 1:
        totals = torch.empty_like(target)  # with its order of axes: summing into another takes eight times as long
        _copy(scale, accumulate, target, torch.sum(source, axes, out=totals))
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
    torch.threshold(source, _SUBNORMAL[source.dtype], math.inf, out=target)
    if target.is_cpu:
        target.rsqrt_()
    else:  # where that is an approximation
        target.sqrt_().reciprocal_()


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


def _matmul_of_parts(scale: float, accumulate: bool, target: Tensor, *sources: Tensor) -> None:
    left, right = (source.expand(target.shape[0], -1, -1) for source in sources)
    if target.is_contiguous():
        _matmul(scale, accumulate, target, left, right)
    else:  # torch would take one part after the other, each with all threads
        _copy(scale, accumulate, target, torch.bmm(left, right, out=target.new_empty(target.shape)))


def _long_matmul(depth: int, scale: float, accumulate: bool, target: Tensor, left: Tensor, right: Tensor) -> None:
    parts, rest = divmod(left.shape[-1], depth)
    if parts < 2 and target.is_cpu and 1 in target.shape[-2:]:  # BLAS would round the total so far at every row
        return _copy(scale, accumulate, target, torch.matmul(left, right, out=target.new_empty(target.shape)))
    if parts < 2:
        return _matmul(scale, accumulate, target, left, right)
    if target.is_cpu and target.shape[-2] > target.shape[-1]:  # BLAS fills its vectors along the result's rows
        target, left, right = target.mT, right.mT, left.mT
    *stack, rows, columns = target.shape
    lefts = left.as_strided((parts, *stack, rows, depth), (depth * left.stride(-1), *left.stride()))
    rights = right.as_strided((parts, *stack, depth, columns), (depth * right.stride(-2), *right.stride()))
    sums = torch.matmul(lefts, rights, out=target.new_empty(parts, *target.shape))
    if rest:
        _matmul(1, True, sums[0], left.narrow(-1, -rest, rest), right.narrow(-2, -rest, rest))
    _sum((0,), scale, accumulate, target, sums)


def _gather(scale: float, accumulate: bool, target: Tensor, source: Tensor, positions: Tensor) -> None:
    if source.stride(-1) > VECTOR:  # the rows lie innermost, but along a last axis torch would loop over that first
        torch.gather(source.mT, -2, positions.mT, out=target.mT)
    else:
        torch.gather(source, -1, positions, out=target)


def _scatter(scale: float, accumulate: bool, target: Tensor, source: Tensor, positions: Tensor) -> None:
    positions, source = positions.expand_as(source), source if scale == 1 else source * scale
    if target.stride(-1) > VECTOR:  # as in a gather
        target.mT.scatter_add_(-2, positions.mT, source.mT)
    else:
        target.scatter_add_(-1, positions, source)


def _gather_rows(scale: float, accumulate: bool, target: Tensor, source: Tensor, index: Tensor) -> None:
    torch.index_select(source, 0, index, out=target)


def rows_per_sum(table: Tensor) -> int:
    """That are added to a float32 table one after another: few, but enough to repay a pass over it."""
    return max(2048, 16 * len(table))


def _scatter_rows(scale: float, accumulate: bool, target: Tensor, source: Tensor, index: Tensor) -> None:
    stretch = rows_per_sum(target)
    if len(index) <= stretch or target.dtype == torch.float64:
        target.index_add_(0, index, source)
        return
    places = torch.arange(len(index), device=index.device) // stretch * len(target) + index
    tables = target.new_zeros(-(-len(index) // stretch), *target.shape)
    tables.flatten(0, 1).index_add_(0, places, source)
    target.add_(tables.sum(0))


def _polynomials(scale: float, accumulate: bool, target: Tensor, table: Table, *sources: Tensor) -> None:
    summands, starts, weights, *stages = sources
    for slots, stage in zip(table.loads, stages, strict=False):
        slots.copy_(stage)
    if table.padding is not None:
        table.padding.zero_()
    for (known, factors, first, second), chosen in zip(table.rounds, stages[len(table.loads) :], strict=True):
        torch.index_select(known, 0, chosen, out=factors)
        first.mul_(second)
    sums = torch.embedding_bag(table.slots, summands, starts, per_sample_weights=weights)[0]
    if sums.shape[0] > target.shape[1]:
        sums = sums.view(target.shape[1], -1, sums.shape[1]).sum(1)
    _copy(scale, accumulate, target, sums.as_strided(*table.sums))


_OPERATIONS: dict[str, Callable[..., None]] = {
    "zero": _zero,
    "copy": _copy,
    "multiply": _multiply,
    "inverse_root": _inverse_root,
    "matmul": _matmul,
    "gather": _gather,
    "scatter": _scatter,
    "gather_rows": _gather_rows,
    "scatter_rows": _scatter_rows,
    "polynomials": _polynomials,
}
