"""The vocabulary of a matmul plan: storages, strided views of them, and the steps that read and write views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stp.ir import Buffer, Indexed, Program, Shared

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
        return View(storage, 0, (ROWS if storage.batched else 1, storage.size), (storage.size, 1))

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

    def positions(self) -> NDArray[np.int64]:
        """Where the elements of the block's first row lie."""
        steps = np.ix_(*(np.arange(abs(n)) * stride for n, stride in zip(self.shape, self.strides, strict=True)))
        return np.asarray(sum(steps, np.int64(self.offset)))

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
        groups = [[axis for axis in group if self.shape[axis] != 1] for group in groups]
        for outer, inner in itertools.chain.from_iterable(map(itertools.pairwise, groups)):
            if self.strides[outer] != self.strides[inner] * self.shape[inner]:
                return None
        shape = tuple(math.prod(self.shape[axis] for axis in group) for group in groups)
        return View(self.storage, self.offset, shape, tuple(self.strides[g[-1]] if g else 1 for g in groups))

    def split(self, groups: Groups, shape: Sequence[int]) -> View:
        """The inverse of `merge`."""
        strides = [0] * len(shape)
        for group, stride in zip(groups, self.strides, strict=True):
            for axis in reversed(group):
                strides[axis], stride = stride, stride * shape[axis]
        return View(self.storage, self.offset, tuple(shape), tuple(strides))

    def __str__(self) -> str:
        extents = [str(n) if n >= 0 else "n" if n == ROWS else f"{-n}n" for n in self.shape]
        axes = ", ".join(f"{extent}:{stride}" for extent, stride in zip(extents, self.strides, strict=True))
        return f"{self.storage}{f'+{self.offset}' if self.offset else ''}[{axes}]"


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

    def __str__(self) -> str:
        scale = "" if self.scale == 1 else f"{self.scale:.6g} * "
        value = OPERATIONS[self.operation].format(
            *self.sources, inputs=", ".join(str(s) for s in self.sources[4:] if s.batched)
        )
        return f"{self.target} {'+=' if self.accumulate else '='} {scale}{value}"


