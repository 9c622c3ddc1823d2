"""`vmap` as one call: the mapped axis joins the batch, so that row `e` of slice `s` is row `s * batch + e`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stp.ir import BATCHED, SHARED, Indexed, Rows, Sizes, encode_rows
from stp.runtime.executor import shape
from stp.runtime.indices import RowIndex
from stp.runtime.routine import Routine


def mapped_call(
    op: Callable[..., list[Tensor]],
    slices: int,
    axes: Sequence[int | None],
    text: str,
    inputs: list[Tensor],
    indices: list[Tensor],
    counts: list[int],
) -> list[Tensor]:
    """The op's outputs for each slice along these axes of the inputs and then the indices, stacked.

    The slices of a mapped operand lie one after another. An input that is not mapped is gathered, and never copied.
    """
    routine, sizes = Routine.from_text(text), Sizes.of(counts)
    program, batch, device = routine.program, sizes.batch, inputs[0].device
    leading = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(inputs + indices, axes, strict=True)]
    inputs, indices = leading[: len(inputs)], leading[len(inputs) :]

    def folded_index(rows: Rows, mapped: bool) -> RowIndex:
        if isinstance(rows, Indexed):
            index, count = indices[rows.index], sizes.indexed[rows.index]
            within, group = index[..., :batch].long(), bool(index.shape[-1] != batch)
        elif rows == BATCHED:
            within, count, group = torch.arange(batch, device=device), batch, False
        else:  # grouped, so that a slice's weights reach tensor cores and its sum needs no atomic adds
            within, count, group = torch.zeros(batch, dtype=torch.int64, device=device), 1, True
        if mapped:
            within, count = within + count * torch.arange(slices, device=device)[:, None], count * slices
        return RowIndex.of("the index of a mapped call", within.expand(slices, batch).flatten(), count, group)

    kinds = [(buffer.rows, axis is not None) for buffer, axis in zip(program.inputs, axes, strict=False)]
    kinds += [(buffer.rows, True) for buffer in program.outputs]
    indexed = [kind for kind in dict.fromkeys(kinds) if kind not in ((BATCHED, True), (SHARED, False))]
    codes = tuple(indexed.index(kind) if kind in indexed else encode_rows(kind[0]) for kind in kinds)
    folded = [folded_index(*kind) for kind in indexed]
    flat = [
        x.reshape(slices * sizes.rows(buffer), buffer.size) if mapped else x
        for x, buffer, (_, mapped) in zip(inputs, program.inputs, kinds, strict=False)
    ]
    counts = [slices * batch, *(index.rows for index in folded)]
    outputs = op(routine.with_rows(codes).text, flat, [index.tensor for index in folded], counts)
    return [y.reshape(slices, *shape(buffer, sizes)) for y, buffer in zip(outputs, program.outputs, strict=True)]
