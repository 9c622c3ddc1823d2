"""The runners of kernels, for numbers of rows that are not known until the package runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stp.ir import Shared, Sizes
from stp.runtime.deploy import expand_grouped
from stp.runtime.deploy_kernels import TracedLauncher
from stp.runtime.runners import Action, KernelRunner, Slot, TileRunner

# The lengths of runs are fixed for a graph of this size, which keeps a GPU busy.
TYPICAL_EDGES, TYPICAL_ATOMS = 2**16, 2**11


class TracedRunner(KernelRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # An owner with no rows still looks up the first entry of each index. Only its own is never empty.
        owner = self.kernel.owner
        others = [index for index in self.kernel.indices if owner not in (None, index)]
        lines = [line for index in others for line in ("if batch == 0:", f"    index{index} = index{owner}")]
        self.launch = TracedLauncher(self.launch, ["out", "spill"], lines)
        self.zeroed |= {*self.shared}  # which have a spare partial sum
        self.spilled = {number: TracedLauncher(launcher, ["out"]) for number, launcher in self.spilled.items()}

    def _grouped(self, index: Tensor, batch: int, rows: int) -> Tensor:
        return expand_grouped(index, rows)

    def _geometry(self, sizes: Sizes) -> tuple[int, tuple[int, int, int], list[int]]:
        kernel, owner = self.kernel, self.kernel.owner
        # Species have a fixed number of rows, and the batch that they share is atoms.
        by_species = owner is not None and isinstance(sizes.indexed[owner], int)
        indexed = tuple(rows if isinstance(rows, int) else TYPICAL_ATOMS for rows in sizes.indexed)
        length = kernel.run_length(Sizes(TYPICAL_ATOMS if by_species else TYPICAL_EDGES, indexed), self.target.device)
        cuts = (sizes.batch + length - 1) // length
        runs, spills = (cuts, 0) if owner is None else (cuts + sizes.indexed[owner], cuts)
        # One partial sum more than needed, so that they are added up even if the example has a single run.
        rows = [runs + 1 if isinstance(b.rows, Shared) else sizes.rows(b) for b in kernel.program.outputs]
        return runs * kernel.jobs, (sizes.batch, length, spills), rows

    def _spill(self, slot: Slot, number: int, runs: int) -> Action:
        """One row more than needed: torch would take a single row in the example for a single row always."""
        return super()._spill(slot, number, runs + 1)

    def _allocator(self, rows: int, size: int, dtype: torch.dtype) -> Callable[[], Tensor]:
        return functools.partial(torch.empty, rows, size, dtype=dtype, device=self.device)


class TracedTileRunner(TracedRunner, TileRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.pack = TracedLauncher(self.pack, ["packed", "scales"])
