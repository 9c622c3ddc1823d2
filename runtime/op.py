"""The torch op that runs any routine. Its derivatives call it again, so they exist to every order.

`torch.library.register_autograd` gives silent zeros in forward mode, and `autograd.Function` wrong values under nested
forward mode, so the op is registered as torch's own are. That takes private names of torch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from stp.ir import Sizes
from stp.runtime.executor import shape
from stp.runtime.indices import grouped_length
from stp.runtime.mapping import mapped_call
from stp.runtime.routine import Routine
from stp.runtime.tracing import never_compiled, plain_eager, refuse_lost_derivatives, refuse_torchscript, watched

_LEGACY_LEVELS = 64  # torch's limit on nesting its older vmap

_library = torch.library.Library("stp", "FRAGMENT")
_library.define(
    "run(str routine, Tensor[] inputs, Tensor[] indices, SymInt[] counts) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
op = torch.ops.stp.run.default


class _Direct(torch._ops.OpOverload):
    """Compiled graphs call the op itself, and would spend longer in the dispatcher than on a small launch."""

    @never_compiled
    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        direct = len(arguments) == 4 and not torch.is_grad_enabled() and not watched()
        if direct and plain_eager([*arguments[1], *arguments[2]]):
            refuse_lost_derivatives(arguments[1])
            return _real(*arguments)
        return self._op(*arguments, **named)


op.__class__ = _Direct


def run(
    routine: Routine, inputs: Sequence[Tensor], indices: Sequence[Tensor], counts: Sequence[int]
) -> Sequence[Tensor]:
    """Call the op, or go around the dispatcher where nothing could tell the difference."""
    if not plain_eager(inputs):
        refuse_torchscript()
        return op(routine.text, list(inputs), list(indices), list(counts))
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return run_plainly(routine, inputs, indices, counts)
    return routine.execute(inputs, indices, counts)


def run_plainly(
    routine: Routine, inputs: Sequence[Tensor], indices: Sequence[Tensor], counts: Sequence[int]
) -> Sequence[Tensor]:
    """Record the call for autograd, without the dispatcher."""
    # Asking about a leaf that `autograd.grad` returns costs an exception, which takes ten times as long as a view.
    if several := _several_vary(inputs):
        inputs = [x[...] if x.requires_grad and x.is_leaf and type(x) is Tensor else x for x in inputs]
    return _apply((routine, indices, counts, several, None), *inputs)


def _several_vary(inputs: Sequence[Tensor]) -> bool:
    """Otherwise, a backward pass that reaches the call needs its one gradient, and nothing is asked."""
    return sum([x.requires_grad for x in inputs]) > 1


class _Derivatives(torch.autograd.function._SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        routine, indices, counts, _, below = call
        ctx.call = call[:-1]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        if below is None:
            return tuple(routine.execute(inputs, indices, counts))
        ctx.save_for_forward(*inputs)
        return tuple(below())

    @staticmethod
    @never_compiled  # after a graph break, torch.compile would trace the planner from here
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        routine, indices, counts, several = ctx.call
        needed, nodes = ctx.needs_input_grad[1:], ctx.next_functions if several else ()
        wanted = tuple([n for n, needs in enumerate(needed) if needs and (not several or _awaited(nodes[n][0]))])
        given = {n: gradient for n, gradient in enumerate(gradients) if gradient is not None}
        found: dict[int, Tensor] = {}
        if wanted and given:
            results = run(routine.vjp(wanted, tuple(given)), (*ctx.saved_tensors, *given.values()), indices, counts)
            found = dict(zip(wanted, results, strict=True))
        return None, *map(found.get, range(len(needed)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        routine, indices, counts, _ = ctx.call
        varied = {n: tangent for n, tangent in enumerate(tangents) if tangent is not None}
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            inputs = [*primals, *(tangent.to(primals[0].dtype) for tangent in varied.values())]
            return tuple(run(routine.jvp(tuple(varied)), inputs, indices, counts))


_apply = _Derivatives.apply  # type: ignore[attr-defined]


def _awaited(node: Any) -> bool:
    """Whether this backward pass uses the gradient: weights require one even when only forces are asked for."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # for a leaf that `autograd.grad` returns, and outside the engine
        return True


