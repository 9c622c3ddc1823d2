"""Problems that nobody tuned on, drawn from a seed."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bench.cases import Case, Custom, Instruction, Kind, harmonics
from bench.variants import COMPILED, DESCRIPTOR, LAYOUTS
from stp.descriptors import couplings
from stp.descriptors.instructions import CONNECTIONS, Coupling, normalize_instructions
from stp.descriptors.irreps import Irrep, Irreps

LMAX, MOST_ROWS = 6, 1_000_000
MOST_PATHS, MOST_PAIRS = 24, 600
"""Kernels unroll over paths and components, so these bound the time to compile. MACE-large has 17 and 243."""
MOST_MONOMIALS = 4 * math.comb(16 + 3, 3)
"""Times the output's components, as in MACE-medium's contraction."""
MOST_BYTES, MOST_PRODUCTS = 1e9, 5e10
"""Of one call. Ten times as much, with gradients and a reference, still fits a large GPU."""
MOST_WEIGHTS = 2_000_000
DECADES = (0, 1, 2, 3, 3.5, 4, 4.5, 5, 5.5, 6)
"""Of the batch. There are more above a thousand rows, because below that only the host is timed."""


class Candidate(NamedTuple):
    case: Case
    row: int
    """The numbers in a row of the operands."""
    products: int
    """The uses of a weight in a row."""
    acceptable: bool = True
    """Neither trivial nor slow to compile."""


@dataclass(frozen=True)
class Drawn:
    seed: int
    number: int
    case: Case
    dtype: str
    layout: str
    method: str

    @property
    def description(self) -> str:
        case = self.case
        what = " * ".join(filter(None, (case.in1, case.in2))) + f" -> {case.out}"
        details = [
            f"{case.custom.subscripts.rstrip('+')} of sizes {case.custom.sizes}" if case.custom else what,
            " ".join(sorted({mode for *_, mode, _ in case.instructions})) or case.kind * case.on_graph,
            "shared" * (case.shared and not case.species),
            f"radial {case.radial}" * bool(case.radial),
            f"{case.species} species" * bool(case.species),
            f"degree {case.degree}" * bool(case.degree),
        ]
        return "; ".join(filter(None, details))


def count_weights(coupling: Coupling) -> int:
    return sum(math.prod(path.path_shape) for path in normalize_instructions(coupling) if path.has_weight)


def _multiplicity(rng: random.Random, most: int = 200) -> int:
    return round(most ** (rng.random() ** 0.6))


def _degrees(rng: random.Random, most: int = 4) -> list[int]:
    lmax = rng.randint(1, LMAX)
    return [*sorted(rng.sample(range(lmax), min(lmax, rng.randrange(most)))), lmax]


def _irreps(rng: random.Random, most: int = 200) -> str:
    return "+".join(f"{_multiplicity(rng, most)}x{l}{rng.choice('eo')}" for l in _degrees(rng))


def _with_multiplicities(rng: random.Random, irreps: Sequence[Irrep], most: int = 200) -> str:
    return "+".join(f"{_multiplicity(rng, most)}x{ir}" for ir in irreps)


def _reachable(rng: random.Random, first: str, second: str) -> list[Irrep]:
    found = sorted({ir for _, a in Irreps(first) for _, b in Irreps(second) for ir in a * b if ir.l <= LMAX})
    return [found[n] for n in sorted(rng.sample(range(len(found)), min(len(found), rng.randint(2, 5))))]


def _coupled(case: Case, coupling: Coupling) -> Candidate:
    first, second, output, paths = coupling
    weights = count_weights(coupling)
    pairs = sum(first[i].ir.dim * second[j].ir.dim for i, j, *_ in paths)
    row = first.dim + second.dim + output.dim + weights * (not case.shared)
    quick = len(paths) <= MOST_PATHS and pairs <= MOST_PAIRS
    return Candidate(case, row, weights * (case.radial or 1), quick and len(paths) > 1)


def _product(rng: random.Random, family: str, kind: Kind, radial: bool = False) -> Candidate:
    on_graph = family == "convolution"
    first = _irreps(rng, 200 if kind == "uvu" else 80)
    second = _irreps(rng, 1 if kind == "uvu" or on_graph else rng.choice([1, 4, 24]))
    out = _with_multiplicities(rng, _reachable(rng, first, second), 80 if kind == "uvw" else 1)
    shared = not on_graph and rng.random() < {"uvw": 0.7, "uvu": 0.3, "full": 0}[kind]
    case = Case(family, "", kind, first, second, out, 0, shared, radial=rng.randint(5, 130) * radial)
    couple = {"uvu": couplings.channelwise, "uvw": couplings.fully_connected, "full": couplings.full}[kind]
    return _coupled(case, couple(first, second, out))


def _instructed(rng: random.Random, modes: Sequence[str]) -> Candidate:
    """Paths of these modes. Those that need the same output block share it."""
    equal = {mode for mode in modes if CONNECTIONS[mode].y == "u" or "q" in CONNECTIONS[mode].weight}
    most = 200 if set(modes) <= {"uuu", "uuw"} else 40
    first = Irreps([(mul + 1, ir) for mul, ir in Irreps(_irreps(rng, most))])  # one channel has no pairs
    second = Irreps(_irreps(rng, most))
    if equal:
        second = Irreps([(rng.choice(list(first)).mul, ir) for _, ir in second])
    kept, weighted = _reachable(rng, str(first), str(second)), rng.random() < 0.75
    widths = {ir: _multiplicity(rng, most) for ir in kept}
    blocks: dict[tuple[int, Irrep], int] = {}
    paths: list[Instruction] = []
    for i, j, ir in [(i, j, ir) for i, a in enumerate(first) for j, b in enumerate(second) for ir in a.ir * b.ir]:
        mode, u, v = rng.choice(modes), first[i].mul, second[j].mul
        if ir in kept and (u == v or mode not in equal):
            extents = {"u": u, "v": v, "w": widths[ir], "q": u * (u - 1) // 2}
            block = math.prod(extents[letter] for letter in CONNECTIONS[mode].output), ir
            paths.append((i, j, blocks.setdefault(block, len(blocks)), mode, weighted or "w" in mode))
    output, shared = Irreps(list(blocks)), rng.random() < 0.5 and any(path[-1] for path in paths)
    sides = str(first), str(second), str(output)
    case = Case("instructions", "", "instructions", *sides, 0, shared, instructions=tuple(paths))
    return _coupled(case, Coupling(first, second, output, paths))


def _linear(rng: random.Random, by_species: bool) -> Candidate:
    source = Irreps(_irreps(rng))
    target = Irreps(_with_multiplicities(rng, [ir for _, ir in source]))
    species = rng.randint(2, 100) * by_species
    case = Case("linear", "", "linear", str(source), "", str(target), 0, shared=True, species=species)
    return Candidate(case, source.dim + target.dim, sum(a.mul * c.mul for a, c in zip(source, target, strict=True)))


def _harmonics(rng: random.Random) -> Candidate:
    out = harmonics(rng.randint(1, LMAX))
    return Candidate(Case("harmonics", "", "harmonics", "1o", "", out, 0), 3 + Irreps(out).dim, 1)


def _contraction(rng: random.Random) -> Candidate:
    mul, degree, degrees = _multiplicity(rng), rng.randint(2, 4), sorted({0, *_degrees(rng)})
    source, target = (
        Irreps("+".join(f"{mul}x{l}{'eo'[l % 2]}" for l in side)) for side in (degrees, degrees[: rng.randint(1, 3)])
    )
    case = Case("contraction", "", "contraction", str(source), "", str(target), 0, shared=True, degree=degree)
    monomials = math.comb(source.dim // mul + degree, degree) * target.dim // mul
    case = replace(case, species=rng.randint(1, 100))
    return Candidate(case, source.dim + target.dim, mul * monomials, monomials <= MOST_MONOMIALS)


def _custom(rng: random.Random) -> Candidate:
    """Each mode joins two operands or more, or is in one and the coefficients. It has two extents to pick from."""
    count, channels, components = rng.choice([3, 3, 4]), "uvw"[: rng.randint(1, 3)], "ijk"[: rng.randint(0, 3)]
    own = "".join(mode for mode in components if rng.random() < 0.7)
    operands = [""] * count
    for mode in rng.sample(channels + components, len(channels + components)):
        for operand in rng.sample(range(count), rng.randint(1 if mode in own else 2, 2 if mode in own else count)):
            operands[operand] += mode
    choices = {mode: (_multiplicity(rng, 100), _multiplicity(rng, 100)) for mode in channels}
    choices |= {mode: (rng.randint(2, 7), rng.randint(1, 2 * LMAX + 1)) for mode in components}
    segments: list[dict[tuple[tuple[int, ...], int], int]] = [{} for _ in operands]
    paths, products, unrolled = [], 0, 0
    for _ in range(rng.randint(2, 12)):
        extents = {mode: rng.choice(pair) for mode, pair in choices.items()}
        keys = [(tuple(extents[mode] for mode in modes), rng.randrange(2)) for modes in operands]
        paths.append(tuple(known.setdefault(key, len(known)) for known, key in zip(segments, keys, strict=True)))
        products += math.prod(extents.values())
        unrolled += math.prod(extents[mode] for mode in components)
    shapes = tuple(tuple(shape for shape, _ in known) for known in segments)
    custom, shared = Custom(f"{','.join(operands)}+{own}", shapes, tuple(paths)), rng.random() < 0.5
    case = Case("custom", "", "custom", "", "", "", 0, shared, custom=custom)
    return Candidate(case, sum(custom.sizes[shared:]), products, unrolled <= MOST_PAIRS and bool(operands[-1]))


_RECIPES: list[Callable[[random.Random], Candidate]] = [
    *[functools.partial(_product, family="convolution", kind="uvu")] * 3,
    *[functools.partial(_product, family="convolution", kind="uvu", radial=True)] * 3,
    functools.partial(_product, family="convolution", kind="uvw"),
    *[functools.partial(_product, family="channelwise", kind="uvu")] * 4,
    *[functools.partial(_product, family="fully-connected", kind="uvw")] * 5,
    *[functools.partial(_product, family="full", kind="full")] * 3,
    *[functools.partial(_linear, by_species=False)] * 4,
    *[functools.partial(_linear, by_species=True)] * 3,
    *[_harmonics] * 3,
    *[_contraction] * 4,
    *[functools.partial(_instructed, modes=modes) for modes in (*([mode] for mode in CONNECTIONS), [*CONNECTIONS])] * 2,
    *[_custom] * 9,
]
COUNT = len(_RECIPES)


def _dealt[T](rng: random.Random, values: Sequence[T]) -> list[T]:
    """One for each problem, in fixed proportions, so that no seed lacks any."""
    return rng.sample([values[number % len(values)] for number in range(COUNT)], COUNT)


def _case(rng: random.Random, recipe: Callable[[random.Random], Candidate], decade: float, dtype: str) -> Case:
    """A batch is cut to fit its problem, except the largest: for that, a problem is found that fits."""
    batch = round(10 ** (decade - rng.random() / 2 * (decade not in (DECADES[0], DECADES[-1]))))
    while True:
        case, row, products, acceptable = recipe(rng)
        fit = int(min(MOST_BYTES / row / (8 if dtype == "float64" else 4), MOST_PRODUCTS / max(1, products)))
        needed = MOST_ROWS if batch == MOST_ROWS else case.nearest_batch(1)
        if acceptable and products <= MOST_WEIGHTS and fit >= needed:
            return replace(case, batch=min(batch, fit))


def draw(seed: int) -> list[Drawn]:
    rng = random.Random(seed)
    methods = ["", DESCRIPTOR, COMPILED, "", DESCRIPTOR, f"{DESCRIPTOR} {COMPILED}"]
    recipes, decades = _dealt(rng, _RECIPES), _dealt(rng, DECADES)
    dtypes = _dealt(rng, ["float32", "float32", "float64"])
    problems = []
    for number, (layout, method) in enumerate(zip(_dealt(rng, LAYOUTS), _dealt(rng, methods), strict=True)):
        case = replace(_case(rng, recipes[number], decades[number], dtypes[number]), name=f"{seed}-{number}")
        if case.custom and DESCRIPTOR not in method:
            method = f"{DESCRIPTOR} {method}".strip()
        layout = LAYOUTS[0] if case.kind in ("harmonics", "custom") else layout
        problems.append(Drawn(seed, number, case, dtypes[number], layout, method))
    return problems
