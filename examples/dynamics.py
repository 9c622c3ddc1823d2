"""Run silicon at constant energy with a pretrained SevenNet, and plot its energies."""

from __future__ import annotations

import argparse

import numpy as np
import torch
from ase import units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet
from matplotlib.figure import Figure
from sevenn.util import load_checkpoint
from tqdm import tqdm

import stp


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="7net-0", help="a checkpoint, or a pretrained model's name")
    parser.add_argument("--cells", type=int, default=2, help="of 8 atoms, along each side")
    parser.add_argument("--steps", type=int, default=2000, help="of 1 fs")
    parser.add_argument("--temperature", type=float, default=600, help="at the start, in kelvin")
    parser.add_argument("--plot", default="energies.png")
    options = parser.parse_args(arguments)
    if options.cells < 1 or options.steps < 1 or not options.temperature >= 0:
        parser.error("cells and steps must be at least 1, and the temperature at least 0")

    model = load_checkpoint(options.model).build_model().to("cuda" if torch.cuda.is_available() else "cpu")
    atoms = bulk("Si", "diamond", a=5.43, cubic=True).repeat(options.cells)
    spread = np.sqrt(options.temperature * units.kB / atoms.get_masses())[:, None]
    atoms.set_velocities(spread * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    atoms.calc = stp.Calculator(model)

    steps = tqdm(VelocityVerlet(atoms, units.fs).irun(options.steps), total=options.steps + 1, unit="step")
    energies = np.array([(atoms.get_potential_energy(), atoms.get_kinetic_energy()) for _ in steps])
    potential, kinetic = (1000 * (energies - energies[0]) / len(atoms)).T

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for label, values in [("potential", potential), ("kinetic", kinetic), ("total", potential + kinetic)]:
        axes.plot(values, label=label)
    axes.set(xlabel="Time, fs", ylabel="Change in energy, meV an atom", title=f"{len(atoms)} atoms of silicon")
    axes.legend()
    figure.savefig(options.plot)
    print(f"The total energy stayed within {abs(potential + kinetic).max():.4f} meV an atom. See {options.plot}.")


if __name__ == "__main__":
    main()
