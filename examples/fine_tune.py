"""Fine-tune a pretrained SevenNet on forces: those in a file, or else ASE's EMT forces on rattled copper."""

from __future__ import annotations

import argparse

import ase.io
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from sevenn.atom_graph_data import AtomGraphData
from sevenn.train.dataload import unlabeled_atoms_to_graph
from sevenn.util import load_checkpoint
from torch_geometric.loader import DataLoader
from tqdm import trange

import stp


def copper(seed: int) -> Atoms:
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1, seed=seed)
    atoms.calc = EMT()
    return atoms


def labelled(atoms: Atoms, cutoff: float) -> AtomGraphData:
    return AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(atoms, cutoff) | {"target": atoms.get_forces()})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="7net-0", help="a checkpoint, or a pretrained model's name")
    parser.add_argument("--data", help="structures with forces, in any format that ASE reads")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--rate", type=float, default=1e-3, help="Adam's learning rate")
    parser.add_argument("--save", default="fine_tuned.pth", help="a checkpoint, which loads without stp")
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    checkpoint = load_checkpoint(options.model)
    model = stp.accelerate(checkpoint.build_model().to(device))
    structures = ase.io.read(options.data, ":") if options.data else [copper(seed) for seed in range(20)]
    if len(structures) < 2:
        parser.error(f"one structure in five is held out, so two are needed, but there are {len(structures)}")
    graphs = [labelled(atoms, model.cutoff) for atoms in structures]
    torch.manual_seed(0)
    held_out = DataLoader(graphs[::5], batch_size=4)
    training = DataLoader([graph for n, graph in enumerate(graphs) if n % 5], batch_size=4, shuffle=True)

    def errors(batch: AtomGraphData) -> torch.Tensor:
        batch = batch.to(device)
        return model(batch)["inferred_force"] - batch["target"]

    def validate() -> float:
        model.eval()
        return torch.cat([errors(batch).detach() for batch in held_out]).square().mean().sqrt().item()

    before, optimizer = validate(), torch.optim.Adam(model.parameters(), lr=options.rate)
    model.train()
    for _ in trange(options.epochs, unit="epoch"):
        for batch in training:
            optimizer.zero_grad()
            errors(batch).square().mean().backward()
            optimizer.step()
    print(f"The error of held-out forces went from {before:.4f} to {validate():.4f} eV/A.")
    torch.save({"config": checkpoint.config, "model_state_dict": model.state_dict()}, options.save)


if __name__ == "__main__":
    main()
