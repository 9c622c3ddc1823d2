"""Launch a generated kernel with little work on the host."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stp.runtime.binaries import Request, binaries, load_source
from stp.runtime.devices import interpreting

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
}


class Launcher:
    """Launches one kernel on the current device and stream, always with tensors of the same dtypes."""

    def __init__(self, source: str, **options: Any) -> None:
        self.source, self.options = source, options
        self.aligned: Any = None  # the binary for aligned tensors
        self.others: dict[tuple[int, ...], Any] = {}  # by the arguments that are aligned
        self.stream: Any = None

    @property
    def function(self) -> Any:
        return load_source(self.source)

    def __call__(self, programs: int, tensors: Sequence[Tensor], counts: Sequence[int]) -> None:
        # Triton specialises on 16-byte alignment. With that checked here, its own slower look-up can be skipped.
        pointers = list(map(Tensor.data_ptr, tensors))
        if functools.reduce(operator.or_, pointers) & 15 or (binary := self.aligned) is None:
            if interpreting():
                self.function[(programs,)](*tensors, *counts, **self.options)
                return
            aligned = tuple(number for number, pointer in enumerate(pointers) if not pointer & 15)
            if aligned not in self.others:
                request = self.request([tensor.dtype for tensor in tensors], len(counts))._replace(aligned=aligned)
                load([(self, request)])
            binary = self.others[aligned]
        hooks = None, None, None
        binary.run(programs, 1, 1, self.stream(), binary.function, binary.packed_metadata, *hooks, *pointers, *counts)

    def request(self, dtypes: Sequence[torch.dtype], counts: int) -> Request:
        """For aligned tensors of these dtypes, and so many counts."""
        types = (*map(_POINTERS.__getitem__, dtypes), *["i32"] * counts)
        return Request(self.source, self.options, types, tuple(range(len(dtypes))))


def load(wanted: Iterable[tuple[Launcher, Request]]) -> None:
    """Give launchers their binaries. Those that are not in the cache are compiled at the same time."""
    if interpreting() or not (wanted := list(wanted)):
        return
    from triton.runtime import driver

    for (launcher, request), binary in zip(wanted, binaries([request for _, request in wanted]), strict=True):
        launcher.stream = functools.partial(driver.active.get_current_stream, driver.active.get_current_device())
        launcher.others[request.aligned] = binary
        if len(request.aligned) == sum(kind.startswith("*") for kind in request.types):
            launcher.aligned = binary
