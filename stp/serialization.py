"""Descriptors as versioned JSON. Pickles hold the same text, so stored data does not depend on the classes."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from stp import checks, limits
from stp.operand import Operand
from stp.path import Path

if TYPE_CHECKING:
    from stp.descriptor import SegmentedTensorProduct
    from stp.descriptors.groups import Group
    from stp.polynomial import Descriptor

VERSION = 1
PRODUCT, POLYNOMIAL = "SegmentedTensorProduct", "SegmentedPolynomial"


class Serializable:
    """What both classes of descriptor do with JSON."""

    def to_json(self) -> str:
        """Text from which `from_json` makes an equal descriptor, with every coefficient exact."""
        return dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        descriptor = loads(text)
        if not isinstance(descriptor, cls):
            raise ValueError(f"expected a saved {cls.__name__}, but the JSON holds a {type(descriptor).__name__}")
        return descriptor

    def __reduce__(self) -> tuple[Callable[[str], Descriptor], tuple[str]]:
        return loads, (self.to_json(),)


def dumps(descriptor: Any) -> str:
    from stp.polynomial import SegmentedPolynomial  # the classes are built on this module

    writer = _Writer()
    if isinstance(descriptor, SegmentedPolynomial):
        body = {
            "type": POLYNOMIAL,
            "inputs": [writer.operand(operand) for operand in descriptor.inputs],
            "outputs": [writer.operand(operand) for operand in descriptor.outputs],
            "operations": [{**op._asdict(), "product": writer.product(op.product)} for op in descriptor.operations],
        }
    else:
        body = {"type": PRODUCT, **writer.product(descriptor)}
    if writer.groups:
        body["groups"] = [group.definition for group in writer.groups]
    text = json.dumps({"version": VERSION, **body}, separators=(",", ":"))
    limits.JSON.check(len(text))
    return text


def loads(text: str | bytes) -> Descriptor:
    """A saved descriptor of either class. Pickles name this function, so it must keep its name and module."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"a saved descriptor must be JSON text or bytes, but is {checks.brief(text)}")
    limits.JSON.check(len(text))
    try:
        # Given bytes, the parser accepts a byte order mark.
        data = json.loads(text.encode() if isinstance(text, str) else text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the saved descriptor is cut short or is not valid JSON: {error}") from None
    try:
        return _Reader().descriptor(data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load the saved descriptor: {error}") from None


def _write_path(path: Path) -> dict[str, Any]:
    flat = path.coefficients.ravel()
    at = np.flatnonzero(flat)
    return {"indices": path.indices, "shape": path.coefficients.shape, "at": at.tolist(), "values": flat[at].tolist()}


class _Writer:
    """Numbers the users' groups, so that a document defines each once."""

    def __init__(self) -> None:
        self.groups: dict[Any, int] = {}

    def operand(self, operand: Operand) -> dict[str, Any]:
        written: dict[str, Any] = {"segments": operand.segments, **operand.annotations}
        if operand.irreps and hasattr(operand.irreps.group, "definition"):
            written["group"] = self.groups.setdefault(operand.irreps.group, len(self.groups))
        return written

    def product(self, product: SegmentedTensorProduct) -> dict[str, Any]:
        return {
            "subscripts": product.subscripts,
            "operands": [self.operand(operand) for operand in product.operands],
            "paths": [_write_path(path) for path in product.paths],
        }


def _read_group(data: Any) -> Group:
    from stp.descriptors.generated_groups import GeneratedGroup

    return GeneratedGroup.from_definition(*_fields(data, "it", "name", "irreps", "coefficients"))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"a key is repeated among {checks.brief([key for key, _ in pairs])}")
    return found


def _fields(data: Any, what: str, *required: str, optional: tuple[str, ...] = ()) -> list[Any]:
    if not isinstance(data, dict):
        raise ValueError(f"{what} must be an object, but is {checks.brief(data)}")
    if missing := [key for key in required if key not in data]:
        raise ValueError(f"{what} lacks the key {missing[0]!r}")
    if unknown := [key for key in data if key not in required + optional]:
        raise ValueError(f"{what} has the unknown key {checks.brief(unknown[0])}")
    return [data.get(key) for key in required + optional]


def _each(listed: Any, what: str, read: Callable[[Any], Any]) -> list[Any]:
    """Read every item of a list, and say in an error which it was."""
    found = []
    for number, item in enumerate(checks.sequence(listed, f"the list of {what}s")):
        try:
            found.append(read(item))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{what} {number}: {error}") from None
    return found


class _Reader:
    """Counts over the whole document, because a few characters can ask for a large array of zeros."""

    def __init__(self) -> None:
        self.totals = limits.Totals()
        self.groups: list[Group] = []

    def descriptor(self, data: Any) -> Descriptor:
        from stp.polynomial import SegmentedPolynomial

        if not isinstance(data, dict) or "version" not in data:
            raise ValueError(f"expected an object with the key 'version', but found {checks.brief(data)}")
        if (version := checks.integer(data.pop("version"), "the version")) != VERSION:
            raise ValueError(f"its format has version {version}, but this release of stp reads version {VERSION}")
        kind = data.pop("type", None)
        self.groups = _each(data.pop("groups", ()), "group", _read_group)
        if kind == PRODUCT:
            return self.product(data)
        if kind != POLYNOMIAL:
            raise ValueError(f"the type must be {PRODUCT!r} or {POLYNOMIAL!r}, but is {checks.brief(kind)}")
        inputs, outputs, operations = _fields(data, "the polynomial", "inputs", "outputs", "operations")
        return SegmentedPolynomial(
            _each(inputs, "input", self.operand),
            _each(outputs, "output", self.operand),
            _each(operations, "operation", self.operation),
        )

    def operation(self, data: Any) -> tuple[SegmentedTensorProduct, Any, Any]:
        product, inputs, output = _fields(data, "it", "product", "inputs", "output")
        return self.product(product), inputs, output

    def operand(self, data: Any) -> Operand:
        optional = "name", "irreps", "group", "layout"
        segments, name, irreps, group, layout = _fields(data, "it", "segments", optional=optional)
        if (irreps is not None or group is not None) and not isinstance(irreps, str):
            raise ValueError(f"irreps must be text, but are {checks.brief(irreps)}")
        read: Any = irreps if group is None else self.irreps(str(irreps), group)
        return Operand(segments, name, read, layout)

    def irreps(self, text: str, group: Any) -> Any:
        from stp.descriptors.groups import SO3
        from stp.descriptors.irreps import Irreps

        if group == SO3.name:
            return Irreps(text, SO3)
        if type(group) is not int or not 0 <= group < len(self.groups):
            raise ValueError(f"group must be {SO3.name!r} or a position in 'groups', but is {checks.brief(group)}")
        return Irreps(text, self.groups[group])

    def product(self, data: Any) -> SegmentedTensorProduct:
        from stp.descriptor import SegmentedTensorProduct

        subscripts, operands, paths = _fields(data, "the product", "subscripts", "operands", "paths")
        product = SegmentedTensorProduct(subscripts, _each(operands, "operand", self.operand))
        _each(paths, "path", lambda path: self.add_path(product, path))
        return product

    def add_path(self, product: SegmentedTensorProduct, data: Any) -> None:
        indices, shape, at, values = _fields(data, "it", "indices", "shape", "at", "values")
        shape, at, values = (
            checks.shape(shape, "'shape'"),
            checks.sequence(at, "'at'"),
            checks.sequence(values, "'values'"),
        )
        limits.MODES.check(len(shape))
        size = math.prod(shape)
        self.totals += limits.Totals(1, size, len(values))
        if not all(type(n) is int and 0 <= n < size for n in at) or len(set(at)) < len(at):
            raise ValueError(f"'at' must hold distinct positions from 0 to {size - 1}, but is {checks.brief(at)}")
        if len(values) != len(at) or not all(type(value) in (int, float) for value in values):
            raise ValueError(f"'values' must hold {len(at)} numbers, as 'at' does, but is {checks.brief(values)}")
        coefficients = np.zeros(size)
        coefficients[list(at)] = checks.real_array(values, "'values'")
        segments = [checks.integer(index, "a segment's number") for index in checks.sequence(indices, "'indices'")]
        product.add_path(*segments, c=coefficients.reshape(shape))
