"""Computes the features of a program's inputs in a matmul plan, all those of one depth together."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from stp.codegen.matmul_builder import Builder
from stp.codegen.matmul_polynomials import emit_polynomials
from stp.codegen.matmul_steps import View, strided
from stp.ir import Access, Buffer, Program, Term
from stp.passes import normalize

# Each layer of features costs as much as this many terms, and monomials of a higher degree would cancel.
MOST_TERMS, MOST_FACTORS = 128, 5
MOST_RUNS = 2  # of features that are plain products; more of them take more calls than a table does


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
    """Fill in the features that follow an input's columns."""
    buffer, whole = builder.program.inputs[number], View.whole(builder.inputs[number])
    for layer in _layers(builder.program, number):
        runs = [
            list(run) for _, run in itertools.groupby(layer, lambda e: [len(c) for _, c in buffer.feature(e).value])
        ]
        products = [_as_product(buffer, run, whole) for run in runs]
        if len(runs) <= MOST_RUNS and all(products):
            for product in filter(None, products):
                _emit_product(*product, builder)
        else:
            terms = [term for element in layer for term in buffer.definition(element)]
            emit_polynomials(terms, builder, into=whole.narrow(1, layer[0].offset, len(layer)))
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


def _as_product(buffer: Buffer, run: Sequence[Access], whole: View) -> tuple[View, list[View], float] | None:
    """A target, factors of shape [rows, features, summands] and a scale, as for a norm or for a scaled vector."""
    values = [buffer.feature(element).value for element in run]
    kinds = {(scale, len(columns), len(value)) for value in values for scale, columns in value}
    if len(kinds) != 1 or not all(values):
        return None
    ((scale, degree, _),) = kinds
    positions = np.array([[columns for _, columns in value] for value in values])
    factors = [view for n in range(degree) if (view := strided(whole.storage, positions[None, :, :, n]))]
    return (whole.narrow(1, run[0].offset, len(run)), factors, scale) if len(factors) == degree > 1 else None


def _emit_product(target: View, factors: Sequence[View], scale: float, builder: Builder) -> None:
    if factors[0].shape[2] > 1:
        _emit_factors(products := builder.scratch(factors[0].shape), factors, 1, builder)
        builder.emit("sum", target, products.permute((2, 0, 1)), scale=scale)
    else:
        _emit_factors(target, [factor.permute((0, 1)) for factor in factors], scale, builder)


def _emit_factors(target: View, factors: Sequence[View], scale: float, builder: Builder) -> None:
    builder.emit("multiply", target, *factors[:2], scale=scale)
    for factor in factors[2:]:
        builder.emit("multiply", target, target, factor)
