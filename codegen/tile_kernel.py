"""A tile kernel as data: a matrix that all rows of a run share is contracted on tensor cores.

The components of a row are stacked, so that a tile's rows are (row of the batch, component) and one accumulator serves
them all. The sparse coefficients are applied while a tile is loaded, from tables that are indexed by the component.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from stp.codegen.device import Device
from stp.codegen.runs import Axis, RunKernel
from stp.ir import Access, Sizes


@dataclass(frozen=True)
class Precision:
    """How operands reach the tensor cores: as so many parts of this dtype."""

    name: str
    dtype: str
    itemsize: int
    parts: int

    @property
    def scaled(self) -> bool:
        return self.dtype == "float16"


FLOAT32 = Precision("float32 as pairs of float16", "float16", 2, 2)
TF32 = Precision("TF32's precision, as scaled float16", "float16", 2, 1)
FLOAT64 = Precision("float64", "float64", 8, 1)
WAVES, SHORT_RUN = 4, 400  # a reduction's programs for each multiprocessor, and rows that repay starting one
LONGEST_SUM = 256  # steps of a reduction; at 448, a float32 sum had over twice the library's error
PACKED_ROWS = 32  # of the batch, for one program of the kernel that packs them


@dataclass(frozen=True, order=True)
class Stacked:
    """An access whose offset depends on the component."""

    buffer: int
    offsets: tuple[int, ...]
    stride: int  # along the tile's columns
    loops: tuple[int, ...]  # strides along the modes that are looped over

    def shifted(self, by: int) -> Stacked:
        return replace(self, offsets=tuple(offset + by for offset in self.offsets))


@dataclass(frozen=True)
class Scalar:
    coefficients: tuple[float, ...]  # by component
    factors: tuple[Stacked, ...]


@dataclass(frozen=True)
class Slot:
    """A product of tiles, times a sum of scalars."""

    tiles: tuple[Stacked, ...]
    scalars: tuple[Scalar, ...]

    @property
    def accesses(self) -> tuple[Stacked, ...]:
        return (*self.tiles, *(factor for scalar in self.scalars for factor in scalar.factors))


Coupled = tuple[Slot, ...]  # their sum


@dataclass(frozen=True)
class Matrix:
    """The modes of `access` are `inner`, `outer`, then those that are looped over."""

    access: Access
    inner: Axis
    outer: Axis
    loops: tuple[int, ...]

    @property
    def steps(self) -> int:
        return self.inner.blocks * math.prod(self.loops)

    @property
    def tiles(self) -> int:
        return self.steps * self.outer.blocks

    packer_jobs = tiles

    @property
    def packed_rows(self) -> int:
        return self.tiles * self.inner.block


@dataclass(frozen=True)
class Plain:
    """The right operand of a reduction: a stack of elements of one input, with no coefficients."""

    operand: Coupled
    height: int
    outer: Axis

    @property
    def packed_rows(self) -> int:
        """For each row of the batch."""
        return self.height * self.outer.blocks

    packer_jobs = packed_rows


@dataclass(frozen=True)
class Product:
    """`output = addend + sum of operand @ matrix`. A job is a tile of stacked rows and a block of columns."""

    height: int  # components in the stack
    columns: Axis
    passes: tuple[tuple[Coupled, Matrix], ...]
    addend: Coupled
    output: Stacked

    @property
    def jobs(self) -> int:
        return self.height * self.columns.blocks

    @property
    def subtotals(self) -> bool:
        """Whether each pass is summed by itself, as rounding errors grow with a sum's length. It takes registers."""
        return len(self.passes) > 1 and sum(matrix.steps for _, matrix in self.passes) > 64 and self.columns.block <= 64

    def describe(self) -> str:
        depth = sum(matrix.inner.extent * math.prod(matrix.loops) for _, matrix in self.passes)
        return f"{self.height} components, {depth} -> {self.columns.extent} channels"


@dataclass(frozen=True)
class Reduction:
    """`matrix = sum over rows of left.T @ right`. A job is a tile of the matrix, for `copies` values of its loops."""

    matrix: Matrix
    copies: int
    passes: tuple[tuple[Coupled, Plain], ...]

    @property
    def jobs(self) -> int:
        return self.matrix.tiles // self.copies

    def describe(self) -> str:
        extents = self.matrix.inner.extent, self.matrix.outer.extent, *self.matrix.loops
        return f"{' x '.join(map(str, extents))} weights, summed over the batch in parts"


@dataclass(frozen=True)
class TileKernel(RunKernel):
    groups: tuple[Product | Reduction, ...]
    rows: int  # of a tile
    resident: bool  # whether a job keeps its matrices in shared memory, and sweeps several tiles past them
    ragged: bool  # whether some left operand has its channels side by side, but not in whole vectors
    calls: bool  # whether groups are functions of their own, which compile sooner
    precision: Precision
    atomic: frozenset[int]  # outputs that it adds to
    shared_memory: int  # bytes, at most

    @property
    def reduces(self) -> bool:
        return isinstance(self.groups[0], Reduction)

    @property
    def right_operands(self) -> list[Matrix | Plain]:
        """These are split and packed before the kernel runs."""
        return list(dict.fromkeys(right for group in self.groups for _, right in group.passes))

    @property
    def packed_row(self) -> int:
        """The numbers that are packed for each row of the batch."""
        return sum(right.packed_rows * right.outer.block for right in self.right_operands if isinstance(right, Plain))

    @functools.cached_property
    def most_rows(self) -> int:
        """Of a reduction's run. A step takes fewer rows the more components they have."""
        return LONGEST_SUM * (self.rows // max(r.height for r in self.right_operands if isinstance(r, Plain)))

    def run_length(self, sizes: Sizes, device: Device) -> int:
        if not self.reduces:
            sweep = sizes.batch * self.jobs // (self.rows * 16 * device.processors) if self.resident else 1
            return self.rows * max(1, min(sweep, 16))
        # Few runs, as each writes a partial sum; but enough to fill the device, and to keep float32 sums short.
        # Equal jobs fill whole waves. Unequal ones drift apart, and meet their rows in the cache only in short runs.
        length = -(-sizes.batch // max(1, WAVES * device.processors // self.jobs))
        if len(self.groups) > 1:
            length = max(length // 8, min(length // 2, SHORT_RUN))
        length = max(4 * self.rows, min(length, self.most_rows))
        return -(-sizes.batch // -(-sizes.batch // length))

    def describe(self) -> list[str]:
        return [
            f"{self.rows} rows a tile, {self.precision.name}, up to {self.shared_memory // 1024} kB of shared memory",
            *(f"group {number}: {group.describe()}" for number, group in enumerate(self.groups)),
        ]
