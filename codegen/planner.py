"""The planner: which back end takes each term. Legality comes first, then preference."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from stp.codegen import tile_kernel
from stp.codegen.contractions import Contraction, as_addend, as_contraction, without_overlap
from stp.codegen.lane_groups import lane_modes, scalar_terms
from stp.codegen.mixing import fused_cost, smallest, split_cost
from stp.codegen.plan import Plan, Target
from stp.codegen.splitting import Split, in_one_list, radial_splits, splits, staged
from stp.codegen.steps import Steps
from stp.ir import BATCHED, Access, Indexed, Program, Shared, Term

BACKENDS = ("auto", "triton", "lane", "tile", "matmul")
# Expanded polynomials of a higher degree lose more than float32's last digit to cancellation.
MOST_SINGLE_DEGREE = 5
# Compile time grows faster than a kernel's length.
MOST_SCALAR_TERMS, MOST_FORCED_TERMS, MOST_MATRICES = 20_000, 200_000, 256
MOST_SHAPES = 64  # each is a function of a lane kernel, which takes 0.1 to 0.3 s to compile
FEW_PRODUCTS = 10**8  # a lane kernel on an H100 does these in the 15 us that a launch costs the host
PIECE_BYTES = 3 * 2**30  # of scratch space for one piece of the batch


def plan(program: Program, target: Target) -> Plan:
    """Plan a normalised program."""
    itemsize = 8 if program.degree > MOST_SINGLE_DEGREE else target.itemsize
    operands, terms = in_one_list(program)
    steps = Steps(operands, target, itemsize)
    if target.backend not in ("auto", "matmul") and not target.device.runs_triton:
        raise ValueError(
            f"backend={target.backend!r} cannot run on {target.device.name}: it needs Triton and a GPU, or "
            "TRITON_INTERPRET=1 set before Triton is imported"
        )
    if target.backend != "matmul" and target.device.runs_triton:
        chosen = radial_splits(terms, steps.buffers)
        chosen |= _mixing_splits(steps, [term for term in terms if term not in chosen])
        steps.in_pieces = bool(chosen)
        for stage in staged(terms, chosen, steps.buffers):
            _lanes_or_matmul(steps, _tiles(steps, stage))
    elif terms:
        steps.matmul(terms, "it was asked for" if target.backend == "matmul" else "this device does not run Triton")
    scratch = sum(buffer.size for buffer in steps.buffers[len(operands) :] if buffer.rows == BATCHED)
    scratch += sum(step.kernel.packed_row for step in steps.steps if isinstance(step.kernel, tile_kernel.TileKernel))
    piece = max(1, PIECE_BYTES // (scratch * target.itemsize)) if steps.in_pieces and scratch else None
    return Plan(program, target, tuple(steps.buffers), tuple(steps.steps), itemsize == 8, piece)


def many_rows(program: Program) -> int:
    """The batch from which a matrix or an index repays further launches, or zero if the program has neither."""
    if not any(isinstance(b.rows, Indexed) for b in (*program.inputs, *program.outputs)) and not any(
        _is_matrix(term, access) and buffer.rows != BATCHED
        for term in program.terms
        for access, buffer in zip(term.accesses, program.buffers_of(term), strict=True)
    ):
        return 0
    return rows_in_a_launch(program)


def rows_in_a_launch(program: Program) -> int:
    """The rows that a lane kernel gets through while the host makes another launch."""
    return FEW_PRODUCTS // max(1, sum(term.products for term in program.terms))


def has_matrices(program: Program) -> bool:
    return any(_is_matrix(term, access) for term in program.terms for access in term.accesses)


def _is_matrix(term: Term, access: Access) -> bool:
    return sum(map(bool, access.strides[term.rank :])) > 1


def _mixing_splits(steps: Steps, terms: Sequence[Term]) -> dict[Term, Split]:
    """Split all the terms that both couple and have a large matrix, or none of them, as they share scratch space."""
    if steps.target.backend == "lane" or steps.target.few_rows or steps.itemsize != steps.target.itemsize:
        return {}
    by_matrix: dict[int, dict[Term, list[Split]]] = defaultdict(dict)
    for term in terms:
        if found := [s for s in splits(term, steps.buffers) if len(s.others) > 1 and _is_common(steps, s.pair.matrix)]:
            by_matrix[found[0].pair.matrix.buffer][term] = found
    options: dict[Term, list[Split]] = {}
    cost = 0.0
    for alike in by_matrix.values():
        sizes = ((split.pair.depth, split.pair.width) for found in alike.values() for split in found)
        if steps.target.backend == "tile" or any(_is_large(*size) for size in sizes):
            options |= alike
            fused = [contraction for term in alike if (contraction := _legal_contraction(steps, term))]
            possible = len(fused) == len(alike) and any(_prefers_tiles(steps, contraction) for contraction in fused)
            cost += sum(fused_cost(contraction, steps.buffers) for contraction in fused) if possible else math.inf
    chosen = smallest(options)
    return chosen if split_cost(chosen.values()) < cost else {}


def _is_large(inner: int, outer: int) -> bool:
    return min(inner, outer) >= 4 and inner * outer >= 128


def _is_common(steps: Steps, access: Access) -> bool:
    """Whether all rows of a run can have one row of this buffer."""
    rows = steps.rows(access)
    return isinstance(rows, Shared) or (isinstance(rows, Indexed) and rows.index in steps.target.grouped)


def _tiles(steps: Steps, terms: Sequence[Term]) -> list[Term]:
    """Add tile kernels for the terms that gain from them, and return the others."""
    legal = [found for term in terms if (found := _legal_contraction(steps, term))]
    # Once a matrix needs a tile kernel, its small segments cost less there than in a kernel of their own.
    wanted = {found.matrix_access.buffer for found in legal if _prefers_tiles(steps, found)}
    chosen = [found for found in legal if found.matrix_access.buffer in wanted]
    matrices = {found.matrix_access for found in chosen}
    if len(matrices) > MOST_MATRICES or sum(found.length for found in chosen) > MOST_SCALAR_TERMS:
        return list(terms)
    chosen = without_overlap(chosen, steps.buffers)
    # A reduction packs each row into scratch, which a gathered factor makes larger than the operands.
    gathers = (isinstance(steps.rows(a), Indexed) for found in chosen if found.reduces for a in found.term.factors)
    steps.in_pieces |= any(gathers)
    taken = {found.term for found in chosen}
    rest = [term for term in terms if term not in taken]

    kernels: dict[tuple[bool, int | None], list[Contraction]] = defaultdict(list)
    for found in chosen:
        rows = steps.rows(found.matrix_access)
        kernels[found.reduces, rows.index if isinstance(rows, Indexed) else None].append(found)
    for (reduces, owner), contractions in kernels.items():
        if not reduces:
            contractions = steps.side_by_side(contractions)
            views = {view for found in contractions for view in found.written()}
            contractions += [a for a in map(as_addend, rest) if a and a.length <= 256 and a.written() <= views]
            taken = {found.term for found in contractions}
            rest = [term for term in rest if term not in taken]
        reason = "a matrix's gradient is a sum over rows" if reduces else "many rows share a matrix"
        steps.tiles(contractions, owner, _precision(steps), reason)
    return rest


def _legal_contraction(steps: Steps, term: Term) -> Contraction | None:
    target, output = steps.target, steps.rows(term.output)
    for position, access in enumerate(term.accesses):
        rows, found = steps.rows(access), as_contraction(term, position) if _is_common(steps, access) else None
        # Any other output has a row for each row of the batch, or takes atomic adds.
        writable = output == BATCHED or (isinstance(output, Indexed) and output != rows and not target.deterministic)
        if found and (found.reduces or writable):
            return found
    return None


def _prefers_tiles(steps: Steps, found: Contraction) -> bool:
    if steps.itemsize == 8 and not steps.target.device.multiplies_float64:
        return False
    if steps.target.backend in ("lane", "tile"):
        return steps.target.backend == "tile"
    inner, outer = found.extents[:2]
    if steps.target.few_rows:
        return False
    # In float64, the library's plain matrix product was 5 to 25% faster, unless its inner mode was short.
    plain = len(found.term.factors) == 2 and isinstance(steps.rows(found.matrix_access), Shared)
    if steps.target.backend == "auto" and steps.itemsize == 8 and plain and min(inner, outer) >= 32:
        return not found.reduces and inner <= 128
    return steps.itemsize == steps.target.itemsize and _is_large(inner, outer)


def _precision(steps: Steps) -> tile_kernel.Precision:
    if steps.itemsize == 8:
        return tile_kernel.FLOAT64
    return tile_kernel.TF32 if steps.target.tf32 else tile_kernel.FLOAT32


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
    unrolled = [1 if mode in modes else extent for mode, extent in enumerate(term.extents)]
    across = [extent if mode in modes else 1 for mode, extent in enumerate(term.extents)]
    registers = sum(access.size(unrolled) for access in set(term.accesses)) * steps.itemsize // 4
    if registers > device.registers:
        return f"one path needs {registers} registers a thread; the device has {device.registers}"
    moved = max((a.size(across) for a in term.accesses if not isinstance(steps.rows(a), Shared)), default=1)
    if (reuse := math.prod(across) // moved) >= 32 and len(modes) > 1 and not steps.target.few_rows:
        return f"each element is used {reuse} times, which a matrix product does faster"
    return ""
