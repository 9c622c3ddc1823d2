import os
import subprocess
import sys
from pathlib import Path

import pytest

from stp.codegen.device import DEVICES

pytest.importorskip("triton")


@pytest.mark.parametrize("name", ["a100", "rtx4090", "h100", "b200", "mi300x"])
def test_kernels_compile_within_the_device_s_shared_memory(name):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.offline", name]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    taken = list(map(int, done.stdout.split()))
    assert 0 < max(taken) <= DEVICES[name].shared_memory
    assert taken.count(-1) <= 2  # only the float64 product may be left to the library
