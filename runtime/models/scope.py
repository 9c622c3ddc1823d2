"""Indices that are prepared once for all the layers of one call of a model, and forgotten when it returns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from stp.runtime.convolution import Graph
from stp.runtime.indices import RowIndex, prepare_index
from stp.runtime.models.replacement import Draw, Replacement, is_plain

_MADE: ContextVar[dict[Any, Any] | None] = ContextVar("made", default=None)
_NOT_ONE_HOT = "stp: the species are not one-hot. Let that tensor require a gradient, which selects the general product"


class Scope(Replacement):
    """For the outermost module of a model: its own forward, during which `once` remembers."""

    summary, surrounds = "its own forward, with indices prepared once for all layers", True
    baked: tuple[str, ...] = ()

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return NotImplemented
        with remembering():
            return self.within(*arguments, **named)

    def within(self, *arguments: Any, **named: Any) -> Any:
        return self.original(*arguments, **named)

    def example(self, draw: Draw) -> None:
        return None


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    token = _MADE.set({})
    try:
        yield
    finally:
        _MADE.reset(token)


def once[Made](make: Callable[..., Made], tensor: Tensor, *options: int) -> Made:
    """`make(tensor, *options)`, remembered until the surrounding `Scope` ends if there is one."""
    made = None if torch.compiler.is_dynamo_compiling() else _MADE.get()
    if made is None:
        return make(tensor, *options)
    key = make, id(tensor), str(options)  # symbolic sizes have no hash
    if key not in made:
        made[key] = make(tensor, *options), tensor  # while it is held, no other tensor has its id
    return made[key][0]


def graph_of(edge_index: Tensor, rows: int, senders: int = 0) -> Graph:
    """The graph of an index of shape [2, edges], whose row number `senders` holds the senders."""
    return once(_graph, edge_index, rows, senders)


def species_of(one_hot: Tensor) -> RowIndex | None:
    """The prepared index of the ones, or None if the tensor cannot be treated as an index.

    Only on a CPU can its values decide that. Elsewhere the device asserts that it is one-hot, and nothing waits.
    """
    return None if one_hot.requires_grad or one_hot.dim() != 2 else once(_species, one_hot)


def _graph(edge_index: Tensor, rows: int, senders: int) -> Graph:
    return Graph(edge_index[senders], edge_index[1 - senders], rows)


def _species(one_hot: Tensor) -> RowIndex | None:
    index = one_hot.argmax(1)
    exact = (one_hot == torch.zeros_like(one_hot).scatter_(1, index[:, None], 1)).all()
    if not (is_plain(one_hot) and one_hot.is_cpu):
        torch._assert_async(exact, _NOT_ONE_HOT)
    elif not exact:
        return None
    return prepare_index(index, one_hot.shape[1])
