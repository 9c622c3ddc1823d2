"""Real spherical harmonics as a torch module and as a function, with e3nn's arguments."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from stp import descriptors
from stp.checks import choose
from stp.descriptors.assembly import choose_layouts
from stp.descriptors.groups import O3
from stp.descriptors.harmonic_recurrence import HarmonicRecurrence
from stp.descriptors.harmonics import NORMALIZATIONS, DegreesLike, harmonic_irreps
from stp.descriptors.irreps import Irreps, IrrepsLike
from stp.polynomial import Descriptor
from stp.runtime.compiled import Compiled
from stp.runtime.layer import Layer
from stp.runtime.tracing import KEPT, constant_when_traced, keep


class SphericalHarmonics(Layer):
    """Y_l(x / |x|) if `normalize`, else |x|^l Y_l(x / |x|), for a degree l, a list of degrees, or irreps.

    At the origin both give the polynomials' values: zero for every degree above 0.

    >>> import torch
    >>> SphericalHarmonics([0, 1], normalize=True, normalization="norm")(torch.tensor([0.0, 0.0, 2.0]))
    tensor([1., 0., 0., 1.])
    """

    def __init__(
        self,
        irreps_out: DegreesLike,
        normalize: bool,
        normalization: str = "integral",
        irreps_in: IrrepsLike | None = None,
        *,
        backend: str = "auto",
        layout: str = "mul_ir",
        layout_in: str | None = None,
        layout_out: str | None = None,
    ) -> None:
        source, target = harmonic_irreps(irreps_out, irreps_in)
        layouts = choose_layouts(layout, layout_in=layout_in, layout_out=layout_out)
        super().__init__(_recurrence(source, target, normalize, normalization, layouts[1]), backend)
        self.irreps_in, self.irreps_out = source, target
        self.layout_in, self.layout_out = layouts
        self.normalization = normalization

    @property
    def normalize(self) -> bool:
        return self.compiled.descriptor.normalize

    @normalize.setter
    def normalize(self, normalize: bool) -> None:
        self._rebuild(normalize, self.normalization)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "normalization" and name in vars(self):
            self._rebuild(self.normalize, value)
        super().__setattr__(name, value)

    def _rebuild(self, normalize: bool, normalization: str) -> None:
        recurrence = _recurrence(self.irreps_in, self.irreps_out, normalize, normalization, self.layout_out)
        self.compiled = Compiled(recurrence, self.compiled.backend)

    @property
    def descriptor(self) -> Descriptor:
        """The polynomials, without the normalising of `x`."""
        layouts = {"layout_in": self.layout_in, "layout_out": self.layout_out}
        return descriptors.spherical_harmonics(self.irreps_out, self.normalization, self.irreps_in, **layouts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "normalize" in state:  # version 0.1 saved the polynomials, and normalised outside them
            self.normalize = vars(self).pop("normalize")

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)

    def operands(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return (x,)

    def extra_repr(self) -> str:
        return f"{self.irreps_out}, normalize={self.normalize}, normalization={self.normalization!r}"


def spherical_harmonics(
    l: DegreesLike, x: Tensor, normalize: bool, normalization: str = "integral", **options: Any
) -> Tensor:
    """`SphericalHarmonics(l, normalize, normalization, **options)(x)`, keeping the module for the next call."""
    if hasattr(l, "dim") and isinstance(l, tuple):  # irreps, ours or e3nn's
        l = str(l) if getattr(l, "group", O3) is O3 else l  # text always means O(3)
    elif isinstance(l, Iterable) and not isinstance(l, str):
        l = tuple(l)
    return getattr(KEPT, _build(l, normalize, normalization, **options))(x)


@constant_when_traced
def _build(*arguments: Any, **options: Any) -> str:
    groups = [getattr(given, "group", None) for given in (arguments[0], options.get("irreps_in"))]
    return keep(f"harmonics {arguments} {options} {groups}", lambda: SphericalHarmonics(*arguments, **options))


def _recurrence(source: Irreps, target: Irreps, normalize: bool, normalization: str, layout: str) -> HarmonicRecurrence:
    normalization = choose("normalization", normalization, NORMALIZATIONS)
    return HarmonicRecurrence(source, target, bool(normalize), normalization, layout)
