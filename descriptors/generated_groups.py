"""A user's group: named irreps and their generators. It is plain data, so it is saved whole and compared by content."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stp import checks, limits
from stp.descriptors.groups import O3, SO3, Group, Label
from stp.descriptors.invariants import ROUNDING, Array, Generators, invariants, is_invariant

IRREPS = limits.Limit("irreps in a group", 256)
GENERATORS = limits.Limit("generators of one kind", 64)
COMPONENTS = limits.Limit("components in an irrep of a generated group", 32)

# In a block, digits and an x would be read as a multiplicity.
_NAME = re.compile(r"(?![0-9]+x)[a-z0-9_'-]{1,32}", re.IGNORECASE | re.ASCII)


class GeneratedGroup(Group):
    """See `Group.from_generators`. Irreps are numbered and sorted in the order given."""

    def __init__(self, name: str, algebra: Any, discrete: Any, coefficients: Any) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable() or name in (O3.name, SO3.name):
            raise ValueError(f"a group's name must be one line of text, not O(3) or SO(3), got {checks.brief(name)}")
        limits.NAME.check(len(name))
        table = _generators(_mapping(algebra, "algebra"), _mapping(discrete, "discrete"))
        self.name, self.example = name, list(table)[-1]
        self._names, self._generators = list(table), list(table.values())
        self._numbers = {own.lower(): number for number, own in enumerate(table)}
        self._endomorphisms = [_endomorphisms(*item) for item in table.items()]
        _check_distinct(table)
        self._projections: dict[tuple[int, ...], Array] = {}
        given = [self._take(*item) for item in _mapping(coefficients, "coefficients").items()]
        irreps = [[own, found.algebra.tolist(), found.discrete.tolist()] for own, found in table.items()]
        self._text = json.dumps({"name": name, "irreps": irreps, "coefficients": sorted(given)})

    @property
    def definition(self) -> dict[str, Any]:
        """Lists, text and numbers, from which `from_definition` makes an equal group."""
        return json.loads(self._text)

    @staticmethod
    def from_definition(name: Any, irreps: Any, coefficients: Any) -> GeneratedGroup:
        """Pickles name this function, so it must keep its name and module."""
        irreps, coefficients = checks.sequence(irreps, "'irreps'"), checks.sequence(coefficients, "'coefficients'")
        for item in irreps:
            if not isinstance(item, list | tuple) or len(item) != 3 or not isinstance(item[0], str):
                raise ValueError(f"each of 'irreps' must be [name, algebra, discrete], got {checks.brief(item)}")
        for item in coefficients:
            names = item[0] if isinstance(item, list | tuple) and len(item) == 2 else None
            if not isinstance(names, list | tuple) or not all(isinstance(own, str) for own in names):
                raise ValueError(f"each of 'coefficients' must be [three names, arrays], got {checks.brief(item)}")
        algebra = {own: matrices for own, matrices, _ in irreps}
        discrete = {own: matrices for own, _, matrices in irreps}
        given = {tuple(names): arrays for names, arrays in coefficients}
        if (len(algebra), len(given)) != (len(irreps), len(coefficients)):
            raise ValueError("an irrep or a triple of irreps is listed twice")
        return GeneratedGroup(name, algebra, discrete, given)

    def find(self, name: str) -> Label | None:
        return (self._numbers[name], self) if name in self._numbers else None

    def name_of(self, ir: Label) -> str:
        return self._names[ir[0]]

    def dim(self, ir: Label) -> int:
        return self.generators(ir).dim

    def generators(self, ir: Label) -> Generators:
        return self._generators[ir[0]]

    def candidates(self, first: Label, second: Label) -> Iterable[Label]:
        most = self.dim(first) * self.dim(second)
        return ((number, self) for number, own in enumerate(self._generators) if own.dim <= most)

    def copies(self, first: Label, second: Label, third: Label) -> int:
        return len(self.projections(first, second, third))

    def projections(self, first: Label, second: Label, third: Label) -> Array:
        key = first[0], second[0], third[0]
        if key not in self._projections:
            axes = [self._generators[number] for number in key]
            try:
                self._projections[key] = _frozen(invariants(axes, self.endomorphisms(third)))
            except ValueError as error:
                names = tuple(self._names[number] for number in key)
                raise ValueError(f"{self} must be given the coefficients of {names}: {error}") from None
        return self._projections[key]

    def endomorphisms(self, ir: Label) -> Array:
        return self._endomorphisms[ir[0]]

    def _take(self, names: Any, given: Any) -> list[Any]:
        """Check and keep the user's coefficients for one triple. Returns their part of the definition."""
        what = f"the coefficients of {checks.brief(names)}"
        if not isinstance(names, tuple) or len(names) != 3 or not all(own in self._names for own in names):
            raise ValueError(f"{what}: the key must be three of the irreps {checks.brief(self._names)}")
        key = tuple(map(self._names.index, names))
        axes = [self._generators[number] for number in key]
        shape, arrays = tuple(own.dim for own in axes), _finite(given, what)
        if arrays.size and (arrays.shape[-3:] != shape or arrays.ndim > 4):
            raise ValueError(f"{what} must be an array of shape {shape} or a list of them, got shape {arrays.shape}")
        arrays = arrays.reshape(-1, *shape)
        norms = np.sqrt((arrays**2).sum((1, 2, 3), keepdims=True))
        if not norms.all() or not is_invariant(arrays / norms, axes):
            raise ValueError(f"{what} must be invariant under the generators, and not zero")
        rows = (arrays / norms).transpose(0, 3, 1, 2).reshape(-1, shape[0] * shape[1])
        if len(rows) > rows.shape[1] or not _near(shape[2] * rows @ rows.T, np.eye(len(rows))):
            raise ValueError(f"{what} must project on orthogonal copies of {names[2]}")
        self._projections[key] = _frozen(arrays / norms)
        return [list(names), arrays.tolist()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GeneratedGroup) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return GeneratedGroup.from_definition, tuple(self.definition.values())


