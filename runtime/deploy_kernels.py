"""Generated kernels in the form in which Inductor takes a user's own, so that it compiles them into a package.

Inductor treats such a kernel in three ways that do not suit these:

- It copies the functions that the kernel calls, but not their options, so all would be inlined.
- It reads the kernel to find what it writes, but gives up at a prefetch, and then copies every argument.
- It picks the types of the counts itself, and passes on no limit on registers.

So the text that it copies is the whole source, amended, and the function that it reads is an outline.
"""

from __future__ import annotations

import ast
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import JITFunction

from stp.runtime.binaries import load_source
from stp.runtime.kernels import Launcher

HEADER = "import triton\nimport triton.language as tl\n\n\n@triton.jit\n"

# Triton's own option sets this same attribute.
LIMIT_REGISTERS = """
@tl.core.builtin
def limit_registers(count, _semantic=None, _generator=None):
    _generator.module.set_attr("ttg.maxnreg", _semantic.builder.get_int32_attr(tl.core._unwrap_if_constexpr(count)))
"""


class PackagedKernel(JITFunction):
    def __init__(self, text: str, outline: str) -> None:
        self.text = text
        super().__init__(load_source(HEADER + outline).fn)

    @property
    def src(self) -> str:
        return self.text

    def run(self, *arguments: Any, **options: Any) -> Any:
        """A graph that is run without being compiled must not run the outline."""
        return load_source(HEADER + self.text).run(*arguments, **options)


@functools.cache
def packaged(source: str, written: tuple[str, ...], first_lines: tuple[str, ...]) -> PackagedKernel:
    """The function `kernel` of this source, which writes through the parameters that begin with one of `written`."""
    *helpers, kernel = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    counts = [parameter.arg for parameter in kernel.args.args if parameter.annotation]
    pointers = [parameter.arg for parameter in kernel.args.args if not parameter.annotation]
    signature, lines = f"def kernel({', '.join(pointers + counts)}):", source.splitlines()
    added = [*(f"{count} = tl.cast({count}, tl.int32)" for count in counts), *first_lines]
    before = lines[helpers[0].decorator_list[0].lineno - 1 : helpers[-1].end_lineno] if helpers else []
    text = "\n".join([signature, *(f"    {line}" for line in added), *lines[kernel.lineno :], "", "", *before, ""])
    text += LIMIT_REGISTERS
    uses = (
        f"tl.store({name}, tl.load({name}))" if name.startswith(written) else f"tl.load({name})" for name in pointers
    )
    # Inductor tells kernels apart by their functions, so no two may share an outline.
    outline = "\n    ".join([signature, f"# {hashlib.sha256(text.encode()).hexdigest()}", *uses])
    return PackagedKernel(text, outline + "\n")


class TracedLauncher(Launcher):
    """Puts the launch into the graph.

    With one configuration there is nothing to tune, but AOTInductor still launches each kernel once, on made-up
    tensors. Their integers are zeros, which as indices and as tables of offsets lead nowhere outside them.
    """

    def __init__(self, launcher: Launcher, written: Sequence[str], first_lines: Sequence[str] = ()) -> None:
        options = dict(launcher.options)
        limit = [f"limit_registers({options.pop('maxnreg')})"] if "maxnreg" in options else []
        super().__init__(launcher.source, **options)
        self.kernel = packaged(launcher.source, tuple(written), (*limit, *first_lines))

    def __call__(self, programs: int, tensors: Sequence[Tensor], counts: Sequence[int]) -> None:
        torch.library.wrap_triton(self.kernel)[(programs,)](*tensors, *counts, **self.options)
