"""Joins like products into few large ones, lays their operands out as matrices, and emits the steps.

Products that add into one place are concatenated along their sum, and products that have an operand in common along
the other operand's free axis.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stp.codegen.matmul_builder import Builder
from stp.codegen.matmul_costs import NARROW, TINY, VECTOR, per_row
from stp.codegen.matmul_order import Leaf, Node, Product, Write
from stp.codegen.matmul_steps import ROWS, View, strided, volume

STACK, FREE, SUMMED = range(3)  # the axes of an operand as a stack of matrices
Axes = tuple[tuple[int, ...], ...]

SMALL = 256  # moving this many elements of each of 64 rows takes about as long as one torch call
LONGEST_JOINED = 128  # of narrow sums on a GPU; one of 364 had 2.4 times e3nn's error, which grows as the root
SHORT_SUM = 3  # so few products are added one by one, which spares writing them all
FEW_VECTORS = 5  # each takes a call
LONG_LOOP = 12  # along fewer elements, a product is faster if it runs along its longest axis, even with gaps
SMALL_GATHER = 24  # a CPU gathers about four times slower than it copies, so only such short pieces gain


@dataclass(frozen=True)
class Piece:
    """A tensor as a stack of matrices: which of its axes make up STACK, FREE and SUMMED."""

    node: Node
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.node.shape[axis] for axis in group) for group in self.axes)

    def joins(self, axis: int) -> bool:
        """Whether to concatenate it with others. Copying a large input costs more than that saves."""
        return self.shape[axis] > 0 and (isinstance(self.node, Product) or per_row(self.shape) <= SMALL)


@dataclass(frozen=True)
class Pair:
    """A product as one of matrices. `axes` are those of its result: stacked, from `left`, and from `right`."""

    left: Piece
    right: Piece
    axes: Axes

    @staticmethod
    def of(product: Product, names: Sequence[int]) -> Pair:
        """`names` gives the result's axes their numbers, and with them their order in each group."""
        name = dict(zip(product.labels, names, strict=True))
        ordered = sorted(product.labels, key=name.__getitem__)
        stacked = [label for label in ordered if label in product.stacked]
        larger = max(product.left, product.right, key=lambda side: volume(side.node.shape))
        summed = [label for label in larger.labels if label in product.summed]
        sides = product.left, product.right
        free = [[label for label in ordered if label in side.labels and label not in stacked] for side in sides]
        left, right = (
            Piece(side.node, tuple(tuple(map(side.labels.index, group)) for group in (stacked, own, summed)))
            for side, own in zip(sides, free, strict=True)
        )
        return Pair(left, right, tuple(tuple(name[label] for label in group) for group in (stacked, *free)))

    def swapped(self) -> Pair:
        return Pair(self.right, self.left, (self.axes[0], self.axes[2], self.axes[1]))


def emit_products(writes: Sequence[Write], builder: Builder) -> None:
    sums: dict[Hashable, list[list[tuple[Write, Pair]]]] = defaultdict(lambda: [[]])
    for write in writes:
        node = write.value.node
        if isinstance(node, Product) and node.has_matrices and _is_direct(write):
            pair = Pair.of(node, write.value.labels)
            pair = min(pair, pair.swapped(), key=lambda pair: pair.axes)
            if pair.left.joins(SUMMED) and pair.right.joins(SUMMED):
                parts = sums[write.target, write.scale, pair.axes]
                if builder.on_gpu and _is_too_long([*(other for _, other in parts[-1]), pair]):
                    parts.append([])
                parts[-1].append((write, pair))
    joined = [members for parts in sums.values() for members in parts if len(members) > 1]
    taken = {id(write) for members in joined for write, _ in members}
    single = [write for write in writes if id(write) not in taken]

    roots = [piece.node for members in joined for _, pair in members for piece in (pair.left, pair.right)]
    emitter = _Emitter(builder, _siblings(roots + [write.value.node for write in single]))
    for members in joined:
        emitter.write_sum(members[0][0], [pair for _, pair in members])
    for write in single:
        emitter.write(write)


