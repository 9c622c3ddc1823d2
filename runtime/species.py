"""Weights with a row for each species, and the index that picks one for each row of the input."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from stp.runtime.indices import Index, RowIndex, check_integers
from stp.runtime.layer import check_features


def count_species(species: int) -> int:
    if isinstance(species, bool) or not isinstance(species, Integral) or int(species) < 1:
        raise ValueError(f"species must be a positive integer, got {species!r}")
    return int(species)


def check_table(name: str, table: Tensor | None, shape: tuple[int, ...]) -> None:
    if isinstance(table, Tensor) and table.shape != shape:
        raise ValueError(f"{name} has shape {tuple(table.shape)}, but species={shape[0]} needs {shape}")


def aligned(x: Tensor, species: Index) -> tuple[Tensor, Index, Sequence[int] | None]:
    """`x` and the index broadcast to one leading axis, and the axes that it stands for if there is any change."""
    check_features("x", x)
    if isinstance(species, RowIndex):
        return x, species, None
    check_integers("species", species)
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
