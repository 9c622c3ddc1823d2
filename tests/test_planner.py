"""The planner's choices and reasons for named devices. Nothing here has an array or needs a GPU."""

import subprocess
import sys
import time
from dataclasses import replace

import pytest

import stp
from stp.codegen.device import DEVICES, KIB
from stp.codegen.plan import KINDS, Target
from stp.codegen.planner import FEW_PRODUCTS, PIECE_BYTES, many_rows, plan
from stp.derivatives import vjp
from stp.ir import BATCHED, SHARED, Indexed, Sizes
from stp.lower import lower
from stp.passes import normalize
from stp.polynomial import as_polynomial

D = stp.descriptors
HARMONICS = "0e+1o+2e+3o"
GPUS = [name for name, device in DEVICES.items() if device.runs_triton]


def program(descriptor, *inputs, output=BATCHED):
    return normalize(lower(as_polynomial(descriptor))).with_rows(inputs, [output])


def backward(forward):
    return vjp(forward, range(len(forward.inputs)), [0])


def planned(program, device="h100", itemsize=4, **options):
    return plan(program, Target(DEVICES.get(device, device), itemsize, **options))


def kinds(found):
    return {KINDS[type(step.kernel)] for step in found.steps}


def explained(found, rows=1000):
    return found.explain(Sizes(rows, (100, 100)))


def channelwise(irreps="128x0e+64x1o+32x2e"):
    return program(D.channelwise_tensor_product(irreps, HARMONICS, HARMONICS), BATCHED, BATCHED, BATCHED)


def convolution():
    return channelwise().with_rows([BATCHED, Indexed(1), BATCHED], [Indexed(0)])


def linear(irreps="3000x0e"):
    return program(D.linear(irreps, irreps), SHARED, BATCHED)


def fully_connected(irreps="32x0e+32x1e+32x2e"):
    return program(D.fully_connected_tensor_product(irreps, irreps, irreps), SHARED, BATCHED, BATCHED)


def scalar_paths(count):
    descriptor = stp.SegmentedTensorProduct.from_subscripts("i,j,k+ijk")
    descriptor.add_path(None, None, None, c=[[[1.0] * count] * count] * count)
    return program(descriptor, BATCHED, BATCHED)


@pytest.mark.parametrize("device", GPUS)
def test_each_family_gets_its_kind_of_kernel(device):
    for forward, kind, reason in [
        (channelwise("10x0e+89x1o"), "lane", "it fits in registers"),
        (linear(), "tile", "many rows share a matrix"),
        (linear("2x0e+2x1o"), "lane", "it fits in registers"),
    ]:
        found = planned(forward, device)
        assert kinds(found) == {kind} == kinds(planned(backward(forward), device))
        assert explained(found).startswith(f"{device} (") and reason in explained(found)


@pytest.mark.parametrize("irreps", ["128x0e+128x1o+128x2e", "128x0e+64x1o+32x2e", "320x0e+96x1o"])
def test_a_channelwise_product_and_all_its_gradients_are_one_kernel_each(irreps):
    for each in (channelwise(irreps), backward(channelwise(irreps))):
        found = planned(each)
        assert len(found.steps) == 1 and kinds(found) == {"lane"}


def test_explain_counts_bytes_and_operations():
    lines = explained(planned(linear("1000x0e")), rows=2000).splitlines()
    assert lines[0] == "h100 (227 kB of shared memory, 255 registers a thread), float32"
    assert lines[1] == "2,000 rows, 1 paths, 20 MB of operands, 4 GFLOP"


def test_a_convolution_has_no_scratch_for_each_edge():
    for each in (convolution(), backward(convolution()), backward(backward(convolution()))):
        found = planned(each, grouped=frozenset({0}))
        scratch = found.buffers[len(each.inputs) + len(each.outputs) :]
        assert kinds(found) == {"lane"} and all(buffer.rows != BATCHED for buffer in scratch)


def lane_kernel(program):
    found = planned(program, grouped=frozenset({0}))
    return next(step.kernel for step in found.steps if step.kernel.owner is not None)


def test_a_graph_s_nodes_are_cut_only_to_fill_the_device():
    kernel, degree = lane_kernel(convolution()), 86
    lengths = [kernel.run_length(Sizes(nodes * degree, (nodes, nodes)), DEVICES["h100"]) for nodes in (32, 400, 4000)]
    assert lengths[0] < degree / 2 and min(lengths[1:]) >= 2 * degree


