"""Tensor products of irreps as torch modules, with e3nn's arguments and flat weight order."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stp.descriptors import couplings
from stp.descriptors.assembly import choose_layouts
from stp.descriptors.instructions import Coupling, normalize_instructions
from stp.descriptors.irreps import Irreps, IrrepsLike
from stp.descriptors.products import Coefficients, coefficient_array, describe_product
from stp.polynomial import Descriptor
from stp.runtime.layer import WeightedLayer, check_features, shares

Weights = Tensor | Sequence[Tensor] | None


class TensorProduct(WeightedLayer):
    """A sum of paths, one for each instruction `(i_in1, i_in2, i_out, mode, has_weight[, path_weight[, solution]])`.

    The arguments that tune e3nn's code generator are accepted and have no effect.

    >>> cross = TensorProduct("16x1o", "16x1o", "16x1e", [(0, 0, 0, "uuu", False)])
    >>> cross(torch.ones(5, 48), torch.ones(5, 48)).shape
    torch.Size([5, 48])
    """

    def __init__(
        self,
        irreps_in1: IrrepsLike,
        irreps_in2: IrrepsLike,
        irreps_out: IrrepsLike,
        instructions: Iterable[Sequence[Any]],
        in1_var: Iterable[float] | None = None,
        in2_var: Iterable[float] | None = None,
        out_var: Iterable[float] | None = None,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        internal_weights: bool | None = None,
        shared_weights: bool | None = None,
        compile_left_right: bool = True,
        compile_right: bool = False,
        normalization: str | None = None,
        _specialized_code: bool | None = None,
        _optimize_einsums: bool | None = None,
        *,
        coefficients: Coefficients | None = None,
        backend: str = "auto",
        layout: str = "mul_ir",
        layout_in1: str | None = None,
        layout_in2: str | None = None,
        layout_out: str | None = None,
    ) -> None:
        coupling = Coupling(Irreps(irreps_in1), Irreps(irreps_in2), Irreps(irreps_out), list(instructions))
        normalized = normalize_instructions(
            coupling, in1_var, in2_var, out_var, normalization or irrep_normalization, path_normalization
        )
        layouts = choose_layouts(layout, layout_in1=layout_in1, layout_in2=layout_in2, layout_out=layout_out)
        if internal_weights is None:
            internal_weights = shares(shared_weights) and any(ins.has_weight for ins in normalized)
        replaced = dict(coefficients or {})
        descriptor = self._to_compile(describe_product(coupling, normalized, layouts, replaced))
        super().__init__(descriptor, backend, internal_weights, shared_weights)
        self.irreps_in1, self.irreps_in2, self.irreps_out, _ = coupling
        self.layout_in1, self.layout_in2, self.layout_out = layouts
        self.instructions, self.coefficients = normalized, replaced
        self.weight_numel = sum(math.prod(ins.path_shape) for ins in normalized if ins.has_weight)
        self._add_parameter("weight", torch.randn, (self.weight_numel,))
        self._add_output_mask(self.irreps_out, (i.i_out for i in normalized if i.path_weight and all(i.path_shape)))

    @staticmethod
    def _to_compile(product: Descriptor) -> Descriptor:
        """A subclass may compile something that it makes from the product."""
        return product

    def forward(self, x: Tensor, y: Tensor, weight: Weights = None) -> Tensor:
        """`weight` is flat, or a list with one tensor of shape [..., *path_shape] for each weighted instruction."""
        return self._run(*self.operands(x, y, weight))

    def operands(self, x: Tensor, y: Tensor, weight: Weights = None) -> tuple[Tensor, ...]:  # type: ignore[override]
        flat = self._weights(weight)
        return (x, y) if flat is None else (flat, x, y)

    def right(self, y: Tensor, weight: Weights = None) -> Tensor:
        """The matrices [..., irreps_in1.dim, irreps_out.dim] that `x` is multiplied by."""
        check_features("y", y)
        basis = torch.eye(self.irreps_in1.dim, dtype=y.dtype, device=y.device)
        flat = self._weights(weight)
        return self(basis, y.unsqueeze(-2), flat if flat is None or flat.ndim == 1 else flat.unsqueeze(-2))

    def extra_repr(self) -> str:
        first, second, output = (irreps.simplify() for irreps in (self.irreps_in1, self.irreps_in2, self.irreps_out))
        paths = sum(math.prod(ins.path_shape) for ins in self.instructions)
        return f"{first} x {second} -> {output} | {paths} paths | {self.weight_numel} weights"

    def _weights(self, weight: Weights) -> Tensor | None:
        if isinstance(weight, (list, tuple)):
            weight = self._join(weight)
        flat = self._resolve("weight", weight, self.weight_numel)  # type: ignore[arg-type]
        if flat is not None:
            self._check_shared("weight", flat)
        return flat

    def _weighted_instructions(self) -> list[int]:
        return [number for number, ins in enumerate(self.instructions) if ins.has_weight]

    def _join(self, parts: Sequence[Tensor]) -> Tensor | None:
        shapes = [ins.path_shape for ins in self.instructions if ins.has_weight]
        for part in parts:
            if not isinstance(part, Tensor):
                raise TypeError(f"weight is a list, so it must hold tensors, but holds a {type(part).__name__}")
        given = [tuple(part.shape) for part in parts]
        leading = given[0][: -len(shapes[0])] if given and shapes else ()
        if given != [(*leading, *shape) for shape in shapes]:
            raise ValueError(f"weight is a list of shapes {given}, but they must end in {shapes} after equal axes")
        return torch.cat([p.flatten(-len(s)) for p, s in zip(parts, shapes, strict=True)], -1) if parts else None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        """e3nn saves its constants too. They are not needed, but weights trained with other signs must not load."""
        *_, errors = arguments
        for key in [key for key in state_dict if key.startswith(f"{prefix}_compiled_main")]:
            saved = state_dict.pop(key)
            if found := re.search(r"_w3j_(\d+)_(\d+)_(\d+)$", key):
                l1, l2, l3 = map(int, found.groups())
                own = coefficient_array((l1, l2, l3), self.coefficients)
                if saved.shape != own.shape or not np.allclose(saved.cpu().double().numpy(), own, atol=1e-2):
                    errors.append(
                        f"{key} differs from this module's coefficients: load the state into the e3nn module, "
                        "and convert that with stp.from_e3nn"
                    )
                    return
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class FullyConnectedTensorProduct(TensorProduct):
    """output[w] = sum over u, v of weight[u, v, w] x[u] (x) y[v], along every allowed path."""

    def __init__(
        self,
        irreps_in1: IrrepsLike,
        irreps_in2: IrrepsLike,
        irreps_out: IrrepsLike,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        **options: Any,
    ) -> None:
        options.update(irrep_normalization=irrep_normalization, path_normalization=path_normalization)
        super().__init__(*couplings.fully_connected(irreps_in1, irreps_in2, irreps_out), **options)


class ChannelwiseTensorProduct(TensorProduct):
    """output[u] = sum over v of weight[u, v] x[u] (x) y[v], with one output block a path, sorted.

    As in MACE, each row brings its own weights, unless `shared_weights` or `internal_weights` says otherwise.
    """

    def __init__(
        self, irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, filter_ir_out: IrrepsLike | None = None, **options: Any
    ) -> None:
        if options.get("shared_weights") is None:
            options["shared_weights"] = bool(options.get("internal_weights"))
        super().__init__(*couplings.channelwise(irreps_in1, irreps_in2, filter_ir_out), **options)


class FullTensorProduct(TensorProduct):
    """output[u, v] = x[u] (x) y[v], with no weights."""

    def __init__(
        self,
        irreps_in1: IrrepsLike,
        irreps_in2: IrrepsLike,
        filter_ir_out: IrrepsLike | None = None,
        irrep_normalization: str | None = None,
        **options: Any,
    ) -> None:
        options.update(irrep_normalization=irrep_normalization)
        super().__init__(*couplings.full(irreps_in1, irreps_in2, filter_ir_out), **options)


class ElementwiseTensorProduct(TensorProduct):
    """output[u] = x[u] (x) y[u], with no weights."""

    def __init__(
        self,
        irreps_in1: IrrepsLike,
        irreps_in2: IrrepsLike,
        filter_ir_out: IrrepsLike | None = None,
        irrep_normalization: str | None = None,
        **options: Any,
    ) -> None:
        options.update(irrep_normalization=irrep_normalization)
        super().__init__(*couplings.elementwise(irreps_in1, irreps_in2, filter_ir_out), **options)
