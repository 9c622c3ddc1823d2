"""Compile generated source with Triton, on all cores, and keep the binaries in stp's cache.

Triton's own cache has no checksums, needs a home that can be written, and cannot be asked before the source is parsed
and Triton's library hashed. So while it works for stp, Triton keeps its files in a temporary folder.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from stp.codegen import linking
from stp.runtime import cache
from stp.runtime.progress import working

MOST_THREADS, MOST_PARTS = 16, 8
# Checks for overflow take long to generate, and are then dropped unless Triton is debugging.
# Triton 3.9 warns whenever fusion is left to its default.
OPTIONS = {"sanitize_overflow": False, "enable_fp_fusion": True}

_redirecting = threading.Lock()
_front_end = threading.Lock()
_thread = threading.local()
_loaded: dict[tuple[str, int], Any] = {}


class Request(NamedTuple):
    """All that a binary depends on, besides Triton and the device."""

    source: str
    options: dict[str, Any]
    types: tuple[str, ...]  # of the arguments, by Triton's names
    aligned: tuple[int, ...]  # the arguments that are multiples of 16


@functools.cache
def load_source(source: str) -> Any:
    """The function `kernel` of this source."""
    name = f"<stp {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": "stp_generated"}
    exec(compile(source, name, "exec"), scope)
    return scope["kernel"]


def binaries(requests: Sequence[Request]) -> list[Any]:
    """Triton's compiled kernels, loaded on the current device."""
    from triton.runtime import driver

    with own_files() as folder:
        target, device = driver.active.get_current_target(), driver.active.get_current_device()
        names = [cache.key(_toolchain(target), *request, _options(request)) for request in requests]
        new = {name: request for name, request in zip(names, requests, strict=True) if (name, device) not in _loaded}
        files = {name: cache.read(name) for name in new}
        if missing := {name: request for name, request in new.items() if files[name] is None}:
            with working(f"compiling {len(missing)} GPU kernel{'s' * (len(missing) > 1)}"):
                files |= _compile_all(missing, target, folder)
        for name, request in new.items():
            _loaded[name, device] = _load(name, request, files[name], folder)
    return [_loaded[name, device] for name in names]


@contextlib.contextmanager
def own_files() -> Iterator[Path]:
    """Give Triton a new folder for what this thread has it do. Other threads keep the cache that they had."""
    from triton import knobs
    from triton.runtime.cache import FileCacheManager

    with _redirecting, cache.workspace() as folder:
        before = knobs.cache.manager_class

        def manager(key: str, **kind: bool) -> Any:
            ours = getattr(_thread, "folder", None) and not kind
            return _Files(_thread.folder, key) if ours else (before or FileCacheManager)(key, **kind)

        knobs.cache.manager_class, _thread.folder = manager, Path(folder)
        try:
            yield Path(folder)
        finally:
            knobs.cache.manager_class, _thread.folder = before, None