def test_held_elements_take_the_coefficients_out_of_the_loop(monkeypatch):
    def instructions():
        return sum(
            group.instructions * group.jobs / group.rows for group in lane_kernel(backward(convolution())).groups
        )

    scaled = instructions()
    monkeypatch.setattr("stp.codegen.lane_scaling.WIDEST_SCALE", 1)
    assert scaled < 0.97 * instructions()


@pytest.mark.parametrize("irreps", ["9x1o", "23x2e", "59x3o", "18x1o"])
def test_the_components_of_any_number_of_channels_are_written_together(irreps):
    (step,) = planned(channelwise(irreps)).steps
    assert all(len(write.elements) == write.target.strides[-1] for g in step.kernel.groups for write in g.writes)


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_threads_follow_the_matrix_of_an_edge_beside_a_larger_output(layout):
    descriptor = D.fully_connected_tensor_product("6x2e", "2e", "50x4e", layout=layout)
    forward = program(descriptor, BATCHED, Indexed(1), BATCHED, output=Indexed(0))
    for derived in forward, backward(forward):
        assert "6 x 50 channels" in explained(planned(derived, backend="lane", grouped=frozenset({0})))


def test_deterministic_plans_scatter_without_atomics():
    each, grouped = backward(convolution()), frozenset({0, 1})
    assert "atomic_add" in planned(each, grouped=grouped).source()
    found = planned(each, grouped=grouped, deterministic=True)
    assert "atomic_add" not in found.source() and "fixed order" in explained(found)


def test_a_radial_layer_is_a_chain_with_bounded_scratch():
    descriptor = stp.SegmentedTensorProduct.from_subscripts("uh,iu,h,iu")
    descriptor.add_path(None, None, None, None, dims={"u": 1024, "h": 64, "i": 3})
    found = planned(program(descriptor, SHARED, Indexed(1), BATCHED, output=Indexed(0)), grouped=frozenset({0}))
    assert [KINDS[type(step.kernel)] for step in found.steps] == ["tile", "lane"]
    assert found.piece == PIECE_BYTES // (1024 * 4)
    assert "in pieces" in explained(found, 3 * found.piece) and "in pieces" not in explained(found, found.piece)


def test_heavy_coupling_is_split_from_the_matrix():
    def steps(*irreps, gradients=False):
        forward = program(D.fully_connected_tensor_product(*irreps, layout="ir_mul"), SHARED, BATCHED, BATCHED)
        return [KINDS[type(step.kernel)] for step in planned(backward(forward) if gradients else forward).steps]

    assert steps("64x1o", "1o", "64x1e") == ["tile"]
    assert steps("21x5o", "3x5e", "40x3o") == ["lane", "tile"]
    assert steps("21x5o", "3x5e", "40x3o", gradients=True) == ["tile", "lane", "tile"]
    assert steps("4x1o", "21x5e", "200x6o") == ["lane", "tile"]
    assert steps("200x1o", "3x5e", "4x6o") == ["tile", "lane"]


def test_weights_for_each_row_leave_the_lanes_only_under_heavy_coupling():
    def per_row(*irreps, **options):
        return kinds(planned(program(D.fully_connected_tensor_product(*irreps), *[BATCHED] * 3), **options))

    assert per_row("48x0e+10x1o", "0e+1o+2e", "48x0e+10x1o") == {"lane"}
    assert per_row("57x6o", "8x3e", "65x4o") == {"lane", "row"}
    assert "row" in kinds(planned(program(D.channelwise_tensor_product("27x2o", "18x1o"), *[BATCHED] * 3)))
    assert per_row("57x6o", "8x3e", "65x4o", few_rows=True) == {"lane"}
    assert "row" not in per_row("57x6o", "8x3e", "65x4o", device="b200", itemsize=8)


def test_a_fully_connected_product_and_its_gradients_have_about_the_same_small_batches():
    forward = fully_connected("8x0e+8x1o")
    assert many_rows(backward(forward)) == pytest.approx(many_rows(forward), rel=0.01) != 0


def test_a_small_call_ends_where_its_lane_kernel_would_take_long():
    def products(forward):
        return planned(forward, few_rows=True).quick_rows * sum(term.products for term in forward.terms)

    assert products(linear("18x6o")) < FEW_PRODUCTS / 2 and products(linear("128x1o")) > FEW_PRODUCTS


