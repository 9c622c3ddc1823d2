"""Pads triangles for the matmul back end, a block of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from stp.codegen.matmul_builder import Builder
from stp.codegen.matmul_steps import View
from stp.codegen.triangles import Packed, find_triangles
from stp.ir import Term


def join_triangles(terms: Sequence[Term], builder: Builder) -> list[Term]:
    """The same sum, over the builder's buffers and the padded ones that this adds to them."""

    @functools.cache
    def padded(triangle: Packed) -> tuple[int, int]:
        storage = (builder.outputs if triangle.written else builder.inputs)[triangle.buffer]
        packed = View.whole(storage).narrow(1, triangle.offset, triangle.size)
        rectangle = builder.scratch((packed.shape[0], triangle.padded_size))
        if triangle.written:
            return builder.add_output(rectangle.storage, triangle.places(), packed), 0
        builder.emit("zero", rectangle)
        builder.emit("scatter", rectangle, packed, builder.constant(triangle.places()), adds=True)
        return builder.add_input(rectangle.storage), 0

    triangles, others = find_triangles(terms)
    return [*others, *(triangle.rectangle(padded) for triangle in triangles)]
