"""A program as a few of torch's functional ops, which Inductor fuses and compiles.

A term with a matrix is a chain of products of two tensors. The other terms, of which there may be thousands, become
constant tables of what to multiply and add, so their number does not reach the graph.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stp.codegen.matmul import MatmulPlan
from stp.codegen.planner import has_matrices
from stp.codegen.splitting import in_one_list, radial_splits, staged
from stp.ir import Access, Buffer, Indexed, Program, Shared, Sizes, Term
from stp.passes import flatten
from stp.runtime.runners import LibraryRunner

ROW, MODES = "Z", string.ascii_letters  # subscripts
TYPICAL_ROWS = 1024  # for choosing an order of products


class Factor(NamedTuple):
    tensor: Tensor
    modes: str


class Part(NamedTuple):
    """Values of shape [rows, *columns.shape], which are to be added to these columns of an output."""

    values: Tensor
    columns: NDArray[np.int64]


class AtenRunner:
    def __init__(self, program: Program, device: torch.device, dtype: torch.dtype) -> None:
        self.program, self.like = program, torch.empty(0, dtype=dtype, device=device)

    def __call__(self, inputs: Sequence[Tensor], indices: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        buffers, terms = in_one_list(self.program)
        stages = staged(terms, radial_splits(terms, buffers), buffers)
        tracer = _Tracer(buffers, [index.long() for index in indices], sizes, self.like)
        for number, x in enumerate(inputs):
            tracer.read(number, x if x.dim() == 2 else x[None])
        for terms in stages:
            tracer.add(terms)
        return [tracer.total(len(inputs) + number) for number in range(len(self.program.outputs))]


class TracedLibraryRunner(LibraryRunner):
    def _runner(self, plan: MatmulPlan, device: torch.device) -> AtenRunner:
        return AtenRunner(plan.program, device, self.arithmetic)


class _Tracer:
    """Inputs, outputs and scratch space count in one list of buffers, as in `staged`."""

    def __init__(self, buffers: Sequence[Buffer], indices: Sequence[Tensor], sizes: Sizes, like: Tensor) -> None:
        self.buffers, self.indices, self.sizes, self.like = buffers, indices, sizes, like
        self.values: dict[int, Tensor] = {}
        self.parts: dict[int, list[Part]] = defaultdict(list)

    def constant(self, values: Any) -> Tensor:
        array = np.asarray(values)
        dtype = self.like.dtype if array.dtype.kind == "f" else None
        # From an array, the graph would copy it to the device in every call.
        return torch.tensor(array.tolist(), dtype=dtype, device=self.like.device)

    def read(self, number: int, stored: Tensor) -> None:
        """Add an input's features to its columns, all those at once that need only earlier ones."""
        buffer, depths = self.buffers[number], [0] * self.buffers[number].size
        for feature in buffer.features:
            depths.append(1 + max((depths[column] for _, columns in feature.value for column in columns), default=0))
        known, places = stored, {column: column for column in range(buffer.size)}
        for depth in range(1, max(depths, default=0) + 1):
            level = {c: buffer.feature(Access(number, c, ())) for c, found in enumerate(depths) if found == depth}
            sums = _padded([feature.value for feature in level.values()], (0.0, ()))
            degree = max(1, *(len(columns) for monomials in sums for _, columns in monomials))
            # The column after the known ones holds a one, which fills monomials of a lower degree.
            table = np.array([[[*map(places.get, c), *[len(places)] * (degree - len(c))] for _, c in s] for s in sums])
            source = torch.nn.functional.pad(known, (0, 1), value=1)
            factors = (source[:, self.constant(table[..., position])] for position in range(degree))
            value = _product([self.constant([[float(scale) for scale, _ in s] for s in sums]), *factors]).sum(2)
            if any(roots := [feature.inverse_root for feature in level.values()]):
                root = torch.where(value < torch.finfo(value.dtype).tiny, 0, value.rsqrt())
                value = torch.where(self.constant(roots), root, value)
            known = _stored(torch.cat([known, value], 1))
            places |= {column: place for place, column in enumerate(level, len(places))}
        self.values[number] = known[:, self.constant([*map(places.get, sorted(places))])] if buffer.features else known

    def add(self, terms: Sequence[Term]) -> None:
        for number in sorted({factor.buffer for term in terms for factor in term.factors} - self.values.keys()):
            self.values[number] = self.total(number)
        scalars: list[Term] = []
        for term in terms:
            if has_matrices(Program((), (), (term,))):
                self._contract(term)
            else:
                scalars += flatten(term, range(term.rank, len(term.extents)))
        self._tabulate(scalars)

    def total(self, number: int) -> Tensor:
        """An output: each column gathers what its parts have for it, and then the rows go to theirs."""
        buffer, parts = self.buffers[number], self.parts[number]
        if not parts:
            return self.like.new_zeros(self.sizes.rows(buffer), buffer.size)
        rows = 1 if isinstance(buffer.rows, Shared) else self.sizes.batch
        columns = np.concatenate([part.columns.ravel() for part in parts])
        total = torch.cat([part.values.flatten(1).expand(rows, -1) for part in parts], 1)
        if not np.array_equal(columns, np.arange(buffer.size)):
            sources: list[list[int]] = [[] for _ in range(buffer.size)]
            for place, column in enumerate(columns.tolist()):
                sources[column].append(place)
            total = _stored(torch.cat([total, total.new_zeros(rows, 1)], 1))
            total = total[:, self.constant(_padded(sources, len(columns)))].sum(2)
        if isinstance(buffer.rows, Indexed):
            zeros = total.new_zeros(self.sizes.rows(buffer), buffer.size)
            return zeros.index_add(0, self.indices[buffer.rows.index], total)
        return total.contiguous()

    def _contract(self, term: Term) -> None:
        """Multiply the cheapest pair of factors, until one is left."""
        extents = dict(zip(MODES, term.extents, strict=False)) | {ROW: TYPICAL_ROWS}
        factors = [Factor(self.constant(term.dense_coefficients()), MODES[: term.rank])]
        for access in term.factors:
            tensor = self._of_batch(access.buffer, self._view(access, term.extents))
            shared = isinstance(self.buffers[access.buffer].rows, Shared)
            factors.append(Factor(tensor[0] if shared else tensor, self._modes(access)))
        wanted = self._modes(term.output)
        for mode in sorted({*MODES[: len(term.extents)], ROW} - {mode for f in factors for mode in f.modes}):
            factors.append(Factor(self.like.new_ones(self.sizes.batch if mode == ROW else extents[mode]), mode))
        while len(factors) > 1:
            pair = min(
                itertools.combinations(range(len(factors)), 2),
                key=lambda pair: math.prod(
                    extents[mode] for mode in {*factors[pair[0]].modes, *factors[pair[1]].modes}
                ),
            )
            right, left = factors.pop(pair[1]), factors.pop(pair[0])
            factors.append(_multiplied(left, right, wanted + "".join(factor.modes for factor in factors)))
        values = torch.einsum(f"{factors[0].modes}->{wanted}", factors[0].tensor)
        columns = term.output.positions(term.extents).ravel()
        self.parts[term.output.buffer].append(Part(values.reshape(-1, len(columns)), columns))

    def _modes(self, access: Access) -> str:
        modes = "".join(mode for mode, stride in zip(MODES, access.strides, strict=False) if stride)
        return modes if isinstance(self.buffers[access.buffer].rows, Shared) else ROW + modes

    def _view(self, access: Access, extents: Sequence[int]) -> Tensor:
        """The elements of an access for each row of its buffer, with an axis for each mode that it has."""
        modes, value = [mode for mode, stride in enumerate(access.strides) if stride], self.values[access.buffer]
        positions = access.positions(extents).reshape([extents[mode] for mode in modes])
        order = np.argsort([-access.strides[mode] for mode in modes]).tolist()
        if not modes or np.any(np.diff(positions.transpose(order).ravel()) != 1):
            return value[:, self.constant(positions)]
        block = value[:, access.offset : access.offset + positions.size].unflatten(1, positions.transpose(order).shape)
        return block.permute(0, *(1 + order.index(axis) for axis in range(len(modes))))

    def _of_batch(self, number: int, tensor: Tensor) -> Tensor:
        rows = self.buffers[number].rows
        return tensor[self.indices[rows.index]] if isinstance(rows, Indexed) else tensor

    def _tabulate(self, terms: Sequence[Term]) -> None:
        """Terms with one coefficient each. Those of one kind differ only in the slots that they read and write."""
        slots: dict[Any, dict[Access, int]] = defaultdict(dict)
        kinds: dict[Any, dict[Access, list[tuple[float, list[int]]]]] = defaultdict(lambda: defaultdict(list))
        for term in terms:
            output, *tables = ((a.buffer, tuple(map(bool, a.strides)), term.extents) for a in term.accesses)
            read = [slots[t].setdefault(a, len(slots[t])) for t, a in zip(tables, term.factors, strict=True)]
            kinds[output, *tables][term.output].append((float(term.coefficients[0][1]), read))
        # Channels lie side by side in these, whatever the layout, so that the sums run on vectors.
        laid_out = {
            table: _stored(self.values[table[0]][:, self.constant([a.positions(table[2]) for a in accesses])])
            for table, accesses in slots.items()
        }
        for ((number, present, extents), *tables), by_output in kinds.items():
            for outputs in _by_length(by_output):
                sums = _padded([by_output[output] for output in outputs], (0.0, by_output[outputs[0]][0][1]))
                scales = np.array([[scale for scale, _ in s] for s in sums])
                factors = [self.constant(scales.reshape(1, *scales.shape, *[1] * len(extents)))]
                for position, table in enumerate(tables):
                    chosen = self.constant([[read[position] for _, read in s] for s in sums])
                    factors.append(self._of_batch(table[0], laid_out[table][:, chosen]))
                summed = [2, *(3 + mode for mode, has in enumerate(present) if not has)]
                summed += [0] if isinstance(self.buffers[number].rows, Shared) else []
                values = _product(factors).expand(self.sizes.batch, -1, -1, *extents).sum(summed, keepdim=True)
                self.parts[number].append(Part(values, np.stack([output.positions(extents) for output in outputs])))


