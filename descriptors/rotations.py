"""Descriptors that rotate irreps, in e3nn's basis and sense.

An angle t comes encoded, as the 2 L + 1 numbers cos(L t), ..., cos(t), 1, sin(t), ..., sin(L t). A rotation is linear
in these, and degree l reads the 2 l + 1 in the middle.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stp import checks, limits
from stp.descriptors.assembly import Blocks, Path, Piece, assemble, choose_layouts
from stp.descriptors.groups import SO3, polar_angles
from stp.descriptors.irreps import Irreps, IrrepsLike
from stp.descriptors.rearrangements import blockwise
from stp.polynomial import Descriptor

AXES = "xyz"
ANGLES = {"a": "alpha", "b": "beta", "c": "gamma"}  # by their modes


def rotation(
    irreps: IrrepsLike,
    axes: str = "yxy",
    *,
    lmax: int | None = None,
    inverse: bool = False,
    layout: str = "mul_ir",
    layout_in: str | None = None,
    layout_out: str | None = None,
) -> Descriptor:
    """output = R(axes[0], alpha) R(axes[1], beta) R(axes[2], gamma) x, or the inverse, with one to three axes.

    The operands are an encoded angle for each axis, "x" and "output". `lmax` is the L of the encodings, by default
    the largest degree. The default axes give e3nn's `D_from_angles`.
    """
    irreps, axes = Irreps(irreps), choose_axes(axes)
    layouts = choose_layouts(layout, layout_in=layout_in, layout_out=layout_out)
    x, output = map(Blocks.of_irreps, ("x", "output"), (irreps, irreps), layouts)
    used = [(block, mul, ir.l) for block, (mul, ir) in enumerate(irreps) if mul]
    needed = max((l for *_, l in used), default=0)
    middle = needed if lmax is None else checks.extent(lmax, "lmax")
    if middle < needed:
        raise ValueError(f"lmax must be at least {needed}, the largest degree of '{irreps}', got {lmax}")
    limits.COEFFICIENTS.check(sum((2 * l + 1) ** (len(axes) + 2) for *_, l in used))
    modes = "".join(ANGLES)[: len(axes)]

    def paths() -> Iterator[Path]:
        for block, mul, l in used:
            angles = (Piece(ANGLES[mode], 0, mode, (2 * l + 1,), middle - l) for mode in modes)
            pieces = (*angles, x.whole(block, {"u": mul}, "i"), output.whole(block, {"u": mul}, "k"))
            yield Path(pieces, modes + ("ik" if inverse else "ki"), _product_series(l, axes), group=l)

    return assemble([*(Blocks.of_sizes(ANGLES[mode], [2 * middle + 1]) for mode in modes), x], output, paths())


def fixed_rotation(irreps: IrrepsLike, axis: ArrayLike, angle: float, **layouts: str) -> Descriptor:
    """The rotation by a known angle about a known vector. The options are `rotation`'s layouts."""
    vector = checks.real_array(axis, "axis")
    if vector.shape != (3,) or not 0 < math.hypot(*vector) < math.inf:
        raise ValueError(f"axis must be a finite vector of three numbers, not all zero, got {checks.brief(axis)}")
    # Turn the axis to y, rotate about y, and turn back.
    alpha, beta = polar_angles(*vector)
    element = [(1, alpha), (0, beta), (1, angle), (0, -beta), (1, -alpha)]
    irreps = Irreps(irreps)
    return blockwise(irreps, (_snap(SO3.matrix((ir.l, SO3), element)) for _, ir in irreps), **layouts)


def choose_axes(given: str) -> str:
    axes = "".join(given.split()).lower() if isinstance(given, str) else ""
    if not 1 <= len(axes) <= len(ANGLES) or not set(axes) <= set(AXES):
        raise ValueError(f"axes must be one to three of the letters x, y and z, as in 'yxy', got {checks.brief(given)}")
    return axes


def _product_series(l: int, axes: str) -> NDArray[np.float64]:
    """The matrix that each product of one number from every encoding multiplies."""
    factors = (_series(SO3.generators((l, SO3)).algebra[AXES.index(axis)]) for axis in axes)
    return functools.reduce(lambda left, right: _snap(left[..., None, :, :] @ right), factors)


def _series(generator: NDArray[np.float64]) -> NDArray[np.float64]:
    """The matrix that each number of the encoding multiplies.

    Where the generator G has G G = -m m, the rotation is cos(m t) + sin(m t) G / m.
    """
    l = len(generator) // 2
    squares, vectors = np.linalg.eigh(generator.T @ generator)
    planes = (vectors[:, np.rint(squares) == m * m] for m in range(l + 1))
    cosines = [plane @ plane.T for plane in planes]
    return _snap(np.stack([*cosines[::-1], *(generator @ cosines[m] / m for m in range(1, l + 1))]))


def _snap(array: NDArray[np.float64]) -> NDArray[np.float64]:
    """Remove the rounding from zeros and ones, which then cost no arithmetic."""
    whole = np.rint(array)
    return np.where(np.abs(array - whole) < 1e-14, whole, array)