def test_the_gradients_of_a_path_share_their_scratch():
    forward = program(D.fully_connected_tensor_product("64x1o", "2e", "64x3o"), SHARED, BATCHED, BATCHED)
    found = planned(backward(forward))
    assert [buffer.size for buffer in found.buffers[7:]] == [3 * 64, 3 * 64]


def test_precision_follows_the_target():
    for options, name in [
        ({}, "pairs of float16"),
        ({"tf32": True}, "TF32"),
        ({"itemsize": 8, "tf32": True}, "float64"),
    ]:
        text = explained(planned(linear("256x0e"), backend="tile", **options))
        assert name in text and ("TF32" in text) == (name == "TF32")


def test_the_library_takes_what_kernels_cannot():
    outer = stp.SegmentedTensorProduct.from_subscripts("uv,vw,uw")
    outer.add_path(None, None, None, dims=dict.fromkeys("uvw", 128))
    for found, reason in [
        (planned(channelwise(), "cpu"), "this device does not run Triton"),
        (planned(channelwise(), backend="matmul"), "it was asked for"),
        (planned(scalar_paths(28)), "would unroll 21,952 terms; the limit is 20,000"),
        (planned(scalar_paths(8), replace(DEVICES["h100"], registers=16)), "24 registers a thread; the device has 16"),
        (planned(program(outer, BATCHED, BATCHED)), "which a matrix product does faster"),
    ]:
        assert kinds(found) == {"matmul"} and reason in explained(found)


@pytest.mark.parametrize("kilobytes", [1, 16, 64, 99, 163])
@pytest.mark.parametrize("itemsize", [4, 8])
@pytest.mark.parametrize("build", [linear, fully_connected])
def test_tiles_fit_shared_memory_or_fall_back(build, itemsize, kilobytes):
    device = replace(DEVICES["a100"], shared_memory=kilobytes * KIB)
    for each in (build(), backward(build())):
        found = planned(each, device, itemsize, backend="tile")
        text = explained(found)
        assert f"({kilobytes} kB of shared memory" in text
        for step in found.steps:
            if KINDS[type(step.kernel)] == "tile":
                assert 0 < step.kernel.shared_memory <= device.shared_memory
                assert f"up to {step.kernel.shared_memory // KIB} kB of shared memory" in text
            elif KINDS[type(step.kernel)] == "matmul":
                assert f"kB of shared memory; the device has {kilobytes} kB" in step.reason
        if kilobytes == 1:
            assert "tile" not in kinds(found)
        elif kilobytes >= 64:
            assert "tile" in kinds(found)


def test_what_cannot_be_forced_is_refused_quickly():
    with pytest.raises(ValueError, match="backend='triton' cannot run on cpu"):
        planned(channelwise(), "cpu", backend="triton")
    refused, start = scalar_paths(60), time.process_time()
    with pytest.raises(ValueError, match="would unroll 216,000 terms; the limit is 200,000"):
        planned(refused, backend="lane")
    assert time.process_time() - start < 2


def test_planning_takes_no_longer_for_more_channels():
    start = time.process_time()
    assert kinds(planned(channelwise("1000000x0e+1000000x1o"))) == {"lane"}
    assert kinds(planned(backward(linear("8000x0e")))) == {"tile"}
    assert time.process_time() - start < 5


def test_a_stack_too_tall_for_a_tile_kernel_is_not_spelled_out():
    descriptor = stp.SegmentedTensorProduct.from_subscripts("uw,vu,vw")
    descriptor.add_path(None, None, None, dims={"u": 16, "v": 300_000, "w": 16})
    start = time.process_time()
    assert "tile" not in kinds(planned(program(descriptor, SHARED, BATCHED)))
    assert time.process_time() - start < 2


