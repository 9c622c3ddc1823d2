"""Times MACE and SevenNet on each library: the model's call, a step of dynamics, and a step of training."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from bench import report, session
from bench.cases import DRIFT_ATOMS, Case
from bench.jobs import Job, Point, Tier
from bench.results import NOT_RUN, OK, SETBACKS, Record, Results
from bench.variants import COMPILED, LIBRARIES, OURS, REPLAYED, Variant

NAME = "models"
MODELS = {"mace": "MACE", "sevennet": "SevenNet"}
CALL, STEP, BUSY, TRAINING, DRIFT = MEASURES = ("call", "step", "busy", "training", "drift")
VARIANTS = {
    "-".join(filter(None, names)): Variant(LIBRARIES[names[0]], "", names[1])
    for names in [
        ("e3nn", ""),
        ("e3nn", COMPILED),
        ("cuequivariance", ""),
        ("cuequivariance", COMPILED),
        ("openequivariance", ""),
        (OURS, ""),
        (OURS, REPLAYED),
    ]
}
ORIGINAL = VARIANTS["e3nn"]
TOLERANCE = 1e-4
"""Of the forces, which are in float32 and mostly cancel in a crystal."""


def _jobs(options: argparse.Namespace) -> list[Job]:
    jobs, sizes = [], sorted({8 * cells**3 for cells in options.cells})
    stages = sorted({-(-options.steps * quarter // 4) for quarter in (1, 2, 3, 4)})

    def points(sizes: list[int], *measures: str) -> list[Point]:
        return [Point(size, measure) for size in sizes for measure in measures if measure in options.measures]

    for name, variant in VARIANTS.items():
        ours = variant.library.name == OURS
        tier = Tier.OURS if ours else Tier.LONG_SHOT if variant.method else Tier.PEER
        # Where each size compiles code of its own, each has a process.
        groups = [[size] for size in sizes] if ours or variant.method == COMPILED else [sizes]
        # The profiler comes after all that is timed, because launches stay slower after it.
        parts = [(tier, points(group, CALL, STEP) + points(group, BUSY)) for group in groups]
        if variant.method == REPLAYED:  # the drift takes seconds once a small size has been compiled
            parts[0][1].extend(points(stages, DRIFT))
        if not variant.method:
            parts += [(tier, points(group, TRAINING)) for group in groups]
        if variant == ORIGINAL:  # its drift takes minutes, so it starts first
            parts.append((Tier.RIVAL, points(stages, DRIFT)))
        for model in dict.fromkeys(options.models):
            if name in options.variants and (model == "mace" or variant.method != COMPILED):
                # Jobs whose cases differ in their operands run side by side.
                cases = [Case(NAME, model, "uvu", model, str(n), options.checkpoint, 0) for n in range(len(parts))]
                jobs += [Job(c, variant, "float32", tuple(p), t) for c, (t, p) in zip(cases, parts, strict=True) if p]
    return jobs


def _find(results: Results, model: str, variant: Variant, batch: int, measure: str) -> Record:
    return results.records.get((f"{NAME}/{model}", "float32", variant.name, batch, measure), {})


def error(results: Results, record: Record) -> float | None:
    """Of a call's forces, against the original's."""
    original = _find(results, record["case"].partition("/")[2], ORIGINAL, record["batch"], CALL)
    if "forces" not in record or "forces" not in original or record is original:
        return None
    return math.dist(record["forces"], original["forces"]) / math.hypot(*original["forces"])


def _title(variant: Variant) -> str:
    return f"{variant.library.title} {variant.method}".strip()


def _batches(results: Results, drift: bool) -> list[int]:
    return sorted({record["batch"] for record in results.records.values() if (record["measure"] == DRIFT) == drift})


def _times(results: Results, model: str) -> str:
    def peak(record: Record) -> str:
        return report.number(record["peak_bytes"] / 1e9) if record.get("peak_bytes") else ""

    body = []
    for atoms in _batches(results, drift=False):
        for variant in VARIANTS.values():
            call, step, busy, training = found = [_find(results, model, variant, atoms, m) for m in MEASURES[:4]]
            if not any(found):
                continue
            off = error(results, call) if call else None
            body.append(
                [
                    *(f"{atoms:,}", _title(variant), report.figure(call or None), report.figure(busy or None)),
                    f"{busy['launches']:,}" if "launches" in busy else "",
                    peak(call),
                    report.figure(step or None)
                    + (f" ({report.number(step['search_ms'])})" if "search_ms" in step else ""),
                    *(report.figure(training or None), peak(training)),
                    "" if off is None else f"{off:.1e}" if off <= TOLERANCE else f"**{off:.1e}**",
                ]
            )
    header = ["Atoms", "Library", "Call, ms", "GPU busy, ms", "Launches", "Peak GB", "ASE step, ms", "Training, ms"]
    return f"### {MODELS[model]}\n\n" + report.grid([*header, "Its peak GB", "Error of forces"], body) if body else ""


def _drifts(results: Results) -> str:
    def cell(record: Record) -> str:
        return report.number(record["drift"] * 1e6) if "drift" in record else record.get("status", "")

    stages, body = _batches(results, drift=True), []
    for model, title in MODELS.items():
        for variant in VARIANTS.values():
            if any(found := [_find(results, model, variant, steps, DRIFT) for steps in stages]):
                body.append([title, _title(variant), *map(cell, found)])
    text = (
        f"### Drift\n\nThe farthest that the total energy of {DRIFT_ATOMS} atoms has been from its first value, "
        "in µeV an atom, in velocity Verlet steps of 1 fs from the same velocities at 300 K.\n\n"
    )
    return text + report.grid(["Model", "Library", *(f"{steps:,} steps" for steps in stages)], body) if body else ""


def section(results: Results, folder: Path, address: str) -> str:
    """The study's part of a page. It has no plot."""
    notes = {f"- {r['case']}, {r['variant']}: {r['note']}": 0 for r in results.records.values() if "note" in r}
    parts = [
        "## Whole models",
        report.provenance(results),
        "Rattled silicon in float32. MACE has the shapes of MP-0 medium and random weights, and SevenNet is l3i5 "
        "unless the command names another checkpoint. [How they are measured](#method) follows the results.",
        *(_times(results, model) for model in MODELS),
        _drifts(results),
        "\n".join(notes),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def kernels(results: Results) -> str:
    lines = []
    for record in results.records.values():
        if "kernels" in record:
            lines.append(f"{record['case']}, {record['variant']}, {record['batch']:,} atoms: {record['ms']} ms")
            lines += [f"  {ms:7.3f} ms {count:4} x {name}" for name, count, ms in record["kernels"]]
    return "\n".join(lines)


def main(arguments: Sequence[str]) -> int:
    parser = session.study_parser(NAME, __doc__, budget=250, slowest=5, job_limit=1800, time_limit=math.inf)
    add, count = parser.add_argument, session.positive(int)
    for option, choices, default in [
        ("--models", [*MODELS], [*MODELS]),
        ("--variants", [*VARIANTS], [*VARIANTS]),
        ("--measures", [*MEASURES], [*MEASURES[:4]]),
        ("--redo", [*dict.fromkeys(v.library.name for v in VARIANTS.values()), *SETBACKS], []),
    ]:
        text = "of %(choices)s (default: " + (", ".join(default) or "none") + ")"
        add(option, nargs="+", type=str.lower, choices=choices, default=default, metavar="NAME", help=text)
    add("--cells", nargs="+", type=count, default=[2, 6], metavar="N", help="of 8 atoms, a side (default: 2 6)")
    add("--steps", type=count, default=2000, metavar="N", help="for the drift (default: 2000)")
    add("--checkpoint", default="7net-l3i5", metavar="FILE", help="SevenNet's, or its name (default: %(default)s)")
    add("--profile", action="store_true", help="print the kernels of stp that take longest")
    options = parser.parse_args(arguments)
    status = session.study(parser, arguments, _jobs, "bench.simulation", section, _faulty, ["torch._dynamo"])
    results = Results.load(options.out / f"{NAME}.json")
    if options.profile:
        print(kernels(results))
    errors = [error(results, record) for record in results.records.values() if record["library"] == OURS]
    return status or int(not all(off is None or off <= TOLERANCE for off in errors))


def _faulty(record: Record) -> bool:
    return record["library"] == OURS and record["status"] not in (OK, NOT_RUN)


if __name__ == "__main__":
    session.enter(main)