class _Files:
    """Triton's `CacheManager`. Only the small libraries that it builds for the host outlive the folder."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self.key = folder / key, key

    def get_file(self, filename: str) -> str | None:
        if (self.folder / filename).exists():
            return str(self.folder / filename)
        data = cache.read(cache.key(self.key, filename))
        return None if data is None else self.place(data, filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        data = data if isinstance(data, bytes) else str(data).encode()
        if filename.endswith((".so", ".pyd")):
            cache.write(cache.key(self.key, filename), data)
        return self.place(data, filename)

    def place(self, data: bytes, filename: str) -> str:
        self.folder.mkdir(exist_ok=True)
        unfinished = self.folder / str(threading.get_ident())
        unfinished.write_bytes(data)
        return str(unfinished.replace(self.folder / filename))

    def get_group(self, filename: str) -> None:
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        return None


def _toolchain(target: Any) -> list[Any]:
    import triton
    from triton._C import libtriton

    backend, library = triton.compiler.make_backend(target), os.stat(libtriton.__file__)
    settings = (
        backend.hash(),
        backend.parse_options(OPTIONS).hash(),
        sorted(libtriton.get_cache_invalidating_env_vars().items()),
    )
    linker = Path(linking.__file__).read_text(encoding="utf-8")
    return [triton.__version__, library.st_size, int(library.st_mtime), target.backend, *settings, linker]


def _compile_all(requests: dict[str, Request], target: Any, folder: Path) -> dict[str, dict[str, bytes]]:
    """The files of each binary. Triton releases the interpreter's lock for all but its front end."""
    from triton.runtime.cache import triton_key

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def build(name: str, parts: Sequence[tuple[Any, list[str]]]) -> dict[str, bytes]:
        modules = [(module.result(), functions) for module, functions in parts]
        files = _files(compile_linked(requests[name], modules, target, folder / f"{name}.ttgir"))
        cache.write(name, files)
        return files

    pool = ThreadPoolExecutor(min(cores, MOST_THREADS), "stp", setattr, (_thread, "folder", folder))
    try:
        # The pool starts its work in order, so whatever a task waits for is already running.
        parts = {
            name: [
                (pool.submit(lay_out, request._replace(source=source), target), functions)
                for source, functions in linking.cut(request.source, min(cores, MOST_PARTS))
            ]
            for name, request in sorted(requests.items(), key=lambda item: -len(item[1].source))
        }
        triton_key()  # slow, and every thread would compute it for itself
        built = {name: pool.submit(build, name, parts[name]) for name in parts}
        shapes = {tuple("*i32" if kind[0] == "*" else kind for kind in r.types) for r in requests.values()}
        for stub in [pool.submit(_build_stub, types, target) for types in shapes]:
            stub.result()
        return {name: files.result() for name, files in built.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def lay_out(request: Request, target: Any) -> str:
    """The first half of a compilation: the kernel in Triton's GPU dialect."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    backend, context = make_backend(target), ir.context()
    options, stages = backend.parse_options(_options(request)), dict[str, Any]()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with _front_end:  # one at a time, so that the longest part gets on to its passes first
        source = _ast(request, load_source(request.source))
        builtins = backend.get_codegen_implementation(options), backend.get_module_map()
        module = source.make_ir(target, options, *builtins, context)
    backend.add_stages(stages, options, source.language)
    return str(stages["ttgir"](stages["ttir"](module, {}), {}).str_nodebug())


def compile_linked(request: Request, modules: Sequence[tuple[str, list[str]]], target: Any, path: Path) -> Any:
    """Compile the parts that were laid out, or, if there are none, the source."""
    import triton

    if modules:
        path.write_text(linking.link(modules))
    return triton.compile(
        str(path) if modules else _ast(request, load_source(request.source)), target, _options(request)
    )


def _build_stub(types: tuple[str, ...], target: Any) -> None:
    """Triton builds a C function for each list of arguments. An empty kernel has it do so without waiting."""
    import triton

    parameters = ", ".join(f"argument{number}" for number in range(len(types)))
    request = Request(f"import triton\n@triton.jit\ndef kernel({parameters}):\n    pass\n", {}, types, ())
    empty = triton.compile(_ast(request, load_source(request.source)), target, _options(request))
    triton.runtime.driver.active.launcher_cls(empty.src, empty.metadata)


def _files(binary: Any) -> dict[str, bytes]:
    """Its description and its machine code, without the stages between."""
    contents = {name: Path(path).read_bytes() for name, path in binary.metadata_group.items()}
    return {
        f"kernel{Path(n).suffix}": data for n, data in contents.items() if n.endswith(".json") or data == binary.kernel
    }


def _load(name: str, request: Request, files: dict[str, bytes], folder: Path) -> Any:
    from triton.compiler import CompiledKernel

    # Launching needs the arguments' types but not the source, which takes long to parse.
    arguments = [f"argument{number}" for number in range(len(request.types))]
    source = _ast(request, SimpleNamespace(__name__="kernel", arg_names=arguments))
    binary = CompiledKernel(
        source, {file: _Files(folder, name).place(data, file) for file, data in files.items()}, name
    )
    binary._init_handles()
    return binary


def _ast(request: Request, function: Any) -> Any:
    from triton.compiler import ASTSource

    aligned = {(number,): [["tt.divisibility", 16]] for number in request.aligned}
    return ASTSource(function, dict(zip(function.arg_names, request.types, strict=True)), attrs=aligned)


def _options(request: Request) -> dict[str, Any]:
    return OPTIONS | request.options
