"""Features in a lane kernel: each is computed in registers, just before the first term that needs it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from stp.codegen.factoring import Addend
from stp.codegen.grouping import Element, Piece
from stp.codegen.lane_kernel import Computed
from stp.ir import Access, Program


def ancestry(program: Program, elements: Iterable[Element]) -> set[Access]:
    """The features among these elements, and all columns that they are computed from."""
    pending = [access for written, access in elements if not written and program.inputs[access.buffer].computes(access)]
    found = set(pending)
    while pending:
        access = pending.pop()
        if (buffer := program.inputs[access.buffer]).computes(access):
            used = {Access(access.buffer, c, access.strides) for _, cs in buffer.feature(access).value for c in cs}
            pending += used - found
            found |= used
    return found


def separate_features(program: Program, pieces: Sequence[Piece]) -> tuple[list[Piece], list[tuple[Computed, ...]]]:
    """The pieces with stored elements in place of features, and the features to compute before each."""
    stored, computed, known = [], [], set[Access]()
    for piece in pieces:
        needed = ancestry(program, piece.elements)
        features = {access for access in needed if program.inputs[access.buffer].computes(access)}
        elements = piece.elements | {Element(False, access) for access in needed}
        stored.append(Piece(piece.terms, elements - {Element(False, access) for access in features}))
        computed.append(tuple(_computed(program, access) for access in sorted(features - known)))
        known |= features
    return stored, computed


def _computed(program: Program, access: Access) -> Computed:
    buffer = program.inputs[access.buffer]
    terms = ((term.coefficients[0][1], term.factors) for term in buffer.definition(access))
    total = tuple(Addend(1 if c > 0 else -1, (*[abs(c)] * (abs(c) != 1), *factors)) for c, factors in terms)
    return Computed(access, total, buffer.feature(access).inverse_root)
