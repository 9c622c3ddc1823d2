import itertools
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from stp.codegen import matmul as planning
from stp.codegen.device import DEVICES, MIB
from stp.codegen.matmul import arrange, plan_matmul
from stp.codegen.matmul_steps import volume
from stp.codegen.matmul_terms import partition
from stp.derivatives import vjp
from stp.descriptor import SegmentedTensorProduct
from stp.descriptors.harmonic_recurrence import HarmonicRecurrence
from stp.descriptors.harmonics import harmonic_irreps, spherical_harmonics
from stp.descriptors.linear_maps import linear
from stp.descriptors.products import (
    channelwise_tensor_product,
    elementwise_tensor_product,
    full_tensor_product,
    fully_connected_tensor_product,
    tensor_product,
)
from stp.evaluator import evaluate
from stp.interpret import interpret
from stp.ir import BATCHED, SHARED, Access, Buffer, Indexed, Program, Sizes, Term
from stp.lower import lower
from stp.passes import flatten, normalize
from stp.runtime import matmul
from stp.runtime.matmul import MatmulRunner
from tests.programs import random_call, random_program

CPU, GPU = DEVICES["cpu"], DEVICES["h100"]
SMALL, SH, WIDE = "3x0e+4x1o+2x1o+2x2e", "0e+1o+2e", "128x0e+128x1o+128x2e"
FAMILIES = {
    "channelwise": lambda layout: channelwise_tensor_product(SMALL, SH, SH, layout=layout),
    "channelwise-uv": lambda layout: channelwise_tensor_product("3x0e+4x1o", "2x0e+3x1o", layout=layout),
    "connected": lambda layout: fully_connected_tensor_product(SMALL, SH, "2x0e+3x1o+2x2e", layout=layout),
    "connected-uvw": lambda layout: fully_connected_tensor_product("3x0e+4x1o", "2x0e+3x1o", SMALL, layout=layout),
    "connected-w": lambda layout: fully_connected_tensor_product(SH, SH, SMALL, layout=layout),
    "linear": lambda layout: linear(SMALL, "2x0e+3x1o+3x2e+2x3o", layout=layout),
    "full": lambda layout: full_tensor_product("3x0e+4x1o", "2x1o+2e", layout=layout),
    "elementwise": lambda layout: elementwise_tensor_product("3x0e+4x1o", "3x1o+4x2e", layout=layout),
    "harmonics": lambda layout: spherical_harmonics(range(5), layout=layout),
}


def program_of(descriptor, first=BATCHED):
    program = normalize(lower(descriptor))
    return program.with_rows([first] + [BATCHED] * (len(program.inputs) - 1), [BATCHED])


def gradient(program):
    return vjp(program, range(len(program.inputs)), range(len(program.outputs)))


def flattened(program):
    terms = (flat for term in program.terms for flat in flatten(term, range(term.rank, len(term.extents))))
    return normalize(program.with_terms(terms))


def run(plan, inputs, sizes, indices, device, dtype=torch.float64):
    """Inputs lie at an offset between NaNs, and must come back unchanged."""
    for scratch in itertools.chain(*matmul._IDLE.values()):
        scratch[: plan.scratch(sizes.batch)] = torch.nan
    padded = [torch.tensor(np.r_[np.nan, x.ravel(), np.nan], dtype=dtype, device=device) for x in inputs]
    before = [tensor.clone() for tensor in padded]
    tensors = [tensor[1:-1].view(x.shape) for tensor, x in zip(padded, inputs, strict=True)]
    numbers = [torch.tensor(index, dtype=torch.int32, device=device) for index in indices]
    outputs = MatmulRunner(plan, device, dtype)(tensors, numbers, sizes)
    torch.testing.assert_close(padded, before, rtol=0, atol=0, equal_nan=True)
    assert all(output.is_contiguous() and output.dtype == dtype for output in outputs)
    return [output.cpu().numpy() for output in outputs]


