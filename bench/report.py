"""The results as Markdown, and in brief for the terminal."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from bench.results import NOT_RUN, OK, ORDERS, START_UPS, Record, Results
from bench.table import COLUMNS, TITLES, Row, by_family, rows
from bench.variants import LIBRARIES, OURS

Cell = Callable[[Row, str], str]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def grid(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *body]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines)


def figure(record: Record | None) -> str:
    if record is None:
        return ""
    if "ms" not in record:
        return number(record["seconds"]) if "seconds" in record else record["status"]
    return number(record["ms"]) + " ‡" * ("disturbed" in record) + f" **{record['status']}**" * (record["status"] != OK)


def verdict(row: Row, measure: str) -> str:
    ratio = row.speed_up(measure)
    if ratio is None:
        return ""
    return (f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x slower**") + " †" * row.provisional(measure)


def _columns(listed: list[Row], measures: Sequence[str]) -> list[str]:
    return [column for column in COLUMNS if any(row.best(column, m) for row in listed for m in measures)]


def _times(listed: list[Row], measure: str) -> str:
    columns, body = _columns(listed, [measure]), []
    for row in listed:
        floor, ours = row.floor(measure), row.ours(measure)
        share = f"{floor / ours['ms']:.0%}" if floor and ours else ""
        figures = [figure(row.best(column, measure)) for column in columns]
        body.append([row.label, verdict(row, measure), *figures, number(floor) if floor else "", share])
    return grid(["Case", "Speed-up", *columns, "Floor", "Of floor's speed"], body)


def _by_column(listed: list[Row], measures: Sequence[str], cell: Cell) -> str:
    columns = [column for column in COLUMNS if any(cell(row, column) for row in listed)]
    body = [[row.label, *(cell(row, column) for column in columns)] for row in listed if any(map(row.of, measures))]
    return grid(["Case", *columns], body) if columns else ""


def _memory(row: Row, column: str) -> str:
    peaks = [(row.best(column, measure) or {}).get("peak_bytes") for measure in ORDERS]
    return " / ".join(number(peak / 1e6) if peak else "-" for peak in peaks) if any(peaks) else ""


def _error(row: Row, column: str) -> str:
    errors = [error for r in row.records if r["column"] == column for error in r.get("errors", {}).values()]
    return (f"{max(errors):.1e}" if max(errors) < 1e-4 else f"**{max(errors):.1e}**") if errors else ""


def _start_up(row: Row, column: str) -> str:
    return " / ".join(filter(None, (figure(row.best(column, measure)) for measure in START_UPS)))


def _summary(families: dict[str, list[Row]]) -> str:
    body = []
    for family, listed in families.items():
        cells = []
        for measure in ORDERS:
            ratios = [ratio for row in listed if (ratio := row.speed_up(measure))]
            losses = sum(ratio < 1 for ratio in ratios)
            tally = f"**slower in {losses} of {len(ratios)}**" if losses else f"slower in 0 of {len(ratios)}"
            mark = " †" * any(row.provisional(measure) for row in listed if row.speed_up(measure))
            cells.append(f"{statistics.geometric_mean(ratios):.2f}x, {tally}{mark}" if ratios else "")
        body.append([family, str(len(listed)), *cells])
    return grid(["Family", "Cases", *TITLES.values()], body)


def _losses(listed: list[Row]) -> str:
    body = []
    for row in listed:
        for measure in ORDERS:
            ours, peer = row.ours(measure), row.fastest_peer(measure)
            if ours and peer and peer["ms"] < ours["ms"]:
                names = [f"{row.family} {row.label}", TITLES[measure]]
                figures = [f"{figure(record)} ({record['variant']})" for record in (ours, peer)]
                body.append((peer["ms"] / ours["ms"], [*names, *figures, f"{peer['ms'] / ours['ms']:.2f}x"]))
    header = ["Case", "Measure", "Ours, ms", "Fastest peer, ms", "Speed-up"]
    return grid(header, [line for _, line in sorted(body)]) if body else "No measured peer was faster in any case."


def absences(results: Results) -> str:
    reasons = defaultdict(list)
    for record in results.records.values():
        if record["status"] not in (OK, NOT_RUN):
            note = record.get("note", "")
            reasons[record["variant"], record["status"], note[:40] * ("ms" not in record)].append(
                (record["case"], note)
            )
    body = []
    for (variant, status, _), members in sorted(reasons.items()):
        names, note = list(dict(members)), members[0][1]
        listed = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
        body.append([variant, status, listed, f"`{note.replace('`', '')}`" if note else ""])
    return grid(["Variant", "Outcome", "Cases", "Reason, for the first"], body) if body else ""


def tally(results: Results) -> str:
    counts = Counter(record["status"] for record in results.records.values())
    return (
        "Measurements: " + (", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "none") + "."
    )


def setting(results: Results) -> str:
    machine = results.machine
    versions = {f"{name} {version}" for name, version in machine["versions"].items() if version}
    versions |= {
        f"{LIBRARIES[record['library']].distribution} {record['version']}"
        for record in results.records.values()
        if record.get("version")
    }
    rates = ", ".join(f"{number(rate / 1e12)} in {dtype}" for dtype, rate in machine["matmul_rates"].items())
    return (
        f"{machine['name']}, on {machine['date']}. The host has {machine['cores']} cores ({machine['processor']}).\n"
        f"A copy moves {number(machine['copy_rate'] / 1e9)} GB/s. Matrix products, in TFLOP/s: {rates}.\n"
        f"Versions: {', '.join(sorted(versions, key=str.lower))}."
    )


def provenance(results: Results) -> str:
    return "\n".join([setting(results), "", "```sh", *results.commands, "```"])


def markdown(results: Results, pictures: dict[str, str]) -> str:
    """`pictures` has the address of each plot, by the name that `plots.draw` gave it."""
    families = by_family(rows(results))
    everything = [row for listed in families.values() for row in listed]

    def picture(name: str) -> str:
        return f"![{name}]({pictures[name]})" if name in pictures else ""

    def titled(title: str, content: str) -> str:
        return content and f"{title}\n\n{content}"

    parts = [
        f"## {results.machine['name']}",
        provenance(results),
        tally(results),
        "A speed-up is the fastest peer's time over that of our slower layout; below 1x, we are slower. "
        "† means that some peer or setting was missing, timed out or was not run, and might have been faster. "
        "‡ means that the GPU did not fall idle before the timing.",
        titled("Geometric means of the speed-ups:", _summary(families) if families else ""),
        titled("### Where stp is slower", _losses(everything) if families else ""),
    ]
    for family, listed in families.items():
        parts += [f"### {family.capitalize().replace('-', ' ')}", picture(f"speed-up-{family}")]
        parts += [titled(f"{TITLES[m]}, ms:", _times(listed, m)) for m in ORDERS if any(row.of(m) for row in listed)]
        reference = "plain torch" if family == "contraction" else "e3nn"
        parts += [
            titled("Peak memory beyond the arguments, MB, for the same three:", _by_column(listed, ORDERS, _memory)),
            titled(f"Largest relative error against {reference} in float64:", _by_column(listed, ORDERS, _error)),
            titled("Start-up, seconds, cold / warm:", _by_column(listed, START_UPS, _start_up)),
        ]
    parts += [
        titled("### Time against batch size", "\n\n".join(picture(n) for n in pictures if n.startswith("batch"))),
        titled("### Roofline", picture("roofline")),
        titled("### Failures and refusals", absences(results)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def cpu_section(results: Results, *_: object) -> str:
    """A run on a CPU as its means and its losses, without the table of each case or a plot."""
    compared = by_family([row for row in rows(results) if any(map(row.speed_up, ORDERS))])
    everything = [row for listed in compared.values() for row in listed]
    parts = [
        "## On a CPU",
        provenance(results),
        tally(results),
        "Geometric means of the speed-ups over the fastest peer, for our slower layout. Each batch size counts as a "
        "case. A family that no peer offers is left out.",
        _summary(compared | {"all": everything}),
        "### Where stp is slower on a CPU",
        _losses(everything),
        absences(results),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def brief(results: Results, cases: set[str]) -> str:
    """For each order: our slower layout, the fastest peer, the speed-up, and the floor. ! is imprecise."""
    lines = [["ms", *(cell for measure in ORDERS for cell in (measure, "peer", "", "ratio", "floor"))]]
    for listed in by_family([row for row in rows(results) if row.case in cases]).values():
        for row in listed:
            line = [f"{row.family}/{row.label}"]
            for measure in ORDERS:
                trouble = next((r["status"] for r in row.of(measure) if r["library"] == OURS and r["status"] != OK), "")
                peer, ratio, floor = row.fastest_peer(measure), row.speed_up(measure), row.floor(measure)
                mine = f"{number(ours['ms'])}{'!' * bool(trouble)}" if (ours := row.ours(measure)) else trouble
                line += [mine, figure(peer), peer["library"][:4] if peer else ""]
                line += [f"{ratio:.2f}x" if ratio else "", number(floor) if floor else ""]
            lines.append(line)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = [" ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines]
    return "\n".join([setting(results), *table * (len(lines) > 1), tally(results)])
