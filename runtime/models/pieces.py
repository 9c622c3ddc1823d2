"""The parts that adapters are made of. Each computes what one of e3nn's modules does, with that module's weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stp.descriptors.irreps import Irreps, IrrepsLike
from stp.descriptors.linear_maps import BIAS, LinearInstruction, describe_linear
from stp.polynomial import Operation, SegmentedPolynomial, as_polynomial
from stp.runtime.compiled import Compiled
from stp.runtime.convolution import Convolution
from stp.runtime.from_e3nn import weightless
from stp.runtime.indices import RowIndex
from stp.runtime.models.replacement import Reader, expect, is_a, is_plain
from stp.runtime.models.silu import silu

MUL_IR, IR_MUL = "mul_ir", "ir_mul"


class LinearMap(Reader):
    """An e3nn `Linear` that has its own weights, in any layouts.

    In `ir_mul` it matters where blocks end. `blocks` are the input's as they were written, if the module joins some.
    """

    def __init__(
        self, module: Any, layout_in: str = MUL_IR, layout_out: str = MUL_IR, blocks: IrrepsLike | None = None
    ) -> None:
        super().__init__(expect(module, "e3nn", "Linear"))
        if not self.suits(module):
            raise ValueError("a Linear in it has no flat weights of its own")
        source, target = Irreps(module.irreps_in), Irreps(module.irreps_out)
        written = source if blocks is None else Irreps(blocks)
        parts = _parts(source, written)
        instructions = []
        for i, k, shape, factor in module.instructions:
            shapes = [(BIAS, shape)] if i == BIAS else [(n, (written[n].mul, shape[1])) for n in parts[i]]
            instructions += [LinearInstruction(n, k, tuple(part), factor) for n, part in shapes]
        self.arguments = written, target, instructions, (1, 1), (layout_in, layout_out)
        first, *others = instructions
        # One matrix between scalars is quicker for torch to launch, and needs no compiling.
        if not others and target.dim == first.path_shape[1] and target[first.i_out].ir.dim == 1:
            self.compiled, self.matrix, self.width = None, first, written.dim
            self.columns = written.slices()[first.i_in]
        else:
            self.compiled = Compiled(describe_linear(*self.arguments))

    @staticmethod
    def suits(module: Any) -> bool:
        return bool(module.internal_weights and module.weight_numel and module.weight.dim() == 1)

    def operands(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.module.weight, x, *([self.module.bias] if self.module.bias_numel else [])

    def forward(self, x: Tensor) -> Tensor:
        module = self.module
        if self.compiled is not None:
            return self.compiled(*self.operands(x))
        if x.shape[-1] != self.width:
            raise ValueError(f"x has {x.shape[-1]} columns, but {module.irreps_in} needs {self.width}")
        x = x if self.matrix.path_shape[0] == self.width else x[..., self.columns]
        return x @ (module.weight.view(self.matrix.path_shape) * self.matrix.path_weight)


class LinearSum(nn.Module):
    """The sum of two linear maps of different inputs, as one kernel."""

    def __init__(self, first: LinearMap, second: LinearMap) -> None:
        super().__init__()
        self.maps = first, second
        a, b = (as_polynomial(describe_linear(*part.arguments)) for part in self.maps)
        later = [Operation(product, tuple(n + len(a.inputs) for n in read), 0) for product, read, _ in b.operations]
        self.compiled = Compiled(SegmentedPolynomial([*a.inputs, *b.inputs], a.outputs, [*a.operations, *later]))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.compiled(*self.maps[0].operands(x), *self.maps[1].operands(y))


def _parts(joined: Irreps, written: Irreps) -> list[list[int]]:
    """For each joined block, the numbers of the written ones that make it up."""
    parts = [
        [n for n, part in enumerate(written.slices()) if whole.start <= part.start < part.stop <= whole.stop]
        for whole in joined.slices()
    ]
    if joined.simplify() != written.simplify() or sum(map(len, parts)) != sum(mul > 0 for mul, _ in written):
        raise ValueError(f"a Linear in it takes {joined}, but is given {written}")
    return parts


class SpeciesMap(Reader):
    """An e3nn fully connected product with a one-hot vector, as a linear layer that an index picks."""

    def __init__(self, module: Any, layout_in: str = MUL_IR, layout_out: str = MUL_IR) -> None:
        super().__init__(expect(module, "e3nn", "TensorProduct"))
        source, target, self.species = Irreps(module.irreps_in1), Irreps(module.irreps_out), module.irreps_in2.dim
        plain = all(ins.connection_mode == "uvw" and ins.path_shape[1] == self.species for ins in module.instructions)
        if not (plain and module.internal_weights and module.weight_numel):
            raise ValueError("its product with the species is not fully connected to one block of scalars")
        # The coefficients that couple an irrep with a scalar are the identity, scaled to a norm of one.
        instructions = [
            LinearInstruction(i, k, (u, w), factor / math.sqrt(target[k].ir.dim))
            for i, _, k, _, _, factor, (u, _, w) in module.instructions
        ]
        self.compiled = Compiled(describe_linear(source, target, instructions, (1, 1), (layout_in, layout_out)))
        # The weights are [u, species, w] for each path. Neighbours of one width are transposed together.
        runs = itertools.groupby((ins.path_shape for ins in instructions), key=lambda shape: shape[1])
        self.shapes = [(sum(u for u, _ in run), self.species, w) for w, run in runs]

    def forward(self, x: Tensor, species: RowIndex) -> Tensor:
        weight = self.module.weight
        table = self._table(weight)
        if not (self.module.training and weight.requires_grad and is_plain(weight, x)):
            return self.compiled(table, x, gather={0: species})
        # With many species, the table outweighs a small batch's features. So it is made again for the derivatives.
        mark = id(table)

        def pack(saved: Tensor) -> tuple[Tensor, int]:
            kept = weight if id(saved) == mark else saved
            return kept, kept._version

        def unpack(packed: tuple[Tensor, int]) -> Tensor:
            kept, version = packed
            if kept._version != version:  # torch checks this only for what it saves itself
                name = "weight" if kept is weight else "input"
                raise RuntimeError(f"the {name} of a product with the species was changed in place before its gradient")
            return self._table(weight.detach()) if kept is weight else kept

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return self.compiled(table, x, gather={0: species})

    def _table(self, weight: Tensor) -> Tensor:
        parts = split(weight, [math.prod(shape) for shape in self.shapes])
        tables = [part.view(shape).transpose(0, 1).flatten(1) for part, shape in zip(parts, self.shapes, strict=True)]
        return tables[0] if len(tables) == 1 else torch.cat(tables, 1)


def split(x: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """Along the last axis. The derivative of torch's copies even a single part."""
    return [x] if widths == [x.shape[-1]] else x.split(widths, -1)


