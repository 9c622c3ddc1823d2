"""Make first calls in new processes, and print what each did: `python -m tests.first_calls FOLDER PROCESSES [WAY]`.

Without a GPU, the folder holds a pretended driver, and there are no numbers to check.
"""

import json
import multiprocessing
import os
import signal
import sys

import torch
import triton

import stp
from stp.runtime import binaries, progress, routine
from tests import pretend_gpu


def first_call(folder, way):
    gpu, plans, compiled = torch.cuda.is_available(), [], []
    launches = None if gpu else pretend_gpu.install(folder)
    plan, routine.plan = routine.plan, lambda *arguments: plans.append(1) or plan(*arguments)
    triton.knobs.compilation.listener = lambda **_: compiled.append(1)
    progress.QUIET_SECONDS = 0.01 if way == "slow" else 1000
    if way == "killed":
        replace = os.replace

        def die_while_writing_a_binary(source, target):
            if compiled and str(target).endswith(".entry"):
                os.truncate(source, os.path.getsize(source) // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            replace(source, target)

        os.replace = die_while_writing_a_binary

    descriptor = stp.descriptors.channelwise_tensor_product("8x1o", "1o")
    inputs = [torch.randn(5, size, device="cuda" if gpu else "cpu") for size in (24, 24, 3)]
    if way == "unaligned":
        inputs[1] = torch.cat([inputs[1].flatten()[:1], inputs[1].flatten()])[1:].view(5, 24)
    output = stp.compile(descriptor)(*inputs)
    if gpu:
        expected = torch.from_numpy(stp.evaluate(descriptor, *(x.cpu().double().numpy() for x in inputs)))
        right = bool(expected.abs().max() > 0.1) and torch.allclose(output.cpu().double(), expected, atol=1e-5)
    else:
        right = launches.value == 1
    sizes = [len(binary.kernel) for binary in binaries._loaded.values()]
    report = {"right": right, "plans": len(plans), "compiled": len(compiled), "sizes": sizes}
    os.write(1, f"{json.dumps(report)}\n".encode())


if __name__ == "__main__":
    folder, count, way = *sys.argv[1:3], "".join(sys.argv[3:])
    processes = [
        multiprocessing.get_context("fork").Process(target=first_call, args=(folder, way)) for _ in range(int(count))
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
