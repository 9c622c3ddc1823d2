"""The sweep's report: each seed's problems, worst first, and how they grow with the batch."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from pathlib import Path

from bench import report
from bench.results import OK, ORDERS, Record, Results
from bench.table import TITLES, Row, rows
from bench.variants import OURS

MEASURES = ORDERS[:2]
YARDSTICKS = ("e3nn", "einsum")
"""No problem has both."""
FURTHEST = 15
"""How many are ranked by the floor. The table of peers has every problem's distance from it."""


def _label(row: Row, name: str) -> float:
    return row.records[0][name]


def _over_floor(row: Row, measure: str) -> float | None:
    ours, floor = row.ours(measure), row.floor(measure)
    return ours["ms"] / floor if ours and floor else None


def _over_yardstick(row: Row, measure: str) -> float | None:
    ours = row.ours(measure)
    plain = [record for record in row.of(measure) if record["library"] in YARDSTICKS and record["status"] == OK]
    return plain[0]["ms"] / ours["ms"] if ours and plain else None


def _own(row: Row, measure: str) -> Record:
    return next(record for record in row.of(measure) if record["library"] == OURS)


def _times(ratio: float | None) -> str:
    return f"{report.number(ratio)}x" if ratio else ""


def _mean(ratios: list[float | None], losses: bool = True) -> str:
    known = [ratio for ratio in ratios if ratio]
    count = f", slower in {sum(ratio < 1 for ratio in known)} of {len(known)}"
    return _times(statistics.geometric_mean(known)) + count * losses if known else ""


def _summary(listed: list[Row]) -> str:
    body = [
        [
            TITLES[m],
            _mean([row.speed_up(m) for row in listed]) + " †" * any(row.provisional(m) for row in listed),
            _mean([_over_yardstick(row, m) for row in listed]),
            _mean([_over_floor(row, m) for row in listed], losses=False),
        ]
        for m in MEASURES
    ]
    return report.grid(["Geometric mean", "Over the fastest peer", "Over e3nn or einsum", "Time over the floor"], body)


def _table(listed: list[Row]) -> str:
    body = []
    for row in listed:
        call = _own(row, MEASURES[0])["variant"].removeprefix(OURS)
        line = [f"{_label(row, 'number')}", f"{row.family} `{_label(row, 'problem')}`", f"{row.batch:,}"]
        line.append(row.dtype + call)
        for measure in MEASURES:
            peer = row.fastest_peer(measure)
            line += [report.figure(_own(row, measure)), f"{report.figure(peer)} {peer['column']}" if peer else ""]
            line += [report.verdict(row, measure), _times(_over_floor(row, measure))]
        body.append(line)
    figures = [cell for m in MEASURES for cell in (f"{TITLES[m]}, ms", "Fastest peer", "Speed-up", "Over the floor")]
    return report.grid(["No.", "Problem", "Rows", "Call", *figures], body)


def _growth(listed: list[Row], usual: list[Row]) -> str:
    """Each ratio is over that of the rows, which on a graph is only near the scale."""
    before, lines = {_label(row, "number"): row for row in usual}, []
    for row, measure in ((row, measure) for row in listed for measure in MEASURES):
        base = before.get(_label(row, "number"))
        if base and row.batch > base.batch and (old := base.ours(measure)) and (new := row.ours(measure)):
            ratios = [new[key] / old[key] if new.get(key) and old.get(key) else None for key in ("ms", "peak_bytes")]
            cells = [f"{_label(row, 'number')}", TITLES[measure], *map(_times, [row.batch / base.batch, *ratios])]
            lines.append((max(filter(None, ratios)) * base.batch / row.batch, cells))
    excess = [cells for ratio, cells in sorted(lines, reverse=True) if ratio > 1]
    count = f"Time or memory grew faster than the rows in {len(excess)} of {len(lines)} measurements."
    table = "\n\n" + report.grid(["No.", "Measure", "Rows", "Time", "Memory"], excess)
    return count + table * bool(excess) if lines else ""


def section(results: Results, folder: Path, address: str) -> str:
    runs = defaultdict(list)
    for row in rows(results):
        runs[_label(row, "seed"), _label(row, "scale")].append(row)
    parts = ["## The sweep", report.provenance(results), report.tally(results)]
    parts.append("† means that some peer or setting was missing, timed out or was not run, and might have been faster.")
    for (seed, scale), listed in sorted(runs.items()):
        by_peer = sorted(listed, key=lambda row: min(row.speed_up(m) or math.inf for m in MEASURES))
        by_floor = sorted(listed, key=lambda row: -max(_over_floor(row, m) or 0 for m in MEASURES))
        parts += [f"### Seed {seed}" + f", {scale:g} times the rows" * (scale != 1), _summary(listed)]
        parts += [_growth(listed, runs.get((seed, 1), []))]
        parts += ["By the fastest peer, worst first:", _table(by_peer), "By the floor, furthest first:"]
        parts += [_table(by_floor[:FURTHEST])]
    if absences := report.absences(results):
        parts += ["### Failures and refusals in the sweep", absences]
    return "\n\n".join(filter(None, parts)) + "\n"
