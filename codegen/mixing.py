"""Choose how channels are mixed: inside a kernel that also couples components, or by a matrix product of its own."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from stp.codegen.contractions import Contraction
from stp.codegen.matrices import is_common, is_large, legal_contraction, may_multiply, prefers_tiles
from stp.codegen.splitting import Split, radial_splits, splits
from stp.codegen.steps import Steps
from stp.codegen.tiles import SMALLEST_BLOCK, WIDEST_BLOCK, aligned, axis
from stp.ir import BATCHED, Buffer, Term

# From 15 fully connected products on an H100: one number's way through scratch space costs as much as so many scalar
# terms in a tile kernel, where those that cannot be loaded as vectors cost so many times more.
SCRATCH_COST, UNALIGNED_COST = 12, 3
PAIRED_COST = 8  # of a term that multiplies two tiles, as in `uuw`: such a kernel spilled, and took ten times as long
# From 11 products with weights for each row: a lane kernel keeps up with so many scalar products for each weight. If
# every operand has channels, it also repeats the coupling for each block of them, and sums across threads.
HEAVY_COUPLING, ALL_CHANNELS_COST = 32, 4


def choose_splits(steps: Steps, terms: Sequence[Term]) -> dict[Term, Split]:
    chosen = radial_splits(terms, steps.buffers)
    for choose in (_shared_splits, _row_splits) if may_multiply(steps) else ():
        chosen |= choose(steps, {t: _coupled_splits(t, steps.buffers) for t in terms if t not in chosen})
    return chosen


def _coupled_splits(term: Term, buffers: Sequence[Buffer]) -> list[Split]:
    return list(splits(term, buffers)) if len(term.factors) > 2 else []


def _shared_splits(steps: Steps, candidates: Mapping[Term, Sequence[Split]]) -> dict[Term, Split]:
    """All the terms that have a large matrix for many rows, or none of them, as they share scratch space."""
    by_matrix: dict[int, dict[Term, list[Split]]] = defaultdict(dict)
    for term, every in candidates.items():
        pairs = steps.padded_pairs(term)
        if found := [s for s in every if is_common(steps, s.pair.matrix) and pairs in (0, s.pair.width)]:
            by_matrix[found[0].pair.matrix.buffer][term] = found
    options: dict[Term, list[Split]] = {}
    cost = 0.0
    for alike in by_matrix.values():
        sizes = ((split.pair.depth, split.pair.width) for found in alike.values() for split in found)
        if steps.target.backend == "tile" or any(is_large(*size) for size in sizes):
            options |= alike
            fused = [contraction for term in alike if (contraction := legal_contraction(steps, term))]
            possible = len(fused) == len(alike) and any(prefers_tiles(steps, contraction) for contraction in fused)
            cost += sum(_fused_cost(contraction, steps) for contraction in fused) if possible else math.inf
    chosen = _smallest(options)
    return chosen if _split_cost(chosen.values()) < cost else {}


def _row_splits(steps: Steps, candidates: Mapping[Term, Sequence[Split]]) -> dict[Term, Split]:
    """The same for terms whose largest operand is a matrix that each row brings."""
    options = {}
    for term, every in candidates.items():
        largest = max(access.size(term.extents) for access in term.accesses)
        if found := [
            s for s in every if steps.rows(s.pair.matrix) == BATCHED and s.pair.depth * s.pair.width == largest
        ]:
            options[term] = found
    chosen = _smallest(options)
    pairs = [split.pair for split in chosen.values()]
    weights = sum(pair.depth * pair.width for pair in pairs)
    work = sum(term.products * (ALL_CHANNELS_COST if _all_have_channels(term) else 1) for term in chosen)
    large = any(is_large(pair.depth, pair.width) for pair in pairs) and sum(pair.size for pair in pairs) < weights
    return chosen if steps.target.backend == "tile" or (large and work >= HEAVY_COUPLING * weights) else {}


def _all_have_channels(term: Term) -> bool:
    return all(any(access.strides[term.rank :]) for access in term.accesses)


def _smallest(options: Mapping[Term, Sequence[Split]]) -> dict[Term, Split]:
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
        chosen |= min((taking(mode, terms) for mode in modes), key=lambda found: _split_cost(found.values()))
    return chosen


def _split_cost(found: Iterable[Split]) -> int:
    return SCRATCH_COST * sum({split.content: split.pair.size for split in found}.values())


def _fused_cost(found: Contraction, steps: Steps) -> int:
    """A tile kernel couples anew for each block of columns, and for each value of a looped mode."""
    inner, outer, *loops = found.extents
    vectors = all(aligned(factor, inner, steps.buffers[factor.buffer]) for factor in found.tiles)
    blocks = axis(outer, WIDEST_BLOCK * 4 // steps.itemsize).blocks
    coupled = found.length * max(SMALLEST_BLOCK, inner) * math.prod(loops) * blocks
    return coupled * (1 if vectors else UNALIGNED_COST) * (1 if len(found.tiles) == 1 else PAIRED_COST)
