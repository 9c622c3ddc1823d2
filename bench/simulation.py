"""A worker's part in `bench.models`: one model on one library, through that model's own calculator or stp's."""

from __future__ import annotations

import copy
import functools
import importlib
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet
from e3nn import o3

import stp
from bench import timing
from bench.cases import DRIFT_ATOMS
from bench.jobs import Job, Point, Settings
from bench.measure import GB, Measurement, load, peak_bytes
from bench.pool import Link
from bench.results import NOT_RUN, OK
from bench.variants import COMPILED, OURS, REPLAYED

WARM_UPS = 3  # TorchScript compiles in the second call and again in the third
SAMPLE = 16  # atoms whose forces are recorded
TOP = 30  # kernels that are recorded
Figures = dict[str, Any]


def work(settings: Settings, job: Job, link: Link) -> bool:
    warnings.simplefilter("ignore")
    if job.variant.library.name != "openequivariance":
        sys.modules["openequivariance"] = None  # type: ignore  # the models would import it, which runs a compiler
    load(job, link)
    simulation = Simulation(settings, job, link, timing.open_device(settings.device))
    for point in job.points:
        simulation.report(point, getattr(simulation, point.measure))
    return False  # the profiler and the compiled mode leave their marks on the process


def mace() -> Any:
    modules = importlib.import_module("mace.modules")
    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    torch.manual_seed(0)
    return modules.ScaleShiftMACE(
        r_max=6.0,
        num_bessel=10,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls=block,
        interaction_cls_first=block,
        num_interactions=2,
        num_elements=89,
        hidden_irreps=o3.Irreps("128x0e+128x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(89),
        avg_num_neighbors=4.0,
        atomic_numbers=list(range(1, 90)),
        correlation=3,
        gate=torch.nn.functional.silu,
        radial_MLP=[64] * 3,
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        use_reduced_cg=False,
    )


def silicon(count: int) -> Atoms:
    atoms = bulk("Si", "diamond", a=5.43, cubic=True).repeat(round((count / 8) ** (1 / 3)))
    atoms.rattle(0.05, seed=0)
    spread = np.sqrt(300 * units.kB / atoms.get_masses())[:, None]
    atoms.set_velocities(spread * np.random.default_rng(0).normal(size=(count, 3)))
    return atoms


@dataclass
class Simulation(Measurement):
    calls: dict[int, Callable[[], Any]] = field(default_factory=dict)
    """By the number of atoms, the model's call. For a replayed step it is that which was captured."""
    energies: list[float] = field(default_factory=list)

    @functools.cached_property
    def built(self) -> tuple[Any, Any]:
        """The model's own calculator, and the model in it."""
        library, compiled = self.job.variant.library.name, self.job.variant.method == COMPILED
        flags = {"enable_cueq": library == "cuequivariance", "enable_oeq": library == "openequivariance"}
        if self.job.case.name == "mace":
            build = importlib.import_module("mace.calculators").MACECalculator
            mode = "default" if compiled else None
            calculator = build(models=[mace()], device=self.device.type, compile_mode=mode, **flags)
            model = calculator.models[0]
        else:
            build = importlib.import_module("sevenn.calculator").SevenNetCalculator
            calculator = build(self.job.case.out, device=self.device, **flags)
            model = calculator.model
        return calculator, stp.accelerate(model) if library == OURS else model

    def calculator(self) -> Any:
        return stp.Calculator(self.built[1]) if self.job.variant.method == REPLAYED else self.built[0]

    def model_call(self, count: int) -> tuple[Callable[..., Any], Callable[[], Any], np.ndarray]:
        """The call as it is made, the same without a graph, and the forces."""
        calculator, model, seen = self.calculator(), self.built[1], []
        if self.job.variant.method == REPLAYED:
            forces = calculator.get_forces(silicon(count))
            return calculator.step.run, calculator.step.compute, forces
        with model.register_forward_pre_hook(lambda _, a, k: seen.append((copy.copy(a[0]), k)), with_kwargs=True):
            calculator.calculate(silicon(count))
        data, named = seen[0]

        def call(**changes: Any) -> Any:
            return model(copy.copy(data), **named | changes)

        return call, call, calculator.results["forces"]

    def sized(self, point: Point, task: Callable[[], Figures], times: float = 1) -> Figures:
        self.calculator()  # before it holds memory that others wait for
        # A share is held while compiling, so all of stp's must fit at once. One that is too small grows.
        an_atom = {"e3nn": 8e6, OURS: 1e6}.get(self.job.variant.library.name, 4e6)
        return {"status": OK, **self.with_memory(GB + times * an_atom * point.batch, task)}

    def warm_and_time(self, step: Callable[[], Any]) -> Figures:
        timing.span(step, WARM_UPS, self.device)
        return self.time_alone(step)

    def call(self, point: Point) -> Figures:
        def task() -> Figures:
            call, plain, forces = self.model_call(point.batch)
            self.calls[point.batch] = plain
            sample = [float(f"{x:.9g}") for x in forces[:: max(1, len(forces) // SAMPLE)].flat]
            return {**self.warm_and_time(call), "peak_bytes": peak_bytes(plain, self.device), "forces": sample}

        return self.sized(point, task)

    def dynamics(self, count: int) -> VelocityVerlet:
        atoms = silicon(count)
        atoms.calc = self.calculator()
        return VelocityVerlet(atoms, units.fs)

    def step(self, point: Point) -> Figures:
        def task() -> Figures:
            dynamics = self.dynamics(point.batch)
            figures, atoms = self.warm_and_time(dynamics.step), dynamics.atoms

            def searching() -> None:
                atoms.positions += 1.0  # more than half the skin
                dynamics.step()

            if self.job.variant.method == REPLAYED:
                figures["search_ms"] = self.time_alone(searching)["ms"]
            return figures

        return self.sized(point, task)

    def training(self, point: Point) -> Figures:
        def task() -> Figures:
            call, is_mace, model = self.model_call(point.batch)[0], self.job.case.name == "mace", self.built[1].train()
            weights = [x.requires_grad_() for x in model.parameters() if x.requires_grad or is_mace]
            optimizer = torch.optim.Adam(weights, lr=1e-6)

            def step() -> None:
                forces = call(training=True, compute_stress=False)["forces"] if is_mace else call()["inferred_force"]
                forces.square().mean().backward(inputs=weights)
                optimizer.step()
                optimizer.zero_grad()

            try:
                return {**self.warm_and_time(step), "peak_bytes": peak_bytes(step, self.device)}
            finally:
                model.eval()

        return self.sized(point, task, times=2)

    @functools.cached_property
    def trajectory(self) -> VelocityVerlet:
        return self.dynamics(DRIFT_ATOMS)

    def drift(self, point: Point) -> Figures:
        """The batch is a number of steps. Each point carries on from the last."""
        atoms = self.trajectory.atoms
        while len(self.energies) <= point.batch:
            if self.energies:
                self.trajectory.step()
            self.energies.append(float(atoms.get_total_energy()))
        return {"status": OK, "drift": float(np.abs(np.subtract(self.energies, self.energies[0])).max() / len(atoms))}

    def busy(self, point: Point) -> Figures:
        if self.device.type != "cuda":
            return {"status": NOT_RUN}
        return self.profiles[point.batch]

    @functools.cached_property
    def profiles(self) -> dict[int, Figures]:
        """All sizes at once, since the profiler is slow to start. A kernel that nothing else launches parts them."""
        sizes = [point.batch for point in self.job.points if point.measure == "busy"]

        def task() -> Figures:
            for size in sorted({*sizes} - self.calls.keys()):
                self.calls[size] = self.model_call(size)[1]
            for size in sizes:
                timing.span(self.calls[size], WARM_UPS, self.device)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run, self.link.silence():
                timing.drained(self.device)
                for size in sizes:
                    torch.cuda._sleep(1000)
                    timing.span(self.calls[size], 1, self.device)
            return {"events": [event for event in run.events() or () if event.device_type.name == "CUDA"]}

        events = sorted(self.sized(Point(max(sizes), ""), task)["events"], key=lambda event: event.time_range.start)
        launches = [(event.name, event.time_range.elapsed_us() / 1000) for event in events]
        return dict(zip(sizes, tallies(launches, self.job.variant.library.name == OURS), strict=True))


def tallies(launches: list[tuple[str, float]], named: bool) -> list[Figures]:
    """Figures for the names and milliseconds that follow each of `torch.cuda._sleep`'s kernels."""
    parts: list[dict[str, list[float]]] = [defaultdict(list)]
    for name, ms in launches:
        if "spin_kernel" in name:
            parts.append(defaultdict(list))
        else:
            parts[-1][name.replace("at::native::", "").removeprefix("void ")[:110]].append(ms)
    found = []
    for part in parts[1:]:
        rows = sorted(((name, len(ms), round(sum(ms), 4)) for name, ms in part.items()), key=lambda row: -row[2])
        total = {"ms": round(sum(row[2] for row in rows), 3), "launches": sum(row[1] for row in rows)}
        found.append({"status": OK, **total, **({"kernels": rows[:TOP]} if named else {})})
    return found
