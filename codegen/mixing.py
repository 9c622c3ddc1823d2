"""Compare two ways to mix channels: inside a tile kernel that also couples components, or as a product of its own."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from stp.codegen.contractions import Contraction
from stp.codegen.splitting import Split
from stp.codegen.tiles import SMALLEST_BLOCK, WIDEST_BLOCK, aligned
from stp.ir import Buffer, Term

# From 15 fully connected products on an H100: one number's way through scratch space costs as much as so many scalar
# terms in a tile kernel, where those that cannot be loaded as vectors cost so many times more.
SCRATCH_COST, UNALIGNED_COST = 12, 3


def smallest(options: Mapping[Term, Sequence[Split]]) -> dict[Term, Split]:
    """A split for each term. The derivatives of one path take the same side, so that they share scratch space."""
    paths = defaultdict(list)
    for term, found in options.items():
        paths[found[0].pair.matrix.offset].append(term)

    def contracted(split: Split) -> tuple[int, int]:
        return split.pair.matrix.strides[-2], split.pair.depth

    def taking(mode: tuple[int, int], terms: Sequence[Term]) -> dict[Term, Split]:
        return {t: min(options[t], key=lambda split: (contracted(split) != mode, split.pair.size)) for t in terms}

    chosen: dict[Term, Split] = {}
    for terms in paths.values():
        modes = sorted({contracted(split) for term in terms for split in options[term]})
        chosen |= min((taking(mode, terms) for mode in modes), key=lambda found: split_cost(found.values()))
    return chosen


def split_cost(found: Iterable[Split]) -> int:
    return SCRATCH_COST * sum({split.content: split.pair.size for split in found}.values())


def fused_cost(found: Contraction, buffers: Sequence[Buffer]) -> int:
    """A tile kernel couples anew for each block of columns, and for each value of a looped mode."""
    inner, outer, *loops = found.extents
    vectors = all(aligned(factor, inner, buffers[factor.buffer]) for factor in found.tiles)
    coupled = found.length * max(SMALLEST_BLOCK, inner) * math.prod(loops) * -(-outer // WIDEST_BLOCK)
    return coupled * (1 if vectors else UNALIGNED_COST)
