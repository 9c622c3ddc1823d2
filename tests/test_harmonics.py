"""Harmonics by recurrence: against SciPy and the expanded polynomials, and as features of the IR."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from e3nn import o3
from scipy.special import sph_harm_y

import stp
from stp.codegen.device import DEVICES
from stp.codegen.plan import Target
from stp.codegen.planner import plan
from stp.derivatives import jvp, vjp
from stp.interpret import interpret
from stp.ir import Sizes, dumps, loads
from stp.lower import lower
from stp.passes import normalize


def error(found, expected):
    assert expected.norm() > 0
    return (found.double().cpu() - expected.cpu()).norm() / expected.norm().cpu()


def from_scipy(l, x):
    polar, azimuth = np.arctan2(np.hypot(x[:, 0], x[:, 2]), x[:, 1]), np.arctan2(x[:, 0], x[:, 2])
    values = [(-1) ** m * 2 ** (bool(m) / 2) * sph_harm_y(l, abs(m), polar, azimuth) for m in range(-l, l + 1)]
    return torch.tensor(np.stack([y.imag if n < l else y.real for n, y in enumerate(values)], 1))


def program(lmax, normalized):
    return normalize(lower(stp.SphericalHarmonics(range(lmax + 1), normalized).compiled.descriptor))


@pytest.mark.parametrize("l", [7, 12, 16])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
def test_high_degrees_at_any_length_and_near_the_poles(l, dtype, bound, backend, device):
    x = torch.randn(30, 3, dtype=dtype) * torch.logspace(-12, 12, 30, dtype=dtype)[:, None]
    x[::3, ::2] *= 1e-3
    found, expected = stp.spherical_harmonics(l, x.to(device), True, backend=backend), from_scipy(l, x.double().numpy())
    assert error(found, expected) < bound and max(map(error, found, expected)) < 2 * bound


@pytest.mark.parametrize("irreps", ["0e+1o+2e+3o", "2x0e+3x1o+2x2e", "5o"])
@pytest.mark.parametrize("normalized", [False, True])
def test_three_derivatives_equal_those_of_e3nn(irreps, normalized, backend, device):
    x, results = torch.randn(9, 3, dtype=torch.float64, device=device, requires_grad=True), []
    for module in (
        stp.SphericalHarmonics(irreps, normalized, backend=backend),
        o3.SphericalHarmonics(irreps, normalized),
    ):
        found = [module(x / 2)]
        for _ in range(3):
            weights = torch.arange(found[-1].numel(), device=device).view_as(found[-1]).cos()
            found += torch.autograd.grad((weights * found[-1].square()).sum(), x, create_graph=True)
        results.append(found)
    assert max(map(error, *results)) < 1e-12


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_the_descriptor_is_the_same_polynomial(layout):
    module, x = stp.SphericalHarmonics("2x1o+3x4e", False, layout=layout), torch.randn(5, 3, dtype=torch.float64)
    assert error(module(x), stp.compile(module.descriptor)(x)) < 1e-14


def test_nan_stays_in_its_row(backend, device):
    x = torch.tensor([[1.0, 2, 3], [torch.nan, 0, 0], [0, 0, 0]], device=device)
    assert stp.spherical_harmonics(2, x, True, backend=backend).isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("lmax", [3, 10])
def test_values_and_gradients_are_one_kernel_each(lmax):
    forward = program(lmax, True)
    for found in (forward, vjp(forward, [0], [0])):
        (step,) = plan(found, Target(DEVICES["h100"], 4)).steps
        assert len(step.kernel.groups) == 1 and not step.kernel.double and not step.kernel.zeroed


@pytest.mark.parametrize("normalized", [False, True])
def test_slopes_are_the_derivatives_of_the_values(normalized):
    forward, (x, tangent) = loads(dumps(program(6, normalized))), np.random.default_rng(0).normal(size=(2, 4, 3))
    assert forward == program(6, normalized)
    (above,), (below,) = (interpret(forward, [x + step * tangent], Sizes(4)) for step in (1e-6, -1e-6))
    (slope,) = interpret(jvp(forward, [0]), [x, tangent], Sizes(4))
    assert error(torch.tensor(slope), torch.tensor((above - below) / 2e-6)) < 1e-8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("l", [12, 16])
def test_the_spelled_out_polynomials_are_accurate_at_high_degrees(l, dtype):
    x, results = torch.randn(30, 3).to(dtype).requires_grad_(), []
    for function, given in (
        (stp.compile(stp.descriptors.spherical_harmonics(l)), x),
        (stp.SphericalHarmonics(l, False), x.double()),
    ):
        y = function(given)
        results.append([y, *torch.autograd.grad(y.sum(), x)])
    assert max(map(error, *results)) < (2e-7 if dtype is torch.float32 else 1e-13)


def test_normalize_can_be_changed_and_is_saved():
    module, x = stp.SphericalHarmonics([1, 2], True), 3 * torch.randn(4, 3, dtype=torch.float64)
    module(x)
    module.normalize = False
    for found in (module, pickle.loads(pickle.dumps(module))):
        assert not found.normalize and error(found(x), o3.spherical_harmonics([1, 2], x, False)) < 1e-14


def test_so3_has_the_same_harmonics():
    irreps, vector = stp.Irreps("0+1+2", stp.SO3), stp.Irreps("1", stp.SO3)
    x = torch.randn(4, 3, dtype=torch.float64)
    expected = o3.spherical_harmonics([0, 1, 2], x, False)
    for module in (stp.SphericalHarmonics(irreps, False), stp.SphericalHarmonics(range(3), False, irreps_in=vector)):
        assert (module.irreps_in, module.irreps_out, module.descriptor.outputs[0].irreps) == (vector, irreps, irreps)
        assert error(module(x), expected) < 1e-14
    assert error(stp.spherical_harmonics(irreps, x, False), expected) < 1e-14
    with pytest.raises(ValueError, match="groups cannot be mixed"):
        stp.SphericalHarmonics(irreps, False, irreps_in="1o")


@pytest.mark.parametrize(("known", "name"), [(stp.O3, "1o"), (stp.SO3, "1")], ids=str)
def test_the_function_does_not_take_another_group_for_one_that_it_has_seen(known, name):
    other, x = stp.Group.from_generators("C2", discrete={name: [[[-1]]]}), torch.ones(3)
    for call in (
        lambda irreps: stp.spherical_harmonics(irreps, x, True),
        lambda irreps: stp.spherical_harmonics(1, x, True, irreps_in=irreps),
    ):
        call(stp.Irreps(name, known))
        with pytest.raises(ValueError, match="of C2"):
            call(stp.Irreps(name, other))


def test_a_module_saved_by_the_first_release_still_normalises():
    module = pickle.loads((Path(__file__).parent / "saved" / "first_release_harmonics.pickle").read_bytes())
    x = 3 * torch.randn(4, 3, dtype=torch.float64)
    assert error(module(x), o3.spherical_harmonics([0, 1, 2], x, True, "component")) < 1e-14


def test_the_normalization_can_be_set_as_in_e3nn():
    ours, theirs, x = stp.SphericalHarmonics([1, 2], True), o3.SphericalHarmonics([1, 2], True), torch.randn(5, 3)
    ours.normalization = theirs.normalization = "norm"
    with pytest.raises(ValueError, match="normalization must be one of"):
        ours.normalization = "unit"
    assert ours.normalization == "norm"
    torch.testing.assert_close(ours(x), theirs(x))
