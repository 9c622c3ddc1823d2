"""Replacements for e3nn's own modules, in whatever model they are."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stp.runtime.from_e3nn import weightless
from stp.runtime.models.gate import GateMap
from stp.runtime.models.pieces import LinearMap, Network
from stp.runtime.models.replacement import Draw, Replacement

ROWS = 4


class _Converted(Replacement):
    """The conversion compares the two modules itself, on random weights."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.layer = weightless(module)
        self.summary = f"stp.{type(self.layer).__name__}"

    def example(self, draw: Draw) -> tuple[Any, ...] | None:
        return None

    def _own(self, name: str, given: Any) -> Any:
        return getattr(self.module, name) if given is None and self.module.internal_weights else given


class Product(_Converted):
    def forward(self, x: Tensor, y: Tensor, weight: Any = None) -> Tensor:
        return self.layer(x, y, self._own("weight", weight))


class Harmonics(_Converted):
    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class Linear(_Converted):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.map = LinearMap(module) if LinearMap.suits(module) else None
        if self.map is not None and self.map.compiled is None:
            self.summary = "one matrix product"

    def forward(self, features: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        if self.map is not None and weight is None and bias is None:
            return self.map.forward(features)
        return self.layer(features, self._own("weight", weight), self._own("bias", bias))

    def example(self, draw: Draw) -> tuple[Any, ...] | None:
        return None if self.map is None else (draw.normal(ROWS, self.module.irreps_in.dim),)


class FullyConnectedNet(Replacement):
    summary = "its layers, with the constants moved into the matrices"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.network = Network(module)

    def forward(self, input: Tensor) -> Tensor:
        return self.network.forward(input)

    def example(self, draw: Draw) -> tuple[Any, ...]:
        return (draw.normal(ROWS, self.module.hs[0]),)


class Gate(Replacement):
    summary = "its activations, and at most one kernel"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.gate = GateMap(module)

    def forward(self, features: Tensor) -> Tensor:
        return self.gate.forward(features)

    def example(self, draw: Draw) -> tuple[Any, ...]:
        return (draw.normal(ROWS, self.module.irreps_in.dim),)


REPLACEMENTS = {
    "FullyConnectedNet": FullyConnectedNet,
    "Gate": Gate,
    "Linear": Linear,
    "SphericalHarmonics": Harmonics,
    "TensorProduct": Product,
}
