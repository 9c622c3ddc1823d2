"""Derivatives of programs are programs, so one rule gives every order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stp.ir import Access, Buffer, Program, Term
from stp.passes import normalize


def jvp(program: Program, varied: Sequence[int]) -> Program:
    """Map the inputs, then the tangents of the `varied` inputs, to the tangents of all outputs."""
    tangent = {buffer: len(program.inputs) + n for n, buffer in enumerate(varied)}
    terms = (
        replace(term, factors=(*others, replace(factor, buffer=tangent[factor.buffer])))
        for term, factor, others in _product_rule(program, varied)
    )
    inputs = program.inputs + _stored(program, varied)
    return normalize(Program(inputs, program.outputs, tuple(terms)))


def vjp(program: Program, wanted: Sequence[int], given: Sequence[int]) -> Program:
    """Map the inputs, then the gradients of the `given` outputs, to the gradients of the `wanted` inputs.

    A factor changes places with the output. Buffers keep their rows, so a gather turns into a scatter, and sharing
    into a sum over the batch.
    """
    cotangent = {buffer: len(program.inputs) + n for n, buffer in enumerate(given)}
    terms = (
        replace(
            term,
            output=replace(factor, buffer=wanted.index(factor.buffer)),
            factors=(*others, replace(term.output, buffer=cotangent[term.output.buffer])),
        )
        for term, factor, others in _product_rule(program, wanted)
        if term.output.buffer in cotangent
    )
    inputs = program.inputs + tuple(program.outputs[buffer] for buffer in given)
    return normalize(Program(inputs, _stored(program, wanted), tuple(terms)))


def _product_rule(program: Program, buffers: Sequence[int]) -> Iterator[tuple[Term, Access, tuple[Access, ...]]]:
    """Every use of one of these inputs: its term, the factor, and the term's other factors.

    A feature counts as uses of the stored columns, with its slopes among the other factors.
    """
    for term in program.terms:
        for n, factor in enumerate(term.factors):
            if factor.buffer not in buffers:
                continue
            buffer, others = program.inputs[factor.buffer], term.factors[:n] + term.factors[n + 1 :]
            if not buffer.computes(factor):
                yield term, factor, others
                continue
            for stored, slope in enumerate(buffer.feature(factor).slopes):
                for scale, columns in slope:
                    slope_factors = (replace(factor, offset=column) for column in columns)
                    yield term.scaled(scale), replace(factor, offset=stored), (*others, *slope_factors)


def _stored(program: Program, inputs: Sequence[int]) -> tuple[Buffer, ...]:
    return tuple(replace(program.inputs[number], features=()) for number in inputs)
