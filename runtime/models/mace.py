"""Replacements for MACE's blocks.

Inside them, features are in `ir_mul`. With equal multiplicities that is [nodes, components, channels], so the
[nodes, channels, components] that MACE passes from one block to the next is a view of it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from stp.descriptors.irreps import Irreps
from stp.runtime.contraction import SymmetricContraction, minimal_weights
from stp.runtime.models.bessel import BesselMap
from stp.runtime.models.mace_model import Model
from stp.runtime.models.pieces import (
    IR_MUL,
    MUL_IR,
    Constant,
    LinearMap,
    Network,
    SpeciesMap,
    convolution,
    polynomial_cutoff,
)
from stp.runtime.models.replacement import EDGES, NODES, Draw, Replacement, expect
from stp.runtime.models.scope import Scope, graph_of, species_of


class _Interaction(Replacement):
    summary = "fused convolution with its radial layer"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.up = LinearMap(module.linear_up, MUL_IR, IR_MUL)
        self.convolution = convolution(module.conv_tp)
        self.channels = Irreps(expect(module.reshape, "mace", "reshape_irreps").irreps)[0].mul

    def forward(
        self,
        node_attrs: Tensor,
        node_feats: Tensor,
        edge_attrs: Tensor,
        edge_feats: Tensor,
        edge_index: Tensor,
        cutoff: Tensor | None = None,
        *unnamed: Any,
        **named: Any,
    ) -> Any:
        if unnamed or named.get("lammps_class") is not None:  # ghost atoms are exchanged in the middle of the block
            return NotImplemented
        result = self.compute(node_attrs, node_feats, edge_attrs, edge_feats, edge_index, cutoff)
        if result is NotImplemented:
            return result
        return result[0].unflatten(1, (-1, self.channels)).mT, result[1]

    def compute(self, attrs: Tensor, x: Tensor, y: Tensor, radial: Tensor, edges: Tensor, cutoff: Tensor | None) -> Any:
        """The message in `ir_mul`, and the skip connection."""
        raise NotImplementedError

    def example(self, draw: Draw) -> tuple[Any, ...]:
        block = self.module
        return (
            draw.one_hot(NODES, block.node_attrs_irreps.dim),
            draw.normal(NODES, block.node_feats_irreps.dim),
            draw.normal(EDGES, block.edge_attrs_irreps.dim),
            draw.normal(EDGES, block.edge_feats_irreps.dim),
            draw.index(NODES, 2, EDGES),
            draw.normal(EDGES, 1).sigmoid(),
        )


class Interaction(_Interaction):
    """Messages are divided by a density or by the usual number of neighbours. Then the species act on them."""

    residual = False

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.by_density = hasattr(module, "density_fn")
        self.radial = Network(module.conv_tp_weights)
        self.linear = LinearMap(module.linear, IR_MUL, IR_MUL, module.conv_tp.irreps_out)
        self.skip = SpeciesMap(module.skip_tp, *[MUL_IR if self.residual else IR_MUL] * 2)

    def compute(self, attrs: Tensor, x: Tensor, y: Tensor, radial: Tensor, edges: Tensor, cutoff: Tensor | None) -> Any:
        block, species = self.module, species_of(attrs)
        if species is None:
            return NotImplemented
        hidden, matrix = self.radial.split(radial, 1 if self.by_density else block.avg_num_neighbors)
        message = self.linear(
            self.convolution(self.up(x), y, (hidden, matrix, None, cutoff), graph_of(edges, x.shape[0]))
        )
        if self.by_density:
            message = message / (_density(block.density_fn(radial), cutoff, edges, x.shape[0]) + 1)
        return (message, self.skip(x, species)) if self.residual else (self.skip(message, species), None)


class ResidualInteraction(Interaction):
    """The species act on the block's input instead."""

    residual = True


