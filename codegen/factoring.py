"""Turn sums of monomials into few multiply-adds: Horner's scheme, with equal sub-expressions computed once."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stp.ir import Access, Term


class Value(NamedTuple):
    """A sum that was computed earlier, and the channel axes it has."""

    number: int
    axes: frozenset[int]
    held: bool  # whether it is the same at every step of a run


Factor = Access | float | Value  # an element of an input, a positive constant, or an earlier sum


class Addend(NamedTuple):
    sign: int
    factors: tuple[Factor, ...]


Sum = tuple[Addend, ...]


@dataclass(frozen=True)
class Nesting:
    """One way to nest a sum: the inputs from outermost to innermost, and where the scalars go."""

    order: tuple[int, ...]
    scalars_outside: bool


class Expressions:
    """The values computed so far. `cost` gives the instructions of one operation on a value that has these axes."""

    def __init__(self, cost: Callable[[frozenset[int]], int], held: Callable[[Access], bool]) -> None:
        self.cost, self.held = cost, held
        self.values: list[Sum] = []
        self._known: dict[Sum, Value] = {}

    def add(self, terms: Sequence[Term]) -> dict[Access, Sum]:
        """The sum for each output element of distinct scalar terms, nested in the cheapest way found."""
        by_output: dict[int, dict[Access, list[Term]]] = defaultdict(lambda: defaultdict(list))
        for term in terms:
            by_output[term.output.buffer][term.output].append(term)
        nestings = _nestings(terms)
        sums: dict[Access, Sum] = {}
        for elements in by_output.values():
            costs = [self._trial(elements.values(), nesting) for nesting in nestings]
            best = nestings[costs.index(min(costs))]
            sums |= {element: self._sum(found, best) for element, found in elements.items()}
        return sums

    def instructions(self, sums: Iterable[Sum]) -> int:
        return sum(self.cost(axes_of(*addend.factors)) for total in sums for addend in total)

    def _trial(self, elements: Iterable[Sequence[Term]], nesting: Nesting) -> int:
        start = len(self.values)
        sums = [self._sum(terms, nesting) for terms in elements]
        cost = self.instructions(sums + self.values[start:])
        while len(self.values) > start:
            # The compiler would hoist a held value out of the loop, where it takes registers all along.
            value = self._known.pop(self.values.pop())
            cost += 3 * value.held * self.cost(value.axes)
        return cost

    def _sum(self, terms: Sequence[Term], nesting: Nesting) -> Sum:
        # Factors with no channel axis are the same for all of a thread's channels, so they are summed up first.
        scalars: dict[tuple[Access, ...], list[Addend]] = defaultdict(list)
        for term in terms:
            ((_, value),) = term.coefficients
            factors = sorted(term.factors, key=lambda f: (nesting.order.index(f.buffer), f.offset, f.strides))
            wide = tuple(factor for factor in factors if any(factor.strides) or not term.extents)
            constant = () if abs(abs(value) - 1) < 4e-16 else (abs(value),)
            narrow = [factor for factor in factors if term.extents and not any(factor.strides)]
            scalars[wide].append(Addend(1 if value > 0 else -1, (*narrow, *constant)))
        monomials = []
        for wide, polynomial in scalars.items():
            sign, scalar = self._value(self._nest(polynomial))
            monomials.append(Addend(sign, scalar + wide if nesting.scalars_outside else wide + scalar))
        return self._nest(monomials)

    def _nest(self, monomials: Sequence[Addend]) -> Sum:
        """Pull each first factor out of the monomials that start with it."""
        if len(monomials) == 1 and len(monomials[0].factors) <= 2:  # most are, and have nothing to pull out
            return (monomials[0],)
        rests: dict[tuple[Factor, ...], list[Addend]] = defaultdict(list)
        for sign, factors in monomials:
            rests[factors[:1]].append(Addend(sign, factors[1:]))
        addends = []
        for first, rest in rests.items():
            if first:
                sign, inner = self._value(self._nest(rest))
                addends.append(Addend(sign, first + inner))
            else:
                addends.extend(rest)
        return tuple(addends)

    def _value(self, total: Sum) -> Addend:
        """The sum as a sign and at most one factor."""
        if len(total) == 1 and len(total[0].factors) <= 1:
            return total[0]
        ordered = sorted(total, key=_rank) if len(total) > 1 else total
        sign = ordered[0].sign
        total = tuple(Addend(addend.sign * sign, addend.factors) for addend in ordered)
        if (value := self._known.get(total)) is None:
            factors = [factor for addend in total for factor in addend.factors if not isinstance(factor, float)]
            held = all(factor.held if isinstance(factor, Value) else self.held(factor) for factor in factors)
            value = self._known[total] = Value(len(self.values), axes_of(*factors), held)
            self.values.append(total)
        return Addend(sign, (value,))


def axes_of(*factors: Factor) -> frozenset[int]:
    """The channel axes that the product of these factors has."""
    found: set[int] = set()
    for factor in factors:
        if isinstance(factor, Access):
            found.update(axis for axis, stride in enumerate(factor.strides) if stride)
        elif isinstance(factor, Value):
            found.update(factor.axes)
    return frozenset(found)


def _rank(addend: Addend) -> list[tuple[Any, ...]]:
    """An order of addends, in plain tuples because those compare fastest."""
    return [
        (0, f.buffer, f.offset, f.strides) if isinstance(f, Access) else (1 if isinstance(f, Value) else 2, f)
        for f in addend.factors
    ]


def _nestings(terms: Sequence[Term]) -> list[Nesting]:
    """Inputs with more axes go outside. All outputs choose among the same few orders, so they share inner sums."""
    elements = {factor for term in terms for factor in term.factors}
    counts = Counter(element.buffer for element in elements)
    axes = {element.buffer: len(axes_of(element)) for element in sorted(elements, key=lambda e: len(axes_of(e)))}
    orders = (tuple(sorted(counts, key=lambda b: (-axes[b], way * counts[b], way * b))) for way in (1, -1))
    return list(itertools.starmap(Nesting, itertools.product(dict.fromkeys(orders), (False, True))))
