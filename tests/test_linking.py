import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def compare():
    """Runs in a process of its own, where Triton compiles instead of interpreting."""
    import torch

    from stp import descriptors
    from stp.codegen import linking
    from stp.codegen.device import DEVICES
    from stp.codegen.plan import Target
    from stp.codegen.planner import plan
    from stp.ir import BATCHED
    from stp.lower import lower
    from stp.passes import normalize
    from stp.runtime.executor import Executor
    from tests.offline import compile_request

    descriptor = descriptors.channelwise_tensor_product("128x1o+32x1e+8x2e", "1o")
    program = normalize(lower(descriptor)).with_rows([BATCHED] * 3, [BATCHED])
    (runner,) = Executor(plan(program, Target(DEVICES["h100"], 4)), torch.device("cpu"), torch.float32).runners
    ((_, request),) = runner.requests()
    assert len(linking.cut(request.source, 2)) == 2 < len(runner.kernel.groups)
    whole, linked = (compile_request(request, "h100", parts).asm["sass"] for parts in (1, 2))
    assert whole.count("FFMA") > 50 and linked == whole


def test_a_kernel_compiled_in_parts_has_the_same_machine_code():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", "from tests.test_linking import compare; compare()"]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
