"""The sweep of drawn problems, on the CPU."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

import stp
from bench import accuracy, adapters, einsum, ranking, sweep
from bench.cases import CASES, FAMILIES
from bench.draw import draw
from bench.jobs import Settings, remaining
from bench.measure import Measurement
from bench.problem import Instance
from bench.results import Results
from bench.variants import LIBRARIES, Variant
from stp.descriptors.instructions import CONNECTIONS
from tests.test_bench import CPU, MACHINE, SMALL, Unsupervised, own_environment  # noqa: F401

DRAWN = draw(1)


@pytest.mark.parametrize("seed", [2, 3])
def test_a_draw_repeats_and_has_every_kind(seed):
    problems = draw(seed)
    cases = [drawn.case for drawn in problems]
    assert problems == draw(seed)
    assert len({case.id for case in cases} - {drawn.case.id for drawn in DRAWN}) == 60
    assert len({replace(case, name="") for case in cases} - {replace(d.case, name="") for d in DRAWN}) > 55
    assert {case.family for case in cases} == {*FAMILIES, "instructions", "custom"}
    assert {path[3] for case in cases for path in case.instructions} == set(CONNECTIONS)
    assert {case.kind for case in cases if case.species} == {"linear", "contraction"}
    assert any(case.radial for case in cases)
    assert (min(case.batch for case in cases), max(case.batch for case in cases)) == (1, 1_000_000)
    assert {drawn.dtype for drawn in problems} == {"float32", "float64"}
    assert {drawn.layout for drawn in problems} == {"mul_ir", "ir_mul"}
    assert {drawn.method for drawn in problems} == {"", "descriptor", "compiled", "descriptor compiled"}
    blocks = [block for case in cases if case.in1 for block in stp.Irreps(case.in1)]
    assert {ir.l for _, ir in blocks} == set(range(7))
    assert len({mul for mul, _ in blocks if mul % 2}) > 10
    assert not {case.in1 for case in cases} & {case.in1 for case in CASES} - {"1o"}
    for drawn in problems:
        if not drawn.case.on_graph:
            assert Instance(drawn.case, drawn.case.batch, getattr(torch, drawn.dtype), CPU).least_bytes(0) < 1.2e9


def test_plain_einsum_agrees_with_the_evaluator():
    for case in [drawn.case for drawn in DRAWN if drawn.case.custom]:
        instance = Instance(case, 2, torch.float64, CPU)
        inputs = [instance.draw(n) for n in range(len(instance.problem.inputs))]
        expected = stp.evaluate(einsum.descriptor_of(case.custom), *inputs)
        assert np.linalg.norm(expected) > 0.1
        np.testing.assert_allclose(accuracy._module(case, torch.float64, CPU)(*inputs), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "descriptor") for name in ("species", "harmonics", "contraction", "radial")), ("linear", "compiled")],
)
def test_each_way_of_calling_computes_what_e3nn_does(name, method, monkeypatch):
    graphs = []
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g))
    instance = Instance(SMALL[name], SMALL[name].batch, torch.float32, CPU)
    runner = adapters.build(Variant(LIBRARIES["stp"], "ir_mul", method), instance.problem, CPU)
    errors = accuracy.errors(runner, instance, 0, runner.step(instance, 0)(), accuracy.reference(instance, 0, False))
    assert 0 < errors["output"] < 1e-5
    assert bool(graphs) == (method == "compiled")


def tiny(family):
    drawn = next(drawn for drawn in DRAWN if drawn.case.family == family)
    return replace(drawn, case=replace(drawn.case, batch=20), dtype="float32", method="descriptor")


def test_a_tiny_run_is_checked_ranked_and_resumed(tmp_path):
    link, results, peers = Unsupervised(), Results(tmp_path / "sweep.json", MACHINE), ["e3nn", "einsum"]
    jobs = [job for family in ("instructions", "custom") for job in sweep.jobs_of(tiny(family), 1, peers, False)]
    for job in jobs:
        measurement = Measurement(Settings("cpu", 1e-3, 10, tmp_path), job, link, CPU)
        for point in job.points:
            measurement.report(point, measurement.time)
    results.add(link.records)
    assert [record["library"] for record in link.records[::2]] == ["stp", "e3nn", "stp", "einsum"]
    assert all(0 < max(record["errors"].values()) < 2e-6 for record in link.records)
    assert ranking.section(results, tmp_path, "").count(" of 2 ") == 4

    results = Results.load(results.path)
    assert not remaining(jobs, results, [])
    assert len(remaining(sweep.jobs_of(tiny("custom"), 10, peers, False), results, [])) == 2
    assert len(remaining(sweep.jobs_of(draw(2)[tiny("custom").number], 1, [], False), results, [])) == 1


def test_the_report_ranks_each_seed_and_scale_apart(tmp_path):
    results = Results(tmp_path / "sweep.json", MACHINE)

    def add(family, scale, ours, peer, least_bytes, seed=1):
        drawn = tiny(family)
        drawn = replace(drawn, seed=seed, case=replace(drawn.case, name=f"{seed}-{drawn.number}"))
        for job, ms in zip(sweep.jobs_of(drawn, scale, ["e3nn"], False), (ours, peer), strict=True):
            figures = {"ms": ms, "least_bytes": least_bytes, "least_flops": 0, "peak_bytes": 1e6 * scale}
            results.add([job.record(point, "ok", **figures) for point in job.points])

    add("full", 1, ours=1, peer=8, least_bytes=1e7)
    add("linear", 1, ours=2, peer=1, least_bytes=2e9)
    add("full", 10, ours=9, peer=90, least_bytes=1e8)
    add("linear", 10, ours=30, peer=300, least_bytes=2e10)
    add("full", 1, ours=1, peer=5, least_bytes=1e9, seed=2)
    usual, larger, other = ranking.section(results, tmp_path, "").split("### Seed ")[1:]
    assert "| Forward | 2.00x, slower in 1 of 2 | 2.00x, slower in 1 of 2 | 10.0x |" in usual
    by_peer, by_floor = usual.split("By the floor")
    assert by_peer.index("| linear") < by_peer.index("| full")
    assert by_floor.index("| full") < by_floor.index("| linear")
    assert "faster than the rows in 2 of 4" in larger
    assert f"| {tiny('linear').number} | Forward | 10.0x | 15.0x | 10.0x |" in larger
    assert "5.00x, slower in 0 of 1" in other
