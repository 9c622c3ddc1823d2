"""Computes the features of a program's inputs in a matmul plan, all those of one depth together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from stp.codegen.matmul_polynomials import emit_polynomials
from stp.codegen.matmul_steps import ROWS, Builder, Storage, View, strided
from stp.ir import Access, Buffer, Program, Term
from stp.passes import normalize

# Each layer of features costs as much as this many terms, and monomials of a higher degree would cancel.
MOST_TERMS, MOST_FACTORS = 128, 5


def spelled_out(program: Program) -> Program:
    """The program with its last features replaced by their values, if it is short enough to gain from that."""
    short = program
    while len(short.terms) <= MOST_TERMS and all(len(term.factors) <= MOST_FACTORS for term in short.terms):
        number = next((n for n, buffer in enumerate(short.inputs) if _can_spell_last(buffer)), None)
        if number is None:
            return short
        buffer = short.inputs[number]
        terms = tuple(new for term in short.terms for new in _without_last(term, number, buffer))
        inputs = (*short.inputs[:number], replace(buffer, features=buffer.features[:-1]), *short.inputs[number + 1 :])
        short = normalize(Program(inputs, short.outputs, terms))
    return program


def _can_spell_last(buffer: Buffer) -> bool:
    """What an inverse root scales stays a feature, as the powers of its two factors could overflow."""
    roots = {column for column, feature in enumerate(buffer.features, buffer.size) if feature.inverse_root}
    return any(
        not last.inverse_root and all(roots.isdisjoint(columns) for _, columns in last.value)
        for last in buffer.features[-1:]
    )


def _without_last(term: Term, number: int, buffer: Buffer) -> Iterator[Term]:
    last = number, buffer.size + len(buffer.features) - 1
    position = next((n for n, factor in enumerate(term.factors) if (factor.buffer, factor.offset) == last), None)
    if position is None:
        yield term
        return
    others = term.factors[:position] + term.factors[position + 1 :]
    for part in buffer.definition(term.factors[position]):
        scaled = term.scaled(part.coefficients[0][1])
        yield from _without_last(replace(scaled, factors=others + part.factors), number, buffer)


def emit_features(number: int, builder: Builder) -> None:
    """Replace an input by scratch that holds its columns and then its features."""
    buffer = builder.program.inputs[number]
    whole = builder.scratch((ROWS, buffer.size + len(buffer.features)))
    stored = View.whole(builder.inputs[number])
    builder.emit("copy", whole.narrow(1, 0, buffer.size), stored if stored.batched else _repeated(stored))
    builder.inputs[number] = whole.storage

    for layer in _layers(builder.program, number):
        terms = [term for element in layer for term in buffer.definition(element)]
        target = whole.narrow(1, layer[0].offset, len(layer))
        if pair := _as_product(terms, whole.storage, len(layer)):
            _emit_product(target, *pair, terms[0].coefficients[0][1], builder)
        else:
            emit_polynomials(terms, builder, into=target)
        for element in layer:
            if buffer.feature(element).inverse_root:
                builder.emit("inverse_root", view := whole.narrow(1, element.offset, 1), view)


def _layers(program: Program, number: int) -> list[list[Access]]:
    """Runs of features that need only earlier runs, without those at their ends that nothing reads."""
    buffer = program.inputs[number]
    layers, start = defaultdict(list), buffer.size
    for column, feature in enumerate(buffer.features, buffer.size):
        if any(used >= start for _, columns in feature.value for used in columns):
            start = column
        layers[start].append(Access(number, column, ()))

    # A dense product may read all that lies between the columns that it needs.
    read = [factor.offset for term in program.terms for factor in term.factors if factor.buffer == number]
    needed, kept = set(range(min(read, default=0), max(read, default=-1) + 1)), []
    for layer in reversed(layers.values()):
        if places := [n for n, element in enumerate(layer) if element.offset in needed]:
            kept.append(layer[places[0] : places[-1] + 1])
            needed |= {used for element in kept[-1] for _, columns in buffer.feature(element).value for used in columns}
    return kept[::-1]


def _as_product(terms: Sequence[Term], storage: Storage, count: int) -> tuple[View, View] | None:
    """Views of shape [rows, features, summands] whose product has these terms, as for a norm or a scaled vector."""
    lengths = Counter(term.output for term in terms)
    alike = len({term.coefficients for term in terms}) == len({*lengths.values()}) == 1 and len(lengths) == count
    if not alike or any(len(term.factors) != 2 for term in terms):
        return None
    positions = np.array([[factor.offset for factor in term.factors] for term in terms]).T.reshape(2, 1, count, -1)
    left, right = (strided(storage, side) for side in positions)
    return (left, right) if left and right else None


def _emit_product(target: View, left: View, right: View, scale: float, builder: Builder) -> None:
    if left.shape[2] == 1:
        return builder.emit("multiply", target, left.permute((0, 1)), right.permute((0, 1)), scale=scale)
    builder.emit("multiply", products := builder.scratch(left.shape), left, right)
    builder.emit("sum", target, products.permute((2, 0, 1)), scale=scale)


def _repeated(row: View) -> View:
    return row.permute([1]).broadcast([1], [0, 1], (ROWS, row.shape[1]))
