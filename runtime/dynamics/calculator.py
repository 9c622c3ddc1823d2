"""The calculator: it keeps a list of neighbours and a step, and replaces each when it no longer serves."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from torch import nn

from stp.runtime.dynamics.neighbours import Neighbours, lattice
from stp.runtime.dynamics.potentials import Potential, potential_of
from stp.runtime.dynamics.step import Outcome, Step
from stp.runtime.models.accelerate import accelerate, report

_VOIGT = [0, 4, 8, 5, 2, 1]


class Calculator(calculator.Calculator):
    """An ASE calculator for a MACE or SevenNet model, on the model's device. On a GPU, a step is one CUDA graph.

    It accelerates the model in place, unless that has been done. `head` names MACE's head or SevenNet's modality.
    `skin` is how far beyond the cutoff the list of neighbours reaches, in angstroms.
    `searches` counts the lists that were made, and `captures` the steps.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: nn.Module, *, head: str | None = None, skin: float = 1.0) -> None:
        super().__init__()
        if not isinstance(skin, numbers.Real) or not 0 <= skin < math.inf:
            raise ValueError(f"skin must be a finite number that is at least 0, but is {skin!r}")
        self.model = model
        self.potential: Potential = potential_of(model, head)
        self.skin: float = float(skin)
        if not report(model).replaced:
            accelerate(model)
        self.searches: int = 0
        self.captures: int = 0
        self.step: Step | None = None
        self._neighbours: Neighbours | None = None
        self._numbers: np.ndarray | None = None
        self._species: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"step": None}  # a graph cannot be copied

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """Exact, and of only what the model reads. ASE asks several times a step, and its own test is slow."""
        names = ["positions", "numbers", "cell", "pbc"]
        if self.atoms is None:
            return names
        return [name for name in names if not np.array_equal(getattr(self.atoms, name), getattr(atoms, name))]

    def calculate(self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = None) -> None:
        self.results = {}
        self.atoms = self.atoms if atoms is None else atoms.copy()
        if self.atoms is None:
            raise ValueError("atoms must be given, since the calculator has none yet")
        with torch.inference_mode(False):
            _, virial, energies, forces = self._evaluate(self.atoms)
        energy = float(energies.sum())
        self.results = {"energy": energy, "free_energy": energy, "energies": energies, "forces": forces}
        if volume := abs(np.linalg.det(self.atoms.cell.array)):
            self.results["stress"] = (virial + virial.T).ravel()[_VOIGT] / (2 * volume)

    def _evaluate(self, atoms: Atoms) -> Outcome:
        if not np.isfinite(atoms.positions).all():
            atom = np.isfinite(atoms.positions).all(1).argmin()
            raise ValueError(f"positions must be finite, but atom {atom} is at {atoms.positions[atom].tolist()}")
        if self._numbers is None or not np.array_equal(atoms.numbers, self._numbers):
            self._species = self.potential.species(atoms.numbers.tolist())
            self._numbers, self._neighbours, self.step = atoms.numbers.copy(), None, None
        cell, neighbours = lattice(atoms), self._neighbours
        if neighbours is None or (positions := neighbours.follow(atoms.positions, cell, atoms.pbc)) is None:
            positions = atoms.positions
            neighbours = self._neighbours = Neighbours(positions, cell, atoms.pbc, self.potential.cutoff, self.skin)
            self.searches += 1
        edges = neighbours.inside
        while True:
            outcome = self._step_for(neighbours, edges)(positions, cell)
            if self.step is not None and outcome.edges <= self.step.edges:
                return outcome
            edges = outcome.edges

    def _step_for(self, neighbours: Neighbours, edges: int) -> Step:
        if self.step is None or edges > self.step.edges or not self.step.suits(neighbours):
            self.step = None  # so that its memory is free for the next
            self.step = Step(self.potential, self._species, neighbours, edges)
            self.captures += 1
        elif self.step.neighbours is not neighbours:
            self.step.load(neighbours)
        return self.step
