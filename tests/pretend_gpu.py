"""A CUDA driver that runs nothing, so that Triton compiles, loads and launches for an H100 on any machine."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import triton
from triton.backends.nvidia import driver

from stp.codegen.device import DEVICES
from stp.runtime import binaries, compiled, routine

SOURCE = """
int launches;
int cuLaunchKernelEx() { launches++; return 0; }
int cuModuleLoadData(long *module) { *module = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 227 * 1024; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
"""


class Driver(driver.CudaDriver):
    def __init__(self):
        super().__init__()
        self.get_current_device = self.get_current_stream = lambda *_: 0
        self.get_device_capability = lambda _: (9, 0)


def build(folder):
    users = "".join(Path(driver.__file__).with_suffix(suffix).read_text() for suffix in (".c", ".py"))
    called, defined = (set(re.findall(r"\b(cu[A-Z]\w+)\(", text)) for text in (users, SOURCE))
    source = SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in called - defined)
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def install(folder):
    """Treat tensors on the CPU as those of a GPU. Returns the count of launches."""
    library = ctypes.CDLL(f"{folder}/libcuda.so.1", ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    with binaries.own_files():
        triton.runtime.driver.set_active(Driver())
    routine.limits, compiled.TRITON_DEVICES = lambda *_: DEVICES["h100"], ("cpu",)
    return ctypes.c_int.in_dll(library, "launches")