@never_compiled  # where torch.compile leaves a caller to Python, as under `func.grad`, it would go on to trace this
def _autograd(keys: Any, text: str, inputs: list[Tensor], indices: list[Tensor], counts: list[int]) -> list[Tensor]:
    reverse, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
    refuse_lost_derivatives(inputs)
    if not (reverse and any(x.requires_grad for x in inputs)) and plain_eager([*inputs, *indices]):
        return _real(text, inputs, indices, counts)

    def below() -> list[Tensor]:
        with (
            torch.set_grad_enabled(reverse),
            forward_ad._set_fwd_grad_enabled(forward),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return op.redispatch(keys & torch._C._after_autograd_keyset, text, inputs, indices, counts)

    with enable_single_level_autograd_function():
        return list(_apply((Routine.from_text(text), indices, counts, _several_vary(inputs), below), *inputs))


@never_compiled
def _real(text: str, inputs: list[Tensor], indices: list[Tensor], counts: list[int]) -> list[Tensor]:
    (routine, shapes, lengths), dtype, device = _expected(text, *counts), inputs[0].dtype, inputs[0].device
    # A traced graph calls this without the checks that were made while it was traced.
    for number, (x, needed) in enumerate(zip(inputs, shapes, strict=True)):
        if x.shape != needed or x.dtype is not dtype or x.device != device:
            raise ValueError(
                f"input {number} is {list(x.shape)}, {x.dtype}, on {x.device}, "
                f"but the traced call needs {list(needed)}, {dtype}, on {device}"
            )
    for index, allowed in zip(indices, lengths, strict=True):
        if index.shape[0] not in allowed or index.device != device:
            raise ValueError(f"an index lacks the {counts[0]} entries on {device} of the traced call")
    return routine.execute(inputs, indices, counts)


@functools.lru_cache(maxsize=256)
def _expected(text: str, *counts: int) -> tuple[Routine, list[tuple[int, ...]], list[tuple[int, int]]]:
    """The routine, the shapes of its inputs, and the lengths that each index may have."""
    routine, sizes = Routine.from_text(text), Sizes.of(counts)
    lengths = [(sizes.batch, grouped_length(sizes.batch, rows)) for rows in sizes.indexed]
    return routine, [shape(buffer, sizes) for buffer in routine.program.inputs], lengths


def _fake(text: str, inputs: list[Tensor], indices: list[Tensor], counts: list[int]) -> list[Tensor]:
    sizes = Sizes.of(counts)
    return [inputs[0].new_empty(shape(buffer, sizes)) for buffer in Routine.from_text(text).program.outputs]


def _vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    outputs = mapped_call(op, info.batch_size, [*axes[1], *axes[2]], *arguments)
    return outputs, [0] * len(outputs)


def _batched(text: str, inputs: list[Tensor], indices: list[Tensor], counts: list[int]) -> list[Tensor]:
    """For the older vmap behind `is_grads_batched`, whose tensors do not tell their level.

    Removing a level that a tensor lacks gives it an axis of the length asked for, here zero.
    """
    for level in reversed(range(_LEGACY_LEVELS)):
        bare = [torch._remove_batch_dim(x, level, 0, 0) for x in inputs]
        if size := max(x.shape[0] for x in bare):
            axes = [0 if x.shape[0] else None for x in bare] + [None] * len(indices)
            inputs = [x if x.shape[0] else whole for x, whole in zip(bare, inputs, strict=True)]
            outputs = mapped_call(op, size, axes, text, inputs, indices, counts)
            return [torch._add_batch_dim(y, 0, level) for y in outputs]
    return _fake(text, inputs, indices, counts)  # the batch is empty


_library.impl("run", _real, "CompositeExplicitAutograd")
_library.impl("run", _autograd, "Autograd", with_keyset=True)
_library.impl("run", _batched, "Batched")
torch.library.register_fake("stp::run", _fake, lib=_library)
torch.library.register_vmap("stp::run", _vmap, lib=_library)
