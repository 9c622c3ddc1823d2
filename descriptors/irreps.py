"""Irreducible representations and their direct sums, in e3nn's notation and order. The default group is O(3).

For O(3), all three classes are tuples with the same content as e3nn's, so each library accepts and equals the other's.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stp import checks
from stp.descriptors.coefficients import check_degree
from stp.descriptors.groups import O3, SO3, Element, Group, Label, element_of_angles, element_of_matrix
from stp.descriptors.invariants import Array, is_invariant
from stp.operand import LAYOUTS

type IrrepLike = str | Label
type IrrepsLike = str | Iterable[Any]

_BLOCK = re.compile(r"(?:([0-9]{1,12})\s*x\s*)?(.*)", re.DOTALL)


class Irrep(tuple[int, Any]):
    """Of O(3), a degree `l` and a parity `p`, written "1o" or "2e". "3y" has the parity of the harmonics, (-1)^l.

    With `group`, one of that group's irreps by its name, which for SO(3) is the degree.

    >>> Irrep("1o") * Irrep(1, -1), Irrep(1, group=SO3) * "2"
    ((0e, 1e, 2e), (1, 2, 3))
    """

    __slots__ = ()

    def __new__(cls, l: IrrepLike | int, p: int | None = None, *, group: Group | None = None) -> Irrep:
        given, reader = l if p is None else (l, p), _reader(group)
        match given:
            case str() | Integral() if label := reader.find(_tidy(str(given))):
                pass
            case tuple() | list() if (pair := _pair(given)) and _is_count(pair[0]) and isinstance(pair[1], Group):
                label = pair[0], pair[1]
            case tuple() | list() if (pair := _pair(given)) and _is_count(pair[0]) and pair[1] in (1, -1):
                label = check_degree(pair[0]), int(pair[1])
            case _:
                pairs = " or (l, p) with l >= 0 and p = 1 or -1" if reader is O3 else ""
                raise ValueError(
                    f"expected an irrep of {reader} such as {reader.example!r}{pairs}, got {checks.brief(given)}"
                )
        ir = super().__new__(cls, label)
        if group is not None and ir.group != group:
            raise ValueError(f"groups cannot be mixed: expected an irrep of {group}, got {_against(ir, group)}")
        return ir

    @property
    def group(self) -> Group:
        return O3 if isinstance(self[1], int) else self[1]

    @property
    def l(self) -> int:  # noqa: E743
        if self.group not in (O3, SO3):
            raise ValueError(f"expected an irrep of O(3) or SO(3), which has a degree, got {self} of {self.group}")
        return self[0]

    @property
    def p(self) -> int:
        if self.group is not O3:
            raise ValueError(f"expected an irrep of O(3), which has a parity, got {self} of {self.group}")
        return self[1]

    @property
    def dim(self) -> int:
        return self.group.dim(self)

    def is_scalar(self) -> bool:
        return self.dim == 1 and is_invariant(np.ones((1, 1)), [self.group.generators(self)])

    def solutions(self, first: Irrep, second: Irrep) -> int:
        """The number of independent products of `first` and `second` into this irrep. At most 1 for O(3) and SO(3)."""
        if not self.group == first.group == second.group:
            common_group(first=Irreps(first), second=Irreps(second), output=Irreps(self))
        return self.group.solutions(first, second, self)

    def __mul__(self, other: IrrepLike) -> tuple[Irrep, ...]:  # type: ignore[override]
        """The irreps in the product, each as many times as it is there."""
        group, second = self.group, Irrep(other, group=self.group)
        return tuple(Irrep(ir) for ir in group.candidates(self, second) for _ in range(group.copies(self, second, ir)))

    def __rmul__(self, mul: int) -> Irreps:  # type: ignore[override]
        return Irreps([(mul, self)])

    def __add__(self, other: IrrepsLike) -> Irreps:  # type: ignore[override]
        return Irreps(self) + other

    def __repr__(self) -> str:
        return self.group.name_of(self)


class Block(NamedTuple):
    """`mul` copies of one irrep."""

    mul: int
    ir: Irrep

    @property
    def dim(self) -> int:
        return self.mul * self.ir.dim

    def __repr__(self) -> str:
        return f"{self.mul}x{self.ir}"


class Sorted(NamedTuple):
    """Block `i` went to place `p[i]` of `irreps`, and place `i` holds block `inv[i]`."""

    irreps: Irreps
    p: tuple[int, ...]
    inv: tuple[int, ...]


class Irreps(tuple[Block, ...]):
    """A direct sum of blocks, from a string, one irrep, or a sequence of irreps and (mul, irrep) pairs.

    Text is read as irreps of O(3), unless `group` says otherwise.

    >>> Irreps("32x0e + 8x1o").dim, Irreps("32x0 + 8x1", SO3).dim
    (56, 56)
    """

    __slots__ = ()

    def __new__(cls, irreps: IrrepsLike | None = None, group: Group | None = None) -> Irreps:
        _reader(group)
        if isinstance(irreps, str):
            irreps = irreps.split("+") if _tidy(irreps) else ()
        elif irreps is None:
            irreps = ()
        elif _is_irrep(irreps):
            irreps = (irreps,)
        elif not isinstance(irreps, Iterable):
            raise TypeError(f"expected irreps such as '32x0e+8x1o', got {checks.brief(irreps)}")
        blocks = super().__new__(cls, (_block(given, group) for given in irreps))
        for _, ir in blocks:
            if ir.group != blocks.group:
                raise ValueError(
                    f"groups cannot be mixed: got {blocks[0].ir} of {blocks.group} and {_against(ir, blocks.group)}"
                )
        return blocks

    @staticmethod
    def spherical_harmonics(lmax: int, p: int = -1) -> Irreps:
        return Irreps(Irrep(l, p**l) for l in range(lmax + 1))

    @property
    def group(self) -> Group:
        """Empty irreps say O(3), but go with any group."""
        return self[0].ir.group if self else O3

    @property
    def dim(self) -> int:
        return sum(block.dim for block in self)

    @property
    def num_irreps(self) -> int:
        return sum(block.mul for block in self)

    @property
    def ls(self) -> list[int]:
        return [ir.l for mul, ir in self for _ in range(mul)]

    @property
    def lmax(self) -> int:
        if not self.num_irreps:
            raise ValueError(f"the irreps '{self}' are empty, so they have no largest degree")
        return max(ir.l for mul, ir in self if mul)

    def slices(self) -> list[slice]:
        """The columns of each block."""
        ends = itertools.accumulate((block.dim for block in self), initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    def count(self, ir: IrrepLike) -> int:
        wanted = Irrep(ir, group=self.group) if self else None
        return sum(block.mul for block in self if block.ir == wanted)

    def remove_zero_multiplicities(self) -> Irreps:
        return Irreps(block for block in self if block.mul)

    def simplify(self) -> Irreps:
        """Drop empty blocks and join neighbours of one irrep."""
        runs = itertools.groupby(self.remove_zero_multiplicities(), key=lambda block: block.ir)
        return Irreps((sum(block.mul for block in run), ir) for ir, run in runs)

    def sort(self) -> Sorted:
        """Order the blocks by irrep (for O(3) by degree, odd before even), keeping the order of equal irreps."""
        inv = sorted(range(len(self)), key=lambda i: self[i].ir)
        return Sorted(Irreps(self[i] for i in inv), tuple(sorted(range(len(self)), key=inv.__getitem__)), tuple(inv))

    def regroup(self) -> Irreps:
        return self.sort().irreps.simplify()

    def transform(self, x: ArrayLike, element: Element, layout: str = "mul_ir") -> Array:
        """Rows [..., dim] under an element of the group: a product of steps (generator's number, angle or power)."""
        rows, steps = checks.rows(x, "x", self.dim, self), list(element)
        layout = checks.choose("layout", layout, LAYOUTS)
        matrices = {ir: ir.group.matrix(ir, steps) for ir in {block.ir for block in self}}
        moved, batch = np.empty(rows.shape), rows.shape[:-1]
        for (mul, ir), columns in zip(self, self.slices(), strict=True):
            if layout == "mul_ir":
                block = rows[..., columns].reshape(*batch, mul, ir.dim) @ matrices[ir].T
            else:
                block = matrices[ir] @ rows[..., columns].reshape(*batch, ir.dim, mul)
            moved[..., columns] = block.reshape(*batch, mul * ir.dim)
        return moved

    def matrix(self, element: Element, layout: str = "mul_ir") -> Array:
        """The matrix D for which `transform` is x @ D.T."""
        return self.transform(np.eye(self.dim), element, layout).T

    def D_from_angles(self, alpha: float, beta: float, gamma: float, k: int = 0, layout: str = "mul_ir") -> Array:
        """Wigner's matrix for turns about y, x and y, and `k` inversions: e3nn's, for one element."""
        return self.matrix(element_of_angles(self.group, alpha, beta, gamma, k), layout)

    def D_from_matrix(self, R: ArrayLike, layout: str = "mul_ir") -> Array:
        """Wigner's matrix for one orthogonal 3 x 3 matrix."""
        return self.matrix(element_of_matrix(self.group, R), layout)

    def __contains__(self, ir: Any) -> bool:
        wanted = Irrep(ir, group=self.group) if self else None
        return any(block.ir == wanted for block in self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Irreps(found) if isinstance(index, slice) else found

    def __add__(self, other: IrrepsLike) -> Irreps:  # type: ignore[override]
        return Irreps((*self, *Irreps(other, self.group if self else None)))

    def __mul__(self, times: int) -> Irreps:  # type: ignore[override]
        return Irreps(tuple(self) * times)

    __rmul__ = __mul__  # type: ignore[assignment]

    def __repr__(self) -> str:
        return "+".join([block.__repr__() for block in self])  # torch.compile's `repr` ignores a named tuple's own


def common_group(**operands: Irreps) -> Group:
    """The one group of the named operands."""
    (first, irreps), *others = [item for item in operands.items() if item[1]] or [("", Irreps())]
    for name, other in others:
        if other.group != irreps.group:
            raise ValueError(
                f"groups cannot be mixed: {first} is {irreps} of {irreps.group}, "
                f"but {name} is {_against(other, irreps.group)}"
            )
    return irreps.group


def _against(given: Irrep | Irreps, expected: Group) -> str:
    return f"{given} of {'another group named ' * (given.group.name == expected.name)}{given.group}"


def _reader(group: Group | None) -> Group:
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"group must be stp.O3, stp.SO3 or another stp.Group, got {checks.brief(group)}")
    return group or O3


def _block(given: Any, group: Group | None) -> Block:
    reader, hint = group or O3, ""
    if isinstance(given, str) and (found := _BLOCK.fullmatch(_tidy(given))):
        if label := reader.find(found[2]):
            return Block(int(found[1] or 1), Irrep(label))
        if group is None and found[2].isdigit():
            hint = "; irreps with no parity need Irreps(text, stp.SO3)"
    elif _is_irrep(given):
        return Block(1, Irrep(given, group=group))
    elif isinstance(given, tuple | list) and (pair := _pair(given)) and _is_count(pair[0]):
        return Block(int(pair[0]), Irrep(pair[1], group=group))
    raise ValueError(
        f"expected each block of irreps of {reader} to be like '8x{reader.example}' or (8, '{reader.example}'), "
        f"got {checks.brief(given)}{hint}"
    )


def _is_irrep(given: object) -> bool:
    return isinstance(given, Irrep) or (isinstance(given, tuple) and hasattr(given, "l") and hasattr(given, "p"))


def _is_count(given: Any) -> bool:
    return isinstance(given, Integral) and int(given) >= 0


def _pair(given: Iterable[Any]) -> list[Any] | None:
    items = list(iter(given))  # e3nn's Irrep refuses `len`
    return items if len(items) == 2 else None


def _tidy(text: str) -> str:
    return text.removeprefix("\ufeff").strip().lower()
