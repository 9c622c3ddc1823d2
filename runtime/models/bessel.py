"""The Bessel basis times a cutoff function. All but the sines is one kernel, and so is each of its derivatives."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from stp.ir import Access, Buffer, Feature, Program, Term
from stp.lower import Recurrence
from stp.operand import Operand
from stp.runtime.compiled import Compiled

U, REST, CUTOFF = range(3)  # the columns of u, which is stored, of 1 - u, and of the cutoff function
LENGTH, INVERSE = range(2)


class BesselMap(nn.Module):
    """`scale * sin(frequencies * lengths) / lengths * polynomial_cutoff(u, p)`, for columns `lengths` and `u`.

    Without a power `p`, the last factor is `u` itself.
    """

    def __init__(self, frequencies: int, p: int | None) -> None:
        super().__init__()
        self.p, self.compiled = p, Compiled(_Product(frequencies, p))

    def forward(self, scale: Tensor, frequencies: Tensor, lengths: Tensor, u: Tensor) -> Tensor:
        u = u if self.p is None else nn.functional.hardtanh(u, 0.0, 1.0)
        return self.compiled(scale, (frequencies * lengths).sin(), lengths, u)


@dataclass(frozen=True)
class _Product(Recurrence):
    width: int
    p: int | None

    @property
    def inputs(self) -> tuple[Operand, ...]:  # type: ignore[override]
        widths = {"scale": 1, "sines": self.width, "lengths": 1, "u": 1}
        return tuple(Operand(((width,),), name=name) for name, width in widths.items())

    @property
    def outputs(self) -> tuple[Operand, ...]:  # type: ignore[override]
        return (Operand(((self.width,),)),)

    def program(self) -> Program:
        inverse = Feature(((1.0, (LENGTH, LENGTH)),), (((-1.0, (INVERSE, INVERSE)),),), inverse_root=True)
        cutoff, column = ((), U) if self.p is None else (_cutoff(self.p), CUTOFF)
        inputs = Buffer(1), Buffer(self.width), Buffer(1, features=(inverse,)), Buffer(1, features=cutoff)
        factors = Access(0, 0, (0,)), Access(1, 0, (1,)), Access(2, INVERSE, (0,)), Access(3, column, (0,))
        return Program(inputs, (Buffer(self.width),), (Term(Access(0, 0, (1,)), factors, (self.width,), (((), 1.0),)),))


def _cutoff(p: int) -> tuple[Feature, ...]:
    """In powers of 1 - u, so that its value and its slope are exactly zero at 1."""
    power, rest = (U,) * p, Feature(((1.0, ()), (-1.0, (U,))), (((-1.0, ()),),))
    value = (1.0, ()), (-1.0, power), (-1.0 * p, (*power, REST)), (-p * (p + 1) / 2, (*power, REST, REST))
    slope = ((-p * (p + 1) * (p + 2) / 2, (*power[1:], REST, REST)),)
    return rest, Feature(value, (slope,))
