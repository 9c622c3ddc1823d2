"""Replacements for SevenNet, which is one flat sequence of modules that edit a dict.

Six modules in a row make a layer. All layers are computed together, with the features in `ir_mul` from the first to the
last. Nothing can see that: a hook on any of these modules hands the call back to the plain sequence.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stp.descriptors.irreps import Irreps
from stp.runtime.models.bessel import BesselMap
from stp.runtime.models.gate import GateMap
from stp.runtime.models.pieces import (
    IR_MUL,
    MUL_IR,
    LinearMap,
    LinearSum,
    Network,
    SpeciesMap,
    convolution,
    polynomial_cutoff,
)
from stp.runtime.models.replacement import EDGES, NODES, Draw, Replacement, expect, is_a
from stp.runtime.models.scope import Scope, graph_of, species_of

FEATURES, SPECIES, INDEX, HARMONICS, RADIAL = "x", "node_attr", "edge_index", "edge_attr", "edge_embedding"
VECTORS, LENGTHS = "edge_vec", "edge_length"
LAYER = 6  # modules
SMALLEST_VOLUME = 1e-3  # SevenNet's, for structures without a cell


class Convolution(Replacement):
    """One module by itself, for when the layers are not computed together."""

    summary = "fused convolution with its radial layer"

    def __init__(self, module: Any, layout: str = MUL_IR) -> None:
        super().__init__(expect(module, "sevenn", "IrrepsConvolution"))
        _refuse_parallel(module)
        keys = module.key_x, module.key_edge_idx, module.key_filter, module.key_weight_input
        if keys != (FEATURES, INDEX, HARMONICS, RADIAL):
            raise ValueError(f"a convolution reads {', '.join(keys)}, which are not the usual keys")
        self.radial, self.convolution = Network(module.weight_nn), convolution(module.convolution, layout, layout)

    def forward(self, data: Any) -> Any:
        data[FEATURES] = self.compute(data, data[FEATURES])
        return data

    def compute(self, data: Any, x: Tensor) -> Tensor:
        graph = graph_of(data[INDEX], x.shape[0], senders=1)
        return self.convolution(x, data[HARMONICS], self.radial.split(data[RADIAL], self.module.denominator), graph)

    def example(self, draw: Draw) -> tuple[Any, ...]:
        product = self.module.convolution
        data = {
            FEATURES: draw.normal(NODES, product.irreps_in1.dim),
            INDEX: draw.index(NODES, 2, EDGES),
            HARMONICS: draw.normal(EDGES, product.irreps_in2.dim),
            RADIAL: draw.normal(EDGES, self.module.weight_nn.hs[0]) / 4,  # more can overflow in deep models
        }
        return (data,)


def _refuse_parallel(*modules: nn.Module) -> None:
    if any(getattr(module, "is_parallel", False) for module in modules):
        raise ValueError("it is a part of a parallel model, which LAMMPS runs as TorchScript")


def _linear(module: Any, layout_in: str, blocks: Any) -> LinearMap:
    modalities = expect(module, "sevenn", "IrrepsLinear").num_modalities
    written = Irreps(blocks) + Irreps(f"{modalities}x0e") if modalities > 1 else blocks
    return LinearMap(module.linear, layout_in, IR_MUL, written)


def _with_modality(module: Any, data: Any, x: Tensor) -> Tensor:
    """The input of a linear layer. A multi-modal one appends scalars, which are the same in any layout."""
    if module.num_modalities <= 1:
        return x
    data[FEATURES] = x
    return module._patch_modal_to_data(data)[FEATURES]


class _Layer(nn.Module):
    def __init__(self, modules: Sequence[Any], layout_in: str, layout_out: str) -> None:
        super().__init__()
        intro, up, middle, down, outro, gate = modules
        self.linears = up, down
        self.middle = Convolution(middle, IR_MUL)
        self.up = _linear(up, layout_in, middle.convolution.irreps_in1)
        self.gate = GateMap(expect(gate, "sevenn", "EquivariantGate").gate, IR_MUL, layout_out)
        self.down: LinearMap | LinearSum
        after = _linear(down, IR_MUL, middle.convolution.irreps_out)
        if is_a(intro, "sevenn", "SelfConnectionIntro") and intro.key_operand == SPECIES:
            self.down, self.skip = after, SpeciesMap(intro.fc_tensor_product, layout_in, IR_MUL)
        else:
            skip = expect(intro, "sevenn", "SelfConnectionLinearIntro").linear
            self.down = LinearSum(after, LinearMap(skip, layout_in, IR_MUL))
        keys = {intro.key_x, expect(outro, "sevenn", "SelfConnectionOutro").key_x, gate.key_x}
        if keys | {up.key_input, up.key_output, down.key_input, down.key_output} != {FEATURES}:
            raise ValueError(f"a layer keeps its features under another key than {FEATURES!r}")

    def forward(self, data: Any, x: Tensor, species: Any) -> Tensor:
        up, down = self.linears
        message = self.middle.compute(data, self.up.forward(_with_modality(up, data, x)))
        message = _with_modality(down, data, message)
        if isinstance(self.down, LinearSum):
            return self.gate.forward(self.down.forward(message, x))
        return self.gate.forward(self.down.forward(message) + self.skip.forward(x, species))


class _Layers(Replacement):
    """Stands in for a sequence of the layers' modules, which is no part of the model."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__(nn.Sequential(*modules))
        starts = range(0, len(modules), LAYER)
        layouts = [MUL_IR, *[IR_MUL] * (len(starts) - 1), MUL_IR]
        self.layers: Any = nn.ModuleList(
            _Layer(modules[start : start + LAYER], *layouts[n : n + 2]) for n, start in enumerate(starts)
        )
        self.species = max((part.species for part in self.modules() if isinstance(part, SpeciesMap)), default=0)

    def forward(self, data: Any) -> Any:
        species = species_of(data[SPECIES]) if self.species else None
        if self.species and species is None:
            return NotImplemented
        x = data[FEATURES]
        for layer in self.layers:
            x = layer.forward(data, x, species)
        data[FEATURES] = x
        return data

    def example(self, draw: Draw) -> tuple[Any, ...]:
        (data,) = self.layers[0].middle.example(draw)
        data |= {SPECIES: draw.one_hot(NODES, self.species or 1), "batch": draw.index(1, NODES)}
        for module in self.module:
            if getattr(module, "num_modalities", 0) > 1:
                data[module.key_modal_attr] = draw.one_hot(1, module.num_modalities)
        return (data,)


