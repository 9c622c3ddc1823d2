"""Cut scalar terms into groups that fit a thread's registers and share as few elements as possible."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stp.ir import Access, Term


class Element(NamedTuple):
    """One value a channel of an input or an output."""

    written: bool
    access: Access


@dataclass(frozen=True, eq=False)
class Piece:
    """Scalar terms that stay together, such as a path and its derivatives."""

    terms: tuple[Term, ...]
    elements: frozenset[Element]

    @staticmethod
    def of(terms: Iterable[Term]) -> Piece:
        terms = tuple(terms)
        read = (Element(False, factor) for term in terms for factor in term.factors)
        return Piece(terms, frozenset((*read, *(Element(True, term.output) for term in terms))))

    @staticmethod
    def join(pieces: Sequence[Piece]) -> Piece:
        terms = tuple(term for piece in pieces for term in piece.terms)
        return Piece(terms, frozenset().union(*(piece.elements for piece in pieces)))


def components[Item](items: Sequence[Item], links: Callable[[Item], Iterable[Hashable]]) -> list[list[Item]]:
    """The classes of items that are connected through common links, in their first order."""
    parents = list(range(len(items)))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    first: dict[Hashable, int] = {}
    for number, item in enumerate(items):
        for link in links(item):
            parents[root(number)] = root(first.setdefault(link, number))
    found = defaultdict(list)
    for number, item in enumerate(items):
        found[root(number)].append(item)
    return list(found.values())


def join_paths(paths: Sequence[Piece]) -> list[Piece]:
    """Join the paths that meet in a finely cut buffer, such as the weights: there they are derivatives of one path."""
    views: dict[tuple[bool, int], set[frozenset[Element]]] = defaultdict(set)
    for path in paths:
        for key, elements in itertools.groupby(sorted(path.elements), lambda e: (e.written, e.access.buffer)):
            views[key].add(frozenset(e for e in elements if any(e.access.strides) or not e.access.strides))
    finest = max(map(len, views.values()))
    joined = components(
        paths, lambda path: (e for e in path.elements if 2 * len(views[e.written, e.access.buffer]) > finest)
    )
    return [Piece.join(found) for found in joined]


def pack(
    pieces: Sequence[Piece], fits: Callable[[Sequence[Piece]], bool], bonds: Sequence[Callable[[Element], bool]]
) -> list[list[Piece]]:
    """Groups of pieces that fit. Each bond, from the weakest on, names elements that should stay in one group."""
    if not bonds:
        parts = [[piece] for piece in pieces]
    else:
        connected = components(pieces, lambda piece: filter(bonds[0], piece.elements))
        parts = [part for found in connected for part in ([found] if fits(found) else pack(found, fits, bonds[1:]))]
    groups: list[list[Piece]] = []
    for part in sorted(parts, key=lambda part: -len(Piece.join(part).elements)):
        # Looking back a few groups only keeps the time linear in their number.
        home = next((group for group in groups[-8:] if fits(group + part)), None)
        if home is None:
            groups.append(part)
        else:
            home.extend(part)
    return groups


def fill(pieces: Sequence[Piece], fits: Callable[[Sequence[Piece]], bool]) -> list[list[Piece]]:
    """Groups of neighbouring pieces, whose outputs are then neighbours in memory."""
    groups: list[list[Piece]] = []
    for piece in pieces:
        if groups and fits([*groups[-1], piece]):
            groups[-1].append(piece)
        else:
            groups.append([piece])
    return groups


def peak(stages: Sequence[Piece], weight: Callable[[Element], int]) -> int:
    """The most weight that is live at once, when an element lives from the first stage that uses it to the last."""
    last = {element: number for number, stage in enumerate(stages) for element in stage.elements}
    changes = [0] * (len(stages) + 1)
    for number, stage in enumerate(stages):
        for element in stage.elements & last.keys():
            changes[number] += weight(element)
            changes[last.pop(element) + 1] -= weight(element)
    return max(itertools.accumulate(changes))
