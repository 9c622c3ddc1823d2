"""Both back ends against the interpreter, on random programs."""

import weakref

import numpy as np
import pytest
import torch

import stp
from stp.codegen import mixing, planner
from stp.codegen.device import DEVICES
from stp.codegen.plan import Target
from stp.derivatives import vjp
from stp.interpret import interpret
from stp.ir import BATCHED, SHARED, Access, Buffer, Feature, Indexed, Program, Shared, Sizes, Term
from stp.lower import lower
from stp.passes import normalize
from stp.runtime.devices import limits
from stp.runtime.indices import RowIndex
from stp.runtime.routine import Routine
from tests.programs import random_call, random_matrix_program, random_program


def check(program, backend, device, seed, batch, group, dtype=torch.float64):
    inputs, sizes, indices = random_call(program, seed, batch)
    expected = interpret(program, inputs, sizes, indices)
    assert any(output.any() for output in expected)
    tensors = [
        torch.tensor(x[0] if isinstance(buffer.rows, Shared) else x, device=device, dtype=dtype)
        for x, buffer in zip(inputs, program.inputs, strict=True)
    ]
    prepared = [
        RowIndex.of("index", torch.tensor(index, device=device), rows, group).tensor
        for index, rows in zip(indices, sizes.indexed, strict=True)
    ]
    results = Routine.of(normalize(program), backend).execute(tensors, prepared, [batch, *sizes.indexed])
    for ours, theirs in zip(results, expected, strict=True):
        error = np.linalg.norm(ours.cpu().double().numpy().reshape(theirs.shape) - theirs)
        assert error <= (1e-13 if dtype == torch.float64 else 2e-6) * np.linalg.norm(theirs)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed, backend, device, poisoned):
    dtype = torch.float32 if seed % 3 == 0 else torch.float64
    check(random_program(seed), backend, device, seed, 7, group=seed % 2 == 0, dtype=dtype)


@pytest.mark.parametrize("seed", range(100, 116))
def test_channels_that_span_several_blocks(seed, device, poisoned):
    check(random_program(seed, channels=(2, 48, 96, 130)), "triton", device, seed, 3, group=seed % 2 == 0)


@pytest.mark.parametrize("seed", range(200, 216))
def test_owners_with_more_rows_than_a_run(seed, device, poisoned):
    check(random_program(seed, channels=(3, 32)), "triton", device, seed, 150, group=True)


@pytest.mark.parametrize("seed", range(200, 216))
@pytest.mark.parametrize("few_rows", [False, True])
def test_plans_for_few_and_many_rows(seed, few_rows, device, poisoned, monkeypatch):
    monkeypatch.setattr("stp.runtime.routine.many_rows", lambda program: 1000 * few_rows)
    monkeypatch.setattr(planner, "_quick_rows", lambda program, steps: 1000)
    monkeypatch.setattr("stp.runtime.routine.limits", lambda device, backend: limits(device, "triton"))
    monkeypatch.setattr("stp.runtime.routine._LIVE", {})
    check(random_program(seed, channels=(3, 32)), "auto", device, seed, 70, group=True)


@pytest.mark.parametrize("seed", range(300, 330))
def test_deterministic_plans(seed, device, deterministic):
    program = random_program(seed, channels=(2, 3, 96) if seed % 3 else (4, 10))
    check(program, "triton", device, seed, 5 if seed % 3 else 70, group=seed % 2 == 0)


@pytest.fixture(params=["fused", "split"])
def mixed(request, monkeypatch):
    """Where the planner has the choice, it takes this way to mix channels."""
    monkeypatch.setattr(mixing, "SCRATCH_COST", 10**9 if request.param == "fused" else 0)
    monkeypatch.setattr("stp.runtime.routine._LIVE", {})
    monkeypatch.setenv("STP_CACHE_DIR", "")
    return request.param


@pytest.mark.parametrize("seed", range(24))
def test_a_matrix_and_its_gradient_on_tiles(seed, mixed, device, poisoned):
    forward = normalize(random_matrix_program(seed, SHARED if seed % 4 < 2 else Indexed(0)))
    for program in forward, vjp(forward, [0], [0]):
        check(program, "tile", device, seed, 9, group=True, dtype=torch.float32 if seed % 3 else torch.float64)


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize(("channels", "components"), [(3, 5), (23, 7), (6, 39), (70, 36), (132, 3)])
def test_interleaved_outputs_of_ragged_and_long_channels(channels, components, scattered, device, poisoned):
    descriptor = stp.SegmentedTensorProduct.from_subscripts("ui,j,uk+ijk")
    coefficients = np.random.default_rng(channels).normal(size=(2, 1, components))
    descriptor.add_path(None, None, None, c=coefficients, dims={"u": channels})
    program = normalize(lower(descriptor)).with_rows([BATCHED] * 2, [Indexed(0) if scattered else BATCHED])
    check(program, "lane", device, channels, 5, group=channels % 2 == 0, dtype=torch.float32)


