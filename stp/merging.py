"""Adds up the terms of a polynomial that differ only in the order of their factors or the names of their modes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stp.descriptor import SegmentedTensorProduct
from stp.operand import Operand, Shape
from stp.path import Path
from stp.subscripts import Subscripts

Array = NDArray[np.float64]
Applied = tuple[SegmentedTensorProduct, tuple[int, ...], int]


def merge_operations(operations: Iterable[Applied]) -> Iterator[Applied]:
    """Equal operations with sorted factors, each monomial in one place, and nothing that is zero."""
    cuts: dict[tuple[Shape, ...], int] = {}
    sums: dict[Hashable, _Sum] = {}
    for product, inputs, output in operations:
        operands, subscripts = product.operands, product.subscripts
        buffers = [(n, cuts.setdefault(x.segments, len(cuts))) for n, x in zip((*inputs, -1), operands, strict=True)]
        roles = _roles(subscripts, buffers)
        for path in product.paths:
            order = (*sorted(range(len(inputs)), key=lambda n: (roles[n], path.indices[n])), len(inputs))
            permuted, pattern, axes = _permuted(subscripts, order)
            key = (tuple(buffers[n] for n in order), output, pattern)
            if key not in sums:
                sums[key] = _Sum(permuted, [operands[n] for n in order], [buffers[n] for n in order[:-1]], output)
            sums[key].add(tuple(path.indices[n] for n in order), path.coefficients.transpose(axes))
    return (operation for total in sums.values() if (operation := total.operation())[0].paths)


def sort_factors(coefficients: Array, groups: Iterable[Sequence[Sequence[int]]]) -> Array:
    """Add each entry to the one whose factors are sorted. A group lists the axes of each of some equal factors."""
    groups = [group for group in groups if len(group) > 1 and group[0]]
    if not groups or not coefficients.size:
        return coefficients
    nonzero = np.nonzero(coefficients)
    positions = np.array(nonzero)
    for group in groups:
        shape = [coefficients.shape[axis] for axis in group[0]]
        ranks = np.sort([np.ravel_multi_index(tuple(positions[list(axes)]), shape) for axes in group], axis=0)
        for axes, rank in zip(group, ranks, strict=True):
            positions[list(axes)] = np.unravel_index(rank, shape)
    found = np.zeros(coefficients.shape)
    np.add.at(found, tuple(positions), coefficients[nonzero])
    return found


class _Sum:
    """The paths of one merged operation."""

    def __init__(
        self, subscripts: Subscripts, operands: list[Operand], factors: list[tuple[int, int]], output: int
    ) -> None:
        self.subscripts, self.operands, self.factors, self.output = subscripts, operands, factors, output
        self.paths: dict[tuple[Shape, Shape], Array] = {}

    def add(self, indices: Shape, coefficients: Array) -> None:
        key = (indices, coefficients.shape)
        self.paths[key] = self.paths.get(key, 0.0) + coefficients

    def operation(self) -> Applied:
        paths = (Path(at, sort_factors(array, self._equal_factors(at))) for (at, _), array in self.paths.items())
        product = SegmentedTensorProduct(self.subscripts, self.operands, (p for p in paths if p.coefficients.any()))
        return product, tuple(number for number, _ in self.factors), self.output

    def _equal_factors(self, indices: Shape) -> Iterable[list[list[int]]]:
        """Uses of one segment can change places if they differ only in modes that each shares with the coefficients."""
        summed, listed = self.subscripts.coefficients, "".join(self.subscripts.operands)
        groups = defaultdict(list)
        for factor, index, modes in zip(self.factors, indices, self.subscripts.operands, strict=False):
            own = [mode for mode in modes if mode in summed and listed.count(mode) == 1]
            shared = tuple(None if mode in own else mode for mode in modes)
            groups[factor, index, shared].append([summed.index(mode) for mode in own])
        return groups.values()


def _roles(subscripts: Subscripts, buffers: Sequence[tuple[int, int]]) -> list[tuple[object, ...]]:
    """What each operand is and how it is tied to the others, in terms that depend on no order and no letter."""
    uses = list(zip(buffers, subscripts.operands, strict=True))
    ties = {
        mode: (mode in subscripts.coefficients, sorted((at, modes.index(mode)) for at, modes in uses if mode in modes))
        for mode in subscripts.modes
    }
    return [(buffer, [ties[mode] for mode in modes]) for buffer, modes in uses]


@functools.lru_cache(maxsize=1024)
def _permuted(subscripts: Subscripts, order: tuple[int, ...]) -> tuple[Subscripts, Hashable, Shape]:
    """The subscripts with the operands in this order, the same with numbered modes, and the coefficients' new axes."""
    operands = [subscripts.operands[n] for n in order]
    modes = list(dict.fromkeys("".join(operands) + subscripts.coefficients))
    summed = "".join(mode for mode in modes if mode in subscripts.coefficients)
    pattern = tuple(tuple(map(modes.index, group)) for group in (*operands, summed))
    return Subscripts.from_groups([*operands, summed]), pattern, tuple(map(subscripts.coefficients.index, summed))
