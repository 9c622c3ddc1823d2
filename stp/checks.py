"""Checks of the plain values that describe a product. `what` names the value in the error."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stp import limits

brief = reprlib.repr


def integer(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{what} must be an integer, but is {brief(value)}")
    return int(value)


def extent(value: object, what: str) -> int:
    number = integer(value, what)
    if number < 0:
        raise ValueError(f"{what} must not be negative, but is {number}")
    limits.ELEMENTS.check(number)
    return number


def position(value: object, count: int, what: str) -> int:
    """One of `count` places. Negative numbers count from the end."""
    number = integer(value, what)
    if not -count <= number < count:
        raise ValueError(f"{what} is {number}, but there {'is only 1' if count == 1 else f'are {count}'}")
    return number % count


def choose(what: str, given: object, choices: Sequence[str]) -> str:
    """The choice that `given` names, whatever its letter case and surrounding spaces."""
    if isinstance(given, str) and (name := given.strip().lower()) in choices:
        return name
    raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, but is {brief(given)}")


def sequence(values: object, what: str) -> tuple[Any, ...]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
        raise TypeError(f"{what} must be a sequence, but is {brief(values)}")
    return tuple(values)


def shape(values: object, what: str) -> tuple[int, ...]:
    return tuple(extent(value, f"an extent in {what}") for value in sequence(values, what))


def real_array(values: ArrayLike, what: str) -> NDArray[Any]:
    """The values as an array of real numbers, copied only where that is needed."""
    try:
        array = np.asarray(values)
        if array.dtype == object:  # such as fractions, or sympy's numbers
            array = np.array([float(value) for value in array.flat]).reshape(array.shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{what} must be an array of real numbers, but is {brief(values)}") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{what} must hold real numbers, but holds {array.dtype.name}")
    return array


def rows(values: ArrayLike, what: str, columns: int, meaning: object) -> NDArray[Any]:
    """A real array of shape [..., columns]. `meaning` is what asks for that many."""
    array = real_array(values, what)
    if array.shape[-1:] != (columns,):
        raise ValueError(f"{what} has shape {array.shape}, but {meaning} needs {columns} columns")
    return array
