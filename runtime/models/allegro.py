"""Replacements for Allegro's layers.

Allegro's tensors are [rows, channels, components], written "ui" here. Between its layers ours are "iu".
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stp.descriptor import SegmentedTensorProduct
from stp.polynomial import Operation, SegmentedPolynomial
from stp.runtime.compiled import Compiled
from stp.runtime.indices import prepare_index
from stp.runtime.models.replacement import EDGES, NODES, Draw, Replacement, expect

Array = NDArray[np.float64]


def _product(subscripts: str, coefficients: Array, channels: int) -> SegmentedTensorProduct:
    product = SegmentedTensorProduct.from_subscripts(subscripts)
    product.add_path(*[None] * len(product.operands), c=coefficients, dims={"u": channels})
    return product


def _weighting(module: Any, components: int, output: str) -> Compiled:
    """output[u, i] = sum over r of weights[u, r] basis[i] spread[r, i], as a function of the basis and the weights."""
    expect(module, "allegro", "MakeWeightedChannels")
    spread = _array(module._rtoi) if module.weight_individual_irreps else np.full((1, components), module.alpha)
    return Compiled(_product(f"i,ur,{output}+ri", spread, module.multiplicity_out))


def _couplings(module: Any) -> Array:
    """A contracter's coefficients, with all four axes: the path, and the components of both inputs and the output."""
    found = _array(expect(module, "allegro", "Contracter").w3j)
    found = found.reshape(module.num_paths, module.base_dim1, -1, module.base_dim_out)
    return found * np.eye(module.base_dim1)[:, :, None] if module.w3j_is_ij_diagonal else found


def _contraction(module: Any, operands: str, components: int | None = None) -> SegmentedTensorProduct:
    """A contracter's product of its weights and its two inputs, or the first components of it."""
    weights = "up" if module.path_channel_coupling else "p"
    return _product(f"{weights},{operands}+pijk", _couplings(module)[..., :components], module.mul)


def _array(buffer: Tensor) -> Array:
    return buffer.detach().cpu().double().numpy()


class Channels(Replacement):
    summary = "one kernel"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        if not module.weight_individual_irreps:
            raise ValueError("it is one product already")
        self.compiled = _weighting(module, module._rtoi.shape[1], "ui")

    def forward(self, edge_attr: Tensor, weights: Tensor) -> Tensor:
        return self.compiled(edge_attr, weights).unflatten(1, (self.module.multiplicity_out, edge_attr.shape[1]))

    def example(self, draw: Draw) -> tuple[Any, ...]:
        return tuple(draw.normal(EDGES, width) for width in self.compiled.widths)


class Contracter(Replacement):
    """One product by itself, for when the layers are not computed together."""

    summary, baked = "one kernel, which gathers", ("w3j",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.compiled = Compiled(_contraction(module, "ui,uj,uk"))

    def forward(self, x1: Tensor, x2: Tensor, idxs: Tensor) -> Tensor:
        x1, x2 = (x.reshape(-1, width) for x, width in zip((x1, x2), self.compiled.widths[1:], strict=True))
        output = self.compiled(self.module.weights.flatten(), x1, x2, gather={2: idxs})
        return output.unflatten(1, (self.module.mul, self.module.base_dim_out))

    def example(self, draw: Draw) -> tuple[Any, ...]:
        _, first, second = self.compiled.widths
        return draw.normal(EDGES, first), draw.normal(NODES, second), draw.index(NODES, EDGES)


class Layers(Replacement):
    """An atom's environment is summed without a row for each edge. A product gives its scalars as an output apart."""

    summary, baked = "two kernels a layer, on one prepared index", ("w3j",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        expect(module.avg_num_neighbors_norm, "nequip", "AvgNumNeighborsNorm")
        self.environment = _weighting(module._env_weighter, module.tps[0].base_dim2, "iu")
        self.products = nn.ModuleList()
        for number, (contracter, scalars) in enumerate(zip(module.tps, module._n_scalar_outs, strict=True)):
            inputs = "iu,ju" if number else "ui,ju"
            parts = [_contraction(contracter, f"{inputs},uk", scalars)]
            parts += [_contraction(contracter, f"{inputs},ku")] if number + 1 < len(module.tps) else []
            sizes = [operand.size for operand in parts[0].operands[:-1]], [part.operands[-1].size for part in parts]
            operations = [Operation(part, (0, 1, 2), output) for output, part in enumerate(parts)]
            self.products.append(Compiled(SegmentedPolynomial(*sizes, operations)))

    def forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        module, width = self.module, self.module.num_scalar_features
        centres = prepare_index(data["edge_index"][0], data["pos" if "pos" in data else "atom_types"].shape[0])
        basis, x = data[module.tensor_basis_in_field], data[module.tensor_features_in_field].flatten(1)
        latent, kept = module.first_layer_env_embed_projection(data[module.scalar_in_field]), []
        for network, contracter, product in zip(module.latents, module.tps, self.products, strict=True):
            own, weights = latent.split([width, latent.shape[1] - width], 1)
            kept.append(own)
            data["node_features"] = self.environment(basis, weights, scatter=centres)
            data = module.avg_num_neighbors_norm(data)
            outputs = product(contracter.weights.flatten(), x, data["node_features"], gather={2: centres})
            scalars, x = outputs if isinstance(outputs, tuple) else (outputs, None)
            latent = network(torch.cat([*kept, scalars], 1))
        data["node_features"] = data["node_features"].unflatten(1, (basis.shape[1], -1)).mT.flatten(1)
        data[module.scalar_out_field] = torch.cat([*kept, latent], 1)
        return data

    def example(self, draw: Draw) -> tuple[Any, ...]:
        module, first = self.module, self.module.tps[0]
        data = {
            module.tensor_basis_in_field: draw.normal(EDGES, first.base_dim2),
            module.tensor_features_in_field: draw.normal(EDGES, first.mul, first.base_dim1),
            module.scalar_in_field: draw.normal(EDGES, module.irreps_in[module.scalar_in_field].dim),
        }
        return (data | {"edge_index": draw.index(NODES, 2, EDGES), "atom_types": draw.index(1, NODES)},)


REPLACEMENTS = {"Allegro_Module": Layers, "Contracter": Contracter, "MakeWeightedChannels": Channels}
