"""Rotation of irreps by angles, as a torch module."""

from __future__ import annotations

from numbers import Real

import torch
from torch import Tensor

from stp.descriptors.irreps import Irreps, IrrepsLike
from stp.descriptors.rotations import choose_axes, rotation
from stp.runtime.layer import Layer


class Rotation(Layer):
    """`rotate(alpha, beta, gamma, x)` multiplies `x` by e3nn's `irreps.D_from_angles(alpha, beta, gamma)`.

    There is one angle for each of `axes`, and the last acts first.

    >>> Rotation("8x0e+8x1o")(torch.rand(5), torch.rand(5), 0.0, torch.ones(5, 32)).shape
    torch.Size([5, 32])
    """

    def __init__(
        self,
        irreps: IrrepsLike,
        axes: str = "yxy",
        *,
        inverse: bool = False,
        backend: str = "auto",
        layout: str = "mul_ir",
        layout_in: str | None = None,
        layout_out: str | None = None,
    ) -> None:
        irreps, axes = Irreps(irreps), choose_axes(axes)
        descriptor = rotation(irreps, axes, inverse=inverse, layout=layout, layout_in=layout_in, layout_out=layout_out)
        super().__init__(descriptor, backend)
        self.irreps, self.axes, self.inverse = irreps, axes, bool(inverse)
        self.lmax = self.compiled.widths[0] // 2

    def forward(self, *arguments: Tensor | float) -> Tensor:
        """The angles, in radians, are numbers or tensors that broadcast with the leading axes of `x`."""
        return self._run(*self.operands(*arguments))

    def operands(self, *arguments: Tensor | float) -> tuple[Tensor, ...]:  # type: ignore[override]
        names = self.compiled.names
        if len(arguments) != len(names):
            raise TypeError(f"expected {len(names)} arguments ({', '.join(names)}), but got {len(arguments)}")
        *angles, x = arguments
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"x must be a floating-point tensor, but is {getattr(x, 'dtype', type(x))}")
        # Half precision cannot hold the multiples of an angle.
        orders = torch.arange(
            -self.lmax, self.lmax + 1, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device
        )
        sines = orders > 0
        turns = (_multiples(name, angle, orders) for name, angle in zip(names, angles, strict=False))
        return (*(torch.where(sines, turn.sin(), turn.cos()).to(x.dtype) for turn in turns), x)

    def extra_repr(self) -> str:
        return f"{self.irreps}, axes={self.axes!r}{', inverse=True' * self.inverse}"


def _multiples(name: str, angle: Tensor | float, orders: Tensor) -> Tensor:
    if isinstance(angle, (int, float, Real)):
        return orders * angle
    if not isinstance(angle, Tensor) or angle.is_complex():
        raise TypeError(f"{name} must be a real number or tensor, but is {getattr(angle, 'dtype', type(angle))}")
    if angle.device != orders.device:
        raise ValueError(f"{name} is on {angle.device}, but x is on {orders.device}")
    return angle.unsqueeze(-1) * orders
