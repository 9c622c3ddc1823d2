"""Run the steps of a plan on one device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from stp.codegen import planner
from stp.codegen.lane_kernel import LaneKernel
from stp.codegen.matmul import MatmulPlan
from stp.codegen.plan import Plan, Target
from stp.ir import BATCHED, Access, Batched, Buffer, Indexed, Program, Shared, Sizes, Term
from stp.passes import normalize
from stp.runtime.indices import pieces
from stp.runtime.kernels import load
from stp.runtime.runners import KernelRunner, runner


def shape(buffer: Buffer, sizes: Sizes) -> tuple[int, ...]:
    return (buffer.size,) if isinstance(buffer.rows, Shared) else (sizes.rows(buffer), buffer.size)


def _is_one_call(plan: Plan) -> bool:
    """Whether one step writes all outputs, and leaves nothing to convert, to group or to spill."""
    if len(plan.steps) != 1 or len(plan.steps[0].outputs) != len(plan.program.outputs):
        return False
    if isinstance(kernel := plan.steps[0].kernel, MatmulPlan):
        return plan.double == (plan.target.itemsize == 8) and not plan.target.grouped
    if not isinstance(kernel, LaneKernel):
        return False
    complete = kernel.program.outputs == plan.program.outputs and not kernel.spilled
    return complete and kernel.owner in (None, *plan.target.grouped)


def _gathering(sizes: Sequence[int]) -> Program:
    """Copies the rows that an index names, from buffers of these sizes."""
    copies = (Term(Access(n, 0, (1,)), (Access(n, 0, (1,)),), (size,), (((), 1.0),)) for n, size in enumerate(sizes))
    return Program(tuple(Buffer(size, Indexed(0)) for size in sizes), tuple(map(Buffer, sizes)), tuple(copies))


class Executor:
    def __init__(self, plan: Plan, device: torch.device, dtype: torch.dtype, runner: Callable = runner) -> None:
        self.plan, self.device, self.dtype = plan, device, dtype
        self.runners = [runner(step.kernel, plan, device, dtype) for step in plan.steps]
        self.outputs = range(len(plan.program.inputs), len(plan.program.inputs) + len(plan.program.outputs))
        self.is_one_call = _is_one_call(plan)
        self._gather: Executor | None = None

    def load(self) -> None:
        """Get all kernels ready together, which is faster than each at its first launch."""
        kernels = [runner for runner in self.runners if isinstance(runner, KernelRunner)]
        load(request for runner in kernels for request in runner.requests())

    def bound(self, sizes: Sizes) -> Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]:
        """A function of the inputs and indices. Small calls spend longer on the host than in their one kernel."""
        if self.is_one_call and sizes.batch:
            return self.runners[0].bound(self.plan.steps[0].inputs, sizes)
        return functools.partial(self, sizes=sizes)

    def __call__(self, inputs: Sequence[Tensor], indices: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        buffers = dict(enumerate(map(Tensor.contiguous, inputs)))
        if piece := self.plan.piece_of(sizes):
            self._run_in_pieces(buffers, indices, sizes, piece)
        elif sizes.batch:
            self._run(range(len(self.runners)), buffers, indices, sizes)
        return [self._output(buffers.get(number), self.plan.buffers[number], sizes) for number in self.outputs]

    def _run(self, steps: Iterable[int], buffers: dict[int, Tensor], indices: Sequence[Tensor], sizes: Sizes) -> None:
        for number in steps:
            step = self.plan.steps[number]
            counts = sizes if isinstance(step.over, Batched) else Sizes(sizes.rows(Buffer(0, step.over)))
            # No step writes scratch space whose terms all cancel.
            inputs = [
                buffers[n] if n in buffers else self._output(None, self.plan.buffers[n], sizes) for n in step.inputs
            ]
            started = [buffers.get(n) for n in step.outputs]
            buffers.update(zip(step.outputs, self.runners[number](inputs, started, indices, counts), strict=True))

    def _run_in_pieces(self, buffers: dict[int, Tensor], indices: Sequence[Tensor], sizes: Sizes, piece: int) -> None:
        """Steps over the batch run once a piece. Their batched outputs are put together, and their others add up."""
        steps = dict(enumerate(self.plan.steps))
        repeated = [number for number, step in steps.items() if step.over == BATCHED]
        before = [n for n, step in steps.items() if n not in repeated and buffers.keys() >= {*step.inputs}]
        self._run(before, buffers, indices, sizes)
        batched = {number for number, buffer in enumerate(self.plan.buffers) if buffer.rows == BATCHED}
        read = sorted(batched & buffers.keys() & {n for number in repeated for n in steps[number].inputs})
        for rows, count, local_indices in pieces(indices, sizes.batch, piece):
            local = {number: x for number, x in buffers.items() if number not in batched}
            local.update(zip(read, self._take([buffers[number] for number in read], rows), strict=True))
            self._run(repeated, local, local_indices, Sizes(count, sizes.indexed))
            buffers |= {number: x for number, x in local.items() if number not in batched}
            for number in batched & local.keys() & {*self.outputs}:
                if number not in buffers:
                    buffers[number] = local[number].new_empty(sizes.batch, local[number].shape[1])
                buffers[number][rows] = local[number]
        for number in sorted(steps.keys() - {*before, *repeated}):
            # This step has waited for later ones, and must not store over what they wrote.
            written = {n: buffers.pop(n) for n in steps[number].outputs if n in buffers}
            self._run([number], buffers, indices, sizes)
            for n, x in written.items():
                buffers[n] += x.view_as(buffers[n])

    def _take(self, tensors: Sequence[Tensor], rows: slice | Tensor) -> list[Tensor]:
        if isinstance(rows, slice) or not tensors:
            return [x[rows] for x in tensors]
        # Torch starts a block for each row, which made a convolution in pieces 7% slower.
        if self._gather is None:
            target = Target(self.plan.target.device, self.plan.target.itemsize, "lane")
            program = normalize(_gathering([x.shape[1] for x in tensors]))
            self._gather = Executor(planner.plan(program, target), self.device, self.dtype)
        return self._gather(tensors, [rows.int()], Sizes(len(rows), (len(tensors[0]),)))

    def _output(self, tensor: Tensor | None, buffer: Buffer, sizes: Sizes) -> Tensor:
        if tensor is None:
            return torch.zeros(shape(buffer, sizes), dtype=self.dtype, device=self.device)
        # Unlike a view, this may be changed in place by the caller.
        return tensor.squeeze_(0) if isinstance(buffer.rows, Shared) and tensor.dim() == 2 else tensor
