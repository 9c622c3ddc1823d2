"""Run the steps of a plan on one device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from stp.codegen import planner
from stp.codegen.plan import Plan, Target
from stp.ir import BATCHED, Access, Batched, Buffer, Indexed, Program, Shared, Sizes, Term
from stp.passes import normalize
from stp.runtime.indices import pieces
from stp.runtime.kernels import load
from stp.runtime.runners import Action, KernelRunner, Slot, Slots, freeing, making, runner_kind


def shape(buffer: Buffer, sizes: Sizes) -> tuple[int, ...]:
    return (buffer.size,) if isinstance(buffer.rows, Shared) else (sizes.rows(buffer), buffer.size)


def _gathering(sizes: Sequence[int]) -> Program:
    """Copies the rows that an index names, from buffers of these sizes."""
    copies = (Term(Access(n, 0, (1,)), (Access(n, 0, (1,)),), (size,), (((), 1.0),)) for n, size in enumerate(sizes))
    return Program(tuple(Buffer(size, Indexed(0)) for size in sizes), tuple(map(Buffer, sizes)), tuple(copies))


class Executor:
    def __init__(self, plan: Plan, device: torch.device, dtype: torch.dtype, kind: Callable = runner_kind) -> None:
        self.plan, self.device, self.dtype = plan, device, dtype
        self.runners = [kind(step.kernel)(step, plan, device, dtype) for step in plan.steps]
        inputs, outputs = len(plan.program.inputs), len(plan.program.outputs)
        self.read = sorted({number for step in plan.steps for number in step.inputs if number < inputs})
        self.outputs = range(inputs, inputs + outputs)
        self.shared = [number for number in self.outputs if isinstance(plan.buffers[number].rows, Shared)]
        self.batched = {number for number, buffer in enumerate(plan.buffers) if buffer.rows == BATCHED}
        uses = ((n, number) for number, step in enumerate(plan.steps) for n in (*step.inputs, *step.outputs))
        self.last_uses = {n: number for n, number in uses if n in self.batched and n >= inputs + outputs}
        self.bound = functools.lru_cache(maxsize=16)(self.bind)
        self._gather: Executor | None = None

    def load(self) -> None:
        """Get all kernels ready together, which is faster than each at its first launch."""
        kernels = [runner for runner in self.runners if isinstance(runner, KernelRunner)]
        load(request for runner in kernels for request in runner.requests())

    def bind(self, sizes: Sizes) -> Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]:
        """A function of the inputs and indices, for these numbers of rows."""
        read, outputs, shared, filled = self.read, self.outputs, self.shared, set[Slot](self.read)
        if piece := self.plan.piece_of(sizes):
            actions: list[Action] = [lambda slots: self._run_in_pieces(slots, sizes, piece)]
            filled.update(number for step in self.plan.steps for number in step.outputs)
        else:
            actions = self._actions(range(len(self.runners)) if sizes.batch else (), filled, sizes)
        actions += [self._zeros(number, sizes) for number in outputs if number not in filled]

        def call(inputs: Sequence[Tensor], indices: Sequence[Tensor]) -> list[Tensor]:
            slots: Slots = {number: inputs[number].contiguous() for number in read}
            for number, index in enumerate(indices):
                slots[~number] = index
            for action in actions:
                action(slots)
            for number in shared:
                if slots[number].dim() == 2:
                    slots[number].squeeze_(0)  # unlike a view, this may be changed in place by the caller
            return [slots[number] for number in outputs]

        return call

    def _actions(self, steps: Iterable[int], filled: set[Slot], sizes: Sizes) -> list[Action]:
        """Those of these steps, whose outputs are added to the slots that are `filled`."""
        actions: list[Action] = []
        for number in steps:
            step = self.plan.steps[number]
            # No step writes scratch space whose terms all cancel.
            actions += [self._zeros(n, sizes) for n in step.inputs if n not in filled]
            counts = sizes if isinstance(step.over, Batched) else Sizes(sizes.rows(Buffer(0, step.over)))
            actions += self.runners[number].actions(filled, counts)
            filled.update(step.inputs, step.outputs)
            if spent := [n for n, last in self.last_uses.items() if last == number < len(self.runners) - 1]:
                actions.append(freeing(spent))
        return actions

    def _run(self, steps: Iterable[int], slots: Slots, sizes: Sizes, room: Slots) -> None:
        actions = self._actions(steps, set(slots), sizes)
        slots |= room
        for action in actions:
            action(slots)

    def _run_in_pieces(self, slots: Slots, sizes: Sizes, piece: int) -> None:
        """Steps over the batch run once a piece. Their batched outputs are put together, and their others add up."""
        steps = dict(enumerate(self.plan.steps))
        repeated = [number for number, step in steps.items() if step.over == BATCHED]
        before = []
        for number, step in steps.items():
            if number not in repeated and slots.keys() >= {*step.inputs}:
                self._run([number], slots, sizes, {})
                before.append(number)
        batched, buffers = self.batched, self.plan.buffers
        read = sorted(batched & {n for number in repeated for n in steps[number].inputs if n in slots})
        joined = batched & {n for number in repeated for n in steps[number].outputs if n in self.outputs}
        slots |= {n: torch.empty(shape(buffers[n], sizes), dtype=self.dtype, device=self.device) for n in joined}
        indices = {~number: slots[~number] for number in range(len(sizes.indexed))}
        for rows, count, local_indices in pieces([*indices.values()], sizes.batch, piece):
            local = {slot: x for slot, x in slots.items() if slot not in batched}
            local.update(zip(indices, local_indices, strict=True))
            local.update(zip(read, self._take([slots[number] for number in read], rows), strict=True))
            room: Slots = {n: slots[n][rows] for n in joined if isinstance(rows, slice)}
            self._run(repeated, local, Sizes(count, sizes.indexed), room)
            slots |= {n: local[n] for n in range(len(buffers)) if n in local and n not in batched}
            for number in joined:
                if local[number] is not room.get(number):
                    slots[number][rows] = local[number]
        for number in sorted(steps.keys() - {*before, *repeated}):
            # This step has waited for later ones, and must not store over what they wrote.
            written = {n: slots.pop(n) for n in steps[number].outputs if n in slots}
            self._run([number], slots, sizes, {})
            for n, x in written.items():
                slots[n] += x.view_as(slots[n])

    def _take(self, tensors: Sequence[Tensor], rows: slice | Tensor) -> list[Tensor]:
        if isinstance(rows, slice) or not tensors:
            return [x[rows] for x in tensors]
        # Torch starts a block for each row, which made a convolution in pieces 7% slower.
        if self._gather is None:
            target = Target(self.plan.target.device, self.plan.target.itemsize, "lane")
            program = normalize(_gathering([x.shape[1] for x in tensors]))
            self._gather = Executor(planner.plan(program, target), self.device, self.dtype)
        return self._gather.bound(Sizes(len(rows), (len(tensors[0]),)))(tensors, [rows.int()])

    def _zeros(self, number: int, sizes: Sizes) -> Action:
        size = shape(self.plan.buffers[number], sizes)
        return making(number, functools.partial(torch.zeros, size, dtype=self.dtype, device=self.device))
