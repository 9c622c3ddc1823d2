"""What stands in for a module's `forward`, and how modules are recognised without importing their packages.

The module itself stays in the model. So do its class, parameters, buffers, attributes and hooks, and all that refers
to it.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stp.runtime.from_e3nn import agree
from stp.runtime.tracing import plain_eager

NODES, EDGES = 3, 7  # of the examples


class Reader(nn.Module):
    """Computes with the tensors that `module` has at each call, and owns none. `.to()` never reaches a reader."""

    module: Any

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self)["module"] = module  # not as a child


class Replacement(Reader):
    """A subclass is built from the module alone, and raises ValueError with the reason if it cannot stand in for it.

    Its `forward` takes the module's arguments, and returns `NotImplemented` to leave a call to the module's own.
    It builds stp's layers with the default back end, which `accelerate` then sets.
    """

    summary = ""  # for the report
    # Parts of the names of buffers that are read only once. If a checkpoint changes one, this is rebuilt.
    baked: tuple[str, ...] = ("_w3j_", "U_matrix_")
    # Whether it only surrounds the module's own forward, and so suits any subclass and any children.
    surrounds = False
    # Whether the forward takes gradients itself, so that it must be checked with autograd on.
    differentiates = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.links = [] if self.surrounds else list(_links(module))
        holders = dict.fromkeys(parent for parent, _, _ in self.links)
        self.lengths = [(each, len(each)) for each in holders if isinstance(each, nn.Sequential | nn.ModuleList)]
        self.backend, self.digest = "auto", self.current_digest()
        if not Replacement.in_charge(self):
            raise ValueError("a module inside it has hooks or a forward of its own, which would not be called")

    def example(self, draw: Draw) -> tuple[Any, ...] | None:
        """Arguments of a few rows to compare the two forwards on, or None if building it was proof enough."""
        raise NotImplementedError

    def original(self, *arguments: Any, **named: Any) -> Any:
        return type(self.module).forward(self.module, *arguments, **named)

    def run(self, *arguments: Any, **named: Any) -> Any:
        """This becomes the module's `forward`."""
        result = self.forward(*arguments, **named) if self.in_charge() else NotImplemented
        return self.original(*arguments, **named) if result is NotImplemented else result

    def in_charge(self) -> bool:
        """False once a module inside has been added, exchanged, patched or hooked, since those are not called."""
        for parent, name, child in self.links:
            if has_hooks(child) or _patched(child) or parent._modules.get(name) is not child:
                return False
        return all(len(each._modules) == length for each, length in self.lengths)

    def current_digest(self) -> str:
        digest = hashlib.sha256()
        for name, buffer in self.module.named_buffers():
            if any(part in name for part in self.baked):
                digest.update(buffer.detach().float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def check(self) -> None:
        """Raise ValueError unless both forwards give the same on the example."""
        draw = Draw(self.module)
        if self.example(draw) is None:
            return
        # Each gets arguments of its own, since some modules write into theirs.
        recording = torch.inference_mode(False) if self.differentiates else torch.no_grad()
        with recording, torch.autocast(draw.device.type, enabled=False):
            ours, live = (
                list(_tensors(call(*self.example(Draw(self.module)) or ()))) for call in (self.forward, self.original)
            )
        if len(ours) != len(live) or not all(agree(a, b, draw.dtype) for a, b in zip(ours, live, strict=True)):
            raise ValueError("its results differ from the replacement's")


class Draw:
    """Seeded random tensors in a module's dtype and on its device. torch's own random sequence does not move."""

    def __init__(self, module: nn.Module) -> None:
        tensors = (x for x in itertools.chain(module.parameters(), module.buffers()) if x.is_floating_point())
        sample = next(tensors, torch.empty(0, dtype=torch.float64, device="cpu"))
        self.dtype, self.device, self.generator = sample.dtype, sample.device, torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device, self.dtype)

    def index(self, rows: int, *shape: int) -> Tensor:
        return torch.randint(rows, shape, generator=self.generator, device="cpu").to(self.device)

    def one_hot(self, rows: int, species: int) -> Tensor:
        return nn.functional.one_hot(self.index(species, rows), species).to(self.dtype)


def replacement_of(module: nn.Module) -> Replacement | None:
    found = getattr(vars(module).get("forward"), "__self__", None)
    return found if isinstance(found, Replacement) else None


def is_plain(*tensors: Tensor) -> bool:
    """Whether a call on these is neither compiled, traced nor transformed."""
    return not torch.compiler.is_compiling() and plain_eager(tensors)


def packages(kind: type) -> list[str]:
    """The parts of the name of a class's home. A packaged model has its own copy of e3nn, under a prefix."""
    return kind.__module__.split(".")


def has_forward_of(module: nn.Module, kind: Any) -> bool:
    return not _patched(module) and type(module).forward is kind.forward


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _patched(module: nn.Module) -> bool:
    return "forward" in vars(module) and replacement_of(module) is None


def is_a(module: Any, package: str, name: str) -> bool:
    """Whether the module is of this class, or of a subclass that keeps its forward."""
    return any(
        kind.__name__ == name and package in packages(kind) and has_forward_of(module, kind)
        for kind in type(module).__mro__
    )


def expect(module: Any, package: str, name: str) -> Any:
    if not is_a(module, package, name):
        raise ValueError(f"it has a {type(module).__name__} where a plain {name} of {package} is expected")
    return module


def _links(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for name, child in parent.named_children():
        # e3nn makes its generated code anew when it is copied.
        if not isinstance(child, torch.jit.ScriptModule | torch.fx.GraphModule):
            yield parent, name, child
            yield from _links(child)


def _tensors(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, dict):
        yield from _tensors([result[key] for key in sorted(result)])
    elif isinstance(result, tuple | list):
        for part in result:
            yield from _tensors(part)
