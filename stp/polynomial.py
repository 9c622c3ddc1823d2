"""A sum of segmented tensor products, with several outputs and inputs that may be used more than once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stp import checks, limits
from stp.descriptor import SegmentedTensorProduct
from stp.merging import merge_operations
from stp.operand import Operand
from stp.serialization import Serializable


class Operation(NamedTuple):
    """Add `product`, applied to these inputs of a polynomial, to one of its outputs."""

    product: SegmentedTensorProduct
    inputs: tuple[int, ...]
    output: int


@dataclass(frozen=True, init=False, repr=False)
class SegmentedPolynomial(Serializable):
    """Inputs and outputs are operands, or plain sizes. Each product may cut them into segments in its own way.

    >>> times = SegmentedTensorProduct.from_subscripts("u,u,u")
    >>> _ = times.add_path(None, None, None, dims={"u": 4})
    >>> SegmentedPolynomial([4], [4], [Operation(times, inputs=(0, 0), output=0)])
    <SegmentedPolynomial: sizes (4,) -> (4,), 1 operation>
    """

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    operations: tuple[Operation, ...]

    def __init__(
        self,
        inputs: Sequence[Operand | int],
        outputs: Sequence[Operand | int],
        operations: Iterable[tuple[SegmentedTensorProduct, Sequence[int], int]],
    ) -> None:
        inputs, outputs = checks.sequence(inputs, "inputs"), checks.sequence(outputs, "outputs")
        limits.BUFFERS.check(len(inputs) + len(outputs))
        vars(self).update(inputs=_operands(inputs, "input"), outputs=_operands(outputs, "output"))
        listed = checks.sequence(operations, "operations")
        limits.OPERATIONS.check(len(listed))
        checked, totals = [], limits.Totals()
        for number, operation in enumerate(listed):
            checked.append(self._checked(operation, f"operation {number}"))
            totals += checked[-1].product.totals
        vars(self).update(operations=tuple(checked))

    def _checked(self, operation: Any, what: str) -> Operation:
        fields = checks.sequence(operation, what)
        if len(fields) != 3 or not isinstance(fields[0], SegmentedTensorProduct):
            raise TypeError(f"{what} must be (product, inputs, output), but is {checks.brief(operation)}")
        product, listed = fields[0].frozen(), checks.sequence(fields[1], f"the list of inputs of {what}")
        if len(listed) != (needed := len(product.operands) - 1):
            raise ValueError(f"{what} names {len(listed)} inputs, but its product {product.subscripts!r} has {needed}")
        inputs = tuple(checks.position(n, len(self.inputs), f"an input's number in {what}") for n in listed)
        output = checks.position(fields[2], len(self.outputs), f"the output's number in {what}")
        buffers = [*((f"input {n}", self.inputs[n]) for n in inputs), (f"output {output}", self.outputs[output])]
        for number, (operand, (name, buffer)) in enumerate(zip(product.operands, buffers, strict=True)):
            if operand.size != buffer.size:
                raise ValueError(f"operand {number} of {what} has size {operand.size}, but {name} has {buffer.size}")
        return Operation(product, inputs, output)

    def merged(self) -> SegmentedPolynomial:
        """Add up the terms that differ only in the order of their factors. Derivatives come merged."""
        return _merged(self.inputs, self.outputs, self.operations)

    def jvp(self, varied: Sequence[int] | None = None) -> SegmentedPolynomial:
        """Map the inputs, then the tangents of the `varied` ones (by default all), to the outputs' tangents."""
        varied = _chosen(varied, len(self.inputs), "varied")
        tangent = {number: len(self.inputs) + n for n, number in enumerate(varied)}
        operations = [
            Operation(product, (*inputs[:n], tangent[number], *inputs[n + 1 :]), output)
            for product, inputs, output in self.operations
            for n, number in enumerate(inputs)
            if number in tangent
        ]
        return _merged([*self.inputs, *(self.inputs[n] for n in varied)], self.outputs, operations)

    def transpose(self, linear: Sequence[int], given: Sequence[int] | None = None) -> SegmentedPolynomial:
        """The adjoint of a polynomial that is linear in the `linear` inputs, taken together.

        It maps the other inputs, then the cotangents of the `given` outputs (by default all), to those of `linear`.
        """
        linear, given = _chosen(linear, len(self.inputs), "linear"), _chosen(given, len(self.outputs), "given")
        kept = {number: n for n, number in enumerate(n for n in range(len(self.inputs)) if n not in linear)}
        cotangent = {number: len(kept) + n for n, number in enumerate(given)}
        operations = []
        for number, (product, inputs, output) in enumerate(self.operations):
            if output not in cotangent:
                continue
            others = [n for n, used in enumerate(inputs) if used in kept]
            swapped = [n for n, used in enumerate(inputs) if used not in kept]
            if len(swapped) != 1:
                raise ValueError(f"operation {number} must have degree 1 in inputs {linear}, but has {len(swapped)}")
            factors = (*(kept[inputs[n]] for n in others), cotangent[output])
            adjoint = product.permute_operands([*others, -1, *swapped])
            operations.append(Operation(adjoint, factors, linear.index(inputs[swapped[0]])))
        operands = [*(self.inputs[n] for n in kept), *(self.outputs[n] for n in given)]
        return _merged(operands, [self.inputs[n] for n in linear], operations)

    def backward(self, wanted: Sequence[int] | None = None, given: Sequence[int] | None = None) -> SegmentedPolynomial:
        """Map the inputs, then the gradients of the `given` outputs, to the gradients of the `wanted` inputs."""
        linearized = self.jvp(_chosen(wanted, len(self.inputs), "wanted"))
        return linearized.transpose(range(len(self.inputs), len(linearized.inputs)), given)

    def __copy__(self) -> SegmentedPolynomial:
        return self  # nothing in it can change

    def __hash__(self) -> int:
        return hash((self.inputs, self.outputs, len(self.operations)))

    def __repr__(self) -> str:
        inputs, outputs = (tuple(operand.size for operand in side) for side in (self.inputs, self.outputs))
        operations = f"{len(self.operations)} operation{'s' * (len(self.operations) != 1)}"
        return f"<SegmentedPolynomial: sizes {inputs} -> {outputs}, {operations}>"

    def __str__(self) -> str:
        lines = ["SegmentedPolynomial"]
        lines += [f"  x{number}  {operand}" for number, operand in enumerate(self.inputs)]
        lines += [f"  y{number}  {operand}" for number, operand in enumerate(self.outputs)]
        shown = 20
        for product, inputs, output in self.operations[:shown]:
            lines.append(f"  y{output} += {product!r}({', '.join(f'x{number}' for number in inputs)})")
        if len(self.operations) > shown:
            lines.append(f"  ... ({len(self.operations)} operations in all)")
        return "\n".join(lines)


