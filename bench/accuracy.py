"""Errors against e3nn in float64, on the very tensors that are timed.

A result with rows is compared on a sample of them. The gradient of a shared operand sums over the whole batch,
so its reference does too, a chunk of rows at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench.adapters import Runner
from bench.cases import Case
from bench.problem import Graph, Instance, Operand, differentiate, problem_of
from bench.results import IMPRECISE, OK, WRONG

LIMITS = {torch.float32: 2e-6, torch.float64: 1e-13}
ROUNDING = 2.0**-24
"""Plain float32 arithmetic is taken to err by at least one rounding, even where it was lucky."""
FEWEST_TO_COMPARE = 100
"""On fewer numbers, two equally good computations can differ twofold in error by chance."""
SAMPLED_NODES = 6
SAMPLED_CHANNELS = 2


@dataclass(frozen=True)
class Expected:
    where: tuple[Tensor | slice, ...]
    values: Tensor
    plain_error: float | None = None
    """The error of e3nn itself in float32."""


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected).norm() / expected.norm())


def errors(
    runner: Runner, instance: Instance, order: int, results: Sequence[Tensor], expected: dict[str, Expected]
) -> dict[str, float]:
    found = {}
    for (name, operand), result in zip(instance.problem.results(order).items(), results, strict=True):
        if name in expected:
            wanted = runner.convert(operand, expected[name].values) / runner.scale
            error = relative_error(result.detach()[expected[name].where], wanted)
            found[name] = error if math.isfinite(error) else math.inf
    return found


def verdict(found: dict[str, float], expected: dict[str, Expected], dtype: torch.dtype) -> dict[str, str]:
    """The status of these errors, with a note on the worst if one is past a limit."""
    plain = {name: 2 * max(error, ROUNDING) for name in found if (error := expected[name].plain_error) is not None}
    for status, limits in ((WRONG, dict.fromkeys(found, LIMITS[dtype])), (IMPRECISE, plain)):
        excess, name = max(((found[name] / limit, name) for name, limit in limits.items()), default=(0, ""))
        if excess > 1:
            return {"status": status, "note": f"{name} errs by {found[name]:.2e}; the limit is {limits[name]:.2e}"}
    return {"status": OK}


def reference(instance: Instance, top_order: int, thorough: bool) -> dict[str, Expected]:
    """What every result up to an order should be. Only a thorough reference has sums and plain float32's errors."""
    arguments = [instance.draw(i) for i in range(len(instance.problem.arguments(top_order)))]
    exact = _evaluate(instance, arguments, top_order, torch.float64, thorough)
    if not thorough or instance.dtype == torch.float64:
        return exact
    plain = _evaluate(instance, arguments, top_order, torch.float32, thorough)
    return exact | {
        name: replace(expected, plain_error=relative_error(plain[name].values, expected.values))
        for name, expected in exact.items()
        if expected.values.numel() >= FEWEST_TO_COMPARE
    }


def _evaluate(
    instance: Instance, arguments: list[Tensor], top_order: int, dtype: torch.dtype, sums: bool
) -> dict[str, Expected]:
    rows, nodes = _sample(instance)
    found = {}
    for name, (operand, values) in _on_rows(instance, arguments, rows, top_order, dtype).items():
        if operand.rows == "batch":
            found[name] = Expected((rows,), values)
        elif operand.rows == "nodes":
            found[name] = Expected((nodes,), values[nodes])
    if sums and top_order > 0 and instance.problem.has_shared_input:
        found |= _sums(instance, arguments, top_order, dtype)
    return found


