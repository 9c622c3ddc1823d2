"""Which matrix products go to tile and row kernels. Legality comes first, then preference."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from stp.codegen import tile_kernel
from stp.codegen.contractions import Contraction, as_addend, as_contraction, without_overlap
from stp.codegen.row_kernel import as_row_product
from stp.codegen.steps import Steps
from stp.ir import BATCHED, SHARED, Access, Indexed, Shared, Term

# Compile time grows faster than a kernel's length.
MOST_SCALAR_TERMS, MOST_MATRICES = 20_000, 256
LIBRARY_REUSE = 32  # uses of each element, from which the library's batched matrix product is fastest


def add_tiles(steps: Steps, terms: Sequence[Term]) -> list[Term]:
    """Add tile kernels for the terms that gain from them, and return the others."""
    legal = [found for term in terms if (found := legal_contraction(steps, term))]
    # Once a matrix needs a tile kernel, its small segments cost less there than in a kernel of their own.
    wanted = {found.matrix_access.buffer for found in legal if prefers_tiles(steps, found)}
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
            addends = (as_addend(term) for term in rest if not _has_features(steps, term))
            contractions += [a for a in addends if a and a.length <= 256 and a.written() <= views]
            taken = {found.term for found in contractions}
            rest = [term for term in rest if term not in taken]
        reason = "a matrix's gradient is a sum over rows" if reduces else "many rows share a matrix"
        steps.tiles(contractions, owner, _precision(steps), reason)
    return rest


def add_row_products(steps: Steps, terms: Sequence[Term]) -> list[Term]:
    """Add a row kernel for the terms that gain from it, and return the others."""
    if not may_multiply(steps) or not _has_products(steps):
        return list(terms)
    writable = (term for term in terms if _is_writable(steps, term) and SHARED not in map(steps.rows, term.factors))
    if steps.target.backend != "tile" and _has_species(steps):  # which have too many rows to add them one by one
        writable = (term for term in writable if steps.rows(term.output) == BATCHED)
    legal = [found for term in writable if (found := as_row_product(term)) and min(found.extents) < LIBRARY_REUSE]
    # Once there is such a kernel, the smaller products cost less there than in one of their own.
    sizes = (sorted(found.extents) for found in legal)
    wanted = steps.target.backend == "tile" or any(least > 1 and is_large(*others) for least, *others in sizes)
    chosen = without_overlap(legal, steps.buffers) if wanted and len(legal) <= MOST_MATRICES else []
    if chosen:
        steps.row_products(chosen, "each row has small matrices of its own")
    taken = {found.term for found in chosen}
    return [term for term in terms if term not in taken]


def legal_contraction(steps: Steps, term: Term) -> Contraction | None:
    if _has_features(steps, term) or (len(term.factors) > 2 and steps.padded_pairs(term)):
        return None
    for position, access in enumerate(term.accesses):
        found = as_contraction(term, position) if is_common(steps, access) else None
        if found and (found.reduces or (_is_writable(steps, term) and steps.rows(term.output) != steps.rows(access))):
            return found
    return None


def prefers_tiles(steps: Steps, found: Contraction) -> bool:
    if not may_multiply(steps) or not _has_products(steps):
        return False
    inner, outer = found.extents[:2]
    # In float64, the library's plain matrix product was 5 to 25% faster, unless its inner mode was short.
    plain = len(found.term.factors) == 2 and isinstance(steps.rows(found.matrix_access), Shared)
    if steps.target.backend == "auto" and steps.itemsize == 8 and plain and min(inner, outer) >= 32:
        return not found.reduces and inner <= 128
    return steps.target.backend == "tile" or is_large(inner, outer)


def may_multiply(steps: Steps) -> bool:
    return steps.target.backend != "lane" and not steps.target.few_rows and steps.itemsize == steps.target.itemsize


def is_large(inner: int, outer: int) -> bool:
    return min(inner, outer) >= 4 and inner * outer >= 128


def is_common(steps: Steps, access: Access) -> bool:
    """Whether all rows of a run can have one row of this buffer."""
    rows = steps.rows(access)
    return isinstance(rows, Shared) or (isinstance(rows, Indexed) and rows.index in steps.target.grouped)


def _is_writable(steps: Steps, term: Term) -> bool:
    """Whether the output has a row for each row of the batch, or may take atomic adds."""
    rows = steps.rows(term.output)
    return rows == BATCHED or (isinstance(rows, Indexed) and not steps.target.deterministic)


def _has_species(steps: Steps) -> bool:
    """Whether a lone index both gathers and scatters, as for the gradient of weights by species."""
    indexed = [buffer.rows for buffer in steps.buffers if isinstance(buffer.rows, Indexed)]
    return len(indexed) > len(set(indexed)) == 1


def _has_features(steps: Steps, term: Term) -> bool:
    """Only lane kernels and matmul compute them."""
    return any(steps.buffers[factor.buffer].computes(factor) for factor in term.factors)


def _has_products(steps: Steps) -> bool:
    return steps.itemsize < 8 or steps.target.device.multiplies_float64


def _precision(steps: Steps) -> tile_kernel.Precision:
    if steps.itemsize == 8:
        return tile_kernel.FLOAT64
    return tile_kernel.TF32 if steps.target.tf32 else tile_kernel.FLOAT32
