"""Order the work of one lane group: when each element is loaded, summed across threads, and written."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from stp.codegen.factoring import axes_of
from stp.codegen.grouping import Element, Piece
from stp.codegen.lane_features import separate_features
from stp.codegen.lane_kernel import Bundle, Group, Prefetch, Stage, Write
from stp.codegen.lane_tiling import Tiling
from stp.codegen.runs import is_graph, scattered
from stp.ir import BATCHED, Access, Batched

IN_FLIGHT = 48  # registers of loads that are issued together; 24 did as well on an H100
HIGH_DEGREE = 4  # more factors than a weighted product of two inputs has
LINE_BYTES = 128
LONGEST_BUNDLE = 32
SHORTEST_PART = 4  # of a channel's elements, to be worth writing together
LONGEST_ROW = 128  # written as one: 121 harmonics took 0.17 ms so, and 0.35 in parts of 32


def build_group(tiling: Tiling, planned: Sequence[Piece], scales: Mapping[Element, float]) -> Group:
    pieces, features = separate_features(tiling.program, planned)
    whole = Piece.join(pieces)
    loaded: dict[Element, int] = {}
    finished: dict[Element, int] = {}
    settled: dict[int, list[Access]] = defaultdict(list)
    # Summing across threads costs shuffles, so it waits for the end of a flight if the unsummed value is small.
    small = tiling.cost(frozenset(range(len(tiling.axes)))) <= 4
    flights = _flights(tiling, pieces)
    for flight in flights:
        for number in flight:
            for element in sorted(pieces[number].elements):
                loaded.setdefault(element, flight.start)
                finished[element] = flight[-1] if small and not all(element.access.strides) else number
                settled[finished[element]] += [element.access] * element.written

    loads: dict[int | None, list[Bundle]] = defaultdict(list)
    writes: dict[int | None, list[Write]] = defaultdict(list)
    for bundle in _bundles(tiling, whole.elements):
        held, accesses = tiling.held(bundle[0]), tuple(element.access for element in bundle)
        if bundle[0].written:
            stage = max(map(finished.__getitem__, bundle))
            folded = len(flights) == 1 and _can_fold(tiling, bundle)
            writes[None if held else stage].append(Write(accesses, accesses[0], folded))
            if folded:
                settled[stage] = [access for access in settled[stage] if access not in accesses]
        else:
            loads[None if held else min(map(loaded.__getitem__, bundle))].append(accesses)

    holds = any(map(tiling.held, whole.elements))
    expressions, stages = tiling.expressions(), []
    for number, piece in enumerate(pieces):
        start = len(expressions.values)
        sums = tuple(tiling.sums(expressions, piece).items())
        values = tuple(enumerate(expressions.values[start:], start))
        # Where layouts meet, Triton keeps that of the latest load, which should be the largest.
        loads[number].sort(key=lambda bundle: len(axes_of(bundle[0])) > 1)
        written = tuple(settled[number]), tuple(writes[number])
        stages.append(Stage(tuple(loads[number]), features[number], values, sums, *written))
    return Group(
        axes=tiling.axes,
        rows=tiling.rows,
        vector=tiling.vector,
        prefetches=_prefetches(tiling, whole),
        before=tuple(loads[None]),
        stages=tuple(stages),
        after=tuple(writes[None]),
        scales=tuple((element, scales[element]) for element in sorted(whole.elements & scales.keys())),
        carried=frozenset(
            e.access for e in whole.elements if holds and e.written and scattered(tiling.rows_of(e), tiling.owner)
        ),
        steady=frozenset(t.output for t in whole.terms if all(tiling.held(Element(False, f)) for f in t.factors)),
        # Rounding errors grow with a sum's length. Only a graph's runs are short, with few addends for each row.
        subtotals=tiling.program.degree >= HIGH_DEGREE or not is_graph(tiling.program),
        terms=len(whole.terms),
        registers=tiling.registers(planned),
        instructions=tiling.instructions(planned),
        cycles=tiling.cycles(planned),
    )


def _can_fold(tiling: Tiling, bundle: Sequence[Element]) -> bool:
    scalars = tiling.rows_of(bundle[0]) == BATCHED and bundle[0].access.strides == (0,)
    return scalars and 2 < len(bundle) <= tiling.axes[0].block // tiling.vector


def _flights(tiling: Tiling, pieces: Sequence[Piece]) -> list[range]:
    """Neighbouring pieces whose loads are issued together. A walk along an owner's rows issues all at once."""
    starts: list[int] = []
    seen: set[Element] = set()
    load = math.inf
    for number, piece in enumerate(pieces):
        more = sum(tiling.weight(element) for element in piece.elements - seen if not tiling.held(element))
        if load + more > IN_FLIGHT * (1 if tiling.owner is None else 4):
            starts.append(number)
            load = 0
        seen |= piece.elements
        load += more
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(pieces)])))


def _bundles(tiling: Tiling, elements: Iterable[Element]) -> Iterator[list[Element]]:
    runs: list[list[Element]] = []
    for element in sorted(elements, key=lambda e: (e.written, e.access.buffer, e.access.strides, e.access.offset)):
        written, access = element
        before = Element(written, Access(access.buffer, access.offset - 1, access.strides))
        longest = LONGEST_ROW if written and not access.strides else LONGEST_BUNDLE
        if runs and runs[-1][-1] == before and len(runs[-1]) < min([longest, *filter(None, access.strides)]):
            runs[-1].append(element)
        else:
            runs.append([element])
    for run in runs:
        yield from [run] if _moves_together(tiling, run) else ([element] for element in run)


def _moves_together(tiling: Tiling, run: Sequence[Element]) -> bool:
    written, access = run[0]
    if any(access.strides):
        stride = access.strides[-1]
        if written:
            return stride == len(run) or (stride > 0 and len(run) >= SHORTEST_PART)
        return stride == len(run) and tiling.vector > 1
    # What all of a row's threads need is cheapest loaded by each of them, as are a few numbers by the row's one thread.
    return written or not (tiling.axes or tiling.held(run[0]) or len(run) <= 4)


def _prefetches(tiling: Tiling, whole: Piece) -> tuple[Prefetch, ...]:
    """Held elements leave room for too few warps to hide the memory's latency, so the next row is called early."""
    if len(tiling.axes) != 1 or not tiling.device.ptx or not any(map(tiling.held, whole.elements)):
        return ()
    line = LINE_BYTES // tiling.itemsize
    found: dict[tuple[int, bool], set[int]] = defaultdict(set)
    for element in whole.elements:
        access, (stride,) = element.access, element.access.strides
        if not element.written and isinstance(tiling.rows_of(element), Batched) and stride <= 1:
            start = access.offset - access.offset % line
            found[access.buffer, stride == 1].update(range(start, start + (tiling.axes[0].block * stride or 1), line))
    return tuple(Prefetch(buffer, tuple(sorted(offsets)), wide) for (buffer, wide), offsets in sorted(found.items()))
