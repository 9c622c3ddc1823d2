"""Schedule a lane kernel: which modes lie across threads, in what blocks, and which terms share a group.

The constants were measured on an H100 with the convolutions of MACE, NequIP and SevenNet.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stp.codegen.device import Device
from stp.codegen.grouping import Piece, join_paths
from stp.codegen.lane_kernel import Group
from stp.codegen.lane_scaling import held_scales, unscaled
from stp.codegen.lane_stages import build_group
from stp.codegen.lane_tiling import MOST_INSTRUCTIONS, VECTOR_BYTES, Tiling, vector_width
from stp.codegen.runs import Axis, constant_in_run, next_power_of_two
from stp.ir import BATCHED, Program, Term
from stp.passes import drop_zeros, flatten, merge_terms

MOST_AXES = 3
JOINED_COLUMNS = 8
# Of a path, so that its three gradients fit one group, and its float64 elements a thread's registers.
LONGEST_UNROLLED, MOST_UNROLLED_ELEMENTS = MOST_INSTRUCTIONS // 3, 120
TILE_BYTES = 128  # of a matrix that each row brings, for one thread


class Occupancy(NamedTuple):
    """How many warps share a multiprocessor's registers, as shares of the most that one thread may have."""

    planned: float  # for the elements of operands
    limit: float  # given to the assembler
    slowdown: float


OCCUPANCIES = (Occupancy(128 / 255, 168 / 255, 1.0), Occupancy(180 / 255, 1, 1.15))


def lane_modes(term: Term) -> list[int]:
    """The channel modes that become axes, outermost first. Short odd ones are unrolled, if that is not too long."""
    widest = sorted(range(term.rank, len(term.extents)), key=lambda mode: -term.extents[mode])[:MOST_AXES]
    modes = list(widest)
    for mode in reversed(widest[1:]):
        if term.extents[mode] in (3, 5, 7) and _is_short(term, fewer := [m for m in modes if m != mode]):
            modes = fewer
    largest = sorted(term.accesses, key=lambda access: -access.size(term.extents))
    return sorted(modes, key=lambda mode: [-access.strides[mode] for access in largest])


def _is_short(term: Term, modes: Sequence[int]) -> bool:
    """Whether the term is short enough with only these modes across threads."""
    return _length(term, modes) <= LONGEST_UNROLLED and elements(term, modes) <= MOST_UNROLLED_ELEMENTS


def elements(term: Term, modes: Sequence[int]) -> int:
    """Of its operands that a thread handles, with these modes across threads."""
    unrolled = [1 if mode in modes else extent for mode, extent in enumerate(term.extents)]
    return sum(access.size(unrolled) for access in set(term.accesses))


def scalar_terms(term: Term) -> int:
    """How many terms a lane kernel spells this one out as."""
    return _length(term, lane_modes(term))


def _length(term: Term, modes: Sequence[int]) -> int:
    return term.products // math.prod(term.extents[mode] for mode in modes)


def schedule(program: Program, owner: int | None, device: Device, itemsize: int) -> tuple[list[Group], int | None]:
    """The groups, the longest jobs first, and the most registers that the assembler should use, if that matters."""
    flat = [drop_zeros(merge_terms(program.with_terms(flatten(t, _axes(program, t))))).terms for t in program.terms]
    scales = held_scales(program, owner, itertools.chain(*flat))
    by_extents = defaultdict(list)
    for terms in filter(None, flat):
        by_extents[terms[0].extents].append(Piece.of(unscaled(term, scales) for term in terms))
    if () in by_extents:
        by_extents[()] = _join_single_terms(program, by_extents[()])
    classes = [
        (
            paths,
            join_paths(paths),
            [Tiling(program, owner, device, itemsize, *b) for b in _blockings(e, device, itemsize)],
        )
        for e, paths in by_extents.items()
    ]
    held = [any(constant_in_run(buffer.rows, owner) for buffer in side) for side in (program.inputs, program.outputs)]
    holds = any(held)
    options = []
    for occupancy in OCCUPANCIES if holds else OCCUPANCIES[:1]:
        cuts = [_best_cut(*found, occupancy.planned * device.registers) for found in classes]
        if all(cut.fits for cut in cuts) or occupancy == OCCUPANCIES[-1] or not holds:
            # Holding both inputs and outputs, as second derivatives do, spills under the lower limit.
            slowdown = 1 if all(held) else occupancy.slowdown
            options.append((slowdown * sum(cut.cycles for cut in cuts), occupancy, cuts))
    _, occupancy, cuts = min(options, key=lambda option: option[0])
    if len(cuts) == 1 and len(cuts[0].groups) > 1 and (tiling := cuts[0].tiling).vector == 1:
        # Code that is somewhat too long loses less in the instruction cache than its parts would in adding up.
        ((paths, pieces, _),) = classes
        whole, most = pieces if cuts[0].fits else paths, OCCUPANCIES[-1].planned * device.registers
        if MOST_INSTRUCTIONS < tiling.instructions(whole) <= 2 * MOST_INSTRUCTIONS and tiling.registers(whole) <= most:
            return [build_group(tiling, whole, scales)], None
    groups = [build_group(cut.tiling, pieces, scales) for cut in cuts for pieces in cut.groups]
    limit = round(occupancy.limit * device.registers) if holds and device.ptx and occupancy.limit < 1 else None
    return sorted(groups, key=lambda group: -group.cycles / group.jobs), limit


