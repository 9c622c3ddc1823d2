"""The irreps and instructions of the prebuilt tensor products.

Three irreps may couple in several independent ways. A product with weights has a path for each. One without has a
path for each copy of the output irrep, which makes it a change of basis.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator

from stp.descriptors.groups import O3, Group
from stp.descriptors.instructions import Coupling
from stp.descriptors.irreps import Irrep, Irreps, IrrepsLike, common_group
from stp.limits import Totals


def fully_connected(irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, irreps_out: IrrepsLike) -> Coupling:
    """Every allowed path, with a weight for each triple of channels."""
    first, second, output = Irreps(irreps_in1), Irreps(irreps_in2), Irreps(irreps_out)
    common_group(irreps_in1=first, irreps_in2=second, irreps_out=output)
    outputs = _counted(output)
    _check_size(first, second, lambda x, y: ((z, count * z.solutions(x, y)) for z, count in outputs))
    instructions = [
        (i, j, k, "uvw", True, 1.0, n)
        for i, x in enumerate(first)
        for j, y in enumerate(second)
        for k, z in enumerate(output)
        for n in range(z.ir.solutions(x.ir, y.ir))
    ]
    return Coupling(first, second, output, instructions)


def channelwise(irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, filter_ir_out: IrrepsLike | None = None) -> Coupling:
    """One weighted `uvu` path to each output block. Blocks and weights are both sorted by output irrep."""
    first, second = Irreps(irreps_in1), Irreps(irreps_in2)
    paths = sorted(_products(first, second, filter_ir_out, weighted=True), key=lambda path: path[2])
    output = Irreps((first[i].mul, ir) for i, _, ir, _ in paths)
    return Coupling(first, second, output, [(i, j, k, "uvu", True, 1.0, n) for k, (i, j, _, n) in enumerate(paths)])


def full(irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, filter_ir_out: IrrepsLike | None = None) -> Coupling:
    """Every pair of channels, with no weights, into sorted output blocks."""
    first, second = Irreps(irreps_in1).simplify(), Irreps(irreps_in2).simplify()
    paths = _products(first, second, filter_ir_out, weighted=False)
    output, place, _ = Irreps((first[i].mul * second[j].mul, ir) for i, j, ir, _ in paths).sort()
    instructions = [(i, j, place[k], "uvuv", False, 1.0, n) for k, (i, j, _, n) in enumerate(paths)]
    return Coupling(first, second, output, instructions)


def elementwise(irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, filter_ir_out: IrrepsLike | None = None) -> Coupling:
    """The n-th irrep of one input with the n-th of the other. Blocks are cut until their multiplicities agree."""
    first, second = Irreps(irreps_in1).simplify(), Irreps(irreps_in2).simplify()
    if first.num_irreps != second.num_irreps:
        raise ValueError(
            f"an elementwise product needs as many irreps in each input, "
            f"but '{first}' has {first.num_irreps} and '{second}' has {second.num_irreps}"
        )
    first, second = _cut(first, second), _cut(second, first)
    keep = _filter(filter_ir_out, common_group(irreps_in1=first, irreps_in2=second))
    pairs = enumerate(zip(first, second, strict=True))
    paths = [(i, ir, n) for i, (x, y) in pairs for ir, n in _outputs(x.ir, y.ir, keep, weighted=False)]
    output = Irreps((first[i].mul, ir) for i, ir, _ in paths)
    return Coupling(first, second, output, [(i, i, k, "uuu", False, 1.0, n) for k, (i, _, n) in enumerate(paths)])


def _products(
    first: Irreps, second: Irreps, filter_ir_out: IrrepsLike | None, weighted: bool
) -> list[tuple[int, int, Irrep, int]]:
    keep = _filter(filter_ir_out, common_group(irreps_in1=first, irreps_in2=second))
    _check_size(first, second, lambda x, y: ((z, 1) for z, _ in _outputs(x, y, keep, weighted)))
    pairs = itertools.product(enumerate(first), enumerate(second))
    return [(i, j, ir, n) for (i, x), (j, y) in pairs for ir, n in _outputs(x.ir, y.ir, keep, weighted)]


def _check_size(first: Irreps, second: Irreps, paths: Callable[[Irrep, Irrep], Iterator[tuple[Irrep, int]]]) -> None:
    """Refuse a product past the limits before listing it. `paths` counts those of two blocks into each irrep."""
    totals = Totals()
    for (x, xs), (y, ys) in itertools.product(_counted(first), _counted(second)):
        for z, count in paths(x, y):
            totals += Totals(xs * ys * count, xs * ys * count * x.dim * y.dim * z.dim)


def _counted(irreps: Irreps) -> list[tuple[Irrep, int]]:
    """Empty blocks count too, since they get instructions."""
    return list(Counter(ir for _, ir in irreps).items())


def _outputs(x: Irrep, y: Irrep, keep: Callable[[Irrep], bool], weighted: bool) -> Iterator[tuple[Irrep, int]]:
    """The irrep and the solution of each path."""
    count = x.group.solutions if weighted else x.group.copies
    return ((ir, n) for ir in map(Irrep, x.group.candidates(x, y)) if keep(ir) for n in range(count(x, y, ir)))


def _filter(given: IrrepsLike | None, group: Group) -> Callable[[Irrep], bool]:
    if given is None:
        return lambda ir: True
    if isinstance(given, list) and group is O3:  # where e3nn reads a pair of integers as (l, p)
        given = [Irrep(item) if isinstance(item, tuple) and isinstance(item[-1], int) else item for item in given]
    return {block.ir for block in Irreps(given, group)}.__contains__


def _cut(irreps: Irreps, other: Irreps) -> Irreps:
    """Cut the blocks wherever one of `other` ends."""
    ends, other_ends = (list(itertools.accumulate(block.mul for block in side)) for side in (irreps, other))
    cuts = itertools.pairwise(sorted({0, *ends, *other_ends}))
    return Irreps((stop - start, irreps[bisect.bisect_left(ends, stop)].ir) for start, stop in cuts)