Descriptor = SegmentedTensorProduct | SegmentedPolynomial


def as_polynomial(descriptor: Descriptor) -> SegmentedPolynomial:
    """The polynomial that a descriptor of either class stands for. Later edits to a product do not reach it."""
    if isinstance(descriptor, SegmentedPolynomial):
        return descriptor
    if not isinstance(descriptor, SegmentedTensorProduct):
        raise TypeError(
            f"a descriptor must be a SegmentedTensorProduct or a SegmentedPolynomial, but is {checks.brief(descriptor)}"
        )
    *inputs, output = descriptor.operands
    return SegmentedPolynomial(inputs, [output], [(descriptor, range(len(inputs)), 0)])


def _merged(
    inputs: Sequence[Operand], outputs: Sequence[Operand], operations: Iterable[Operation]
) -> SegmentedPolynomial:
    return SegmentedPolynomial(inputs, outputs, list(merge_operations(operations)))


def _chosen(numbers: Sequence[int] | None, count: int, what: str) -> tuple[int, ...]:
    listed = range(count) if numbers is None else checks.sequence(numbers, what)
    chosen = tuple(checks.position(number, count, f"a number in {what}") for number in listed)
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{what} must not repeat a number, but is {checks.brief(chosen)}")
    return chosen


def _operands(listed: Sequence[Operand | int], side: str) -> tuple[Operand, ...]:
    return tuple(
        given if isinstance(given, Operand) else Operand(((checks.extent(given, f"the size of {side} {number}"),),))
        for number, given in enumerate(listed)
    )
