"""Conversion of cuEquivariance's descriptors, recognised by their attributes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from stp.descriptor import SegmentedTensorProduct
from stp.descriptors.coefficients import MAX_DEGREE
from stp.descriptors.groups import SO3
from stp.descriptors.irreps import Irrep, Irreps
from stp.operand import LAYOUTS, Operand
from stp.polynomial import Descriptor, Operation, SegmentedPolynomial


def from_cuequivariance(descriptor: Any) -> Descriptor:
    """The equal of a cuEquivariance tensor product or polynomial: the same operands, in order, and coefficients.

    An operand of an `EquivariantPolynomial` keeps its irreps and layout if they transform as ours of that name do.
    """
    if _has(descriptor, "subscripts", "operands", "paths", "coefficient_subscripts"):
        return _product(descriptor)
    polynomial = getattr(descriptor, "polynomial", descriptor)
    if not _has(polynomial, "inputs", "outputs", "operations", "num_inputs"):
        kind = type(descriptor)
        raise TypeError(
            "descriptor must be cuEquivariance's SegmentedTensorProduct, SegmentedPolynomial, EquivariantPolynomial "
            f"or IrDictPolynomial, got {kind.__module__}.{kind.__name__}"
        )
    count = polynomial.num_inputs
    operands = [Operand(tuple(operand.segments)) for operand in (*polynomial.inputs, *polynomial.outputs)]
    if polynomial is not descriptor and _has(descriptor, "operands"):
        operands = [_annotated(*pair) for pair in zip(operands, descriptor.operands, strict=True)]
    operations = [_operation(found.buffers, product, count) for found, product in polynomial.operations]
    return SegmentedPolynomial(operands[:count], operands[count:], operations)


def _has(given: object, *names: str) -> bool:
    return not isinstance(given, type) and all(hasattr(given, name) for name in names)


def _product(given: Any) -> SegmentedTensorProduct:
    operands = [Operand(tuple(operand.segments)) for operand in given.operands]
    return SegmentedTensorProduct(str(given.subscripts), operands, given.paths)


def _operation(buffers: tuple[int, ...], product: Any, inputs: int) -> Operation:
    """Buffers count the inputs and then the outputs, and any one operand of the product may be the output."""
    order = sorted(range(len(buffers)), key=lambda operand: buffers[operand] >= inputs)
    *read, written = (buffers[operand] for operand in order)
    return Operation(_product(product).permute_operands(order), tuple(read), written - inputs)


def _annotated(operand: Operand, representation: Any) -> Operand:
    if _has(representation, "irreps", "layout"):
        blocks, layout = representation.irreps, getattr(representation.layout, "name", None)
    else:
        blocks, layout = [(1, representation)], "ir_mul"
    found = [(mul, _irrep(ir)) for mul, ir in blocks]
    if layout not in LAYOUTS or any(ir is None for _, ir in found):
        return operand
    return replace(operand, irreps=Irreps(found), layout=layout)


def _irrep(given: Any) -> Irrep | None:
    """Ours with the same generators. A name proves nothing, as a subclass may change the basis."""
    if not _has(given, "l", "X", "H") or given.l not in range(MAX_DEGREE + 1) or getattr(given, "p", 1) not in (1, -1):
        return None
    ir = Irrep((int(given.l), getattr(given, "p", SO3)))
    pairs = zip((given.X, given.H), ir.group.generators(ir), strict=True)
    return ir if all(np.shape(theirs) == ours.shape and np.allclose(theirs, ours) for theirs, ours in pairs) else None
