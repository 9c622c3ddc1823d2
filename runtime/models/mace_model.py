"""The usual call of a `ScaleShiftMACE`: its blocks in their order, and one gradient by the edge vectors.

MACE's forward differentiates through a strain and through indexing, whose derivative sorts on a GPU. Here neither
is needed.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from stp.runtime.models.replacement import Draw, has_hooks, is_a
from stp.runtime.models.scope import Scope

OPTIONS = {"training", "compute_force", "compute_virials", "compute_stress"}
RARE_OPTIONS = {
    "compute_displacement",
    "compute_hessian",
    "compute_edge_forces",
    "compute_atomic_stresses",
    "lammps_mliap",
}
LARGEST_STRESS = 1e10  # MACE reports zero for more


class Model(Scope):
    """Other calls, and all of a model that does not pass the comparison, run its own forward."""

    differentiates = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.outputs: dict[str, None] = {}  # the keys of MACE's result, if its forward can be stood in for

    def check(self) -> None:
        model = self.module
        hooked = any(has_hooks(child) for child in model.modules() if child is not model)  # they would see the example
        if hooked or not is_a(model, "mace", "ScaleShiftMACE") or hasattr(model, "joint_embedding"):
            return
        try:
            with torch.inference_mode(False), torch.jit.optimized_execution(False):
                self.outputs = dict.fromkeys(self.original(*self.example(Draw(model))))
                super().check()
            self.summary = "its blocks on one prepared graph, and forces from the edge vectors"
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            self.outputs = {}

    def example(self, draw: Draw) -> Any:
        """A crystal and a molecule of two atoms each, with every edge within the cutoff."""
        model, radius, tensor = self.module, self.module.r_max, functools.partial(torch.tensor, device=draw.device)
        cell, steps = draw.normal(6, 3).tanh() * radius / 16, draw.normal(6, 3).sign()
        data = {
            "positions": (draw.normal(4, 3).tanh() / 32 + tensor([[0], [0.25], [0], [0.25]])) * radius,
            "node_attrs": draw.one_hot(4, len(model.atomic_numbers)),
            "edge_index": tensor([[0, 1, 0, 1, 2, 3], [1, 0, 1, 0, 3, 2]]),
            "unit_shifts": steps,
            "shifts": steps @ cell[:3],
            "cell": cell,
            "pbc": tensor([[True] * 3, [False] * 3]),
            "head": tensor([len(getattr(model, "heads", [None])) - 1, 0]),
            "batch": tensor([0, 0, 1, 1]),
            "ptr": tensor([0, 2, 4]),
        }
        return data, False, True, True, True  # forces, virials and stress

    def within(self, data: Any, *arguments: Any, **named: Any) -> Any:
        options = {name: value for name, value in named.items() if name not in RARE_OPTIONS or value}
        usual = len(arguments) <= len(OPTIONS) and options.keys() <= OPTIONS and "displacement" not in data
        if usual and self.outputs and not torch.compiler.is_compiling():
            return self.outputs | self._predict(data, *arguments, **options)
        return self.original(data, *arguments, **named)

    def _predict(
        self,
        data: Any,
        training: bool = False,
        compute_force: bool = True,
        compute_virials: bool = False,
        compute_stress: bool = False,
    ) -> dict[str, Tensor]:
        positions, batch, (senders, receivers) = data["positions"].requires_grad_(), data["batch"], data["edge_index"]
        structures, strained = data["ptr"].numel() - 1, compute_virials or compute_stress
        strain = positions.new_zeros(structures, 3, 3)
        # As in MACE, only a stress or a virial makes the shifts follow the cell.
        cells = data["cell"].view(-1, 3, 3) if strained else None
        shifts = data["shifts"] if cells is None else _transformed(data["unit_shifts"], cells, batch, senders)
        vectors = unstrained = positions.index_select(0, receivers) - positions.index_select(0, senders) + shifts
        if strained and training:  # the results can then be differentiated by the strain
            vectors = vectors + _transformed(vectors, _symmetric(strain.requires_grad_()), batch, senders)

        isolated, learned, features = self._energies(data, vectors)
        interaction = _sums(learned, batch, structures)
        found = {
            "energy": _sums(isolated, batch, structures).to(vectors.dtype) + interaction,
            "node_energy": (isolated if isolated.is_mps else isolated.double()) + learned,
            "interaction_energy": interaction,
            "displacement": strain,
            "node_feats": features,
        }
        if compute_force or strained:
            (slopes,) = torch.autograd.grad(learned, vectors, torch.ones_like(learned), create_graph=training)
            found["forces"] = _sums(slopes, senders, positions.shape[0]).index_add_(0, receivers, slopes, alpha=-1)
        if strained:
            arms = unstrained if training else unstrained.detach()  # or half of a derivative would be on offer
            derivative = _symmetric(_moments(arms, slopes, batch, senders, structures))
            found["virials"] = -derivative
            found["stress"] = _stress(derivative, data) if compute_stress else torch.zeros_like(derivative)
        return found

    def _energies(self, data: Any, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each atom's energy in isolation, the rest of its energy, and its features from all layers."""
        model, attrs, edges = self.module, data["node_attrs"], data["edge_index"]
        chosen = data["head"] if "head" in data else edges.new_zeros(data["ptr"].numel() - 1)
        heads = chosen.long().index_select(0, data["batch"])
        pairs = torch.linalg.vector_norm(vectors, dim=1, keepdim=True), attrs, edges, model.atomic_numbers
        x, harmonics = model.node_embedding(attrs), model.spherical_harmonics(vectors)
        radial, cutoff = model.radial_embedding(*pairs)
        graph = {"edge_attrs": harmonics, "edge_feats": radial, "edge_index": edges, "cutoff": cutoff}
        layers: list[Tensor] = []
        for interaction, product in zip(model.interactions, model.products, strict=True):
            message, skipped = interaction(node_attrs=attrs, node_feats=x, first_layer=not layers, **graph)
            x = product(node_feats=message, sc=skipped, node_attrs=attrs)
            layers.append(x)
        read = layers[-1:] if len(model.readouts) == 1 else layers
        shares = [_of_heads(readout(x, heads), heads) for readout, x in zip(model.readouts, read, strict=False)]
        shares += [model.pair_repulsion_fn(*pairs)] if hasattr(model, "pair_repulsion") else []
        learned = model.scale_shift(sum(shares[1:], shares[0]), heads)
        return _of_heads(model.atomic_energies_fn(attrs), heads), learned, torch.cat(layers, 1)