def _is_too_long(pairs: Sequence[Pair]) -> bool:
    """cuBLAS adds in sequence, so joining sums adds error, and for a narrow result it spares little traffic."""
    narrow = any(0 < piece.shape[FREE] <= NARROW for piece in (pairs[0].left, pairs[0].right))
    return narrow and sum(pair.left.shape[SUMMED] for pair in pairs) > LONGEST_JOINED


def _is_direct(write: Write) -> bool:
    return len(write.value.labels) == len(write.target.shape) and not write.target.overlaps


def _siblings(roots: Sequence[Node]) -> dict[Node, dict[Node, Pair]]:
    """For each matrix product, all that are computed with it. They have `left` in common."""
    options: dict[Product, list[Pair]] = {}
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if isinstance(node, Product) and node not in options:
            pair = Pair.of(node, range(len(node.labels)))
            options[node] = [pair, pair.swapped()] if node.is_matmul else []
            pending += [node.right.node, node.left.node]

    # Products of equal depth cannot depend on each other.
    shares = Counter((p.left, node.depth) for node, pairs in options.items() for p in pairs if p.right.joins(FREE))
    groups: dict[Hashable, dict[Node, Pair]] = defaultdict(dict)
    for node, pairs in options.items():
        if pairs:
            pair = max(pairs, key=lambda p: p.right.joins(FREE) * shares[p.left, node.depth] * volume(p.left.shape))
            groups[(pair.left, node.depth) if pair.right.joins(FREE) else node][node] = pair
    return {node: group for group in groups.values() for node in group}


def _as_matrices(view: View | None) -> View | None:
    """The stack of matrices, if BLAS can use it where it lies."""
    if view is None or view.storage.transposed:  # its rows are contiguous, and are never the stack
        return view
    for inner, outer in (2, 1), (1, 2):
        length, strides = view.shape[inner], list(view.strides)
        if length == 1 or (length > 0 and strides[inner] == 1):
            strides[inner], strides[outer] = 1, length if view.shape[outer] == 1 else strides[outer]
            if strides[outer] >= length:
                return replace(view, strides=tuple(strides))
    return None


def _is_few_vectors(target: View, right: View) -> bool:
    """Whether each row adds up a few vectors, which a CPU's loop over tiny matrices does number by number."""
    _, count, length = right.shape
    is_tiny = target.shape[STACK] < 0 and count <= FEW_VECTORS and count * math.prod(target.shape[1:]) < TINY
    return is_tiny and length >= VECTOR and target.strides[2] == right.strides[2] == 1


def _is_narrow(target: View, left: View, right: View) -> bool:
    """Whether long rows meet a few shared columns. BLAS is 2 to 5 times as fast if it can run along both."""
    _, length, count = right.shape
    return target.shape[1] < 0 and left.strides[2] == 1 != right.strides[1] and count <= NARROW and length >= 2 * VECTOR


