"""Compile every kernel of some plans for GPUs that are not here: `python -m tests.offline DEVICE`.

Triton's interpreter accepts code that its compiler does not, and knows nothing of shared memory.
"""

import sys

import torch
from triton.backends.compiler import GPUTarget

from stp import SphericalHarmonics, descriptors
from stp.codegen import linking
from stp.codegen.device import DEVICES
from stp.codegen.plan import Target
from stp.codegen.planner import plan
from stp.derivatives import vjp
from stp.ir import BATCHED, SHARED, Indexed, Sizes
from stp.lower import lower
from stp.passes import normalize
from stp.runtime.binaries import compile_linked, lay_out, own_files
from stp.runtime.executor import Executor, shape
from stp.runtime.kernels import Launcher
from stp.runtime.runners import KernelRunner

ARCHITECTURES = {
    "a100": GPUTarget("cuda", 80, 32),
    "rtx4090": GPUTarget("cuda", 89, 32),
    "h100": GPUTarget("cuda", 90, 32),
    "b200": GPUTarget("cuda", 100, 32),
    "mi300x": GPUTarget("hip", "gfx942", 64),
}


def compile_request(request, name, most_parts=3):
    target = ARCHITECTURES[name]
    with own_files() as folder:
        parts = linking.cut(request.source, most_parts)
        modules = [(lay_out(request._replace(source=source), target), functions) for source, functions in parts]
        return compile_linked(request, modules, target, folder / "kernel.ttgir")


def compile_plan(program, name, dtype, few_rows=False):
    """The most shared memory that any of the plan's kernels takes, or -1 if it has none."""
    taken = []

    def compile_instead(launcher, programs, tensors, counts):
        request = launcher.request([tensor.dtype for tensor in tensors], len(counts))
        assert request == foreseen[launcher]
        taken.append(compile_request(request, name).metadata.shared)

    Launcher.__call__ = compile_instead
    sizes = Sizes(100, (2, 2))
    inputs = [torch.empty(shape(buffer, sizes), dtype=dtype) for buffer in program.inputs]
    found = plan(program, Target(DEVICES[name], dtype.itemsize, grouped=frozenset({0}), few_rows=few_rows))
    executor = Executor(found, torch.device("cpu"), dtype)
    foreseen = dict(pair for r in executor.runners if isinstance(r, KernelRunner) for pair in r.requests())
    executor.bound(sizes)(inputs, [torch.zeros(100, dtype=torch.int32)] * 2)
    return max(taken, default=-1)


def representative_programs():
    convolution = descriptors.channelwise_tensor_product("128x0e+32x1o", "0e+1o")
    connected = descriptors.fully_connected_tensor_product("32x1o", "0e+1o", "16x0e+128x1o")
    harmonics = SphericalHarmonics([0, 1, 2, 3], normalize=True).compiled.descriptor
    contraction = descriptors.symmetric_contraction("64x0e+64x1o", "64x0e+64x1o", 3)
    small = descriptors.channelwise_tensor_product("64x1o", "1o")
    per_row = descriptors.fully_connected_tensor_product("1x1e+9x2e", "6x1o", "40x2o")  # a short and a long sum
    pairs = descriptors.tensor_product("24x3o", "24x4e", "2x5o", [(0, 0, 0, "u<vw", True)])
    for descriptor, rows, dtype in [
        (pairs, [SHARED, BATCHED, BATCHED, BATCHED], torch.float32),
        (harmonics, [BATCHED, BATCHED], torch.float32),
        (contraction, [Indexed(0), BATCHED, BATCHED], torch.float32),
        (small, [BATCHED, Indexed(1), BATCHED, Indexed(0)], torch.float32),
        (convolution, [BATCHED, Indexed(1), BATCHED, Indexed(0)], torch.float32),
        (connected, [SHARED, BATCHED, BATCHED, BATCHED], torch.float32),
        (connected, [SHARED, BATCHED, BATCHED, BATCHED], torch.float64),
        (per_row, [BATCHED, Indexed(1), BATCHED, Indexed(0)], torch.float32),
        (per_row, [BATCHED] * 4, torch.float64),
        (descriptors.linear("37x1o", "21x1o", layout="ir_mul"), [SHARED, BATCHED, BATCHED], torch.float32),
        (descriptors.linear("1024x0e", "1024x0e"), [SHARED, BATCHED, BATCHED], torch.float32),
        (descriptors.linear("128x0e", "512x0e"), [SHARED, BATCHED, BATCHED], torch.float32),
        (descriptors.linear("64x1o", "64x1o", layout="ir_mul"), [Indexed(0), BATCHED, BATCHED], torch.float32),
    ]:
        program = normalize(lower(descriptor)).with_rows(rows[:-1], rows[-1:])
        for each in (program, vjp(program, range(len(program.inputs)), [0])):
            yield each, dtype, descriptor is small


if __name__ == "__main__":
    print(*(compile_plan(program, sys.argv[1], *settings) for program, *settings in representative_programs()))
