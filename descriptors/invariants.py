"""The arrays that a group leaves unchanged, found numerically from its generators."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stp.limits import Limit

type Array = NDArray[np.float64]

UNKNOWNS = Limit("entries in coefficients that must be solved for", 2048)
ROUNDING = 1e-11
# Any share would do. This one is unlikely to be the ratio of two entries, where rounding would decide the pivot.
_PIVOT_SHARE = 1 / math.e


class Generators(NamedTuple):
    """One irrep's antisymmetric matrices for the Lie algebra, and its orthogonal ones for discrete elements."""

    algebra: Array
    discrete: Array

    @property
    def dim(self) -> int:
        return self.algebra.shape[-1]


def changes(arrays: Array, axes: Sequence[Generators], number: int) -> Array:
    """What one generator, counting the algebra's first, changes in each of the arrays. Each axis is of one irrep."""

    def along(axis: int, matrix: Array, array: Array) -> Array:
        return (array.swapaxes(axis, -1) @ matrix.T).swapaxes(axis, -1)

    if number < (continuous := len(axes[0].algebra)):
        matrices = [own.algebra[number] for own in axes]
        scale = max(abs(matrix).max() for matrix in matrices) or 1.0
        return np.sum([along(axis, matrix / scale, arrays) for axis, matrix in enumerate(matrices, 1)], axis=0)
    moved = arrays
    for axis, own in enumerate(axes, 1):
        moved = along(axis, own.discrete[number - continuous], moved)
    return moved - arrays


def is_invariant(arrays: Array, axes: Sequence[Generators]) -> bool:
    return all(abs(changes(arrays, axes, n)).max(initial=0) < ROUNDING for n in range(sum(map(len, axes[0]))))


def invariants(axes: Sequence[Generators], turns: Array | None = None) -> Array:
    """An orthonormal basis of the invariant arrays, which depends on the generators alone and not on the solver.

    With `turns`, matrices for the last axis, each array stands for its products with them, which are left out.
    """
    shape = tuple(own.dim for own in axes)
    UNKNOWNS.check(size := math.prod(shape))
    basis = np.eye(size)
    for number in range(sum(map(len, axes[0]))):
        if len(basis):
            changed = changes(basis.reshape(-1, *shape), axes, number).reshape(basis.shape)
            combinations, sizes, _ = np.linalg.svd(changed, full_matrices=False)
            basis = combinations[:, sizes < 100 * ROUNDING].T @ basis
    found = np.reshape(list(_canonical(basis, np.eye(shape[-1])[None] if turns is None else turns)), (-1, *shape))
    return np.where(abs(found) < ROUNDING / 100, 0.0, found)


def _canonical(basis: Array, turns: Array) -> Iterator[Array]:
    """Project the first well-represented unit vector on what is left of the space, until nothing is left."""
    for _ in range(len(basis) // len(turns)):
        shares = (basis**2).sum(0)
        pivot = np.argmax(shares > _PIVOT_SHARE * shares.max())
        vector = basis[:, pivot] @ basis / math.sqrt(shares[pivot])
        yield vector
        taken = (vector.reshape(-1, turns.shape[-1]) @ turns).reshape(len(turns), -1)
        basis = basis - basis @ taken.T @ taken
