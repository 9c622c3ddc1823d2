"""The intermediate representation: a sum of strided products over buffers.

For every row of the batch, every term, and every value of the term's modes:

    output[row, position] += coefficient * factor[row, position] * factor[row, position] * ...

A buffer says how it finds its row, and an access says where it lies in that row.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Batched:
    """Row `n` of the batch uses row `n` of the buffer."""


@dataclass(frozen=True)
class Shared:
    """Every row of the batch uses the buffer's only row."""


@dataclass(frozen=True)
class Indexed:
    """Row `n` of the batch uses row `indices[index][n]`: a gather for an input, a scatter for an output."""

    index: int


Rows = Batched | Shared | Indexed
BATCHED, SHARED = Batched(), Shared()


Polynomial = tuple[tuple[float, tuple[int, ...]], ...]  # of a row: coefficients, and the columns that each multiplies


@dataclass(frozen=True)
class Feature:
    """A column of an input that is computed from the columns before it. Recurrences and norms are written so."""

    value: Polynomial
    slopes: tuple[Polynomial, ...]  # its derivative by each stored column, in terms of any columns
    inverse_root: bool = False  # whether it is 1 / sqrt(value) instead, and zero where the value vanishes


@dataclass(frozen=True)
class Buffer:
    size: int
    rows: Rows = BATCHED
    features: tuple[Feature, ...] = ()  # the columns after the `size` stored ones; their accesses have no strides

    def computes(self, access: Access) -> bool:
        return access.offset >= self.size

    def feature(self, access: Access) -> Feature:
        return self.features[access.offset - self.size]

    def definition(self, access: Access) -> tuple[Term, ...]:
        """The terms that add up to a feature's value. Their output is the feature, in this same buffer."""
        extents = (1,) * len(access.strides)
        return tuple(
            Term(access, tuple(replace(access, offset=column) for column in columns), extents, (((), coefficient),))
            for coefficient, columns in self.feature(access).value
        )


@dataclass(frozen=True, order=True)
class Access:
    """The elements `offset + sum(stride * mode)` of a row. There is one stride a mode; zero means it is absent."""

    buffer: int
    offset: int
    strides: tuple[int, ...]

    def positions(self, extents: Sequence[int]) -> NDArray[np.int64]:
        """The position of every element, with one axis a mode; absent modes have length one."""
        found = np.full((1,) * len(extents), self.offset, dtype=np.int64)
        for mode, (extent, stride) in enumerate(zip(extents, self.strides, strict=True)):
            if stride:
                found = found + stride * np.arange(extent).reshape(-1, *[1] * (len(extents) - mode - 1))
        return found

    def size(self, extents: Sequence[int]) -> int:
        return math.prod(extent for extent, stride in zip(extents, self.strides, strict=True) if stride)


Entry = tuple[tuple[int, ...], float]


@dataclass(frozen=True, order=True)
class Term:
    """One product. `output.buffer` counts among the outputs, and each factor's among the inputs.

    The coefficients are a sparse array over the first `rank` modes. The other modes are the channel modes.
    A buffer may be a factor several times, and a term with no factors is a constant.
    """

    output: Access
    factors: tuple[Access, ...]
    extents: tuple[int, ...]
    coefficients: tuple[Entry, ...]

    @property
    def rank(self) -> int:
        return len(self.coefficients[0][0]) if self.coefficients else 0

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (self.output, *self.factors)

    @property
    def has_matrix(self) -> bool:
        """Whether an access has several channel modes."""
        return any(sum(map(bool, access.strides[self.rank :])) > 1 for access in self.accesses)

    @property
    def products(self) -> int:
        """How many scalar products the term adds up for each row."""
        return len(self.coefficients) * math.prod(self.extents[self.rank :])

    def scaled(self, factor: float) -> Term:
        return replace(self, coefficients=tuple((position, factor * value) for position, value in self.coefficients))

    def dense_coefficients(self) -> NDArray[np.float64]:
        dense = np.zeros(self.extents[: self.rank])
        for position, value in self.coefficients:
            dense[position] += value
        return dense


@dataclass(frozen=True)
class Program:
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    terms: tuple[Term, ...]

    @property
    def degree(self) -> int:
        """The most stored factors in a term."""
        return max((sum(not self.inputs[f.buffer].computes(f) for f in t.factors) for t in self.terms), default=0)

    def buffers_of(self, term: Term) -> tuple[Buffer, ...]:
        """The buffer of each of its accesses."""
        return (self.outputs[term.output.buffer], *(self.inputs[factor.buffer] for factor in term.factors))

    def with_terms(self, terms: Iterable[Term]) -> Program:
        return replace(self, terms=tuple(terms))

    def with_rows(self, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> Program:
        def rebind(buffers: Sequence[Buffer], rows: Sequence[Rows]) -> tuple[Buffer, ...]:
            return tuple(replace(buffer, rows=kind) for buffer, kind in zip(buffers, rows, strict=True))

        return Program(rebind(self.inputs, inputs), rebind(self.outputs, outputs), self.terms)


class Sizes(NamedTuple):
    """The row counts of one call: of the batch, and of the buffers that each index points into."""

    batch: int
    indexed: tuple[int, ...] = ()

    @staticmethod
    def of(counts: Sequence[int]) -> Sizes:
        """From the flat list that the op takes."""
        return Sizes(counts[0], tuple(counts[1:]))

    def rows(self, buffer: Buffer) -> int:
        if isinstance(buffer.rows, Indexed):
            return self.indexed[buffer.rows.index]
        return 1 if isinstance(buffer.rows, Shared) else self.batch


def sparse(array: NDArray[np.float64]) -> tuple[Entry, ...]:
    """The non-zero entries of a coefficient array."""
    return tuple((tuple(position), float(array[tuple(position)])) for position in np.argwhere(array).tolist())


def encode_rows(rows: Rows) -> int:
    return rows.index if isinstance(rows, Indexed) else {BATCHED: -1, SHARED: -2}[rows]


def decode_rows(code: int) -> Rows:
    return Indexed(code) if code >= 0 else BATCHED if code == -1 else SHARED


def dumps(program: Program) -> str:
    """The program as text that holds numbers only. Equal programs give equal text."""
    sides = [
        [(b.size, encode_rows(b.rows), *((f.value, f.slopes, int(f.inverse_root)) for f in b.features)) for b in side]
        for side in (program.inputs, program.outputs)
    ]
    terms = [([(a.buffer, a.offset, a.strides) for a in t.accesses], t.extents, t.coefficients) for t in program.terms]
    return json.dumps([*sides, terms], separators=(",", ":"))


def loads(text: str) -> Program:
    """The inverse of `dumps`. Every field is made a number, because these end up in generated source."""

    def integers(values: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(int, values))

    def polynomial(monomials: Iterable[Any]) -> Polynomial:
        return tuple((float(coefficient), integers(columns)) for coefficient, columns in monomials)

    def buffer(size: int, rows: int, *listed: Any) -> Buffer:
        features = (Feature(polynomial(v), tuple(map(polynomial, slopes)), bool(root)) for v, slopes, root in listed)
        return Buffer(int(size), decode_rows(int(rows)), tuple(features))

    *sides, listed = json.loads(text)
    inputs, outputs = (tuple(buffer(*fields) for fields in side) for side in sides)
    terms = []
    for accesses, extents, entries in listed:
        output, *factors = (Access(int(number), int(offset), integers(strides)) for number, offset, strides in accesses)
        coefficients = tuple((integers(position), float(value)) for position, value in entries)
        terms.append(Term(output, tuple(factors), integers(extents), coefficients))
    return Program(inputs, outputs, tuple(terms))
