"""What a descriptor means, in float64 NumPy. This is the specification, and shares no code with the compiler."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stp import checks
from stp.descriptor import SegmentedTensorProduct
from stp.operand import Operand, Shape
from stp.polynomial import Descriptor, as_polynomial

Array = NDArray[np.float64]


def evaluate(descriptor: Descriptor, *inputs: ArrayLike) -> Any:
    """Apply a descriptor to inputs of shape [..., size], whose leading axes broadcast.

    The result is an array if there is one output, and otherwise a tuple of arrays.
    """
    polynomial = as_polynomial(descriptor)
    if len(inputs) != len(polynomial.inputs):
        raise TypeError(f"the descriptor takes {len(polynomial.inputs)} inputs, but got {len(inputs)}")
    arrays = [_checked(x, polynomial.inputs[number], number) for number, x in enumerate(inputs)]
    try:
        batch = functools.reduce(np.broadcast_shapes, (x.shape[:-1] for x in arrays), ())
    except ValueError:
        shapes = ", ".join(str(x.shape) for x in arrays)
        raise ValueError(f"the inputs' leading axes must broadcast, but their shapes are {shapes}") from None
    rows = math.prod(batch)
    matrices = [_as_rows(x, batch) for x in arrays]
    outputs = [np.zeros((rows, operand.size)) for operand in polynomial.outputs]
    for product, factors, output in polynomial.operations if rows else ():
        _accumulate(product, [matrices[number] for number in factors], outputs[output])
    results = tuple(y.reshape(*batch, y.shape[1]) for y in outputs)
    return results[0] if len(results) == 1 else results


def _checked(x: ArrayLike, operand: Operand, number: int) -> Array:
    name = f"input {number}" + (f" ({operand.name})" if operand.name else "")
    return checks.rows(x, name, operand.size, operand.meaning).astype(np.float64, copy=False)


def _as_rows(x: Array, batch: Shape) -> Array:
    """A matrix with a row for each of the batch, or a vector if all share one row."""
    if math.prod(x.shape[:-1]) == 1:
        return x.reshape(x.shape[-1])
    return np.broadcast_to(x, (*batch, x.shape[-1])).reshape(math.prod(batch), x.shape[-1])


def _accumulate(product: SegmentedTensorProduct, inputs: Sequence[Array], output: Array) -> None:
    subscripts, operands = product.subscripts, product.operands
    row = next(letter for letter in string.ascii_letters if letter not in subscripts)
    *given, wanted = (
        row * (x.ndim - 1) + modes for x, modes in zip([*inputs, output], subscripts.operands, strict=True)
    )
    given.append(subscripts.coefficients)
    # The result is the same along a mode that only the output has, so it is broadcast there.
    computed = "".join(mode for mode in wanted if mode in "".join(given))
    spread = tuple(slice(None) if mode in computed else None for mode in wanted)
    formula = f"{','.join(given)}->{computed}"
    for path in product.paths:
        *factors, target = map(_segment, [*inputs, output], operands, path.indices)
        factors.append(path.coefficients)
        if all(array.size for array in (*factors, target)):
            order = _contraction_order(formula, tuple(factor.shape for factor in factors))
            target += np.einsum(formula, *factors, optimize=order)[spread]


def _segment(x: Array, operand: Operand, index: int) -> Array:
    """A view: splitting the last axis never copies."""
    shape, start = operand.segments[index], operand.offsets[index]
    return x[..., start : start + math.prod(shape)].reshape(x.shape[:-1] + shape)


@functools.lru_cache(maxsize=4096)
def _contraction_order(formula: str, shapes: tuple[Shape, ...]) -> Any:
    # By default NumPy allows no intermediate larger than an operand, and loops over all modes at once instead.
    largest_intermediate = 2**28
    blanks = (np.broadcast_to(0.0, shape) for shape in shapes)
    return np.einsum_path(formula, *blanks, optimize=("greedy", largest_intermediate))[0]
