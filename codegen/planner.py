"""The planner: which back end takes each term."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stp.codegen import tile_kernel
from stp.codegen.lane_groups import elements, lane_modes, scalar_terms
from stp.codegen.lane_kernel import LaneKernel
from stp.codegen.matmul import MatmulPlan
from stp.codegen.matrices import LIBRARY_REUSE, MOST_SCALAR_TERMS, add_row_products, add_tiles
from stp.codegen.mixing import choose_splits
from stp.codegen.padding import Padding
from stp.codegen.plan import Plan, Target
from stp.codegen.runs import indices_of
from stp.codegen.splitting import in_one_list, staged
from stp.codegen.steps import Steps
from stp.codegen.triangles import find_triangles
from stp.ir import BATCHED, Program, Shared, Term

BACKENDS = ("auto", "triton", "lane", "tile", "matmul")
# Expanded polynomials of a higher degree lose more than float32's last digit to cancellation.
MOST_SINGLE_DEGREE = 5
MOST_FORCED_TERMS = 200_000
MOST_SHAPES = 64  # each is a function of a lane kernel, which takes 0.1 to 0.3 s to compile
MOST_UNFIT = 16  # terms; with more left to the library, triangles are padded so that kernels can take them
FEW_PRODUCTS = 10**8  # a lane kernel on an H100 does these in the 15 us that a launch costs the host
# Up to so many launches' work, atomic adds were faster than spills in the convolutions of MACE and SevenNet.
INDEXED_LAUNCHES = 8
# Of an H100, for a tile kernel's launches; a split's take twice that. A lane kernel's estimate may be five times too
# low, so it can end small calls before `FEW_PRODUCTS` does, but not after.
TILE_CYCLES = 40_000
PIECE_BYTES = 3 * 2**30  # of scratch space for one piece of the batch


def plan(program: Program, target: Target) -> Plan:
    """Plan a normalised program."""
    found = _plan(program, target, padded=False)
    unfit = sum(len(step.kernel.program.terms) for step in found.steps if isinstance(step.kernel, MatmulPlan))
    if target.backend == "auto" and target.device.runs_triton and unfit > MOST_UNFIT:
        return _plan(program, target, padded=True) if find_triangles(program.terms)[0] else found
    return found


def _plan(program: Program, target: Target, padded: bool) -> Plan:
    itemsize = 8 if program.degree > MOST_SINGLE_DEGREE else target.itemsize
    operands, terms = in_one_list(program)
    steps = Steps(operands, target, itemsize)
    if target.backend not in ("auto", "matmul") and not target.device.runs_triton:
        raise ValueError(
            f"backend={target.backend!r} cannot run on {target.device.name}: it needs Triton and a GPU, or "
            "TRITON_INTERPRET=1 set before Triton is imported"
        )
    if target.backend != "matmul" and target.device.runs_triton:
        padding = Padding(steps, terms, padded)
        chosen = choose_splits(steps, padding.terms)
        steps.in_pieces = bool(chosen) or any(steps.buffers[n].rows == BATCHED for n in padding.scratch)
        padding.pad()
        for stage in staged(padding.terms, chosen, steps.buffers):
            _lanes_or_matmul(steps, add_row_products(steps, add_tiles(steps, stage)))
        padding.unpad()
    elif terms:
        steps.matmul(terms, "it was asked for" if target.backend == "matmul" else "this device does not run Triton")
    scratch = sum(buffer.size for buffer in steps.buffers[len(operands) :] if buffer.rows == BATCHED)
    scratch += sum(step.kernel.packed_row for step in steps.steps if isinstance(step.kernel, tile_kernel.TileKernel))
    piece = _piece(scratch * target.itemsize) if steps.in_pieces and scratch else None
    quick = _quick_rows(program, steps) if target.few_rows else math.inf
    return Plan(program, target, tuple(steps.buffers), tuple(steps.steps), itemsize == 8, piece, quick)


def _piece(row_bytes: int) -> int:
    """In fours, so that each piece starts as aligned as the batch does, and needs no kernels of its own."""
    rows = max(1, PIECE_BYTES // row_bytes)
    return rows - rows % 4 or rows


def many_rows(program: Program) -> int:
    """The batch from which a matrix or an index repays further launches, or zero if the program has neither."""
    if has_matrices(program):  # one that also couples may be split, which takes launches for each output
        return rows_in_a_launch(program) * (len(program.outputs) if program.degree > 2 else 1)
    return INDEXED_LAUNCHES * rows_in_a_launch(program) if indices_of(program) else 0


def _quick_rows(program: Program, steps: Steps) -> float:
    """The batch from which a plan's lane kernels take longer than the launches that they spare."""
    lanes = [step.kernel for step in steps.steps if isinstance(step.kernel, LaneKernel)]
    if indices_of(program) or not lanes:
        return math.inf
    spared = TILE_CYCLES * len(program.outputs) * (2 if program.degree > 2 else 1)
    return spared * steps.target.device.processors / sum(group.cycles for kernel in lanes for group in kernel.groups)


def rows_in_a_launch(program: Program) -> int:
    """The rows that a lane kernel gets through while the host makes another launch."""
    return FEW_PRODUCTS // max(1, sum(term.products for term in program.terms))


def has_matrices(program: Program) -> bool:
    return any(term.has_matrix for term in program.terms)


def _lanes_or_matmul(steps: Steps, terms: Sequence[Term]) -> None:
    automatic = steps.target.backend == "auto"
    unfit = {term: reason for term in terms if automatic and (reason := _unfit_for_lanes(steps, term))}
    count = sum(scalar_terms(term) for term in terms if term not in unfit)
    limit = MOST_SCALAR_TERMS if automatic else MOST_FORCED_TERMS
    if count > limit:
        reason = f"a fused kernel would unroll {count:,} terms; the limit is {limit:,}"
        if not automatic:
            raise ValueError(f"{reason}. Use backend='auto' or 'matmul'")
        unfit = dict.fromkeys(terms, reason)
    shapes = {tuple(term.extents[mode] for mode in lane_modes(term)) for term in terms if term not in unfit}
    if automatic and len(shapes) > MOST_SHAPES:
        unfit = dict.fromkeys(terms, f"a fused kernel would have {len(shapes):,} shapes; the limit is {MOST_SHAPES}")
    if unfit:
        steps.matmul(list(unfit), next(iter(unfit.values())))
    steps.lanes(
        [term for term in terms if term not in unfit], "it fits in registers" if automatic else "it was asked for"
    )


def _unfit_for_lanes(steps: Steps, term: Term) -> str:
    modes, device = lane_modes(term), steps.target.device
    across = [extent if mode in modes else 1 for mode, extent in enumerate(term.extents)]
    registers = elements(term, modes) * steps.itemsize // 4
    if registers > device.registers:
        return f"one path needs {registers} registers a thread; the device has {device.registers}"
    moved = max((a.size(across) for a in term.accesses if not isinstance(steps.rows(a), Shared)), default=1)
    if (reuse := math.prod(across) // moved) >= LIBRARY_REUSE and len(modes) > 1 and not steps.target.few_rows:
        return f"each element is used {reuse} times, which a matrix product does faster"
    return ""
