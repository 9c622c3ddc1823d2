"""A program with its choice of back end, and all that is derived from it: plans, kernels and derivatives."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, replace
from typing import Any, cast

import torch
from torch import Tensor

from stp import derivatives
from stp.codegen.device import Device
from stp.codegen.plan import Plan, Target
from stp.codegen.planner import has_matrices, many_rows, plan
from stp.ir import Program, Sizes, decode_rows, dumps, loads
from stp.runtime import cache
from stp.runtime.devices import allows_tf32, limits
from stp.runtime.executor import Executor
from stp.runtime.indices import MOST_ROWS
from stp.runtime.progress import working
from stp.runtime.tracing import current_device_index

_deterministic = torch.are_deterministic_algorithms_enabled
_LIVE: weakref.WeakValueDictionary[str, Routine] = weakref.WeakValueDictionary()


class Routine:
    """Equal routines are one object while any is in use, so layers of one shape share their kernels."""

    def __init__(self, program: Program, backend: str, text: str) -> None:
        self.program, self.backend, self.text = program, backend, text
        self._many_rows = many_rows(program) if backend == "auto" else 0
        self.multiplies = has_matrices(program)
        self._derived: dict[Hashable, Routine] = {}
        self._plans: dict[Target, Plan] = {}
        self._executors: dict[Hashable, Executor] = {}
        self._last: tuple[object, Any] = None, None  # all that the latest call depended on, and what ran it

    @staticmethod
    def of(program: Program, backend: str) -> Routine:
        # With the hash, no cache, torch's or ours, can serve what another version generated.
        text = f"{backend} {cache.code_hash()} {dumps(program)}"
        return _LIVE.get(text) or _LIVE.setdefault(text, Routine(program, backend, text))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_text(text: str) -> Routine:
        if (found := _LIVE.get(text)) is not None:
            return found
        backend, _, program = text.split(" ", 2)
        return Routine.of(loads(program), backend)

    def with_rows(self, codes: tuple[int, ...]) -> Routine:
        """The same products, with the inputs and then the outputs finding their rows as these codes say."""

        def derive() -> Program:
            rows, inputs = [decode_rows(code) for code in codes], len(self.program.inputs)
            return self.program.with_rows(rows[:inputs], rows[inputs:])

        return self._derive(("rows", codes), derive)

    def jvp(self, varied: tuple[int, ...]) -> Routine:
        return self._derive(("jvp", varied), lambda: derivatives.jvp(self.program, varied))

    def vjp(self, wanted: tuple[int, ...], given: tuple[int, ...]) -> Routine:
        return self._derive(("vjp", wanted, given), lambda: derivatives.vjp(self.program, wanted, given))

    def execute(self, inputs: Sequence[Tensor], indices: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        """Run on real tensors. `counts` holds the batch, then the rows that each index points into."""
        device, dtype = inputs[0].device, inputs[0].dtype
        if device.index is not None and device.index != current_device_index():
            with torch.accelerator.device_index(device.index):  # Triton launches on the current device
                return self.execute(inputs, indices, counts)
        key = device, dtype, counts, *map(Tensor.numel, indices), _deterministic(), self.multiplies and allows_tf32()
        if (last := self._last)[0] != key:
            if dtype.itemsize < 4:
                return [y.to(dtype) for y in self.execute([x.float() for x in inputs], indices, counts)]
            executor = self._executor(device, dtype, indices, counts)
            last = self._last = key, executor.bound(Sizes.of(counts))
        return last[1](inputs, indices)

    def _executor(
        self, device: torch.device, dtype: torch.dtype, indices: Sequence[Tensor], counts: Sequence[int]
    ) -> Executor:
        if max(counts) > MOST_ROWS:
            raise ValueError(f"a call may have {MOST_ROWS:,} rows, but this one has {max(counts):,}")
        target = self.target(limits(device, self.backend), dtype, indices, counts[0])
        if (executor := self._executors.get(key := (device, dtype, target))) is None:
            executor = Executor(self.planned(target), device, dtype)
            if counts[0]:  # an empty call launches nothing
                executor.load()
            self._executors[key] = executor
        return executor

    def planned(self, target: Target) -> Plan:
        return self._plans.get(target) or self._plans.setdefault(target, self._plan(target))

    def _plan(self, target: Target) -> Plan:
        name = cache.key(self.text, asdict(target))
        if (found := cache.read(name)) is None:
            with working(f"planning a product of {len(self.program.terms):,} paths"):
                found = plan(self.program, target)
            cache.write(name, found)
        return cast(Plan, found)

    def target(
        self, device: Device, dtype: torch.dtype, indices: Sequence[Tensor], batch: int, any_batch: bool = False
    ) -> Target:
        """What to plan a call for. With `any_batch`, the plan is to serve other numbers of rows too."""
        grouped = frozenset(number for number, index in enumerate(indices) if index.shape[0] != batch)
        few = device.runs_triton and not any_batch and batch < self._many_rows
        settings = grouped, _deterministic(), self.multiplies and allows_tf32(), few
        target = Target(device, max(4, dtype.itemsize), self.backend, *settings)
        return replace(target, few_rows=False) if few and batch >= self.planned(target).quick_rows else target

    def _derive(self, key: Hashable, derive: Callable[[], Program]) -> Routine:
        if (found := self._derived.get(key)) is None:
            found = self._derived[key] = Routine.of(derive(), self.backend)
        return found
