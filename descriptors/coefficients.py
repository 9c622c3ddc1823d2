"""Clebsch-Gordan coefficients of O(3) and SO(3) in e3nn's real basis, from integer arithmetic."""

from __future__ import annotations

import functools
import itertools
import math
from fractions import Fraction
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

MAX_DEGREE = 64

_POWERS_OF_I = (1, 1j, -1, -1j)


def check_degree(l: int) -> int:
    if not isinstance(l, Integral) or int(l) < 0:
        raise ValueError(f"an irrep's degree must be an integer that is not negative, got {l!r}")
    if l > MAX_DEGREE:
        raise ValueError(f"an irrep's degree may be at most {MAX_DEGREE}, got {l}")
    return int(l)


@functools.lru_cache(maxsize=4096, typed=True)
def clebsch_gordan(l1: int, l2: int, l3: int) -> NDArray[np.float64]:
    """The invariant array of shape (2 l1 + 1, 2 l2 + 1, 2 l3 + 1) and norm one: e3nn 0.6's `wigner_3j`. Read-only.

    Each entry is the root of a rational number, rounded once. Entries that vanish are exactly zero.
    """
    l1, l2, l3 = map(check_degree, (l1, l2, l3))
    if not abs(l1 - l2) <= l3 <= l1 + l2:
        raise ValueError(f"degrees {l1} and {l2} couple to {abs(l1 - l2)} through {l1 + l2}, got {l3}")
    array = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1))
    for m1, m2 in itertools.product(range(l1 + 1), range(-l2, l2 + 1)):
        if abs(m1 + m2) > l3 or (m1 == 0 and m2 < 0):
            continue
        # A real entry draws on the complex orders (m1, m2) and (-m1, -m2) alone, and those are equal up to a sign.
        orders = (m1, m2, m1 + m2)
        mirrors = {1: 1, -1: (-1) ** (l1 + l2 + l3)} if any(orders) else {1: 1}
        size = signed_root(_signed_square(l1, l2, l3, m1, m2) / ((2 * l3 + 1) * 2 ** sum(m != 0 for m in orders)))
        for n1, n2, n3 in itertools.product(*({m, -m} for m in orders)):
            phase = sum(
                sign * _phase(l1, s * m1, n1) * _phase(l2, s * m2, n2) * _phase(l3, s * (m1 + m2), n3).conjugate()
                for s, sign in mirrors.items()
            )
            array[l1 + n1, l2 + n2, l3 + n3] += phase.real * size
    array.setflags(write=False)
    return array


def signed_root(square: Fraction) -> float:
    """sign(square) sqrt(|square|), to the nearest float."""
    guard = 1 << 128
    root = math.isqrt(abs(square.numerator) * square.denominator * guard**2) / (square.denominator * guard)
    return -root if square < 0 else root


def _signed_square(l1: int, l2: int, l3: int, m1: int, m2: int) -> Fraction:
    """c |c| for the complex coefficient c = <l1 m1 l2 m2 | l3, m1 + m2>, by Racah's sum written in binomials."""
    comb = math.comb
    a, b, c = l1 + l2 - l3, l1 - l2 + l3, l2 + l3 - l1
    total = sum(
        (-1) ** k * comb(a, k) * comb(b, l1 - m1 - k) * comb(c, l2 + m2 - k)
        for k in range(min(a, l1 - m1, l2 + m2) + 1)
    )
    return Fraction(
        total * abs(total) * comb(2 * l1, a) * comb(2 * l2, a),
        comb(a + b + c + 1, a) * comb(2 * l1, l1 - m1) * comb(2 * l2, l2 - m2) * comb(2 * l3, l3 - m1 - m2),
    )


def _phase(l: int, complex_order: int, real_order: int) -> complex:
    """The phase of an entry of the change from the real basis to the complex one. The orders are equal in size."""
    turns = -l + 2 * max(complex_order, 0)
    if real_order < 0:
        turns += 1 if complex_order > 0 else -1
    return complex(_POWERS_OF_I[turns % 4])
