"""A descriptor compiled and run on random inputs, for the demo."""

from __future__ import annotations

import statistics
import time

import numpy as np
import torch

from stp.polynomial import Descriptor, as_polynomial
from stp.runtime.compiled import Compiled
from stp.runtime.devices import TRITON_DEVICES

GPU_ROWS, CPU_ROWS = 50_000, 2_000


class Trial:
    """It runs on the GPU if there is one. The descriptor has one output."""

    def __init__(self, descriptor: Descriptor) -> None:
        found = [kind for kind in TRITON_DEVICES if torch.get_device_module(kind).is_available()]
        self.on_gpu, self.device = bool(found), torch.device(found[0] if found else "cpu")
        self.device_name = torch.get_device_module(self.device).get_device_name() if self.on_gpu else "the CPU"
        self.rows = GPU_ROWS if self.on_gpu else CPU_ROWS
        self.compiled = Compiled(descriptor)
        polynomial, generator = as_polynomial(descriptor), torch.Generator(self.device).manual_seed(0)
        *inputs, self.cotangent = (
            torch.randn(self.rows, operand.size, generator=generator, device=self.device)
            for operand in (*polynomial.inputs, *polynomial.outputs)
        )
        self.inputs = [x.requires_grad_() for x in inputs]

    def plan(self, device: str | None = None) -> str:
        return self.compiled.explain(*self.inputs, device=device)

    @torch.no_grad()
    def sample(self, count: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Some rows, from the first to the last, of the inputs and of the whole batch's output."""
        rows = torch.linspace(0, self.rows - 1, count, device=self.device).long()
        *inputs, output = (x[rows].cpu().numpy() for x in (*self.inputs, self.compiled(*self.inputs)))
        return inputs, output

    def seconds(self, gradients: bool) -> float:
        """The time of a call. The median leaves out the first run, which compiles."""
        return statistics.median(self._run(gradients, calls=20 if self.on_gpu else 1) for _ in range(5))

    def _run(self, gradients: bool, calls: int) -> float:
        start = time.perf_counter()
        with torch.set_grad_enabled(gradients):
            for _ in range(calls):
                output = self.compiled(*self.inputs)
                if gradients:
                    torch.autograd.grad(output, self.inputs, self.cotangent)
        torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - start) / calls