def _of_heads(values: Tensor, heads: Tensor) -> Tensor:
    return (values if values.shape[1] == 1 else values.gather(1, heads[:, None])).squeeze(1)


def _sums(values: Tensor, index: Tensor, rows: int) -> Tensor:
    return values.new_zeros(rows, *values.shape[1:]).index_add_(0, index, values)


def _symmetric(matrices: Tensor) -> Tensor:
    return matrices.lerp(matrices.mT, 0.5)


def _transformed(vectors: Tensor, matrices: Tensor, batch: Tensor, senders: Tensor) -> Tensor:
    """Each edge's vector times its structure's matrix."""
    if matrices.shape[0] == 1:
        return vectors @ matrices.squeeze(0)
    return (vectors[:, :, None] * matrices.index_select(0, batch).index_select(0, senders)).sum(1)


def _moments(vectors: Tensor, slopes: Tensor, batch: Tensor, senders: Tensor, structures: int) -> Tensor:
    """The sum of the outer products over each structure's edges."""
    if structures == 1:
        return (vectors.T @ slopes)[None]
    # By way of the atoms, since one long chain of additions loses precision.
    return _sums(_sums(vectors[:, :, None] * slopes[:, None], senders, batch.shape[0]), batch, structures)


def _stress(derivative: Tensor, data: Any) -> Tensor:
    """Zero for a structure without a volume or a periodic direction."""
    a, b, c = data["cell"].view(-1, 3, 3).unbind(1)
    volumes = torch.linalg.vecdot(a, torch.linalg.cross(b, c)).abs()
    if "pbc" in data:
        volumes = volumes * data["pbc"].view(-1, 3).any(1)
    stress = derivative / torch.threshold(volumes, 0, math.inf)[:, None, None]
    return stress.where(stress.abs() < LARGEST_STRESS, 0)
