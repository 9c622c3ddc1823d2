"""Replacements for NequIP's layers. Features are in `ir_mul` from a layer's first linear map to its gate."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stp.runtime.from_e3nn import weightless
from stp.runtime.models.gate import GateMap
from stp.runtime.models.pieces import IR_MUL, MUL_IR, LinearMap, convolution
from stp.runtime.models.replacement import EDGES, NODES, Draw, Replacement, expect
from stp.runtime.models.scope import Scope, graph_of

FEATURES = "node_features"


class Interaction(Replacement):
    summary = "fused convolution with its radial layer"

    def __init__(self, module: Any, layout_out: str = MUL_IR) -> None:
        super().__init__(expect(module, "nequip", "InteractionBlock"))
        product = expect(module.tp_scatter, "nequip", "TensorProductScatter").tp
        expect(module.ghost_exchange, "nequip", "NoOpGhostExchangeModule")
        expect(module.avg_num_neighbors_norm, "nequip", "AvgNumNeighborsNorm")
        layers = expect(expect(module.edge_mlp, "nequip", "ScalarMLPFunction").mlp, "torch", "Sequential")
        expect(layers[-1], "nequip", "ScalarLinearLayer")
        self.up, self.convolution = LinearMap(module.linear_1, MUL_IR, IR_MUL), convolution(product)
        self.down = LinearMap(module.linear_2, IR_MUL, layout_out, product.irreps_out)
        self.skip = None if module.sc is None else weightless(module.sc, layout_out=layout_out)

    def forward(self, data: dict[str, Tensor]) -> Any:
        if "lmp_mliap_data" in data:  # LAMMPS has ghost atoms, which the block cuts off
            return NotImplemented
        block, x = self.module, data[FEATURES]
        data[FEATURES] = self.up.forward(x)
        data = block.avg_num_neighbors_norm(data)
        *layers, last = block.edge_mlp.mlp
        hidden = data["edge_embedding"]
        for layer in layers:
            hidden = layer(hidden)
        radial, graph = (hidden, last.weight * last.alpha, last.bias), graph_of(data["edge_index"], x.shape[0], 1)
        message = self.down.forward(self.convolution(data[FEATURES], data["edge_attrs"], radial, graph))
        data[FEATURES] = message if self.skip is None else message + self.skip(x, data["node_attrs"], block.sc.weight)
        return data

    def example(self, draw: Draw) -> tuple[Any, ...]:
        rows = {FEATURES: NODES, "node_attrs": NODES, "edge_attrs": EDGES, "edge_embedding": EDGES}
        data = {key: draw.normal(count, self.module.irreps_in[key].dim) for key, count in rows.items()}
        return (data | {"edge_index": draw.index(NODES, 2, EDGES), "atom_types": draw.index(1, NODES)},)


class Layer(Replacement):
    summary = "fused convolution with its radial layer, and the gate"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.gate = GateMap(module.equivariant_nonlin, IR_MUL, MUL_IR)
        self.interaction = Interaction(module.conv, IR_MUL)

    def forward(self, data: dict[str, Tensor]) -> Any:
        before = data[FEATURES]
        if (data := self.interaction.forward(data)) is not NotImplemented:
            x = self.gate.forward(data[FEATURES])
            data[FEATURES] = before + x if self.module.resnet else x
        return data

    def example(self, draw: Draw) -> tuple[Any, ...]:
        return self.interaction.example(draw)


REPLACEMENTS = {"ConvNetLayer": Layer, "InteractionBlock": Interaction, "SequentialGraphNetwork": Scope}