class Model(Scope):
    """The modules before and after the layers are called as ever, so they may be added, exchanged or hooked."""

    baked = Replacement.baked

    def __init__(self, module: Any) -> None:
        modules = list(expect(module, "sevenn", "AtomGraphSequential"))
        middles = [n for n, child in enumerate(modules) if hasattr(child, "weight_nn")]
        super().__init__(module)
        _refuse_parallel(*modules)
        if not middles or middles != list(range(max(middles[0], 2), len(modules) - 3, LAYER))[: len(middles)]:
            raise ValueError("its layers are not the usual six modules in a row")
        self.layers = _Layers(modules[middles[0] - 2 : middles[-1] + 4])
        self.summary = f"{len(middles)} layers computed together, on one prepared graph"

    def _around(self) -> tuple[list[nn.Module], list[nn.Module]] | None:
        """The modules before and after the layers, if these are still in place."""
        modules, own = list(self.module), list(self.layers.module)
        start = modules.index(own[0]) if own[0] in modules else 0
        stop = start + len(own)
        return (modules[:start], modules[stop:]) if modules[start:stop] == own else None

    def in_charge(self) -> bool:
        return self.layers.in_charge() and self._around() is not None

    def check(self) -> None:
        self.layers.check()

    def steps(self) -> list[Any]:
        """The modules, with one call in the place of the layers."""
        before, after = self._around() or ((), ())
        return [*before, self.layers.run, *after]

    def within(self, input: Any) -> Any:
        data = self.module._preprocess(input)
        for step in self.steps():
            data = step(data)
        return data


class _Cutoff(Replacement):
    summary = "the same function in fewer operations, and zero beyond the cutoff"

    def example(self, draw: Draw) -> tuple[Any, ...]:
        return (draw.normal(32).sigmoid() ** 0.25 * self.radius(),)

    def radius(self) -> float:
        return self.module.cutoff_length