def convolution(product: Any, layout_in: str = IR_MUL, layout_out: str = IR_MUL) -> Convolution:
    """The fused convolution of an e3nn product that takes weights for each edge."""
    if expect(product, "e3nn", "TensorProduct").shared_weights:
        raise ValueError("its product does not take weights for each edge")
    return Convolution(weightless(product, layout_in1=layout_in, layout_out=layout_out))


class Network(Reader):
    """An e3nn `FullyConnectedNet`, with every constant moved into the next matrix, which is small."""

    def __init__(self, module: Any) -> None:
        super().__init__(expect(module, "e3nn", "FullyConnectedNet"))
        self.steps: list[tuple[Any, float, Callable[[Tensor], Tensor] | None]] = []
        self.owed = 1.0
        for layer in module:
            function, constant = unscaled(expect(layer, "e3nn", "_Layer").act)
            factor, self.owed = self.owed / math.sqrt(layer.h_in * layer.var_in), constant * math.sqrt(layer.var_out)
            if function is None:
                factor, self.owed = factor * self.owed, 1.0
            self.steps.append((layer, factor, function))

    def split(self, x: Tensor, divisor: float | Tensor = 1) -> tuple[Tensor, Tensor]:
        """The two factors of the last matrix product over `divisor`, as a convolution takes them."""
        for layer, factor, function in self.steps[:-1]:
            weight = layer.weight
            x = x @ (weight * factor)
            if function is nn.functional.silu and layer.training and weight.requires_grad:
                function = silu
            x = x if function is None else function(x)
        layer, factor, _ = self.steps[-1]
        return x, layer.weight * factor / divisor if isinstance(divisor, Tensor) else layer.weight * (factor / divisor)

    def forward(self, x: Tensor) -> Tensor:
        x, function = torch.matmul(*self.split(x)), self.steps[-1][2]
        return x if function is None else function(x) * self.owed


def unscaled(activation: Any) -> tuple[Callable[[Tensor], Tensor] | None, float]:
    """An activation as a function and the constant that e3nn multiplies it by."""
    if is_a(activation, "e3nn", "normalize2mom"):
        return activation.f, 1.0 if activation._is_id else activation.cst
    return activation, 1.0


def polynomial_cutoff(ratio: Tensor, p: float) -> Tensor:
    """The envelope of Gasteiger et al. at lengths over the cutoff radius. From 1 on it is exactly zero."""
    u = nn.functional.hardtanh(ratio, 0.0, 1.0)  # a clamp whose derivative is one kernel
    rest = 1 - u
    return 1 - u**p * (1 + rest * torch.rsub(u, p * (p + 3) / 2, alpha=p * (p + 1) / 2))


class Constant:
    """A tensor that is copied once to each device and dtype that asks for it, always from its first precision."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.detach().cpu()
        self.copies: dict[Sequence[Any], Tensor] = {}

    def like(self, other: Tensor) -> Tensor:
        key = other.device, other.dtype
        if key in self.copies:
            return self.copies[key]
        if not is_plain(other):
            return self.values.to(other)
        with torch.inference_mode(False):
            return self.copies.setdefault(key, self.values.to(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.values,)
