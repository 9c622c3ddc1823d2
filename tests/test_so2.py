"""The SO(2) product, against complex arithmetic, its symmetry, and cuEquivariance."""

import random

import numpy as np
import pytest
import torch
from e3nn import o3

import stp
from stp.descriptors.so2 import so2_product
from tests.e3nn_reference import LAYOUTS, assert_equal, building, to_layout

SOURCE, TARGET = "3x0e+2x1o+2x2o+1x3o", "2x1e+4x0e+3x2e"


def draw(descriptor, rows=4):
    weight, x, _ = descriptor.operands
    return torch.randn(weight.size, dtype=torch.float64), torch.randn(rows, x.size, dtype=torch.float64)


def in_complex_numbers(source, target, m_max, weight, x):
    """Orders m and -m are the real and imaginary parts of one number, and so are their two matrices."""
    source, target, start = o3.Irreps(source), o3.Irreps(target), 0
    outputs, counts = [x.new_zeros(len(x), mul, ir.dim) for mul, ir in target], [0] * len(target)
    for (u, (l, _)), columns in zip(source, source.slices(), strict=True):
        block = x[:, columns].reshape(len(x), u, -1)
        for k, (w, (n, _)) in enumerate(target):
            top = min(l, n, m_max)
            matrices = weight[start : start + (2 * top + 1) * u * w].reshape(-1, u, w)
            start, counts[k] = start + matrices.numel(), counts[k] + (2 * top + 1) * u + 2 * top * u
            outputs[k][..., n] += block[..., l] @ matrices[top]
            for m in range(1, top + 1):
                number = torch.complex(block[..., l + m], block[..., l - m])
                product = number @ torch.complex(matrices[top - m], -matrices[top + m])
                outputs[k][..., n + m] += product.real
                outputs[k][..., n - m] += product.imag
    assert start == len(weight)
    return torch.cat([y.flatten(1) * (y.shape[2] / n) ** 0.5 for y, n in zip(outputs, counts, strict=True)], 1)


@pytest.mark.parametrize(("layout", "m_max"), [("mul_ir", None), ("ir_mul", 1), ("mul_ir", 0)])
def test_values_and_gradients(backend, device, layout, m_max, poisoned):
    descriptor = so2_product(SOURCE, TARGET, m_max, layout=layout)
    weight, x = inputs = [tensor.requires_grad_() for tensor in draw(descriptor)]
    expected = to_layout(in_complex_numbers(SOURCE, TARGET, 9 if m_max is None else m_max, *inputs), TARGET, layout)
    found = stp.compile(descriptor, backend)(weight.to(device), to_layout(x, SOURCE, layout).to(device)).cpu()
    assert_equal(found, expected)
    cotangent = torch.randn_like(found)
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, cotangent) for y in (found, expected)), strict=True):
        assert_equal(ours, theirs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tile_kernels(device, layout, poisoned):
    irreps = "16x0e+16x1o"
    descriptor = so2_product(irreps, irreps, layout=layout)
    weight, x = draw(descriptor)
    compiled = stp.compile(descriptor, "tile")
    inputs = weight.float().to(device), to_layout(x, irreps, layout).float().to(device)
    assert "lane" not in compiled.explain(*inputs)
    assert_equal(compiled(*inputs), to_layout(in_complex_numbers(irreps, irreps, 1, weight, x), irreps, layout), 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shared_weights_reach_tile_kernels(layout):
    irreps = "+".join(f"128x{l}y" for l in range(7))
    compiled = stp.compile(so2_product(irreps, irreps, 2, layout=layout))
    weight, x = torch.empty(compiled.widths[0], device="meta"), torch.empty(50_000, 6272, device="meta")
    plan = compiled.explain(weight, x, device="h100")
    assert "tile" in plan
    assert "matmul" not in plan


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("reflections", [False, True])
def test_symmetry(seed, reflections):
    rng = random.Random(seed)
    source, target = (
        o3.Irreps([(rng.randint(1, 3), (l, rng.choice([1, -1]))) for l in (rng.randint(0, 3), 1, 2)]) for _ in range(2)
    )
    descriptor = so2_product(source, target, rng.choice([None, 1, 2]), reflections=reflections)
    weight, x = draw(descriptor)

    def commutes(matrix):
        with building():
            before, after = source.D_from_matrix(matrix), target.D_from_matrix(matrix)
        moved = stp.evaluate(descriptor, weight, x @ before.T)
        assert np.abs(moved).max() > 0.1
        return np.allclose(moved, stp.evaluate(descriptor, weight, x) @ after.numpy().T, atol=1e-6)

    angle = torch.tensor(rng.uniform(0.3, 2.8), dtype=torch.float64)
    assert commutes(o3.matrix_y(angle))
    assert not commutes(o3.matrix_x(angle))
    assert commutes(torch.diag(torch.tensor([-1.0, 1.0, 1.0], dtype=torch.float64))) == reflections


@pytest.mark.parametrize("m_max", [None, 1])
@pytest.mark.parametrize("group", ["O3", "SO3"])
def test_cuequivariances_weights_give_its_results(group, m_max):
    cue = pytest.importorskip("cuequivariance")
    escn = pytest.importorskip("cuequivariance.group_theory.experimental.escn")
    texts = [text if group == "O3" else text.replace("e", "").replace("o", "") for text in (SOURCE, TARGET)]
    irreps = [stp.Irreps(text, getattr(stp, group)) for text in texts]
    descriptor = so2_product(*irreps, m_max, reflections=group == "O3", layout="ir_mul")
    inputs = [tensor.numpy() for tensor in draw(descriptor)]
    (expected,) = escn.escn_tp(*(cue.Irreps(group, text) for text in texts), m_max)(*inputs)
    assert_equal(stp.evaluate(descriptor, *inputs), torch.from_numpy(expected))


def test_with_no_path_there_are_no_weights():
    found = stp.compile(so2_product("2x0e+0x1o", "3x0o", reflections=True))(torch.ones(4, 2))
    assert found.tolist() == [[0] * 3] * 4


def test_bad_input():
    with pytest.raises(ValueError, match="m_max must not be negative"):
        so2_product("1o", "1o", -1)
    with pytest.raises(TypeError, match="m_max must be an integer"):
        so2_product("1o", "1o", 1.5)
    with pytest.raises(ValueError, match="groups cannot be mixed"):
        so2_product("1o", stp.Irreps("1", stp.SO3))


@pytest.mark.parametrize("reflections", [False, True])
def test_an_escn_layer_is_equivariant(reflections):
    descriptor = so2_product(SOURCE, TARGET, 1, reflections=reflections)
    weight, mix = draw(descriptor)[0], stp.compile(descriptor)
    align, restore = stp.Rotation(SOURCE, "yx", inverse=True), stp.Rotation(TARGET, "yx")

    def layer(vectors, x):
        a, b, c = vectors.unbind(-1)
        angles = torch.atan2(a, c), torch.atan2(torch.hypot(a, c), b)
        return restore(*angles, mix(weight, align(*angles, x)))

    with building():
        matrix = o3.rand_matrix() * (-1 if reflections else 1)
        before, after = (o3.Irreps(irreps).D_from_matrix(matrix) for irreps in (SOURCE, TARGET))
    vectors, x = torch.randn(4, 3, dtype=torch.float64), draw(descriptor)[1]
    assert_equal(layer(vectors @ matrix.T, x @ before.T), layer(vectors, x) @ after.T, 1e-10)
