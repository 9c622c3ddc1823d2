"""Computes the features of a program's inputs in a matmul plan, all those of one depth together."""

from __future__ import annotations

from collections import defaultdict

from stp.codegen.matmul_polynomials import emit_polynomials
from stp.codegen.matmul_steps import ROWS, Builder, View
from stp.ir import Access


def emit_features(number: int, builder: Builder) -> None:
    """Replace an input by scratch that holds its columns and then its features."""
    buffer = builder.program.inputs[number]
    whole = builder.scratch((ROWS, buffer.size + len(buffer.features)))
    stored = View.whole(builder.inputs[number])
    builder.emit("copy", whole.narrow(1, 0, buffer.size), stored if stored.batched else _repeated(stored))
    builder.inputs[number] = whole.storage

    # A layer's features are neighbours, so that one step writes them all.
    layers, start = defaultdict(list), buffer.size
    for column, feature in enumerate(buffer.features, buffer.size):
        if any(used >= start for _, columns in feature.value for used in columns):
            start = column
        layers[start].append(Access(number, column, ()))
    for start, layer in layers.items():
        terms = [term for element in layer for term in buffer.definition(element)]
        emit_polynomials(terms, builder, into=whole.narrow(1, start, len(layer)))
        for element in layer:
            if buffer.feature(element).inverse_root:
                builder.emit("inverse_root", view := whole.narrow(1, element.offset, 1), view)


def _repeated(row: View) -> View:
    return row.permute([1]).broadcast([1], [0, 1], (ROWS, row.shape[1]))
