"""Rotations, the inversion and layout transposition, against e3nn's Wigner matrices."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from e3nn import o3

import stp
from stp.descriptors.rearrangements import inversion, transpose
from stp.descriptors.rotations import fixed_rotation, rotation
from tests.e3nn_reference import LAYOUTS, assert_equal, building, to_layout

IRREPS = "2x1o+3x0e+0x5e+1x3e+2x2o+1x1e"
WIDE = "+".join(f"128x{l}y" for l in range(7))


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def encode(angle, lmax):
    cosines = [torch.cos(m * angle) for m in range(lmax, -1, -1)]
    return torch.stack(cosines + [torch.sin(m * angle) for m in range(1, lmax + 1)], -1)


def wigner(irreps, *angles):
    with building():
        return o3.Irreps(irreps).D_from_angles(*angles)


def apply(matrices, x):
    return (matrices @ x.unsqueeze(-1)).squeeze(-1)


def about(irreps, axes, angles):
    turns = [getattr(o3, f"matrix_{axis}")(angle) for axis, angle in zip(axes, angles, strict=True)]
    product = turns[0]
    for turn in turns[1:]:
        product = product @ turn
    return wigner(irreps, *o3.matrix_to_angles(product))


@pytest.mark.parametrize(("source", "target"), list(itertools.product(LAYOUTS, repeat=2)))
def test_euler_angles_are_e3nns(source, target):
    angles, x = 3 * draw(3, 5), draw(5, o3.Irreps(IRREPS).dim)
    descriptor = rotation(IRREPS, layout_in=source, layout_out=target)
    found = stp.evaluate(descriptor, *encode(angles, 3), to_layout(x, IRREPS, source))
    assert_equal(found, to_layout(apply(wigner(IRREPS, *angles), x), IRREPS, target), 1e-12)
    assert [operand.name for operand in descriptor.inputs] == ["alpha", "beta", "gamma", "x"]
    assert (descriptor.outputs[0].irreps, descriptor.outputs[0].layout) == (stp.Irreps(IRREPS), target)


@pytest.mark.parametrize("axes", ["x", "y", "z", "xy", "yx", "zyz", "xyz", "xx"])
def test_other_axes_and_the_inverse(axes):
    angles, x = draw(len(axes), 4), draw(4, o3.Irreps(IRREPS).dim)
    matrices = about(IRREPS, axes, angles)
    assert_equal(stp.evaluate(rotation(IRREPS, axes, lmax=5), *encode(angles, 5), x), apply(matrices, x), 1e-7)
    assert_equal(stp.evaluate(rotation(IRREPS, axes, inverse=True), *encode(angles, 3), x), apply(matrices.mT, x), 1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_the_inverse_undoes_a_random_rotation(seed):
    rng = random.Random(seed)
    irreps = stp.Irreps([(rng.randint(1, 3), rng.randint(0, 4)) for _ in range(3)], stp.SO3)
    axes, layout = "".join(rng.choices("xyz", k=rng.randint(1, 3))), rng.choice(LAYOUTS)
    angles, x = draw(len(axes), 3), draw(3, irreps.dim)
    turned = stp.Rotation(irreps, axes, layout_out=layout)(*angles, x)
    assert (turned - x).abs().max() > 0.01
    assert_equal(stp.Rotation(irreps, axes, inverse=True, layout_in=layout)(*angles, turned), x)


def test_a_high_degree_stays_accurate():
    angles, x = draw(3, 2), draw(2, 25)
    assert_equal(stp.Rotation("12e")(*angles, x), apply(wigner("12e", *angles), x), 1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_module_and_its_gradients(backend, device, layout, poisoned):
    irreps = "2x0e+3x1o+2x2e"
    inputs = [tensor.requires_grad_() for tensor in (draw(4), draw(4), draw(), draw(4, 21))]
    *angles, x = inputs
    expected = to_layout(apply(wigner(irreps, *angles), x), irreps, layout)
    module = stp.Rotation(irreps, layout=layout, backend=backend)
    found = module(*(angle.to(device) for angle in angles), to_layout(x, irreps, layout).to(device)).cpu()
    assert_equal(found, expected, 1e-12)
    cotangent = draw(4, 21)
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, cotangent) for y in (found, expected)), strict=True):
        assert_equal(ours, theirs, 1e-11)


def test_second_derivatives_in_the_angles():
    inputs = [tensor.requires_grad_() for tensor in (draw(2), draw(2), draw(2, 8))]
    assert torch.autograd.gradgradcheck(stp.Rotation("1o+2e", "xy"), inputs)


def test_angles_broadcast_and_may_be_numbers():
    alpha, x = draw(3, 1), draw(4, 8)
    module = pickle.loads(pickle.dumps(stp.Rotation("1o+2e", " YXY ")))
    expected = apply(wigner("1o+2e", alpha, torch.tensor(0.5).double(), torch.tensor(2.0).double()), x)
    assert_equal(module(alpha, 0.5, 2, x), expected, 1e-12)
    assert_equal(module(alpha, 0.5, 2, x.float()), expected, 1e-6)
    assert_equal(module(alpha, 0.5, 2, x.bfloat16()), expected, 3e-2)
    assert_equal(torch.compile(module, backend="aot_eager", fullgraph=True)(alpha, 0.5, 2, x), expected, 1e-12)


def test_nothing_to_turn():
    x = draw(3, 2)
    assert_equal(stp.Rotation("0e+0o")(1.0, 2.0, 3.0, x), x)
    assert stp.Rotation("")(1.0, 2.0, 3.0, x[:, :0]).shape == (3, 0)
    assert stp.Rotation("1o", "y")(draw(0), draw(0, 3)).shape == (0, 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_constant_maps(backend, device, layout, poisoned):
    x, axis, angle = draw(3, o3.Irreps(IRREPS).dim), draw(3), torch.tensor(0.8, dtype=torch.float64)
    signs = torch.tensor([ir.p for mul, ir in o3.Irreps(IRREPS) for _ in range(mul * ir.dim)])
    with building():
        turned = apply(wigner(IRREPS, *o3.axis_angle_to_angles(axis, angle)), x)
    cases = [
        (inversion(IRREPS, layout=layout), layout, x * signs),
        (fixed_rotation(IRREPS, axis.numpy(), 0.8, layout=layout), layout, turned),
        *((transpose(IRREPS, layout, target), target, x) for target in LAYOUTS),
    ]
    for descriptor, target, expected in cases:
        found = stp.compile(descriptor, backend)(to_layout(x, IRREPS, layout).to(device))
        assert_equal(found, to_layout(expected, IRREPS, target), 1e-10)
        assert [operand.layout for operand in descriptor.operands] == [layout, target]


def test_a_quarter_turn_about_y_has_no_rounding():
    (path,) = fixed_rotation("2e", [0, 3, 0], np.pi / 2).paths
    assert sorted(np.abs(path.coefficients).ravel()) == [0] * 20 + [1] * 5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_wide_irreps_take_one_kernel(layout):
    for descriptor in (
        rotation(WIDE, layout=layout),
        inversion(WIDE, layout=layout),
        transpose(WIDE, layout, "ir_mul"),
    ):
        compiled = stp.compile(descriptor)
        plan = compiled.explain(*(torch.empty(50_000, n, device="meta") for n in compiled.widths), device="h100")
        assert [line.split()[2] for line in plan.splitlines() if line.startswith("step")] == ["lane"]
    assert sum(operation.product.totals.nonzeros for operation in rotation(WIDE).operations) < 2200


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rotation("1o", "yw"), ValueError, "axes must be"),
        (lambda: rotation("1o", "yxyx"), ValueError, "axes must be"),
        (lambda: rotation("1o", 2), ValueError, "axes must be"),
        (lambda: rotation("2e", lmax=1), ValueError, "at least 2"),
        (lambda: rotation("40e"), ValueError, "too many coefficients"),
        (lambda: transpose("1o", "ir_mul", "rows"), ValueError, "layout_out must be"),
        (lambda: inversion(stp.Irreps("1", stp.SO3)), ValueError, "parity"),
        (lambda: fixed_rotation("1o", [0, 0, 0], 1), ValueError, "axis must be"),
        (lambda: fixed_rotation("1o", [0, 1, 0], np.nan), ValueError, "angle must be"),
        (lambda: stp.Rotation("1o")(1.0, draw(3)), TypeError, "expected 4 arguments"),
        (lambda: stp.Rotation("1o", "y")("a", draw(3)), TypeError, "alpha must be"),
        (lambda: stp.Rotation("1o", "y")(1.0, [1.0] * 3), TypeError, "x must be"),
        (lambda: stp.Rotation("1o", "y")(1.0, draw(4)), ValueError, "x has 4 columns"),
        (lambda: stp.Rotation("1o", "y")(draw(2), draw(4, 3)), ValueError, "do not broadcast"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_angles_may_be_numpy_numbers():
    module, x = stp.Rotation("1o+2e"), draw(3, 8)
    assert_equal(module(np.float32(0.5), np.int64(2), np.float64(1), x), module(0.5, 2, 1.0, x))
