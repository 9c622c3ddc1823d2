"""Give a model's modules faster forwards, say which got one, and take them away again."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from stp.checks import choose
from stp.codegen.planner import BACKENDS
from stp.runtime.compiled import Compiled
from stp.runtime.models.replacement import Replacement, has_forward_of, packages, replacement_of

# For each package, the file beside this one whose `REPLACEMENTS` maps names of its classes to their replacements.
ADAPTERS = {"allegro": "allegro", "e3nn": "generic", "mace": "mace", "nequip": "nequip", "sevenn": "sevennet"}
_REASON = "_left_by_stp"


def accelerate[Model: nn.Module](model: Model, backend: str = "auto") -> Model:
    """Make the model compute with stp, in place, and return it. Its parameters and its `state_dict` do not change."""
    _accelerate(_checked(model), choose("backend", backend, BACKENDS))
    return model


def restore[Model: nn.Module](model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model."""
    for module in _checked(model).modules():
        _remove(module)
        hooks = module._load_state_dict_post_hooks
        for key in [key for key, hook in hooks.items() if hook is _after_loading]:
            del hooks[key]
    return model


class Report(NamedTuple):
    """By the names of modules: what computes each that was replaced, and why each other known one was left."""

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        width = max(map(len, ["(model)", *self.replaced, *self.left]))
        lines = []
        for title, entries in (("replaced", self.replaced), ("left", self.left)):
            lines.append(f"{len(entries)} {title}")
            lines += [f"  {name or '(model)':{width}}  {text}" for name, text in entries.items()]
        return "\n".join(lines)


def report(model: nn.Module) -> Report:
    """What `accelerate` replaced in the model, what it left, and why."""
    found = Report({}, {})
    for name, module in _checked(model).named_modules():
        replacement = replacement_of(module)
        if replacement is None:
            if _REASON in vars(module):
                found.left[name] = vars(module)[_REASON]
        elif replacement.in_charge():
            found.replaced[name] = replacement.summary
        else:
            found.left[name] = "a module inside it has since been added, exchanged, or given hooks or a forward"
    return found


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
    return model


def _accelerate(model: nn.Module, backend: str) -> None:
    for module in model.modules():
        _remove(module)
    # All are built before any is put in, so that each is compared with untouched code.
    for module, outcome in list(_outcomes(model, backend)):
        if isinstance(outcome, str):
            vars(module)[_REASON] = outcome
            continue
        vars(module)["forward"] = outcome.run
        if _after_loading not in module._load_state_dict_post_hooks.values():
            module.register_load_state_dict_post_hook(_after_loading)


def _outcomes(module: nn.Module, backend: str, seen: set[int] | None = None) -> Iterator[tuple[nn.Module, Any]]:
    """A replacement, or the reason for none, for each module that an adapter knows."""
    seen = set() if seen is None else seen
    seen.add(id(module))
    if isinstance(module, torch.jit.ScriptModule):
        yield module, "it is TorchScript, which cannot call Python"
        return
    if known := _lookup(module):
        try:
            yield module, _build(module, *known, backend)
        except ValueError as error:
            yield module, str(error)
        except (AttributeError, RuntimeError, TypeError) as error:
            yield module, f"it is not built as expected: {error}"
    for name, child in module.named_children():
        if id(child) not in seen and name not in getattr(module, "__codegen__", ()):
            yield from _outcomes(child, backend, seen)


def _lookup(module: nn.Module) -> tuple[type, type[Replacement]] | None:
    for kind in type(module).__mro__:
        for package in filter(ADAPTERS.__contains__, packages(kind)):
            table = importlib.import_module(f"{__package__}.{ADAPTERS[package]}").REPLACEMENTS
            if kind.__name__ in table:
                return kind, table[kind.__name__]
    return None


def _build(module: nn.Module, kind: type, replace: type[Replacement], backend: str) -> Replacement:
    if not has_forward_of(module, type(module) if replace.surrounds else kind):
        raise ValueError(f"this {type(module).__name__} has a forward of its own")
    if any(x.is_meta for x in (*module.parameters(), *module.buffers())):
        raise ValueError("it is on the meta device, where nothing can be checked")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        replacement = replace(module)
    layers = [
        (parent, name, child)
        for parent in replacement.modules()
        for name, child in parent.named_children()
        if isinstance(child, Compiled)
    ]
    _use(layers, "matmul")  # so that checking compiles nothing
    replacement.check()
    _use(layers, backend)
    replacement.backend = backend
    return replacement


def _use(layers: list[tuple[nn.Module, str, Compiled]], backend: str) -> None:
    for parent, name, built in layers:
        setattr(parent, name, built if built.backend == backend else Compiled(built.descriptor, backend))


def _remove(module: nn.Module) -> None:
    vars(module).pop(_REASON, None)
    if replacement_of(module) is not None:
        del vars(module)["forward"]


def _after_loading(module: nn.Module, _: Any) -> None:
    """A checkpoint brings its coefficients, whose signs depend on the version of e3nn that made it."""
    replacement = replacement_of(module)
    if replacement is not None and replacement.digest != replacement.current_digest():
        _accelerate(module, replacement.backend)
