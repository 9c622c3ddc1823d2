"""The SO(2) product of eSCN-type models. The operands are "weight" (if there are any), "x" and "output"."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stp import checks, limits
from stp.descriptors.assembly import Blocks, Path, assemble, choose_layouts
from stp.descriptors.irreps import Irreps, IrrepsLike, common_group
from stp.polynomial import Descriptor


class _Matrix(NamedTuple):
    """The weights between two blocks: the real part for order -m if `m <= 0`, else the imaginary part for order m."""

    i_in: int
    i_out: int
    m: int


def so2_product(
    irreps_in: IrrepsLike,
    irreps_out: IrrepsLike,
    m_max: int | None = None,
    *,
    reflections: bool = False,
    layout: str = "mul_ir",
    layout_in: str | None = None,
    layout_out: str | None = None,
) -> Descriptor:
    """The linear maps that commute with rotations about y. For each pair of blocks and each order m up to `m_max`,

        output[m] += x[m] @ A + x[-m] @ B        output[-m] += x[-m] @ A - x[m] @ B

    with no B at m = 0. The weights go by input block, then output block: each A from the highest m down to 0, then
    each B from 1 up. With `reflections`, only those remain that also commute with the mirrors that contain y.
    """
    source, target = Irreps(irreps_in), Irreps(irreps_out)
    common_group(irreps_in=source, irreps_out=target)
    layouts = choose_layouts(layout, layout_in=layout_in, layout_out=layout_out)
    x, output = map(Blocks.of_irreps, ("x", "output"), (source, target), layouts)
    limits.PATHS.check(len(source) * len(target))
    matrices = list(_matrices(source, target, m_max, reflections))
    weight = Blocks.of_sizes("weight", (source[i].mul * target[k].mul for i, k, _ in matrices))
    summed: Counter[int] = Counter()
    for i, k, m in matrices:
        summed[k] += source[i].mul * (2 if m else 1)

    def paths() -> Iterator[Path]:
        for block, (i, k, m) in enumerate(matrices):
            (u, ir_in), (w, ir_out) = source[i], target[k]
            pieces = weight.whole(block, {"u": u, "w": w}), x.whole(i, {"u": u}, "i"), output.whole(k, {"w": w}, "k")
            yield Path(pieces, "ik", _coefficients(ir_in.dim, ir_out.dim, m) * (ir_out.dim / summed[k]) ** 0.5)

    return assemble([weight, x] if matrices else [x], output, paths())


def _matrices(source: Irreps, target: Irreps, m_max: int | None, reflections: bool) -> Iterator[_Matrix]:
    cutoff = [] if m_max is None else [checks.extent(m_max, "m_max")]
    count = itertools.count(1)
    for (i, (u, ir_in)), (k, (w, ir_out)) in itertools.product(enumerate(source), enumerate(target)):
        top = min([ir_in.l, ir_out.l, *cutoff])
        orders = range(-top, top + 1)
        if reflections:
            mirrored_alike = ir_in.p * ir_out.p == (-1) ** (ir_in.l + ir_out.l)
            orders = orders[: top + 1] if mirrored_alike else orders[top + 1 :]
        for m in orders if u and w else ():
            limits.PATHS.check(next(count))
            yield _Matrix(i, k, m)


def _coefficients(dim_in: int, dim_out: int, m: int) -> NDArray[np.float64]:
    array = np.zeros((dim_in, dim_out))
    orders = np.array([m, -m])
    if m <= 0:
        array[dim_in // 2 + orders, dim_out // 2 + orders] = 1
    else:
        array[dim_in // 2 - orders, dim_out // 2 + orders] = 1, -1
    return array
