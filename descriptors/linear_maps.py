"""The descriptor of an equivariant linear map. The operands are "weight", "x", "bias" and "output"."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

from stp import checks, limits
from stp.descriptors.assembly import Blocks, Path, assemble, choose_layouts
from stp.descriptors.groups import O3
from stp.descriptors.instructions import block_number, path_divisors
from stp.descriptors.irreps import Irreps, IrrepsLike, common_group
from stp.polynomial import Descriptor

BIAS = -1


class LinearInstruction(NamedTuple):
    """A matrix from one block to another, or the bias of a block if `i_in` is `BIAS`."""

    i_in: int
    i_out: int
    path_shape: tuple[int, ...]
    path_weight: float


def linear(
    irreps_in: IrrepsLike,
    irreps_out: IrrepsLike,
    *,
    f_in: int | None = None,
    f_out: int | None = None,
    instructions: Iterable[Sequence[int]] | None = None,
    biases: bool | Iterable[bool] | None = False,
    path_normalization: str = "element",
    layout: str = "mul_ir",
    layout_in: str | None = None,
    layout_out: str | None = None,
) -> Descriptor:
    """output[w] = sum over u of weight[u, w] x[u] + bias[w], between blocks of one irrep.

    An operand with no weights or no biases is left out. With `f_in` and `f_out`, a row holds that many copies of
    the irreps, and every pair of copies has its own weights.
    """
    source, target, copies = Irreps(irreps_in), Irreps(irreps_out), count_copies(f_in, f_out)
    normalized = linear_instructions(source, target, instructions, biases, path_normalization, copies[0])
    layouts = choose_layouts(layout, layout_in=layout_in, layout_out=layout_out)
    return describe_linear(source, target, normalized, copies, layouts)


def count_copies(f_in: int | None, f_out: int | None) -> tuple[int, int]:
    if f_in is None and f_out is None:
        return 1, 1
    if isinstance(f_in, Integral) and isinstance(f_out, Integral) and min(int(f_in), int(f_out)) > 0:
        return int(f_in), int(f_out)
    raise ValueError(f"f_in and f_out must both be positive integers or both be None, got {f_in!r} and {f_out!r}")


def linear_instructions(
    source: Irreps,
    target: Irreps,
    instructions: Iterable[Sequence[int]] | None,
    biases: bool | Iterable[bool] | None,
    path_normalization: str,
    copies_in: int,
) -> list[LinearInstruction]:
    """The checked and normalised matrices, then the biases.

    A pair of blocks has one matrix for each endomorphism of its irrep, in a row: two for the complex type.
    """
    group = common_group(irreps_in=source, irreps_out=target)
    if instructions is None:
        instructions = _all_pairs(source, target)
    pairs = [_checked(source, target, number, given) for number, given in enumerate(instructions)]
    pairs = [(i, k) for i, k in pairs for _ in group.endomorphisms(source[i].ir)]
    normalization = checks.choose("path_normalization", path_normalization, ("element", "path"))
    divisors = path_divisors([k for _, k in pairs], [source[i].mul * copies_in for i, _ in pairs], normalization)
    matrices = [
        LinearInstruction(i, k, (source[i].mul, target[k].mul), divisor**-0.5)
        for (i, k), divisor in zip(pairs, divisors, strict=True)
    ]
    return matrices + [LinearInstruction(BIAS, k, (target[k].mul,), 1.0) for k in _biased_blocks(target, biases)]


def describe_linear(
    source: Irreps,
    target: Irreps,
    instructions: Sequence[LinearInstruction],
    copies: tuple[int, int],
    layouts: Sequence[str],
) -> Descriptor:
    """The descriptor of instructions that are already checked and normalised."""
    copies_in, copies_out = copies
    matrices = [ins for ins in instructions if ins.i_in != BIAS]
    biases = [ins for ins in instructions if ins.i_in == BIAS]
    limits.PATHS.check(len(matrices) * copies_in * copies_out)
    limits.SEGMENTS.check(max(len(source) * copies_in, len(target) * copies_out))
    weight = Blocks.of_sizes("weight", [math.prod(ins.path_shape) for ins in matrices] * copies_in * copies_out)
    bias = Blocks.of_sizes("bias", [ins.path_shape[0] for ins in biases] * copies_out)
    x, output = map(Blocks.of_irreps, ("x", "output"), (source * copies_in, target * copies_out), layouts)

    def paths() -> Iterator[Path]:
        seen: Counter[tuple[int, int]] = Counter()
        for block, (f, g, ins) in enumerate(itertools.product(range(copies_in), range(copies_out), matrices)):
            turns = source.group.endomorphisms(source[ins.i_in].ir)
            turn = seen[ins[:2]] % len(turns)
            seen[ins[:2]] += 1
            u, w = ins.path_shape
            if u and w:
                read = x.whole(f * len(source) + ins.i_in, {"u": u}, "i")
                written = output.whole(g * len(target) + ins.i_out, {"w": w}, "j" if turn else "i")
                pieces = weight.whole(block, {"u": u, "w": w}), read, written
                yield Path(pieces, "ij", ins.path_weight * turns[turn]) if turn else Path(pieces, "", ins.path_weight)
        for block, (g, ins) in enumerate(itertools.product(range(copies_out), biases)):
            if w := ins.path_shape[0]:
                yield Path((bias.whole(block, {"w": w}), output.whole(g * len(target) + ins.i_out, {"w": w})), "", 1.0)

    return assemble([blocks for blocks in (weight, x, bias) if blocks is x or blocks.size], output, paths())


def _all_pairs(source: Irreps, target: Irreps) -> list[tuple[int, int]]:
    outputs = defaultdict(list)
    for k, (_, ir) in enumerate(target):
        outputs[ir].append(k)
    limits.PATHS.check(sum(len(outputs[ir]) for _, ir in source))
    return [(i, k) for i, (_, ir) in enumerate(source) for k in outputs[ir]]


def _checked(source: Irreps, target: Irreps, number: int, given: Sequence[int]) -> tuple[int, int]:
    where = f"instruction {number}"
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(f"{where} must be (i_in, i_out), got {checks.brief(given)}")
    i, k = block_number(where, given[0], "irreps_in", source), block_number(where, given[1], "irreps_out", target)
    if source[i].ir != target[k].ir:
        raise ValueError(f"{where} must join blocks of one irrep, got {source[i]} and {target[k]}")
    return i, k


def _biased_blocks(target: Irreps, biases: bool | Iterable[bool] | None) -> list[int]:
    if not isinstance(biases, Iterable):
        return [k for k, block in enumerate(target) if biases and block.ir.is_scalar()]
    flags = list(biases)
    if len(flags) != len(target):
        raise ValueError(f"biases has {len(flags)} entries, but '{target}' has {len(target)} blocks")
    for flag, block in zip(flags, target, strict=True):
        if flag and not block.ir.is_scalar():
            scalar = "0e" if target.group is O3 else "scalar"
            raise ValueError(f"only {scalar} blocks can have a bias, but one was asked for {block}")
    return [k for k, flag in enumerate(flags) if flag]
