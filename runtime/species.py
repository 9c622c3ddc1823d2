"""Weights with a row for each species, and the index that picks one for each row of the input."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from stp.runtime.indices import RowIndex

Species = Tensor | RowIndex


def count_species(species: int) -> int:
    if isinstance(species, bool) or not isinstance(species, Integral) or int(species) < 1:
        raise ValueError(f"species must be a positive integer, got {species!r}")
    return int(species)


def check_table(name: str, table: Tensor | None, shape: tuple[int, ...]) -> None:
    if isinstance(table, Tensor) and table.shape != shape:
        raise ValueError(f"{name} has shape {tuple(table.shape)}, but species={shape[0]} needs {shape}")


def aligned(x: Tensor, species: Species) -> tuple[Tensor, Species, Sequence[int] | None]:
    """`x` and the index broadcast to one leading axis, and the axes that it stands for if there is any change."""
    if not isinstance(x, Tensor) or x.dim() == 0:
        raise TypeError(f"x must be a tensor with at least one axis, but is {getattr(x, 'shape', type(x))}")
    if isinstance(species, RowIndex):
        return x, species, None
    if not isinstance(species, Tensor) or species.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"species must be an int32 or int64 tensor, but is {getattr(species, 'dtype', type(species))}")
    if species.dim() == 1 and x.shape[:-1] == species.shape:
        return x, species, None
    if any(a != b and a != 1 and b != 1 for a, b in zip(x.shape[:-1][::-1], species.shape[::-1], strict=False)):
        raise ValueError(
            f"species has shape {list(species.shape)}, which does not broadcast with the leading axes of x, "
            f"{list(x.shape[:-1])}"
        )
    leading = torch.broadcast_shapes(x.shape[:-1], species.shape)
    index = species.expand(leading).flatten()
    return x.expand(*leading, x.shape[-1]).reshape(index.shape[0], x.shape[-1]), index, leading
