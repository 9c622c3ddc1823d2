"""The symmetric contraction, with weights of its own or with those of a MACE module."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stp.descriptors.contraction import STACKED, Contraction
from stp.descriptors.irreps import IrrepsLike
from stp.runtime.compiled import autocasting
from stp.runtime.indices import Index
from stp.runtime.layer import Arranged, Layer
from stp.runtime.species import aligned, check_table, count_species


class _ContractionLayer(Layer):
    """A contraction whose `weight` has a row for each species."""

    weight: Tensor

    def __init__(self, contraction: Contraction, species: int, backend: str) -> None:
        super().__init__(contraction.descriptor(), backend)
        self.irreps_in, self.irreps_out, self.degrees = contraction.source, contraction.target, contraction.degrees
        self.layout_in, self.layout_out = contraction.layout_in, contraction.layout_out
        self.species, self.weight_numel = species, len(contraction.basis) * contraction.channels
        self._stacked_shape = (contraction.channels, contraction.components)

    def forward(self, x: Tensor, species: Index, weight: Tensor | None = None) -> Tensor:
        """`species` picks a row of `weight`, by default the module's own, for each row of `x`."""
        operands, gather, leading = self._arranged(x, species, weight)
        output = self._run(*operands, gather=gather)
        return output if leading is None else output.reshape(*leading, output.shape[-1])

    def operands(self, *arguments: Any, **named: Any) -> tuple[Tensor, ...]:
        return self._arranged(*arguments, **named)[0]

    def _arranged(self, x: Tensor, species: Index, weight: Tensor | None = None) -> Arranged:  # type: ignore[override]
        if self.layout_in == STACKED and isinstance(x, Tensor):
            if x.shape[-2:] != self._stacked_shape:
                raise ValueError(
                    f"x has shape {tuple(x.shape)}, but {self.irreps_in} in the layout 'stacked' "
                    f"needs {self._stacked_shape} as its last axes"
                )
            x = x.flatten(-2)
        x, index, leading = aligned(x, species)
        weight = self.weight if weight is None else weight
        check_table("weight", weight, (self.species, self.weight_numel))
        return (weight, x), {0: index}, leading

    def extra_repr(self) -> str:
        return (
            f"{self.irreps_in} -> {self.irreps_out} | degrees {', '.join(map(str, self.degrees))} | "
            f"{self.weight_numel} weights for each of {self.species} species"
        )


class SymmetricContraction(_ContractionLayer):
    """output[n, u] = sum over b of weight[species[n], b, u] P_b(x[n, u]), for a basis P of the equivariant polynomials.

    They have the degrees 1 to `degree`, or those in a list. With standard normal inputs, a new layer's output has a
    mean square of one.

    >>> SymmetricContraction("8x0e+8x1o", "8x0e", degree=2, species=5).weight.shape
    torch.Size([5, 24])
    """

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike,
        degree: int | Iterable[int],
        species: int,
        *,
        backend: str = "auto",
        layout: str = "mul_ir",
        layout_in: str | None = None,
        layout_out: str | None = None,
    ) -> None:
        species = count_species(species)
        super().__init__(Contraction.of(irreps_in, irreps_out, degree, layout, layout_in, layout_out), species, backend)
        self.weight = nn.Parameter(torch.randn(species, self.weight_numel))

    @staticmethod
    def from_mace(
        module: Any, *, backend: str = "auto", layout_in: str = STACKED, layout_out: str = "mul_ir"
    ) -> MaceContraction:
        """The equal of MACE's `SymmetricContraction`, with its parameters. It takes an index, not a one-hot."""
        return MaceContraction(module, backend, layout_in, layout_out)


class MaceContraction(_ContractionLayer):
    """Holds the tensors of a MACE module under their own names, and maps its redundant weights to the minimal ones."""

    projection: Tensor

    def __init__(self, module: Any, backend: str, layout_in: str, layout_out: str) -> None:
        try:
            irreps = module.irreps_in, module.irreps_out
            parts = list(module.contractions)
            degree, species = max(part.correlation for part in parts), len(parts[0].weights_max)
        except (AttributeError, TypeError, ValueError) as error:
            raise TypeError(f"expected MACE's SymmetricContraction, but got a {type(module).__name__}") from error
        contraction = Contraction.of(*irreps, degree, "mul_ir", layout_in, layout_out)
        if len(parts) != len(contraction.target):
            raise ValueError(f"'{contraction.target}' needs a contraction for each block, but there are {len(parts)}")
        super().__init__(contraction, species, backend)
        self.contractions = nn.ModuleList(map(_tensors_of, parts))
        # For each output block, where the weights of each degree are, from the highest down.
        self._tables = [
            [(part, "weights_max"), *((part.weights, str(n)) for n in range(original.correlation - 1))]
            for part, original in zip(self.contractions, parts, strict=True)
        ]
        self.register_buffer("projection", None, persistent=False)
        self._project()
        self.register_load_state_dict_post_hook(MaceContraction._project)
        self.train(module.training)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weights of the equal `SymmetricContraction`."""
        tables = [getattr(owner, name) for tables in self._tables for owner, name in tables]
        return minimal_weights(self.projection, tables)

    def _project(self, *_: Any) -> None:
        """Read U, also after loading: its signs depend on the version of e3nn that made it."""
        contraction = Contraction.of(self.irreps_in, self.irreps_out, self.degrees, "mul_ir", None, None)
        columns = []
        for output, tables in enumerate(self._tables):
            for degree, (owner, table) in zip(range(len(tables), 0, -1), tables, strict=True):
                name, weights = f"contractions.{output}.U_matrix_{degree}", getattr(owner, table)
                u = self.get_buffer(name).detach().cpu().double().numpy()
                shape = (self.irreps_out[output].ir.dim, *[contraction.components] * degree, weights.shape[1])
                if u.shape != shape and (1, *u.shape) != shape:
                    raise ValueError(f"{name} has shape {u.shape}, but the irreps and weights need {shape}")
                columns.append(contraction.coordinates(np.moveaxis(u.reshape(shape), 0, -2), output, name))
        self.projection = torch.from_numpy(np.concatenate(columns, axis=1)).to(weights)


def minimal_weights(projection: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """One row for each species, from MACE's redundant tables. Autocast does not lower its precision."""
    with torch.autocast(projection.device.type, enabled=False) if autocasting(projection) else nullcontext():
        redundant = torch.cat(list(tables), 1)
        return torch.bmm(projection.expand(redundant.shape[0], -1, -1), redundant).flatten(1)


def _tensors_of(module: nn.Module) -> nn.Module:
    """A plain module with the same parameters and buffers under the same names, and none of the code."""
    holder = nn.Module()
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        holder.register_parameter(name, parameter)
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        holder.register_buffer(name, buffer)
    for name, child in module.named_children():
        if child.state_dict() or isinstance(child, nn.ParameterList):
            holder.add_module(name, _tensors_of(child))
    return holder
