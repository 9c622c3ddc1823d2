"""Train a small force field on the energies and forces of Morse clusters."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import stp

CUTOFF, BASIS, CHANNELS, SPECIES = 2.5, 8, 8, 2


class Cluster(NamedTuple):
    positions: Tensor
    species: Tensor
    senders: Tensor
    receivers: Tensor
    energy: Tensor
    forces: Tensor


class ForceField(nn.Module):
    """Atoms sum their neighbours' messages, and an atom's energy is a quadratic invariant of that sum."""

    def __init__(self) -> None:
        super().__init__()
        product = stp.ChannelwiseTensorProduct(f"{CHANNELS}x0e", "0e+1o+2e")
        self.embedding = nn.Embedding(SPECIES, CHANNELS)
        self.radial = nn.Sequential(nn.Linear(BASIS, 16), nn.SiLU(), nn.Linear(16, product.weight_numel))
        self.harmonics = stp.SphericalHarmonics([0, 1, 2], normalize=True, normalization="component")
        self.convolution = stp.Convolution(product)
        self.linear = stp.Linear(product.irreps_out, "4x0e+2x1o+2x2e")
        self.readout = stp.TensorSquare(self.linear.irreps_out, "0e")

    def energy(self, positions: Tensor, species: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        vectors = positions[receivers] - positions[senders]
        lengths = vectors.square().sum(1, keepdim=True).sqrt() / CUTOFF
        basis = torch.cos(torch.pi * lengths * torch.arange(BASIS, device=positions.device))
        weights = self.radial(basis) * (1 - lengths).square()
        messages = self.convolution(self.embedding(species), self.harmonics(vectors), weights, senders, receivers)
        return self.readout(self.linear(messages)).sum()

    def forward(self, positions: Tensor, *structure: Tensor) -> tuple[Tensor, Tensor]:
        """The energy and the forces."""
        if torch.compiler.is_compiling():  # torch cannot differentiate a compiled graph twice, so it holds the forces
            gradient, energy = torch.func.grad_and_value(self.energy)(positions, *structure)
        else:
            positions = positions.detach().requires_grad_()
            energy = self.energy(positions, *structure)
            (gradient,) = torch.autograd.grad(energy, positions, create_graph=self.training)
        return energy, -gradient


def cluster(seed: int, device: torch.device | str = "cpu") -> Cluster:
    """From 18 to 27 atoms near the sites of a cubic lattice, labelled by a Morse potential."""
    generator = torch.Generator().manual_seed(seed)
    sites = torch.cartesian_prod(*[torch.arange(3.0)] * 3)[: 18 + seed % 10]
    positions = (1.2 * sites + 0.08 * torch.randn(sites.shape, generator=generator)).requires_grad_()
    species = torch.randint(SPECIES, (len(sites),), generator=generator)
    senders, receivers = (torch.cdist(positions, positions) < CUTOFF).fill_diagonal_(False).nonzero().T.contiguous()
    decay = torch.exp(2 * (1.2 - (positions[receivers] - positions[senders]).norm(dim=1)))
    energy = (0.1 * (1 + species[senders] * species[receivers]) * (decay.square() - 2 * decay)).sum()
    (gradient,) = torch.autograd.grad(energy, positions)
    return Cluster(*(x.detach().to(device) for x in (positions, species, senders, receivers, energy, -gradient)))


def loss(model: Callable[..., tuple[Tensor, Tensor]], sample: Cluster) -> Tensor:
    energy, forces = model(sample.positions, sample.species, sample.senders, sample.receivers)
    return ((energy - sample.energy) / len(forces)).square() + (forces - sample.forces).square().mean()


def train(model: nn.Module, steps: int, device: torch.device | str) -> Iterator[float]:
    """The loss of each step. Every step has a new cluster, with its own numbers of atoms and edges."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(steps):
        optimizer.zero_grad()
        value = loss(model, cluster(step, device))
        value.backward()
        optimizer.step()
        yield value.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    model = ForceField().to(device)
    if options.compile:
        model.compile(fullgraph=True, dynamic=True)
    for step, value in enumerate(train(model, options.steps, device)):
        print(f"step {step}: loss {value:.5f}")


if __name__ == "__main__":
    main()