@pytest.mark.parametrize("seed", range(12))
def test_row_kernels_through_second_derivatives(seed, device, poisoned):
    program = normalize(random_matrix_program(seed, BATCHED))
    for _ in range(2 + (seed < 4)):
        assert "of its own" in planner.plan(program, Target(DEVICES["h100"], 4, "tile")).explain(Sizes(1, (1, 1)))
        check(program, "tile", device, seed, 3, group=True, dtype=torch.float32 if seed % 3 else torch.float64)
        program = vjp(program, range(len(program.inputs)), range(len(program.outputs)))


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_pairs_of_channels_are_one_product(layout, mixed, device, poisoned):
    descriptor = stp.descriptors.tensor_product("5x1o", "5x1o", "16x1e", [(0, 0, 0, "u<vw", True)], layout=layout)
    forward = normalize(lower(descriptor)).with_rows([SHARED, BATCHED, BATCHED], [BATCHED])
    for program in forward, vjp(forward, [0, 1, 2], [0]):
        check(program, "tile", device, 0, 5, group=False)


@pytest.mark.parametrize("seed", range(24))
def test_tile_kernels_through_second_derivatives(seed, device, poisoned):
    program = normalize(random_matrix_program(seed, SHARED if seed % 4 < 2 else Indexed(0)))
    for _ in range(2 + (seed < 6)):
        check(program, "tile", device, seed, 9, group=True, dtype=torch.float32 if seed % 3 else torch.float64)
        program = vjp(program, range(len(program.inputs)), range(len(program.outputs)))


@pytest.mark.parametrize("seed", range(400, 440))
def test_random_programs_on_tiles(seed, mixed, device, poisoned):
    program = random_program(seed, channels=(2, 5, 18), rows=(SHARED, BATCHED, BATCHED, Indexed(0)))
    check(program, "tile", device, seed, 7, group=True)


@pytest.fixture
def split_product(monkeypatch):
    """A product whose coupling and matrix meet in scratch space."""
    monkeypatch.setattr(mixing, "SCRATCH_COST", 0)
    monkeypatch.setattr("stp.runtime.routine._LIVE", {})
    descriptor = stp.descriptors.fully_connected_tensor_product("21x2e", "1o+2x4e", "5x1o+41x2e")
    return normalize(lower(descriptor)).with_rows([SHARED, BATCHED, BATCHED], [BATCHED])


@pytest.fixture
def allocations(monkeypatch, poisoned):
    """Lists the shape of each tensor that a kernel asks for, and those of the earlier ones that still exist then."""
    made, found = [], []

    def allocate(rows, size, dtype, device):
        found.append(((rows, size), [tuple(x.shape) for earlier in made if (x := earlier()) is not None]))
        made.append(weakref.ref(tensor := torch.empty(rows, size, dtype=dtype, device=device)))
        return tensor

    monkeypatch.setattr("stp.runtime.runners.allocator", lambda *given: lambda: allocate(*given))
    return found


def test_pieces_write_straight_into_the_outputs(split_product, allocations, device, monkeypatch):
    monkeypatch.setattr(planner, "PIECE_BYTES", 1)
    for program in split_product, vjp(split_product, [0, 1, 2], [0]):
        check(program, "tile", device, 0, 3, group=False)
        shapes = {shape for shape, _ in allocations}
        assert shapes and shapes.isdisjoint((1, buffer.size) for buffer in program.outputs if buffer.rows == BATCHED)


def test_scratch_space_is_freed_after_its_last_use(split_product, allocations, device):
    program = vjp(split_product, [0, 1, 2], [0])
    check(program, "tile", device, 0, 3, group=False)
    found = planner.plan(normalize(program), Target(limits(device, "tile"), 8, "tile"))
    needed = {*found.steps[-1].inputs, *range(len(program.inputs), len(program.inputs) + len(program.outputs))}
    kept = [n for n in needed if n >= len(program.inputs) and found.buffers[n].rows == BATCHED]
    assert len(kept) < sum(buffer.rows == BATCHED for buffer in found.buffers[len(program.inputs) :])
    _, alive = next(entry for entry in reversed(allocations) if entry[0][1] == program.outputs[0].size)
    assert sorted(alive) == sorted((3, found.buffers[n].size) for n in kept)


