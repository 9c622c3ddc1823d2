"""`stp.compile`: a descriptor as a torch module."""

from __future__ import annotations

import copy
import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stp.checks import choose
from stp.codegen.plan import Plan
from stp.codegen.planner import BACKENDS, rows_in_a_launch
from stp.ir import BATCHED, SHARED, Sizes, encode_rows
from stp.lower import Recurrence, lower
from stp.passes import normalize
from stp.polynomial import Descriptor, as_polynomial
from stp.runtime import deploy  # noqa: F401  (it registers what AOTInductor makes of the ops)
from stp.runtime.devices import TRITON_DEVICES, DeviceLike, find_device, limits
from stp.runtime.indices import Index, RowIndex
from stp.runtime.op import op, run
from stp.runtime.routine import Routine
from stp.runtime.shortcut import IndexUse, Shortcut
from stp.runtime.tracing import constant_when_traced, plain_eager

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_BATCHED, _SHARED = encode_rows(BATCHED), encode_rows(SHARED)
_LIVE: weakref.WeakSet[Compiled] = weakref.WeakSet()


class _Call(NamedTuple):
    """A call in the op's terms."""

    codes: tuple[int, ...]  # how each input, then each output, finds its row
    inputs: list[Tensor]
    indices: list[Tensor]
    counts: list[int]
    leading: Sequence[int]  # the outputs' leading axes
    uses: Sequence[IndexUse] = ()