def _mapping(given: Any, what: str) -> Mapping[Any, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dictionary, got {checks.brief(given)}")
    return given or {}


def _generators(algebra: Mapping[str, Any], discrete: Mapping[str, Any]) -> dict[str, Generators]:
    names = list(algebra or discrete)
    IRREPS.check(len(names))
    if not names:
        raise ValueError("a group needs at least one irrep, in algebra or in discrete")
    if algebra and discrete and (odd := algebra.keys() ^ discrete.keys()):
        raise ValueError(f"algebra and discrete must name the same irreps, but only one has {checks.brief(odd)}")
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                "an irrep's name must be 1 to 32 letters, digits and _ ' -, and must not start like '2x', "
                f"got {checks.brief(name)}"
            )
    if len({name.lower() for name in names}) < len(names):
        raise ValueError(f"the irreps' names must differ in more than letter case, got {checks.brief(names)}")
    table = {name: _irrep(name, algebra.get(name, ()), discrete.get(name, ())) for name in names}
    counts = {name: tuple(map(len, own)) for name, own in table.items()}
    for name, count in counts.items():
        if count != (first := counts[names[0]]):
            raise ValueError(f"{name} has {count} algebra and discrete generators, but {names[0]} has {first}")
    return table


def _irrep(name: str, *given: Any) -> Generators:
    what = f"the generators of {name}"
    stacks = [_finite(matrices, what) for matrices in given]
    shapes = [stack.shape for stack in stacks if stack.size]
    dim = shapes[0][-1] if shapes and shapes[0] else 0
    if not dim or any(shape[1:] != (dim, dim) for shape in shapes):
        raise ValueError(f"{what} must be lists of square matrices of one size, got shapes {shapes}")
    COMPONENTS.check(dim)
    algebra, discrete = (_frozen(stack.reshape(-1, dim, dim)) for stack in stacks)
    GENERATORS.check(max(len(algebra), len(discrete)))
    if not _near(algebra, -algebra.swapaxes(1, 2)):
        raise ValueError(f"{what} in algebra must be antisymmetric, to float64's precision")
    if not _near(discrete @ discrete.swapaxes(1, 2), np.eye(dim)):
        raise ValueError(f"{what} in discrete must be orthogonal, to float64's precision")
    return Generators(algebra, discrete)


def _endomorphisms(name: str, own: Generators) -> Array:
    """Of a real irrep, all but the identity are antisymmetric: another symmetric one's eigenspaces would split it."""
    found = invariants([own, own]) * own.dim**0.5
    if not _near((found + found.swapaxes(1, 2))[1:], 0.0):
        raise ValueError(f"{name} must be irreducible over the reals, but the generators keep a subspace of it")
    found[0] = np.eye(own.dim)
    return _frozen(found)


def _check_distinct(table: Mapping[str, Generators]) -> None:
    """Two names for one irrep would hide the linear maps between them. Only those of equal traces can be one."""
    names = list(table)
    traces = np.array(
        [[own.dim, *(own.algebra**2).sum((1, 2)), *own.discrete.trace(axis1=1, axis2=2)] for own in table.values()]
    )
    for a, b in np.argwhere(np.triu(np.isclose(traces[:, None], traces).all(-1), 1)):
        if len(invariants([table[names[a]], table[names[b]]])):
            raise ValueError(f"the irreps must be distinct, but {names[a]} and {names[b]} are equivalent")


def _finite(given: Any, what: str) -> Array:
    array = checks.real_array(given, what).astype(np.float64) + 0.0  # so that -0.0 makes no other group
    if not np.isfinite(array).all():
        raise ValueError(f"{what} must be finite, got {checks.brief(given)}")
    return array


def _near(found: Array, expected: Array | float) -> bool:
    return np.allclose(found, expected, rtol=0, atol=ROUNDING)


def _frozen(array: Array) -> Array:
    array.setflags(write=False)
    return array
