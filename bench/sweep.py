"""Times problems that are drawn from a seed, and ranks them. Repeat a command to resume it."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bench import session
from bench.draw import COUNT, Drawn, draw
from bench.jobs import Job, Point, Selection, Tier, plan
from bench.ranking import YARDSTICKS, section
from bench.results import NOT_RUN, OK, SETBACKS, Record
from bench.variants import LIBRARIES, OURS, PEERS, usable_peers

NAME = "sweep"


@dataclass(frozen=True)
class DrawnJob(Job):
    labels: dict[str, Any] = field(default_factory=dict, compare=False)
    """Saved in each record, so that a report need not draw again."""

    def record(self, point: Point, status: str, **figures: Any) -> Record:
        return super().record(point, status, **self.labels, **figures)


def jobs_of(drawn: Drawn, scale: float, peers: list[str], gpu: bool) -> list[Job]:
    """The seed and the scale are in the case's name, and so in every record's key."""
    name = drawn.case.name + f"x{scale:g}" * (scale != 1)
    case = replace(drawn.case, name=name, batch=round(scale * drawn.case.nearest_batch(drawn.case.batch)))
    labels = {"seed": drawn.seed, "number": drawn.number, "scale": scale, "problem": drawn.description}
    jobs: list[Job] = []
    for job in plan(Selection([case], peers, gpu, [drawn.dtype], [drawn.layout], order=1)):
        library = job.variant.library.name
        variant = replace(job.variant, method=drawn.method) if library == OURS else job.variant
        # With the tier of ours, a yardstick runs beside it, and a run that is cut short has something to rank.
        tier = Tier.OTHER_OURS if library in YARDSTICKS else job.tier
        jobs.append(DrawnJob(case, variant, job.dtype, job.points, tier, labels=labels))
    return jobs


def _jobs(options: argparse.Namespace) -> list[Job]:
    peers = usable_peers(options.peers, options.gpu)
    chosen = [drawn for drawn in draw(options.seed) if drawn.number in options.problems]
    return [job for drawn in chosen for job in jobs_of(drawn, options.scale, peers, options.gpu)]


def _faulty(record: Record) -> bool:
    return record["library"] == OURS and record["status"] not in (OK, NOT_RUN)


def main(arguments: Sequence[str]) -> int:
    parser = session.study_parser(NAME, __doc__, budget=30, slowest=2, job_limit=120, time_limit=math.inf)
    add, numbers = parser.add_argument, range(COUNT)
    names = functools.partial(add, type=str.lower)
    add("--seed", type=session.positive(int), default=1, metavar="N", help="default: %(default)s")
    add("--scale", type=session.positive(float), default=1, metavar="X", help="multiplies every batch (default: 1)")
    add("--problems", nargs="+", type=int, choices=numbers, default=numbers, metavar="N", help="default: all, from 0")
    names("--peers", nargs="*", choices=PEERS, help="default: all on a GPU; on a CPU, those that run and start quickly")
    names("--redo", nargs="+", choices=[*LIBRARIES, *SETBACKS], default=[], metavar="WHAT", help="a library or outcome")
    return session.study(parser, arguments, _jobs, "bench.measure", section, _faulty, preload=["torch._dynamo"])


if __name__ == "__main__":
    session.enter(main)
