"""Descriptors that apply a constant to each block of irreps. The operands are "x" and "output"."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stp.descriptors.assembly import Blocks, Path, assemble, choose_layouts
from stp.descriptors.irreps import Irreps, IrrepsLike
from stp.polynomial import Descriptor


def inversion(irreps: IrrepsLike, **layouts: str) -> Descriptor:
    """output = x on even irreps and -x on odd ones. The options are `layout`, `layout_in` and `layout_out`."""
    irreps = Irreps(irreps)
    return blockwise(irreps, (ir.p * np.eye(ir.dim) for _, ir in irreps), **layouts)


def transpose(irreps: IrrepsLike, layout_in: str, layout_out: str) -> Descriptor:
    """The same irreps in another layout."""
    irreps = Irreps(irreps)
    return blockwise(irreps, (np.eye(ir.dim) for _, ir in irreps), layout_in=layout_in, layout_out=layout_out)


def blockwise(
    irreps: Irreps,
    matrices: Iterable[NDArray[np.float64]],
    *,
    layout: str = "mul_ir",
    layout_in: str | None = None,
    layout_out: str | None = None,
) -> Descriptor:
    """output[u] = matrix @ x[u], with one matrix for each block."""
    layouts = choose_layouts(layout, layout_in=layout_in, layout_out=layout_out)
    x, output = map(Blocks.of_irreps, ("x", "output"), (irreps, irreps), layouts)
    paths = (
        Path((x.whole(block, {"u": mul}, "i"), output.whole(block, {"u": mul}, "k")), "ki", matrix)
        for block, ((mul, _), matrix) in enumerate(zip(irreps, matrices, strict=True))
    )
    return assemble([x], output, paths)
