"""Schedule the terms of a tile kernel: which mode is contracted, what is stacked, and tiles that fit the device."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stp.codegen import tile_kernel
from stp.codegen.contractions import Contraction, View
from stp.codegen.device import Device
from stp.codegen.runs import Axis, next_power_of_two, owned, scattered
from stp.codegen.stacking import Monomial, couple, kind
from stp.codegen.tile_kernel import Coupled, Matrix, Plain, Precision, Product, Reduction, Stacked, TileKernel
from stp.ir import Access, Buffer, Program, Term

SMALLEST_BLOCK, WIDEST_BLOCK = 16, 128  # of `tl.dot`
TALLEST_STACK = 16


class Blocks(NamedTuple):
    rows: int
    inner: int
    outer: int
    warps: int
    stages: int
    resident: bool = False

    def matrix(self, access: Access, extents: Sequence[int]) -> Matrix:
        return Matrix(access, axis(extents[0], self.inner), axis(extents[1], self.outer), tuple(extents[2:]))


def axis(extent: int, limit: int) -> Axis:
    """The largest block within the limit that is not mostly padding."""
    block = max(SMALLEST_BLOCK, min(limit, next_power_of_two(extent)))
    while block > 32 and 3 * extent < 2 * block * Axis(extent, block).blocks:
        block //= 2
    return Axis(extent, block)


def plan_tiles(
    program: Program,
    contractions: Sequence[Contraction],
    owner: int | None,
    started: Collection[int],
    device: Device,
    precision: Precision,
) -> TileKernel | int:
    """The kernel with the largest tiles that fit; if none do, the bytes of shared memory that the smallest need."""
    reduces = contractions[0].reduces
    for blocks in _choices(program, contractions, precision):
        groups: Sequence[Product | Reduction] = (
            _reductions(contractions, blocks, device.lanes) if reduces else _products(contractions, blocks)
        )
        needed = max(_shared_memory(group, blocks, precision) for group in groups)
        if needed <= device.shared_memory:
            break
    else:
        return needed
    zeroed, atomic = zeroed_and_atomic(program, {v for found in contractions for v in found.written()}, owner, started)
    return TileKernel(
        program=program,
        owner=owner,
        phases=(sum(group.jobs for group in groups),),
        zeroed=zeroed,
        spilled=owned(program, owner),
        double=precision == tile_kernel.FLOAT64,
        warps=blocks.warps,
        stages=blocks.stages,
        registers=None,
        groups=tuple(groups),
        rows=blocks.rows,
        resident=blocks.resident,
        ragged=any(_is_ragged(program, found) for found in contractions if found.matrix),
        calls=len(groups) > 1 and not device.tensor_memory,
        precision=precision,
        atomic=atomic,
        shared_memory=needed,
    )


def zeroed_and_atomic(
    program: Program, views: Iterable[View], owner: int | None, started: Collection[int]
) -> tuple[frozenset[int], frozenset[int]]:
    """The outputs that stores to these views would not fill, and those that have to be added to."""
    filled = [np.zeros(buffer.size, bool) for buffer in program.outputs]
    for access, extents in views:
        filled[access.buffer][access.positions(extents)] = True
    atomic = frozenset(started) | {n for n, buffer in enumerate(program.outputs) if scattered(buffer.rows, owner)}
    return atomic | {n for n, columns in enumerate(filled) if not columns.all()}, atomic


def _choices(program: Program, contractions: Sequence[Contraction], precision: Precision) -> Iterator[Blocks]:
    """Blocks from the fastest to the smallest, as measured on an H100."""
    products = [found for found in contractions if found.matrix is not None]
    inner, outer = (max(found.extents[mode] for found in products) for mode in (0, 1))
    # Triton's pipeline pays only when an operand is one tile of whole vectors.
    plain = all(_is_plain(program, found) for found in products)
    stages = 3 if plain else 1
    if not precision.scaled:
        yield Blocks(32, 64, 64, 4, 1) if products[0].reduces else Blocks(64, 16, 64, 4, stages)
    elif products[0].reduces:
        if plain and inner >= 1024:
            yield Blocks(64, 128, 128, 8, 3) if outer > 64 else Blocks(32, 128, 64, 4, 3)
        if plain:
            yield Blocks(32 if outer > 64 else 64, 64, 128, 4, 3)
        yield Blocks(32, 64, 128, 4, 1) if outer > 64 else Blocks(32, 64, 64, 2, 1)
    else:
        if plain and len(products) == 1 and len(products[0].extents) == 2 and inner <= 128 < outer:
            yield Blocks(64, 64, 128, 4, 1, resident=True)
        if plain and min(inner, outer) >= 512:
            yield Blocks(128, 64, 128, 8, 3)
        uncoupled = all(len(found.term.factors) == 2 for found in products)
        if not plain and inner >= 128 and uncoupled and not any(_is_ragged(program, found) for found in products):
            yield Blocks(64, 64, 128, 4, 1)
        yield Blocks(64, 32, 128, 4, stages)
    yield Blocks(32, 32, 64, 4, 1)
    yield Blocks(16, 16, 32, 2, 1)


def aligned(access: Access, extent: int, buffer: Buffer) -> bool:
    """Whether a block with so many channels starts and ends at whole vectors."""
    return not any(step % 4 for step in (buffer.size, access.offset, extent))


def _is_plain(program: Program, found: Contraction) -> bool:
    left = found.tiles[0]
    starts = not any(stride % 4 for stride in {*left.strides} - {1})
    return _is_side_by_side(found) and starts and aligned(left, found.extents[0], program.inputs[left.buffer])


def _is_ragged(program: Program, found: Contraction) -> bool:
    return _is_side_by_side(found) and not _is_plain(program, found)


def _is_side_by_side(found: Contraction) -> bool:
    """Whether its left operand is one tile, whose channels are neighbours."""
    return len(found.term.factors) == 2 and found.tiles[0].strides[found.modes[0]] == 1


def _shared_memory(group: Product | Reduction, blocks: Blocks, precision: Precision) -> int:
    """A bound: the pipeline has copies of what is loaded, and computed tiles pass through on their way."""
    word, split = max(4, precision.itemsize), precision.parts * precision.itemsize

    def needed(inner: int, outer: int, depth: int, copies: int) -> int:
        left = blocks.rows * inner * (word * (blocks.stages - 1) + split)
        return left + depth * outer * split * copies + 4096

    if isinstance(group, Reduction):
        inner, outer = group.matrix.inner.block, group.matrix.outer.block
        return max(inner * outer * word, group.copies * needed(inner, outer, blocks.rows, blocks.stages))
    result = blocks.rows * group.columns.block * word
    matrices = [(m.inner.block, m.outer.block, m.steps if blocks.resident else blocks.stages) for _, m in group.passes]
    loops = max(needed(inner, outer, inner, copies) for inner, outer, copies in matrices)
    return loops + result if blocks.resident else max(loops, result)


def _products(contractions: Sequence[Contraction], blocks: Blocks) -> list[Product]:
    sums: dict[View, dict[Matrix | None, list[Monomial]]] = defaultdict(lambda: defaultdict(list))
    for contraction in contractions:
        for access, term in contraction.scalar_terms():
            matrix = None if access is None else blocks.matrix(access, term.extents)
            sums[contraction.view(term.output)][matrix].append(Monomial(term.coefficients[0][1], term.factors))
    # Elements of the output that are made from the same matrices are the components of one stack.
    stacks = defaultdict(list)
    for (output, extents), found in sorted(sums.items(), key=lambda item: item[0]):
        stacks[output.buffer, output.strides, extents, frozenset(filter(None, found))].append((output.offset, found))
    products = []
    for (buffer, (stride,), _, _), components in stacks.items():
        for part in itertools.batched(components, TALLEST_STACK):
            offsets, found_by_component = zip(*part, strict=True)
            matrices = [matrix for matrix in found_by_component[0] if matrix]
            *operands, addend = (
                couple([found.get(matrix, []) for found in found_by_component], 0 if matrix else 1)
                for matrix in (*matrices, None)
            )
            passes = tuple(zip(operands, matrices, strict=True))
            products.append(Product(len(part), matrices[0].outer, passes, addend, Stacked(buffer, offsets, stride, ())))
    return products


def _reductions(contractions: Sequence[Contraction], blocks: Blocks, lanes: int) -> list[Reduction]:
    found: dict[View, dict[tuple[Access, ...], list[Term]]] = defaultdict(lambda: defaultdict(list))
    for contraction in contractions:
        for _, term in contraction.scalar_terms():
            found[term.output, term.extents][kind(term.factors)].append(term)
    reductions = []
    for (access, extents), kinds in found.items():
        matrix = blocks.matrix(access, extents)
        passes = tuple(found for terms in kinds.values() for found in _reduction_passes(terms, matrix.outer))
        accumulators = matrix.inner.block * matrix.outer.block // (lanes * blocks.warps)
        copies = max(n for n in (1, 2) if n == 1 or (n * accumulators <= 64 and math.prod(matrix.loops) % n == 0))
        reductions.append(Reduction(matrix, copies, passes))
    return reductions


def _reduction_passes(terms: Sequence[Term], outer: Axis) -> Iterator[tuple[Coupled, Plain]]:
    """Stack the components of the one factor that has the outer mode, and couple all others."""
    sums = defaultdict(list)
    for term in terms:
        (element,) = (factor for factor in term.factors if factor.strides[1])
        rest = tuple(factor for factor in term.factors if not factor.strides[1])
        sums[replace(element, strides=element.strides[:2])].append(Monomial(term.coefficients[0][1], rest))
    for part in itertools.batched(sorted(sums), TALLEST_STACK):
        plain = Plain(couple([[Monomial(1.0, (element,))] for element in part], 1), len(part), outer)
        yield couple([sums[element] for element in part], 0), plain