class _Emitter:
    """Computes each node when it is first needed, so that an elementwise product can land where its user wants it."""

    def __init__(self, builder: Builder, siblings: dict[Node, dict[Node, Pair]]) -> None:
        self.builder, self.siblings = builder, siblings
        self.placed: dict[Node, View] = {}

    def write(self, write: Write) -> None:
        target, node, labels = write.target, write.value.node, write.value.labels
        if isinstance(node, Product) and node not in self.placed and _is_direct(write):
            if not node.is_matmul:
                return self._multiply(node, target.permute(labels), write.scale)
            if len(self.siblings[node]) == 1:
                return self.write_sum(write, [Pair.of(node, labels)])
        self._store(target, self._place(node).broadcast(labels, range(len(target.shape)), target.shape), write.scale)

    def write_sum(self, write: Write, pairs: list[Pair]) -> None:
        target, axes = write.target, pairs[0].axes
        if len(pairs) == 1 and self._write_in_place(write, pairs[0]):
            return
        pairs = sorted(pairs, key=lambda pair: self._address(max(pair.left, pair.right, key=lambda p: volume(p.shape))))
        left = self._concatenate([pair.left for pair in pairs], SUMMED)
        right = self._concatenate([pair.right for pair in pairs], SUMMED)
        direct = _as_matrices(target.merge(axes))
        # Only a GPU writes a stack of small matrices quickly when it has gaps.
        if direct and (self.builder.on_gpu or direct.shape[STACK] > 0):
            self._matmul(direct, left, right, write.scale)
        else:
            self._store(target, self._new_matmul(left, right, write.scale).split(axes, target.shape))

    def _write_in_place(self, write: Write, pair: Pair) -> bool:
        """Where rows and components do not merge into one axis, a matrix for each component avoids all copies."""
        pair = pair.swapped() if pair.right.shape[FREE] < 0 else pair
        (stacked, free, summed), (_, own, other) = pair.left.axes, pair.axes
        if (
            self.builder.transposed
            or not isinstance(pair.left.node, Leaf)
            or stacked
            or len(free) < 2
            or pair.left.shape[FREE] > 0
        ):
            return False
        source = pair.left.node.view
        left = _as_matrices(source.merge([free[1:], free[:1], summed]))
        target = _as_matrices(write.target.merge([own[1:], own[:1], other]))
        if not left or not target or (source.merge(pair.left.axes) and write.target.merge(pair.axes)):
            return False
        right = self._concatenate([pair.right], SUMMED)
        right = replace(right, shape=(left.shape[STACK], *right.shape[1:]), strides=(0, *right.strides[1:]))
        self._matmul(target, left, right, write.scale)
        return True

    def _store(self, target: View, source: View, scale: float = 1.0) -> None:
        if not target.overlaps:
            return self.builder.emit("copy", target, source, scale=scale)
        if not target.batched:
            source = replace(source, shape=(1, *source.shape), strides=(0, *source.strides))
        self.builder.scatter(target.storage, target.positions(), source, scale)

    def _place(self, node: Node) -> View:
        if node not in self.placed:
            if isinstance(node, Leaf):
                self.placed[node] = node.view
            elif node.is_matmul:
                self._place_siblings(self.siblings[node])
            else:
                self.placed[node] = self._product_scratch(node.shape, self._sides(node))
                self._multiply(node, self.placed[node])
        return self.placed[node]

    def _place_siblings(self, group: dict[Node, Pair]) -> None:
        members = sorted(group.items(), key=lambda member: self._address(member[1].right))
        left = self._concatenate([members[0][1].left], FREE)
        result = self._new_matmul(left, self._concatenate([pair.right for _, pair in members], FREE))
        start = 0
        for node, pair in members:
            extent = pair.right.shape[FREE]
            self.placed[node] = result.narrow(2, start, extent).split(pair.axes, node.shape)
            start += extent

    def _address(self, piece: Piece) -> tuple[int, int]:
        """Sorts pieces as they lie in memory, so that neighbours need no copy to be concatenated."""
        view = self._existing(piece.node)
        return (view.storage.number, view.offset) if view else (-1, 0)

    def _existing(self, node: Node) -> View | None:
        """Where the node lies, unless it is an elementwise product that can still be put anywhere."""
        return self.placed.get(node) if isinstance(node, Product) and not node.is_matmul else self._place(node)

    def _elementwise_scratch(self, shape: Sequence[int]) -> View:
        return self.builder.scratch(shape, sorted(range(len(shape)), key=shape.__getitem__))

    def _product_scratch(self, shape: Sequence[int], sides: Sequence[View]) -> View:
        """For the last axes of a product. They lie as in its larger factor, if that leaves long loops."""
        skipped = len(sides[0].shape) - len(shape)
        loops = max(sides, key=lambda side: per_row(itertools.compress(side.shape, side.strides))).loops
        if not (self.builder.on_gpu or self.builder.transposed) and _loop_length(sides, loops) >= LONG_LOOP:
            order = [axis - skipped for axis in reversed(loops) if axis >= skipped]
            return self.builder.scratch(shape, order + [axis for axis in range(len(shape)) if axis not in order])
        return self._elementwise_scratch(shape)

    def _sides(self, node: Product) -> list[View]:
        """The factors of an elementwise product, with the summed axes first."""
        labels = node.summed + node.labels
        shape = [node.extents[label] for label in labels]
        return [self._place(side.node).broadcast(side.labels, labels, shape) for side in (node.left, node.right)]

    def _multiply(self, node: Product, target: View, scale: float = 1.0) -> None:
        sides = self._sides(node)
        shape = sides[0].shape
        if self.builder.transposed and len(node.summed) == 1 and 0 < shape[0] <= SHORT_SUM and target.batched:
            parts = ([side.narrow(0, n, 1).permute(range(1, len(shape))) for side in sides] for n in range(shape[0]))
            for n, part in enumerate(parts):
                self.builder.emit("multiply", target, *part, scale=scale, adds=n > 0)
        elif node.summed:
            self._sum(target, sides, scale)
        else:
            self.builder.emit("multiply", target, *sides, scale=scale)

    def _sum(self, target: View, sides: Sequence[View], scale: float) -> None:
        """Sum a product over its leading axes. A CPU does so quickly only if the result lies as the product does."""
        shape, count = sides[0].shape, len(sides[0].shape) - len(target.shape)
        if self.builder.transposed and math.prod(shape) < 0:
            kept = sorted(range(count, len(shape)), key=lambda axis: -target.strides[axis - count])
            products = self.builder.scratch(shape, [*range(count), *kept])
        else:
            products = self._product_scratch(shape, sides)
        self.builder.emit("multiply", products, *sides)
        inner = products.loops[0] - count if products.loops else -1
        if self.builder.on_gpu or inner < 0 or inner == target.loops[0]:
            return self.builder.emit("sum", target, products, scale=scale)
        self.builder.emit("sum", totals := self._elementwise_scratch(target.shape), products)
        self.builder.emit("copy", target, totals, scale=scale)

    def _new_matmul(self, left: View, right: View, scale: float = 1.0) -> View:
        shape = left.shape[STACK], left.shape[FREE], right.shape[FREE]
        result = self.builder.scratch(shape, (0, 1, 2) if shape[1] <= shape[2] else (0, 2, 1))
        self._matmul(result, left, right, scale)
        return result

    def _matmul(self, target: View, left: View, right: View, scale: float = 1.0) -> None:
        # BLAS is fastest when the result's rows are contiguous, and when a vector is a row.
        if target.storage.transposed:
            swaps = target.shape[1] < 0
        else:
            swaps = target.shape[1] != 1 and (target.shape[2] == 1 or target.strides[1] < target.strides[2])
        if swaps:
            target, left, right = target.permute((0, 2, 1)), right, left
        views = [_as_matrices(view) or view for view in (target, left, right.permute((0, 2, 1)))]
        if not self.builder.on_gpu and _is_few_vectors(target, views[2]):
            shape = (*target.shape, left.shape[SUMMED])
            wide = left.broadcast((0, 1, 3), range(4), shape), right.broadcast((0, 2, 3), range(4), shape)
            for n in range(shape[3]):
                sides = (side.narrow(3, n, 1).permute(range(3)) for side in wide)
                self.builder.emit("multiply", target, *sides, scale=scale, adds=n > 0)
            return
        if not self.builder.on_gpu and _is_narrow(*views):
            self.builder.emit("copy", columns := self.builder.scratch(views[2].shape, (0, 2, 1)), views[2])
            views[2] = columns
        if target.shape[STACK] == 1:
            views = [view.permute((1, 2)) for view in views]
        self.builder.emit("matmul", *views, scale=scale)

    def _concatenate(self, pieces: Sequence[Piece], axis: int) -> View:
        """The pieces side by side as a stack of matrices: where they lie if possible, else in new memory."""
        views = [self._existing(piece.node) for piece in pieces]
        if len(pieces) == 1 and views[0] and (matrices := _as_matrices(views[0].merge(pieces[0].axes))):
            return matrices
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        placed = [(piece, view) for piece, view in zip(pieces, views, strict=True) if view]

        if len(placed) == len(pieces) and math.prod(shape) > 0 and all(v.storage.kind == "constant" for _, v in placed):
            arrays = [self.builder.constants[view.storage.number][_table(piece, view)[0]] for piece, view in placed]
            return self.builder.constant(np.concatenate(arrays, axis))
        if len(placed) == len(pieces) > 1 and len({view.storage for _, view in placed}) == 1:
            whole = strided(placed[0][1].storage, np.concatenate([_table(*pair) for pair in placed], 1 + axis))
            found = whole and _as_matrices(whole.merge(_with_rows(shape)))
            if found and list(found.shape) == shape:
                return found

        result = self.builder.scratch(shape, _memory_order(pieces[0], views[0], shape))
        start, small = 0, SMALL if self.builder.on_gpu else 0 if result.storage.transposed else SMALL_GATHER
        for storage, members in itertools.groupby(zip(pieces, views, strict=True), lambda m: m[1] and m[1].storage):
            run = list(members)
            extent = sum(piece.shape[axis] for piece, _ in run)
            part = result.narrow(axis, start, extent)
            if storage and len(run) > 1 and per_row(part.shape) <= small * len(run):
                table = np.concatenate([_table(piece, view) for piece, view in run if view], 1 + axis)
                rows = ROWS if part.batched else 1
                self.builder.gather(part.split(_with_rows(shape), (rows, *table.shape[1:])), storage, table)
            else:
                self._fill(part, axis, run, alone=len(pieces) == 1)
            start += extent
        return result

    def _fill(self, target: View, axis: int, run: Sequence[tuple[Piece, View | None]], alone: bool) -> None:
        start = 0
        for piece, view in run:
            part = target.narrow(axis, start, piece.shape[axis]).split(piece.axes, piece.node.shape)
            start += piece.shape[axis]
            if view:
                self.builder.emit("copy", part, view)
            elif isinstance(piece.node, Product):
                self._multiply(piece.node, part)
            if alone or not view:
                self.placed[piece.node] = part


