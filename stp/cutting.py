"""Cutting a product's segments and paths into pieces along some modes: the step that splitting and flattening share.

Throughout, `sizes` gives the extent that each mode being cut has in a piece.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stp.limits import Totals
from stp.operand import Operand, Shape
from stp.path import Path

if TYPE_CHECKING:
    from stp.descriptor import SegmentedTensorProduct as Product

Sizes = Mapping[str, int]


def cut(d: Product, sizes: Sizes) -> Product:
    """The same product in smaller segments, without the paths that add nothing."""
    d = d.drop_zero_paths()
    uses = list(zip(d.subscripts.operands, d.operands, strict=True))
    firsts = [_first_pieces(number, modes, operand, sizes) for number, (modes, operand) in enumerate(uses)]
    # Adding up the totals refuses a result past the limits before any of it is built.
    sum((_totals(d, path, sizes) for path in d.paths), Totals(segments=sum(first[-1] for first in firsts)))
    operands = [_cut_operand(modes, operand, sizes) for modes, operand in uses]
    return type(d)(d.subscripts, operands, (piece for path in d.paths for piece in _cut_path(d, path, sizes, firsts)))


def _grid(modes: str, shape: Shape, sizes: Sizes) -> tuple[Shape, Shape]:
    """How many pieces an array has along each mode, and the shape of a piece."""
    pairs = list(zip(modes, shape, strict=True))
    return tuple(n // sizes[m] if m in sizes else 1 for m, n in pairs), tuple(sizes.get(m, n) for m, n in pairs)


def _first_pieces(number: int, modes: str, operand: Operand, sizes: Sizes) -> list[int]:
    """The number of each segment's first piece, then the count of all pieces. Each must be contiguous."""
    pieces = {}
    for shape in dict.fromkeys(operand.segments):
        counts, piece = _grid(modes, shape, sizes)
        pieces[shape] = math.prod(counts)
        for outer, inner in itertools.combinations(range(len(modes)), 2):
            if piece[outer] > 1 and counts[inner] > 1 and all(shape):
                raise ValueError(
                    f"cutting along mode {modes[inner]!r} would reorder operand {number}, where {modes[outer]!r} "
                    f"comes before it in {modes!r}; flatten {modes[outer]!r} too"
                )
    return list(itertools.accumulate((pieces[shape] for shape in operand.segments), initial=0))


def _cut_operand(modes: str, operand: Operand, sizes: Sizes) -> Operand:
    grids = (_grid(modes, shape, sizes) for shape in operand.segments)
    return replace(operand, segments=tuple(piece for counts, piece in grids for _ in range(math.prod(counts))))


def _blocks(d: Product, path: Path, sizes: Sizes) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """The pieces of the coefficients, with the axes that count pieces first, and which pieces are not all zero."""
    counts, piece = _grid(d.subscripts.coefficients, path.coefficients.shape, sizes)
    paired = path.coefficients.reshape([n for pair in zip(counts, piece, strict=True) for n in pair])
    blocks = paired.transpose([*range(0, paired.ndim, 2), *range(1, paired.ndim, 2)])
    return blocks, np.asarray(blocks.any(axis=tuple(range(len(counts), blocks.ndim))))


def _totals(d: Product, path: Path, sizes: Sizes) -> Totals:
    extents, (blocks, nonzero) = d.extents(path), _blocks(d, path, sizes)
    copies = math.prod(extents[mode] // size for mode, size in sizes.items() if mode not in d.subscripts.coefficients)
    paths = copies * int(np.count_nonzero(nonzero))
    return Totals(paths, paths * blocks.size // nonzero.size, copies * int(np.count_nonzero(blocks)))


def _cut_path(d: Product, path: Path, sizes: Sizes, firsts: Sequence[Sequence[int]]) -> Iterator[Path]:
    summed = d.subscripts.coefficients
    free = [mode for mode in sizes if mode not in summed]
    counts = {mode: extent // sizes[mode] if mode in sizes else 1 for mode, extent in d.extents(path).items()}
    blocks, nonzero = _blocks(d, path, sizes)
    copies = itertools.product(*(range(counts[mode]) for mode in free))
    for block, rest in itertools.product(np.argwhere(nonzero).tolist(), copies):
        at = dict(zip([*summed, *free], [*block, *rest], strict=True))
        indices = []
        for modes, first, segment in zip(d.subscripts.operands, firsts, path.indices, strict=True):
            piece = 0
            for mode in modes:
                piece = piece * counts[mode] + at.get(mode, 0)
            indices.append(first[segment] + piece)
        yield Path(tuple(indices), blocks[tuple(block)])
