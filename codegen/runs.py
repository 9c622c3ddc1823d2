"""What all kernels share: the batch is cut into runs of rows, and the work on a run into jobs.

One program of a launch takes one run and one job. A run is consecutive rows, or, if the kernel has an owner index,
the rows with one value of that index. An owner with too many rows leaves the rest to spill runs.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from stp.codegen.device import Device
from stp.ir import Indexed, Program, Rows, Shared, Sizes


@dataclass(frozen=True)
class Axis:
    """A channel mode, cut into blocks of a power of two."""

    extent: int
    block: int

    @property
    def blocks(self) -> int:
        return -(-self.extent // self.block)

    @property
    def padded(self) -> bool:
        return self.extent % self.block != 0


@dataclass(frozen=True)
class RunKernel:
    program: Program
    owner: int | None
    phases: tuple[int, ...]  # numbers of jobs that run at the same time
    zeroed: frozenset[int]  # outputs that its stores do not fill
    spilled: tuple[int, ...]  # outputs whose spill runs write rows of their own, for a second kernel to add
    double: bool  # whether the arithmetic is float64
    warps: int
    stages: int  # of Triton's software pipeline
    registers: int | None  # the most that a thread should use

    @functools.cached_property
    def jobs(self) -> int:
        return sum(self.phases)

    @functools.cached_property
    def indices(self) -> tuple[int, ...]:
        return indices_of(self.program)

    def run_length(self, sizes: Sizes, device: Device) -> int:
        """The most rows in a run. By default, as few as keep the grid under 2**31 programs."""
        return 1 + (sizes.batch * self.jobs >> 30)


def indices_of(program: Program) -> tuple[int, ...]:
    buffers = (*program.inputs, *program.outputs)
    return tuple(sorted({buffer.rows.index for buffer in buffers if isinstance(buffer.rows, Indexed)}))


def is_graph(program: Program) -> bool:
    """Whether its rows are edges. A lone index more often picks species, which have many rows each."""
    return len(indices_of(program)) > 1


def owned(program: Program, owner: int | None) -> tuple[int, ...]:
    """The outputs that the owner index scatters to."""
    rows = None if owner is None else Indexed(owner)
    return tuple(number for number, buffer in enumerate(program.outputs) if buffer.rows == rows)


def constant_in_run(rows: Rows, owner: int | None) -> bool:
    return isinstance(rows, Shared) or (isinstance(rows, Indexed) and rows.index == owner)


def scattered(rows: Rows, owner: int | None) -> bool:
    """Whether any run may reach any row of such a buffer."""
    return isinstance(rows, Indexed) and rows.index != owner


def whole_vectors(width: int) -> int:
    """A width in scratch space, rounded up so that the columns after it stay aligned."""
    return width + -width % 4


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
