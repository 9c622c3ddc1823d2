"""The tensor square, against e3nn's."""

import pickle
import random

import pytest
import torch

import stp
from stp.descriptors.square import tensor_square
from tests.e3nn_reference import LAYOUTS, assert_equal, reference, to_layout


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("seed", range(18))
def test_random_squares_are_e3nns(seed):
    rng = random.Random(seed)

    def blocks(count):
        return "+".join(f"{rng.randint(1, 3)}x{rng.randint(0, 2)}{rng.choice('eo')}" for _ in range(count))

    options = [{}, {"irreps_out": f"{blocks(3)}+2x0e+2e"}, {"filter_ir_out": ["0e", "1o", "1e"]}][seed % 3]
    options["irrep_normalization"] = [None, "norm", "none"][seed // 3 % 3]
    options["path_normalization"] = rng.choice(["element", "path", "none"])
    irreps, source, target = blocks(3), rng.choice(LAYOUTS), rng.choice(LAYOUTS)
    theirs = reference("TensorSquare", irreps, **options)
    options.update(layout_in=source, layout_out=target)
    ours = stp.TensorSquare(irreps, **options).double()
    ours.load_state_dict(theirs.state_dict())
    assert (ours.irreps_in, ours.irreps_out) == (theirs.irreps_in, theirs.irreps_out)
    assert [ins[:5] for ins in ours.instructions] == [ins[:5] for ins in theirs.instructions]
    assert repr(ours) == repr(theirs)
    assert ours.descriptor == tensor_square(irreps, **options)

    x = draw(4, theirs.irreps_in.dim)
    assert_equal(ours(to_layout(x, ours.irreps_in, source)), to_layout(theirs(x), ours.irreps_out, target))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("irreps_out", [None, "2x0e+1o+2x1e"])
def test_values_and_gradients(backend, device, layout, irreps_out, poisoned):
    irreps = "2x0e+3x1o"
    theirs = reference("TensorSquare", irreps, irreps_out, shared_weights=False)
    ours = stp.TensorSquare(irreps, irreps_out, shared_weights=False, layout=layout, backend=backend)
    x, weight = draw(3, 11).requires_grad_(), draw(3, theirs.weight_numel).requires_grad_()
    expected = to_layout(theirs(x, weight), theirs.irreps_out, layout)
    found = ours(to_layout(x, irreps, layout).to(device), weight.to(device)).cpu()
    assert_equal(found, expected)
    inputs, cotangent = [x, weight] if irreps_out else [x], torch.randn_like(found)
    for mine, other in zip(*(torch.autograd.grad(y, inputs, cotangent) for y in (found, expected)), strict=True):
        assert_equal(mine, other)


def test_x_is_one_input():
    weighted, plain = tensor_square("2x1o", "0e", layout="ir_mul"), tensor_square("2x1o")
    assert [operand.name for operand in weighted.inputs] == ["weight", "x"]
    assert [(x.name, str(x.irreps), x.layout) for x in plain.inputs] == [("x", "2x1o", "mul_ir")]
    assert torch.autograd.gradgradcheck(stp.compile(plain), draw(2, 6).requires_grad_())


def test_so3_has_the_same_numbers():
    x = draw(3, 11)
    found = stp.TensorSquare(stp.Irreps("2x1+2", stp.SO3), filter_ir_out=["0", "2"])(x)
    assert_equal(found, reference("TensorSquare", "2x1e+2e", filter_ir_out=["0e", "2e"])(x))


def test_a_saved_module_gives_the_same():
    module, x = stp.TensorSquare("3x0e+2x1o", "2x0e+1o"), torch.randn(4, 9)
    assert_equal(pickle.loads(pickle.dumps(module))(x), module(x))


@pytest.mark.parametrize(("irreps_out", "kernel"), [(None, "lane"), ("16x0e+16x1o", "tile")])
def test_the_plan_is_one_kernel(irreps_out, kernel):
    module = stp.TensorSquare("16x0e+16x1o", irreps_out).to("meta")
    plan = module.explain(torch.empty(50_000, 64, device="meta"), device="h100")
    assert [line.split()[2] for line in plan.splitlines() if line.startswith("step")] == [kernel]


def test_with_no_path_the_output_is_zero():
    assert stp.TensorSquare("2x0e", "1o")(torch.ones(2, 2)).tolist() == [[0] * 3] * 2


def test_bad_input():
    with pytest.raises(ValueError, match="not both"):
        stp.TensorSquare("1o", "0e", ["0e"])
    with pytest.raises(ValueError, match="irrep_normalization must be"):
        tensor_square("1o", irrep_normalization="integral")
    with pytest.raises(ValueError, match="layout_in must be"):
        tensor_square("1o", layout_in="rows")
    for build in (tensor_square, stp.TensorSquare):
        with pytest.raises(TypeError, match="takes layout_in, but got layout_in1"):
            build("1o", layout_in1="ir_mul")
    with pytest.raises(ValueError, match="x has 4 columns, but 1x1o needs 3"):
        stp.TensorSquare("1o")(torch.ones(4))
    with pytest.raises(TypeError, match="not linear"):
        stp.TensorSquare("1o").right(torch.ones(3))
