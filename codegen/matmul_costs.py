"""What the steps of a matmul plan cost for each row: in arithmetic, in calls, and in time on a CPU."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from stp.codegen.matmul_steps import Step, View, volume

# Nanoseconds on one Zen 5 core in float32, from timing torch's mul, mm and bmm. Only the ratios matter.
ELEMENT = 0.1  # to read or write an element, along a long axis
SHORT_ELEMENT = 0.5  # the same, where no axis fills a vector register
STRIDED_ELEMENT = 0.4  # the same, along a long axis with gaps
INTERLEAVED_ELEMENT = 1.5  # to write a product with short axes innermost, and for BLAS to sum over those
LOOP, PLANE = 1.0, 20.0  # to start on the innermost axis, and on the two innermost
TRANSPOSED_ELEMENT = 0.6  # measured as 0.4, but a transposed block gains less from threads
MULTIPLY_ADD = 0.02  # in a matrix product
TRANSPOSED_MULTIPLY_ADD = 0.022  # the same with the rows innermost, which gains less from threads
MATRIX = 60.0  # to start on one matrix of a batch
COLD_MATRIX = 150.0  # the same amid other steps: it picked the faster of a plan and its transpose most often
TINY = 400  # multiply-adds. Torch does not hand smaller matrices of a batch to BLAS, and takes about 1 for each
CALL = 1500.0  # of any torch function
NARROW = 8  # columns, up to which BLAS has other kernels
VECTOR = 16  # the elements of a vector register
TYPICAL_ROWS = 256  # work that does not depend on the row is spread over this many


def per_row(shape: Iterable[int]) -> float:
    """The number of elements that each row accounts for."""
    count = math.prod(shape)
    return -count if count < 0 else count / TYPICAL_ROWS


def flops(step: Step) -> int:
    if not step.sources or not any(view.batched for view in step.views):
        return 0
    if step.operation == "matmul":
        return 2 * volume((*step.target.shape, step.sources[0].shape[-1]))
    if step.operation == "polynomials":
        table, summands = step.sources[:2]
        return volume(table.shape) + 2 * summands.shape[0] * table.shape[2]
    return volume(step.sources[0].shape) * ((step.operation in ("multiply", "sum")) + step.accumulate)


def calls(step: Step) -> int:
    return 2 + 2 * len(step.sources[4:]) if step.operation == "polynomials" else 1


def nanoseconds(step: Step, rows: int, itemsize: int) -> float:
    """An estimate for a CPU that takes blocks of this many rows."""
    width = itemsize / 4  # only what runs on vectors is slower for wider numbers
    if step.operation == "matmul":
        work = _matmul(step, width)
    elif step.operation == "polynomials":
        copied = [view for view in (step.target, *step.sources[4:]) if view.batched]
        work = width * ELEMENT / 2 * flops(step) + sum(_to_table(view) for view in copied)
    elif step.operation in ("gather", "scatter"):
        work = SHORT_ELEMENT * per_row((step.target if step.operation == "gather" else step.sources[0]).shape)
    elif step.operation in ("gather_rows", "scatter_rows"):
        work = width * ELEMENT * sum(view.storage.size for view in step.views)
    elif step.operation == "copy" and step.target.storage.transposed != step.sources[0].storage.transposed:
        work = TRANSPOSED_ELEMENT * per_row(step.target.shape)
    else:
        work = _elementwise(step.sources if step.operation == "sum" else step.views, rows, width)
    return work + calls(step) * CALL / rows


def _matmul(step: Step, width: float) -> float:
    stack = step.target.shape[:-2]
    each = math.prod(step.target.shape[-2:]) * step.sources[0].shape[-1]
    if stack and 0 < each < TINY:
        return per_row([*stack, each])
    traffic = sum(per_row(view.shape) for view in step.views)
    rate = TRANSPOSED_MULTIPLY_ADD if any(view.storage.transposed for view in step.views) else MULTIPLY_ADD
    return width * (rate * per_row([*stack, each]) + ELEMENT / 2 * traffic) + COLD_MATRIX * per_row(stack)


def _to_table(view: View) -> float:
    is_long = view.storage.transposed or (len(view.shape) > 2 and view.shape[-1] >= VECTOR and view.strides[-1] <= 1)
    return per_row(view.shape) * (ELEMENT if is_long else SHORT_ELEMENT)


def _elementwise(views: Sequence[View], rows: int, width: float) -> float:
    """The loops follow the first view. The innermost runs on vectors only if all are contiguous or constant in it."""
    shapes, strides, _ = zip(*(view.sized(rows) for view in views), strict=True)
    axes = views[0].loops
    extents = [shapes[0][axis] for axis in axes]
    each = width * ELEMENT if all(own[axis] <= 1 for own in strides for axis in axes[:1]) else STRIDED_ELEMENT
    return per_row(views[0].shape) * (each + LOOP / math.prod(extents[:1]) + PLANE / math.prod(extents[:2]))