def check(program, device, seed=0, batch=7, target=CPU, block=3, outer=False):
    """Compare with the interpreter, and return the size of the expected result."""
    inputs, sizes, indices = random_call(program, seed, batch)
    expected = interpret(program, inputs, sizes, indices)
    for transposed in {False, target == CPU}:
        plan = replace(arrange(program, target, 8, transposed, outer), block=block, depth=1)
        for found, wanted in zip(run(plan, inputs, sizes, indices, device), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-10, strict=True)
        assert plan.source().count("\n") >= len(plan.steps) and plan.nanoseconds(8) >= 0
    return sum(np.abs(wanted).sum() for wanted in expected)


def operations(plan):
    return Counter(step.operation for step in plan.steps)


def with_weights(plan):
    """The steps that multiply rows by a shared matrix other than the coefficients."""
    matmuls = (step for step in plan.steps if step.operation == "matmul")
    return [s for s in matmuls if any(not v.batched and v.storage.kind != "constant" for v in s.sources)]


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: torch.full(shape, torch.nan, **options))


@pytest.mark.parametrize("first", range(0, 400, 40))
def test_random_programs_and_their_derivatives(first, device):
    sizes = []
    for seed in range(first, first + 40):
        program = normalize(random_program(seed, channels=(1, 2, 3, 4, 17) if seed % 3 else (2, 3)))
        for _ in range(3):
            target, block = (CPU, GPU)[seed % 2], (1, 3, 4, 8)[seed // 2 % 4]
            sizes.append(check(program, device, seed, target=target, block=block, outer=seed % 10 == 0))
            program = gradient(program)
    assert np.median(sizes) > 10


@pytest.mark.parametrize("weights", [BATCHED, SHARED, Indexed(0)], ids=repr)
@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families_through_second_derivatives(family, layout, weights, device):
    program = program_of(FAMILIES[family](layout), weights)
    assert check(flattened(program), device) > 10
    for _ in range(3):
        assert check(program, device, target=CPU) > 10
        assert check(program, device, target=GPU, block=9, batch=17) > 10
        program = gradient(program)


def test_convolution_and_its_gradient(device):
    program = program_of(FAMILIES["channelwise"]("mul_ir")).with_rows([BATCHED, Indexed(0), BATCHED], [Indexed(1)])
    assert check(program, device, batch=20) > 10
    assert check(gradient(program), device, batch=20) > 10


@pytest.mark.parametrize("seed", range(10))
def test_empty_batch(seed, device):
    assert check(normalize(random_program(seed)), device, batch=0) == 0


def test_empty_and_unused_buffers(device):
    term = Term(Access(1, 1, (1,)), (Access(1, 0, (1,)),), (2,), (((), 2.0),))
    program = Program((Buffer(0), Buffer(2), Buffer(5, Indexed(0))), (Buffer(0), Buffer(4), Buffer(3)), (term,))
    runner = MatmulRunner(plan_matmul(program, CPU, 4), device, torch.float32)
    anything, x = torch.zeros(0, device=device), torch.ones(2, 2, device=device)
    outputs = runner([anything, x, anything], [torch.zeros(2, dtype=torch.int32, device=device)], Sizes(2, (1,)))
    assert [output.tolist() for output in outputs] == [[[], []], [[0, 2, 2, 0]] * 2, [[0, 0, 0]] * 2]


@pytest.mark.parametrize("rank", [0, 3])
def test_degree_sixteen(rank, device):
    strides = [(*(int(m == n) for m in range(rank)), 2 * (n % 2), 1) for n in range(16)]
    factors = tuple(Access(0, n % 3, own) for n, own in enumerate(strides))
    entries = tuple((position, 1.0 + sum(position)) for position in itertools.product(range(2), repeat=rank))
    term = Term(Access(0, 0, (0,) * rank + (1, 0)), factors, (2,) * rank + (3, 2), entries)
    assert check(normalize(Program((Buffer(9),), (Buffer(3),), (term,))), device) > 1


def test_sparse_coefficients_of_high_rank_stay_sparse(device):
    rank, extent, rng = 12, 10, np.random.default_rng(0)
    positions, values = rng.integers(extent, size=(50, rank)), rng.normal(size=50)
    output, *factors = (Access(0, 0, (*(2 * (m == n) for m in range(rank)), 1)) for n in range(rank))
    entries = tuple(zip(map(tuple, positions.tolist()), values.tolist(), strict=True))
    term = Term(output, tuple(factors), (extent,) * rank + (2,), entries)
    plan = plan_matmul(normalize(Program((Buffer(2 * extent),), (Buffer(2 * extent),), (term,))), CPU, 8)
    assert sum(constant.size for constant in plan.constants) < 2000

    x, expected = rng.normal(size=(3, extent, 2)), np.zeros((3, extent, 2))
    for position, value in zip(positions, values, strict=True):
        expected[:, position[0]] += value * x[:, position[1:]].prod(axis=1)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(run(plan, [x.reshape(3, -1)], Sizes(3), [], device)[0], expected.reshape(3, -1))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bad_row_spoils_no_other(family, device):
    program = program_of(
        FAMILIES[family]("mul_ir"), BATCHED if family in ("full", "elementwise", "harmonics") else SHARED
    )
    inputs, sizes, _ = random_call(program, 0, batch=21)
    expected = interpret(program, inputs, sizes)[0]
    inputs[-1][4], inputs[-1][20] = np.nan, np.inf
    found = run(plan_matmul(program, CPU, 8), inputs, sizes, [], device)[0]
    assert np.isnan(found[4]).any()
    np.testing.assert_allclose(np.delete(found, [4, 20], 0), np.delete(expected, [4, 20], 0), atol=1e-12)


@pytest.mark.parametrize(("target", "block"), [(CPU, None), (GPU, None), (CPU, 4)])
def test_float32_gradient_of_shared_weights_over_many_rows(target, block, device):
    """Positive numbers make the running sums grow, and with them the rounding error."""
    program = vjp(program_of(linear("8x1o", "8x1o", layout="ir_mul"), SHARED), [0], [0])
    inputs, sizes, _ = random_call(program, 0, batch=50_000)
    inputs = [np.abs(x) for x in inputs]
    plan = plan_matmul(program, target, 4)
    (found,) = run(replace(plan, block=block or plan.block), inputs, sizes, [], device, torch.float32)
    (expected,) = interpret(program, inputs, sizes)
    assert np.linalg.norm(found - expected) < 1e-6 * np.linalg.norm(expected)


def test_runner_outlives_inference_mode_and_ignores_autocast(device):
    program = gradient(program_of(FAMILIES["connected"]("mul_ir"), SHARED))
    inputs, sizes, _ = random_call(program, 0, batch=20)
    with torch.inference_mode():
        runner = MatmulRunner(replace(plan_matmul(program, CPU, 4), depth=4), device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        outputs = runner([torch.tensor(x, dtype=torch.float32, device=device) for x in inputs], [], sizes)
    for found, expected in zip(outputs, interpret(program, inputs, sizes), strict=True):
        assert not found.is_inference()
        assert np.linalg.norm(found.cpu().numpy() - expected) < 2e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize(("target", "budget"), [(CPU, 8 * MIB), (GPU, 512 * MIB)])
def test_intermediates_are_bounded(target, budget):
    product = program_of(channelwise_tensor_product(WIDE, SH))
    convolution = product.with_rows([BATCHED, Indexed(0), BATCHED], [Indexed(1)])
    for program in convolution, gradient(convolution):
        plan = plan_matmul(program, target, 4)
        assert budget / 2 < 4 * plan.block * plan.row_scratch <= plan.block * plan.row_bytes <= budget
        assert all(
            start + storage.size <= plan.row_scratch for storage, start in plan.starts.items() if storage.batched
        )


def test_memory_does_not_grow_with_the_batch():
    program = program_of(FAMILIES["channelwise"]("ir_mul")).with_rows([SHARED, Indexed(0), Indexed(1)], [Indexed(1)])
    plan = replace(plan_matmul(program, CPU, 8), block=100, lasting=0)
    runner = MatmulRunner(plan, torch.device("cpu"), torch.float64)
    inputs, sizes, indices = random_call(program, 0, batch=3000)
    arguments = [torch.tensor(x) for x in inputs], [torch.tensor(index, dtype=torch.int32) for index in indices]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        runner(*arguments, sizes)
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 100 * plan.row_bytes + 8 * plan.call_scratch


def test_scratch_is_reused():
    plan = plan_matmul(
        program_of(linear("+".join(f"64x{l}e" for l in range(1, 7)), "64x1e+64x5e+64x6e"), SHARED), CPU, 4
    )
    assert plan.row_scratch < sum(storage.size for storage in plan.starts if storage.batched)


def test_linear_in_ir_mul_is_one_product_a_path_and_no_copy():
    plan = plan_matmul(program_of(linear(WIDE, WIDE, layout="ir_mul"), SHARED), GPU, 4)
    assert operations(plan) == {"matmul": 3}
    assert (plan.flops, plan.launches, plan.row_bytes) == (2 * 9 * 128 * 128, 3, 0)
    assert plan.describe()[0] == "3 calls: 3 matmul"
    assert plan.source().count(" @ input0") == 3


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_channelwise_couples_once_for_each_input_segment(layout):
    program = program_of(channelwise_tensor_product("128x1o+128x2e", "1o+2e+3o", layout=layout))
    assert len(program.terms) > 20
    assert operations(plan_matmul(program, CPU, 4))["matmul"] == 1 + 2  # the harmonics, then each segment of x


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_paths_with_shared_weights_are_joined(layout):
    program = program_of(fully_connected_tensor_product(WIDE, "0e+1o+2e+3o", WIDE + "+128x3o", layout=layout), SHARED)
    assert len(program.terms) == 17
    assert len(with_weights(plan_matmul(program, GPU, 4))) <= 7  # at most one for each segment of x and of the output


@pytest.mark.parametrize(("source", "output"), [("128x0e", "128x3o"), ("128x3o", "128x0e")])
def test_channels_are_mixed_on_the_side_with_fewer_components(source, output):
    plan = plan_matmul(program_of(fully_connected_tensor_product(source, "3o", output), SHARED), CPU, 4)
    assert 2 * 128 * 128 <= plan.flops < 3 * 128 * 128


def test_gradient_shares_products_and_forms_no_outer_product():
    program = program_of(fully_connected_tensor_product(WIDE, SH, WIDE), SHARED)
    together = plan_matmul(gradient(program), GPU, 4)
    assert together.flops < 0.85 * sum(plan_matmul(vjp(program, [n], [0]), GPU, 4).flops for n in range(3))
    assert max(volume(step.target.shape) for step in together.steps if step.target.batched) < 128 * 128


def test_scalar_terms_take_a_handful_of_calls():
    channelwise = flattened(program_of(channelwise_tensor_product("8x1o+8x2e+8x3o+8x4e", "1o+2e+3o+4e")))
    harmonics = program_of(spherical_harmonics(range(11)))
    for program in channelwise, harmonics, gradient(harmonics):
        assert sum(len(term.coefficients) for term in program.terms) > 500
        assert plan_matmul(program, CPU, 4).launches <= 20


def test_flattened_paths_are_planned_like_the_original():
    program = program_of(fully_connected_tensor_product("32x1o+32x2e", "8x1o+8x2e", WIDE), SHARED)
    flat, whole = plan_matmul(flattened(program), CPU, 4), plan_matmul(program, CPU, 4)
    assert len(flat.program.terms) > 5 * len(program.terms)
    assert flat.launches <= 1.2 * whole.launches
    assert flat.flops <= 1.2 * whole.flops


def normalized_harmonics(degrees):
    return normalize(HarmonicRecurrence(*harmonic_irreps(degrees, None), True, "norm", "mul_ir").program())


@pytest.mark.parametrize("degrees", [[0], [1], [0, 1, 2, 3], [3, 0, 1], [2, 6], [*range(7)]])
def test_features_that_are_left_out_are_never_read(degrees, device):
    program = normalized_harmonics(degrees)
    assert check(program, device) > 1
    assert check(gradient(program), device) > 1 or degrees == [0]


def test_norms_and_scaled_copies_need_no_table():
    assert "polynomials" not in operations(plan_matmul(normalized_harmonics([0, 1]), CPU, 4))
    assert operations(plan_matmul(gradient(normalized_harmonics([0, 1])), CPU, 4))["polynomials"] == 1
    assert operations(plan_matmul(normalized_harmonics([0, 1, 2, 3]), CPU, 4))["polynomials"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_norm_vanishes_only_when_its_square_is_not_a_normal_number(dtype, device):
    smallest = torch.finfo(dtype).tiny ** 0.5
    vectors = np.outer([0, smallest / 2, smallest, 1, np.nan], [1, 0, 0])
    (found,) = run(plan_matmul(normalized_harmonics([1]), CPU, 8), [vectors], Sizes(5), [], device, dtype)
    np.testing.assert_allclose(found[:, 0], [0, 0, 1, 1, np.nan], rtol=1e-6)


def test_a_cpu_couples_before_it_meets_the_channels():
    """An outer product of channels and harmonics would be written, and summed, along axes of length 3 or 4."""
    program = program_of(full_tensor_product("32x0e+32x0o+32x1e+32x1o", "0e+1o", ["0e", "0o", "1e", "1o"]))
    steps = arrange(program, CPU, 4, transposed=False).steps
    assert {step.target.storage.kind for step in steps if step.operation == "multiply"} == {"output"}


@pytest.mark.parametrize("first", [BATCHED, SHARED])
def test_outputs_can_enter_autograd(first, device):
    program = gradient(program_of(linear(SMALL, SMALL), first))
    inputs, sizes, _ = random_call(program, 0, batch=5)
    runner = MatmulRunner(plan_matmul(program, CPU, 8), device, torch.float64)
    for output in runner([torch.tensor(x, device=device) for x in inputs], [], sizes):
        (found,) = torch.autograd.grad(output.requires_grad_().square().sum(), output)
        assert found.any() and torch.equal(found, 2 * output)


def test_float32_gradient_of_one_species_over_many_rows(device):
    program = vjp(program_of(linear("8x1o", "8x1o", layout="ir_mul"), Indexed(0)), [0], [0])
    inputs, sizes, indices = random_call(program, 0, batch=20_000)
    inputs, indices = [np.abs(x) for x in inputs], [np.zeros_like(index) for index in indices]
    (found,) = run(replace(plan_matmul(program, CPU, 4), block=16), inputs, sizes, indices, device, torch.float32)
    (expected,) = interpret(program, inputs, sizes, indices)
    assert np.linalg.norm(found - expected) < 4e-7 * np.linalg.norm(expected)


@pytest.mark.parametrize("block", [20, 100, 10_000])
def test_float32_gradient_of_a_shared_vector_is_as_precise_as_a_plain_sum(block):
    term = Term(Access(0, 0, (1, 0)), (Access(0, 0, (0, 1)), Access(1, 0, (1, 100))), (100, 5), (((), 1.0),))
    program = normalize(Program((Buffer(5), Buffer(500)), (Buffer(100, SHARED),), (term,)))
    inputs, sizes, _ = random_call(program, 0, batch=10_000)
    inputs = [x.astype(np.float32).astype(np.float64) for x in inputs]
    plan = replace(plan_matmul(program, CPU, 4), block=block)
    (found,) = run(plan, inputs, sizes, [], torch.device("cpu"), torch.float32)
    (expected,) = interpret(program, inputs, sizes)
    assert np.linalg.norm(found - expected) < 3e-7 * np.linalg.norm(expected)


def test_only_a_cpu_puts_the_rows_innermost_and_only_for_short_axes():
    narrow = program_of(fully_connected_tensor_product("8x1o+8x1e", SH, "8x1o+8x1e"), SHARED)
    wide = program_of(channelwise_tensor_product(WIDE, SH, layout="ir_mul"))
    assert plan_matmul(narrow, CPU, 4).transposed and plan_matmul(gradient(narrow), CPU, 4).transposed
    assert not plan_matmul(narrow, GPU, 4).transposed and not plan_matmul(wide, CPU, 4).transposed


@pytest.fixture
def three_threads(monkeypatch):
    """With parts so short that a few rows have them."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(planning, "SHORTEST_PART", 2)


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_programs_in_parts(first, three_threads):
    sizes, split = [], 0
    for seed in range(first, first + 40):
        program = normalize(random_program(seed, channels=(1, 2, 3, 4, 17)))
        for _ in range(2):
            sizes.append(check(program, torch.device("cpu"), seed, batch=(5, 12, 29)[seed % 3]))
            split += arrange(program, CPU, 8, transposed=True).divide(12, 3) == (12, 3)
            program = gradient(program)
    assert np.median(sizes) > 10 and split > 10


@pytest.mark.parametrize("weights", [BATCHED, SHARED, Indexed(0)], ids=repr)
@pytest.mark.parametrize("family", FAMILIES)
def test_families_in_parts(family, weights, three_threads):
    program = program_of(FAMILIES[family]("mul_ir"), weights)
    scattered = program.with_rows([buffer.rows for buffer in program.inputs], [Indexed(int(weights == Indexed(0)))])
    for each in program, scattered, gradient(program):
        assert check(each, torch.device("cpu"), batch=29) > 10


def test_features_and_long_sums_in_parts(three_threads):
    assert check(normalized_harmonics([0, 1]), torch.device("cpu"), batch=29) > 10
    assert check(gradient(program_of(FAMILIES["linear"]("mul_ir"), SHARED)), torch.device("cpu"), batch=401) > 10


def test_only_long_transposed_blocks_have_parts_and_their_scratch_lasts():
    program = program_of(fully_connected_tensor_product("8x1o+8x1e", SH, "8x1o+8x1e"), SHARED)
    plan = arrange(program, CPU, 4, transposed=True)
    assert plan.divide(1001, 2) == (1000, 2) and plan.divide(1001, 64) == (1000, 5)
    assert plan.divide(1001, 1) == arrange(program, CPU, 4, transposed=False).divide(1001, 2) == (1001, 1)
    assert plan.divide(64, 2) == (64, 1)
    rows, parts = plan.divide(10**7, 16)
    assert parts == 16 and rows > plan.block and plan.scratch(rows) < plan.lasting


@pytest.mark.parametrize(("columns", "longest"), [(2, 50 + 60), (20, 50 + 60 + 70)])
def test_a_gpu_joins_narrow_sums_only_while_they_stay_short(columns, longest, device):
    program = program_of(linear("50x0e+60x0e+70x0e", f"{columns}x0e"), SHARED)
    plans = (arrange(program, target, 4, transposed=False) for target in (CPU, GPU))
    on_cpu, on_gpu = (max(s.sources[0].shape[-1] for s in plan.steps if s.operation == "matmul") for plan in plans)
    assert (on_cpu, on_gpu) == (180, longest)
    assert check(program, device, target=GPU) > 1


def test_a_cpu_adds_up_a_few_vectors_without_a_matrix_for_each_row(device):
    program = program_of(full_tensor_product("24x1o+16x2e", SH, ["0e"], layout="ir_mul"))
    on_cpu, on_gpu = (operations(arrange(program, target, 4, transposed=False)) for target in (CPU, GPU))
    assert on_cpu["multiply"] == 3 + 5 and on_gpu["matmul"] - on_cpu["matmul"] == 2
    assert check(program, device) > 10 and check(gradient(program), device) > 10


def test_threads_and_runners_share_scratch_but_never_at_once():
    def task(runner, seed):
        inputs, sizes, _ = random_call(runner.plan.program, seed, batch=200 + seed % 6)
        (found,) = runner([torch.tensor(x) for x in inputs], [], sizes)
        return found, interpret(runner.plan.program, inputs, sizes)[0]

    programs = (program_of(FAMILIES[family]("mul_ir")) for family in ("channelwise", "harmonics", "full"))
    runners = [MatmulRunner(plan_matmul(program, CPU, 8), torch.device("cpu"), torch.float64) for program in programs]
    runners[0].idle.clear()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(task, runners * 20, range(60)))
    for found, expected in results:
        assert np.abs(expected).max() > 0.1
        np.testing.assert_allclose(found, expected, atol=1e-10)
    assert 1 <= len(runners[1].idle) <= 4


def test_scratch_larger_than_the_cache_is_not_kept():
    program = program_of(FAMILIES["channelwise"]("mul_ir"))
    plan = replace(plan_matmul(program, CPU, 8), lasting=10)
    inputs, sizes, _ = random_call(program, 0, batch=5)
    (found,) = run(plan, inputs, sizes, [], torch.device("cpu"))
    np.testing.assert_allclose(found, interpret(program, inputs, sizes)[0])
    assert not matmul._IDLE[torch.float64, 10]


def test_a_cpu_copies_a_few_runs_of_slots_instead_of_gathering_them():
    program = gradient(program_of(elementwise_tensor_product("64x1o+64x2e", "64x1o+64x2e", ["2e"])))
    assert {"gather", "scatter"} <= operations(plan_matmul(program, GPU, 4)).keys()
    assert operations(plan_matmul(program, CPU, 4)).keys() == {"polynomials", "copy"}


def test_the_gradient_of_a_shared_matrix_is_not_cleared_first():
    plan = plan_matmul(gradient(program_of(linear(WIDE, WIDE, layout="ir_mul"), SHARED)), CPU, 4)
    assert plan.steps and not any(step.operation == "zero" or step.accumulate for step in plan.setup + plan.steps)


def pairs(mode, mul, layout):
    width = 3 if mode == "u<vw" else mul * (mul - 1) // 2
    paths = [(0, 0, 0, mode, True), (0, 1, 0, mode, True), (0, 1, 1, mode, True)]
    return tensor_product(f"{mul}x1o", f"{mul}x0e+{mul}x1e", f"{width}x1o+{width}x0o", paths, layout=layout)


def custom(subscripts, **dims):
    product = SegmentedTensorProduct.from_subscripts(subscripts)
    product.add_path(*[None] * (subscripts.count(",") + 1), dims=dims)
    return product


@pytest.mark.parametrize("weights", [BATCHED, SHARED, Indexed(0)], ids=repr)
@pytest.mark.parametrize(("mode", "layout"), [("u<vw", "mul_ir"), ("u<vw", "ir_mul"), ("uvu<v", "mul_ir")])
def test_a_sum_over_pairs_takes_no_more_calls_for_more_channels(mode, layout, weights, device, three_threads):
    small, large = (program_of(pairs(mode, mul, layout), weights) for mul in (6, 18))
    assert plan_matmul(large, GPU, 4).launches < 1.5 * plan_matmul(small, GPU, 4).launches
    assert check(small, device, target=GPU) > 10 and check(gradient(small), device, batch=13) > 10


@pytest.mark.parametrize("layouts", [*itertools.product(["mul_ir", "ir_mul"], repeat=3)], ids="-".join)
def test_a_matrix_over_pairs_is_one_term_for_each_channel_in_any_layouts(layouts):
    options = dict(zip(["layout_in1", "layout_in2", "layout_out"], layouts, strict=True))
    paths = [(1, 0, 0, "u<vw", True), (2, 0, 0, "u<vw", True)]
    descriptor = tensor_product("0x1o+5x1o+5x2o", "5x2e", "3x2o", paths, **options)
    program = program_of(descriptor)
    assert len(program.terms) == 2 * 4
    inputs, sizes, _ = random_call(program, 0, batch=3)
    (found,) = run(plan_matmul(program, GPU, 8), inputs, sizes, [], torch.device("cpu"))
    np.testing.assert_allclose(found, evaluate(descriptor, *inputs), atol=1e-12)


def test_a_sum_over_pairs_matches_the_evaluator_in_long_transposed_blocks():
    descriptor, cpu = pairs("u<vw", 7, "mul_ir"), torch.device("cpu")
    program = program_of(descriptor)
    inputs, sizes, _ = random_call(program, 0, batch=40)
    (found,) = run(arrange(program, CPU, 8, transposed=True), inputs, sizes, [], cpu)
    assert np.abs(found).max() > 1
    np.testing.assert_allclose(found, evaluate(descriptor, *inputs), atol=1e-12)
    assert check(gradient(gradient(program)), cpu, batch=40, block=20) > 10


@pytest.mark.parametrize("seed", range(20))
def test_runs_that_get_shorter_beside_any_other_operands(seed):
    """Each operand is packed, stands still, keeps its end, moves evenly, or jumps about."""
    rng, terms = np.random.default_rng(seed), []
    ways = rng.permutation([0, *rng.choice(5, 2, p=[0.2, 0.05, 0.35, 0.35, 0.05])])
    for t, packed in enumerate([0, 6, 11, 15, 18]):
        offsets = packed, 0, t, 2 * t, rng.integers(9)
        output, *factors = (Access(n // 2, 2 * int(offsets[way]) + n, (2, 1)) for n, way in enumerate(ways))
        terms.append(Term(output, tuple(factors), (6 - t, 2), (((), 2.0),)))
    terms = [replace(term, factors=(*term.factors, Access(2, 0, (0, 1)))) for term in terms]
    program = normalize(
        Program((Buffer(44), Buffer(44), Buffer(2)), (Buffer(44, SHARED if seed % 2 else BATCHED),), tuple(terms))
    )
    assert check(program, torch.device("cpu"), seed) > 10


def test_a_cpu_couples_many_components_of_each_channel_as_an_outer_product():
    program = gradient(program_of(tensor_product("10x3o", "10x6o", "10x6e", [(0, 0, 0, "uuu", True)])))
    assert "polynomials" in operations(plan_matmul(program, GPU, 8))
    assert "polynomials" not in operations(plan_matmul(program, CPU, 8))
    assert check(program, torch.device("cpu"), outer=True) > 10


def test_a_cpu_keeps_a_large_factor_in_its_order(device):
    program = program_of(custom("wv,wuv,wu", w=40, u=30, v=20))
    (product,) = (step for step in arrange(program, CPU, 4, transposed=False).steps if step.operation == "multiply")
    assert product.target.loops == product.sources[1].loops
    assert check(program, device) > 10 and check(gradient(program), device) > 10


def test_only_a_gpu_joins_long_elementwise_terms():
    product = custom("uv,u,uv", u=30, v=20)
    product.add_path(0, None, None)
    program = program_of(product)
    assert [len(partition(program.terms, on_gpu, outer=False)[0]) for on_gpu in (False, True)] == [2, 1]
    assert check(program, torch.device("cpu")) > 10


def test_a_cpu_runs_along_long_rows_and_their_few_shared_columns(device):
    program = program_of(linear("40x0e", "3x0e"), SHARED)
    on_cpu, on_gpu = (arrange(program, target, 4, transposed=False) for target in (CPU, GPU))
    assert [plan.steps[0].sources[1].strides for plan in (on_cpu, on_gpu)] == [(1, 40), (3, 1)]
    assert check(program, device) > 10 and check(gradient(program), device, batch=50, block=21) > 10


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux with huge pages")
def test_a_large_output_asks_for_huge_pages():
    rows, program = 50_000, program_of(custom("u,v,uv", u=10, v=20))
    runner = MatmulRunner(plan_matmul(program, CPU, 4), torch.device("cpu"), torch.float32)
    (output,) = runner([torch.full((rows, 10), 2.0), torch.full((rows, 20), 3.0)], [], Sizes(rows))
    maps = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, stop, flags in maps if int(start, 16) <= output[rows // 2].data_ptr() < int(stop, 16))
    assert "hg" in flags.split() and output.eq(6).all()
