"""Converted descriptors, against cuEquivariance's own NumPy evaluation."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stp
from stp.descriptors.rotations import fixed_rotation, rotation
from stp.polynomial import as_polynomial
from tests.e3nn_reference import assert_equal

cue = pytest.importorskip("cuequivariance")
escn, gatr, mace, like_e3nn = (
    pytest.importorskip(f"cuequivariance.group_theory.experimental.{name}") for name in ("escn", "gatr", "mace", "e3nn")
)
library = cue.descriptors

X, Y, Z = (cue.Irreps("O3", text) for text in ("2x0e+2x1o", "0e+1o+2e", "2x0e+2x1o+2x2e"))
PLAIN, SPINS = cue.Irreps("SO3", "2x0+3x1+2"), cue.Irreps("SU2", "2x0+2x1/2+1")
ARGUMENTS = {
    "linear": (Z, X),
    "fully_connected_tensor_product": (X, Y, Z),
    "channelwise_tensor_product": (X, Y, None),
    "full_tensor_product": (X, Z),
    "elementwise_tensor_product": (X, cue.Irreps("O3", "2x1o+2x2e")),
    "spherical_harmonics": (cue.O3(1, -1), [0, 1, 2, 3]),
    "symmetric_contraction": (Z, X, (0, 1, 2, 3)),
}
ARGUMENTS |= {f"{name}_ir_dict": arguments for name, arguments in ARGUMENTS.items()}
ARGUMENTS |= {f"{axes}_rotation": (Z,) for axes in ("x", "y", "xy", "yx", "yxy")}
ARGUMENTS |= {
    "fixed_axis_angle_rotation": (Z, np.array([1.0, 2.0, 3.0]), 0.7),
    "inversion": (Z,),
    "transpose": (Z, cue.mul_ir, cue.ir_mul),
}
BUILDERS = {name: functools.partial(getattr(library, name), *arguments) for name, arguments in ARGUMENTS.items()}
BUILDERS |= {
    "simplified_channelwise": lambda: library.channelwise_tensor_product(X, Y, None, simplify_irreps3=True),
    "so3": lambda: library.fully_connected_tensor_product(PLAIN, PLAIN, PLAIN),
    "su2": lambda: library.linear(SPINS, SPINS),
    "e3nn": lambda: library.full_tensor_product(*[cue.Irreps(like_e3nn.O3_e3nn, "1o+2x2e")] * 2),
    "mace": lambda: mace.symmetric_contraction(X, X, (1, 2, 3))[0],
    "escn": lambda: escn.escn_tp(Z, Z, 1),
    "escn_compact": lambda: escn.escn_tp_compact(PLAIN, PLAIN),
    "gatr_linear": lambda: gatr.gatr_linear(2, 3),
    "gatr_geometric_product": gatr.gatr_geometric_product,
    "gatr_outer_product": gatr.gatr_outer_product,
}
UNLABELLED_OR_NOT_EQUIVARIANT = ("rotation", "escn", "gatr", "ir_dict", "su2")


@functools.cache
def prebuilt(name):
    return BUILDERS[name]()


def polynomial_of(theirs):
    if isinstance(theirs, cue.SegmentedTensorProduct):
        return cue.SegmentedPolynomial.eval_last_operand(theirs)
    return getattr(theirs, "polynomial", theirs)


def derivative(theirs, form):
    if not isinstance(theirs, cue.EquivariantPolynomial):
        theirs = polynomial_of(theirs)
    inputs, outputs = [True] * theirs.num_inputs, [True] * theirs.num_outputs
    return (theirs.jvp(inputs) if form == "jvp" else theirs.backward(inputs, outputs))[0]


def check(theirs, backend="matmul", device="cpu"):
    rng, polynomial, ours = np.random.default_rng(0), polynomial_of(theirs), stp.from_cuequivariance(theirs)
    inputs = [rng.normal(size=(3, operand.size)) for operand in polynomial.inputs]
    expected = polynomial(*inputs)
    compiled = stp.compile(ours, backend)(*(torch.from_numpy(x).to(device) for x in inputs))
    for found in (stp.evaluate(ours, *inputs), compiled):
        outputs = [torch.as_tensor(y).cpu() for y in (found if isinstance(found, tuple) else [found])]
        assert [y.shape for y in outputs] == [y.shape for y in expected]
        assert_equal(torch.cat(outputs, 1), torch.from_numpy(np.concatenate(expected, 1)), 1e-12)
    return ours


def test_every_prebuilt_descriptor_is_listed():
    assert set(library.__all__) - set(ARGUMENTS) == {"sympy_spherical_harmonics"}


@pytest.mark.parametrize("form", ["itself", "jvp", "backward"])
@pytest.mark.parametrize("name", BUILDERS)
def test_prebuilt(name, form):
    check(prebuilt(name) if form == "itself" else derivative(prebuilt(name), form))


@pytest.mark.parametrize("name", [name for name in BUILDERS if "ir_dict" not in name])
def test_prebuilt_in_kernels(name, device, poisoned):
    pytest.importorskip("triton")
    check(prebuilt(name), "triton", device)


@pytest.mark.parametrize("name", ["channelwise_tensor_product", "spherical_harmonics", "xy_rotation"])
def test_second_derivatives(name, backend, device):
    check(derivative(derivative(prebuilt(name), "backward"), "jvp"), backend, device)


@pytest.mark.parametrize(
    "name", [name for name in BUILDERS if not any(word in name for word in UNLABELLED_OR_NOT_EQUIVARIANT)]
)
def test_attached_irreps_are_true(name):
    rng, element = np.random.default_rng(0), [(1, 0.4), (0, 1.1), (2, 2.0), *[(3, 1)] * (name != "so3")]
    for theirs in (prebuilt(name), derivative(prebuilt(name), "backward")):
        ours = stp.from_cuequivariance(theirs)
        inputs = [rng.normal(size=operand.size) for operand in ours.inputs]
        moved = [o.irreps.transform(x, element, o.layout) for o, x in zip(ours.inputs, inputs, strict=True)]
        before, after = (polynomial_of(theirs)(*given) for given in (inputs, moved))
        for operand, y, expected in zip(ours.outputs, before, after, strict=True):
            assert_equal(operand.irreps.transform(y, element, operand.layout), torch.from_numpy(expected), 1e-6)


def test_irreps_and_layouts():
    ours = stp.from_cuequivariance(prebuilt("transpose"))
    described = [(str(operand.irreps), operand.layout) for operand in (*ours.inputs, *ours.outputs)]
    assert described == [("2x0e+2x1o+2x2e", "mul_ir"), ("2x0e+2x1o+2x2e", "ir_mul")]
    assert stp.from_cuequivariance(prebuilt("so3")).outputs[0].irreps == stp.Irreps("2x0+3x1+2", stp.SO3)
    assert stp.SegmentedPolynomial.from_json(ours.to_json()) == ours


def test_irreps_that_are_not_ours_are_left_off():
    class Reordered(cue.O3):
        @classmethod
        def trivial(cls):
            return cls(0, 1)

        def continuous_generators(self):
            return super().continuous_generators()[:, ::-1, ::-1]

    for irreps in (SPINS, cue.Irreps(Reordered, "2x1o")):
        ours = check(library.linear(irreps, irreps))
        assert (ours.outputs[0].irreps, ours.outputs[0].layout) == (None, None)


def test_a_single_irrep_as_an_operand():
    polynomial = library.inversion(cue.Irreps("O3", "1o")).polynomial
    ours = check(cue.EquivariantPolynomial([cue.O3(1, -1)], [cue.O3(1, -1)], polynomial))
    assert ours.inputs[0].irreps == stp.Irreps("1o")


@pytest.mark.parametrize("subscripts", ["vu,ui,vj+ji", "uv_vu_", "wuv,iu,vj,kw+kij", "u,,u", "ab,b,ba+b", "uv,v"])
def test_any_subscripts(subscripts, backend, device):
    rng, theirs = np.random.default_rng(1), cue.SegmentedTensorProduct.from_subscripts(subscripts)
    for _ in range(2):
        dims = {mode: int(rng.integers(2, 5)) for mode in theirs.subscripts.modes()}
        c = rng.normal(size=[dims[mode] for mode in theirs.coefficient_subscripts])
        theirs.add_path(*[None] * theirs.num_operands, c=c, dims=dims)
    ours = check(theirs, backend, device)
    assert ours.subscripts == subscripts.replace("_", ",")
    assert as_polynomial(ours).inputs[0].irreps is None


def test_any_operand_may_be_the_output_and_an_input_may_repeat():
    product = cue.SegmentedTensorProduct.from_subscripts("i,j,k+ijk")
    product.add_path(None, None, None, c=np.random.default_rng(0).normal(size=(3, 3, 3)))
    operations = [((2, 0, 1), product), ((0, 3, 0), product), ((1, 0, 2), product)]
    theirs = cue.SegmentedPolynomial(product.operands[:2], product.operands[:2], operations)
    ours = check(theirs)
    # Its constructor moves each output to the end, but the conversion does not rely on that.
    unsorted = [(cue.Operation(buffers), found) for buffers, found in operations]
    twin = SimpleNamespace(inputs=theirs.inputs, outputs=theirs.outputs, num_inputs=2, operations=unsorted)
    inputs = np.random.default_rng(1).normal(size=(2, 3))
    for found, expected in zip(*(stp.evaluate(d, *inputs) for d in (stp.from_cuequivariance(twin), ours)), strict=True):
        assert_equal(found, torch.from_numpy(expected))


@pytest.mark.parametrize("given", ["uv,u,v", None, X, cue.SegmentedPolynomial, stp.descriptors.linear("0e", "0e")])
def test_other_objects_are_refused(given):
    with pytest.raises(TypeError, match=f"must be cuEquivariance's .* got .*{type(given).__name__}"):
        stp.from_cuequivariance(given)


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("linear", lambda: stp.descriptors.linear(str(Z), str(X), layout="ir_mul")),
        (
            "fully_connected_tensor_product",
            lambda: stp.descriptors.fully_connected_tensor_product(str(X), str(Y), str(Z), layout="ir_mul"),
        ),
        ("spherical_harmonics", lambda: stp.descriptors.spherical_harmonics([0, 1, 2, 3], "component")),
        ("xy_rotation", lambda: rotation(str(Z), "xy", layout="ir_mul")),
        ("yx_rotation", lambda: rotation(str(Z), "yx", layout="ir_mul")),
        ("yxy_rotation", lambda: rotation(str(Z), layout="ir_mul")),
        ("fixed_axis_angle_rotation", lambda: fixed_rotation(str(Z), [1, 2, 3], 0.7, layout="ir_mul")),
    ],
)
def test_our_descriptors_that_equal_theirs(name, ours):
    rng = np.random.default_rng(0)
    *others, x = (rng.normal(size=(2, operand.dim)) for operand in prebuilt(name).inputs)
    (expected,) = prebuilt(name)(*(others[::-1] if "rotation" in name else others), x)
    assert_equal(stp.evaluate(ours(), *others, x), torch.from_numpy(expected), 1e-10)
