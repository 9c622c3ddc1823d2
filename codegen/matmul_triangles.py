"""Pads triangles for the matmul back end, a block of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from stp.codegen.matmul_builder import Builder
from stp.codegen.matmul_steps import View
from stp.codegen.triangles import Runs, find_triangles
from stp.ir import Term


def join_triangles(terms: Sequence[Term], builder: Builder) -> list[Term]:
    """The same sum, over the builder's buffers and the padded ones that this adds to them."""

    @functools.cache
    def padded(runs: Runs) -> tuple[int, int]:
        storage = (builder.outputs if runs.written else builder.inputs)[runs.buffer]
        packed = View.whole(storage).narrow(1, runs.offset, runs.size)
        rectangle = builder.scratch((packed.shape[0], runs.padded_size))
        if runs.written:
            return builder.add_output(rectangle.storage, runs.places(), packed), 0
        builder.emit("zero", rectangle)
        builder.emit("scatter", rectangle, packed, builder.constant(runs.places()), adds=True)
        return builder.add_input(rectangle.storage), 0

    triangles, others = find_triangles(terms)
    return [*others, *(triangle.rectangle(padded) for triangle in triangles)]
