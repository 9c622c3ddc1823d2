"""A product with custom subscripts, as a descriptor and in plain einsum."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from bench.cases import Custom
from stp.descriptor import SegmentedTensorProduct


def coefficients(custom: Custom) -> list[np.ndarray]:
    """For each path, the same random array whenever it is drawn. About half of it is zero, but never all."""
    generator, arrays = np.random.default_rng(0), []
    for path in custom.paths:
        values = generator.normal(size=[custom.extents(path)[mode] for mode in custom.modes[-1]])
        arrays.append(values * (abs(values) >= np.median(abs(values))))
    return arrays


def descriptor_of(custom: Custom) -> SegmentedTensorProduct:
    product = SegmentedTensorProduct.from_subscripts(custom.subscripts.rstrip("+"))
    for operand, shapes in enumerate(custom.segments):
        product.add_segments(operand, shapes)
    for path, values in zip(custom.paths, coefficients(custom), strict=True):
        product.add_path(*path, c=values)
    return product


class PlainProduct(torch.nn.Module):
    """One einsum a path. Its coefficients have the default dtype."""

    def __init__(self, custom: Custom) -> None:
        super().__init__()
        self.custom = custom
        *inputs, output, own = custom.modes
        self.formula = "".join(f"...{modes}," for modes in inputs) + f"{own}->...{output}"
        for number, values in enumerate(coefficients(custom)):
            self.register_buffer(f"path_{number}", torch.tensor(values, dtype=torch.get_default_dtype()))

    def forward(self, *inputs: Tensor) -> Tensor:
        operands = [_segments(x, shapes) for x, shapes in zip(inputs, self.custom.segments[:-1], strict=True)]
        sums: dict[int, Tensor] = {}
        for (*sources, target), values in zip(self.custom.paths, self.buffers(), strict=True):
            factors = [segments[number] for segments, number in zip(operands, sources, strict=True)]
            term = torch.einsum(self.formula, *factors, values)
            sums[target] = sums[target] + term if target in sums else term
        return torch.cat([sums[target].reshape(len(inputs[-1]), -1) for target in sorted(sums)], dim=1)


def _segments(x: Tensor, shapes: tuple[tuple[int, ...], ...]) -> list[Tensor]:
    pieces = x.split([math.prod(shape) for shape in shapes], dim=-1)
    return [piece.reshape((*x.shape[:-1], *shape)) for piece, shape in zip(pieces, shapes, strict=True)]
