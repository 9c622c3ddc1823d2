"""What a worker does with a job: warm up, check, time, and report each point."""

from __future__ import annotations

import functools
import gc
import hashlib
import importlib
import math
import os
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from bench import accuracy, adapters, timing
from bench.jobs import Job, Point, Settings
from bench.pool import Link
from bench.problem import Instance
from bench.results import FAILED, MISSING, NOT_RUN, OK, ORDERS, OUT_OF_MEMORY, REFUSED, TOO_SLOW
from bench.variants import OURS, Library

GB = 2**30
SMALL_BATCH = 1024
CACHES = (
    "XDG_CACHE_HOME",
    "STP_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "CUEQUIVARIANCE_OPS_NVRTC_CACHE_DIR",
    "LUNAEQ_CACHE_DIR",
)
_references: dict[tuple[Instance, int, bool], dict[str, accuracy.Expected]] = {}


def work(settings: Settings, job: Job, link: Link) -> bool:
    warnings.simplefilter("ignore")
    cache = settings.scratch / job.case.id / job.dtype / job.variant.name.replace(" ", "-")
    if job.is_start_up:
        for name in CACHES:
            (cache / name).mkdir(parents=True, exist_ok=True)
            os.environ[name] = str(cache / name)
    load(job, link)
    for stale in [key for key in _references if key[0].case != job.case]:
        del _references[stale]
    measurement = Measurement(settings, job, link, timing.open_device(settings.device))
    torch.set_default_dtype(getattr(torch, job.dtype))
    if job.is_start_up:
        measurement.report(job.points[0], functools.partial(measurement.start_up, cache / "filled"))
        return False
    for point in job.points:
        measurement.report(point, measurement.time)
    return measurement.healthy


def load(job: Job, link: Link) -> None:
    """Imports the job's library. If that fails, the pool ends this worker."""
    try:
        importlib.import_module(job.variant.library.module)
    except Exception as error:
        link.ask("missing", _summary(job, error))
    link.tell("imported")


