"""The libraries that are timed, and the settings that each is tried with."""

from __future__ import annotations

from dataclasses import dataclass

from bench.cases import Case

OURS = "stp"
LAYOUTS = ("mul_ir", "ir_mul")


@dataclass(frozen=True)
class Library:
    name: str
    title: str
    module: str
    distribution: str
    needs_gpu: bool = False
    slow_to_compile: bool = False
    builds_on_import: bool = False
    compiles_each_size: bool = False
    """Nothing is gained by calling it on a small batch first."""
    refuses_second: str = ""


LIBRARIES = {
    library.name: library
    for library in (
        Library(OURS, "stp", "stp", "stp-compiler"),
        Library("e3nn", "e3nn", "e3nn", "e3nn"),
        Library(
            "e3nn-compiled",
            "e3nn compiled",
            "e3nn",
            "e3nn",
            slow_to_compile=True,
            compiles_each_size=True,
            refuses_second="torch cannot differentiate twice through a compiled region",
        ),
        Library("cuequivariance", "cuEq", "cuequivariance_torch", "cuequivariance-torch"),
        Library(
            "openequivariance", "OEQ", "openequivariance", "openequivariance", needs_gpu=True, builds_on_import=True
        ),
        Library("luna", "Luna", "LunaEquivariance", "LunaEquivariance", needs_gpu=True, slow_to_compile=True),
        Library("sphericart", "sphericart", "sphericart.torch", "sphericart-torch"),
        Library("einsum", "einsum", "torch", "torch"),
    )
}
COMPILED, REPLAYED = "compiled", "replayed"
DESCRIPTOR = "descriptor"
"""In a method of ours, the call goes through `stp.compile` and not through a module."""
AUTO, MATMUL = "auto", "matmul"
KERNELS = ("lane", "tile", AUTO)
"""The back ends that have something to compile."""
LUNA_MODES = ("uuu", "uvu", "uvw")
"""It takes a product whose paths all have one of these."""
PEERS = [name for name in LIBRARIES if name != OURS]


@dataclass(frozen=True)
class Variant:
    library: Library
    layout: str = "mul_ir"
    method: str = ""
    long_shot: bool = False
    """Unlikely to be the library's fastest setting, so it runs late."""

    @property
    def column(self) -> str:
        """A table's column shows the fastest of the variants that share it."""
        by_layout = self.library.name in (OURS, "cuequivariance")
        return f"{self.library.title} {self.layout}" if by_layout else self.library.title

    @property
    def compiles_each_size(self) -> bool:
        return self.library.compiles_each_size or COMPILED in self.method.split()

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.library.name, self.layout, self.method)))


def usable_peers(asked: list[str] | None, gpu: bool) -> list[str]:
    """By default, all on a GPU; on a CPU, those that run and start quickly."""
    usable = [name for name in PEERS if gpu or not LIBRARIES[name].needs_gpu]
    if asked is None:
        return [name for name in usable if gpu or not LIBRARIES[name].slow_to_compile]
    if unusable := set(asked) - set(usable):
        raise ValueError(f"{' and '.join(sorted(unusable))} cannot run on a CPU")
    return [name for name in usable if name in asked]


def variants(library: Library, case: Case, gpu: bool) -> list[Variant]:
    """Every setting worth trying. There is none where the library does not offer the operation."""
    layouts = LAYOUTS[:1] if case.kind == "harmonics" else LAYOUTS
    if library.name == OURS:
        return [Variant(library, layout) for layout in layouts]
    if case.custom or library.name == "einsum":
        return [Variant(library)] if case.custom and library.name == "einsum" else []
    if case.instructions and library.name in ("cuequivariance", "openequivariance"):
        forms = {(mode, weighted) for *_, mode, weighted in case.instructions}
        takes = library.name == "openequivariance" and forms in ({("uvu", True)}, {("uvw", True)})
        return [Variant(library)] if takes else []
    if library.name == "luna" and not any({path[3] for path in case.instructions} <= {mode} for mode in LUNA_MODES):
        return []
    if case.kind == "contraction" and library.name != "cuequivariance":
        return []
    if library.name == "cuequivariance":
        mixes_channels = case.kind in ("uvw", "linear")
        methods = ["fused_tp", "naive"] if mixes_channels else ["uniform_1d", "fused_tp", "naive"]
        methods = ["indexed_linear"] * (case.kind == "linear" and bool(case.species)) + methods
        return [
            Variant(library, layout, method, long_shot=gpu and not mixes_channels and method != "uniform_1d")
            for method in (methods if gpu else ["naive"])
            for layout in layouts
            if method != "fused_tp" or case.kind not in ("harmonics", "contraction")
        ]
    if library.name == "openequivariance":
        return [
            Variant(library, layout, method, long_shot=layout == "ir_mul")
            for layout in {"uvu": LAYOUTS, "uvw": LAYOUTS[:1]}.get(case.kind, ())
            for method in (["deterministic", "atomic"] if case.on_graph else [""])
        ]
    partial = {"luna": case.kind != "full" and not case.species, "sphericart": case.kind == "harmonics"}
    offered = partial.get(library.name, True)
    # On a graph e3nn writes every edge's message. That is slow to time, so it runs early only as a yardstick.
    unfused = case.on_graph and (library.name == "e3nn-compiled" or (library.name == "e3nn" and not case.rival))
    return [Variant(library, long_shot=unfused)] if offered else []