def test_a_sum_made_after_the_last_piece_keeps_what_the_pieces_added(device, deterministic, monkeypatch):
    """Tied weights: a shared output takes a radial matrix's gradient, and partial sums that are added up last."""
    monkeypatch.setattr(planner, "PIECE_BYTES", 128)
    one = (((), 1.0),)
    hidden, gathered, batched = Access(0, 0, (1, 0)), Access(1, 0, (0, 1)), Access(2, 0, (0, 1))
    radial = Term(Access(0, 0, (8, 1)), (hidden, gathered, batched), (4, 8), one)
    summed = Term(Access(0, 0, (0,)), (Access(2, 0, (1,)),), (96,), one)
    inputs = Buffer(4), Buffer(8, Indexed(0)), Buffer(96)
    check(Program(inputs, (Buffer(32, SHARED),), (radial, summed)), "tile", device, 0, 7, group=True)


def test_a_layout_restored_after_the_last_piece_keeps_what_the_pieces_added(device, poisoned, monkeypatch):
    """The gradient of `x` comes from a lane kernel, in another layout, and from a matrix product after it."""
    monkeypatch.setattr(planner, "PIECE_BYTES", 1)
    monkeypatch.setattr("stp.runtime.routine.many_rows", lambda program: 0)
    monkeypatch.setattr("stp.runtime.routine.limits", lambda device, backend: limits(device, "triton"))
    monkeypatch.setattr("stp.runtime.routine._LIVE", {})
    paths = [(0, 0, 0, "uvu", True), (0, 0, 1, "uvw", True)]
    descriptor = stp.descriptors.tensor_product("32x1o", "4x1o", "32x1e+8x2e", paths)
    forward = normalize(lower(descriptor)).with_rows([SHARED, Indexed(1), BATCHED], [Indexed(0)])
    check(vjp(forward, [1], [0]), "auto", device, 0, 3, group=True)


@pytest.mark.parametrize("rows", [BATCHED, Indexed(1)])
def test_a_feature_is_computed_beside_a_matrix(rows, mixed, device, poisoned):
    matrix, x, square = Access(0, 0, (16, 1)), Access(1, 0, (2, 0)), Access(1, 32, (0, 0))
    output, one = Access(0, 0, (0, 1)), (((), 1.0),)
    products = (matrix, x), (matrix, x, square), (Access(1, 0, (0, 1)), square)
    inputs = Buffer(256, SHARED), Buffer(32, rows, (Feature(((1.0, (0, 0)),), ()),))
    program = Program(inputs, (Buffer(16, Indexed(0)),), tuple(Term(output, p, (16, 16), one) for p in products))
    check(program, "tile", device, 0, 3, group=True)


def test_scratch_space_is_zero_where_all_its_terms_cancel(device, poisoned):
    """No kernel computes the cross product of a vector with itself, but the weights' gradient reads it."""
    descriptor = stp.descriptors.tensor_product("4x1e", "4x1e", "18x1e", [(0, 0, 0, "uuw", True)])
    square = stp.SegmentedPolynomial([72, 12], [54], [(descriptor, (0, 1, 1), 0)])
    program = vjp(normalize(lower(square)), [0], [0])
    inputs = [torch.randn(3, b.size, device=device) for b in program.inputs]
    (gradient,) = Routine.of(program, "tile").execute(inputs, [], [3])
    assert program.terms and gradient.shape == (3, 72) and not gradient.any()


def test_tied_matrices_a_row_apart_are_not_one_wide_product(device, poisoned, monkeypatch):
    """The second's columns follow the first's, but so does the first's next row."""
    monkeypatch.setattr("stp.runtime.routine.many_rows", lambda program: 0)
    monkeypatch.setattr("stp.runtime.routine.limits", lambda device, backend: limits(device, "triton"))
    monkeypatch.setattr("stp.runtime.routine._LIVE", {})
    hidden, gathered, one = Access(0, 0, (1, 0)), Access(1, 0, (0, 1)), (((), 1.0),)
    terms = (Term(Access(0, n, (16, 1)), (hidden, gathered, Access(2, n, (0, 1))), (16, 16), one) for n in (0, 16))
    inputs = Buffer(16), Buffer(16, Indexed(0)), Buffer(32)
    check(Program(inputs, (Buffer(17 * 16, SHARED),), tuple(terms)), "auto", device, 0, 5, group=True)
