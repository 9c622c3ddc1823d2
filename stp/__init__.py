"""A compiler for segmented tensor products.

Names are loaded on first use, so that descriptors can be built and planned without importing torch.
"""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.6.0"

_MODULES = {
    "codegen.device": ["Device"],
    "descriptor": ["SegmentedTensorProduct"],
    "descriptors.from_cuequivariance": ["from_cuequivariance"],
    "descriptors.groups": ["Group", "O3", "SO3"],
    "descriptors.irreps": ["Irrep", "Irreps"],
    "evaluator": ["evaluate"],
    "operand": ["Operand"],
    "polynomial": ["Operation", "SegmentedPolynomial"],
    "runtime.compiled": ["Compiled", "compile"],
    "runtime.contraction": ["SymmetricContraction"],
    "runtime.convolution": ["Convolution", "Graph"],
    "runtime.deploy": ["export"],
    "runtime.dynamics.calculator": ["Calculator"],
    "runtime.radial": ["Radial"],
    "runtime.from_e3nn": ["from_e3nn"],
    "runtime.harmonics": ["SphericalHarmonics", "spherical_harmonics"],
    "runtime.indices": ["prepare_index"],
    "runtime.linear": ["Linear"],
    "runtime.models.accelerate": ["accelerate", "report", "restore"],
    "runtime.rotation": ["Rotation"],
    "runtime.square": ["TensorSquare"],
    "runtime.products": [
        "ChannelwiseTensorProduct",
        "ElementwiseTensorProduct",
        "FullTensorProduct",
        "FullyConnectedTensorProduct",
        "TensorProduct",
    ],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
_NAMES = ["descriptors", "testing", *_HOMES]
__all__ = [name for name in _NAMES if name != "Calculator"]  # `import *` and `help` must not need ase


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module 'stp' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"stp.{_HOMES.get(name, name)}")
    except ModuleNotFoundError as error:
        if error.name in ("ase", "vesin"):
            error.add_note(f"stp.{name} needs stp's extra `dynamics`: pip install ase vesin")
        raise
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
