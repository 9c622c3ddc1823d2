"""The short way through a call that is like an earlier one in all but its numbers of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stp.ir import BATCHED
from stp.runtime.indices import Index, RowIndex
from stp.runtime.op import run_plainly
from stp.runtime.routine import Routine
from stp.runtime.tracing import likeness


class IndexUse(NamedTuple):
    """How a call prepared one of its indices."""

    name: str
    gathered: int | None  # the position of the input that it points into, or None if it scatters
    group: bool
    least: int = 0  # entries, below which grouping costs more than it saves

    def prepare(self, index: Index, rows: int | None) -> RowIndex:
        few = self.least and isinstance(index, Tensor) and index.numel() < self.least
        return RowIndex.of(self.name, index, rows, self.group and not few)


class Shortcut:
    """Made from a plain eager call that passed every check, and whose inputs needed no reshaping."""

    def __init__(
        self, routine: Routine, inputs: Sequence[Tensor], uses: Sequence[IndexUse], gather: Mapping[int, Index] | None
    ) -> None:
        self.routine, self.uses, self.device, self.alike = routine, uses, inputs[0].device, likeness(inputs)
        self.batched = [number for number, buffer in enumerate(routine.program.inputs) if buffer.rows == BATCHED]
        self.needs_gradients = any(x.requires_grad for x in inputs)
        self.form = type(gather), [*(gather or ())], all(use.gathered is not None for use in uses)
        self.gradients_enabled = torch.is_grad_enabled()

    def __call__(
        self, inputs: Sequence[Tensor], gather: Mapping[int, Index] | None, scatter: Index | None, rows: int | None
    ) -> Sequence[Tensor] | None:
        """The outputs, or None if this call has to go the long way, where it is checked."""
        kind, positions, unscattered = self.form
        if type(gather) is not kind or (gather is not None and [*gather] != positions) or not self.alike(inputs):
            return None
        if (scatter is None) != unscattered or (unscattered and rows is not None):
            return None
        if torch.is_grad_enabled() != self.gradients_enabled:
            return None
        indices, counts, batch = [], [], -1
        for use in self.uses:
            gathered = use.gathered
            given, size = (scatter, rows) if gathered is None else (gather[gathered], inputs[gathered].shape[0])  # type: ignore[index]
            prepared = type(given) is RowIndex and size in (None, given.rows)
            tensor, length, size = given if prepared else use.prepare(given, size)  # type: ignore
            if batch not in (-1, length) or tensor.device != self.device:
                return None
            indices.append(tensor)
            counts.append(size)
            batch = length
        for number in self.batched:
            length = inputs[number].shape[0]
            if batch not in (-1, length):
                return None
            batch = length
        if self.needs_gradients and self.gradients_enabled:
            return run_plainly(self.routine, inputs, indices, (batch, *counts))
        return self.routine.execute(inputs, indices, (batch, *counts))