def _multiplied(left: Factor, right: Factor, needed: str) -> Factor:
    modes = "".join(sorted({*left.modes, *right.modes}))
    kept = "".join(mode for mode in modes if mode in needed)
    summed = {*left.modes} & {*right.modes} - {*kept}
    # A library multiplies one large pair of matrices fastest, and Inductor many small pairs, which it need not gather.
    if summed and summed == {*left.modes} & {*right.modes} and {*left.modes} > summed < {*right.modes}:
        return Factor(torch.einsum(f"{left.modes},{right.modes}->{kept}", left.tensor, right.tensor), kept)
    product = _product(
        tensor.permute([own.index(m) for m in modes if m in own])[
            tuple(slice(None) if m in own else None for m in modes)
        ]
        for tensor, own in (left, right)
    )
    return Factor(torch.einsum(f"{modes}->{kept}", product), kept)


def _product(factors: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.mul, factors)


def _stored(tensor: Tensor) -> Tensor:
    """Make Inductor write a tensor to memory, instead of computing it again for each use."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


def _padded[Item](lists: Sequence[Sequence[Item]], filler: Item) -> list[list[Item]]:
    length = max(1, *map(len, lists))
    return [[*items, *[filler] * (length - len(items))] for items in lists]


def _by_length(sums: dict[Access, list[Any]]) -> Iterator[list[Access]]:
    """Outputs whose sums are within a factor of three in length, which bounds the padding."""
    outputs = sorted(sums, key=lambda output: len(sums[output]))
    while outputs:
        alike = [output for output in outputs if 3 * len(sums[output]) >= len(sums[outputs[-1]])]
        del outputs[-len(alike) :]
        yield alike
