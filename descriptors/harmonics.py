"""Real spherical harmonics as homogeneous polynomials of a vector. The operands are "x" and "output"."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from stp import checks
from stp.descriptors.assembly import Blocks, Path, Piece, assemble, choose_layouts
from stp.descriptors.coefficients import signed_root
from stp.descriptors.groups import O3, SO3
from stp.descriptors.irreps import Irrep, Irreps, IrrepsLike, common_group
from stp.polynomial import Descriptor

type DegreesLike = int | Iterable[int] | IrrepsLike
type Powers = tuple[int, int, int]

NORMALIZATIONS = ("integral", "component", "norm")
MAX_HARMONIC_DEGREE = 16


def spherical_harmonics(
    irreps_out: DegreesLike,
    normalization: str = "integral",
    irreps_in: IrrepsLike | None = None,
    *,
    layout: str = "mul_ir",
    layout_in: str | None = None,
    layout_out: str | None = None,
) -> Descriptor:
    """|x|^l Y_l(x / |x|) for a degree l, a list of degrees, or irreps.

    On the unit sphere the squares of one degree add up to 1 ("norm"), 2 l + 1 ("component") or that over 4 pi.
    """
    normalization = checks.choose("normalization", normalization, NORMALIZATIONS)
    source, target = harmonic_irreps(irreps_out, irreps_in)
    layouts = choose_layouts(layout, layout_in=layout_in, layout_out=layout_out)
    x, output = map(Blocks.of_irreps, ("x", "output"), (source, target), layouts)

    def paths() -> Iterator[Path]:
        for block, (mul, ir) in enumerate(target):
            scale = harmonic_scale(ir.l, normalization)
            for powers, values in _monomials(ir.l).items():
                factors = [Piece("x", 0, "", (), axis) for axis, power in enumerate(powers) for _ in range(power)]
                yield Path((*factors, output.whole(block, {"u": mul}, "k")), "k", scale * values)

    return assemble([x], output, paths())


def harmonic_scale(l: int, normalization: str) -> float:
    return math.sqrt({"norm": 1, "component": 2 * l + 1, "integral": (2 * l + 1) / (4 * math.pi)}[normalization])


def harmonic_irreps(irreps_out: DegreesLike, irreps_in: IrrepsLike | None = None) -> tuple[Irreps, Irreps]:
    """The irreps of the input and of the output. The input is a pseudovector if the output's parities say so."""
    asked = [irreps_out] if isinstance(irreps_out, Integral) else irreps_out
    if isinstance(asked, Iterable) and not isinstance(asked, str) and not hasattr(asked, "l"):
        asked = list(asked)
    source = None if irreps_in is None else Irreps(irreps_in)
    if source not in (None, Irreps("1o"), Irreps("1e"), Irreps("1", SO3)):
        raise ValueError(f"irreps_in must be one vector, '1o', '1e' or '1' of SO(3), got '{source}' of {source.group}")

    if isinstance(asked, list) and all(isinstance(l, Integral) for l in asked):
        source = source or Irreps("1o")
        target = Irreps(_harmonic(source[0].ir, l) for l in asked)
    else:
        target = Irreps(asked)  # type: ignore[arg-type]
        source = source or Irreps(_vector(target))
    common_group(irreps_in=source, irreps_out=target)
    vector = source[0].ir
    for _, ir in target:
        if ir != (expected := _harmonic(vector, ir.l)):
            raise ValueError(f"the harmonics of degree {ir.l} of {vector} are {expected}, got {ir}")
        if ir.l > MAX_HARMONIC_DEGREE:
            raise ValueError(f"the harmonics' degree may be at most {MAX_HARMONIC_DEGREE}, got {ir.l}")
    return source, target.simplify()


def _vector(harmonics: Irreps) -> Irrep:
    odd = [ir for _, ir in harmonics if ir.l % 2]
    if harmonics.group is SO3:
        return Irrep(1, group=SO3)
    return Irrep(1, 1 if any(ir.p == 1 for ir in odd) else -1)


def _harmonic(vector: Irrep, l: int) -> Irrep:
    return Irrep(l, vector.p ** (l % 2)) if vector.group is O3 else Irrep(l, group=SO3)


@functools.cache
def _monomials(l: int) -> dict[Powers, NDArray[np.float64]]:
    """For the powers of (x, y, z) in each monomial, its coefficient in the 2 l + 1 harmonics of unit norm.

    The polar axis is y, and the azimuth runs from z towards x.
    """
    found: dict[Powers, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2 * l + 1))
    for m in range(-l, l + 1):
        order = abs(m)
        square = Fraction((2 if m else 1) * math.factorial(l - order), math.factorial(l + order))
        exact: dict[Powers, Fraction] = defaultdict(Fraction)
        for ((a, b, c), polar), (n, azimuthal) in itertools.product(_polar(l, order), _azimuthal(m)):
            exact[a + n, b, c + order - n] += polar * azimuthal
        for powers, value in exact.items():
            found[powers][l + m] = signed_root(square * value * abs(value))
    return dict(sorted(found.items()))


def _polar(l: int, order: int) -> Iterator[tuple[Powers, Fraction]]:
    """The terms of the order-th derivative of Legendre's P_l in y, made homogeneous with powers of x^2 + z^2."""
    for k in range((l - order) // 2 + 1):
        rest = l - order - 2 * k
        divisor = 2 ** (order + 2 * k) * math.factorial(k) * math.factorial(order + k) * math.factorial(rest)
        for n in range(k + 1):
            yield (2 * n, rest, 2 * (k - n)), Fraction((-1) ** k * math.comb(k, n) * math.factorial(l + order), divisor)


def _azimuthal(m: int) -> Iterator[tuple[int, int]]:
    """The powers of x, with their coefficients, in (z + i x)^|m|: the imaginary part if m < 0, else the real part."""
    for n in range(m < 0, abs(m) + 1, 2):
        yield n, (-1) ** (n // 2) * math.comb(abs(m), n)
