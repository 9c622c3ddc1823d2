"""A row kernel multiplies small matrices of which each row of the batch has its own, as weights for each edge are.

A job is a tile of one row's result. It walks the contracted mode, so nothing is summed across threads or programs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stp.codegen.contractions import View
from stp.codegen.device import Device
from stp.codegen.runs import Axis, RunKernel, next_power_of_two
from stp.codegen.tiles import SMALLEST_BLOCK, axis, zeroed_and_atomic
from stp.ir import Access, Program, Term

BLOCK = 32  # for one warp; 64 for two warps was no faster on an H100
LONGEST_UNROLLED = 7  # of float32 sums that are faster as outer products than padded to a matrix product
_ROLES = (True, True, False), (True, False, True), (False, True, True)  # which accesses have each mode of a product


class RowProduct(NamedTuple):
    """A term seen as `output[row, column] += coefficient * left[row, inner] * right[inner, column]`."""

    term: Term
    modes: tuple[int | None, ...]  # its row, column and inner mode, where it has them

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(1 if mode is None else self.term.extents[mode] for mode in self.modes)

    def operands(self) -> tuple[Access, Access]:
        row, column, inner = self.modes
        left, right = sorted(self.term.factors, key=lambda factor: _over(factor, column).strides)
        return _over(left, row, inner), _over(right, inner, column)

    def written(self) -> set[View]:
        return {(_over(self.term.output, *self.modes[:2]), self.extents[:2])}


def _over(access: Access, *modes: int | None) -> Access:
    return Access(access.buffer, access.offset, tuple(0 if mode is None else access.strides[mode] for mode in modes))


def as_row_product(term: Term) -> RowProduct | None:
    dense = len(term.coefficients) == math.prod(term.extents[: term.rank])
    if len(term.factors) != 2 or len(term.extents) < 2 or not dense or len({c for _, c in term.coefficients}) > 1:
        return None
    roles = {tuple(bool(access.strides[mode]) for access in term.accesses): mode for mode in range(len(term.extents))}
    *kept, inner = map(roles.get, _ROLES)
    row, column = sorted(kept, key=lambda mode: 0 if mode is None else term.extents[mode])
    return RowProduct(term, (row, column, inner)) if len({row, column, inner} - {None}) == len(term.extents) else None


class Pass(NamedTuple):
    coefficient: float
    left: Access
    right: Access
    inner: Axis

    @property
    def unrolled(self) -> bool:
        """Whether it adds outer products, one for each value of the inner mode."""
        return self.inner.block == 1


@dataclass(frozen=True)
class RowGroup:
    output: Access
    rows: Axis
    columns: Axis
    passes: tuple[Pass, ...]
    precision: str  # by Triton's name

    @property
    def jobs(self) -> int:
        return self.rows.blocks * self.columns.blocks

    def describe(self) -> str:
        depth = sum(found.inner.extent for found in self.passes)
        return f"[{self.rows.extent}, {depth}] @ [{depth}, {self.columns.extent}], {self.precision}"


@dataclass(frozen=True)
class RowKernel(RunKernel):
    groups: tuple[RowGroup, ...]
    atomic: frozenset[int]  # outputs that it adds to

    def describe(self) -> list[str]:
        return [f"group {number}: {group.describe()}" for number, group in enumerate(self.groups)]


def plan_rows(
    program: Program, products: Sequence[RowProduct], started: Collection[int], device: Device, double: bool
) -> RowKernel:
    by_output: dict[View, list[Pass]] = defaultdict(list)
    for product in products:
        (view,), coefficient, depth = product.written(), product.term.coefficients[0][1], product.extents[2]
        inner = Axis(depth, 1) if depth <= LONGEST_UNROLLED and not double else axis(depth, BLOCK)
        by_output[view].append(Pass(coefficient, *product.operands(), inner))
    groups = []
    for (output, extents), passes in by_output.items():
        rows, columns = (Axis(extent, min(BLOCK, next_power_of_two(extent))) for extent in extents)
        # Tensor cores repay splitting the operands only in a long sum, and for few rows only if it needs transposing.
        short = all(found.inner.extent <= SMALLEST_BLOCK for found in passes)
        thin = rows.extent <= SMALLEST_BLOCK and all(found.right.strides[1] == 1 for found in passes)
        plain = double or not device.ptx or short or thin
        groups.append(RowGroup(output, rows, columns, tuple(passes), "ieee" if plain else "tf32x3"))
    zeroed, atomic = zeroed_and_atomic(program, by_output, None, started)
    return RowKernel(
        program=program,
        owner=None,
        phases=tuple(group.jobs for group in groups),  # a few groups would fill the instruction cache
        zeroed=zeroed,
        spilled=(),
        double=double,
        warps=1,
        stages=1,
        registers=None,
        groups=tuple(groups),
        atomic=atomic,
    )
