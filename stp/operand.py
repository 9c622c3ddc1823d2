"""An operand: a flat vector cut into row-major segments that follow one another."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stp import checks, limits

if TYPE_CHECKING:
    from stp.descriptors.irreps import Irreps

Shape = tuple[int, ...]
LAYOUTS = ("mul_ir", "ir_mul")


@dataclass(frozen=True, repr=False)
class Operand:
    """The segments' shapes, and annotations that say what the vector means without changing any result.

    >>> operand = Operand([(1, 4), (3, 2)], name="x")
    >>> operand.size, operand.offsets
    (10, (0, 4))
    """

    segments: tuple[Shape, ...] = ()
    name: str | None = None
    irreps: Irreps | None = None
    layout: str | None = None
    size: int = field(init=False, compare=False)
    offsets: tuple[int, ...] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        listed = checks.sequence(self.segments, "an operand's list of segments")
        limits.SEGMENTS.check(len(listed))
        segments = tuple(checks.shape(shape, "a segment's shape") for shape in listed)
        limits.MODES.check(max(map(len, segments), default=0))
        *offsets, size = itertools.accumulate(map(math.prod, segments), initial=0)
        limits.ELEMENTS.check(size)
        vars(self).update(segments=segments, offsets=tuple(offsets), size=size)
        self._check_annotations()

    def _check_annotations(self) -> None:
        if self.name is not None:
            if not isinstance(self.name, str) or not self.name.isprintable():
                raise ValueError(f"an operand's name must be one line of text, but is {checks.brief(self.name)}")
            limits.NAME.check(len(self.name))
        if self.layout is not None:
            vars(self)["layout"] = checks.choose("a layout", self.layout, LAYOUTS)
        if self.irreps is not None:
            from stp.descriptors.irreps import Irreps  # that package is built on this module

            irreps = vars(self)["irreps"] = Irreps(self.irreps)
            if irreps.dim != self.size:
                owner = self.name or "the operand"
                raise ValueError(f"{owner} has {self.size} elements, but {irreps} needs {irreps.dim}")

    @property
    def meaning(self) -> str:
        """What gives it its size, for messages."""
        return "the descriptor" if self.irreps is None else str(self.irreps)

    @property
    def annotations(self) -> dict[str, str]:
        """Those that are set, as text. The group is named unless it is O(3)."""
        group = self.irreps.group if self.irreps and self.irreps.group.name != "O(3)" else None
        found = {"name": self.name, "irreps": self.irreps, "group": group, "layout": self.layout}
        return {key: str(value) for key, value in found.items() if value is not None}

    def __repr__(self) -> str:
        return f"Operand({self.segments}{''.join(f', {key}={text!r}' for key, text in self.annotations.items())})"

    def __str__(self) -> str:
        runs = [(shape, len(list(run))) for shape, run in itertools.groupby(self.segments)]
        shapes = [f"{count} x {shape}" if count > 1 else str(shape) for shape, count in runs]
        listed = ", ".join(shapes if len(shapes) <= 8 else [*shapes[:8], f"... ({len(self.segments)} in all)"])
        return "  ".join([*self.annotations.values(), f"size {self.size}", f"segments {listed or 'none'}"])
