"""The equivariant linear layer, with e3nn's arguments and flat weight order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stp.descriptors.assembly import choose_layouts
from stp.descriptors.irreps import Irreps, IrrepsLike
from stp.descriptors.linear_maps import BIAS, count_copies, describe_linear, linear_instructions
from stp.runtime.indices import Index, RowIndex
from stp.runtime.layer import Arranged, WeightedLayer, check_features, shares
from stp.runtime.species import aligned, check_table, count_species


class Linear(WeightedLayer):
    """output[w] = sum over u of weight[u, w] x[u] + bias[w], between blocks of one irrep.

    With `f_in` and `f_out` it maps [..., f_in, irreps_in.dim] to [..., f_out, irreps_out.dim]. With `species` it has
    that many rows of weights and biases, and each call takes an index that picks one for each row of `x`.

    >>> Linear("4x0e+16x1o", "8x0e+8x1o").weight_numel
    160
    """

    bias: Tensor

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike,
        *,
        f_in: int | None = None,
        f_out: int | None = None,
        internal_weights: bool | None = None,
        shared_weights: bool | None = None,
        instructions: Iterable[Sequence[int]] | None = None,
        biases: bool | Iterable[bool] | None = False,
        path_normalization: str = "element",
        _optimize_einsums: bool | None = None,
        species: int | None = None,
        backend: str = "auto",
        layout: str = "mul_ir",
        layout_in: str | None = None,
        layout_out: str | None = None,
    ) -> None:
        species = None if species is None else count_species(species)
        if species and not shares(shared_weights):
            raise ValueError("the rows of a species share its weights, so species needs shared_weights=True")
        source, target, copies = Irreps(irreps_in), Irreps(irreps_out), count_copies(f_in, f_out)
        normalized = linear_instructions(source, target, instructions, biases, path_normalization, copies[0])
        layouts = choose_layouts(layout, layout_in=layout_in, layout_out=layout_out)
        internal = shares(shared_weights) if internal_weights is None else internal_weights
        super().__init__(
            describe_linear(source, target, normalized, copies, layouts), backend, internal, shared_weights
        )
        self.irreps_in, self.irreps_out, self.instructions = source, target, normalized
        self.layout_in, self.layout_out = layouts
        self.f_in, self.f_out, self.species = f_in, f_out, species
        self.weight_numel = sum(math.prod(ins.path_shape) for ins in normalized if ins.i_in != BIAS)
        self.bias_numel = sum(math.prod(ins.path_shape) for ins in normalized if ins.i_in == BIAS)
        self._axes = () if f_in is None else copies
        rows = () if species is None else (species,)
        self._weight_shape = (*rows, *self._axes, self.weight_numel)
        self._bias_shape = (*rows, *self._axes[1:], self.bias_numel)
        self._add_parameter("weight", torch.randn, self._weight_shape)
        self._add_parameter("bias", torch.zeros, self._bias_shape)
        self._add_output_mask(target, (ins.i_out for ins in normalized if all(ins.path_shape)))

    def forward(
        self, features: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, species: Index | None = None
    ) -> Tensor:
        """The index `species` may also come second, in the place of `weight`."""
        operands, gather, leading = self._arranged(features, weight, bias, species)
        output = self._run(*operands, gather=gather)
        if leading is not None:
            output = output.reshape(*leading, output.shape[-1])
        return output.unflatten(-1, (self.f_out, -1 if output.shape[-1] else 0)) if self._axes else output

    def operands(self, *arguments: Any, **named: Any) -> tuple[Tensor, ...]:
        return self._arranged(*arguments, **named)[0]

    def _arranged(  # type: ignore[override]
        self, features: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, species: Index | None = None
    ) -> Arranged:
        if self.species is None:
            if species is not None:
                raise ValueError("the call has a species index, but the layer was built without species")
            return self._flat_operands(_flat("x", features, self._axes[:1]), weight, bias), None, None
        if species is None and _is_index(weight):
            species, weight = weight, None
        if species is None:
            raise ValueError(f"species is missing: each call needs an index of integers from 0 to {self.species - 1}")
        x, index, leading = aligned(_flat("x", features, self._axes[:1]), species)
        gather = {position: index for position, name in enumerate(self.compiled.names) if name != "x"}
        return self._flat_operands(x, weight, bias), gather, leading

    def _flat_operands(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, ...]:
        weight, bias = self._weights(weight), self._resolve("bias", bias, self.bias_numel)
        if self.species is not None:
            check_table("weight", weight, self._weight_shape)
            check_table("bias", bias, self._bias_shape)
        found = [x]
        if weight is not None:
            found.insert(0, _flat("weight", weight, self._axes))
            if self.species is None:
                self._check_shared("weight", found[0])
        if bias is not None:
            found.append(_flat("bias", bias, self._axes[1:]))
        return tuple(found)

    def extra_repr(self) -> str:
        each = "" if self.species is None else f" for each of {self.species} species"
        return f"{self.irreps_in} -> {self.irreps_out} | {self.weight_numel} weights{each}"

    def _weights(self, weight: Tensor | None) -> Tensor | None:
        return self._resolve("weight", weight, self.weight_numel)

    def _weighted_instructions(self) -> list[int]:
        return [number for number, ins in enumerate(self.instructions) if ins.i_in != BIAS]


def _is_index(given: object) -> bool:
    return isinstance(given, RowIndex) or (isinstance(given, Tensor) and not given.is_floating_point())


def _flat(name: str, tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Join the axes that `f_in` and `f_out` add to the last one."""
    if not axes:
        return tensor
    if not isinstance(tensor, Tensor) or tuple(tensor.shape[-len(axes) - 1 : -1]) != axes:
        check_features(name, tensor)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but f_in and f_out need {axes} before its last axis")
    return tensor.flatten(-len(axes) - 1)
