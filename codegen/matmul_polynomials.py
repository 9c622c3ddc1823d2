"""Evaluates any number of scalar-coefficient terms in a few steps, as sparse polynomials.

A table has a slot for each distinct factor and each distinct product of factors. Each round multiplies pairs of slots
and doubles the degree that is reached. The outputs are sparse weighted sums of slots.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stp.codegen.matmul_builder import Builder
from stp.codegen.matmul_steps import ROWS, Storage, View, strided
from stp.ir import Access, Term

Monomial = tuple[int, ...]  # the slots of its factors

LONGEST_SUM, MOST_PARTS = 48, 8
MOST_RUNS = 4  # a CPU makes this many copies in place of one gather or scatter
PADDING = 4  # the runtime may widen the table by one part in this many


def emit_polynomials(terms: Sequence[Term], builder: Builder, into: View | None = None) -> None:
    """The terms have one coefficient each, and the same modes. `into` takes their sums in place of the outputs."""
    if not into and (copies := _as_scaled_copies(terms, builder)):
        for step in copies:
            builder.emit("multiply", *step)
        return
    extents = terms[0].extents
    factors = sorted({factor for term in terms for factor in term.factors})
    outputs = sorted({term.output for term in terms}, key=lambda a: (a.buffer, _present(a), a))
    slot, result = ({access: n for n, access in enumerate(side)} for side in (factors, outputs))
    monomials = [tuple(sorted(slot[factor] for factor in term.factors)) for term in terms]

    loads: list[View] = []
    for buffer, accesses in itertools.groupby(factors, lambda access: access.buffer):
        loads += _load(builder.inputs[buffer], list(accesses), extents, builder)
    slots: dict[Monomial, int] = {(n,): n for n in range(len(factors))}
    if () in monomials:
        slots[()] = len(slots)
        loads.append(builder.one.broadcast((), range(2 + len(extents)), (ROWS, 1, *extents)))

    rounds, height = [], len(slots)
    for products in _rounds(monomials):
        rounds.append(builder.constant(np.array([[slots[half] for half in _halves(m)] for m in products]).T.ravel()))
        slots.update({monomial: n for n, monomial in enumerate(products, len(slots))})
        height = max(height, len(slots) + len(products))  # a round's second factors lie after its products

    sums = sorted((result[t.output], slots[m], t.coefficients[0][1]) for t, m in zip(terms, monomials, strict=True))
    owners, summands, weights = map(np.array, zip(*sums, strict=True))
    bounds = np.searchsorted(owners, range(len(outputs) + 1))
    # Rounding errors grow with a sum's length, so long ones are taken in parts.
    parts = min(MOST_PARTS, -(-int(np.diff(bounds).max()) // LONGEST_SUM))
    starts = (bounds[:-1, None] + np.diff(bounds)[:, None] * np.arange(parts) // parts).ravel()
    table = builder.scratch((ROWS, height + -(-height // PADDING), math.prod(extents)))
    sources = table, *map(builder.constant, (summands, starts, weights)), *loads, *rounds

    shape = ROWS, len(outputs), *extents
    if into:
        return builder.emit("polynomials", into, *sources)
    if outputs[0].buffer == outputs[-1].buffer:
        target = strided(builder.outputs[outputs[0].buffer], _positions(outputs, extents))
        if target and target.shape == shape and not target.overlaps:
            return builder.emit("polynomials", target, *sources)
    builder.emit("polynomials", values := builder.scratch(shape), *sources)
    for (buffer, _), group in itertools.groupby(outputs, lambda access: (access.buffer, _present(access))):
        stored = list(group)
        _store(builder.outputs[buffer], stored, values.narrow(1, result[stored[0]], len(stored)), builder)


def _as_scaled_copies(terms: Sequence[Term], builder: Builder) -> list[tuple[View, View, View]]:
    """Targets, sources and scales, if the terms are constants and single factors that all lie evenly spaced."""
    if any(len(term.factors) > 1 for term in terms):
        return []
    groups = defaultdict(list)
    for term in sorted(terms, key=lambda term: term.output):
        groups[tuple(access.buffer for access in term.accesses)].append(term)
    found, extents = [], terms[0].extents
    for (output, *read), group in groups.items():
        shape, axes = (ROWS, len(group), *extents), range(2 + len(extents))
        storages = builder.outputs[output], *(builder.inputs[number] for number in read)
        sides = zip(storages, zip(*(term.accesses for term in group), strict=True), strict=True)
        views = [view for storage, side in sides if (view := strided(storage, _positions(side, extents)))]
        if [view.shape for view in views] != [shape] * len(storages) or views[0].overlaps:
            return []
        scales = builder.constant(np.array([term.coefficients[0][1] for term in group], float))
        source = views[1] if read else builder.one.broadcast((), axes, shape)
        found.append((views[0], source, scales.broadcast([1], axes, shape)))
    return found


def _present(access: Access) -> tuple[bool, ...]:
    return tuple(map(bool, access.strides))


def _halves(monomial: Monomial) -> tuple[Monomial, Monomial]:
    return monomial[: len(monomial) // 2], monomial[len(monomial) // 2 :]


def _rounds(monomials: Sequence[Monomial]) -> list[list[Monomial]]:
    """The products to form, in batches that each need only earlier ones."""
    rounds: dict[int, set[Monomial]] = defaultdict(set)
    pending = set(monomials)
    while pending := {monomial for monomial in pending if len(monomial) > 1}:
        for monomial in pending:
            rounds[(len(monomial) - 1).bit_length()].add(monomial)
        pending = {half for monomial in pending for half in _halves(monomial)}
    return [sorted(rounds[n]) for n in sorted(rounds)]


def _positions(accesses: Sequence[Access], extents: Sequence[int]) -> NDArray[np.int64]:
    """Shape [1, accesses, *extents], with length one for modes that none of the accesses has."""
    return np.stack(np.broadcast_arrays(*(access.positions(extents) for access in accesses)))[None]


def _runs(storage: Storage, positions: NDArray[np.int64], builder: Builder) -> list[View] | None:
    """Views of evenly spaced slots that together have these positions, if copying them beats a gather or a scatter."""
    if whole := strided(storage, positions):
        return [whole]
    runs: list[View] = []
    flat = positions.reshape(positions.shape[1], -1)
    start, steps = 0, np.diff(flat, axis=0)
    while start < len(flat):
        alike = np.all(steps[start:] == steps[start : start + 1, :1], axis=1) & (steps[start:, 0] > 0)
        stop = start + 1 + int(np.argmin([*alike, False]))
        run = strided(storage, positions[:, start:stop])
        if run is None or builder.on_gpu or len(runs) == MOST_RUNS:
            return None
        runs.append(run)
        start = stop
    return runs


def _load(storage: Storage, accesses: Sequence[Access], extents: Sequence[int], builder: Builder) -> Iterator[View]:
    """The factors from one buffer, as views of shape [rows, factors, *extents]."""
    positions = _positions(accesses, extents)
    if (views := _runs(storage, positions, builder)) is None:
        views = [builder.scratch((ROWS if storage.batched else 1, *positions.shape[1:]))]
        builder.gather(views[0], storage, positions)
    for view in views:
        own = [axis for axis, extent in enumerate(view.shape) if extent != 1]
        yield view.permute(own).broadcast(own, range(positions.ndim), (ROWS, view.shape[1], *extents))


def _store(storage: Storage, accesses: Sequence[Access], values: View, builder: Builder) -> None:
    """Add values of shape [rows, accesses, *extents] to an output, summed over the axes that it lacks."""
    positions = _positions(accesses, values.shape[2:])
    shape = (ROWS if storage.batched else 1, *positions.shape[1:])
    summed = [axis for axis, extent in enumerate(shape) if extent != values.shape[axis]]
    if summed:
        kept = [axis for axis in range(len(shape)) if axis not in summed]
        totals = builder.scratch(shape)
        builder.emit("sum", totals.permute(kept), values.permute(summed + kept))
        values = totals
    targets = _runs(storage, positions, builder)
    if targets is None or any(target.overlaps for target in targets):
        return builder.scatter(storage, positions, values)
    start = 0
    for target in targets:
        builder.emit("copy", target, values.narrow(1, start, target.shape[1]))
        start += target.shape[1]