def _axes(program: Program, term: Term) -> list[int]:
    """The lane modes in their final order. A batched operand that has them all decides, even beside a larger one."""
    modes, uses = lane_modes(term), zip(term.accesses, program.buffers_of(term), strict=True)
    whole = [access for access, buffer in uses if buffer.rows == BATCHED and all(access.strides[m] for m in modes)]
    leader = max(whole, key=lambda access: access.size(term.extents), default=None)
    return sorted(modes, key=lambda mode: -leader.strides[mode]) if leader else modes


def _join_single_terms(program: Program, paths: Sequence[Piece]) -> list[Piece]:
    """Lone scalar terms have nothing to factor, so those on neighbouring columns of the widest buffers are joined."""

    def column(path: Piece) -> int:
        sides = program.inputs, program.outputs
        places = [(sides[written][access.buffer].size, access.offset) for written, access in path.elements]
        return max(places)[1] // JOINED_COLUMNS

    single = sorted((path for path in paths if len(path.terms) == 1), key=column)
    joined = [Piece.join(list(found)) for _, found in itertools.groupby(single, column)]
    return [path for path in paths if len(path.terms) > 1] + joined


def phases(groups: Sequence[Group]) -> tuple[int, ...]:
    """Let groups run at the same time only while their code fits the instruction cache together."""
    jobs: list[int] = []
    code = math.inf
    for group in groups:
        if code + group.instructions > MOST_INSTRUCTIONS:
            jobs.append(0)
            code = 0
        jobs[-1] += group.jobs
        code += group.instructions
    return tuple(jobs)


class _Cut(NamedTuple):
    tiling: Tiling
    groups: list[list[Piece]]
    fits: bool

    @property
    def cycles(self) -> float:
        return sum(map(self.tiling.cycles, self.groups))


def _best_cut(paths: Sequence[Piece], pieces: Sequence[Piece], tilings: Sequence[Tiling], registers: float) -> _Cut:
    """Narrow the tiles while that helps: it repeats work on scalars, but lets more terms share a group."""
    best = None
    for tiling in tilings:
        if all(tiling.fits([piece], registers) for piece in pieces):
            cut = _Cut(tiling, tiling.cut(pieces, registers), True)
            if best is not None and best.cycles <= cut.cycles:
                break
            best = cut
            if len(tiling.axes) > 1:
                break
    return best or _Cut(tilings[-1], tilings[-1].cut(paths, registers), False)


def _blockings(extents: Sequence[int], device: Device, itemsize: int) -> Iterator[tuple[tuple[Axis, ...], int]]:
    """Axes and the rows of a step, from the most elements a thread down to one."""
    # Atomic adds of float64 take no vectors, and its arithmetic hides the cost of narrow loads.
    most = TILE_BYTES // itemsize if len(extents) > 1 else VECTOR_BYTES // 4 if itemsize == 4 else 1
    if len(extents) == 1 and extents[0] % 2:
        most = min(most, 2)  # with no vectors to load, more would only take registers
    found = []
    for each in (most >> shift for shift in range(most.bit_length())):
        blocks = [_block(extent, device.lanes, each) for extent in extents]
        while math.prod(blocks) > device.lanes * each:
            # Halve outer axes first, so that loads stay long.
            blocks[max(range(len(blocks)), key=lambda axis: blocks[axis] * 4 ** -(axis == len(blocks) - 1))] //= 2
        vector = vector_width(each, itemsize, axes := tuple(map(Axis, extents, blocks)))
        found.append((axes, max(1, device.lanes * vector // math.prod(blocks))))
    return iter(dict.fromkeys(found))


def _block(extent: int, lanes: int, each: int) -> int:
    """The largest power of two, up to `each` for a thread, that leaves at most a quarter of the threads idle."""
    block = min(lanes * each, next_power_of_two(extent))
    while block > lanes and 4 * extent < 3 * block * Axis(extent, block).blocks:
        block //= 2
    return block
