"""A case made concrete: its e3nn definition, its tensors, its graph, and the least work that it needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from e3nn import o3
from scipy.spatial import KDTree
from torch import Tensor

from bench.cases import Case, Custom, crystal
from bench.contraction import PlainContraction, contraction_of
from bench.draw import count_weights
from bench.einsum import PlainProduct
from stp.descriptors.instructions import Coupling
from stp.descriptors.irreps import Irreps

Call = Callable[..., Tensor]


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    rows: Literal["batch", "nodes", "shared"]
    irreps: o3.Irreps | None = None


@dataclass(frozen=True)
class Graph:
    senders: Tensor
    receivers: Tensor
    nodes: int


Indices = Graph | Tensor | None
"""What a call needs beside its operands: a graph, the species of each row, or nothing."""


@functools.lru_cache(maxsize=4)
def diamond(edges: int, device: torch.device) -> Graph:
    """The neighbour list of a periodic cube of diamond, sorted by receiver and then by sender."""
    cells, cutoff, _ = crystal(edges)
    sites = np.indices((4 * cells,) * 3).reshape(3, -1).T  # in quarters of a cell
    odd = sites[:, :1] % 2
    atoms = sites[(sites % 2 == odd).all(1) & ((sites - odd).sum(1) % 4 == 0)]
    pairs = KDTree(atoms, boxsize=4 * cells).query_pairs(4 * cutoff / 3.567, output_type="ndarray")
    both_ways = np.sort(np.concatenate([pairs @ (len(atoms), 1), pairs @ (1, len(atoms))]))
    receivers, senders = (torch.as_tensor(ends, device=device) for ends in np.divmod(both_ways, len(atoms)))
    return Graph(senders, receivers, len(atoms))


class Problem:
    """Irreps and instructions are e3nn's, and tensors are in its layout and weight order."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.in1, self.in2, self.out = map(o3.Irreps, (case.in1, case.in2, case.out))
        self.kept = [ir for _, ir in self.out]
        pairs = [(i, j, ir) for i, a in enumerate(self.in1) for j, b in enumerate(self.in2) for ir in a.ir * b.ir]
        pairs = [pair for pair in pairs if pair[2] in self.kept]
        if case.kind in ("uvu", "full"):
            pairs.sort(key=lambda pair: pair[2])
            self.out = o3.Irreps([(self.in1[i].mul * self.in2[j].mul, ir) for i, j, ir in pairs])
            self.paths = [(i, j, k) for k, (i, j, _) in enumerate(pairs)]
        else:
            self.paths = sorted((i, j, self.kept.index(ir)) for i, j, ir in pairs)
        self.instructions = list(case.instructions) or [(*path, case.kind, True) for path in self.paths]

        ends: Literal["nodes", "batch"] = "nodes" if case.on_graph else "batch"
        self.output = Operand("output", (self.out.dim,), ends, self.out)
        self.inputs = [Operand("x", (self.in1.dim,), ends, self.in1)]
        if case.in2:
            self.inputs.append(Operand("y", (self.in2.dim,), "batch", self.in2))
        if case.radial:
            self.inputs.append(Operand("hidden", (case.radial,), "batch"))
            self.inputs.append(Operand("matrix", (case.radial, self.weights), "shared"))
        elif self.weights:
            self.inputs.append(Operand("weight", (self.weights,), "shared" if case.shared else "batch"))

    @property
    def weights(self) -> int:
        if self.case.kind == "contraction":
            return self.case.species * len(contraction_of(self.case).basis) * self.in1[0].mul
        if self.case.kind == "linear":
            return sum(self.matrix_sizes) * (self.case.species or 1)
        if self.case.kind == "instructions":
            first, second, output = map(Irreps, (self.case.in1, self.case.in2, self.case.out))
            return count_weights(Coupling(first, second, output, self.instructions))
        if self.case.kind == "uvw":
            return sum(self.in1[i].mul * self.in2[j].mul * self.out[k].mul for i, j, k in self.paths)
        return self.out.num_irreps if self.case.kind == "uvu" else 0

    @property
    def has_shared_input(self) -> bool:
        return any(operand.rows == "shared" for operand in self.inputs)

    @property
    def matrix_sizes(self) -> list[int]:
        return [a.mul * c.mul for a in self.in1 for c in self.out if a.ir == c.ir]

    def by_species(self, weight: Tensor) -> Tensor:
        """The weights of the product with a one-hot, as a row for each species. They keep their scale."""
        muls = [a.mul for a in self.in1 for c in self.out if a.ir == c.ir]
        blocks = zip(muls, weight.split([size * self.case.species for size in self.matrix_sizes]), strict=True)
        return torch.cat(
            [block.view(mul, self.case.species, -1).transpose(0, 1).flatten(1) for mul, block in blocks], 1
        )

    def e3nn_module(self) -> torch.nn.Module:
        """Its coefficients have torch's default dtype."""
        if self.case.kind == "contraction":
            return PlainContraction(self.case)
        options = {"shared_weights": self.case.shared, "internal_weights": False}
        if self.case.kind == "harmonics":
            return o3.SphericalHarmonics(self.out.ls, True, "component")
        if self.case.species:
            return o3.FullyConnectedTensorProduct(self.in1, f"{self.case.species}x0e", self.out, **options)
        if self.case.kind == "linear":
            return o3.Linear(self.in1, self.out, **options)
        if self.case.kind == "full":
            return o3.FullTensorProduct(self.in1, self.in2, self.kept)
        return o3.TensorProduct(self.in1, self.in2, self.out, self.instructions, **options)

    def unfused(self, product: Call, indices: Indices) -> Call:
        """The whole operation in plain torch, around a row-by-row product."""
        if indices is None:
            return product
        if isinstance(indices, Tensor):
            one_hot = torch.eye(self.case.species, device=indices.device)[indices]
            return lambda x, weight: product(x, one_hot.to(x.dtype), weight)
        graph = indices

        def convolve(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
            messages = product(x[graph.senders], y, weight)
            return messages.new_zeros(graph.nodes, messages.shape[1]).index_add(0, graph.receivers, messages)

        return self.with_radial_layer(convolve)

    def with_radial_layer(self, convolve: Call) -> Call:
        return (lambda x, y, hidden, matrix: convolve(x, y, hidden @ matrix)) if self.case.radial else convolve

    def arguments(self, order: int) -> list[Operand]:
        """What `differentiate` takes: the inputs, the output's cotangent, and a cotangent for each gradient."""
        return [*self.inputs, *[self.output] * (order >= 1), *self.inputs * (order >= 2)]

    def results(self, order: int) -> dict[str, Operand]:
        """What `differentiate` returns, by name."""
        operands = [[self.output], self.inputs, [*self.inputs, self.output]][order]
        return {("", "d ", "dd ")[order] + operand.name: operand for operand in operands}

    def flops_per_row(self) -> int:
        """A lower bound for the forward pass: channels are mixed on the narrower side of each path."""
        if self.case.kind == "contraction":
            return 2 * self.weights // self.case.species
        if self.case.kind == "linear":
            return sum(2 * a.dim * c.mul for a in self.in1 for c in self.out if a.ir == c.ir)
        if self.case.kind == "uvw":
            blocks = [(self.in1[i], self.in2[j], self.out[k]) for i, j, k in self.paths]
            product = sum(2 * a.mul * b.mul * c.mul * min(a.ir.dim, c.ir.dim) for a, b, c in blocks)
        else:
            product = 2 * max(self.out.dim, self.weights)
        return product + 2 * self.case.radial * self.weights


class CustomProblem(Problem):
    """It has no irreps, and so no layout. Plain einsum stands in for e3nn."""

    def __init__(self, case: Case, custom: Custom) -> None:
        super().__init__(case)
        self.custom = custom
        *inputs, output = custom.sizes
        self.output = Operand("output", (output,), "batch")
        self.inputs = [
            Operand(f"input {n}", (size,), "shared" if case.shared and n == 0 else "batch")
            for n, size in enumerate(inputs)
        ]

    def e3nn_module(self) -> torch.nn.Module:
        return PlainProduct(self.custom)

    def flops_per_row(self) -> int:
        """Whatever the order of contraction, every element of the largest segment with rows is used."""
        shapes = (self.custom.shapes(path)[self.case.shared :] for path in self.custom.paths)
        return 2 * max(math.prod(shape) for segments in shapes for shape in segments)


@dataclass(frozen=True)
class Instance:
    """A problem at one size. Its random tensors are the same whenever they are drawn."""

    case: Case
    batch: int
    dtype: torch.dtype
    device: torch.device

    @property
    def problem(self) -> Problem:
        return problem_of(self.case)

    @property
    def graph(self) -> Graph | None:
        return diamond(self.batch, self.device) if self.case.on_graph else None

    @property
    def indices(self) -> Indices:
        if not self.case.species:
            return self.graph
        generator = torch.Generator(self.device).manual_seed(self.case.species)
        present = 1 if self.case.one_species else self.case.species
        return torch.randint(present, (self.batch,), generator=generator, device=self.device)

    def shape(self, operand: Operand) -> tuple[int, ...]:
        if operand.rows == "shared":
            return operand.shape
        return (self.graph.nodes if self.graph and operand.rows == "nodes" else self.batch, *operand.shape)

    def draw(self, position: int) -> Tensor:
        shape = self.shape(self.problem.arguments(2)[position])
        generator = torch.Generator(self.device).manual_seed(position)
        values = torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)
        if self.case.kind == "harmonics" and position == 0:
            values += values / values.norm(dim=1, keepdim=True)  # or the shortest vector would decide every norm
        return values

    def least_bytes(self, order: int) -> int:
        """Each pass reads its arguments and writes its results once."""
        inputs = sum(math.prod(self.shape(operand)) for operand in self.problem.inputs)
        output = math.prod(self.shape(self.problem.output))
        return self.dtype.itemsize * ((1, 3, 6)[order] * inputs + (1, 2, 4)[order] * output)

    def least_flops(self, order: int) -> int:
        """Differentiating a product takes two more."""
        return (1, 3, 7)[order] * self.batch * self.problem.flops_per_row()


@functools.cache
def problem_of(case: Case) -> Problem:
    return CustomProblem(case, case.custom) if case.custom else Problem(case)


def differentiate(call: Call, arguments: Sequence[Tensor], order: int) -> Sequence[Tensor]:
    """The timed step: the call alone, with every gradient, or with the gradients of those too."""
    if order == 0:
        with torch.no_grad():
            return [call(*arguments)]
    count = len(arguments) - 1 if order == 1 else len(arguments) // 2
    inputs, cotangent = arguments[:count], arguments[count]
    gradients = torch.autograd.grad(call(*inputs), inputs, cotangent, create_graph=order == 2)
    if order == 1:
        return gradients
    return torch.autograd.grad(gradients, [*inputs, cotangent], arguments[count + 1 :], materialize_grads=True)
