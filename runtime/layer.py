"""What the modules share: one compiled descriptor, and e3nn's handling of weights and saved state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stp.descriptors.irreps import Irreps
from stp.lower import Recurrence
from stp.polynomial import Descriptor
from stp.runtime.compiled import Compiled
from stp.runtime.indices import Index

# The inputs of `compiled`, its `gather`, and the leading axes if they had to be joined into one.
Arranged = tuple[tuple[Tensor, ...], dict[int, Index] | None, Sequence[int] | None]


class Layer(nn.Module):
    """A module whose every call is one call of `compiled`."""

    def __init__(self, descriptor: Descriptor | Recurrence, backend: str) -> None:
        super().__init__()
        self.compiled = Compiled(descriptor, backend=backend)

    @property
    def descriptor(self) -> Descriptor:
        return self.compiled.descriptor

    @property
    def _run(self) -> Callable[..., Any]:
        """Calls `compiled`. The usual way to a submodule takes as long as a small launch."""
        return self._modules["compiled"].forward  # type: ignore[union-attr]

    def operands(self, *arguments: Any, **named: Any) -> tuple[Tensor, ...]:
        """The inputs of `compiled` for a call of the module with these arguments."""
        raise NotImplementedError

    def _arranged(self, *arguments: Any, **named: Any) -> Arranged:
        """A layer that gathers overrides this, and finds its operands here."""
        return self.operands(*arguments, **named), None, None

    def explain(self, *arguments: Any, device: Any = None, **named: Any) -> str:
        """The plan for a call with these arguments, and why it was chosen."""
        operands, gather, _ = self._arranged(*arguments, **named)
        return self.compiled.explain(*operands, device=device, gather=gather)

    def source(self, *arguments: Any, device: Any = None, **named: Any) -> str:
        """The code generated for a call with these arguments."""
        operands, gather, _ = self._arranged(*arguments, **named)
        return self.compiled.source(*operands, device=device, gather=gather)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"


class WeightedLayer(Layer):
    """A layer whose flat weights are either its own or come with each call."""

    weight: Tensor
    output_mask: Tensor
    instructions: list[Any]

    def __init__(
        self, descriptor: Descriptor, backend: str, internal_weights: bool, shared_weights: bool | None
    ) -> None:
        super().__init__(descriptor, backend)
        self.internal_weights, self.shared_weights = bool(internal_weights), shares(shared_weights)
        if self.internal_weights and not self.shared_weights:
            raise ValueError(
                "internal weights are shared by all rows, so internal_weights=True needs shared_weights=True"
            )

    def _add_parameter(self, name: str, initial: Callable[..., Tensor], shape: tuple[int, ...]) -> None:
        """A parameter if the module owns one, else the empty buffer that e3nn's state dicts have in its place."""
        if self.internal_weights and all(shape):
            self.register_parameter(name, nn.Parameter(initial(shape)))
        else:
            self.register_buffer(name, torch.empty(0))

    def _add_output_mask(self, irreps_out: Irreps, reached: Iterable[int]) -> None:
        mask, columns = torch.zeros(irreps_out.dim), irreps_out.slices()
        for block in set(reached):
            mask[columns[block]] = 1
        self.register_buffer("output_mask", mask)

    def _resolve(self, name: str, given: Tensor | None, size: int) -> Tensor | None:
        """The tensor to use for the operand `name`, or None if the descriptor has no such operand."""
        if given is None:
            if not size:
                return None
            if not self.internal_weights:
                raise ValueError(
                    f"{name} is missing: with internal_weights=False each call needs one of {size} columns"
                )
            return getattr(self, name)
        if not isinstance(given, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(given).__name__}")
        if not size:
            if given.numel():
                raise ValueError(f"{name} has shape {tuple(given.shape)}, but this module takes no {name}")
            return None
        return given

    def _check_shared(self, name: str, flat: Tensor) -> None:
        if self.shared_weights and flat.ndim > 1 and flat.numel() != flat.shape[-1]:
            raise ValueError(f"{name} has shape {tuple(flat.shape)}, but shared_weights=True needs a single row")

    def _weights(self, weight: Any) -> Tensor | None:
        raise NotImplementedError

    def _weighted_instructions(self) -> list[int]:
        raise NotImplementedError

    def weight_views(self, weight: Tensor | None = None, yield_instruction: bool = False) -> Iterator[Any]:
        """A view of the weights of each instruction that has any, or (number, instruction, view) for each."""
        flat = self._weights(weight)
        flat = self.weight if flat is None else flat
        start = 0
        for number in self._weighted_instructions():
            instruction = self.instructions[number]
            size = math.prod(instruction.path_shape)
            view = flat.narrow(-1, start, size).unflatten(-1, instruction.path_shape)
            yield (number, instruction, view) if yield_instruction else view
            start += size

    def weight_view_for_instruction(self, instruction: int, weight: Tensor | None = None) -> Tensor:
        if not -(count := len(self.instructions)) <= instruction < count:
            raise IndexError(f"there is no instruction {instruction}: the module has {count}")
        wanted = instruction % count
        for number, _, view in self.weight_views(weight, yield_instruction=True):
            if number == wanted:
                return view
        raise ValueError(f"instruction {instruction} has no weights")


def check_features(name: str, x: Tensor) -> None:
    """For a layer that reshapes an input before `compiled` checks it."""
    if not isinstance(x, Tensor) or x.dim() == 0:
        raise TypeError(
            f"{name} must be a tensor with at least one axis, but is {x.shape if isinstance(x, Tensor) else type(x)}"
        )


def shares(shared_weights: bool | None) -> bool:
    return shared_weights is None or bool(shared_weights)
