"""The tensor square as a torch module, with e3nn's arguments and flat weight order."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stp.descriptors.irreps import IrrepsLike
from stp.descriptors.square import join_inputs, product_options, square_coupling
from stp.runtime.products import TensorProduct, Weights


class TensorSquare(TensorProduct):
    """Every distinct product of two channels of `x`, mixed by weights if `irreps_out` is given.

    >>> TensorSquare("2x1o").irreps_out.simplify()
    3x0e+1x1e+3x2e
    """

    _to_compile = staticmethod(join_inputs)

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike | None = None,
        filter_ir_out: IrrepsLike | None = None,
        irrep_normalization: str | None = None,
        **options: Any,
    ) -> None:
        coupling = square_coupling(irreps_in, irreps_out, filter_ir_out, irrep_normalization)
        super().__init__(*coupling, **product_options(**options))
        self.irreps_in, self.layout_in = self.irreps_in1, self.layout_in1

    def forward(self, x: Tensor, weight: Weights = None) -> Tensor:  # type: ignore[override]
        return self._run(*self.operands(x, weight))

    def operands(self, x: Tensor, weight: Weights = None) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().operands(x, x, weight)[:-1]

    def right(self, y: Tensor, weight: Weights = None) -> Tensor:
        raise TypeError("a TensorSquare has one input and is not linear in it, so it has no matrices")

    def extra_repr(self) -> str:
        return super().extra_repr().partition(" x ")[2]
