"""Tile kernels multiply float16 pairs, and must be as accurate as float32 over the whole of its range.

The rule, for the output and each gradient: a relative error under 2e-6, and within twice that of plain float32.
"""

import pytest
import torch

import stp
from stp.polynomial import as_polynomial
from tests.torch_reference import error, normal, plain

pytest.importorskip("triton")

ROWS = 300  # a weight's gradient is summed in several steps, and in more than one part
DESCRIPTORS = {
    "scalars": stp.descriptors.linear("96x0e", "48x0e"),
    "vectors": stp.descriptors.linear("32x1o", "24x1o"),
    "product": stp.descriptors.fully_connected_tensor_product("32x1o", "0e+1o", "16x0e+16x1o"),
}


class Case:
    def __init__(self, name, device, descriptor=None):
        self.descriptor, self.device = descriptor or DESCRIPTORS[name], device
        polynomial = as_polynomial(self.descriptor)
        self.rows = ROWS if name == "scalars" else 60
        self.weight = normal(polynomial.inputs[0].size)
        self.x, *self.others = (normal(self.rows, operand.size) for operand in polynomial.inputs[1:])
        self.gradient = normal(self.rows, polynomial.outputs[0].size)
        self.compiled = stp.compile(self.descriptor, "tile")

    def results(self, function, dtype, device="cpu"):
        """The output, then the gradients of the weights, of x and of any other input."""
        *inputs, gradient = (t.float().to(device, dtype) for t in (self.weight, self.x, *self.others, self.gradient))
        output = function(*(x.requires_grad_() for x in inputs))
        return [y.detach().cpu().double() for y in (output, *torch.autograd.grad(output, inputs, gradient))]

    def ours(self):
        return self.results(self.compiled, torch.float32, self.device)

    def exact(self):
        return self.results(plain(self.descriptor), torch.float64)

    def check(self, along=None):
        """With `along`, each row or column counts as much as any other, however small it is."""
        singles = self.results(plain(self.descriptor), torch.float32, self.device)
        everything = zip(self.ours(), singles, self.exact(), strict=True)
        for name, tensors in zip(["output", "dw", "dx", "dy"], everything, strict=False):
            assert 1e-36 < tensors[2].abs().max() < 1e37, name
            views = [tensors]
            if along is not None and (name != "dw" or along == 0):
                matrices = [y.reshape(self.x.shape[1], -1).T if name == "dw" else y for y in tensors]
                norms = matrices[2].norm(dim=along, keepdim=True)
                views.append([y / norms.where(norms > 0, 1) for y in matrices])
            for ours, single, exact in views:
                assert error(ours, exact) < min(2e-6, 2 * error(single, exact)), name


@pytest.fixture(params=DESCRIPTORS)
def case(request, device):
    return Case(request.param, device)


@pytest.fixture
def scalars(device):
    return Case("scalars", device)


def decades(count, span):
    return 10 ** (span * (torch.randperm(count).double() / (count - 1) - 0.5))


def test_ordinary_numbers(case):
    inputs = [x.to(case.device, torch.float32) for x in (case.weight, case.x, *case.others)]
    assert "pairs of float16" in case.compiled.explain(*inputs)
    case.check()


@pytest.mark.parametrize("scale", [1e-36, 1e-30, 1e-12, 1e12, 1e30, 1e34])
@pytest.mark.parametrize("which", ["weight", "x", "gradient"])
def test_one_operand_scaled(which, scale, scalars):
    getattr(scalars, which).mul_(scale)
    scalars.check()


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e30])
def test_weights_scaled_against_the_inputs(scale, case):
    case.x *= scale
    case.weight /= scale
    case.check()


def test_a_sum_over_many_pairs_of_channels(device):
    descriptor = stp.descriptors.fully_connected_tensor_product("32x0e+32x0o", "48x0e+48x0o", "16x0e")
    Case("pairs", device, descriptor).check()


@pytest.mark.parametrize("irreps", [("37x2e", "6x1o", "40x2o"), ("70x3o", "2e", "11x4o")])
def test_weights_for_each_row(irreps, device):
    case = Case("per row", device, stp.descriptors.fully_connected_tensor_product(*irreps))
    case.x, case.others, case.gradient = case.x[:12], [case.others[0][:12]], case.gradient[:12]
    case.weight = normal(12, len(case.weight))
    inputs = [x.to(device, torch.float32) for x in (case.weight, case.x, *case.others)]
    assert "matrices of its own" in case.compiled.explain(*inputs)
    case.check()


def test_a_large_input_that_meets_only_zero_weights(scalars):
    scalars.weight *= 1e-25
    scalars.weight[:48] = 0
    scalars.x[:, 0] = 1e20
    scalars.check()