def _loop_length(views: Sequence[View], loops: Sequence[int]) -> int:
    """The length of the innermost loop over these axes, of which torch joins all that it can."""
    length = 1
    for axis in loops:
        if views[0].shape[axis] < 0 or any(view.strides[axis] != length * view.strides[loops[0]] for view in views):
            break
        length *= views[0].shape[axis]
    return length


def _table(piece: Piece, view: View) -> np.ndarray:
    """The positions of a piece's first row, with the shape [1, STACK, FREE, SUMMED]."""
    return view.permute(sum(piece.axes, ())).positions().reshape(1, *map(abs, piece.shape))


def _with_rows(shape: Sequence[int]) -> list[list[int]]:
    """How the axes [rows, STACK, FREE, SUMMED] merge into a stack of matrices of this shape."""
    return [[0, 1 + axis] if extent < 0 else [1 + axis] for axis, extent in enumerate(shape)]


def _memory_order(piece: Piece, view: View | None, shape: Sequence[int]) -> list[int]:
    """Keep the contiguous axis of shared tensors. In others put the longest axis innermost, for vectorised loops."""
    if view and not view.batched:
        inner = min(FREE, SUMMED, key=lambda g: min((view.strides[axis] for axis in piece.axes[g]), default=math.inf))
    else:
        inner = max(FREE, SUMMED, key=lambda g: max((piece.node.shape[axis] for axis in piece.axes[g]), default=1))
    return [STACK, FREE + SUMMED - inner, inner] if shape[inner] > 0 else [inner, STACK, FREE + SUMMED - inner]
