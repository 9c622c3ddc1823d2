"""Turn one step of a plan into actions: allocate its outputs and launch it.

A call's tensors lie in slots: a plan's buffers under their numbers, and index `k` under `~k`. All that depends only on
the numbers of rows is worked out when the actions are made, as a small call spends longer on the host than in kernels.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterator, Sequence

import torch
from torch import Tensor

from stp.codegen.emit_runs import SPILL_REGISTERS, emit_spills, spill_programs
from stp.codegen.emit_tiles import emit_tiles
from stp.codegen.matmul import MatmulPlan
from stp.codegen.plan import Kernel, Plan, Step
from stp.codegen.runs import RunKernel
from stp.codegen.tile_kernel import TileKernel
from stp.ir import Shared, Sizes
from stp.runtime.binaries import Request
from stp.runtime.indices import grouped
from stp.runtime.kernels import Launcher
from stp.runtime.matmul import MatmulRunner
from stp.runtime.tracing import allocator, lasting_tensor

Slot = int | str  # a name is for a tensor that only one step needs
Slots = dict[Slot, Tensor]
Action = Callable[[Slots], None]


def making(slot: Slot, make: Callable[[], Tensor], zeroed: bool = False) -> Action:
    """A tensor that is in the slot already is room that was set aside for it."""

    def action(slots: Slots) -> None:
        if slot not in slots:
            slots[slot] = make()
        if zeroed:
            slots[slot].zero_()

    return action


def _launching(launch: Launcher, programs: int, arguments: Sequence[Slot], counts: Sequence[int]) -> Action:
    return lambda slots: launch(programs, [slots[slot] for slot in arguments], counts)


def _summing(parts: Slot, slot: Slot, started: bool) -> Action:
    """A shared output, from its partial sums. Unlike a view, it may be changed in place by the caller."""

    def action(slots: Slots) -> None:
        found = slots.pop(parts)
        total = found.sum(0) if found.shape[0] > 1 else found.squeeze_(0)
        slots[slot] = slots[slot].add_(total.view_as(slots[slot])) if started else total

    return action


def freeing(names: Sequence[Slot]) -> Action:
    def action(slots: Slots) -> None:
        for name in names:
            del slots[name]

    return action


class KernelRunner:
    extras: Sequence[Slot] = ()  # the kernel's arguments after its outputs

    def __init__(self, step: Step, plan: Plan, device: torch.device, dtype: torch.dtype) -> None:
        kernel = step.kernel
        assert isinstance(kernel, RunKernel)
        self.step, self.kernel, self.target, self.device, self.dtype = step, kernel, plan.target, device, dtype
        options = {"num_warps": kernel.warps, "num_stages": kernel.stages, **_limit(kernel.registers)}
        self.launch = Launcher(self._source(), **options)
        outputs = kernel.program.outputs
        self.shared = [number for number, buffer in enumerate(outputs) if isinstance(buffer.rows, Shared)]
        options = _limit(SPILL_REGISTERS if plan.target.device.ptx else None)
        self.spilled = {number: Launcher(emit_spills(outputs[number].size), **options) for number in kernel.spilled}
        self.zeroed = kernel.zeroed
        self.outputs = [f"parts{n}" if n in self.shared else slot for n, slot in enumerate(step.outputs)]
        # Of a piece's indices, only the first is grouped.
        self.groups = kernel.owner is not None and (kernel.owner not in plan.target.grouped or plan.piece is not None)
        self.indices = ["owner" if self.groups and index == kernel.owner else ~index for index in kernel.indices]

    def actions(self, started: Container[Slot], sizes: Sizes) -> Iterator[Action]:
        """`started` are the slots that hold a value by then, to which the step adds."""
        (programs, counts, rows), owner = self._geometry(sizes), self.kernel.owner
        for number, slot in enumerate(self.outputs):
            if slot not in started:
                yield self._output(slot, number, rows[number])
        if self.groups and owner is not None:
            yield lambda slots: slots.update({"owner": self._grouped(slots[~owner], sizes.batch, sizes.indexed[owner])})
        spills = {number: f"spill{number}" for number in self.spilled} if counts[2] else {}
        for number, slot in spills.items():
            yield self._spill(slot, number, counts[2])
        yield from self._preparations(sizes)
        spilled = [spills.get(number, self.outputs[number]) for number in self.spilled]
        arguments = [*self.step.inputs, *self.outputs, *self.extras, *spilled, *self.indices]
        yield _launching(self.launch, programs, arguments, counts)
        for number, slot in spills.items():
            owning, size = self.indices[self.kernel.indices.index(owner)], self.kernel.program.outputs[number].size
            arguments = [self.outputs[number], slot, owning]
            yield _launching(self.spilled[number], spill_programs(size, counts[2]), arguments, counts)
        if spills or self.extras:
            yield freeing([*spills.values(), *self.extras])
        for number in self.shared:
            yield _summing(self.outputs[number], self.step.outputs[number], self.step.outputs[number] in started)

    def requests(self) -> Iterator[tuple[Launcher, Request]]:
        """Every kernel that a call may launch."""
        program, indices = self.kernel.program, [torch.int32] * len(self.kernel.indices)
        operands = [self.dtype] * (len(program.inputs) + len(program.outputs))
        dtypes = [*operands, *self._extra_dtypes(), *[self.dtype] * len(self.spilled), *indices]
        yield self.launch, self.launch.request(dtypes, 3)
        for launcher in self.spilled.values():
            yield launcher, launcher.request([self.dtype, self.dtype, torch.int32], 3)

    def _source(self) -> str:
        return self.step.source()

    def _extra_dtypes(self) -> Sequence[torch.dtype]:
        return ()

    def _preparations(self, sizes: Sizes) -> Sequence[Action]:
        """Those that fill the slots of `extras`."""
        return ()

    def _geometry(self, sizes: Sizes) -> tuple[int, tuple[int, int, int], list[int]]:
        """The number of programs, the kernel's three counts, and the rows of each output as the kernel sees it."""
        kernel, length = self.kernel, self.kernel.run_length(sizes, self.target.device)
        runs, spills = -(-sizes.batch // length), 0
        if kernel.owner is not None:
            spills = runs if runs > 1 else 0
            runs = spills + sizes.indexed[kernel.owner]
        rows = [runs if isinstance(buffer.rows, Shared) else sizes.rows(buffer) for buffer in kernel.program.outputs]
        return runs * kernel.jobs, (sizes.batch, length, spills), rows

    def _grouped(self, index: Tensor, batch: int, rows: int) -> Tensor:
        return grouped(index, batch, rows)

    def _output(self, slot: Slot, number: int, rows: int) -> Action:
        make = self._allocator(rows, self.kernel.program.outputs[number].size, self.dtype)
        return making(slot, make, number in self.zeroed)

    def _spill(self, slot: Slot, number: int, runs: int) -> Action:
        return self._output(slot, number, runs)

    def _allocator(self, rows: int, size: int, dtype: torch.dtype) -> Callable[[], Tensor]:
        return allocator(rows, size, dtype, self.device)


def _limit(registers: int | None) -> dict[str, int]:
    return {"maxnreg": registers} if registers else {}


class TileRunner(KernelRunner):
    extras = "packed", "scales", "offsets", "coefficients"

    def __init__(self, step: Step, plan: Plan, device: torch.device, dtype: torch.dtype) -> None:
        kernel = step.kernel
        assert isinstance(kernel, TileKernel)
        self.source = emit_tiles(kernel)
        super().__init__(step, plan, device, dtype)
        self.pack = Launcher(self.source.packer)
        self.packed_dtype = getattr(torch, kernel.precision.dtype)
        tables, arithmetic = self.source.tables.values, torch.float64 if kernel.double else torch.float32
        self.tables: Slots = {
            "offsets": lasting_tensor([*tables["offsets"], 0], torch.int32, device),
            "coefficients": lasting_tensor([*tables["coefficients"], 0], arithmetic, device),
        }

    def requests(self) -> Iterator[tuple[Launcher, Request]]:
        yield from super().requests()
        inputs, indices = [self.dtype] * len(self.kernel.program.inputs), [torch.int32] * len(self.kernel.indices)
        yield self.pack, self.pack.request([*inputs, *self._extra_dtypes(), *indices], 1)

    def _source(self) -> str:
        return self.source.kernel

    def _extra_dtypes(self) -> Sequence[torch.dtype]:
        return self.packed_dtype, torch.float32, *(table.dtype for table in self.tables.values())

    def _preparations(self, sizes: Sizes) -> Sequence[Action]:
        source, rows = self.source, sizes.rows(self.source.packed)
        programs = -(-rows // source.packer_rows) * source.packer_jobs
        return (
            making("packed", self._allocator(rows, source.packed.size, self.packed_dtype)),
            making("scales", self._allocator(rows, source.scales.size, torch.float32)),
            operator.methodcaller("update", self.tables),
            _launching(self.pack, programs, [*self.step.inputs, *self.extras, *self.indices], (rows,)),
        )


class LibraryRunner:
    def __init__(self, step: Step, plan: Plan, device: torch.device, dtype: torch.dtype) -> None:
        assert isinstance(step.kernel, MatmulPlan)
        self.step, self.arithmetic, self.dtype = step, torch.float64 if plan.double else torch.float32, dtype
        self.run, self.grouped = self._runner(step.kernel, device), plan.target.grouped

    def actions(self, started: Container[Slot], sizes: Sizes) -> Iterator[Action]:
        step, run, converts = self.step, self.run, self.arithmetic != self.dtype
        adds = [slot in started for slot in step.outputs]

        def action(slots: Slots) -> None:
            inputs = [slots[n].to(self.arithmetic) if converts else slots[n] for n in step.inputs]
            indices = [slots[~k][: sizes.batch] if self.grouped else slots[~k] for k in range(len(sizes.indexed))]
            for slot, added, new in zip(step.outputs, adds, run(inputs, indices, sizes), strict=True):
                if added:
                    slots[slot].add_(new.view_as(slots[slot]))
                else:
                    slots[slot] = new.to(self.dtype) if converts else new

        yield action

    def _runner(self, plan: MatmulPlan, device: torch.device) -> Callable[..., list[Tensor]]:
        return MatmulRunner(plan, device, self.arithmetic)


Runner = KernelRunner | LibraryRunner


def runner_kind(kernel: Kernel) -> type[Runner]:
    if isinstance(kernel, MatmulPlan):
        return LibraryRunner
    return TileRunner if isinstance(kernel, TileKernel) else KernelRunner
