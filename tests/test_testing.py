"""`assert_equivariant` passes what is equivariant, and nothing else."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from e3nn import nn, o3

import stp
from stp import SO3, Irreps, descriptors
from stp.testing import assert_equivariant
from tests.test_groups import D3, SO2

X, Y = "2x0e+3x1o", "0e+1o"
MODULES = {
    "linear": lambda: stp.Linear(X, X, biases=True, layout_in="ir_mul"),
    "linear, weights by row": lambda: stp.Linear(X, X, biases=True, shared_weights=False),
    "linear, copies": lambda: stp.Linear(X, X, f_in=2, f_out=3, internal_weights=False),
    "linear, species": lambda: stp.Linear(X, X, species=3),
    "linear, external species": lambda: stp.Linear(X, X, species=3, internal_weights=False),
    "fully connected": lambda: stp.FullyConnectedTensorProduct(X, X, X, layout_in2="ir_mul"),
    "channelwise": lambda: stp.ChannelwiseTensorProduct(X, Y, layout="ir_mul"),
    "full": lambda: stp.FullTensorProduct(X, Y, shared_weights=False),
    "harmonics": lambda: stp.SphericalHarmonics([0, 1, 2, 3], True),
    "contraction": lambda: stp.SymmetricContraction("2x0e+2x1o", "2x0e+2x1o", 2, 3),
    "compiled harmonics": lambda: stp.SphericalHarmonics([0, 1, 2], True).compiled,
    "contraction, stacked": lambda: stp.SymmetricContraction("2x0e+2x1o", "2x0e+2x1o", 2, 3, layout_in="stacked"),
    "convolution": lambda: stp.Convolution(stp.ChannelwiseTensorProduct(X, Y)),
    "convolution, no weights": lambda: stp.Convolution(stp.FullTensorProduct(X, Y)),
    "compiled": lambda: stp.compile(descriptors.linear(X, X, biases=True, layout="ir_mul")),
    "e3nn linear": lambda: o3.Linear(X, X, internal_weights=False),
    "e3nn product": lambda: o3.FullyConnectedTensorProduct(X, Y, X, shared_weights=False),
    "e3nn square": lambda: o3.TensorSquare(X),
    "e3nn harmonics": lambda: o3.SphericalHarmonics([1, 2], True),
    "e3nn gate": lambda: nn.Gate("2x0e", [torch.tanh], "3x0e", [torch.sigmoid], "3x1o"),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_need_no_other_argument(name):
    assert 0 < assert_equivariant(MODULES[name]()) < 1e-5


def test_a_wrong_parity_fails_only_where_there_is_an_inversion():
    with pytest.raises(AssertionError, match=r"output 0 .* the inversion: block 0 \(1x1o, mul_ir\) .* error of 2,"):
        assert_equivariant(torch.linalg.cross, ["1o", "1o"], "1o")
    vector = Irreps("1", SO3)
    assert_equivariant(torch.linalg.cross, (vector, vector), vector)


@pytest.mark.parametrize("option", ["layout", "layout_in", "layout_out"])
def test_a_wrong_layout_fails(option):
    module = stp.Linear(X, X)
    for subject in (module, module.descriptor):
        with pytest.raises(AssertionError, match=r"a rotation: block 1 \(3x1o"):
            assert_equivariant(subject, **{option: "ir_mul"})


def test_a_wrong_annotation_fails():
    with pytest.raises(AssertionError, match="inversion"):
        assert_equivariant(descriptors.full_tensor_product("1o", "1o", "1e").annotate(2, irreps="1o"))


def test_other_groups_fail_under_their_own_generators():
    def quarter_turn(x):
        return x.flip(-1) * torch.tensor([-1.0, 1.0])

    assert_equivariant(quarter_turn, Irreps("1", SO2), Irreps("1", SO2))
    with pytest.raises(AssertionError, match="discrete generator 1 of D3"):
        assert_equivariant(quarter_turn, Irreps("E", D3), Irreps("E", D3))
    with pytest.raises(AssertionError, match=r"Lie algebra of SO\(2\)"):
        assert_equivariant(quarter_turn, Irreps("1", SO2), Irreps("2", SO2))


def test_the_message_names_the_output():
    with pytest.raises(AssertionError, match=r"output 1 .* should be invariant"):
        assert_equivariant(lambda x: (x, x.sum(-1)), "1o", ["1o", None])


def test_a_large_block_hides_no_small_one_and_a_cancelled_block_is_no_error():
    with pytest.raises(AssertionError, match="block 1"):
        assert_equivariant(lambda x: torch.cat([1e5 * x, x.abs()], -1), "1o", "1o+1o")
    assert_equivariant(lambda x: torch.cat([x, torch.linalg.cross(x, x / 3)], -1), "1o", "1o+1e")


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_the_tolerance_follows_the_dtype_and_not_the_scale(scale):
    with pytest.raises(AssertionError, match=r"tolerance is 4\.1e-10"):
        assert_equivariant(lambda x: scale * (x + 1e-7), "1o", "1o", dtype=torch.float64)
    assert_equivariant(lambda x: scale * (x + 1e-7), "1o", "1o", dtype=torch.float64, tolerance=1e-5)
    assert_equivariant(lambda x: x + 1e-7, "1o", "1o")
    assert assert_equivariant(stp.Linear(X, X).double()) < 1e-14


@pytest.mark.parametrize(
    ("function", "message"),
    [(torch.zeros_like, "all zero"), (torch.log, "not finite"), (lambda x: x[x[:, 0] > 0], "shape changes")],
)
def test_outputs_that_show_nothing_fail(function, message):
    with pytest.raises(AssertionError, match=message):
        assert_equivariant(function, "1o", "1o", rows=101)


def test_given_inputs_and_derivatives():
    def forces(positions, pairs, charges):
        energy = charges[pairs].prod(0)[:, 0] @ positions.requires_grad_()[pairs].diff(dim=0)[0].norm(dim=-1)
        return energy, torch.autograd.grad(energy, positions)[0]

    inputs = [torch.randn(8, 3, dtype=torch.float64), torch.tensor([[0, 1, 2], [1, 2, 7]]), None]
    assert assert_equivariant(forces, ["1o", None, 1], [None, "1o"], inputs=inputs) < 1e-14
    assert not inputs[0].requires_grad


def test_nothing_is_disturbed_and_the_result_repeats():
    module = torch.nn.Sequential(nn.BatchNorm(X), nn.Dropout(X, 0.3))
    state, numpy_state = copy.deepcopy(module.state_dict()), np.random.get_state()
    torch_state = torch.get_rng_state()
    first = assert_equivariant(module, X, X)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)
    torch.rand(1)
    assert first == assert_equivariant(module, X, X) != assert_equivariant(module, X, X, seed=1)
    assert_equivariant(module, X, X, dtype=torch.float64)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert_equivariant(lambda x: x.mul_(2), "1o", "1o")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {}, "give irreps_in"),
        (("1o",), {}, "give irreps_out"),
        (([3], "1o"), {}, "nothing to transform"),
        (("1o", "2e"), {}, "1x2e needs 5 columns"),
        (("1o", ["1o", "1o"]), {}, "gave 1 outputs"),
        (("1o", Irreps("1", SO3)), {}, "cannot be mixed"),
        ((["1o", None], "1o"), {}, "input 1 has no irreps"),
        (("1o", "1o", "other"), {}, "layout must be"),
        (("1o", "1o"), {"inputs": []}, "inputs has 0 entries"),
        (("1o", "1o"), {"inputs": [torch.ones(4)]}, "input 0 has shape"),
        (("1o", "1o"), {"rows": 0}, "at least 1"),
        (("1o", "1o"), {"tolerance": 5}, "between 0 and 1"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        assert_equivariant(torch.neg, *arguments, **options)


def test_descriptors_are_checked_without_torch():
    check = "stp.testing.assert_equivariant(stp.descriptors.linear('1o', '1o')); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", f"import stp, sys; {check}"], check=True)
