"""Run one step of a plan: allocate its outputs and launch it.

A runner takes the step's inputs, the values that its outputs hold so far (or None), the prepared indices and the sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from stp.codegen.emit_runs import SPILL_REGISTERS, emit_spills, spill_programs
from stp.codegen.emit_tiles import emit_tiles
from stp.codegen.matmul import MatmulPlan
from stp.codegen.plan import Kernel, Plan, Target, emit
from stp.codegen.runs import RunKernel
from stp.codegen.tile_kernel import TileKernel
from stp.ir import Shared, Sizes
from stp.runtime.binaries import Request
from stp.runtime.indices import grouped
from stp.runtime.kernels import Launcher
from stp.runtime.matmul import MatmulRunner
from stp.runtime.tracing import allocator, lasting_tensor


class KernelRunner:
    def __init__(self, kernel: RunKernel, source: str, target: Target, device: torch.device, dtype: torch.dtype):
        self.kernel, self.target, self.device, self.dtype = kernel, target, device, dtype
        self.launch = Launcher(source, num_warps=kernel.warps, num_stages=kernel.stages, **_limit(kernel.registers))
        outputs = kernel.program.outputs
        self.shared = [number for number, buffer in enumerate(outputs) if isinstance(buffer.rows, Shared)]
        options = _limit(SPILL_REGISTERS if target.device.ptx else None)
        self.spilled = {number: Launcher(emit_spills(outputs[number].size), **options) for number in kernel.spilled}
        self.geometry = functools.lru_cache(maxsize=16)(self._geometry)

    def __call__(
        self, inputs: Sequence[Tensor], started: Sequence[Tensor | None], indices: Sequence[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        kernel, owner = self.kernel, self.kernel.owner
        programs, counts, rows = self.geometry(sizes)
        outputs = [
            self._output(number, rows[number]) if output is None or number in self.shared else output
            for number, output in enumerate(started)
        ]
        if owner is not None:
            owning = grouped(indices[owner], sizes.batch, sizes.indexed[owner])
            indices = [*indices[:owner], owning, *indices[owner + 1 :]]
        spills, used = counts[2], [indices[index] for index in kernel.indices]
        spilled = {number: self._spill(number, spills) if spills else outputs[number] for number in self.spilled}
        self.launch(programs, [*inputs, *outputs, *self._extras(inputs, used, sizes), *spilled.values(), *used], counts)
        for number, spill in spilled.items() if spills else ():
            self.spilled[number](spill_programs(spill.shape[1], spills), (outputs[number], spill, owning), counts)
        for number in self.shared:
            total, earlier = _summed(outputs[number]), started[number]
            outputs[number] = total if earlier is None else earlier.add_(total.view_as(earlier))
        return outputs

    def bound(self, read: Sequence[int], sizes: Sizes) -> Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]:
        """The same for a kernel that is alone in its plan and does not spill, with all else worked out."""
        (programs, counts, rows), launch, used = self.geometry(sizes), self.launch, self.kernel.indices
        makers, shared = [self._maker(number, count) for number, count in enumerate(rows)], self.shared

        def call(inputs: Sequence[Tensor], indices: Sequence[Tensor]) -> list[Tensor]:
            outputs = [make() for make in makers]
            launch(programs, [*[inputs[n].contiguous() for n in read], *outputs, *[indices[k] for k in used]], counts)
            for number in shared:
                outputs[number] = _summed(outputs[number])
            return outputs

        return call

    def requests(self) -> Iterator[tuple[Launcher, Request]]:
        """Every kernel that a call may launch."""
        program, indices = self.kernel.program, [torch.int32] * len(self.kernel.indices)
        operands = [self.dtype] * (len(program.inputs) + len(program.outputs))
        dtypes = [*operands, *self._extra_dtypes(), *[self.dtype] * len(self.spilled), *indices]
        yield self.launch, self.launch.request(dtypes, 3)
        for launcher in self.spilled.values():
            yield launcher, launcher.request([self.dtype, self.dtype, torch.int32], 3)

    def _extra_dtypes(self) -> Sequence[torch.dtype]:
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

    def _extras(self, inputs: Sequence[Tensor], indices: Sequence[Tensor], sizes: Sizes) -> Sequence[Tensor]:
        return ()

    def _output(self, number: int, rows: int) -> Tensor:
        return self._maker(number, rows)()

    def _spill(self, number: int, runs: int) -> Tensor:
        return self._output(number, runs)

    def _maker(self, number: int, rows: int) -> Callable[[], Tensor]:
        make = self._allocator(rows, self.kernel.program.outputs[number].size, self.dtype)
        return (lambda: make().zero_()) if number in self.kernel.zeroed else make

    def _allocator(self, rows: int, size: int, dtype: torch.dtype) -> Callable[[], Tensor]:
        return allocator(rows, size, dtype, self.device)


def _limit(registers: int | None) -> dict[str, int]:
    return {"maxnreg": registers} if registers else {}


def _summed(parts: Tensor) -> Tensor:
    """A shared output, from its partial sums. Unlike a view, it may be changed in place by the caller."""
    return parts.sum(0) if parts.shape[0] > 1 else parts.squeeze_(0)


class TileRunner(KernelRunner):
    def __init__(self, kernel: TileKernel, target: Target, device: torch.device, dtype: torch.dtype) -> None:
        self.source = emit_tiles(kernel)
        super().__init__(kernel, self.source.kernel, target, device, dtype)
        self.pack = Launcher(self.source.packer)
        self.packed_dtype = getattr(torch, kernel.precision.dtype)
        tables, arithmetic = self.source.tables.values, torch.float64 if kernel.double else torch.float32
        self.offsets = lasting_tensor([*tables["offsets"], 0], torch.int32, device)
        self.coefficients = lasting_tensor([*tables["coefficients"], 0], arithmetic, device)

    def requests(self) -> Iterator[tuple[Launcher, Request]]:
        yield from super().requests()
        inputs, indices = [self.dtype] * len(self.kernel.program.inputs), [torch.int32] * len(self.kernel.indices)
        yield self.pack, self.pack.request([*inputs, *self._extra_dtypes(), *indices], 1)

    def _extra_dtypes(self) -> Sequence[torch.dtype]:
        return self.packed_dtype, torch.float32, self.offsets.dtype, self.coefficients.dtype

    def _extras(self, inputs: Sequence[Tensor], indices: Sequence[Tensor], sizes: Sizes) -> Sequence[Tensor]:
        source, rows = self.source, sizes.rows(self.source.packed)
        packed = self._allocator(rows, source.packed.size, self.packed_dtype)()
        scales = self._allocator(rows, source.scales.size, torch.float32)()
        extras = packed, scales, self.offsets, self.coefficients
        self.pack(-(-rows // source.packer_rows) * source.packer_jobs, [*inputs, *extras, *indices], (rows,))
        return extras


class LibraryRunner:
    def __init__(self, plan: MatmulPlan, device: torch.device, arithmetic: torch.dtype, dtype: torch.dtype) -> None:
        self.run, self.arithmetic, self.dtype = MatmulRunner(plan, device, arithmetic), arithmetic, dtype

    def __call__(
        self, inputs: Sequence[Tensor], started: Sequence[Tensor | None], indices: Sequence[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        matrices = [(x if x.dim() == 2 else x[None]).to(self.arithmetic) for x in inputs]
        results = self.run(matrices, [index[: sizes.batch] for index in indices], sizes)
        return [
            new.to(self.dtype) if earlier is None else earlier.add_(new.view_as(earlier))
            for new, earlier in zip(results, started, strict=True)
        ]

    def bound(self, read: Sequence[int], sizes: Sizes) -> Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]:
        """The same for a step that is alone in its plan, and whose tensors need no converting."""
        run, shared = self.run, [isinstance(buffer.rows, Shared) for buffer in self.run.plan.program.outputs]

        def call(inputs: Sequence[Tensor], indices: Sequence[Tensor]) -> list[Tensor]:
            outputs = run([inputs[n].contiguous() for n in read], indices, sizes)
            return [y.squeeze_(0) if is_shared else y for y, is_shared in zip(outputs, shared, strict=True)]

        return call


def runner(kernel: Kernel, plan: Plan, device: torch.device, dtype: torch.dtype) -> KernelRunner | LibraryRunner:
    if isinstance(kernel, MatmulPlan):
        return LibraryRunner(kernel, device, torch.float64 if plan.double else torch.float32, dtype)
    if isinstance(kernel, TileKernel):
        return TileRunner(kernel, plan.target, device, dtype)
    return KernelRunner(kernel, emit(kernel), plan.target, device, dtype)
