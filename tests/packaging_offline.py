"""AOTInductor's work on a GPU's kernels, as far as it goes without one: `python -m tests.packaging_offline`."""

import ast
import contextlib
import json
import types
from unittest import mock

import torch
import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from triton.compiler import ASTSource

import stp
from stp.codegen.device import DEVICES
from stp.runtime.binaries import OPTIONS
from tests.force_field import ForceField, dynamic_shapes, system
from tests.offline import ARCHITECTURES


class Lowered(BaseException):
    """Stops AOTInductor where it would launch kernels."""


def lowered(program):
    """Inductor's last graph, the code of its calls, and the conditions on sizes that it added on the way."""
    found = types.SimpleNamespace()

    def stop(lowering):
        found.graph, found.guards = lowering.orig_gm, [guard.expr for guard in lowering.sizevars.shape_env.guards]
        lowering.cpp_wrapper = lowering.aot_mode = False
        # Newer versions of torch write each source as a string only if asked.
        as_strings = mock.patch.object(
            PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: False, create=True
        )
        with as_strings, torch._inductor.config.patch({"cpp_wrapper": False, "triton.autotune_at_compile_time": False}):
            found.code = lowering.codegen()[0].value
        raise Lowered

    with mock.patch.object(GraphLowering, "codegen_with_cpp_wrapper", stop), contextlib.suppress(Lowered):
        torch._inductor.aoti_compile_and_package(program)
    return found


def pretended_driver():
    driver = types.SimpleNamespace(get_current_target=lambda: ARCHITECTURES["h100"], get_benchmarker=lambda: None)
    return mock.patch.object(triton.runtime.driver, "_active", driver)


def compiled_kernels(code):
    """Compile the sources in Inductor's code with the types and options that it chose."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "async_compile.triton":
            kernel = PyCodeCache.load(node.args[1].value).kernel
            meta, (config,) = kernel.triton_meta, kernel.configs
            source = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
            options = {"num_warps": config.num_warps, "num_stages": config.num_stages, **OPTIONS}
            yield triton.compile(source, target=ARCHITECTURES["h100"], options=options | {"debug": True})


class Wide(torch.nn.Module):
    """A force field, and a convolution that is large enough for a kernel of several functions."""

    def __init__(self):
        super().__init__()
        self.field, self.product = ForceField(16, 16), stp.ChannelwiseTensorProduct("32x0e+16x1o", "0e+1o")
        self.convolution = stp.Convolution(self.product)

    def forward(self, positions, species, senders, receivers):
        x, y, w = (positions[:, :1].repeat(1, width) for width in (80, 4, self.product.weight_numel))
        messages = self.convolution(x, y[senders], w[senders], senders, receivers)
        return messages, *self.field(positions, species, senders, receivers)


if __name__ == "__main__":
    with pretended_driver(), mock.patch("stp.runtime.deploy.limits", lambda *_: DEVICES["h100"]):
        code = lowered(stp.export(Wide(), system(5, 7), dynamic_shapes())).code
        assembly = [kernel.asm["ptx"] for kernel in compiled_kernels(code)]
    marks = ".entry", ".maxnreg", ".func", "prefetch.global", "mma"
    print(json.dumps({mark: sum(mark in text for text in assembly) for mark in marks}))
