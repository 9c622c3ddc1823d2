"""A neighbour list with a skin, which serves until some pair that it lacks may have come within the cutoff."""

from __future__ import annotations

import numpy as np
import vesin
from ase import Atoms
from ase.geometry import complete_cell


def lattice(atoms: Atoms) -> np.ndarray:
    """The cell, with unit vectors at right angles in the place of those that are not periodic."""
    periodic = atoms.cell.array[atoms.pbc]
    if not np.isfinite(periodic).all() or not np.linalg.det(periodic @ periodic.T) > 1e-12:
        raise ValueError(f"the cell's periodic vectors must be finite and independent, but are {periodic.tolist()}")
    return periodic if len(periodic) == 3 else complete_cell(atoms.cell.array * atoms.pbc[:, None])


class Neighbours:
    """Pairs in both directions, sorted by `pairs[0]`, and the cells that `pairs[1]` is shifted by."""

    def __init__(self, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float, skin: float) -> None:
        self.pbc, self.cutoff, self.reach = pbc.copy(), cutoff, cutoff + skin
        self.cell, self.fractions = cell.copy(), positions @ np.linalg.inv(cell)
        search = vesin.NeighborList(cutoff=self.reach, full_list=True, sorted=True)
        pairs, self.shifts, lengths = search.compute(positions, cell, pbc, "PSd")
        self.pairs, self.inside = pairs.T.astype(np.int32), int((lengths < cutoff).sum())

    def follow(self, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray) -> np.ndarray | None:
        """The positions with any wrapping since the search undone, or None if the list may have become incomplete."""
        if (pbc != self.pbc).any():
            return None
        inverse = np.linalg.inv(cell)
        moves = positions @ inverse - self.fractions
        jumps = np.rint(moves) * pbc
        moves = (moves - jumps) @ cell
        # A missing pair was at least `reach` apart. The cell's deformation has shortened that by at most this factor,
        # and each of the two atoms by its own move.
        shrinkage = np.linalg.svd(inverse @ self.cell, compute_uv=False)[0]
        farthest = np.sqrt(np.einsum("ij,ij->i", moves, moves).max(initial=0))
        return positions - jumps @ cell if self.reach / shrinkage - 2 * farthest >= self.cutoff else None
