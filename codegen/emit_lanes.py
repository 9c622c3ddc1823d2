"""Triton source for a lane kernel."""

from __future__ import annotations

from collections.abc import Sequence

from stp.codegen.emit_runs import emit_runs, named_buffers
from stp.codegen.factoring import Sum, axes_of
from stp.codegen.lane_kernel import Bundle, Computed, Group, LaneKernel, Prefetch, Write
from stp.codegen.runs import constant_in_run, next_power_of_two
from stp.codegen.source import Source, address, along, interleaved, join, load, store
from stp.ir import Access, Batched, Indexed

AXIS_NAMES = "uvw"


def emit_lanes(kernel: LaneKernel) -> str:
    def emit_group(source: Source, number: int) -> None:
        _GroupEmitter(source, kernel, kernel.groups[number]).emit()

    # Triton's compile time grows far faster than a function's length, so several groups stay functions of their own.
    return emit_runs(kernel, [group.jobs for group in kernel.groups], emit_group, {}, inline=len(kernel.groups) == 1)


class _GroupEmitter:
    def __init__(self, source: Source, kernel: LaneKernel, group: Group) -> None:
        buffers = named_buffers(kernel)
        self.source, self.kernel, self.group, self.buffers = source, kernel, group, buffers
        self.dtype = "tl.float64" if kernel.double else "tl.float32"
        self.rank = 1 + max(1, len(group.axes))
        self.names: dict[tuple[str, int], dict[Access, str]] = {}
        self.started = {element for write in group.after for element in write.elements} | group.carried
        self.pending: set[Access] = set()
        used = {f"in{bundle[0].buffer}" for stage in group.stages for bundle in stage.loads}
        used |= {f"out{write.target.buffer}" for stage in group.stages for write in stage.writes}
        self.streamed = sorted(used)
        self.gathers = sorted({rows.index for name in used if isinstance(rows := buffers[name].rows, Indexed)})

    def emit(self) -> None:
        source, group = self.source, self.group
        source.line(f"# {group.terms} terms on tiles of {group.tile} (rows x channels)")
        self._axes()
        for bundle in group.before:
            self._load(bundle, [])
        self._scale(written=False)
        for element in sorted(self.started):
            source.line(f"{self._total(element)} = tl.zeros({self._shape(element)}, {self.dtype})")

        # A position gives a row, and that gives the gathered rows. Each link is loaded a step before the next.
        source.line(f"next_row, later_row = {self._row('first', 0)}, {self._row('first', 1)}")
        self._gather()
        for number, prefetch in enumerate(group.prefetches):
            self._choose_lines(f"lines{number}", prefetch)
        with source.block(f"for position in range(first, last, {group.rows}):"):
            for name in self.streamed:
                source.line(f"{name}_row = {self._row_of(name)}")
            source.line(f"next_row, later_row = later_row, {self._row('position', 2)}")
            self._gather()
            for name in sorted({f"out{element.buffer}" for element in group.carried}):
                # Padding edges all point at one row, where atomic adds would queue up.
                moves = f"{name}_row.to(tl.int64) != ({self._row_of(name)}).to(tl.int64)"
                source.line(f"{name}_due = ({moves}) | ({self._positions('position', 1)} >= last)")
            for number, prefetch in enumerate(group.prefetches):
                size = self.buffers[f"in{prefetch.buffer}"].size
                lines = f"in{prefetch.buffer} + next_row.to(tl.int64) * {size} + lines{number}"
                source.line(
                    f'tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [{lines}], tl.int32, False, 1)'
                )
            self._step()
        self._scale(written=True)
        for write in group.after:
            for element in write.elements if group.rows > 1 else ():
                source.line(f"{self._total(element)} = tl.sum({self._total(element)}, 0, keep_dims=True)")
            self._write(write)

    def _scale(self, written: bool) -> None:
        for element, scale in self.group.scales:
            if element.written == written:
                self.source.line(f"{(self._total if written else self._input)(element.access)} *= {scale!r}")

    def _axes(self) -> None:
        below = 1
        for number, axis in reversed(list(enumerate(self.group.axes))):
            name = AXIS_NAMES[number]
            start = ""
            if axis.blocks > 1:
                self.source.line(f"{name}_block = job // {below} % {axis.blocks}")
                start = f"{name}_block * {axis.block} + "
            self.source.line(f"{name} = {start}tl.arange(0, {axis.block}){along(1 + number, self.rank)}")
            below *= axis.blocks

    def _positions(self, position: str, steps: int) -> str:
        return address(position, steps * self.group.rows, [(self._tile_rows(), int(self.group.rows > 1))])

    def _row(self, position: str, steps: int) -> str:
        """The rows that come so many steps after a position. Past the end of the run, they are rows that exist."""
        positions = self._positions(position, steps)
        if self.kernel.owner is None:
            return f"tl.minimum({positions}, last - 1)"
        return load(f"order + ({positions})", [f"({positions} < last)"])

    def _row_of(self, name: str) -> str:
        buffer = self.buffers[name]
        row = f"gathered{buffer.rows.index}" if isinstance(buffer.rows, Indexed) else "next_row"
        return f"{name} + {row}.to(tl.int64) * {buffer.size}"

    def _gather(self) -> None:
        for index in self.gathers:
            self.source.line(f"gathered{index} = tl.load(index{index} + next_row)")

    def _choose_lines(self, name: str, prefetch: Prefetch) -> None:
        """One column for each thread to prefetch, so that a single instruction does them all."""
        axis, count = self.group.axes[0], next_power_of_two(len(prefetch.offsets))
        self.source.line(f"{name} = tl.full([1, {count}], {prefetch.offsets[0]}, tl.int32)")
        for thread, offset in enumerate(prefetch.offsets[1:], 1):
            self.source.line(f"{name} = tl.where(tl.arange(0, {count})[None, :] == {thread}, {offset}, {name})")
        if prefetch.wide:
            start = f" + u_block * {axis.block}" if axis.blocks > 1 else ""
            self.source.line(f"{name} = tl.minimum({name}{start}, {self.buffers[f'in{prefetch.buffer}'].size - 1})")

    def _step(self) -> None:
        source, group = self.source, self.group
        if group.rows > 1:
            source.line(f"live = {self._positions('position', 0)} < last")
        for stage in group.stages:
            source.line()
            for bundle in stage.loads:
                # Rows past the end matter only to sums along the run.
                self._load(bundle, ["live"] if group.rows > 1 and group.after else [])
            for feature in stage.features:
                self._compute(feature)
            for number, total in stage.values:
                source.assign(f"t{number}", total, self._input)
            for element, total in stage.sums:
                self._add(element, total)
            for element in stage.settled:
                self._settle(element)
            for write in stage.writes:
                self._write(write)

    def _compute(self, feature: Computed) -> None:
        name = self._input(feature.element)
        self.source.assign(name, feature.value, self._input)
        if feature.inverse_root:
            # Triton's plain float32 root and division are approximate. The limit is the smallest normal number.
            double = self.kernel.double
            root = f"1 / tl.sqrt({name})" if double else f"tl.div_rn(1.0, tl.sqrt_rn({name}))"
            self.source.line(f"{name} = tl.where({name} < {2.0 ** (-1022 if double else -126)}, 0, {root})")

    def _add(self, element: Access, total: Sum) -> None:
        """Add a stage's share to an output element, or to a part that is yet to be summed across threads."""
        apart = self.group.subtotals and self._held(f"out{element.buffer}")
        direct = all(element.strides) and not apart and not self._masked(element)
        name = self._total(element) if direct else f"part_{self._total(element)}"
        known = self.started if direct else self.pending
        # A sum that would be narrower than its element starts from zeros, which also give constants their type.
        found = axes_of(*(factor for addend in total for factor in addend.factors))
        narrow = element in self.group.steady or not total or not found >= axes_of(element)
        zeros = f"tl.zeros({self._shape(element)}, {self.dtype})" if narrow else ""
        self.source.assign(name, total, self._input, name if element in known else zeros)
        known.add(element)

    def _settle(self, element: Access) -> None:
        if element in self.pending:
            part = f"part_{self._total(element)}"
            for axis, stride in enumerate(element.strides, 1):
                part = part if stride else f"tl.sum({part}, {axis}, keep_dims=True)"
            part = f"tl.where(live, {part}, 0)" if self._masked(element) else part
            self.source.line(f"{self._total(element)} {'+=' if element in self.started else '='} {part}")
            self.pending.remove(element)
            self.started.add(element)

    def _masked(self, element: Access) -> bool:
        return self.group.rows > 1 and element in self.group.steady and self._held(f"out{element.buffer}")

    def _load(self, bundle: Bundle, masks: list[str]) -> None:
        first, count, width = bundle[0], len(bundle), self.group.vector
        buffer, shape = f"in{first.buffer}", self._shape(first)
        names = [self._input(element) for element in bundle]
        widen = ".to(tl.float64)" if self.kernel.double else ""
        if count > 1 and not any(first.strides):
            pointer, masks = self._row_tile(buffer, first, count, masks)
            self.source.split(names, load(pointer, masks) + widen, shape)
            return
        steps, masks = self._steps(first), masks + self._masks(first)
        if count == 1:
            pointer = address(self._base(buffer), first.offset, steps)
            self.source.line(f"{names[0]} = {load(pointer, masks, self._eviction(buffer, first))}{widen}")
            return
        steps[-1] = interleaved(steps[-1][0], width, count), 1
        pointers = [address(self._base(buffer), first.offset + part * width, steps) for part in range(count)]
        self.source.deinterleave(names, [load(pointer, masks) + widen for pointer in pointers], shape, width)

    def _write(self, write: Write) -> None:
        target, count, rows = write.target, len(write.elements), self.group.rows
        buffer, shape = f"out{target.buffer}", self._shape(target)
        values = [self._total(element) for element in write.elements]
        for value in values if not write.folded and (count > 1 or self._held(buffer)) else ():
            self.source.line(f"{value} = tl.broadcast_to({value}, {shape})")
        # A run's sum is written from the tile's first row, so that it need not change threads.
        masks = [] if rows == 1 else [f"({self._tile_rows()} == 0)" if self._held(buffer) else "live"]
        carried = write.elements[0] in self.group.carried
        masks += [f"{buffer}_due"] * carried
        spread = [(f"{name}_block", step) for name, step in zip(AXIS_NAMES, write.spread, strict=False)]
        if not any(target.strides):
            pointer, masks = self._row_tile(buffer, target, count, masks, spread)
            value = join(values, [*shape[:-1], next_power_of_two(count)])
            if write.folded:
                parts, width = [f"part_{value}" for value in values], self.group.vector
                value = self.source.fold(parts, rows, self.group.axes[0].block // width, width)
        elif count == 1:
            pointer = address(self._base(buffer), target.offset, spread + self._steps(target))
            value, masks = values[0], masks + self._masks(target)
        else:
            pointer, masks = self._interleaved_tile(buffer, target, count, masks, spread)
            value = self.source.interleave(values, shape, self.group.vector)
        self.source.line(store(pointer, value, masks, write.atomic, self._eviction(buffer, target)))
        for name in values if carried else ():
            self.source.line(f"{name} = tl.where({buffer}_due, 0, {name})")

    def _interleaved_tile(
        self, buffer: str, first: Access, count: int, masks: list[str], spread: Sequence[tuple[str, int]]
    ) -> tuple[str, list[str]]:
        """Pointers and masks in the order of memory, as stores that fill half a sector take three times as long."""
        axis, width = self.group.axes[-1], self.group.vector
        padded = width * next_power_of_two(count)
        place = f"tl.arange(0, {axis.block // width * padded}){along(self.rank - 1, self.rank)}"
        start = f"{AXIS_NAMES[self.rank - 2]}_block * {axis.block} + " if axis.blocks > 1 else ""
        channel = f"({start}{place} // {padded} * {width})"
        stride, within = first.strides[-1], f"{place} % {padded}"
        steps = [*spread, *self._steps(first)[:-1], (channel, stride), (within, 1)]
        if width > 1:  # a bundle that is only a part of each channel leaves gaps between a thread's channels
            steps.append((f"{within} // {count}", stride - count))
        filled = [f"({within} < {width * count})"] if width * count < padded else []
        return address(self._base(buffer), first.offset, steps), masks + self._masks(first, channel) + filled

    def _row_tile(
        self, buffer: str, first: Access, count: int, masks: list[str], spread: Sequence[tuple[str, int]] = ()
    ) -> tuple[str, list[str]]:
        """Pointers and masks for `count` neighbouring elements that have no channels, along the last axis."""
        padded = next_power_of_two(count)
        column = f"tl.arange(0, {padded}){along(self.rank - 1, self.rank)}"
        masks = masks + [f"({column} < {count})"] * (count < padded)
        return address(self._base(buffer), first.offset, [*spread, (column, 1)]), masks

    def _base(self, buffer: str) -> str:
        if not self._held(buffer):
            return f"{buffer}_row"
        # With a copy for each row of the tile, a held element has the same layout as the rest.
        return buffer if self.group.rows == 1 else f"{buffer} + 0 * {self._tile_rows()}"

    def _steps(self, access: Access) -> list[tuple[str, int]]:
        return list(zip(AXIS_NAMES, access.strides, strict=False))

    def _masks(self, access: Access, last: str = "") -> list[str]:
        """For the axes that are padded. `last` stands in for the last axis."""
        names = [*AXIS_NAMES[: len(access.strides) - 1], last] if last else AXIS_NAMES
        axes = zip(names, self.group.axes, access.strides, strict=False)
        return [f"({name} < {axis.extent})" for name, axis, stride in axes if stride and axis.padded]

    def _eviction(self, buffer: str, access: Access) -> str:
        """What streams by once should not push the gathered rows out of the cache."""
        streams = isinstance(self.buffers[buffer].rows, Batched) and any(access.strides)
        return ', eviction_policy="evict_first"' if streams and self.kernel.owner is not None else ""

    def _tile_rows(self) -> str:
        return f"tl.arange(0, {self.group.rows}){along(0, self.rank)}"

    def _shape(self, access: Access) -> list[int]:
        blocks = [axis.block if stride else 1 for axis, stride in zip(self.group.axes, access.strides, strict=True)]
        return [self.group.rows, *(blocks or [1])]

    def _held(self, buffer: str) -> bool:
        return constant_in_run(self.buffers[buffer].rows, self.kernel.owner)

    def _input(self, element: Access) -> str:
        return self._name("in", element)

    def _total(self, element: Access) -> str:
        return self._name("out", element)

    def _name(self, side: str, element: Access) -> str:
        """Elements are named by buffer and offset, with a mark where one offset is read in several shapes."""
        known = self.names.setdefault((f"{side}{element.buffer}", element.offset), {})
        return known.setdefault(
            element, f"{side}{element.buffer}_{element.offset}" + (f"v{len(known)}" if known else "")
        )
