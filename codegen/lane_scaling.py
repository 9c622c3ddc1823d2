"""Move coefficients out of a run's loop, into the elements that stay in registers all along it.

A held input is multiplied once when it is loaded, and a held output once before it is written. The terms that had this
coefficient then need none, which spares the gradients of a convolution 6 to 12% of their instructions.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from stp.codegen.grouping import Element
from stp.codegen.runs import constant_in_run
from stp.ir import Program, Term

WIDEST_SCALE = 256  # so that no product comes much nearer to overflow than it was


def held_scales(program: Program, owner: int | None, terms: Iterable[Term]) -> dict[Element, float]:
    """For held elements, the size of coefficient that most of their scalar terms have."""
    sizes: dict[Element, Counter[float]] = defaultdict(Counter)
    for term in terms:
        size = abs(term.coefficients[0][1])
        for element in _elements(term):
            buffer = (program.outputs if element.written else program.inputs)[element.access.buffer]
            if constant_in_run(buffer.rows, owner) and not buffer.features and 1 / WIDEST_SCALE < size < WIDEST_SCALE:
                sizes[element][size] += 1
                break
    commonest = {element: max(found, key=lambda size: (found[size], size)) for element, found in sizes.items()}
    return {element: size for element, size in commonest.items() if size != 1}


def unscaled(term: Term, scales: Mapping[Element, float]) -> Term:
    """The scalar term that gives the same result from scaled elements."""
    ((position, value),) = term.coefficients
    return replace(term, coefficients=((position, value / math.prod(scales.get(e, 1) for e in _elements(term))),))


def _elements(term: Term) -> list[Element]:
    return [Element(True, term.output), *(Element(False, factor) for factor in term.factors)]