@pytest.mark.parametrize("gradients", ["ordinary", "alike", "inverse"])
def test_rows_of_very_different_size(gradients, case):
    # Several rows of each size, as the errors of one row's few numbers are too noisy to compare.
    sizes = decades(6, 24).repeat(case.rows // 6)[:, None]
    case.x *= sizes
    case.gradient *= {"ordinary": 1, "alike": sizes, "inverse": 1 / sizes}[gradients]
    case.check(along=1)


@pytest.mark.parametrize("late", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("early", [0.0, 1e-6])
@pytest.mark.parametrize("which", ["x", "gradient"])
def test_large_rows_after_small_ones(which, early, late, scalars):
    rows = getattr(scalars, which)
    rows *= late
    rows[: ROWS * 3 // 4] *= early
    scalars.check(along=1)


@pytest.mark.parametrize("others", [0.0, 1e-6])
def test_large_rows_that_a_sample_of_the_run_misses(others, scalars):
    """Scales are guessed from evenly spaced rows, which are not the second and the last."""
    scalars.x[0] *= others
    scalars.x[2:-1] *= others
    ours, exact = scalars.ours()[1], scalars.exact()[1]
    assert error(ours, exact) < 2e-6


@pytest.mark.parametrize("span", [4, 12])
@pytest.mark.parametrize("compensated", [False, True])
def test_input_channels_decades_apart(span, compensated, scalars):
    sizes = decades(96, span)
    scalars.x *= sizes
    if compensated:
        scalars.weight.view(96, 48).div_(sizes[:, None])
    scalars.check(along=0 if span == 4 else None)


def test_each_channel_of_a_weight_gradient_with_channels_twelve_decades_apart(scalars):
    """The norm of the whole hides the small channels, but an optimiser such as Adam scales each on its own."""
    scalars.x *= decades(96, 12)
    scalars.check(along=0)


@pytest.mark.parametrize("size", [1e-6, 1e-12])
def test_a_small_channel_that_is_zero_in_the_first_rows_keeps_its_weight_gradient(size, scalars):
    scalars.x[:, 3] *= size
    scalars.x[:80, 3] = 0
    ours, exact = (results[1].reshape(96, -1)[3] for results in (scalars.ours(), scalars.exact()))
    assert error(ours / size, exact / size) < 2e-6


@pytest.mark.parametrize("span", [4, 12])
def test_output_channels_decades_apart(span, scalars):
    sizes = decades(48, span)
    scalars.weight.view(96, 48).mul_(sizes)
    scalars.gradient /= sizes
    scalars.check()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize(("which", "affected"), [("x", 0), ("gradient", 2)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_non_finite_number_spoils_its_own_row_only(which, affected, value, case):
    clean = case.exact()
    getattr(case, which)[17, 5] = value
    found, others = case.ours(), torch.arange(case.rows) != 17
    assert not found[affected][17].isfinite().all() and not found[1].isfinite().all()
    for number in (0, 2):
        assert error(found[number][others], clean[number][others]) < 2e-6


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_non_finite_weight_is_not_lost(value, scalars):
    scalars.weight.view(96, 48)[3, 5] = value
    output, _, dx = scalars.ours()
    assert not output[:, 5].isfinite().any() and not dx[:, 3].isfinite().any()


def test_tf32_only_while_torch_is_asked_for_it(scalars):
    inputs = [x.to(scalars.device, torch.float32) for x in (scalars.weight, scalars.x)]
    torch.set_float32_matmul_precision("high")
    try:
        explained, found = scalars.compiled.explain(*inputs), scalars.ours()
        double = scalars.results(scalars.compiled, torch.float64, scalars.device)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "TF32" in explained and "TF32" not in scalars.compiled.explain(*inputs)
    assert all(1e-5 < error(*pair) < 1e-3 for pair in zip(found, scalars.exact(), strict=True))
    assert all(error(*pair) < 1e-13 for pair in zip(double, scalars.exact(), strict=True))
    scalars.check()


@pytest.mark.parametrize("width", [1, 4])
def test_a_large_channel_that_meets_itself_only_in_padding(width, device, monkeypatch):
    monkeypatch.setattr("stp.codegen.padding.MOST_UNPADDED_TERMS", 0)
    monkeypatch.setenv("STP_CACHE_DIR", "")
    descriptor = stp.descriptors.tensor_product("18x1o", "18x1o", f"{width}x1e", [(0, 0, 0, "u<vw", True)])
    case = Case("pairs", device, descriptor)
    case.x[:, 15:18] *= 1e9
    case.others[0][:, 15:18] *= 1e9
    assert "pads triangles" in case.compiled.explain(
        *(x.to(device, torch.float32) for x in (case.weight, case.x, case.x))
    )
    case.check()