class Builder:
    """Collects a plan's steps, and knows which parts of the outputs have been written."""

    def __init__(self, program: Program, on_gpu: bool) -> None:
        self.program, self.on_gpu = program, on_gpu
        self.constants: list[NDArray] = []
        self.setup: list[Step] = []  # steps that are the same for every block
        self.steps: list[Step] = []
        self._numbers = itertools.count()
        self._varying: set[Storage] = set()
        self._stored = [self._storage("input", n, buffer) for n, buffer in enumerate(program.inputs)]
        self.inputs = list(self._stored)
        self.outputs = [self._storage("output", n, buffer) for n, buffer in enumerate(program.outputs)]
        self._written = {storage: np.zeros(storage.size, bool) for storage in self.outputs if storage.batched}
        self._assigned = {storage: written.copy() for storage, written in self._written.items()}
        self.one = self.constant(np.ones(()))

    def _storage(self, kind: Literal["input", "output"], number: int, buffer: Buffer) -> Storage:
        """An indexed buffer's rows pass through scratch, a block at a time."""
        if isinstance(buffer.rows, Indexed):
            return self.scratch((ROWS, buffer.size)).storage
        return Storage(kind, number, buffer.size, not isinstance(buffer.rows, Shared))

    def scratch(self, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """New memory. The rows are outermost, and the other axes lie in this order."""
        storage = Storage("scratch", next(self._numbers), volume(shape), math.prod(shape) < 0)
        order = sorted(range(len(shape)) if order is None else order, key=lambda axis: shape[axis] >= 0)
        return View(storage, 0, (math.prod(shape),), (1,)).split([order], shape)

    def constant(self, array: NDArray) -> View:
        storage = Storage("constant", len(self.constants), array.size, batched=False)
        self.constants.append(array.ravel())
        return View(storage, 0, (array.size,), (1,)).split([range(array.ndim)], array.shape)

    def emit(self, operation: str, target: View, *sources: View, scale: float = 1.0) -> None:
        """Add a step. It sets scratch, and adds to what earlier steps left in an output."""
        is_output = target.storage in self.outputs
        step = Step(operation, target, sources, scale, is_output and not self._claim(target))
        if is_output or any(view.batched or view.storage in self._varying for view in step.views):
            self._varying.add(target.storage)
            self.steps.append(step)
        else:
            self.setup.append(step)

    def _claim(self, target: View) -> bool:
        """Note a write to an output, and say whether it is the first to all of its elements."""
        if not target.batched:
            return False
        positions, written = target.positions(), self._written[target.storage]
        first = not written[positions].any()
        written[positions] = True
        self._assigned[target.storage][positions] |= first
        return first

    def gather(self, target: View, storage: Storage, positions: NDArray[np.int64]) -> None:
        """Fill `target`, whose first axis is the rows or has extent one, from these positions of a storage's rows."""
        repeated = (0,) * (positions.ndim - 2)
        source = View(storage, 0, (*target.shape[:-1], storage.size), (storage.size * storage.batched, *repeated, 1))
        table = self.constant(positions)
        self.emit("gather", target, source, replace(table, shape=target.shape, strides=(0, *table.strides[1:])))

    def scatter(self, storage: Storage, positions: NDArray[np.int64], source: View, scale: float = 1.0) -> None:
        """Add `source`, whose first axis is the rows or has extent one, to these positions of an output's rows."""
        groups = [[0], range(1, len(source.shape))]
        if (flat := source.merge(groups)) is None:
            self.emit("copy", packed := self.scratch(source.shape), source)
            return self.scatter(storage, positions, packed, scale)
        if storage.batched:
            self._written[storage][positions] = True
        self.steps.append(Step("scatter", View.whole(storage), (flat, self.constant(positions.ravel())), scale, True))

    def finish(self) -> list[Step]:
        """The steps of a block, with the clearing of outputs and the traffic of indexed buffers added."""
        before, after = [], []
        used = {view.storage for step in self.steps for view in step.views}
        for storage, assigned in self._assigned.items():
            unset = np.flatnonzero(~assigned)
            if unset.size and (storage in used or storage.kind == "output"):
                before.append(Step("zero", View.whole(storage).narrow(1, int(unset[0]), int(np.ptp(unset)) + 1)))
        for number, (buffer, storage) in enumerate(zip(self.program.inputs, self._stored, strict=True)):
            if isinstance(buffer.rows, Indexed) and storage in used:
                before.append(Step("gather_rows", View.whole(storage), _indexed("input", number, buffer.rows)))
        for number, (buffer, storage) in enumerate(zip(self.program.outputs, self.outputs, strict=True)):
            if isinstance(buffer.rows, Indexed) and storage in used:
                target, index = _indexed("output", number, buffer.rows)
                after.append(Step("scatter_rows", target, (View.whole(storage), index), accumulate=True))
        return before + self.steps + after


def _indexed(kind: Literal["input", "output"], number: int, rows: Indexed) -> tuple[View, View]:
    """An indexed buffer, which has no axes here because steps take all of it, and the block's part of its index."""
    return View(Storage(kind, number, 0, False), 0, (), ()), View(
        Storage("index", rows.index, 1, True), 0, (ROWS,), (1,)
    )


def strided(storage: Storage, positions: NDArray[np.int64]) -> View | None:
    """The view with these positions, if they are evenly spaced. Their first axis, of length one, is for the rows."""
    offset = int(positions.flat[0])
    strides = [int(positions.take(min(1, n - 1), axis).flat[0]) - offset for axis, n in enumerate(positions.shape)]
    view = View(storage, offset, (ROWS if storage.batched else 1, *positions.shape[1:]), (storage.size, *strides[1:]))
    return view if min(strides) >= 0 and np.array_equal(view.positions(), positions) else None
