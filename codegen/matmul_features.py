"""Computes the features of a program's inputs in a matmul plan, all those of one depth together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from stp.codegen.matmul_polynomials import emit_polynomials
from stp.codegen.matmul_steps import ROWS, Builder, View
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

    # A layer's features are neighbours, so that one step writes them all.
    layers, start = defaultdict(list), buffer.size
    for column, feature in enumerate(buffer.features, buffer.size):
        if any(used >= start for _, columns in feature.value for used in columns):
            start = column
        layers[start].append(Access(number, column, ()))
    for start, layer in layers.items():
        terms = [term for element in layer for term in buffer.definition(element)]
        emit_polynomials(terms, builder, into=whole.narrow(1, start, len(layer)))
        for element in layer:
            if buffer.feature(element).inverse_root:
                builder.emit("inverse_root", view := whole.narrow(1, element.offset, 1), view)


def _repeated(row: View) -> View:
    return row.permute([1]).broadcast([1], [0, 1], (ROWS, row.shape[1]))
