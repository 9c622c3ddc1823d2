"""One step in tensors of fixed sizes: from positions and a cell to energies, forces and the virial.

Spare edges are loops on ghost atoms, which no real edge reaches and whose energies are dropped. So nothing depends on
what a model makes of an edge beyond its cutoff: SevenNet's envelopes grow there, and MACE's ZBL has its own range.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stp.runtime.dynamics.neighbours import Neighbours
from stp.runtime.dynamics.potentials import Potential

SPARE_EDGES = 0.05  # each goes through the model
SPARE_PAIRS = 0.25  # each is only measured
BLOCK = 64  # sizes are rounded up to this, which gives small structures some room


class Outcome(NamedTuple):
    edges: int  # if there are more than the step has room for, the rest is wrong
    virial: np.ndarray  # the energy's derivative by the strain
    energies: np.ndarray
    forces: np.ndarray


def _padded(count: int, spare: float) -> int:
    return (int(count * (1 + spare)) // BLOCK + 1) * BLOCK


class _Snapshot:
    """What a graph takes from a model once: addresses, numbers and code. It keeps them alive, and notices changes."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors = [(x, x.data, x.data_ptr()) for x in (*model.parameters(), *model.buffers())]
        self.entries: list[tuple[dict[str, Any], str, Any]] = []
        for module in model.modules():
            own = vars(module)
            plain = [name for name, x in own.items() if isinstance(x, Number | Tensor) and name != "training"]
            self.entries += [(own, name, own.get(name)) for name in ("forward", *plain)]
            for name in ("_parameters", "_buffers", "_modules"):
                if isinstance(table := own.get(name), dict):  # TorchScript's are not
                    self.entries += [(table, *entry) for entry in table.items()]

    def is_current(self) -> bool:
        same = all(table.get(name) is value for table, name, value in self.entries)
        return same and all(x.data_ptr() == address for x, _, address in self.tensors)


class Step:
    """For atoms of these species, with room for this list of neighbours and this many edges, and some more."""

    def __init__(self, potential: Potential, species: list[int], neighbours: Neighbours, edges: int) -> None:
        self.potential, self.atoms = potential, len(species)
        self.edges, self.room = _padded(edges, SPARE_EDGES), _padded(len(neighbours.shifts), SPARE_PAIRS)
        self.snapshot, weight = _Snapshot(potential.model), next(potential.model.parameters())
        self.device, self.dtype = weight.device, weight.dtype

        # A ghost gets about as many edges as a real atom, since one program goes through all of a receiver's.
        ghosts = 2 + int(self.atoms * SPARE_EDGES)
        padded = species + (species[:1] or [0]) * ghosts
        self.constants = potential.constants(torch.tensor(padded, device=self.device), self.dtype)
        self.ranks = torch.arange(1, self.edges + 1, dtype=torch.int32, device=self.device)
        self.ghosts = self.atoms + self.ranks.long() % ghosts
        self.loop = torch.tensor([potential.cutoff, 0, 0], dtype=torch.float64, device=self.device)
        self.pairs, self.shifts = self.ranks.new_zeros(2, self.room), self.loop.new_empty(self.room, 3)
        self.geometry = self.loop.new_zeros(3 + len(padded), 3)  # the cell, then the positions
        self.sent, self.received = (
            torch.zeros(shape, dtype=torch.float64, device="cpu", pin_memory=self.device.type == "cuda")
            for shape in (self.geometry.shape, (10 + 4 * self.atoms,))
        )
        self.graph: torch.cuda.CUDAGraph | None = None
        self.load(neighbours)

    def suits(self, neighbours: Neighbours) -> bool:
        return len(neighbours.shifts) <= self.room and self.snapshot.is_current()

    def load(self, neighbours: Neighbours) -> None:
        self.neighbours, count = neighbours, len(neighbours.shifts)
        self.pairs[:, :count] = torch.from_numpy(neighbours.pairs).to(self.device)
        self.shifts[:count] = torch.from_numpy(neighbours.shifts).to(self.device)
        self.shifts[count:] = torch.nan  # which is within no cutoff

    def __call__(self, positions: np.ndarray, cell: np.ndarray) -> Outcome:
        np.concatenate([cell, positions], out=self.sent.numpy()[: 3 + self.atoms])
        self.geometry.copy_(self.sent, non_blocking=True)
        self.received.copy_(self.run())
        (edges,), virial, energies, forces = np.split(self.received.numpy().copy(), [1, 10, 10 + self.atoms])
        return Outcome(int(edges), virial.reshape(3, 3), energies, forces.reshape(-1, 3))

    def run(self) -> Tensor:
        if self.device.type != "cuda":
            return self.compute()
        if self.graph is None:
            self.graph, self.result = _capture(self.compute, self.device)
        self.graph.replay()
        return self.result

    def compute(self) -> Tensor:
        """The fields of an `Outcome`, end to end. Geometry and sums are in float64."""
        pairs, vectors, real, count = self._select()
        # In this thread, the backward pass starts sooner and is part of the capture.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            given = vectors.to(self.dtype, copy=True).requires_grad_()
            energies = self.potential.energies(self.constants, pairs, given)[: self.atoms]
            (slopes,) = torch.autograd.grad(energies, given, torch.ones_like(energies))
        slopes = torch.where(real, slopes, 0).double()
        forces = torch.zeros_like(self.geometry[3:])
        forces.index_add_(0, pairs[0], slopes).index_add_(0, pairs[1], slopes, alpha=-1)
        virial = (vectors[:, :, None] * slopes[:, None, :]).sum(0)
        return torch.cat([count.double(), virial.flatten(), energies.detach().double(), forces[: self.atoms].flatten()])

    def _select(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The pairs within the cutoff and then the ghosts' loops, their vectors, which are real, and the count."""
        cell, positions = self.geometry[:3], self.geometry[3:]
        first, second = positions.index_select(0, self.pairs.flatten()).chunk(2)
        vectors = second - first
        for axis in range(3):  # cuBLAS is slow at so thin a product in float64
            vectors.addcmul_(self.shifts[:, axis, None], cell[axis])
        counts = (torch.linalg.vector_norm(vectors, dim=1) < self.potential.cutoff).cumsum(0, dtype=torch.int32)
        chosen = torch.searchsorted(counts, self.ranks).clamp_(max=self.room - 1)
        real = (self.ranks <= counts[-1])[:, None]
        pairs = torch.where(real.T, self.pairs.index_select(1, chosen), self.ghosts)
        return pairs, torch.where(real, vectors.index_select(0, chosen), self.loop), real, counts[-1:]


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def _capture(compute: Callable[[], Tensor], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    with torch.cuda.device(device):
        graph, stream, collecting = torch.cuda.CUDAGraph(), _stream(device), gc.isenabled()
        stream.wait_stream(torch.cuda.current_stream())
        # The first call compiles kernels and uploads tables. TorchScript, if any is left, compiles in the next two.
        with torch.cuda.stream(stream):
            for _ in range(3):
                compute()
        gc.disable()  # destroying another graph would spoil the capture
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                return graph, compute()
        finally:
            if collecting:
                gc.enable()
