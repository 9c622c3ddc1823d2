"""Turns a list of paths between blocks of irreps into a descriptor, in any layouts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stp import limits
from stp.checks import choose
from stp.descriptor import SegmentedTensorProduct
from stp.descriptors.irreps import Irreps
from stp.operand import LAYOUTS, Operand, Shape
from stp.polynomial import Descriptor, Operation, SegmentedPolynomial

COMPONENT_MODES = "ijk"


def choose_layouts(layout: str, **overrides: str | None) -> list[str]:
    """One layout for each operand: its own if it has one, else the common one."""
    common = choose("layout", layout, LAYOUTS)
    return [common if own is None else choose(option, own, LAYOUTS) for option, own in overrides.items()]


class Piece(NamedTuple):
    """The elements of one block of an operand that start `offset` into it, as a row-major array."""

    operand: str
    block: int
    modes: str
    shape: Shape
    offset: int = 0


@dataclass(frozen=True)
class Blocks:
    """An operand as a sequence of blocks, each with a number of channels and of components."""

    name: str
    shapes: tuple[tuple[int, int], ...]
    irreps: Irreps | None = None
    layout: str | None = None

    @staticmethod
    def of_irreps(name: str, irreps: Irreps, layout: str) -> Blocks:
        return Blocks(name, tuple((mul, ir.dim) for mul, ir in irreps), irreps, layout)

    @staticmethod
    def of_sizes(name: str, sizes: Iterable[int]) -> Blocks:
        return Blocks(name, tuple((size, 1) for size in sizes))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def operand(self, segments: Iterable[Shape] | None = None) -> Operand:
        """The annotated operand, by default with one segment a block."""
        if segments is None:
            segments = (shape[::-1] if self.layout == "ir_mul" else shape for shape in self.shapes)
        return Operand(tuple(segments), self.name, self.irreps, self.layout)

    def whole(self, block: int, channels: Mapping[str, int], component: str = "") -> Piece:
        """A whole block, with its channels arranged as the given modes and extents."""
        modes = "".join([component, *channels] if self.layout == "ir_mul" else [*channels, component])
        return Piece(self.name, block, modes, tuple(channels.get(mode, self.shapes[block][1]) for mode in modes))


class Path(NamedTuple):
    """Pieces of the inputs, then one of the output. Paths whose pieces overlap in part must differ in `group`."""

    pieces: tuple[Piece, ...]
    coefficient_modes: str
    coefficients: NDArray[np.float64] | float
    group: Hashable = 0


def assemble(inputs: Sequence[Blocks], output: Blocks, paths: Iterable[Path]) -> Descriptor:
    """The sum of the paths: a plain product if one set of subscripts describes them all, else a polynomial."""
    operands = {blocks.name: blocks for blocks in (*inputs, output)}
    alike: dict[Hashable, list[Path]] = defaultdict(list)
    for count, path in enumerate(paths, 1):
        limits.PATHS.check(count)
        alike[tuple((p.operand, p.modes) for p in path.pieces), path.coefficient_modes, path.group].append(path)

    numbers = {name: number for number, name in enumerate(operands)}
    operations = [
        Operation(_product(operands, found), tuple(numbers[piece.operand] for piece in found[0].pieces[:-1]), 0)
        for found in alike.values()
    ]
    if len(operations) == 1 and operations[0].inputs == tuple(range(len(inputs))):
        return operations[0].product
    return SegmentedPolynomial([blocks.operand() for blocks in inputs], [output.operand()], operations)


def _product(operands: Mapping[str, Blocks], paths: Sequence[Path]) -> SegmentedTensorProduct:
    columns = list(zip(*(path.pieces for path in paths), strict=True))
    owners = [operands[used[0].operand] for used in columns]
    numbers = [{piece: n for n, piece in enumerate(found)} for found in map(_cover, owners, columns)]
    subscripts = ",".join(used[0].modes for used in columns)
    product = SegmentedTensorProduct(
        f"{subscripts}+{paths[0].coefficient_modes}".removesuffix("+"),
        [owner.operand(piece.shape for piece in pieces) for owner, pieces in zip(owners, numbers, strict=True)],
    )
    for path in paths:
        product.add_path(
            *(found[piece] for found, piece in zip(numbers, path.pieces, strict=True)), c=path.coefficients
        )
    return product


def _cover(blocks: Blocks, used: Sequence[Piece]) -> Iterable[Piece]:
    """The used pieces in order, with others between them so that every element is in one."""
    modes = used[0].modes
    by_block = defaultdict(list)
    for piece in sorted(set(used), key=lambda piece: piece.offset):
        by_block[piece.block].append(piece)

    def unused(block: int, offset: int, channels: int, components: int = 1) -> Iterable[Piece]:
        if not modes:
            return (Piece(blocks.name, block, "", (), offset + at) for at in range(channels * components))
        shape = [components if mode in COMPONENT_MODES else 1 for mode in modes]
        wide = next((axis for axis, mode in enumerate(modes) if mode not in COMPONENT_MODES), 0)
        shape[wide] *= channels * components // math.prod(shape)
        return [Piece(blocks.name, block, modes, tuple(shape), offset)]

    for block, (channels, components) in enumerate(blocks.shapes):
        end = 0
        for piece in by_block[block]:
            if piece.offset > end:
                yield from unused(block, end, piece.offset - end)
            yield piece
            end = piece.offset + math.prod(piece.shape)
        if not by_block[block]:
            yield from unused(block, 0, channels, components)
        elif end < channels * components:
            yield from unused(block, end, channels * components - end)
