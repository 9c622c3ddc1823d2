"""SiLU for training on forces. torch makes its first two derivatives of 17 operations, and keeps 5 of their results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from stp.runtime.models.replacement import is_plain


def silu(x: Tensor) -> Tensor:
    """Those derivatives are 6 operations here, and keep only their inputs. For the first alone, torch's is quicker."""
    return _Silu.apply(x) if is_plain(x) else nn.functional.silu(x)


def _times_slope(gradient: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.ops.aten.silu_backward.default(gradient, x)  # which has no derivative
    if is_plain(gradient):
        return _TimesSlope.apply(gradient, x)
    sigmoid = x.sigmoid()
    return gradient * sigmoid * (1 + x * (1 - sigmoid))


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return nn.functional.silu(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _times_slope(gradient, *ctx.saved_tensors)


class _TimesSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(factor, x)
        return _times_slope(factor, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The second derivative is `slope + sigmoid * (1 - 2 * slope)`."""
        factor, x = ctx.saved_tensors
        sloped = _times_slope(gradient, x)
        return sloped, factor * torch.addcmul(sloped, x.sigmoid(), gradient.sub(sloped, alpha=2))