def test_planning_imports_neither_torch_nor_triton():
    script = """if True:
        import sys, stp
        from stp.codegen.device import DEVICES
        from stp.codegen.planner import Target, plan
        from stp.lower import lower
        from stp.passes import normalize
        from stp.polynomial import as_polynomial
        program = normalize(lower(as_polynomial(stp.descriptors.linear("64x0e", "64x0e"))))
        print("@triton.jit" in plan(program, Target(DEVICES["h100"], 4)).source(), {"torch", "triton"} & {*sys.modules})
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "True set()"


def test_paths_of_many_shapes_are_not_compiled():
    def triangle(count):
        descriptor = stp.SegmentedTensorProduct.from_subscripts("u,u,u")
        for width in range(2, 2 + count):
            descriptor.add_path(None, None, None, dims={"u": width})
        return planned(program(descriptor, BATCHED, BATCHED))

    assert kinds(triangle(64)) == {"lane"} and kinds(triangle(65)) == {"matmul"}
    assert "65 shapes; the limit is 64" in explained(triangle(65))


def test_many_partial_sums_are_not_unrolled():
    for channels, kind in [(1024, "lane"), (65536, "matmul")]:
        forward = program(D.channelwise_tensor_product(f"{channels}x1o", "1o"), BATCHED, BATCHED, BATCHED)
        last = planned(backward(forward), deterministic=True).steps[-1]
        assert "partial sums" in last.reason and KINDS[type(last.kernel)] == kind


@pytest.mark.parametrize(("weights", "least"), [(SHARED, 16), (Indexed(0), 64)], ids=repr)
def test_a_small_weight_s_gradient_is_summed_in_short_runs(weights, least):
    forward = program(D.linear("5x0e+3x2o", "25x0e+135x2o"), weights, BATCHED)
    (step,) = planned(vjp(forward, [0], [0]), grouped=frozenset({0})).steps
    assert KINDS[type(step.kernel)] == "lane" and all(group.subtotals for group in step.kernel.groups)
    assert least < step.kernel.run_length(Sizes(10**7, (40,)), DEVICES["h100"]) <= 256


@pytest.mark.parametrize("irreps", [("8x0e", "8x0e"), ("3x0e", "300x0e"), ("20x3o", "3x3o")])
def test_a_shared_gradient_s_runs_do_not_grow_with_the_batch(irreps):
    forward = program(D.linear(*irreps), SHARED, BATCHED)
    (step,) = planned(backward(forward)).steps
    weights, *streamed = (buffer.size for buffer in (*forward.inputs, *forward.outputs))
    short, long = (step.kernel.run_length(Sizes(rows), DEVICES["h100"]) for rows in (10**7, 10**8))
    assert short == long < step.kernel.most_rows
    assert 20 * weights < long * sum(streamed)  # so the partial sums stay small


@pytest.mark.parametrize(("degree", "weights"), [(0, SHARED), (3, Indexed(0)), (6, SHARED)], ids=repr)
def test_a_matrix_s_gradient_is_summed_in_few_steps_at_any_degree(degree, weights):
    forward = program(D.linear(f"61x{degree}e", f"176x{degree}e"), weights, BATCHED)
    kernel = planned(vjp(forward, [0], [0]), grouped=frozenset({0})).steps[-1].kernel
    assert kernel.run_length(Sizes(10**7, (14,)), DEVICES["h100"]) <= 256 * (kernel.rows // (2 * degree + 1))


def test_short_odd_modes_are_unrolled_only_while_a_path_stays_small():
    def axes(*irreps):
        descriptor = D.tensor_product(*irreps, [(0, 0, 0, "uvu", True)])
        (step,) = planned(program(descriptor, BATCHED, BATCHED, BATCHED), itemsize=8).steps
        return [len(group.axes) for group in step.kernel.groups]

    assert axes("22x1o", "7x1o", "22x1e") == [1] and axes("22x6o", "7x6o", "22x6e") == [2]


def test_a_product_of_two_inputs_channels_is_coupled_before_its_matrix():
    descriptor = D.tensor_product("28x5e", "28x3e", "9x4e", [(0, 0, 0, "uuw", True)], layout="ir_mul")
    found = planned(program(descriptor, SHARED, BATCHED, BATCHED))
    assert [KINDS[type(step.kernel)] for step in found.steps] == ["lane", "tile"]


def test_only_a_small_graph_adds_its_runs_atomically():
    by_species = vjp(program(D.linear("2x0e", "3x0e"), Indexed(0), BATCHED), [0], [0])
    for each, spilled in (by_species, (0,)), (convolution(), ()):
        (step,) = planned(each, grouped=frozenset({0}), few_rows=True).steps
        assert step.kernel.spilled == spilled


@pytest.mark.parametrize(("width", "expected"), [(64, {"tile"}), (76, {"lane", "tile"})])
def test_coupling_is_split_off_if_many_blocks_of_columns_would_repeat_it(width, expected):
    descriptor = D.fully_connected_tensor_product("44x4e", "2o+5o", f"11x2o+{width}x5o", layout="ir_mul")
    assert kinds(planned(program(descriptor, SHARED, BATCHED, BATCHED), itemsize=8)) == expected
