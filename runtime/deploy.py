"""Deployment: a model with its derivatives as an exported program, and as an AOTInductor package that needs no stp.

Traced and exported graphs keep stp's two ops. Only while AOTInductor compiles do they turn into what it can put in a
package. Nothing here may branch on a number of rows, as the package would keep that branch for all sizes. Like `op.py`,
this needs private names of torch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from stp.codegen.matmul import MatmulPlan
from stp.codegen.plan import Kernel
from stp.codegen.tile_kernel import TileKernel
from stp.ir import Sizes
from stp.runtime.devices import limits
from stp.runtime.executor import Executor
from stp.runtime.op import op
from stp.runtime.routine import Routine
from stp.runtime.runners import Runner


def export(
    function: Callable[..., Any], args: Sequence[Any], dynamic_shapes: Any = None
) -> torch.export.ExportedProgram:
    """As `torch.export.export`, for a function or module that may differentiate inside, as one with forces does."""
    from torch.fx.experimental import _config
    from torch.fx.experimental.proxy_tensor import make_fx

    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the function's arguments, but is a {type(args).__name__}")
    # Otherwise sizes that happen to be equal in the example are taken for one: three atoms for three coordinates.
    with _config.patch(use_duck_shape=False), torch.enable_grad():  # type: ignore[attr-defined]
        graph = make_fx(lambda *given: function(*given), tracing_mode="symbolic", _allow_non_fake_inputs=True)(*args)
    return torch.export.export(graph, tuple(args), dynamic_shapes=dynamic_shapes)


def expand_run(text: str, inputs: list[Tensor], indices: list[Tensor], counts: list[int]) -> list[Tensor]:
    """`stp::run` as torch's own ops and Triton kernels, by the plan for many rows."""
    routine, device, dtype = Routine.from_text(text), inputs[0].device, inputs[0].dtype
    if dtype.itemsize < 4:
        return [y.to(dtype) for y in expand_run(text, [x.float() for x in inputs], indices, counts)]
    target = routine.target(limits(device, routine.backend), dtype, indices, counts[0], any_batch=True)
    found = replace(routine.planned(target), piece=None)
    return Executor(found, device, dtype, _traced_kind).bind(Sizes.of(counts))(inputs, indices)


def _traced_kind(kernel: Kernel) -> type[Runner]:
    if isinstance(kernel, MatmulPlan):
        from stp.runtime.deploy_aten import TracedLibraryRunner

        return TracedLibraryRunner

    from stp.runtime.deploy_runners import TracedRunner, TracedTileRunner

    return TracedTileRunner if isinstance(kernel, TileKernel) else TracedRunner


def expand_index(index: Tensor, rows: int, group: bool, name: str) -> Tensor:
    """`stp::prepare_index` as torch's own ops. Inductor's own check would let negative values wrap around."""
    # Inductor would fit `all` to the example's length, and one block would then walk a long index a few entries a step.
    # It also tries each kernel on integers that are all zero, so zero has to mean that all is well.
    outside = ((index < 0) | (index >= rows)).long()
    seen = index.new_zeros(2, dtype=torch.int32).scatter(0, outside, 1)
    torch._assert_async(seen[1] == 0, f"{name} is out of range")
    # Later kernels may start before the assertion has stopped the program.
    checked = index.clamp(max=rows - 1).clamp(min=0).int()
    return expand_grouped(checked, rows) if group else checked


def expand_grouped(index: Tensor, rows: int) -> Tensor:
    """As `indices.grouped`, with keys that are wide enough for any number of rows."""
    # Inductor would otherwise take the example's length as a sign that no index has more than 32,767 entries.
    with torch.fx.traceback.annotate({"fallback_to_eager": True}):
        keys, order = index.sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(rows + 1, dtype=keys.dtype, device=index.device), out_int32=True)
    return torch.cat([index, order.int(), starts])


def _rule(expand: Callable[..., Any], mode: Any, called: Any, types: Any, args: Any, kwargs: Any) -> Any:
    from torch._inductor.virtualized import V

    if not V.aot_compilation:
        return mode.__torch_dispatch__(called, types, args, kwargs)
    with mode:
        return expand(*args, **kwargs)


_library = torch.library.Library("stp", "FRAGMENT")
for _op, _expand in ((op, expand_run), (torch.ops.stp.prepare_index.default, expand_index)):
    torch.library.register_torch_dispatch(_op, FunctionalTensorMode, functools.partial(_rule, _expand), lib=_library)
