"""Tell plain eager calls from traced and transformed ones. Like `op.py`, this needs private names of torch."""

from __future__ import annotations

import functools
import traceback
import types
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
current_device_index = torch._C._accelerator_getDeviceIndex
_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
_transformed, _scripted = torch._C._are_functorch_transforms_active, torch._C._is_tracing


def constant_when_traced[Function: Callable[..., Any]](function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which takes a second to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """As `torch.compiler.disable`, for a function that only torch calls, and at no cost to import or to call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# torch.compile cannot trace a module's construction. It runs a constant function for real instead, and can then find
# the module only as an attribute of an object that it already knows.
KEPT = types.SimpleNamespace()


def keep(name: str, build: Callable[[], torch.nn.Module]) -> str:
    """Make sure that `KEPT` has a module of this name, and return the name."""
    if not hasattr(KEPT, name):
        setattr(KEPT, name, build())
    return name


def likeness(inputs: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A quick test of whether other inputs, and the modes that torch is in, are like these in all but their rows."""
    sizes: Any = [[None, x.shape[1]] if x.dim() == 2 else list(x.shape) for x in inputs]
    strides: Any = [[None] * x.dim() for x in inputs]
    guards = torch._C._dynamo.guards.TensorGuards(*inputs, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    count, check = len(inputs), guards.check
    # The guards miss dual numbers, and the dispatch modes of torch's own tracers.
    return lambda others: len(others) == count and check(*others) and not _modes() and forward_ad._current_level < 0


def plain_eager(inputs: Sequence[Tensor]) -> bool:
    """Whether nothing could tell if a call on these tensors went around the dispatcher."""
    for x in inputs:
        # Kernels read memory, which some tensors lack, and which holds the other sign for a lazy negation.
        if (
            type(x) not in PLAIN_TENSORS
            or not torch._C._has_storage(x)
            or x.is_meta
            or x._is_zerotensor()
            or x.is_neg()
        ):
            return False
    return (
        not _modes()
        and not _transformed()
        and forward_ad._current_level < 0
        and not _scripted()
        and not (_function_modes() and torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch))
    )


def watched() -> bool:
    """Whether a profiler or a function mode would miss an op of a graph."""
    return torch.autograd.profiler._is_profiler_enabled or _function_modes()


def allocator(rows: int, size: int, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Makes uninitialised matrices on the current device of this kind, as Inductor does.

    `torch.empty` takes twice as long, and in deterministic mode fills them, which takes as long as a kernel.
    """
    return functools.partial(
        getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}"), (rows, size), (max(1, size), 1), dtype
    )


def lasting_tensor(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that outlives the call that makes it.

    In a first call, torch.compile's CUDA graphs take all that the calling thread allocates into a pool that they reuse.
    """
    if device.type == "cpu" or _modes():
        return torch.tensor(values, dtype=dtype, device=device)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.tensor, values, dtype=dtype, device=device).result()


def refuse_torchscript() -> None:
    """Its tracer turns sizes into tensors, and cannot record a list of them."""
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record stp's op: use stp.export or torch.compile")


def refuse_lost_derivatives(inputs: Sequence[Tensor]) -> None:
    """Raise if a compiled backward pass calls the op under `create_graph=True`. Its results are constants to autograd.

    Torch means to raise once they are differentiated, but does so in a node that `autograd.grad` skips unless the graph
    saved a tensor that is asked about. Torch 2.11 may make no such node, and then leaves gradients enabled.
    """
    if not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled():  # as in an ordinary backward pass
        return
    if not hasattr(getattr(torch._C._current_autograd_node(), "_forward_cls", None), "_aot_id"):
        return
    # Checkpointing repeats forward calls under the same node, and those are fine.
    if torch.is_grad_enabled():
        lost = plain_eager(inputs) and not any(x.requires_grad for x in inputs)
    else:
        lost = any(frame.f_code.co_name == "_double_backward" for frame, _ in traceback.walk_stack(None))
    if lost:
        raise RuntimeError(
            "torch.compile does not support double backward. To train on these gradients, take them inside the "
            "compiled function with torch.func.grad. Otherwise, leave out create_graph=True"
        )