class Compiled(torch.nn.Module):
    """A descriptor as a differentiable function of its inputs. Later edits to the descriptor do not reach it."""

    def __init__(self, descriptor: Descriptor | Recurrence, backend: str = "auto") -> None:
        super().__init__()
        self.backend = choose("backend", backend, BACKENDS)
        self._descriptor = copy.copy(descriptor)
        self._build()

    def _build(self) -> None:
        polynomial = self._descriptor if isinstance(self._descriptor, Recurrence) else as_polynomial(self._descriptor)
        if not polynomial.inputs:
            raise ValueError("a descriptor needs an input to be compiled: it gives the batch, dtype and device")
        self._routine = Routine.of(normalize(lower(polynomial)), self.backend)
        self.text = self._routine.text
        self.names = [x.name or f"input {number}" for number, x in enumerate(polynomial.inputs)]
        self._meanings = [x.meaning for x in polynomial.inputs]
        self.widths = [x.size for x in polynomial.inputs]
        self._outputs = len(polynomial.outputs)
        self._multiplies = self._routine.multiplies
        self._least_grouped = rows_in_a_launch(self._routine.program) if self.backend == "auto" else 0
        self._shortcut: Shortcut | None = None
        _LIVE.add(self)

    @staticmethod
    def with_text(text: str) -> Compiled:
        """A module in use that has this text. torch.compile can hand a string to untraced code, but not a module."""
        return next(compiled for compiled in list(_LIVE) if compiled.text == text)

    def __getstate__(self) -> dict[str, Any]:
        derived = (
            "_routine",
            "text",
            "names",
            "_meanings",
            "widths",
            "_outputs",
            "_shortcut",
            "_multiplies",
            "_least_grouped",
        )
        return {key: value for key, value in super().__getstate__().items() if key not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._build()

    @property
    def descriptor(self) -> Any:
        return copy.copy(self._descriptor)

    def extra_repr(self) -> str:
        return f"{', '.join(self.names)}, backend={self.backend!r}"

    def forward(
        self,
        *inputs: Tensor,
        gather: Mapping[int, Index] | None = None,
        scatter: Index | None = None,
        rows: int | None = None,
    ) -> Any:
        """The output, or a tuple if there are several. The inputs' leading axes broadcast.

        With `gather={n: index}`, row `e` of the batch reads row `index[e]` of input `n`. With `scatter=index`, it is
        added to row `index[e]` of an output that has `rows` rows.
        """
        if torch.compiler.is_compiling():
            codes, tensors, indices, counts, leading, _ = self._call(inputs, gather, scatter, rows)
            outputs = op(_text_with_rows(self.text, codes), tensors, indices, counts)
        elif self._shortcut and (outputs := self._shortcut(inputs, gather, scatter, rows)):
            return outputs[0] if self._outputs == 1 else tuple(outputs)
        else:
            codes, tensors, indices, counts, leading, uses = self._call(inputs, gather, scatter, rows)
            routine = self._routine.with_rows(codes)
            outputs = run(routine, tensors, indices, counts)
            unchanged = len(leading) == 1 and all(map(operator.is_, tensors, inputs))
            if unchanged and len(uses) == len(gather or ()) + (scatter is not None) and plain_eager(inputs):
                vars(self)["_shortcut"] = Shortcut(routine, inputs, uses, gather)
        if len(leading) != 1:
            outputs = [output.reshape(*leading, output.shape[1]) for output in outputs]
        return outputs[0] if self._outputs == 1 else tuple(outputs)

    def explain(self, *inputs: Tensor, device: DeviceLike | None = None, **indexing: Any) -> str:
        """The plan for this call and its reasons, on the inputs' device or on another, such as "cuda" or "h100"."""
        found, sizes = self._plan(inputs, device, **indexing)
        return found.explain(sizes)

    def source(self, *inputs: Tensor, device: DeviceLike | None = None, **indexing: Any) -> str:
        """The code that this call would run."""
        return self._plan(inputs, device, **indexing)[0].source()

    def _plan(
        self,
        inputs: Sequence[Tensor],
        device: DeviceLike | None,
        gather: Mapping[int, Index] | None = None,
        scatter: Index | None = None,
        rows: int | None = None,
    ) -> tuple[Plan, Sizes]:
        call = self._call(inputs, gather, scatter, rows, group=True)
        found = limits(inputs[0].device, self.backend) if device is None else find_device(device, self.backend)
        routine = self._routine.with_rows(call.codes)
        target = routine.target(found, call.inputs[0].dtype, call.indices, call.counts[0])
        return routine.planned(target), Sizes.of(call.counts)

    def _call(
        self,
        inputs: Sequence[Tensor],
        gather: Mapping[int, Index] | None,
        scatter: Index | None,
        rows: int | None,
        group: bool = False,
    ) -> _Call:
        tensors = self._checked(inputs)
        if scatter is None and rows is not None:
            raise ValueError("rows is the number of rows to scatter to, but there is no scatter")
        if gather is not None and not isinstance(gather, Mapping):
            raise ValueError(f"gather must map inputs' positions to indices, but is a {type(gather).__name__}")
        if gather or scatter is not None:
            group = group or self.backend not in ("auto", "matmul")
            group = group or (self.backend == "auto" and tensors[0].device.type in TRITON_DEVICES)
            return self._indexed(tensors, gather or {}, scatter, rows, group)
        leading = self._broadcast([x.shape[:-1] for x in tensors])
        batch = math.prod(leading)
        codes = [_SHARED if _is_shared(x, leading) else _BATCHED for x in tensors]
        tensors = [
            _flat(x, leading, batch) if code == _BATCHED else _vector(x) for x, code in zip(tensors, codes, strict=True)
        ]
        return _Call((*codes, *[_BATCHED] * self._outputs), tensors, [], [batch], leading)

    def _indexed(
        self, tensors: list[Tensor], gather: Mapping[int, Index], scatter: Index | None, rows: int | None, group: bool
    ) -> _Call:
        if not all(isinstance(position, int) and 0 <= position < len(tensors) for position in gather):
            raise ValueError(f"gather takes inputs' positions, 0 to {len(tensors) - 1}, but has {list(gather)}")
        given: list[Index] = []
        prepared: list[RowIndex] = []
        uses: list[IndexUse] = []

        def number(use: IndexUse, index: Index, rows: int | None) -> int:
            name = use.name
            for known, earlier in enumerate(given):
                if earlier is index and prepared[known].rows == rows:
                    return known
            given.append(index)
            uses.append(use)
            prepared.append(use.prepare(index, rows))
            if prepared[-1].tensor.device != tensors[0].device:
                raise ValueError(
                    f"{name} is on {prepared[-1].tensor.device}, but the inputs are on {tensors[0].device}"
                )
            if prepared[-1].length != prepared[0].length:
                raise ValueError(
                    f"{name} has {prepared[-1].length} entries, but another index has {prepared[0].length}"
                )
            return len(given) - 1

        output = _BATCHED if scatter is None else number(IndexUse("scatter", None, group), scatter, rows)
        for position in gather:
            if tensors[position].dim() != 2:
                shape = list(tensors[position].shape)
                raise ValueError(f"{self.names[position]} is gathered, so it needs two axes, but has shape {shape}")
        # With nothing to scatter, the widest gathered input is grouped instead, if that repays the sorting: it lets
        # matrices reach tensor cores, and spares a gradient its atomic adds.
        gathered = {}
        least = self._least_grouped if not torch.compiler.is_compiling() and plain_eager(tensors) else 0
        for n in sorted(gather, key=lambda position: -self.widths[position]):
            learns = tensors[n].requires_grad and torch.is_grad_enabled()
            repays = group and not prepared and (learns or self._multiplies)
            use = IndexUse(f"the index of {self.names[n]}", n, repays, 0 if learns else least)
            gathered[n] = number(use, gather[n], tensors[n].shape[0])
        batch, codes = prepared[0].length, []
        for position, x in enumerate(tensors):
            if position in gathered:
                codes.append(gathered[position])
            elif _is_shared(x, [batch]) and x.dim() <= 2:
                codes.append(_SHARED)
                tensors[position] = _vector(x)
            elif x.dim() == 2 and x.shape[0] == batch:
                codes.append(_BATCHED)
            else:
                raise ValueError(f"{self.names[position]} has shape {list(x.shape)}, but the index has {batch} entries")
        counts = [batch, *(index.rows for index in prepared)]
        return _Call(
            (*codes, *[output] * self._outputs), tensors, [index.tensor for index in prepared], counts, [batch], uses
        )

    def _checked(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if len(inputs) != len(self.widths):
            raise TypeError(f"expected {len(self.widths)} inputs ({', '.join(self.names)}), but got {len(inputs)}")
        for name, width, meaning, x in zip(self.names, self.widths, self._meanings, inputs, strict=True):
            if not isinstance(x, Tensor) or x.dtype not in _DTYPES or x.layout is not torch.strided:
                found = f"{x.dtype} with layout {x.layout}" if isinstance(x, Tensor) else type(x)
                raise TypeError(f"{name} must be a dense floating-point tensor, but is {found}")
            if x.dim() == 0 or x.shape[-1] != width:
                raise ValueError(f"{name} has {x.shape[-1] if x.dim() else 'no'} columns, but {meaning} needs {width}")
            if x.device != inputs[0].device:
                raise ValueError(f"{name} is on {x.device}, but {self.names[0]} is on {inputs[0].device}")
        tensors = list(inputs)
        if any(x.dtype != inputs[0].dtype for x in inputs):
            if autocasting(inputs[0]):
                tensors = [x.float() if x.dtype.itemsize < 4 else x for x in inputs]
            for name, x in zip(self.names, tensors, strict=True):
                if x.dtype != tensors[0].dtype:
                    raise TypeError(f"{name} is {x.dtype}, but {self.names[0]} is {tensors[0].dtype}")
        return tensors

    def _broadcast(self, shapes: Sequence[Sequence[int]]) -> Sequence[int]:
        leading = [1] * max([len(shape) for shape in shapes])
        for name, shape in zip(self.names, shapes, strict=True):
            for axis, extent in enumerate(shape, len(leading) - len(shape)):
                if leading[axis] == 1:
                    leading[axis] = extent
                elif extent != 1 and extent != leading[axis]:
                    others = ", ".join(
                        f"{n} has {list(s)}" for n, s in zip(self.names, shapes, strict=True) if n != name
                    )
                    raise ValueError(f"{name} has leading axes {list(shape)}, which do not broadcast: {others}")
        return leading


def compile(descriptor: Descriptor, backend: str = "auto") -> Compiled:
    """A torch module that computes the descriptor. `backend` is "auto", "triton", "lane", "tile" or "matmul"."""
    return Compiled(descriptor, backend)


def autocasting(x: Tensor) -> bool:
    """Whether torch may have lowered the precision of some inputs and not of others."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _is_shared(x: Tensor, leading: Sequence[int]) -> bool:
    """One row for the whole batch. A batch of one keeps the plan, and so the kernels, of larger batches."""
    return x.dim() == 1 or (math.prod(x.shape[:-1]) == 1 and math.prod(leading) != 1)


def _vector(x: Tensor) -> Tensor:
    return x if x.dim() == 1 else x.reshape(x.shape[-1])


def _flat(x: Tensor, leading: Sequence[int], batch: int) -> Tensor:
    return x if len(leading) == 1 else x.expand(*leading, x.shape[-1]).reshape(batch, x.shape[-1])


@constant_when_traced
def _text_with_rows(text: str, codes: tuple[int, ...]) -> str:
    return Routine.from_text(text).with_rows(codes).text