class PolynomialCutoff(_Cutoff):
    def forward(self, r: Tensor) -> Tensor:
        return polynomial_cutoff(r / self.radius(), self.module.p)


class XPLORCutoff(_Cutoff):
    def radius(self) -> float:
        return self.module.r_cut

    def forward(self, r: Tensor) -> Tensor:
        """A smooth step in the square of the length."""
        outer, span = self.radius() ** 2, self.radius() ** 2 - self.module.r_on**2
        step = nn.functional.hardtanh(torch.rsub(r * r, outer / span, alpha=1 / span), 0.0, 1.0)
        return step * step * torch.rsub(step, 3, alpha=2)


class EdgeEmbedding(Replacement):
    summary = "the sines, and one kernel for the rest of the basis"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        frequencies = expect(module.basis_function, "sevenn", "BesselBasis").coeffs
        cutoff = module.cutoff_function
        whole = is_a(cutoff, "sevenn", "PolynomialCutoff") and cutoff.p % 1 == 0
        self.basis = BesselMap(len(frequencies), int(cutoff.p) if whole else None)

    def forward(self, data: Any) -> Any:
        basis, cutoff, vectors = self.module.basis_function, self.module.cutoff_function, data[VECTORS]
        data[LENGTHS] = lengths = torch.linalg.vector_norm(vectors, dim=-1)
        u = cutoff(lengths) if self.basis.p is None else lengths / cutoff.cutoff_length
        data[RADIAL] = self.basis(lengths.new_full([1], basis.prefactor), basis.coeffs, lengths[:, None], u[:, None])
        data[HARMONICS] = self.module.spherical(vectors)
        return data

    def example(self, draw: Draw) -> tuple[Any, ...]:
        radius = 2 / self.module.basis_function.prefactor
        return ({VECTORS: draw.normal(32, 3).tanh() * radius / 3**0.5},)


class Forces(Replacement):
    """It takes the numbers of atoms and structures from shapes, where the original reads them from the device."""

    summary, differentiates = "the same sums in fewer operations, without waiting for the device", True

    def forward(self, data: Any) -> Any:
        module = self.module
        vectors, energy, (first, second) = data[module.key_edge], data[module.key_energy], data[module.key_edge_idx]
        (slopes,) = torch.autograd.grad(energy.sum(), vectors, create_graph=module.training, allow_unused=True)
        if slopes is None:
            return data
        atoms = data[FEATURES].shape[0]
        forces = slopes.new_zeros(atoms, 3).index_add_(0, first, slopes)
        data[module.key_force] = forces.index_add_(0, second, slopes, alpha=-1)
        # In the order xx, yy, zz, xy, yz, zx.
        pairs = torch.cat([vectors * slopes, vectors * slopes.roll(-1, 1)], 1)
        virial = pairs.new_zeros(atoms, 6).index_add_(0, second, pairs, alpha=-1)
        if module.use_atomic_virial:
            data[module.key_atomic_virial] = virial
        if module._is_batch_data:
            virial = virial.new_zeros(energy.shape[0], 6).index_add_(0, data["batch"], virial)
        else:
            virial = virial.sum(0)
        data[module.key_stress] = virial / data[module.key_cell_volume].clamp(min=SMALLEST_VOLUME).unsqueeze(-1)
        return data

    def example(self, draw: Draw) -> tuple[Any, ...]:
        module, shape = self.module, [1] * self.module._is_batch_data
        vectors = draw.normal(EDGES, 3).requires_grad_()
        energy = vectors.sin().sum().view(shape)
        data = {FEATURES: draw.normal(NODES, 1), "num_atoms": torch.tensor(NODES), "batch": draw.index(1, NODES)}
        data |= {module.key_edge: vectors, module.key_energy: energy, module.key_edge_idx: draw.index(NODES, 2, EDGES)}
        return (data | {module.key_cell_volume: draw.normal(*shape).exp()},)


REPLACEMENTS = {
    "AtomGraphSequential": Model,
    "EdgeEmbedding": EdgeEmbedding,
    "ForceStressOutputFromEdge": Forces,
    "IrrepsConvolution": Convolution,
    "PolynomialCutoff": PolynomialCutoff,
    "XPLORCutoff": XPLORCutoff,
}
