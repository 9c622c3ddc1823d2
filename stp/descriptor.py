"""The segmented tensor product, and how one is built."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stp import checks, limits, transforms
from stp.limits import Totals
from stp.operand import Operand, Shape
from stp.path import Path
from stp.serialization import Serializable
from stp.subscripts import Subscripts


class SegmentedTensorProduct(Serializable):
    """For every path, `output[segment] += einsum(coefficients, input segments...)`. The last operand is the output.

    The `add_` methods edit the descriptor, and change nothing if they fail. All others return a new one.

    >>> d = SegmentedTensorProduct.from_subscripts("uv,iu,iv")
    >>> d.add_path(None, d.add_segment(1, (3, 32)), d.add_segment(2, (3, 16)), c=1.0)
    0
    >>> d
    <SegmentedTensorProduct 'uv,iu,iv': sizes (512, 96, 48), 1 path>
    """

    def __init__(self, subscripts: str, operands: Sequence[Operand] | None = None, paths: Iterable[Path] = ()) -> None:
        self._subscripts = Subscripts(subscripts)
        count = len(self._subscripts.operands)
        given = (Operand(),) * count if operands is None else checks.sequence(operands, "the list of operands")
        if len(given) != count or not all(isinstance(operand, Operand) for operand in given):
            raise ValueError(f"{self.subscripts!r} needs {count} of type Operand, but got {checks.brief(given)}")
        for number, operand in enumerate(given):
            for shape in operand.segments:
                self._check_rank(number, shape)
        # Lists make additions cheap. The immutable views of them are brought up to date when they are read.
        self._segments = [list(operand.segments) for operand in given]
        self._sizes = [operand.size for operand in given]
        self._paths: list[Path] = []
        self._operands_view: tuple[Operand, ...] = given
        self._paths_view: tuple[Path, ...] = ()
        self._totals = Totals(segments=sum(map(len, self._segments)))
        self._frozen = False
        for path in paths:
            self.add_path(*path.indices, c=path.coefficients)

    @classmethod
    def from_subscripts(cls, subscripts: str) -> SegmentedTensorProduct:
        """A product with no segments and no paths yet."""
        return cls(subscripts)

    @property
    def subscripts(self) -> Subscripts:
        return self._subscripts

    @property
    def operands(self) -> tuple[Operand, ...]:
        # An operand that has grown keeps its name, but its irreps no longer describe it.
        self._operands_view = tuple(
            view if len(view.segments) == len(segments) else Operand(tuple(segments), view.name)
            for view, segments in zip(self._operands_view, self._segments, strict=True)
        )
        return self._operands_view

    @property
    def paths(self) -> tuple[Path, ...]:
        if len(self._paths_view) != len(self._paths):
            self._paths_view = tuple(self._paths)
        return self._paths_view

    @property
    def totals(self) -> Totals:
        """How many paths, coefficients, non-zero coefficients and segments there are."""
        return self._totals

    def extents(self, path: Path) -> dict[str, int]:
        """The extent of every mode along one of the paths."""
        shapes = [segments[index] for segments, index in zip(self._segments, path.indices, strict=True)]
        return self._bind([*shapes, path.coefficients.shape], {})

    def operand_number(self, operand: int) -> int:
        return checks.position(operand, len(self._segments), "the operand's number")

    def add_segment(self, operand: int, shape: Sequence[int]) -> int:
        """Append a segment to an operand, and return its number."""
        return self.add_segments(operand, [shape])[0]

    def add_segments(self, operand: int, shapes: Iterable[Sequence[int]]) -> list[int]:
        """Append segments to an operand, and return their numbers."""
        operand = self.operand_number(operand)
        listed = checks.sequence(shapes, f"the list of segments of operand {operand}")
        first, totals = len(self._segments[operand]), self._totals + Totals(segments=len(listed))
        self._grow({operand: [checks.shape(shape, f"a segment's shape in operand {operand}") for shape in listed]})
        self._totals = totals
        return list(range(first, first + len(listed)))

    def add_path(self, *segments: int | None, c: ArrayLike = 1.0, dims: Mapping[str, int] | None = None) -> int:
        """Add a path through one segment of each operand, with coefficients `c`, and return its number.

        `None` adds a segment, whose shape follows from the other segments, from `c`, and from `dims`.
        """
        if len(segments) != len(self._segments):
            raise ValueError(
                f"a path of {self.subscripts!r} needs {len(self._segments)} segments, but got {len(segments)}"
            )
        array = checks.real_array(c, "c")
        self._check_rank(len(segments), checks.shape(array.shape, "the shape of c"))
        limits.COEFFICIENTS.check(self._totals.coefficients + array.size)
        array = np.array(array, dtype=np.float64, order="C")
        array.flags.writeable = False
        if not np.isfinite(array).all():
            raise ValueError(f"coefficients must be finite, but c holds {array[~np.isfinite(array)][0]}")
        new = [operand for operand, index in enumerate(segments) if index is None]
        totals = self._totals + Totals(1, array.size, int(np.count_nonzero(array)), len(new))

        indices, shapes = [], []
        for operand, (index, listed) in enumerate(zip(segments, self._segments, strict=True)):
            what = f"the segment's number in operand {operand}"
            indices.append(len(listed) if index is None else checks.position(index, len(listed), what))
            shapes.append(None if index is None else listed[indices[-1]])
        extents = self._bind([*shapes, array.shape], self._checked_dims(dims))
        self._grow({operand: [self._implied_shape(operand, extents)] for operand in new})
        self._paths.append(Path(tuple(indices), array))
        self._totals = totals
        return len(self._paths) - 1

    def annotate(
        self, operand: int, *, name: str | None = None, irreps: Any = None, layout: str | None = None
    ) -> SegmentedTensorProduct:
        """Say what an operand means. Annotations that are not given stay as they were."""
        operand = self.operand_number(operand)
        given: dict[str, Any] = {"name": name, "irreps": irreps, "layout": layout}
        operands = list(self.operands)
        operands[operand] = replace(operands[operand], **{k: value for k, value in given.items() if value is not None})
        annotated = self.copy()
        annotated._operands_view = tuple(operands)
        return annotated

    def copy(self) -> SegmentedTensorProduct:
        """An equal product that can be edited on its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _frozen=False)
        twin._segments = [list(segments) for segments in self._segments]
        twin._sizes, twin._paths = list(self._sizes), list(self._paths)
        return twin

    __copy__ = copy

    def frozen(self) -> SegmentedTensorProduct:
        """An equal product that refuses edits."""
        if self._frozen:
            return self
        twin = self.copy()
        twin._frozen = True
        return twin

    normalize_paths_for_operand = transforms.normalize_paths_for_operand
    scale = __mul__ = __rmul__ = transforms.scale
    flatten_modes = transforms.flatten_modes
    flatten_coefficient_modes = transforms.flatten_coefficient_modes
    squeeze_modes = transforms.squeeze_modes
    split_mode = transforms.split_mode
    merge_modes = transforms.merge_modes
    rename_modes = transforms.rename_modes
    canonicalize_modes = transforms.canonicalize_modes
    permute_operands = transforms.permute_operands
    sort_paths = transforms.sort_paths
    merge_paths = transforms.merge_paths
    drop_zero_paths = transforms.drop_zero_paths

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SegmentedTensorProduct):
            return NotImplemented
        return (self.subscripts, self.operands, self.paths) == (other.subscripts, other.operands, other.paths)

    def __repr__(self) -> str:
        paths = f"{len(self._paths)} path{'s' * (len(self._paths) != 1)}"
        return f"<SegmentedTensorProduct {self.subscripts!r}: sizes {tuple(self._sizes)}, {paths}>"

    def __str__(self) -> str:
        lines = [f"SegmentedTensorProduct {self.subscripts}"]
        for number, (modes, operand) in enumerate(zip(self.subscripts.operands, self.operands, strict=True)):
            lines.append(f"  operand {number} [{modes}]  {operand}")
        shown = 20
        lines += [f"  path {path}" for path in self._paths[:shown]]
        if len(self._paths) > shown:
            lines.append(f"  ... ({len(self._paths)} paths in all)")
        return "\n".join(lines)

    def _grow(self, additions: Mapping[int, Sequence[Shape]]) -> None:
        """Append segments to several operands: all of them, or none."""
        if self._frozen:
            raise ValueError("this product is frozen, as those in a polynomial are; edit its copy() instead")
        sizes = list(self._sizes)
        for operand, shapes in additions.items():
            for shape in shapes:
                self._check_rank(operand, shape)
            sizes[operand] += sum(map(math.prod, shapes))
            limits.ELEMENTS.check(sizes[operand])
        for operand, shapes in additions.items():
            self._segments[operand].extend(shapes)
        self._sizes = sizes

    def _check_rank(self, group: int, shape: Shape) -> None:
        modes = self.subscripts.groups[group]
        if len(shape) != len(modes):
            raise ValueError(
                f"{self.subscripts.owner(group)} of {self.subscripts!r} must have one extent for each mode in "
                f"{modes!r}, but the shape is {checks.brief(shape)}"
            )

    def _checked_dims(self, dims: Mapping[str, int] | None) -> dict[str, int]:
        if dims is None:
            return {}
        if not isinstance(dims, Mapping):
            raise TypeError(f"dims must map modes to extents, as in {{'u': 32}}, but is {checks.brief(dims)}")
        return {mode: checks.extent(dims[mode], f"dims[{mode!r}]") for mode in self.subscripts.known(dims)}

    def _bind(self, shapes: Sequence[Shape | None], dims: Mapping[str, int]) -> dict[str, int]:
        """The extents that `dims` and the shapes of the segments and coefficients agree on."""
        extents, groups = dict(dims), self.subscripts.groups
        for group, shape in enumerate(shapes):
            for mode, extent in zip(groups[group], shape or (), strict=False):
                if extents.setdefault(mode, extent) != extent:
                    first = next(n for n, known in enumerate(shapes) if known and mode in groups[n])
                    raise ValueError(
                        f"mode {mode!r} of {self.subscripts!r} has extent {extents[mode]} in "
                        f"{'dims' if mode in dims else self.subscripts.owner(first)}, but {extent} in "
                        f"{self.subscripts.owner(group)}, of shape {shape}"
                    )
        return extents

    def _implied_shape(self, operand: int, extents: Mapping[str, int]) -> Shape:
        modes = self.subscripts.operands[operand]
        if missing := [mode for mode in modes if mode not in extents]:
            raise ValueError(
                f"the new segment of operand {operand} needs the extent of mode {missing[0]!r}: "
                f"pass dims={{{missing[0]!r}: ...}}"
            )
        return tuple(extents[mode] for mode in modes)
