"""Rejoins the paths that `ir_mul` forces apart.

There, a run of a block's channels is contiguous within one component only, so a sum over the pairs u < v needs a path
for each component. Strides have no such limit: with a mode over the components, those paths' terms merge into one.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

from stp.ir import Access, Term
from stp.operand import Operand
from stp.polynomial import SegmentedPolynomial


def with_components(terms: Iterable[Term], polynomial: SegmentedPolynomial) -> Iterator[Term]:
    """The same sum, with a coefficient mode for each factor that takes a run of one component's channels.

    Terms without a matrix are faster as they are, and so are split inputs, which all operations cut alike.
    """
    cuts: list[set[Operand]] = [set() for _ in polynomial.inputs]
    for operation in polynomial.operations:
        for number, operand in zip(operation.inputs, operation.product.operands, strict=False):
            cuts[number].add(operand)
    blocks = {
        number: _Blocks([(ir.dim, mul) for mul, ir in operand.irreps])
        for number, operand in enumerate(polynomial.inputs)
        if operand.irreps and operand.layout == "ir_mul" and len(cuts[number]) > 1
    }
    for term in terms:
        if blocks and term.has_matrix:
            for position, factor in enumerate(term.factors, 1):
                term = blocks[factor.buffer].lifted(term, position) if factor.buffer in blocks else term
        yield term


class _Blocks:
    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        self.shapes, self.starts = shapes, [0, *itertools.accumulate(dim * mul for dim, mul in shapes)]

    def lifted(self, term: Term, position: int) -> Term:
        """The term with a mode over the components of this access, if that is a run."""
        access = term.accesses[position]
        block = bisect.bisect(self.starts, access.offset) - 1
        dim, mul = self.shapes[block]
        component, first = divmod(access.offset - self.starts[block], mul)
        span = 1 + sum(stride * (extent - 1) for stride, extent in zip(access.strides, term.extents, strict=True))
        if span == mul or first + span > mul:  # a whole component, or parts of several
            return term
        steps = [mul * (n == position) for n in range(len(term.accesses))]
        output, *factors = (
            Access(a.buffer, a.offset - component * step, (step, *a.strides))
            for a, step in zip(term.accesses, steps, strict=True)
        )
        entries = tuple(((component, *at), value) for at, value in term.coefficients)
        return Term(output, tuple(factors), (dim, *term.extents), entries)
