"""Triton source that loads stacked rows and applies the sparse coefficients to them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from stp.codegen.emit_runs import named_buffers
from stp.codegen.runs import Axis, constant_in_run
from stp.codegen.source import Source, address, along, interleaved, load
from stp.codegen.tile_kernel import Coupled, Stacked, TileKernel
from stp.ir import Indexed


class Tables:
    """The offsets and coefficients that differ from one component of a stack to the next."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = {"offsets": [], "coefficients": []}
        self._starts: dict[tuple[str, tuple[float, ...]], int] = {}

    def look_up(self, table: str, values: tuple[float, ...]) -> str:
        if (table, values) not in self._starts:
            self._starts[table, values] = len(self.values[table])
            self.values[table].extend(values)
        return f"tl.load({table} + {self._starts[table, values]} + component)"


class StackEmitter:
    def __init__(self, source: Source, kernel: TileKernel, tables: Tables) -> None:
        self.source, self.kernel, self.tables = source, kernel, tables
        self.dtype = "tl.float64" if kernel.double else "tl.float32"
        self._numbers = itertools.count()
        self._hoisted, self._known = source, dict[str, str]()

    def hoist_here(self) -> None:
        """Make this the place where `hoist` computes values."""
        self._hoisted, self._known = self.source.later(), {}

    def hoist(self, value: str) -> str:
        if value not in self._known:
            self._known[value] = f"constant{next(self._numbers)}"
            self._hoisted.line(f"{self._known[value]} = {value}")
        return self._known[value]

    def point(self, position: str, only: Coupled | None = None, ordered: bool = True) -> None:
        """Find the buffers' rows. Past the run's end they repeat its last one, so that loads need no mask."""
        source, owner = self.source, self.kernel.owner if ordered else None
        source.line(f"row = tl.minimum({position}, last - 1)")
        if owner is not None:
            source.line("row = tl.load(order + row)")
        used = {f"in{access.buffer}" for slot in only or () for access in slot.accesses}
        for name, buffer in named_buffers(self.kernel).items():
            if only is None or name in used:
                size = 0 if constant_in_run(buffer.rows, owner) else buffer.size
                row = f"tl.load(index{buffer.rows.index} + row)" if size and isinstance(buffer.rows, Indexed) else "row"
                source.line(f"{name}_row = {name} + {row}.to(tl.int64) * {size}")

    def couple(self, name: str, operand: Coupled, columns: str, axis: Axis, loops: Sequence[str], rows: int) -> None:
        tiles = self.load_tiles({tile for slot in operand for tile in slot.tiles}, columns, axis, loops, rows)
        for number, slot in enumerate(operand):
            scalars = []
            for scalar in slot.scalars:
                values = scalar.coefficients
                varies = len(set(values)) > 1
                coefficient = self.hoist(self.tables.look_up("coefficients", values)) if varies else repr(values[0])
                factors = (load(self.pointer("in", factor, columns, loops), []) for factor in scalar.factors)
                scalars.append(" * ".join([coefficient, *factors]))
            product = [tiles[tile] for tile in slot.tiles] or [f"tl.full([1, 1], 1, {self.dtype})"]
            product += [] if scalars == ["1.0"] else [f"({' + '.join(scalars)})"]
            self.source.line(f"{name} {'+=' if number else '='} {' * '.join(product)}")

    def load_tiles(
        self, tiles: set[Stacked], columns: str, axis: Axis, loops: Sequence[str], rows: int
    ) -> dict[Stacked, str]:
        masks, vector = within(columns, axis), 4
        widen = ".to(tl.float64)" if self.kernel.double else ""
        names: dict[Stacked, str] = {}
        for tile in sorted(tiles):
            if tile in names:
                continue
            bundle = [tile.shifted(number) for number in range(min(tile.stride, len(tiles) + 1))]
            whole = len(set(tile.offsets)) == 1 < tile.stride and not axis.extent % vector and tiles >= set(bundle)
            # Triton cannot compile a float64 product of an operand that was put together from parts.
            if not whole or self.kernel.double:
                names[tile] = f"tile{next(self._numbers)}"
                self.source.line(f"{names[tile]} = {load(self.pointer('in', tile, columns, loops), masks)}{widen}")
                continue
            names |= {element: f"tile{next(self._numbers)}" for element in bundle}
            index = interleaved(columns, vector, tile.stride)
            parts = (Stacked(tile.buffer, tile.shifted(n * vector).offsets, 1, tile.loops) for n in range(tile.stride))
            values = [load(self.pointer("in", part, index, loops), masks) for part in parts]
            self.source.deinterleave([names[element] for element in bundle], values, [rows, axis.block], vector)
        return names

    def pointer(self, side: str, access: Stacked, columns: str, loops: Sequence[str]) -> str:
        """Offsets are written as multiples of their common step, so that Triton sees how they are aligned."""
        start = min(access.offsets)
        unit = math.gcd(*(offset - start for offset in access.offsets))
        multiples = tuple((offset - start) // (unit or 1) for offset in access.offsets)
        affine = not unit or multiples == tuple(range(len(multiples)))
        component = "component" if affine else self.hoist(self.tables.look_up("offsets", multiples))
        steps = [(component, unit), *zip(loops, access.loops, strict=False), (columns, access.stride)]
        return address(f"{side}{access.buffer}_row", start, steps)


def span(length: int, axis: int) -> str:
    return f"tl.arange(0, {length}){along(axis, 2)}"


def within(name: str, axis: Axis) -> list[str]:
    return [f"({name} < {axis.extent})"] if axis.padded else []
