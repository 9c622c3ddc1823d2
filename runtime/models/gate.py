"""e3nn's `Gate` as one call of each activation and one kernel for all the rest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from stp.descriptors.assembly import Blocks, Path, assemble
from stp.descriptors.irreps import Irreps
from stp.runtime.compiled import Compiled
from stp.runtime.models.pieces import MUL_IR, split, unscaled
from stp.runtime.models.replacement import Reader, expect


class _Block(NamedTuple):
    start: int  # its first column in the input
    mul: int
    components: int
    function: Any
    constant: float


class GateMap(Reader):
    """An e3nn `Gate` in any layouts."""

    def __init__(self, module: Any, layout_in: str = MUL_IR, layout_out: str = MUL_IR) -> None:
        super().__init__(expect(module, "e3nn", "Gate"))
        scalars = _blocks(module, 0, module.act_scalars.irreps_in, module.act_scalars.acts)
        gated = _blocks(module, 2, module.irreps_gated, [None] * len(module.irreps_gated))
        gates = list(_one_each(_blocks(module, 1, module.act_gates.irreps_in, module.act_gates.acts), gated))
        # Neighbours with one activation are one input of the kernel.
        ordered = sorted([*scalars, *gates, *gated], key=lambda block: block.start)
        runs = [list(run) for _, run in itertools.groupby(ordered, key=lambda block: block.function)]
        self.functions = [run[0].function for run in runs]
        self.widths = [sum(block.mul * block.components for block in run) for run in runs]
        self.constant, self.compiled = ordered[0].constant, None
        if not gated and len(runs) == len({block.constant for block in ordered}) == 1 and ordered == scalars:
            return
        inputs = [
            Blocks(f"part {n}", tuple((block.mul, block.components) for block in run), layout=layout_in)
            for n, run in enumerate(runs)
        ]
        homes = {block.start: (part, n) for part, run in zip(inputs, runs, strict=True) for n, block in enumerate(run)}
        output = Blocks("output", tuple((block.mul, block.components) for block in scalars + gated), layout=layout_out)

        def path(number: int, block: _Block, *gate: _Block) -> Path:
            places = [*(homes[factor.start] for factor in (block, *gate)), (output, number)]
            components = ["i", "", "i"] if gate else ["", ""]
            pieces = (part.whole(n, {"u": block.mul}, i) for (part, n), i in zip(places, components, strict=True))
            return Path(tuple(pieces), "", (gate[0] if gate else block).constant)

        factors = [*zip(scalars, strict=True), *zip(gated, gates, strict=True)]
        self.compiled = Compiled(assemble(inputs, output, (path(n, *blocks) for n, blocks in enumerate(factors))))

    def forward(self, x: Tensor) -> Tensor:
        parts = zip(self.functions, split(x, self.widths), strict=True)
        # Kernels take contiguous inputs. Made here, the copy serves the derivatives too.
        inputs = [part.contiguous() if function is None else function(part) for function, part in parts]
        return inputs[0] * self.constant if self.compiled is None else self.compiled(*inputs)


def _blocks(gate: Any, role: int, irreps: Any, activations: Any) -> list[_Block]:
    """The scalars, the gates or the gated blocks, found in the gate's input, where all are sorted together."""
    cut = gate.sc.cut
    places = Irreps(cut.irreps_in).slices()
    columns = [column for n in cut.instructions[role] for column in range(places[n].start, places[n].stop)]
    return [
        _Block(columns[place.start], mul, ir.dim, *unscaled(activation))
        for (mul, ir), place, activation in zip(Irreps(irreps), Irreps(irreps).slices(), activations, strict=True)
        if mul
    ]


def _one_each(gates: list[_Block], gated: list[_Block]) -> Iterator[_Block]:
    """The gates, cut into one block for each gated block."""
    channels = (block._replace(start=block.start + n, mul=1) for block in gates for n in range(block.mul))
    for block in gated:
        own = list(itertools.islice(channels, block.mul))
        if own != [own[0]._replace(start=own[0].start + n) for n in range(block.mul)]:
            raise ValueError("the gates of one of its blocks lie apart, or have different activations")
        yield own[0]._replace(mul=block.mul)
