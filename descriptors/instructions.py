"""e3nn's instructions: which blocks a tensor product couples, how their channels meet, and with what factor."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from stp import checks
from stp.descriptors.irreps import Irrep, Irreps, common_group


class Connection(NamedTuple):
    """The channel modes of each operand. `q` runs over the pairs u < v, in row-major order."""

    weight: str
    x: str
    y: str
    output: str


CONNECTIONS = {
    "uvw": Connection("uvw", "u", "v", "w"),
    "uvu": Connection("uv", "u", "v", "u"),
    "uvv": Connection("uv", "u", "v", "v"),
    "uuw": Connection("uw", "u", "u", "w"),
    "uuu": Connection("u", "u", "u", "u"),
    "uvuv": Connection("uv", "u", "v", "uv"),
    "uvu<v": Connection("q", "u", "v", "q"),
    "u<vw": Connection("qw", "u", "v", "w"),
}


class _Fields(NamedTuple):
    i_in1: int
    i_in2: int
    i_out: int
    connection_mode: str
    has_weight: bool
    path_weight: float
    path_shape: tuple[int, ...]


class Instruction(_Fields):
    """A checked instruction. `path_weight` is the whole factor on its Clebsch-Gordan coefficients.

    `solution` says which coefficients, where there are several. It is not an item, so that the tuple stays e3nn's.
    """

    solution = 0

    def scaled(self, path_weight: float) -> Instruction:
        scaled = self._replace(path_weight=path_weight)
        vars(scaled).update(vars(self))
        return scaled


class Coupling(NamedTuple):
    """The first four arguments of a tensor product."""

    irreps_in1: Irreps
    irreps_in2: Irreps
    irreps_out: Irreps
    instructions: Sequence[Sequence[Any]]

    def extents(self, i_in1: int, i_in2: int, i_out: int) -> dict[str, int]:
        u, v, w = self.irreps_in1[i_in1].mul, self.irreps_in2[i_in2].mul, self.irreps_out[i_out].mul
        return {"u": u, "v": v, "w": w, "q": u * (u - 1) // 2}

    def irreps(self, ins: Instruction) -> tuple[Irrep, Irrep, Irrep]:
        return self.irreps_in1[ins.i_in1].ir, self.irreps_in2[ins.i_in2].ir, self.irreps_out[ins.i_out].ir

    def degrees(self, ins: Instruction) -> tuple[int, int, int]:
        first, second, output = self.irreps(ins)
        return first.l, second.l, output.l


def normalize_instructions(
    coupling: Coupling,
    in1_var: Iterable[float] | None = None,
    in2_var: Iterable[float] | None = None,
    out_var: Iterable[float] | None = None,
    irrep_normalization: str | None = None,
    path_normalization: str | None = None,
) -> list[Instruction]:
    """Check the instructions, and scale each so that inputs of the given variances give outputs of theirs."""
    common_group(irreps_in1=coupling.irreps_in1, irreps_in2=coupling.irreps_in2, irreps_out=coupling.irreps_out)
    per_irrep = choose_irrep_normalization(irrep_normalization)
    per_path = checks.choose("path_normalization", path_normalization or "element", ("element", "path", "none"))
    var1 = _variances("in1_var", in1_var, coupling.irreps_in1)
    var2 = _variances("in2_var", in2_var, coupling.irreps_in2)
    var_out = _variances("out_var", out_var, coupling.irreps_out)
    instructions = [_checked(coupling, number, given) for number, given in enumerate(coupling.instructions)]

    def variance(ins: Instruction) -> float:
        modes, extents = CONNECTIONS[ins.connection_mode], coupling.extents(*ins[:3])
        summed = math.prod(extents[mode] for mode in modes.weight if mode not in modes.output)
        return var1[ins.i_in1] * var2[ins.i_in2] * summed

    divisors = path_divisors([ins.i_out for ins in instructions], list(map(variance, instructions)), per_path)
    return [
        ins.scaled(
            math.sqrt(irrep_weight(*coupling.irreps(ins), per_irrep) / divisor * var_out[ins.i_out] * ins.path_weight)
        )
        for ins, divisor in zip(instructions, divisors, strict=True)
    ]


def choose_irrep_normalization(given: str | None) -> str:
    return checks.choose("irrep_normalization", given or "component", ("component", "norm", "none"))


def irrep_weight(first: Irrep, second: Irrep, output: Irrep, normalization: str) -> int:
    """The square of the factor that normalises a product of independent inputs, with coefficients of norm one."""
    return {"component": output.dim, "norm": first.dim * second.dim, "none": 1}[normalization]


def path_divisors(outputs: Sequence[int], variances: Sequence[float], normalization: str) -> list[float]:
    """What to divide each path's variance by, so that those of one output block add up to one."""
    counts = Counter(outputs)
    totals: dict[int, float] = defaultdict(float)
    for output, variance in zip(outputs, variances, strict=True):
        totals[output] += variance
    return [
        {"element": totals[output], "path": variance * counts[output], "none": 1.0}[normalization] or 1.0
        for output, variance in zip(outputs, variances, strict=True)
    ]


