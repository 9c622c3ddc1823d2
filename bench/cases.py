"""The problems that are timed, as plain data. Irreps are those of published models."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

Kind = Literal["uvu", "uvw", "full", "linear", "harmonics", "contraction", "instructions", "custom"]
Instruction = tuple[int, int, int, str, bool]
ROWS = 50_000
EDGES = 235_984
DRIFT_ATOMS = 64


class Custom(NamedTuple):
    """A product by its subscripts. The last operand is the output."""

    subscripts: str
    segments: tuple[tuple[tuple[int, ...], ...], ...]
    """The shapes in each operand."""
    paths: tuple[tuple[int, ...], ...]

    @property
    def modes(self) -> list[str]:
        """Of each operand, then of the coefficients."""
        return self.subscripts.replace("+", ",").split(",")

    @property
    def sizes(self) -> list[int]:
        return [sum(map(math.prod, shapes)) for shapes in self.segments]

    def shapes(self, path: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [shapes[number] for shapes, number in zip(self.segments, path, strict=True)]

    def extents(self, path: tuple[int, ...]) -> dict[str, int]:
        return dict(zip("".join(self.modes[:-1]), sum(self.shapes(path), ()), strict=True))


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    kind: Kind
    in1: str
    in2: str
    out: str
    """For channelwise and full products, the irreps that are kept; multiplicities do not count."""
    batch: int
    shared: bool = False
    radial: int = 0
    """The width of the layer that the weights come from, if they come from one."""
    species: int = 0
    """The number of sets of weights, of which each row picks one at random."""
    one_species: bool = False
    """Every row picks the first set instead."""
    degree: int = 0
    """Of a contraction."""
    rival: str = ""
    """The library expected to be fastest. Only headline cases have one, and they run first."""
    instructions: tuple[Instruction, ...] = ()
    """e3nn's, where the kind does not imply them."""
    custom: Custom | None = None
    """In place of irreps. `shared` applies to its first operand."""

    @property
    def id(self) -> str:
        return f"{self.family}/{self.name}"

    @property
    def on_graph(self) -> bool:
        return self.family == "convolution"

    def matches(self, patterns: list[str]) -> bool:
        return any(fnmatchcase(name, p.strip().lower()) for p in patterns for name in (self.name, self.id))

    def nearest_batch(self, batch: int) -> int:
        """A crystal has only certain numbers of edges."""
        if not self.on_graph:
            return max(1, batch)
        cells, _, neighbours = crystal(batch)
        return 8 * cells**3 * neighbours


def crystal(edges: int) -> tuple[int, float, int]:
    """The cube of diamond with about this many edges: cells a side, cutoff in angstroms, neighbours an atom."""
    cells = round((edges / (8 * 86)) ** (1 / 3))
    return (cells, 5.0, 86) if cells >= 3 else (2, 3.0, 28)


def harmonics(lmax: int, mul: int = 1, parities: str = "") -> str:
    """Irreps up to `lmax`, with the given parities or else with those of the spherical harmonics."""
    return "+".join(f"{mul}x{l}{p}" for l in range(lmax + 1) for p in parities or "eo"[l % 2])


def _nequip(mul: int, lmax: int) -> tuple[str, str, str]:
    return harmonics(lmax, mul, "oe"), harmonics(lmax), harmonics(lmax, mul, "oe")


def _layer(nodes: str, lmax: int, parities: str = "") -> tuple[str, str, str]:
    return nodes, harmonics(lmax, 1, parities), harmonics(lmax, 1, parities)


def _contraction(name: str, mul: int, lmax_in: int, lmax_out: int, degree: int) -> Case:
    source, target = harmonics(lmax_in, mul), harmonics(lmax_out, mul)
    return Case("contraction", name, "contraction", source, "", target, 10_000, shared=True, species=89, degree=degree)