def _sample(instance: Instance) -> tuple[Tensor, Tensor]:
    """Rows and nodes from the first to the last. On a graph, the rows are all the edges that touch those nodes."""

    def spread(count: int, total: int) -> Tensor:
        return torch.linspace(0, total - 1, min(count, total), dtype=torch.float64).round().long().to(instance.device)

    graph = instance.graph
    if graph is None:
        rows = spread(max(128, 2**20 // _row_size(instance)), instance.batch)
        return rows, rows
    nodes = spread(SAMPLED_NODES, graph.nodes)
    return (torch.isin(graph.senders, nodes) | torch.isin(graph.receivers, nodes)).nonzero()[:, 0], nodes


def _row_size(instance: Instance) -> int:
    """About how many numbers e3nn holds for each row."""
    problem, degree = instance.problem, instance.case.degree
    if custom := instance.case.custom:
        return sum(math.prod(custom.extents(path).values()) for path in custom.paths)
    if degree:
        channels = problem.in1[0].mul
        return 2 * degree * channels * math.comb(problem.in1.dim // channels + degree, degree)
    pairs = problem.in1.dim * max(1, problem.in2.dim, instance.case.species)
    return pairs + problem.out.dim + problem.weights * (not instance.case.shared)


def _sums(instance: Instance, arguments: list[Tensor], top_order: int, dtype: torch.dtype) -> dict[str, Expected]:
    where: tuple[Tensor | slice, ...] = (slice(None),)
    if instance.case.kind == "uvu" and instance.case.radial:
        instance, arguments, columns = _few_channels(instance, arguments, top_order)
        where = (slice(None), columns)
    chunk = max(1, 2 ** (23 if instance.device.type == "cpu" else 27) // _row_size(instance))
    totals: dict[str, Tensor] = {}
    for rows in torch.arange(instance.batch, device=instance.device).split(chunk):
        for name, (operand, values) in _on_rows(instance, arguments, rows, top_order, dtype).items():
            if operand.rows == "shared":
                totals[name] = totals.get(name, 0) + values
    return {name: Expected(where, total) for name, total in totals.items()}


def _few_channels(instance: Instance, arguments: list[Tensor], top_order: int) -> tuple[Instance, list[Tensor], Tensor]:
    """Channels of a channelwise product are independent, so the last few of each block make a cheap problem."""

    def last(blocks: list[tuple[int, int]]) -> Tensor:
        pieces = torch.arange(sum(mul * dim for mul, dim in blocks)).split([mul * dim for mul, dim in blocks])
        kept = [piece[-SAMPLED_CHANNELS * dim :] for piece, (_, dim) in zip(pieces, blocks, strict=True)]
        return torch.cat(kept).to(instance.device)

    problem = instance.problem
    columns = {
        "x": last([(mul, ir.dim) for mul, ir in problem.in1]),
        "output": last([(mul, ir.dim) for mul, ir in problem.out]),
        "matrix": last([(mul, 1) for mul, _ in problem.out]),
    }
    pairs = zip(problem.arguments(top_order), arguments, strict=True)
    narrowed = [values[:, columns[operand.name]] if operand.name in columns else values for operand, values in pairs]
    case = replace(instance.case, in1="+".join(f"{min(mul, SAMPLED_CHANNELS)}x{ir}" for mul, ir in problem.in1))
    return replace(instance, case=case), narrowed, columns["matrix"]


def _on_rows(
    instance: Instance, arguments: list[Tensor], rows: Tensor, top_order: int, dtype: torch.dtype
) -> dict[str, tuple[Operand, Tensor]]:
    """Every result up to an order, from these rows of the batch alone."""
    problem, indices = instance.problem, instance.indices
    pairs = zip(problem.arguments(top_order), arguments, strict=True)
    taken = [(t[rows] if operand.rows == "batch" else t.detach()).to(dtype).requires_grad_() for operand, t in pairs]
    if isinstance(indices, Graph):
        indices = Graph(indices.senders[rows], indices.receivers[rows], indices.nodes)
    elif indices is not None:
        indices = indices[rows]
    call = problem.unfused(_module(instance.case, dtype, instance.device), indices)
    found = {}
    for order in range(top_order + 1):
        results = differentiate(call, taken[: len(problem.arguments(order))], order)
        for (name, operand), values in zip(problem.results(order).items(), results, strict=True):
            found[name] = operand, values.detach()
    return found


@functools.lru_cache(maxsize=4)
def _module(case: Case, dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # casting afterwards would keep float32's rounding in the coefficients
    try:
        return problem_of(case).e3nn_module().to(device)
    finally:
        torch.set_default_dtype(default)
