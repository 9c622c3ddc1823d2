"""Turns terms into a graph of products of two tensors, in the cheapest order and with equal products shared."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stp.codegen.matmul_builder import Builder
from stp.codegen.matmul_costs import ELEMENT, INTERLEAVED_ELEMENT, MATRIX, MULTIPLY_ADD, SHORT_ELEMENT, VECTOR, per_row
from stp.codegen.matmul_steps import ROWS, Storage, View, volume
from stp.ir import Access, Term

ROW = -1  # the label of the axis that runs over the block's rows

MAX_SPAN = 64  # the longest run of channel-free segments that is read as one
MAX_WIDENED = 2**14  # the most coefficients that a term may have for it
MAX_EXHAUSTIVE = 5  # every order is tried for this many operands; more are only bracketed


@dataclass(frozen=True, eq=False)
class Leaf:
    view: View
    depth = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape


@dataclass(frozen=True)
class Operand:
    node: Node
    labels: tuple[int, ...]  # one for each axis of the node


@dataclass(frozen=True, eq=False)
class Product:
    """The product of two tensors, summed over the labels that are not among `labels`."""

    left: Operand
    right: Operand
    labels: tuple[int, ...]
    extents: dict[int, int]
    transposed: bool  # whether the rows are innermost

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.extents[label] for label in self.labels)

    @cached_property
    def depth(self) -> int:
        return 1 + max(self.left.node.depth, self.right.node.depth)

    @cached_property
    def summed(self) -> tuple[int, ...]:
        return tuple(label for label in self.extents if label not in self.labels)

    @cached_property
    def stacked(self) -> tuple[int, ...]:
        return tuple(label for label in self.labels if label in self.left.labels and label in self.right.labels)

    @cached_property
    def has_matrices(self) -> bool:
        """False if there is a vector for each channel: elementwise operations are faster for those."""
        if self.transposed and ROW in self.stacked:
            return False
        has_vector = any(set(side.labels) <= {*self.stacked, *self.summed} for side in (self.left, self.right))
        return not (has_vector and set(self.stacked) - {ROW})

    @cached_property
    def is_matmul(self) -> bool:
        return bool(self.summed) and self.has_matrices

    @cached_property
    def cost(self) -> float:
        """Estimated nanoseconds for each row."""
        extents = self.extents.values()
        if not self.is_matmul:
            is_long = max(extents, default=1) >= VECTOR or (self.transposed and ROW in self.extents)
            return per_row(extents) * (ELEMENT if is_long else SHORT_ELEMENT) * (2 + bool(self.summed))
        work, traffic = per_row(extents), sum(per_row(n.shape) for n in (self, self.left.node, self.right.node))
        starts = min(work, MATRIX * per_row([self.extents[label] for label in self.stacked]))
        return MULTIPLY_ADD * work + ELEMENT * traffic + starts

    @cached_property
    def interleaved(self) -> float:
        """For each row, the elements of elementwise products that a matrix product sums along short axes."""
        if self.transposed or not self.is_matmul or not all(0 < self.extents[label] < VECTOR for label in self.summed):
            return 0
        nodes = self.left.node, self.right.node
        return sum(per_row(node.shape) for node in nodes if isinstance(node, Product) and not node.is_matmul)


Node = Leaf | Product


@dataclass(frozen=True)
class Write:
    """`target += scale * value`, where the labels of `value` number the axes of `target`."""

    target: View
    value: Operand
    scale: float


@dataclass(frozen=True, eq=False)
class _Network:
    """A term as the product of any number of tensors. `kept` labels the axes of `target`."""

    operands: list[Operand]
    extents: dict[int, int]
    target: View
    kept: tuple[int, ...]
    scale: float


def order_products(terms: Sequence[Term], builder: Builder) -> list[Write]:
    graph = _Graph(builder, _spans(terms, builder))
    networks = [graph.network(term) for term in terms]
    # A trial run finds which products several terms could use. Each of those terms then pays only its share.
    for network in networks:
        graph.add(network)
    graph.chosen.clear()
    graph.sharers = graph.candidates
    graph.candidates = defaultdict(set)
    return [graph.add(network) for network in networks]


def _storages(term: Term, builder: Builder) -> list[Storage]:
    return [builder.outputs[term.output.buffer], *(builder.inputs[factor.buffer] for factor in term.factors)]


def _spans(terms: Sequence[Term], builder: Builder) -> dict[Storage, range]:
    """The short stretch of each buffer that holds its segments without channels, such as spherical harmonics.

    Terms that read the whole stretch, with zeros among their coefficients, all share one matrix product.
    """
    spans: dict[Storage, range] = {}
    for term in terms:
        for access, storage in zip(term.accesses, _storages(term, builder), strict=True):
            if not any(access.strides[term.rank :]):
                stop = access.offset + 1 + sum(s * (n - 1) for s, n in zip(access.strides, term.extents, strict=True))
                known = spans.get(storage, range(access.offset, stop))
                spans[storage] = range(min(known.start, access.offset), max(known.stop, stop))
    return {storage: span for storage, span in spans.items() if 1 < len(span) <= MAX_SPAN}


class _Graph:
    def __init__(self, builder: Builder, spans: dict[Storage, range]) -> None:
        self.builder, self.spans = builder, spans
        self.nodes: dict[Hashable, Node] = {}  # every candidate, so that equal ones are one object
        self.serial: dict[Node, int] = {}
        self.chosen: set[Node] = set()
        self.candidates: dict[Node, set[_Network]] = defaultdict(set)
        self.sharers: dict[Node, set[_Network]] = {}

    def network(self, term: Term) -> _Network:
        accesses, extents, coordinates = self._widen(term)
        pairs = zip(accesses, _storages(term, self.builder), strict=True)
        (target, kept), *factors = (_view(access, storage, extents) for access, storage in pairs)
        operands = [self._leaf(view, labels) for view, labels in factors]

        values = [value for _, value in term.coefficients]
        if coordinates:
            # This order is the same in a term and in its derivatives, which lets them share products.
            labels = sorted(
                coordinates, key=lambda m: sorted((a.offset, a.strides[m]) for a in accesses if a.strides[m])
            )
            dense = np.zeros([extents[label] for label in labels])
            np.add.at(dense, tuple(coordinates[label] for label in labels), values)
            key = dense.shape, dense.tobytes()
            node = self.nodes.get(key) or self._remember(key, Leaf(self.builder.constant(dense)))
            operands.insert(0, Operand(node, tuple(labels)))

        # A sum within one operand is a product with ones. A shared output sums over the rows in any case.
        extents[ROW] = ROWS
        for label in [ROW, *range(len(accesses[0].strides))]:
            uses = sum(label in operand.labels for operand in operands)
            if label not in kept and (uses or label == ROW):
                ones = self.builder.one.broadcast((), [label], [extents[label]])
                operands += [self._leaf(ones, (label,))] * (2 - uses)

        operands = operands or [self._leaf(self.builder.one, ())]
        return _Network(operands, extents, target, kept, 1.0 if coordinates else math.fsum(values))

    def add(self, network: _Network) -> Write:
        value = self._cheapest(network)
        self._choose(value.node)
        return Write(network.target, Operand(value.node, tuple(map(network.kept.index, value.labels))), network.scale)

    def _widen(self, term: Term) -> tuple[list[Access], dict[int, int], dict[int, np.ndarray]]:
        """Let channel-free accesses cover their spans. Returns accesses, extents, and coefficients' coordinates."""
        positions = np.array([position for position, _ in term.coefficients], dtype=np.int64)
        storages = _storages(term, self.builder)
        spans = {
            n: self.spans[storage]
            for n, (access, storage) in enumerate(zip(term.accesses, storages, strict=True))
            if storage in self.spans and not any(access.strides[term.rank :])
        }
        narrow = [
            m for m in range(term.rank) if any(a.strides[m] for n, a in enumerate(term.accesses) if n not in spans)
        ]
        if math.prod(map(len, spans.values())) * math.prod(term.extents[m] for m in narrow) > MAX_WIDENED:
            spans, narrow = {}, list(range(term.rank))

        extents = dict(enumerate([*term.extents, *map(len, spans.values())]))
        coordinates = {mode: positions[:, mode] for mode in narrow}
        accesses = [Access(a.buffer, a.offset, a.strides + (0,) * len(spans)) for a in term.accesses]
        for mode, (n, span) in enumerate(spans.items(), len(term.extents)):
            access = term.accesses[n]
            coordinates[mode] = positions @ np.array(access.strides[: term.rank], np.int64) + access.offset - span.start
            accesses[n] = Access(access.buffer, span.start, tuple(int(m == mode) for m in extents))
        return accesses, extents, coordinates

    def _remember(self, key: Hashable, node: Node) -> Node:
        self.nodes[key], self.serial[node] = node, len(self.nodes)
        return node

    def _leaf(self, view: View, labels: tuple[int, ...]) -> Operand:
        return Operand(self.nodes.get(view) or self._remember(view, Leaf(view)), labels)

    def _product(self, left: Operand, right: Operand, kept: set[int], extents: dict[int, int]) -> Operand:
        if self.serial[left.node] > self.serial[right.node]:
            left, right = right, left
        labels = sorted(dict.fromkeys(left.labels + right.labels), key=lambda label: label != ROW)
        names = {label: ROW if label == ROW else n for n, label in enumerate(labels)}
        result = tuple(label for label in labels if label in kept)
        first, second, own = (tuple(names[label] for label in side) for side in (left.labels, right.labels, result))
        key = left.node, first, right.node, second, own
        if key not in self.nodes:
            renamed = {names[label]: extents[label] for label in labels}
            sides = Operand(left.node, first), Operand(right.node, second)
            self._remember(key, Product(*sides, own, renamed, self.builder.transposed))
        return Operand(self.nodes[key], result)

    def _cheapest(self, network: _Network) -> Operand:
        """The best tree of products, where those that earlier terms chose are free."""
        operands = network.operands
        best: dict[tuple[int, ...], tuple[float, Operand]] = {
            (n,): (0.0, operand) for n, operand in enumerate(operands)
        }

        def solve(subset: tuple[int, ...]) -> tuple[float, Operand]:
            if subset not in best:
                kept = set(network.kept).union(*(o.labels for n, o in enumerate(operands) if n not in subset))
                options = []
                for first, second in _splits(subset, len(operands) <= MAX_EXHAUSTIVE):
                    (left_cost, left), (right_cost, right) = solve(first), solve(second)
                    product = self._product(left, right, kept, network.extents)
                    self.candidates[product.node].add(network)
                    options.append(
                        (left_cost + right_cost + self._price(product.node, len(subset) == len(operands)), product)
                    )
                best[subset] = min(options, key=lambda option: option[0])
            return best[subset]

        return solve(tuple(range(len(operands))))[1]

    def _price(self, node: Node, last: bool) -> float:
        if isinstance(node, Leaf) or node in self.chosen:
            return 0.0
        cost = node.cost + (0 if self.builder.on_gpu else INTERLEAVED_ELEMENT * node.interleaved)
        # A batch of small matrices cannot be written straight into an output.
        return cost / (len(self.sharers.get(node, ())) or 1) + (
            2 * ELEMENT * volume(node.shape) if last and node.is_matmul and ROW in node.stacked else 0
        )

    def _choose(self, node: Node) -> None:
        if isinstance(node, Product) and node not in self.chosen:
            self.chosen.add(node)
            self._choose(node.left.node)
            self._choose(node.right.node)


def _view(access: Access, storage: Storage, extents: dict[int, int]) -> tuple[View, tuple[int, ...]]:
    """An access as a view with its axes in the order of memory, and their labels."""
    modes = sorted((m for m, stride in enumerate(access.strides) if stride), key=lambda m: -access.strides[m])
    axes = [(ROW, ROWS, storage.row_stride)] * storage.batched + [(m, extents[m], access.strides[m]) for m in modes]
    labels, shape, strides = (tuple(axis[field] for axis in axes) for field in range(3))
    return View(storage, access.offset, shape, strides), labels


def _splits(subset: tuple[int, ...], exhaustive: bool) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    for count in range(1, len(subset)):
        for second in itertools.combinations(subset[1:], count) if exhaustive else [subset[-count:]]:
            yield tuple(n for n in subset if n not in second), second
