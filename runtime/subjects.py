"""Functions and modules as subjects of `stp.testing`. Modules, ours or e3nn's, are read by their attributes."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stp.descriptors.contraction import STACKED
from stp.descriptors.invariants import Array
from stp.descriptors.irreps import Irreps
from stp.runtime.compiled import Compiled
from stp.runtime.convolution import Convolution
from stp.testing import Slot, Subject, descriptor_slots, normal


def torch_subject(
    function: Callable[..., Any], rows: int, dtype: torch.dtype | None, inputs: Sequence[Any], seed: int
) -> Subject:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point dtype of torch, got {dtype!r}")
    sources, targets = _module_slots(function, rows)
    state: list[Tensor] = []
    if isinstance(function, nn.Module):
        # A call may update running statistics, so a copy takes it.
        function = copy.deepcopy(function) if dtype is None else copy.deepcopy(function).to(dtype)
        state = [*function.parameters(), *function.buffers()]
    known = (x for x in itertools.chain(state, inputs) if isinstance(x, Tensor) and x.is_floating_point())
    sample = next(known, torch.empty(0))
    device, dtype = sample.device, dtype or sample.dtype

    def to_tensor(value: Any) -> Any:
        """A new one for each call, as the function may write to it."""
        if not isinstance(value, np.ndarray | Tensor):
            return value
        tensor = torch.as_tensor(value).detach()
        return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    def call(*arguments: Any) -> list[Array]:
        # Every call draws the same random numbers, as for dropout, and the caller's sequence does not move.
        accelerators = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(accelerators, device_type=device.type):
            torch.default_generator.manual_seed(seed)
            if accelerators:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            results = function(*map(to_tensor, arguments))
        return list(map(_to_array, results if isinstance(results, tuple | list) else [results]))

    return Subject(call, torch.finfo(dtype).eps, sources, targets, _to_array)


def _to_array(value: Any) -> Array:
    if not isinstance(value, Tensor | np.ndarray) or torch.as_tensor(value).is_complex():
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"outputs, and inputs that have irreps, must be real tensors, got {kind}")
    return torch.as_tensor(value).detach().to("cpu", torch.float64, copy=True).numpy()


def _module_slots(module: Any, rows: int) -> tuple[list[Slot], list[Slot]]:
    """The module's positional arguments and its results, as far as it tells them."""
    if isinstance(module, Compiled):
        return descriptor_slots(module.descriptor, rows)
    if isinstance(module, Convolution):
        sources, targets = _module_slots(module.product, rows)
        weight = sources[2:] or [_ABSENT]
        return [*sources[:2], *weight, _index(rows, rows), _index(rows, rows)], targets

    def slots(*sides: str, axes: Sequence[int] = ()) -> list[Slot]:
        found = [(getattr(module, f"irreps_{side}", None), getattr(module, f"layout_{side}", None)) for side in sides]
        if any(irreps is None for irreps, _ in found):
            return []
        return [_features(Irreps(irreps), layout, rows, *axes) for irreps, layout in found]

    copies = (module.f_in, module.f_out) if getattr(module, "f_in", None) else ()
    sources = slots("in", axes=copies[:1]) or slots("in1", "in2")
    species = getattr(module, "species", None)
    table = (species,) if isinstance(species, int) else ()
    if sources and not getattr(module, "internal_weights", True):
        batch = table or (() if module.shared_weights else (rows,))
        sources.append(_parameter(*batch, *copies, module.weight_numel))
        if hasattr(module, "bias_numel"):
            sources.append(_parameter(*batch, *copies[1:], module.bias_numel))
        while not table and sources[-1] is _ABSENT:
            sources.pop()
    if sources and table:
        sources.append(_index(*table, rows))
    return sources, slots("out")


_ABSENT = Slot(draw=lambda rng: None)


def _features(irreps: Irreps, layout: str | None, *batch: int) -> Slot:
    if layout == STACKED and irreps:
        return _features(Irreps(ir for _, ir in irreps), None, *batch, irreps[0].mul)
    return Slot(irreps, layout, normal(*batch, irreps.dim))


def _parameter(*shape: int) -> Slot:
    return Slot(draw=normal(*shape)) if shape[-1] else _ABSENT


def _index(count: int, rows: int) -> Slot:
    return Slot(draw=lambda rng: rng.integers(count, size=rows))
