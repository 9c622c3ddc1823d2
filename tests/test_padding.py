"""Sums over the pairs u < v, which kernels take as rectangles."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import stp
from stp.codegen import planner
from stp.codegen.plan import KINDS
from stp.codegen.triangles import find_triangles
from stp.derivatives import vjp
from stp.ir import BATCHED, SHARED, Access, Buffer, Indexed, Program, Term
from stp.passes import normalize
from tests.test_backends import check
from tests.test_planner import backward, explained, kinds, planned, program


def pairs(mode, mul, layout="mul_ir", x="1o", y="1e", output="1o"):
    width = 3 if mode == "u<vw" else mul * (mul - 1) // 2
    paths = [(0, 0, 0, mode, True), (0, 1, 0, mode, True)]
    return stp.descriptors.tensor_product(
        f"{mul}x{x}", f"{mul}x{y}+{mul}x{y}", f"{width}x{output}", paths, layout=layout
    )


@pytest.fixture
def padded(monkeypatch):
    """Pads every triangle, and lists the plans."""
    plans = []

    def plan(program, target):
        plans.append(planner._plan(program, target, padded=True))
        return plans[-1]

    monkeypatch.setattr("stp.runtime.routine.plan", plan)
    monkeypatch.setattr("stp.runtime.routine._LIVE", {})
    monkeypatch.setenv("STP_CACHE_DIR", "")
    return plans


@pytest.mark.parametrize("weights", [BATCHED, SHARED, Indexed(0)], ids=repr)
@pytest.mark.parametrize(("mode", "layout"), [("u<vw", "mul_ir"), ("u<vw", "ir_mul"), ("uvu<v", "mul_ir")])
def test_padded_pairs_and_their_gradients(mode, layout, weights, padded, device, poisoned):
    forward = program(pairs(mode, 6, layout, x="0e", y="1o"), weights, BATCHED, BATCHED)
    for each in forward, backward(forward):
        check(each, "tile" if layout == "ir_mul" else "triton", device, 0, 3, group=True, dtype=torch.float32)
        assert "pad" in kinds(padded[-1])


@pytest.mark.parametrize("weights", [BATCHED, SHARED, Indexed(1)], ids=repr)
def test_padded_pairs_on_a_graph_in_pieces(weights, padded, device, poisoned, monkeypatch):
    monkeypatch.setattr(planner, "PIECE_BYTES", 1)
    forward = program(pairs("u<vw", 6, x="0e", y="0e", output="0e"), weights, Indexed(1), BATCHED, output=Indexed(0))
    second = vjp(backward(forward), range(4), range(3))
    for each in backward(forward), second:
        check(each, "tile", device, 1, 3, group=True)
        assert "pad" in kinds(padded[-1]) and (padded[-1].piece == 1 or weights != BATCHED)


def test_a_rectangle_of_several_blocks(padded, device, poisoned):
    forward = program(pairs("u<vw", 21, x="0e", y="0e", output="0e"), BATCHED, BATCHED, BATCHED)
    check(backward(forward), "triton", device, 0, 2, group=False)
    assert padded[-1].steps[0].kernel.jobs == 4


@pytest.mark.parametrize("seed", range(24))
def test_runs_that_get_shorter_beside_any_other_operands(seed, padded, device, poisoned):
    """Each operand is packed, stands still, keeps its end, or moves evenly. An output may then overlap itself."""
    rng, terms = np.random.default_rng(seed), []
    ways = rng.permutation([0, *rng.choice(4, 2, p=[0.3, 0.05, 0.35, 0.3])])
    for t, packed in enumerate([0, 6, 11, 15, 18, 20][: 4 + seed % 3]):
        offsets = packed, 0, t, 2 * t
        output, *factors = (Access(n // 2, 2 * offsets[way] + n, (2, 1)) for n, way in enumerate(ways))
        terms.append(Term(output, (*factors, Access(2, 0, (0, 1))), (6 - t, 2), (((), 2.0),)))
    if seed % 4 == 0:  # a second triangle, which shares columns with the first
        terms += [replace(term, output=replace(term.output, offset=term.output.offset + 2)) for term in terms]
    output = Buffer(46, SHARED if seed % 2 else BATCHED)
    check(Program((Buffer(44), Buffer(44), Buffer(2)), (output,), tuple(terms)), "triton", device, seed, 3, group=False)


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_a_triangle_takes_all_its_runs(layout):
    triangles, others = find_triangles(normalize(program(pairs("u<vw", 9, layout), SHARED, BATCHED, BATCHED)).terms)
    assert [len(triangle.terms) for triangle in triangles] == [8, 8] and not others


def test_shared_pairs_are_padded_once_they_are_long():
    short, long = (
        program(pairs("u<vw", mul, x="3o", y="4e", output="5o"), SHARED, BATCHED, BATCHED) for mul in (5, 30)
    )
    assert "pad" not in kinds(planned(short)) and "pad" not in kinds(planned(long, backend="lane"))
    assert [KINDS[type(step.kernel)] for step in planned(backward(long)).steps].count("pad") == 2
    assert "group 1: 29 x 29 x 3" in explained(planned(long))


def test_pairs_in_each_row_are_padded_only_if_no_kernel_would_take_them():
    forward = program(pairs("u<vw", 20, x="4o", y="4e", output="4o"), BATCHED, BATCHED, BATCHED)
    assert "pad" not in kinds(planned(forward))
    assert "pad" in kinds(found := planned(backward(forward))) and "matmul" not in kinds(found)
