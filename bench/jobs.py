"""What to measure, and in which order, so that a run cut short has the figures that matter most."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from pathlib import Path
from typing import Any, NamedTuple

from bench.cases import Case
from bench.results import MISSING, NOT_RUN, ORDERS, START_UPS, Record, Results
from bench.variants import LAYOUTS, LIBRARIES, OURS, Variant, variants

SWEEP = (8, 64, 512)
"""A sweep divides the batch by each of these."""


class Tier(IntEnum):
    """The order of jobs. "Other" cases are those that are not headline cases."""

    RIVAL = auto()  # it leads because it may compile for minutes, which must overlap with everything else
    OURS = auto()
    PEER = auto()
    OTHER_OURS = auto()
    OTHER_PEER = auto()
    SECOND = auto()
    LONG_SHOT = auto()
    OTHER_SECOND = auto()
    OTHER_LONG_SHOT = auto()
    LAST = auto()


class Point(NamedTuple):
    batch: int
    measure: str
    sweep: bool = False


@dataclass(frozen=True)
class Job:
    """One module, built once and measured at each point in turn."""

    case: Case
    variant: Variant
    dtype: str
    points: tuple[Point, ...]
    tier: Tier = Tier.LAST
    after: tuple[Job, ...] = ()
    """Jobs that must have ended, well or badly, before this one starts."""

    @property
    def is_start_up(self) -> bool:
        return self.points[0].measure in START_UPS

    @property
    def kernels(self) -> tuple[Any, ...]:
        """Jobs that agree in this compile the same code, so they follow one another and do not run at once."""
        case, library = self.case, self.variant.library.name
        product = (case.kind, case.in1, case.in2, case.out, case.shared, case.on_graph, case.species, case.degree)
        return (library, self.variant.method, self.dtype, self.is_start_up, product, case.custom)

    def record(self, point: Point, status: str, **figures: Any) -> Record:
        names = {"library": self.variant.library.name, "variant": self.variant.name, "column": self.variant.column}
        return {"case": self.case.id, "dtype": self.dtype, **names, **point._asdict(), "status": status, **figures}


@dataclass(frozen=True)
class Settings:
    device: str
    budget: float
    """Seconds of timed calls for each point."""
    slowest: float
    """After a call of this many seconds, no higher derivative is tried."""
    scratch: Path


@dataclass(frozen=True)
class Selection:
    cases: list[Case]
    peers: list[str]
    gpu: bool
    dtypes: list[str] = field(default_factory=lambda: ["float32"])
    layouts: list[str] = field(default_factory=lambda: list(LAYOUTS))
    batch: int | None = None
    shrink: int = 1
    order: int = 2
    sweep: list[str] = field(default_factory=list)
    start_up: list[str] = field(default_factory=list)


def plan(selection: Selection) -> list[Job]:
    jobs = [
        job
        for dtype in selection.dtypes
        for case in selection.cases
        for name in (OURS, *selection.peers)
        for variant in variants(LIBRARIES[name], case, selection.gpu)
        if name != OURS or variant.layout in selection.layouts or case.kind == "harmonics"
        for job in _jobs(selection, case, variant, dtype)
        if job.points
    ]
    return sorted(jobs, key=lambda job: job.tier)


def _jobs(selection: Selection, case: Case, variant: Variant, dtype: str) -> Iterator[Job]:
    library = variant.library
    ours, rival = library.name == OURS, library.name == case.rival and not variant.long_shot
    batch = case.nearest_batch(selection.batch or case.batch // selection.shrink)
    points = [Point(batch, measure) for measure in ORDERS[: selection.order + 1]]
    first, second = points[:2], points[2:]
    smaller = {case.nearest_batch(batch // divisor) for divisor in SWEEP if case.matches(selection.sweep)} - {batch}
    sweep = [Point(size, point.measure, True) for size in sorted(smaller, reverse=True) for point in first]

    if case.rival:
        tier = Tier.RIVAL if rival else Tier.OURS if ours else Tier.LONG_SHOT if variant.long_shot else Tier.PEER
    else:
        unlikely = variant.long_shot or library.slow_to_compile
        tier = Tier.OTHER_OURS if ours else Tier.OTHER_LONG_SHOT if unlikely else Tier.OTHER_PEER
    if tier <= Tier.OURS:
        stages = [(tier, first + second + sweep)]
    elif library.compiles_each_size:
        stages = [(tier, first + second), (Tier.LAST, sweep)]
    else:
        late = Tier.SECOND if tier <= Tier.OTHER_OURS else Tier.OTHER_SECOND if tier == Tier.OTHER_PEER else Tier.LAST
        stages = [(tier, first + sweep), (late, second)]
    if case.matches(selection.start_up) and not variant.long_shot:
        stages += [(Tier.PEER if case.rival else Tier.LAST, [Point(batch, measure)]) for measure in START_UPS]
    return (Job(case, variant, dtype, tuple(stage), tier) for tier, stage in stages)


def remaining(jobs: list[Job], results: Results, redo: list[str]) -> list[Job]:
    """The jobs cut down to the points that are not settled, or whose library or status is to be redone."""

    def open_point(job: Job, point: Point) -> bool:
        # A warm start needs the cache that a cold one filled, so the two are measured together.
        together = [point._replace(measure=measure) for measure in START_UPS] if job.is_start_up else [point]
        records = [results.saved(job.record(p, NOT_RUN)) for p in together]
        return any({r["status"], r["library"]} & {NOT_RUN, MISSING, *redo} for r in records)

    cut = [replace(job, points=tuple(point for point in job.points if open_point(job, point))) for job in jobs]
    return [job for job in cut if job.points]
