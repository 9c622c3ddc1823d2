"""What a torch device can do. This is the only file that knows one kind of accelerator from another."""

from __future__ import annotations

import functools
import importlib.util
import os
from dataclasses import replace

import torch

from stp.codegen.device import DEVICES, Device, named_device
from stp.runtime.binaries import own_files

TRITON_DEVICES = ("cuda", "xpu")  # torch calls AMD's GPUs "cuda" too
DeviceLike = str | torch.device | Device


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def allows_tf32() -> bool:
    """Whether the user has asked torch for TF32 matrix products, by any of its settings."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def find_device(given: DeviceLike, backend: str) -> Device:
    """The limits of a GPU that is present, by torch's name for it, or of a named device, which need not be."""
    if isinstance(given, Device):
        return given
    kind, _, number = "".join(str(given).lower().split()).partition(":")
    if kind not in TRITON_DEVICES:
        return named_device(str(given))
    gpus = torch.get_device_module(kind)
    if (number or "0") not in map(str, range(count := gpus.device_count())):
        raise ValueError(
            f"there is no device {str(given)!r}: torch finds {count} of that kind. "
            f"To plan for one without having it, name one of {', '.join(DEVICES)}"
        )
    return limits(torch.device(kind, int(number) if number else gpus.current_device()), backend)


@functools.cache
def limits(device: torch.device, backend: str) -> Device:
    if device.type == "cpu" and backend not in ("auto", "matmul") and interpreting():
        return replace(DEVICES["h100"], name="Triton's interpreter", processors=1, ptx=False)
    if device.type == "cpu":
        return DEVICES["cpu"]
    if device.type not in TRITON_DEVICES or importlib.util.find_spec("triton") is None:
        return Device(str(device), cache=DEVICES["a100"].cache)

    from triton.runtime import driver

    properties = torch.get_device_module(device).get_device_properties(device)
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    with own_files():  # Triton builds a library to ask the driver
        reported, target = driver.active.utils.get_device_properties(index), driver.active.get_current_target()
    return Device(
        properties.name,
        cache=getattr(properties, "L2_cache_size", DEVICES["a100"].cache),
        processors=reported["multiprocessor_count"],
        lanes=target.warp_size,
        shared_memory=reported["max_shared_mem"],
        ptx=target.backend == "cuda",
        tensor_memory=target.backend == "cuda" and target.arch >= 100,
        multiplies_float64=target.backend == "cuda" and target.arch < 100,
    )
