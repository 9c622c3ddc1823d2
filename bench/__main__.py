"""Times stp beside other libraries and checks its results. Repeat a command to resume it."""

from __future__ import annotations

import argparse
import functools
import importlib
import math
import time
from collections.abc import Sequence
from pathlib import Path

from bench import report, session
from bench.cases import CASES, FAMILIES, Case
from bench.jobs import Selection, plan, remaining
from bench.results import NOT_RUN, OK, SETBACKS, Results
from bench.variants import LAYOUTS, LIBRARIES, OURS, PEERS, usable_peers


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add, count, amount = parser.add_argument, session.positive(int), session.positive(float)
    names = functools.partial(add, nargs="+", type=str.lower)
    names("families", choices=[*FAMILIES, "roofline", "all"], metavar="FAMILY", help="of %(choices)s")
    add("--out", type=Path, required=True, metavar="DIR", help="for results.json, results.md, workers.log and plots")
    names("--case", action="extend", metavar="NAME", help="names or patterns, such as 'nequip-*' or full/tetris-1")
    add("--device", default="", type=str.lower, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--batch", type=count, metavar="N", help="rows, or about this many edges (default: each case's own)")
    names("--dtype", choices=["float32", "float64"], default=["float32"])
    names("--layout", choices=LAYOUTS, default=LAYOUTS, help="ours (default: both); peers use all that they have")
    names("--peers", nargs="*", choices=PEERS, help="default: all on a GPU; on a CPU, those that run and start quickly")
    add("--order", type=int, choices=range(3), default=2, help="the highest derivative (default: 2)")
    names("--sweep", nargs="*", default=["*"], metavar="NAME", help="cases to time at smaller batches (default: all)")
    names("--start-up", nargs="*", default=["*"], metavar="NAME", help="cases to start cold and warm (default: all)")
    names("--redo", choices=[*LIBRARIES, *SETBACKS], default=[], metavar="WHAT", help="a library or an outcome")
    add("--limited-memory", action="store_true", help="a tenth of each batch and two workers, for a small GPU")
    add("--plot", action="store_true")
    add("--workers", type=count, metavar="N", help="processes (default: one a core, as memory allows)")
    add("--budget", type=amount, default=250, metavar="MS", help="timed calls for each figure (default: 250)")
    add("--slowest", type=amount, default=30, metavar="S", help="skip higher orders after so slow a call (default: 30)")
    add("--job-limit", type=amount, default=1800, metavar="S", help="for one library on one case (default: 1800)")
    add("--time-limit", type=amount, default=math.inf, metavar="S", help="for the whole run (default: none)")
    return parser


def _cases(options: argparse.Namespace) -> list[Case]:
    offered = [case for case in CASES if {case.family, "all"} & set(options.families)]
    for pattern in [*(options.case or []), *options.sweep, *options.start_up]:
        if pattern != "*" and not any(case.matches([pattern]) for case in offered):
            raise ValueError(f"no case matches {pattern!r}; there are {', '.join(c.id for c in offered) or 'none'}")
    return [case for case in offered if case.matches(options.case or ["*"])]


def _selection(options: argparse.Namespace, cases: list[Case], gpu: bool) -> Selection:
    return Selection(
        cases,
        usable_peers(options.peers, gpu),
        gpu,
        dtypes=list(dict.fromkeys(options.dtype)),
        layouts=options.layout,
        batch=options.batch,
        shrink=10 if options.limited_memory else 1,
        order=options.order,
        sweep=options.sweep,
        start_up=options.start_up,
    )


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if a result of ours is wrong or could not be had, and 130 if the run was interrupted."""
    parser = _parser()
    options = parser.parse_args(arguments)
    end = time.monotonic() + options.time_limit
    try:
        cases = _cases(options)
        options.out.mkdir(parents=True, exist_ok=True)
        results = Results.load(options.out / "results.json")
        machine = session.survey(options.device, preload=["bench.measure", "torch._dynamo"])
        results.resume(machine, session.command(parser, arguments))
        jobs = plan(_selection(options, cases, gpu=machine["device"] != "cpu"))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if "roofline" in options.families:
        results.machine = machine

    options.workers = options.workers or (min(2, machine["cores"]) if options.limited_memory else None)
    finished = session.run("bench.measure", options, remaining(jobs, results, options.redo), results, machine, end)
    pictures = importlib.import_module("bench.plots").draw(results, options.out) if options.plot else {}
    page = report.markdown(results, {name: file.name for name, file in pictures.items()})
    (options.out / "results.md").write_text(page, encoding="utf-8")
    print(report.brief(results, {case.id for case in cases}))
    ours = [
        results.saved(job.record(p, NOT_RUN)) for job in jobs for p in job.points if job.variant.library.name == OURS
    ]
    faults = [record for record in ours if record["status"] not in (OK, NOT_RUN)]
    for r in faults[:10]:
        print(f"{r['status'].upper()}: {r['variant']}, {r['case']}, {r['batch']} rows, {r['measure']}: {r['note']}")
    return int(bool(faults)) if finished else 130


if __name__ == "__main__":
    session.enter(main)
