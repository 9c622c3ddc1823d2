"""What the commands share: surveying the machine, and running jobs into a file of results."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bench.jobs import Job, Settings, remaining
from bench.pool import PROCESSES, Pool, call
from bench.results import NOT_RUN, Record, Results

WORKER_BYTES = 1.2e9
"""What a worker takes of a GPU outside its shares: its context, its kernels and a small batch."""


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"expected a positive number, but got {text}")
        return kind(text)

    return number


def command(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> str:
    shown = ["DIR" if before == "--out" else word for before, word in itertools.pairwise(["", *arguments])]
    return f"{parser.prog} {shlex.join(shown)}"


def survey(device: str, preload: list[str]) -> dict[str, Any]:
    """Workers fork from one process that has imported these modules and has never touched the GPU."""
    PROCESSES.set_forkserver_preload(preload)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # A build that was killed leaves a lock that blocks the next one, so the benchmark keeps its builds apart.
    builds = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stp-bench"
    os.environ["TORCH_EXTENSIONS_DIR"] = str(builds)
    for lock in builds.glob("*/lock"):
        lock.unlink()
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(call, "bench.timing", "survey", device).result()


def run(
    worker: str, options: argparse.Namespace, jobs: list[Job], results: Results, machine: dict[str, Any], end: float
) -> bool:
    """Gives each job to the function `work` of the module `worker`. Returns False if it was interrupted."""
    memory, gpu = 0.95 * machine["free_bytes"], machine["device"] != "cpu"
    workers = options.workers or min(machine["cores"], max(1, int(memory / 3 / WORKER_BYTES)) if gpu else 4)
    # A figure that is to be measured again stays until it has been, in case the run is cut short.
    results.add([results.saved(job.record(point, NOT_RUN)) for job in jobs for point in job.points])
    total, interval = sum(len(job.points) for job in jobs), 0.2 if sys.stderr.isatty() else 20
    with tempfile.TemporaryDirectory() as scratch, tqdm(total=total, mininterval=interval, smoothing=0) as progress:

        def save(records: list[Record]) -> None:
            results.add(records)
            for record in records[-1:]:
                progress.set_postfix_str(f"{record['case']}, {record['variant']}", refresh=False)
            progress.update(len(records))

        settings = Settings(machine["device"], options.budget / 1000, options.slowest, Path(scratch))
        pool = Pool(
            work=functools.partial(call, worker, "work", settings),
            report=save,
            log=options.out / "workers.log",
            size=workers,
            memory=max(memory / 2, memory - workers * WORKER_BYTES),
            job_limit=options.job_limit,
            silence_limit=5 + 10 * (settings.slowest + settings.budget),
            deadline=end,
        )
        try:
            pool.run(jobs)
        except KeyboardInterrupt:
            return False
    return True


def study_parser(name: str, description: str | None, **defaults: float) -> argparse.ArgumentParser:
    """The options of a short study."""
    parser = argparse.ArgumentParser(f"python -m bench.{name}", description=description)
    add, amount = parser.add_argument, positive(float)
    add("--out", type=Path, required=True, metavar="DIR", help=f"for {name}.json, {name}.md and workers.log")
    add("--device", default="", type=str.lower, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--workers", type=positive(int), metavar="N", help="processes (default: one a core, as memory allows)")
    add("--budget", type=amount, metavar="MS", help="timed calls for each figure (default: %(default)s)")
    add("--slowest", type=amount, metavar="S", help="the slowest call worth going on from (default: %(default)s)")
    add("--job-limit", type=amount, metavar="S", help="for one module, compiling included (default: %(default)s)")
    add("--time-limit", type=amount, metavar="S", help="for the whole run (default: %(default)s)")
    parser.set_defaults(name=name, **defaults)
    return parser


def study(
    parser: argparse.ArgumentParser,
    arguments: Sequence[str],
    plan: Callable[[argparse.Namespace], list[Job]],
    worker: str,
    section: Callable[[Results, Path, str], str],
    faulty: Callable[[Record], bool],
    preload: Sequence[str] = (),
) -> int:
    """Runs a study, and prints its section of the page. Returns 1 after a fault and 130 if interrupted.

    One that has the option `--redo` resumes, and any other starts afresh.
    """
    options = parser.parse_args(arguments)
    end = time.monotonic() + options.time_limit
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        path = options.out / f"{options.name}.json"
        results = Results.load(path) if "redo" in options else Results(path)
        machine = survey(options.device, preload=[worker, "stp.runtime.convolution", "triton", *preload])
        results.resume(machine, command(parser, arguments))
        options.gpu = machine["device"] != "cpu"
        jobs = remaining(plan(options), results, vars(options).get("redo", []))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    finished = run(worker, options, jobs, results, machine, end)
    page = section(results, options.out, "")
    results.path.with_suffix(".md").write_text(page, encoding="utf-8")
    print(page)
    return int(any(map(faulty, results.records.values()))) if finished else 130


def enter(main: Callable[[Sequence[str]], int]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no worker is left suspended
    sys.exit(main(sys.argv[1:]))
