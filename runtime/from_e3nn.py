"""Conversion of e3nn's modules, recognised by their attributes and checked against what they compute.

e3nn's versions differ in the signs of some coefficients, and a copied module may no longer read the buffers that
seem to hold them. So nothing is taken on trust: the coefficients are measured by calling the module.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stp.descriptors.coefficients import clebsch_gordan
from stp.descriptors.instructions import Coupling
from stp.descriptors.irreps import Irreps
from stp.descriptors.linear_maps import BIAS, linear_instructions
from stp.descriptors.products import Coefficients
from stp.runtime.devices import allows_tf32
from stp.runtime.harmonics import SphericalHarmonics
from stp.runtime.layer import Layer
from stp.runtime.linear import Linear
from stp.runtime.products import TensorProduct

Builder = Callable[..., Layer]

# The relative error that rounding explains. That of float32 allows for TF32 products.
_ROUNDING = {torch.float64: 1e-12, torch.float32: 3e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FULL_FLOAT32 = 1e-4  # without TF32
# A float64 module that was built in float32 keeps constants of that precision, on some paths only.
_STALE_PRECISION = 1e-6


def from_e3nn(module: nn.Module, **options: Any) -> Layer:
    """The equal of an e3nn tensor product, `Linear` or `SphericalHarmonics`, with a copy of its weights.

    The options are `backend` and the layouts. Raises ValueError if the two modules would give different results.
    """
    layer, probe = _convert(module, options, stand_in=False)
    return _copy_state(module, layer.to(probe.device, probe.dtype)).train(module.training)


def weightless(module: nn.Module, **options: Any) -> Layer:
    """As `from_e3nn`, for a layer that is given the weights at each call, and stands in for the module's forward.

    So the module's hooks play no part, and coefficients that it has rounded to float32 stay rounded.
    """
    return _convert(module, options, stand_in=True)[0]


def agree(ours: Tensor, live: Tensor, dtype: torch.dtype) -> bool:
    """Whether rounding in a module of this dtype explains the difference."""
    full = dtype == torch.float32 and not allows_tf32()
    tolerance = _FULL_FLOAT32 if full else max(_ROUNDING[dtype], _STALE_PRECISION)
    ours, live = ours.double(), live.double()
    return ours.shape == live.shape and bool((ours - live).norm() <= tolerance * live.norm())


def _convert(module: nn.Module, options: dict[str, Any], stand_in: bool) -> tuple[Layer, _Probe]:
    describe, probe = _recognise(module), _Probe(module, stand_in)
    # Building a module draws its initial weights, which must not move the caller's random sequence.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        build = describe(module, probe)
        if stand_in and describe is not _harmonics:
            build = functools.partial(build, internal_weights=False)
        probe.verify(build(backend="matmul"))
        return build(**options), probe


def _recognise(module: nn.Module) -> Callable[[Any, _Probe], Builder]:
    def has(*names: str) -> bool:
        return isinstance(module, nn.Module) and all(hasattr(module, name) for name in names)

    if has("irreps_in1", "irreps_in2", "irreps_out", "instructions", "weight_numel") and not has("irreps_in"):
        return _tensor_product
    if has("irreps_in", "irreps_out", "instructions", "weight_numel", "bias_numel"):
        return _linear
    if has("irreps_in", "irreps_out", "normalize", "normalization"):
        return _harmonics
    raise TypeError(
        f"module must be e3nn's Linear, SphericalHarmonics or a product of two inputs, got {type(module).__name__}"
    )


def _tensor_product(module: Any, probe: _Probe) -> Builder:
    # e3nn keeps only each path's final factor, which is the root of the path weight when nothing is normalised.
    instructions = [
        (ins.i_in1, ins.i_in2, ins.i_out, ins.connection_mode, ins.has_weight, ins.path_weight**2)
        for ins in module.instructions
    ]
    build = functools.partial(
        TensorProduct,
        *(Irreps(module.irreps_in1), Irreps(module.irreps_in2), Irreps(module.irreps_out), instructions),
        irrep_normalization="none",
        path_normalization="none",
        internal_weights=module.internal_weights,
        shared_weights=module.shared_weights,
    )
    return functools.partial(build, coefficients=_measure_coefficients(build(backend="matmul"), probe))


def _measure_coefficients(standard: TensorProduct, probe: _Probe) -> Coefficients:
    """The coefficients of the live module, wherever they are not the standard ones.

    With x = a[u] on component i of one block and y = b[v] on component j of another, an output block holds
    gain[w] * coefficients[i, j, k]. The standard module tells the gains.
    """
    coupling = Coupling(standard.irreps_in1, standard.irreps_in2, standard.irreps_out, ())
    paths = {coupling.degrees(ins): ins for ins in standard.instructions if ins.path_weight and all(ins.path_shape)}
    weight = probe.weights(standard.weight_numel)
    found = {}
    for degrees, ins in paths.items():
        expected = clebsch_gordan(*degrees)
        x = probe.components(standard.irreps_in1, ins.i_in1).repeat_interleave(expected.shape[1], 0)
        y = probe.components(standard.irreps_in2, ins.i_in2).repeat(expected.shape[0], 1)
        weights = weight if weight is None or standard.shared_weights else weight.expand(len(x), -1)
        ours, live = (
            output[:, standard.irreps_out.slices()[ins.i_out]]
            .reshape(*expected.shape[:2], -1, expected.shape[2])
            .numpy()
            for output in probe.both(standard, x, y, weights)
        )
        gains = np.einsum("ijwk,ijk->w", ours, expected)
        measured = np.einsum("ijwk,w->ijk", live, gains) / (gains @ gains)
        # Where only rounding separates the measurement from exact values, the exact ones are kept.
        stored = expected.astype(np.float32).astype(np.float64) if probe.stores_rounded(degrees) else expected
        exact = (array for array in (stored, -stored) if np.linalg.norm(measured - array) <= probe.rounding)
        if (array := next(exact, measured)) is not expected:
            found[degrees] = array
    return found


def _linear(module: Any, probe: _Probe) -> Builder:
    source, target = Irreps(module.irreps_in), Irreps(module.irreps_out)
    pairs = [(ins.i_in, ins.i_out) for ins in module.instructions if ins.i_in != BIAS]
    biased = {ins.i_out for ins in module.instructions if ins.i_in == BIAS}
    # e3nn keeps neither f_in and f_out nor the normalisation, but the weights' shape and factors show them.
    f_in, f_out = module.weight.shape[:2] if module.weight.ndim == 3 else (None, None)
    by_element = linear_instructions(source, target, pairs, False, "element", f_in or 1)
    same = all(
        math.isclose(a.path_weight, b.path_weight) for a, b in zip(by_element, module.instructions, strict=False)
    )
    return functools.partial(
        Linear,
        *(source, target),
        f_in=f_in,
        f_out=f_out,
        internal_weights=module.internal_weights,
        shared_weights=module.shared_weights,
        instructions=pairs,
        biases=[block in biased for block in range(len(target))],
        path_normalization="element" if same else "path",
    )


def _harmonics(module: Any, probe: _Probe) -> Builder:
    return functools.partial(
        SphericalHarmonics, module.irreps_out, module.normalize, module.normalization, module.irreps_in
    )


def _copy_state(module: nn.Module, layer: Layer) -> Layer:
    for name, parameter in layer.named_parameters():
        original = getattr(module, name)
        parameter.detach().copy_(original.detach())
        parameter.requires_grad_(original.requires_grad)
    return layer


class _Probe:
    """Calls the live module in its own dtype and on its own device, and one of ours in float64 on the CPU."""

    def __init__(self, module: nn.Module, stand_in: bool) -> None:
        self.module, self.stand_in = module, stand_in
        sample = getattr(module, "output_mask", torch.empty(0, dtype=torch.float64, device="cpu"))
        self.dtype, self.device, self.rounding = sample.dtype, sample.device, _ROUNDING[sample.dtype]
        self.generator = torch.Generator().manual_seed(0)

    def stores_rounded(self, degrees: tuple[int, int, int]) -> bool:
        """Whether to follow a buffer of coefficients that is or once was float32."""
        name = "_compiled_main_left_right._w3j_{}_{}_{}".format(*degrees)
        buffer = dict(self.module.named_buffers()).get(name) if self.stand_in else None
        return buffer is not None and bool((buffer == buffer.float()).all())

    def draw(self, *shape: int) -> Tensor:
        """Values that the module's dtype holds exactly. They are positive, so sums over channels do not cancel."""
        return torch.randint(8, 24, shape, generator=self.generator).double() / 16

    def components(self, irreps: Irreps, block: int) -> Tensor:
        """One row for each component of a block, with the same random channels in each, and zeros elsewhere."""
        mul, ir = irreps[block]
        rows = torch.zeros(ir.dim, irreps.dim, dtype=torch.float64)
        rows[:, irreps.slices()[block]] = torch.kron(self.draw(1, mul), torch.eye(ir.dim))
        return rows

    def weights(self, *shape: int) -> Tensor | None:
        return self.draw(*shape) if shape[-1] else None

    @torch.no_grad()
    def both(self, layer: Layer, *arguments: Tensor | None) -> tuple[Tensor, Tensor]:
        moved = [None if given is None else given.to(self.device, self.dtype) for given in arguments]
        with torch.autocast(self.device.type, enabled=False):
            try:
                live = (self.module.forward if self.stand_in else self.module)(*moved)
            except (RuntimeError, TypeError) as error:
                raise ValueError(f"{self.module} does not take the arguments that its attributes describe") from error
        return layer(*arguments), live.cpu().double()

    def verify(self, layer: Layer) -> None:
        rows = 4
        if isinstance(layer, TensorProduct):
            batch = () if layer.shared_weights else (rows,)
            inputs = [self.draw(rows, irreps.dim) - 1 for irreps in (layer.irreps_in1, layer.irreps_in2)]
            ours, live = self.both(layer, *inputs, self.weights(*batch, layer.weight_numel))
        elif isinstance(layer, Linear):
            batch = () if layer.shared_weights else (rows,)
            copies = (layer.f_in, layer.f_out) if layer.f_in and layer.f_out else ()
            weight = self.weights(*batch, *copies, layer.weight_numel)
            bias = self.weights(*copies[1:], layer.bias_numel)
            ours, live = self.both(layer, self.draw(rows, *copies[:1], layer.irreps_in.dim) - 1, weight, bias)
        else:
            ours, live = self.both(layer, 2 * self.draw(rows, 3) - 2)
        if not agree(ours, live, self.dtype):
            raise ValueError(f"{self.module} does not compute what its attributes describe, so it was not converted")