_TETRIS = "64x0e+24x1e+24x1o+16x2e+16x2o"
_DIFFDOCK = "10x1o+10x1e+48x0e+48x0o"
_PRODUCTS = {
    "mace-large": (harmonics(2, 128), harmonics(3), harmonics(3, 128)),
    "mace-medium": (harmonics(1, 128), harmonics(3), harmonics(3, 128)),
    "tetris-1": (harmonics(3), harmonics(3), _TETRIS),
    "tetris-2": (_TETRIS, harmonics(2), "0o+6x0e"),
    "diffdock-l1": (_DIFFDOCK, harmonics(1), _DIFFDOCK),
    "diffdock-l2": (_DIFFDOCK, harmonics(2), _DIFFDOCK),
    "nequip-water": _nequip(32, 1),
    "nequip-aspirin": _nequip(64, 1),
    "nequip-lips": _nequip(32, 2),
    "nequip-toluene": _nequip(64, 2),
    "nequip-benzene": _nequip(64, 3),
}
_CONVOLUTIONS: dict[str, tuple[Kind, tuple[str, str, str], int]] = {
    "mace-large": ("uvu", _PRODUCTS["mace-large"], 64),
    "mace-medium": ("uvu", _PRODUCTS["mace-medium"], 64),
    "sevennet-l3i5": ("uvu", _layer("128x0e+64x1e+32x2e+32x3e", 3, "e"), 64),
    "sevennet-0": ("uvu", _layer("128x0e+64x1e+32x2e", 2, "e"), 64),
    "nequip-m": ("uvu", _layer("128x0e+64x1o+32x2e", 2), 128),
    "nequip-l": ("uvu", _layer("128x0e+64x1o+32x2e+32x3o", 3), 128),
    "diffdock": ("uvw", ("48x0e+10x1o+10x1e+48x0o", harmonics(2), "48x0e+10x1o+10x1e+48x0o"), 144),
    "nequip-xl": ("uvu", _layer("320x0e+96x1o+64x2e+32x3o+32x4e", 4), 128),
}
_CASES = [
    *(
        Case("convolution", name + "-radial" * bool(radial), kind, *irreps, EDGES, radial=radial)
        for name, (kind, irreps, width) in _CONVOLUTIONS.items()
        for radial in (0, width)
    ),
    Case("convolution", "mace-medium-64-atoms", "uvu", *_PRODUCTS["mace-medium"], 1792),
    *(Case("channelwise", name, "uvu", *irreps, ROWS) for name, irreps in _PRODUCTS.items()),
    Case("channelwise", "unequal", "uvu", *_layer("128x0e+64x1o+32x2e", 2), ROWS),
    *(Case("fully-connected", name, "uvw", *irreps, ROWS, shared=True) for name, irreps in _PRODUCTS.items()),
    Case("fully-connected", "32x012-squared", "uvw", *[harmonics(2, 32, "e")] * 3, 10_000, shared=True),  # type: ignore
    Case("fully-connected", "diffdock-l2-per-row", "uvw", *_PRODUCTS["diffdock-l2"], ROWS),
    Case("fully-connected", "32x0e-per-row", "uvw", "32x0e", harmonics(2), "32x0e+8x1o", 15_496),
    *(Case("full", name, "full", *irreps, ROWS) for name, irreps in _PRODUCTS.items()),
    Case("linear", "mace-out", "linear", "384x0e+640x1o+640x2e+512x3o", "", harmonics(3, 128), 10_000, shared=True),
    Case("linear", "3000x0e", "linear", "3000x0e", "", "3000x0e", ROWS, shared=True),
    Case("linear", "mace-skip", "linear", harmonics(1, 128), "", harmonics(1, 128), ROWS, shared=True, species=89),
    *(Case("harmonics", f"l{l}", "harmonics", "1o", "", harmonics(l), 1_000_000) for l in (1, 2, 3, 4, 6, 8, 10, 12)),
    _contraction("mace-medium", 128, 3, 1, degree=3),
    _contraction("mace-large", 128, 3, 2, degree=3),
    replace(_contraction("mace-medium-one-species", 128, 3, 1, degree=3), one_species=True),
    _contraction("quartic-50", 50, 2, 1, degree=4),
]
_RIVALS = {
    "luna": ["convolution/mace-*", "convolution/sevennet-l3i5*", "fully-connected/mace-large"],
    "openequivariance": ["fully-connected/tetris-1", "fully-connected/diffdock-l2*", "32x0e-per-row"],
    "cuequivariance": [
        "channelwise/mace-large",
        "unequal",
        "32x012-squared",
        "mace-out",
        "mace-skip",
        "contraction/mace-*",
    ],
    "e3nn": ["3000x0e"],
    "sphericart": ["l3", "l10"],
}
CASES = [replace(c, rival=next((rival for rival, names in _RIVALS.items() if c.matches(names)), "")) for c in _CASES]
FAMILIES = list(dict.fromkeys(case.family for case in CASES))
