"""The vocabulary of a matmul plan: storages, strided views of them, and the steps that read and write views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# Plans do not know the batch size, so the extent -k stands for k times the rows of the block.
ROWS = -1

Groups = Sequence[Sequence[int]]


def volume(shape: Iterable[int]) -> int:
    """The number of elements: for each row, if the shape has the rows in it."""
    return abs(math.prod(shape))


@dataclass(frozen=True, order=True)
class Storage:
    kind: Literal["input", "output", "index", "constant", "scratch"]
    number: int
    size: int
    batched: bool  # whether each row of the block has its own `size` elements
    transposed: bool = False  # whether the rows are innermost; its views then describe a block of one row

    @property
    def row_stride(self) -> int:
        return 1 if self.transposed else self.size

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"


@dataclass(frozen=True, order=True)
class View:
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def whole(storage: Storage) -> View:
        return View(storage, 0, (ROWS if storage.batched else 1, storage.size), (storage.row_stride, 1))

    @property
    def batched(self) -> bool:
        return math.prod(self.shape) < 0

    @property
    def overlaps(self) -> bool:
        """Whether two elements may lie in one place."""
        reach = 1
        for stride, extent in sorted(zip(self.strides, self.shape, strict=True)):
            if extent > 1:
                if stride < reach:
                    return True
                reach += stride * (extent - 1)
        return False

    @property
    def loops(self) -> list[int]:
        """The axes of more than one element, as torch loops over them: from the innermost to the outermost."""
        shape, strides, _ = self.sized(2)
        return sorted((axis for axis, n in enumerate(shape) if n > 1), key=lambda axis: strides[axis] or math.inf)

    def positions(self) -> NDArray[np.int64]:
        """Where the elements of the block's first row lie."""
        steps = np.ix_(*(np.arange(abs(n)) * stride for n, stride in zip(self.shape, self.strides, strict=True)))
        return np.asarray(sum(steps, np.int64(self.offset)))

    def sized(self, rows: int, parts: int = 1) -> tuple[list[int], Sequence[int], int]:
        """The shape, strides and offset in a block of this many rows. Several parts lie along a new first axis."""
        if parts > 1 and self.batched:
            shape, inner, offset = self.sized(rows // parts)
            return [parts, *shape], [rows // parts * self.storage.size * self.storage.batched, *inner], offset
        shape = [extent if extent >= 0 else -extent * rows for extent in self.shape]
        if not self.storage.transposed:
            return shape, self.strides, self.offset
        strides = [stride * rows if n >= 0 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return shape, strides, self.offset * rows

    def permute(self, axes: Sequence[int]) -> View:
        return View(self.storage, self.offset, tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def narrow(self, axis: int, start: int, extent: int) -> View:
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        return View(self.storage, self.offset + start * self.strides[axis], shape, self.strides)

    def broadcast(self, own: Sequence[int], labels: Sequence[int], shape: Sequence[int]) -> View:
        """Arrange axes that are labelled `own` as `labels`, repeating the elements along new ones."""
        strides = dict(zip(own, self.strides, strict=True))
        return View(self.storage, self.offset, tuple(shape), tuple(strides.get(label, 0) for label in labels))

    def merge(self, groups: Groups) -> View | None:
        """Make one axis of each group of axes, if their strides allow it."""
        groups = [self._nested((axis for axis in group if self.shape[axis] != 1), self.shape) for group in groups]
        for outer, inner in itertools.chain.from_iterable(map(itertools.pairwise, groups)):
            if self.strides[outer] != self.strides[inner] * abs(self.shape[inner]):
                return None
        shape = tuple(math.prod(self.shape[axis] for axis in group) for group in groups)
        return View(self.storage, self.offset, shape, tuple(self.strides[g[-1]] if g else 1 for g in groups))

    def split(self, groups: Groups, shape: Sequence[int]) -> View:
        """The inverse of `merge`."""
        strides = [0] * len(shape)
        for group, stride in zip(groups, self.strides, strict=True):
            for axis in reversed(self._nested(group, shape)):
                strides[axis], stride = stride, stride * abs(shape[axis])
        return View(self.storage, self.offset, tuple(shape), tuple(strides))

    def _nested(self, group: Iterable[int], shape: Sequence[int]) -> list[int]:
        """The axes of a group, from the outermost to the innermost."""
        return sorted(group, key=lambda axis: self.storage.transposed and shape[axis] < 0)

    def __str__(self) -> str:
        extents = [str(n) if n >= 0 else "n" if n == ROWS else f"{-n}n" for n in self.shape]
        axes = ", ".join(f"{extent}:{stride}" for extent, stride in zip(extents, self.strides, strict=True))
        return f"{self.storage}{'.T' * self.storage.transposed}{f'+{self.offset}' if self.offset else ''}[{axes}]"


# What each operation computes from its sources. The runtime has a function for each.
OPERATIONS = {
    "zero": "0",
    "copy": "{0}",
    "sum": "{0}.sum(leading axes)",
    "multiply": "{0} * {1}",
    "inverse_root": "1 / sqrt({0}), or 0 at 0",
    "matmul": "{0} @ {1}",
    "gather": "{0}.gather(-1, {1})",
    "scatter": "scatter_columns({0}, {1})",
    "gather_rows": "{0.storage}[{1.storage}]",
    "scatter_rows": "scatter_rows({0}, {1.storage})",
    "polynomials": "polynomials({inputs}; {2.shape[0]} partial sums of {1.shape[0]} monomials in all)",
}


@dataclass(frozen=True)
class Step:
    """`target = scale * operation(*sources)`, or `+=` if it accumulates."""

    operation: str
    target: View
    sources: tuple[View, ...] = ()
    scale: float = 1.0
    accumulate: bool = False

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target, *self.sources)

    @property
    def sums_rows(self) -> bool:
        """Whether it is a matrix product that sums over the rows."""
        return self.operation == "matmul" and self.sources[0].shape[-1] < 0

    def later(self) -> Step:
        """The step for the blocks after the first, which add to what it left in a shared output."""
        shared = self.target.storage.kind == "output" and not self.target.storage.batched
        return replace(self, accumulate=True) if shared else self

    def __str__(self) -> str:
        scale = "" if self.scale == 1 else f"{self.scale:.6g} * "
        value = OPERATIONS[self.operation].format(
            *self.sources, inputs=", ".join(str(s) for s in self.sources[4:] if s.batched)
        )
        return f"{self.target} {'+=' if self.accumulate else '='} {scale}{value}"


def strided(storage: Storage, positions: NDArray[np.int64]) -> View | None:
    """The view with these positions, if they are evenly spaced. Their first axis, of length one, is for the rows."""
    offset = int(positions.flat[0])
    strides = [int(positions.take(min(1, n - 1), axis).flat[0]) - offset for axis, n in enumerate(positions.shape)]
    view = View(
        storage, offset, (ROWS if storage.batched else 1, *positions.shape[1:]), (storage.row_stride, *strides[1:])
    )
    return view if min(strides) >= 0 and np.array_equal(view.positions(), positions) else None
