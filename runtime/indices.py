"""Row indices as the kernels take them: checked, int32, and a private copy, so later edits do not reach them.

A grouped index also lists the rows of the batch by value, so that one program can own all that share a value. It is
one tensor: the index, then the rows in a stable order by value, then where each value starts in that order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stp.runtime.tracing import never_compiled, plain_eager, refuse_torchscript

MOST_ROWS = 2**31 - 2**16  # positions are 32-bit, and kernels look a few steps past the end
_INTEGERS = (torch.int32, torch.int64)

_library = torch.library.Library("stp", "FRAGMENT")
_library.define(
    "prepare_index(Tensor index, SymInt rows, bool group, str name) -> Tensor", tags=[torch.Tag.pt2_compliant_tag]
)
_prepare_op = torch.ops.stp.prepare_index.default


@never_compiled
def _prepare(index: Tensor, rows: int, group: bool, name: str) -> Tensor:
    if rows > MOST_ROWS:
        raise ValueError(f"{name} points into {rows:,} rows, but the limit is {MOST_ROWS:,}")
    if (index.is_cpu or rows == 0) and len(index):
        low, high = map(int, index.aminmax())
        if low < 0 or high >= rows:
            raise IndexError(f"{name} holds {low if low < 0 else high}, but there are {rows} rows")
    if group:
        return grouped(index, index.shape[0], rows)
    # Gathering from a range narrows, copies and checks in one call. On a GPU it asserts, and nothing waits for that.
    # `index_select` would check only the low 32 bits there.
    return torch.arange(rows, dtype=torch.int32, device=index.device).gather(0, index)


def grouped(index: Tensor, batch: int, rows: int) -> Tensor:
    """The grouped form of an index, which is checked on the way."""
    if index.shape[0] != batch:
        return index
    # A radix sort takes time in proportion to the width of its keys.
    dtype = torch.uint8 if rows < 2**8 else torch.int16 if rows < 2**15 else torch.int32
    values = torch.arange(rows + 1, dtype=dtype, device=index.device)
    keys, order = values[:-1].gather(0, index).sort(stable=True)
    return torch.cat([index, order, torch.searchsorted(keys, values)]).int()


def pieces(indices: Sequence[Tensor], batch: int, size: int) -> Iterator[tuple[slice | Tensor, int, list[Tensor]]]:
    """The rows of each piece of a batch, their number, and their indices.

    Pieces follow the first grouped index, so that each touches few of the rows it points into, and needs no sorting.
    """
    leader = next((index for index in indices if index.shape[0] != batch), None)
    for first in range(0, batch, size):
        count = min(size, batch - first)
        rows = slice(first, first + count) if leader is None else leader[batch + first : batch + first + count].long()
        found = [index[rows] for index in indices]
        for number, index in enumerate(indices):
            if index is leader:
                order = torch.arange(count, dtype=torch.int32, device=index.device)
                found[number] = torch.cat([found[number], order, (index[2 * batch :] - first).clamp_(0, count)])
        yield rows, count, found


def grouped_length(batch: int, rows: int) -> int:
    return 2 * batch + rows + 1


def _prepare_fake(index: Tensor, rows: int, group: bool, name: str) -> Tensor:
    return index.new_empty(grouped_length(index.shape[0], rows) if group else index.shape[0], dtype=torch.int32)


def _prepare_each(info: Any, axes: tuple[Any, ...], index: Tensor, *arguments: Any) -> tuple[Tensor, int]:
    index = index.movedim(axes[0], 0)
    if not info.batch_size:
        return _prepare_fake(index.new_empty(index.shape[1]), *arguments).expand(0, -1), 0
    return torch.stack([_prepare_op(row, *arguments) for row in index]), 0


_library.impl("prepare_index", _prepare, "CompositeExplicitAutograd")
torch.library.register_fake("stp::prepare_index", _prepare_fake, lib=_library)
torch.library.register_vmap("stp::prepare_index", _prepare_each, lib=_library)


def check_integers(name: str, index: Tensor) -> None:
    if not isinstance(index, Tensor) or index.dtype not in _INTEGERS:
        raise TypeError(f"{name} must be an int32 or int64 tensor, but is {getattr(index, 'dtype', type(index))}")


class RowIndex(NamedTuple):
    """An index that is ready for any number of calls."""

    tensor: Tensor
    length: int
    rows: int

    @staticmethod
    def of(name: str, index: Tensor | RowIndex, rows: int | None, group: bool) -> RowIndex:
        """Prepare an index into this many rows. A value out of range raises on a CPU, and asserts on a GPU."""
        if isinstance(index, RowIndex):
            if rows is not None and rows != index.rows:
                raise ValueError(f"{name} was prepared for {index.rows} rows, but there are {rows}")
            return index
        check_integers(name, index)
        if index.dim() != 1:
            raise ValueError(f"{name} must have one axis, but has shape {list(index.shape)}")
        rows = int(rows) if isinstance(rows, np.integer) else rows
        if not isinstance(rows, int | torch.SymInt) or rows < 0:
            refuse_torchscript()
            raise ValueError(f"{name} needs rows, a whole number that is at least 0, but rows is {rows!r}")
        prepare = _prepare if not torch.compiler.is_compiling() and plain_eager([index]) else _prepare_op
        return RowIndex(prepare(index, rows, group, name), index.shape[0], rows)

    def counts(self) -> Tensor:
        """How many entries of a grouped index have each value."""
        return self.tensor[2 * self.length :].diff()


Index = Tensor | RowIndex


def prepare_index(index: Tensor, rows: int) -> RowIndex:
    """An index into this many rows, checked and grouped once for any number of layers. It keeps its own copy."""
    return RowIndex.of("index", index, rows, group=True)
