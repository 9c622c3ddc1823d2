"""From a descriptor to a program: one term for each path."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

from stp.components import with_components
from stp.ir import Access, Buffer, Program, Term, sparse
from stp.operand import Operand, Shape
from stp.polynomial import Descriptor, Operation, as_polynomial


class Recurrence(ABC):
    """Stands in for a descriptor where the program has features, which no sum of products can say."""

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    @abstractmethod
    def program(self) -> Program: ...


def lower(descriptor: Descriptor | Recurrence) -> Program:
    """The equal program, with every buffer batched, and not yet normalised."""
    if isinstance(descriptor, Recurrence):
        return descriptor.program()
    polynomial = as_polynomial(descriptor)
    terms = (term for operation in polynomial.operations for term in _terms(operation))
    return Program(
        tuple(Buffer(operand.size) for operand in polynomial.inputs),
        tuple(Buffer(operand.size) for operand in polynomial.outputs),
        tuple(with_components(terms, polynomial)),
    )


def _terms(operation: Operation) -> Iterator[Term]:
    product = operation.product
    subscripts = product.subscripts
    modes = "".join(dict.fromkeys(subscripts.coefficients + subscripts.modes))
    uses = list(zip((*operation.inputs, operation.output), product.operands, subscripts.operands, strict=True))
    for path in product.paths:
        extents, entries = product.extents(path), sparse(path.coefficients)
        # A term has no way to say its rank without an entry, nor a stride past an empty mode.
        if entries and all(extents.values()):
            *factors, output = (
                Access(buffer, operand.offsets[index], _strides(own, operand.segments[index], modes))
                for (buffer, operand, own), index in zip(uses, path.indices, strict=True)
            )
            yield Term(output, tuple(factors), tuple(extents[mode] for mode in modes), entries)


def _strides(own: str, shape: Shape, modes: str) -> tuple[int, ...]:
    return tuple(math.prod(shape[own.index(mode) + 1 :]) if mode in own else 0 for mode in modes)