def block_number(where: str, given: Any, operand: str, irreps: Irreps) -> int:
    if isinstance(given, Integral) and 0 <= int(given) < len(irreps):
        return int(given)
    raise ValueError(f"{where} names block {given!r} of {operand}, but '{irreps}' has {len(irreps)} blocks")


def _checked(coupling: Coupling, number: int, given: Sequence[Any]) -> Instruction:
    where = f"instruction {number}"
    if not isinstance(given, tuple | list) or len(given) not in (5, 6, 7):
        raise ValueError(
            f"{where} must be (i_in1, i_in2, i_out, mode, has_weight[, path_weight[, solution]]), "
            f"got {checks.brief(given)}"
        )
    i_in1 = block_number(where, given[0], "irreps_in1", coupling.irreps_in1)
    i_in2 = block_number(where, given[1], "irreps_in2", coupling.irreps_in2)
    i_out = block_number(where, given[2], "irreps_out", coupling.irreps_out)
    mode, has_weight = checks.choose(f"the mode of {where}", given[3], tuple(CONNECTIONS)), bool(given[4])
    path_weight = _non_negative(f"the path weight of {where}", given[5] if len(given) > 5 else 1.0)
    solution = given[6] if len(given) > 6 else 0

    x, y, output = coupling.irreps_in1[i_in1], coupling.irreps_in2[i_in2], coupling.irreps_out[i_out]
    modes, extents = CONNECTIONS[mode], coupling.extents(i_in1, i_in2, i_out)
    where = f"{where} ({x} x {y} -> {output}, {mode})"
    if not (solutions := output.ir.solutions(x.ir, y.ir)):
        raise ValueError(f"{where}: the product of {x.ir} and {y.ir} does not hold {output.ir}")
    if not isinstance(solution, Integral) or not 0 <= int(solution) < solutions:
        raise ValueError(f"{where}: the solution must be from 0 to {solutions - 1}, got {checks.brief(solution)}")
    if (modes.y == "u" or "q" in modes.weight) and x.mul != y.mul:
        raise ValueError(f"{where}: the inputs need equal multiplicities")
    if not has_weight and mode in ("uvw", "u<vw"):
        raise ValueError(f"{where}: this mode needs weights")
    needed = 1 if mode == "uuw" and not has_weight else math.prod(extents[m] for m in modes.output)
    if output.mul != needed:
        raise ValueError(f"{where}: the output needs multiplicity {needed}")
    checked = Instruction(i_in1, i_in2, i_out, mode, has_weight, path_weight, tuple(extents[m] for m in modes.weight))
    checked.solution = int(solution)
    return checked


def _variances(name: str, given: Iterable[float] | None, irreps: Irreps) -> list[float]:
    found = [1.0] * len(irreps) if given is None else [_non_negative(f"each of {name}", value) for value in given]
    if len(found) != len(irreps):
        raise ValueError(f"{name} has {len(found)} entries, but '{irreps}' has {len(irreps)} blocks")
    return found


def _non_negative(what: str, given: Any) -> float:
    if hasattr(given, "__float__") and 0 <= float(given) < math.inf:
        return float(given)
    raise ValueError(f"{what} must be a finite number that is not negative, got {given!r}")