class NonLinearInteraction(_Interaction):
    """The radial networks also see the species at both ends of an edge, and the message goes through a gate."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.residue = LinearMap(module.linear_res, IR_MUL, MUL_IR)
        self.first = LinearMap(module.linear_1, IR_MUL, MUL_IR, module.conv_tp.irreps_out)
        self.second = LinearMap(module.linear_2, MUL_IR, IR_MUL)
        for network in (module.conv_tp_weights, module.density_fn):
            first, *_, last = expect(network, "mace", "RadialMLP").net
            expect(first, "torch", "Linear"), expect(last, "torch", "Linear")

    def compute(self, attrs: Tensor, x: Tensor, y: Tensor, radial: Tensor, edges: Tensor, cutoff: Tensor | None) -> Any:
        block, up = self.module, self.up(x)
        ends = block.source_embedding(attrs), block.target_embedding(attrs)
        hidden, last = _last_hidden(block.conv_tp_weights.net, radial, ends, edges)
        message = self.convolution(up, y, (hidden, last.weight.T, last.bias, cutoff), graph_of(edges, x.shape[0]))
        hidden, last = _last_hidden(block.density_fn.net, radial, ends, edges)
        divisor = torch.addcmul(block.alpha, block.beta, _density(last(hidden), cutoff, edges, x.shape[0]))
        message = block.equivariant_nonlin(torch.addcdiv(self.residue(up), self.first(message), divisor))
        return self.second(message), block.skip_tp(x)


def _last_hidden(network: Any, radial: Tensor, ends: tuple[Tensor, Tensor], edges: Tensor) -> tuple[Tensor, Any]:
    """The input of a network's last layer, and that layer. The first one meets the ends' features once a node."""
    first, *middle, last = network
    own, *matrices = first.weight.split([part.shape[1] for part in (radial, *ends)], 1)
    hidden = nn.functional.linear(radial, own, first.bias)
    for number, (features, matrix) in enumerate(zip(ends, matrices, strict=True)):
        hidden = hidden + (features @ matrix.T).index_select(0, edges[number])
    for layer in middle:
        hidden = layer(hidden)
    return hidden, last


def _density(values: Tensor, cutoff: Tensor | None, edges: Tensor, nodes: int) -> Tensor:
    shares = values.square().tanh()
    return shares.new_zeros(nodes, 1).index_add(0, edges[1], shares if cutoff is None else shares * cutoff)


class ProductBasis(Replacement):
    summary = "stp.SymmetricContraction and the linear layer after it"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        original = expect(module.symmetric_contractions, "mace", "SymmetricContraction")
        layer = SymmetricContraction.from_mace(original, layout_in=IR_MUL, layout_out=IR_MUL)
        self.compiled, self.projection, self.species = layer.compiled, Constant(layer.projection), layer.species
        self.channels = layer.irreps_in[0].mul
        self.linear = LinearMap(module.linear, IR_MUL, MUL_IR, layer.irreps_out)

    def forward(self, node_feats: Tensor, sc: Tensor | None, node_attrs: Tensor) -> Any:
        block = self.module
        agnostic = getattr(block, "use_agnostic_product", False)
        species = None if agnostic else species_of(node_attrs)
        if species is None and not agnostic:
            return NotImplemented
        parts = block.symmetric_contractions.contractions
        tables = [table for part in parts for table in (part.weights_max, *part.weights)]
        weight = minimal_weights(self.projection.like(tables[0]), tables)
        x = node_feats.mT.flatten(1)
        x = self.linear(self.compiled(weight[0], x) if agnostic else self.compiled(weight, x, gather={0: species}))
        return x + sc if block.use_sc and sc is not None else x

    def example(self, draw: Draw) -> tuple[Any, ...]:
        x = draw.normal(NODES, self.channels, self.compiled.widths[1] // self.channels)
        return x, draw.normal(NODES, self.module.linear.irreps_out.dim), draw.one_hot(NODES, self.species)


class Cutoff(Replacement):
    summary, baked = "the same polynomial in fewer operations", ("p",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.p = int(module.p)

    def forward(self, x: Tensor) -> Tensor:
        return polynomial_cutoff(x / self.module.r_max, self.p)

    def example(self, draw: Draw) -> tuple[Any, ...]:
        return (draw.normal(32, 1).abs() * self.module.r_max,)


class RadialEmbedding(Replacement):
    summary, baked = "the sines, and one kernel for the rest of the basis", ("cutoff_fn.p",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        frequencies = expect(module.bessel_fn, "mace", "BesselBasis").bessel_weights
        self.basis = BesselMap(len(frequencies), int(expect(module.cutoff_fn, "mace", "PolynomialCutoff").p))
        if not getattr(module, "apply_cutoff", True):
            raise ValueError("it leaves the cutoff to the interactions")

    def forward(self, edge_lengths: Tensor, node_attrs: Tensor, edge_index: Tensor, atomic_numbers: Tensor) -> Any:
        block, basis, lengths = self.module, self.module.bessel_fn, edge_lengths
        if not getattr(block, "apply_cutoff", True):
            return NotImplemented
        if hasattr(block, "distance_transform"):
            lengths = block.distance_transform(lengths, node_attrs, edge_index, atomic_numbers)
        ratios = edge_lengths / block.cutoff_fn.r_max
        return self.basis(basis.prefactor[None], basis.bessel_weights, lengths, ratios), None

    def example(self, draw: Draw) -> tuple[Any, ...]:
        lengths = draw.normal(32, 1).abs() * self.module.cutoff_fn.r_max
        return lengths, draw.one_hot(NODES, 2), draw.index(NODES, 2, 32), draw.index(8, 2) + 1


REPLACEMENTS = {
    "ScaleShiftMACE": Model,
    **dict.fromkeys(["MACE", "AtomicDipolesMACE", "AtomicDielectricMACE", "EnergyDipolesMACE"], Scope),
    "RealAgnosticInteractionBlock": Interaction,
    "RealAgnosticDensityInteractionBlock": Interaction,
    "RealAgnosticResidualInteractionBlock": ResidualInteraction,
    "RealAgnosticDensityResidualInteractionBlock": ResidualInteraction,
    "RealAgnosticResidualNonLinearInteractionBlock": NonLinearInteraction,
    "InteractionBlock": Interaction,  # the base class, so that the report names all other blocks
    "EquivariantProductBasisBlock": ProductBasis,
    "PolynomialCutoff": Cutoff,
    "RadialEmbeddingBlock": RadialEmbedding,
}
