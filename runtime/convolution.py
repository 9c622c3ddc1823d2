"""Graph convolution: a tensor product on every edge, summed into the edges' receivers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stp.checks import choose
from stp.runtime.compiled import Compiled
from stp.runtime.indices import RowIndex
from stp.runtime.layer import Layer
from stp.runtime.radial import Radial, folded, matrix_product, with_radial

# Expanded weights are kept for the backward pass up to this size. Larger ones are made in pieces, and again there.
MOST_WEIGHT_BYTES = 4 * 2**30
MOST_CPU_WEIGHT_BYTES = 32 * 2**20  # malloc maps larger arrays anew in every call, which costs more than recomputing


class Graph:
    """Edges that are checked and grouped by receiver once, for any number of layers and derivatives.

    There are `rows` receivers, and as many senders unless `sender_rows` says otherwise. The graph keeps its own copy
    of the indices.
    """

    def __init__(self, senders: Tensor, receivers: Tensor, rows: int, sender_rows: int | None = None) -> None:
        self.receivers = RowIndex.of("receivers", receivers, rows, group=True)
        # Repeatable gradients add up by sender, too.
        by_sender = not torch.compiler.is_compiling() and torch.are_deterministic_algorithms_enabled()
        self.senders = RowIndex.of("senders", senders, rows if sender_rows is None else sender_rows, by_sender)
        if self.senders.tensor.device != self.receivers.tensor.device:
            devices = self.senders.tensor.device, self.receivers.tensor.device
            raise ValueError(f"senders is on {devices[0]}, but receivers is on {devices[1]}")
        if self.senders.length != self.receivers.length:
            raise ValueError(f"senders has {self.senders.length} entries, but receivers has {self.receivers.length}")

    def degrees(self) -> Tensor:
        """The number of edges into each receiver."""
        return self.receivers.counts()

    def __repr__(self) -> str:
        return f"Graph({self.senders.length} edges, {self.senders.rows} senders, {self.receivers.rows} receivers)"


class _Call(NamedTuple):
    compiled: Compiled
    inputs: Sequence[Tensor]
    gather: dict[int, RowIndex]
    graph: Graph
    first: Compiled | None = None  # makes the weights from the first two inputs


class Convolution(nn.Module):
    """out[r] = sum, over the edges e into r, of product(x[senders[e]], y[e], weight[e]).

    No message is written to memory. With `reduce="mean"` the sum is divided by the number of those edges.
    """

    def __init__(self, product: Layer, reduce: str = "sum") -> None:
        super().__init__()
        if not isinstance(product, Layer) or not {"x", "y"} <= set(product.compiled.names):
            raise TypeError(f"product must be one of stp's tensor products of x and y, but is {type(product).__name__}")
        self.product, self.reduce = product, choose("reduce", reduce, ("sum", "mean"))

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        weight: Tensor | Radial | Sequence[Tensor | None] | None,
        senders: Tensor | Graph,
        receivers: Tensor | None = None,
        rows: int | None = None,
    ) -> Tensor:
        """`senders` may be a `Graph`, in place of all three last arguments. `rows` defaults to `len(x)`.

        `weight` is the product's, or a tuple `(hidden, matrix[, bias[, scale]])`: see `Radial`.
        """
        product: Any = self._modules["product"]
        if type(senders) is Graph and receivers is rows is None and type(weight) is Tensor and self.reduce == "sum":
            # The most common call, which on a small graph takes longer here than on the device.
            compiled, inputs = product._modules["compiled"], product.operands(x, y, weight)
            gather = {compiled.names.index("x"): senders.senders}
            return compiled.forward(*inputs, gather=gather, scatter=senders.receivers)
        compiled, inputs, gather, graph, first = self._call(x, y, weight, senders, receivers, rows)
        inputs = inputs if first is None else (first.forward(*inputs[:2]), *inputs[2:])
        output: Tensor = compiled.forward(*inputs, gather=gather, scatter=graph.receivers)
        return output / graph.degrees().clamp(min=1)[:, None] if self.reduce == "mean" else output

    def explain(self, *arguments: Any, device: Any = None, **named: Any) -> str:
        """The plan for a call with these arguments, and why it was chosen."""
        return _describe(Compiled.explain, self._call(*arguments, **named), device)

    def source(self, *arguments: Any, device: Any = None, **named: Any) -> str:
        """The code generated for a call with these arguments."""
        return _describe(Compiled.source, self._call(*arguments, **named), device)

    def _call(
        self, x: Tensor, y: Tensor, weight: Any, senders: Any, receivers: Any = None, rows: int | None = None
    ) -> _Call:
        if isinstance(senders, Graph):
            if receivers is not None or rows is not None:
                raise TypeError("a Graph stands for senders, receivers and rows, so the last two must be left out")
            graph = senders
        elif not isinstance(x, Tensor) or x.dim() != 2:
            raise ValueError(f"x must be a tensor with a row for each sender, but is {getattr(x, 'shape', type(x))}")
        else:
            graph = Graph(senders, receivers, x.shape[0] if rows is None else rows, x.shape[0])
        compiled = self.product.compiled
        if isinstance(weight, tuple):
            if not 2 <= len(weight) <= 4:
                raise ValueError(f"weight must be (hidden, matrix[, bias[, scale]]), but is a tuple of {len(weight)}")
            hidden, matrix = folded(Radial(*weight), compiled, graph.receivers.length)
            size = hidden.shape[0] * matrix.shape[1] * hidden.element_size()
            # A compiled graph would be compiled again at a limit that ordinary sizes cross.
            eager_cpu = hidden.is_cpu and not torch.compiler.is_compiling()
            most = min(MOST_WEIGHT_BYTES, MOST_CPU_WEIGHT_BYTES) if eager_cpu else MOST_WEIGHT_BYTES
            # An exported graph serves any number of edges, so it takes the way that suits any number.
            if torch.compiler.is_exporting() or size > most:
                inputs = matrix.T.flatten(), x, y, hidden
                return _Call(with_radial(compiled, matrix.shape[0]), inputs, {1: graph.senders}, graph)
            inputs = matrix.flatten(), hidden, x, y
            return _Call(compiled, inputs, {1: graph.senders}, graph, matrix_product(matrix, compiled.backend))
        return _Call(compiled, self.product.operands(x, y, weight), {compiled.names.index("x"): graph.senders}, graph)

    def extra_repr(self) -> str:
        return f"reduce={self.reduce!r}"


def _describe(method: Callable[..., str], call: _Call, device: Any) -> str:
    texts, inputs = [], call.inputs
    if call.first is not None:
        matrix, hidden, *others = inputs
        texts.append(method(call.first, matrix, hidden, device=device))
        inputs = matrix.new_empty(()).expand(hidden.shape[0], call.compiled.widths[0]), *others
    texts.append(method(call.compiled, *inputs, device=device, gather=call.gather, scatter=call.graph.receivers))
    return "\n\n".join(texts)