@dataclass
class Measurement:
    settings: Settings
    job: Job
    link: Link
    device: torch.device
    healthy: bool = True
    """An unexplained error may have left the device's context unusable."""
    warm: set[int] = field(default_factory=set)
    dead_ends: list[tuple[int, int, dict[str, Any]]] = field(default_factory=list)
    """Each is a batch, an order, and the outcome of every point at or beyond both."""
    appetite: float = 1.0
    """How many times its estimate of memory this job has been found to need."""

    @functools.cached_property
    def runner(self) -> adapters.Runner:
        return adapters.build(self.job.variant, self.instance(1).problem, self.device)

    def instance(self, batch: int) -> Instance:
        return Instance(self.job.case, batch, getattr(torch, self.job.dtype), self.device)

    def report(self, point: Point, measure: Callable[[Point], dict[str, Any]]) -> None:
        library = self.job.variant.library
        order = ORDERS.index(point.measure) if point.measure in ORDERS else 0
        outcome = next((known for batch, first, known in self.dead_ends if point.batch >= batch and order >= first), {})
        if order == 2 and library.refuses_second:
            outcome = {"status": REFUSED, "note": library.refuses_second}
        try:
            outcome = outcome or measure(point)
        except Exception as error:
            status = _status(error, library)
            outcome = {"status": status, "note": _summary(self.job, error)}
            self.healthy &= status != FAILED
            self.dead_ends.append((point.batch * (status == OUT_OF_MEMORY), order * (status != FAILED), outcome))
        if outcome.get("ms", 0) > 1000 * self.settings.slowest:
            note = f"a lower order took over {self.settings.slowest:g} s"
            self.dead_ends.append((point.batch, order + 1, {"status": TOO_SLOW, "note": note}))
        self.link.tell("record", self.job.record(point, version=_version(library), **outcome))

    def warm_up(self, batch: int, order: int) -> None:
        """Compiles on a batch so small that it needs no share of memory, and that Triton treats like the real one."""
        small = self.job.case.nearest_batch(min(batch, SMALL_BATCH + batch % 16))
        timing.span(self.runner.step(self.instance(small), order), 1, self.device)

    def start_up(self, filled: Path, point: Point) -> dict[str, Any]:
        if point.measure == "warm" and not filled.exists():
            return {"status": NOT_RUN, "note": "the cold start did not finish"}
        # The device's context and the problem's description are no part of any library's start.
        self.instance(self.job.case.nearest_batch(1)).draw(0)
        start = self.link.clock()
        for order in range(2 if self.job.variant.library.refuses_second else 3):
            self.warm_up(point.batch, order)
        filled.touch()
        return {"status": OK, "seconds": round(self.link.clock() - start, 2)}

    def time(self, point: Point) -> dict[str, Any]:
        order, instance = ORDERS.index(point.measure), self.instance(point.batch)
        if order not in self.warm and not self.job.variant.compiles_each_size:
            self.warm_up(point.batch, order)
            self.warm.add(order)
        top = max(ORDERS.index(other.measure) for other in self.job.points if other.batch == point.batch)
        expected = self.reference(instance, top)
        # Radial weights that are expanded take as much room as weights that are given.
        expanded = replace(instance, case=replace(instance.case, radial=0))
        wanted = GB + expanded.least_bytes(0) * (1.5, 3, 5)[order]
        return self.with_memory(wanted, lambda: self.check_and_time(instance, order, expected))

    def reference(self, instance: Instance, top_order: int) -> dict[str, accuracy.Expected]:
        """Kept between jobs, because a library's next variant needs the same."""
        thorough = self.job.variant.library.name == OURS
        key = (instance, top_order, thorough)
        if key not in _references:
            sums = thorough and instance.problem.has_shared_input
            wanted = 2 * instance.least_bytes(0) + (8 if sums else 1) * GB
            appetite = self.appetite
            _references[key] = self.with_memory(wanted, lambda: accuracy.reference(*key))
            self.appetite = appetite
        return _references[key]

    def check_and_time(self, instance: Instance, order: int, expected: dict[str, accuracy.Expected]) -> dict[str, Any]:
        step = self.runner.step(instance, order)
        errors = accuracy.errors(self.runner, instance, order, step(), expected)
        peak, timed = peak_bytes(step, self.device), self.time_alone(step)
        ours = self.job.variant.library.name == OURS
        plain = {name: error for name in errors if (error := expected[name].plain_error) is not None}
        return {
            **(accuracy.verdict(errors, expected, instance.dtype) if ours else {"status": OK}),
            **timed,
            "peak_bytes": peak,
            "least_bytes": instance.least_bytes(order),
            "least_flops": instance.least_flops(order),
            "errors": _rounded(errors),
            **({"plain_errors": _rounded(plain)} if plain else {}),
        }

    def time_alone(self, step: Callable[[], object]) -> dict[str, Any]:
        with self.link.silence():
            _limit(math.inf, self.device)  # near a limit, the allocator frees and allocates anew in every call
            alone = timing.drained(self.device)
            seconds = timing.seconds(step, self.settings.budget, self.device)
        return {"ms": float(f"{1000 * seconds:.4g}"), **({} if alone else {"disturbed": True})}

    def with_memory[T](self, estimate: float, task: Callable[[], T]) -> T:
        """Runs the task held to a share of the GPU, so that it cannot starve others, and in a larger one if need be."""
        while True:
            # Nothing holds a process to its share of the host's memory, so there the jobs take turns.
            wanted = estimate * self.appetite if self.device.type == "cuda" else math.inf
            with self.link.memory(wanted) as granted:
                try:
                    _limit(granted, self.device)
                    return task()
                except Exception as error:
                    traceback.clear_frames(error.__traceback__)
                    if not _out_of_memory(error):
                        raise
                    if granted < wanted:
                        raise MemoryError(f"it needs over {granted / 1e9:.0f} GB") from None
                finally:
                    gc.collect()
                    torch.cuda.empty_cache()
                    _limit(math.inf, self.device)
            self.appetite *= 2.5


def _limit(share: float, device: torch.device) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, share / total), device)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int | None:
    """What one call allocates beyond its arguments. Torch counts this on a GPU only."""
    if device.type == "cpu":
        return None
    # What the last call left to the collector or to autograd's thread would be freed in this one, and hide as much.
    gc.collect()
    torch.ones((), device=device, requires_grad=True).neg().backward()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    timing.span(step, 1, device)
    return torch.cuda.max_memory_allocated() - before


def _out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def _status(error: Exception, library: Library) -> str:
    if _out_of_memory(error):
        return OUT_OF_MEMORY
    if library.name != OURS and isinstance(error, ImportError):
        return MISSING
    refusal = isinstance(error, ValueError | NotImplementedError | AssertionError)
    return REFUSED if refusal and library.name != OURS else FAILED


def _summary(job: Job, error: Exception) -> str:
    """One line for the results. The whole trace goes to the log."""
    print(f"\n{job.case.id}, {job.variant.name}:", *traceback.format_exception(error), sep="\n", flush=True)
    return " ".join(f"{type(error).__name__}: {error}".split())[:160]


def _rounded(errors: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{min(error, 1e30):.2g}") for name, error in errors.items()}  # JSON has no infinity


@functools.cache
def _version(library: Library) -> str:
    """Ours changes between releases, so it is named by its source."""
    if library.name != OURS:
        return timing.version(library.distribution)
    folder = Path(importlib.import_module(OURS).__path__[0])
    files = sorted([*folder.glob("*.py"), *folder.glob("*/*.py")])
    return "source " + hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
