"""A check of equivariance for users' own tests. Descriptors are checked without torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from stp import checks
from stp.descriptors.groups import O3, SO3, Element
from stp.descriptors.invariants import Array
from stp.descriptors.irreps import Irreps, common_group
from stp.evaluator import evaluate
from stp.lower import Recurrence
from stp.operand import LAYOUTS, Operand
from stp.polynomial import Descriptor, as_polynomial

__all__ = ["assert_equivariant"]


class Slot(NamedTuple):
    """An argument or a result. Without irreps it is invariant."""

    irreps: Irreps | None = None
    layout: str | None = None
    draw: Callable[[np.random.Generator], Any] | None = None  # by default, rows of the irreps

    def moved(self, value: Any, element: Element) -> Any:
        return value if self.irreps is None else self.irreps.transform(value, element, self.layout or "mul_ir")


@dataclass(frozen=True)
class Subject:
    """What is checked: `call` maps arguments to a list of float64 arrays, and works to precision `eps`."""

    call: Callable[..., list[Array]]
    eps: float
    inputs: Sequence[Slot] = ()
    outputs: Sequence[Slot] = ()
    to_array: Callable[[Any], Any] = np.asarray


def assert_equivariant(
    subject: Any,
    irreps_in: Any = None,
    irreps_out: Any = None,
    layout: str | None = None,
    *,
    layout_in: str | None = None,
    layout_out: str | None = None,
    inputs: Sequence[Any] | None = None,
    rows: int = 8,
    dtype: Any = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> float:
    """Raise AssertionError unless f(g x) = g f(x) for a function of tensors, a module or a descriptor.

    Irreps and layouts that are not given are read from the subject. A list of irreps stands for several arguments or
    results; in it, None is an invariant one, and an integer is that many invariant columns. `inputs` replaces the
    random arguments, except where it holds None. Returns the largest relative error of any block.

    >>> assert_equivariant(lambda x: x * x.norm(dim=-1, keepdim=True), "1o", "1o") < 1e-5
    True
    """
    if checks.integer(rows, "rows") < 1:
        raise ValueError(f"rows must be at least 1, got {rows}")
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be between 0 and 1, got {tolerance!r}")
    given = None if inputs is None else checks.sequence(inputs, "inputs")
    found = _subject(subject, rows, dtype, given or (), seed)
    sources = _slots("in", irreps_in, layout_in or layout, found.inputs, rows)
    targets = _slots("out", irreps_out, layout_out or layout, found.outputs, rows)
    moving = {
        f"{side} {number}": slot.irreps
        for side, slots in (("input", sources), ("output", targets))
        for number, slot in enumerate(slots)
        if slot.irreps
    }
    if not any(slot.irreps for slot in sources):
        raise ValueError("no input has irreps, so there is nothing to transform: give irreps_in")
    common_group(**moving)

    rng = np.random.default_rng(seed)
    arguments = _arguments(found, sources, given, rows, rng)
    results = _checked(found.call(*arguments), targets)
    # The power leaves room for rounding to grow: 4e-10 for float64, 7e-5 for float32.
    allowed, worst = tolerance or found.eps**0.6, 0.0
    for action, element in _elements(next(iter(moving.values())), rng):
        moved = found.call(*(slot.moved(value, element) for slot, value in zip(sources, arguments, strict=True)))
        for number, (slot, before, after) in enumerate(zip(targets, results, moved, strict=True)):
            for where, error in _errors(slot, slot.moved(before, element), after, 16 * found.eps / allowed):
                if not error <= allowed:
                    raise AssertionError(
                        f"output {number} is not equivariant under {action}: {where} has a relative error of "
                        f"{error:.2g}, but the tolerance is {allowed:.2g}"
                    )
                worst = max(worst, error)
    return worst


def descriptor_slots(descriptor: Descriptor | Recurrence, rows: int) -> tuple[list[Slot], list[Slot]]:
    def slot(operand: Operand) -> Slot:
        return Slot(operand.irreps, operand.layout, normal(rows, operand.size))

    polynomial = descriptor if isinstance(descriptor, Recurrence) else as_polynomial(descriptor)
    return list(map(slot, polynomial.inputs)), list(map(slot, polynomial.outputs))


def normal(*shape: int) -> Callable[[np.random.Generator], Array]:
    return lambda rng: rng.standard_normal(shape)


def _subject(subject: Any, rows: int, dtype: Any, inputs: Sequence[Any], seed: int) -> Subject:
    if isinstance(subject, Descriptor):
        if dtype is not None:
            raise ValueError("a descriptor is evaluated in float64: for another dtype, check stp.compile(descriptor)")

        def call(*arguments: Any) -> list[Array]:
            results = evaluate(subject, *arguments)
            return list(results) if isinstance(results, tuple) else [results]

        return Subject(call, math.ulp(1.0), *descriptor_slots(subject, rows))
    if not callable(subject):
        raise TypeError(f"the subject must be a function, a module or a descriptor, got {checks.brief(subject)}")
    from stp.runtime.subjects import torch_subject  # it imports torch

    return torch_subject(subject, rows, dtype, inputs, seed)


def _slots(side: str, given: Any, layout: str | None, inferred: Sequence[Slot], rows: int) -> list[Slot]:
    """What the caller says, over what the subject says."""
    slots = list(inferred)
    if given is not None:
        listed = given if type(given) in (list, tuple) else [given]  # irreps are subclasses of tuple
        for number, irreps in enumerate(listed):
            if number == len(slots):
                slots.append(Slot())
            if isinstance(irreps, Integral):
                slots[number] = Slot(draw=normal(rows, checks.extent(irreps, f"a width in irreps_{side}")))
            else:
                slots[number] = slots[number]._replace(irreps=None if irreps is None else Irreps(irreps))
    if not slots:
        raise ValueError(f"the subject does not say what its irreps are: give irreps_{side}")
    if layout is None:
        return slots
    return [slot._replace(layout=checks.choose("layout", layout, LAYOUTS)) for slot in slots]


def _arguments(
    subject: Subject, slots: Sequence[Slot], given: Sequence[Any] | None, rows: int, rng: np.random.Generator
) -> list[Any]:
    if given is not None and len(given) != len(slots):
        raise ValueError(f"inputs has {len(given)} entries, but the irreps describe {len(slots)} arguments")
    arguments = []
    for number, (slot, value) in enumerate(zip(slots, given or [None] * len(slots), strict=True)):
        if value is None and slot.draw:
            value = slot.draw(rng)
        elif value is None:
            if slot.irreps is None:
                raise ValueError(f"input {number} has no irreps, so it needs a width in irreps_in or a value in inputs")
            value = rng.standard_normal((rows, slot.irreps.dim))
        if slot.irreps is not None:
            value = checks.rows(subject.to_array(value), f"input {number}", slot.irreps.dim, slot.irreps)
        arguments.append(value)
    return arguments


def _checked(results: list[Array], slots: Sequence[Slot]) -> list[Array]:
    if len(results) != len(slots):
        raise ValueError(f"the subject gave {len(results)} outputs, but the irreps describe {len(slots)}")
    for number, (result, slot) in enumerate(zip(results, slots, strict=True)):
        if slot.irreps is not None:
            checks.rows(result, f"output {number}", slot.irreps.dim, slot.irreps)
        if not np.isfinite(result).all():
            raise AssertionError(f"output {number} is not finite, so its equivariance cannot be checked")
        if not result.any():
            raise AssertionError(f"output {number} is all zero, so its equivariance cannot be checked")
    return results


def _elements(irreps: Irreps, rng: np.random.Generator) -> Iterator[tuple[str, Element]]:
    """Random elements of the connected part, then each discrete generator. Together they make the group."""
    group = irreps.group
    continuous, discrete = map(len, group.generators(irreps[0].ir))
    for _ in range(3 if continuous else 0):
        steps = [(number, rng.uniform(-math.pi, math.pi)) for number in [*range(continuous)] * 2]
        yield "a rotation" if group in (O3, SO3) else f"the Lie algebra of {group}", steps
    for number in range(discrete):
        yield "the inversion" if group is O3 else f"discrete generator {number} of {group}", [(continuous + number, 1)]


def _errors(slot: Slot, expected: Array, found: Array, floor: float) -> Iterator[tuple[str, float]]:
    """Each block's error beside its own size, so that a large block cannot hide a small one.

    A block that should cancel holds only the others' rounding, so its size counts as at least `floor` of the whole's.
    """
    if found.shape != expected.shape:
        yield f"its shape changes from {expected.shape} to {found.shape}, so it", math.inf
        return
    parts: list[tuple[str, Any]] = [("it should be invariant, yet it", ...)]
    if slot.irreps is not None:
        blocks = enumerate(zip(slot.irreps, slot.irreps.slices(), strict=True))
        layout = slot.layout or "mul_ir"
        parts = [(f"block {n} ({block}, {layout})", (..., columns)) for n, (block, columns) in blocks if block.mul]
    size = functools.partial(_root_mean_square, unit=abs(expected).max())
    whole = size(expected)
    for where, at in parts:
        yield where, size(found[at] - expected[at]) / max(size(expected[at]), min(floor, 1.0) * whole)


def _root_mean_square(array: Array, unit: float) -> float:
    return math.sqrt(np.mean((array / unit) ** 2))
