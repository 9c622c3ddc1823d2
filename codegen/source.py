"""What the emitters share: building text, addresses, masks, and moving bundles of elements."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from stp.codegen.factoring import Factor, Sum, Value
from stp.codegen.runs import next_power_of_two
from stp.ir import Access

ADDENDS_A_LINE = 6


class Source:
    def __init__(self) -> None:
        self._lines: list[str | Source] = []
        self._indent = ""

    def __str__(self) -> str:
        return "".join(f"{line}\n" if isinstance(line, str) else str(line) for line in self._lines)

    def later(self) -> Source:
        """A place for lines that belong here but are known only later, such as those hoisted out of a loop."""
        place = Source()
        place._indent = self._indent
        self._lines.append(place)
        return place

    def line(self, text: str = "") -> None:
        self._lines.append(self._indent + text if text else "")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    @contextlib.contextmanager
    def function(
        self, name: str, parameters: Sequence[str], counts: Sequence[str] = (), inline: bool = True
    ) -> Iterator[None]:
        """A Triton function. Its `counts` change from call to call, so Triton must not specialise on them."""
        if not self._lines:
            self.line("import triton")
            self.line("import triton.language as tl")
        self.line()
        self.line()
        self.line(
            f"@triton.jit(do_not_specialize={list(counts)})"
            if counts
            else "@triton.jit"
            if inline
            else "@triton.jit(noinline=True)"
        )
        with self.block(f"def {name}({', '.join([*parameters, *(f'{count}: tl.int32' for count in counts)])}):"):
            yield

    def assign(self, name: str, total: Sum, element: Callable[[Access], str], start: str = "") -> None:
        """`name = start + total`. Constants stay inline: Triton rounds one that is assigned to float32."""

        def text(factor: Factor) -> str:
            if isinstance(factor, Access):
                return element(factor)
            return f"t{factor.number}" if isinstance(factor, Value) else repr(float(factor))

        for first in range(0, len(total) or 1, ADDENDS_A_LINE):
            line = start
            for sign, factors in total[first : first + ADDENDS_A_LINE]:
                product = " * ".join(map(text, factors)) or "1.0"
                line += f" {'+' if sign > 0 else '-'} {product}" if line else product if sign > 0 else f"-{product}"
            self.line(f"{name} = {line}")
            start = name

    def split(self, names: Sequence[str], tile: str, shape: Sequence[int]) -> None:
        """Name the slices of a tile along its last axis, which is padded to a power of two."""

        def halve(value: str, slices: Sequence[int]) -> None:
            halves = slices[::2], slices[1::2]
            targets = [
                "_" if half[0] >= len(names) else names[half[0]] if len(half) == 1 else f"{names[half[0]]}_{len(half)}s"
                for half in halves
            ]
            self.line(f"{', '.join(targets)} = tl.split({value})")
            for target, half in zip(targets, halves, strict=True):
                if len(half) > 1 and half[0] < len(names):
                    halve(target, half)

        padded = next_power_of_two(len(names))
        halve(f"{tile}.reshape({[*shape, *[2] * (padded.bit_length() - 1)]})", range(padded))

    def deinterleave(self, names: Sequence[str], vectors: Sequence[str], shape: Sequence[int], width: int) -> None:
        """Name the elements of a bundle that was loaded through `interleaved`. No number leaves its thread."""
        numbers = [f"{names[0]}_n{number}" for number in range(len(names) * width)]
        for part, vector in enumerate(vectors):
            self.split(numbers[part * width : (part + 1) * width], vector, [*shape[:-1], shape[-1] // width])
        for element, name in enumerate(names):
            self.line(f"{name} = {join(numbers[element :: len(names)], shape)}")

    def fold(self, values: Sequence[str], rows: int, threads: int, width: int) -> str:
        """The sum of each value across a row's threads, side by side. Half the threads take each half of the values,
        and so on, which needs two shuffles a value where separate sums need five."""
        padded = next_power_of_two(len(values))
        for value in values if width > 1 else ():
            self.line(f"{value} = tl.sum({value}.reshape({[rows, threads, width]}), 2)")
        for level in range(padded.bit_length() - 1):
            shape, half = [rows, 1 << level, 2, threads >> level + 1], padded >> level + 1
            for number, value in enumerate(values[:half]):
                pair = [f"tl.sum({v}.reshape({shape}), 2, keep_dims=True)" for v in values[number : 2 * half : half]]
                self.line(f"{value} = tl.where(tl.arange(0, 2){along(2, 4)} == 0, {pair[0]}, {pair[-1]})")
        return f"tl.sum({values[0]}.reshape({[rows, padded, threads // padded]}), 2)"

    def interleave(self, elements: Sequence[str], shape: Sequence[int], width: int) -> str:
        """The elements of a bundle as one tile, where each thread's `width` channels are in the order of memory."""
        numbers = [
            f"{element}_n{channel}" if width > 1 else element for channel in range(width) for element in elements
        ]
        for first, element in enumerate(elements) if width > 1 else ():
            self.split(numbers[first :: len(elements)], element, [*shape[:-1], shape[-1] // width])
        return join(numbers, [*shape[:-1], shape[-1] * next_power_of_two(len(elements))])


def interleaved(channel: str, width: int, count: int) -> str:
    """Where a thread's first vector is, when its `width` channels of `count` elements fill `count` vectors."""
    return f"({channel} // {width} * {width * count} + {channel} % {width})"


def join(names: Sequence[str], shape: Sequence[int]) -> str:
    """Values of one shape side by side along a new last axis, padded to a power of two, in the given shape."""

    def pair(slices: Sequence[int]) -> str:
        if len(slices) == 1:
            return names[min(slices[0], len(names) - 1)]
        return f"tl.join({pair(slices[::2])}, {pair(slices[1::2])})"

    return f"{pair(range(next_power_of_two(len(names))))}.reshape({list(shape)})"


def along(axis: int, rank: int) -> str:
    """The subscript that turns a vector into this axis of a tile."""
    return f"[{', '.join(':' if n == axis else 'None' for n in range(rank))}]"


def address(base: str, offset: int, steps: Iterable[tuple[str, int]]) -> str:
    scaled = (name if stride == 1 else f"{name} * {stride}" for name, stride in steps if stride)
    return " + ".join([base, *scaled, *([str(offset)] if offset else [])])


def load(pointer: str, masks: Sequence[str], options: str = "") -> str:
    return f"tl.load({pointer}{_mask(masks)}{', other=0' if masks else ''}{options})"


def store(pointer: str, value: str, masks: Sequence[str], atomic: bool, options: str = "") -> str:
    if atomic:
        return f'tl.atomic_add({pointer}, {value}{_mask(masks)}, sem="relaxed")'
    return f"tl.store({pointer}, {value}{_mask(masks)}{options})"


def _mask(masks: Sequence[str]) -> str:
    return f", mask={' & '.join(masks)}" if masks else ""
