"""What a program means, in float64 NumPy. Passes, derivatives and back ends are tested against this."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stp.ir import Buffer, Indexed, Program, Shared, Sizes


def interpret(
    program: Program, inputs: Sequence[ArrayLike], sizes: Sizes, indices: Sequence[ArrayLike] = ()
) -> list[NDArray[np.float64]]:
    """Run a program on inputs of shape [rows, size]."""

    def rows(buffer: Buffer) -> NDArray[np.int64]:
        if isinstance(buffer.rows, Indexed):
            return np.asarray(indices[buffer.rows.index], dtype=np.int64)
        return np.zeros(sizes.batch, np.int64) if isinstance(buffer.rows, Shared) else np.arange(sizes.batch)

    arrays = [_extended(np.asarray(x, np.float64)[rows(b)], b) for x, b in zip(inputs, program.inputs, strict=True)]
    outputs = [np.zeros((sizes.rows(buffer), buffer.size)) for buffer in program.outputs]
    for term in program.terms:
        channels = (1,) * (len(term.extents) - term.rank)
        coefficients = term.dense_coefficients()
        product = np.broadcast_to(coefficients.reshape(coefficients.shape + channels), (sizes.batch, *term.extents))
        for factor in term.factors:
            product = product * arrays[factor.buffer][:, factor.positions(term.extents)]
        row = rows(program.outputs[term.output.buffer]).reshape(-1, *[1] * len(term.extents))
        where = tuple(np.broadcast_to(index, product.shape) for index in (row, term.output.positions(term.extents)))
        np.add.at(outputs[term.output.buffer], where, product)
    return outputs


def _extended(stored: NDArray[np.float64], buffer: Buffer) -> NDArray[np.float64]:
    array = np.pad(stored, [(0, 0), (0, len(buffer.features))])
    for column, feature in enumerate(buffer.features, buffer.size):
        array[:, column] = sum(scale * array[:, columns].prod(1) for scale, columns in feature.value)
        if feature.inverse_root:
            array[:, column] = np.where(array[:, column] == 0, np.inf, array[:, column]) ** -0.5
    return array
