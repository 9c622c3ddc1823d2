"""The modules against e3nn's, in values and gradients."""

import copy
import io
import pickle

import pytest
import torch
from e3nn import o3

import stp
from tests.e3nn_reference import (
    LAYOUTS,
    MIXED,
    assert_equal,
    channelwise_arguments,
    random_product,
    reference,
    to_layout,
)

layouts = pytest.mark.parametrize("layout", LAYOUTS)


def draw(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def compare(ours, theirs, device, features, external=(), tolerance=1e-13):
    """Check the output, and the gradient of every input and parameter. `ours` takes its weights from `theirs`."""
    ours.to(device, torch.float64).load_state_dict(theirs.state_dict())
    names = ("in1", "in2") if len(features) == 2 else ("in",)
    inputs = [given.requires_grad_() for given in (*features, *external)]
    arranged = [
        to_layout(x, getattr(ours, f"irreps_{name}"), getattr(ours, f"layout_{name}"))
        for x, name in zip(features, names, strict=True)
    ]
    found = ours(*(given.to(device) for given in (*arranged, *external)))
    expected = to_layout(theirs(*inputs), theirs.irreps_out, ours.layout_out)
    assert ours.irreps_out == theirs.irreps_out
    assert_equal(found, expected, tolerance)
    cotangent = torch.randn_like(expected)
    gradients = torch.autograd.grad(found, [*inputs, *ours.parameters()], cotangent.to(device))
    wanted = torch.autograd.grad(expected, [*inputs, *theirs.parameters()], cotangent)
    for gradient, expected_gradient in zip(gradients, wanted, strict=True):
        assert_equal(gradient, expected_gradient, tolerance)


def compare_products(ours, theirs, device, rows=3):
    features = [draw(rows, theirs.irreps_in1.dim), draw(rows, theirs.irreps_in2.dim)]
    batch = () if theirs.shared_weights else (rows,)
    external = [draw(*batch, theirs.weight_numel)] if theirs.weight_numel and not theirs.internal_weights else []
    compare(ours, theirs, device, features, external)
    assert (ours.internal_weights, ours.shared_weights) == (theirs.internal_weights, theirs.shared_weights)
    for mine, other in zip(ours.instructions, theirs.instructions, strict=True):
        assert mine._replace(path_weight=pytest.approx(mine.path_weight)) == other


@layouts
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("TensorProduct", MIXED, {}),
        ("FullyConnectedTensorProduct", ("3x0e+2x1o", "2x1o+0e", "2x1o+2x0o+3x0e"), {}),
        ("FullyConnectedTensorProduct", ("2x1o", "2x1o", "3x1e+0e", "norm", "path"), {"shared_weights": False}),
        ("FullTensorProduct", ("2x1o+0e", "3x1o", ["0e", "1o", "1e"]), {}),
        ("ElementwiseTensorProduct", ("3x1o+2x0e", "2x0o+3x1e"), {}),
    ],
    ids=["mixed", "fully-connected", "weights-per-row", "full", "elementwise"],
)
def test_products(name, arguments, options, layout, backend, device):
    ours = getattr(stp, name)(*arguments, **options, layout=layout, backend=backend)
    compare_products(ours, reference(name, *arguments, **options), device)


@layouts
def test_channelwise_with_odd_and_unequal_widths(layout, backend, device):
    arguments = ("89x0e+10x1o", "0e+1o", "0e+1o+2e")
    ours = stp.ChannelwiseTensorProduct(*arguments, layout=layout, backend=backend)
    compare_products(ours, reference("TensorProduct", *channelwise_arguments(*arguments), shared_weights=False), device)


def test_channelwise_may_own_its_weights():
    assert stp.ChannelwiseTensorProduct("4x1o", "1o", internal_weights=True).weight.shape == (12,)
    assert stp.ChannelwiseTensorProduct("4x1o", "1o", shared_weights=True).weight.shape == (12,)


@pytest.mark.parametrize("seed", range(100, 106))
def test_random_products_with_a_layout_for_each_operand(seed, device):
    arguments, options = random_product(seed)
    own = ("layout_in1", "layout_in2", "layout_out")[seed % 3]
    ours = stp.TensorProduct(*arguments, **options, layout=LAYOUTS[seed % 2], **{own: LAYOUTS[1 - seed % 2]})
    assert getattr(ours, own) != LAYOUTS[seed % 2]
    compare_products(ours, reference("TensorProduct", *arguments, **options), device)


@layouts
@pytest.mark.parametrize(
    "options",
    [
        {"biases": True},
        {"instructions": [(1, 0), (2, 2), (0, 2)], "biases": [False, False, True, False], "path_normalization": "path"},
        {"shared_weights": False},
        {"f_in": 2, "f_out": 3, "biases": True},
    ],
    ids=["biases", "instructions", "weights-per-row", "copies"],
)
def test_linear(options, layout, backend, device):
    irreps = ("3x0e+2x1o+2x0e", "3x1o+4x0e+2x0e+1e")
    theirs = reference("Linear", *irreps, **options)
    torch.nn.init.normal_(theirs.bias)
    ours = stp.Linear(*irreps, **options, layout=layout, backend=backend)
    assert ours.output_mask.tolist() == theirs.output_mask.tolist()
    x = draw(3, 2, 11) if "f_in" in options else draw(3, 11)
    compare(ours, theirs, device, [x], [] if theirs.internal_weights else [draw(3, theirs.weight_numel)])


@layouts
@pytest.mark.parametrize(
    "arguments", [([0, 1, 2, 3], True), ("2x1e+0e+2x2e", False, "component"), ([2, 1, 1], True, "norm", "1e")]
)
def test_harmonics(arguments, layout, backend, device):
    ours = stp.SphericalHarmonics(*arguments, layout=layout, backend=backend)
    compare(ours, reference("SphericalHarmonics", *arguments), device, [draw(2, 3, 3)])


def test_harmonics_of_high_degree_in_float32(device):
    x = torch.randn(20, 3)
    expected = reference("SphericalHarmonics", 12, True)(x.double())
    assert_equal(stp.spherical_harmonics(12, x.to(device), True), expected, 4e-6)


def test_the_function_builds_its_module_once(monkeypatch):
    x = draw(4, 3)
    stp.spherical_harmonics([1, 1], x, True)
    assert stp.spherical_harmonics(stp.Irrep(1, 1), x, True).shape == (4, 3)
    monkeypatch.setattr(stp.SphericalHarmonics, "__init__", None)
    assert_equal(stp.spherical_harmonics([1, 1], x, True), reference("SphericalHarmonics", [1, 1], True)(x))


@pytest.mark.parametrize("normalize", [True, False])
def test_harmonics_at_the_poles_and_the_origin(normalize, backend, device):
    x = torch.tensor([[0.0, 0, 2], [0, -2, 0], [0, 0, 0]], device=device, requires_grad=True)
    y = stp.SphericalHarmonics([0, 1, 2], normalize, backend=backend)(x)
    assert_equal(y, reference("SphericalHarmonics", [0, 1, 2], normalize)(x.detach().cpu().double()), 1e-6)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    assert first.isfinite().all() and second.isfinite().all()


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_normalised_harmonics_ignore_the_length(scale, device):
    x, module = torch.randn(5, 3, device=device, requires_grad=True), stp.SphericalHarmonics([1, 2], True)
    found, expected = module(x * scale), module(x)
    assert_equal(found, expected, 2e-6)
    assert_equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)), 2e-6)


def test_derivatives_of_constant_harmonics(backend, device):
    x = torch.randn(2, 3, device=device)
    module = stp.SphericalHarmonics(0, False, "norm", backend=backend)
    assert module(x).tolist() == [[1], [1]]
    assert torch.autograd.functional.hessian(lambda x: module(x).sum(), x).count_nonzero() == 0


def test_no_rows(backend, device):
    module = stp.FullyConnectedTensorProduct("2x1o", "1o", "3x0e", backend=backend).to(device)
    output = module(torch.ones(0, 6, device=device), torch.ones(0, 3, device=device))
    output.sum().backward()
    assert output.shape == (0, 3)
    assert module.weight.grad.tolist() == [0] * 6


@pytest.mark.parametrize(("irreps_in", "irreps_out"), [("2x0e", "2x1o"), ("0x0e", "2x0e"), ("2x0e", "0x0e"), ("", "")])
def test_no_paths(irreps_in, irreps_out, backend, device):
    x = torch.ones(4, stp.Irreps(irreps_in).dim, device=device, requires_grad=True)
    linear = stp.Linear(irreps_in, irreps_out, backend=backend)
    product = stp.FullyConnectedTensorProduct(irreps_in, irreps_in, irreps_out, backend=backend)
    for module, output in ((linear, linear(x)), (product, product(x, x))):
        assert output.tolist() == [[0] * module.irreps_out.dim] * 4
        assert torch.autograd.grad(output.sum(), x)[0].count_nonzero() == 0
        assert module.weight_numel == module.output_mask.count_nonzero() == 0


def test_a_bias_alone(backend, device):
    module = stp.Linear("1o", "2x0e", biases=True, backend=backend).to(device)
    output = module(torch.ones(3, 3, device=device), bias=torch.tensor([1.0, 2.0], device=device))
    assert output.tolist() == [[1, 2]] * 3


def test_double_on_a_parent_leaves_no_float32_constants(backend, device):
    arguments = ("2x1o", "1o", "2x2e")
    ours, theirs = (
        stp.FullyConnectedTensorProduct(*arguments, backend=backend),
        reference("FullyConnectedTensorProduct", *arguments),
    )
    x, y = draw(2, 6), draw(2, 3)
    ours.to(device)(x.float().to(device), y.float().to(device))
    torch.nn.Sequential(ours).double()
    assert_equal(ours(x.to(device), y.to(device)), theirs(x, y, ours.weight.cpu()))


def test_saved_state(backend, device):
    module = stp.Linear("3x0e+2x1o", "2x0e+1o", biases=True, backend=backend).to(device)
    x, file = torch.randn(2, 9, device=device), io.BytesIO()
    expected = module(x)
    torch.save(module, file)
    other = stp.Linear("3x0e+2x1o", "2x0e+1o", biases=True, backend="matmul").to(device)
    other.load_state_dict(module.state_dict())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), loaded, other):
        assert_equal(twin(x), expected, 1e-6)
    assert list(module.state_dict()) == ["weight", "bias", "output_mask"]


def test_a_state_with_other_signs_is_refused():
    state = reference("FullyConnectedTensorProduct", "1o", "2e", "2o").state_dict()
    state["_compiled_main_left_right._w3j_1_2_2"] *= -1
    module = stp.FullyConnectedTensorProduct("1o", "2e", "2o")
    before = module.weight.tolist()
    with pytest.raises(RuntimeError, match="_w3j_1_2_2 differs"):
        module.load_state_dict(state)
    assert module.weight.tolist() == before


def test_initial_weights_and_attributes_are_e3nn_s():
    theirs = o3.TensorProduct(*MIXED, _optimize_einsums=False)
    torch.manual_seed(0)
    ours = stp.TensorProduct(*MIXED)
    assert ours.weight.tolist() == theirs.weight.tolist()
    assert ours.output_mask.tolist() == theirs.output_mask.tolist()
    assert repr(ours) == repr(theirs)
    views = list(ours.weight_views(yield_instruction=True))
    assert [(n, view.tolist()) for n, _, view in views] == [
        (n, view.tolist()) for n, _, view in theirs.weight_views(yield_instruction=True)
    ]
    assert ours.weight_view_for_instruction(3).data_ptr() == views[2][2].data_ptr()
    with pytest.raises(ValueError, match="instruction 2 has no weights"):
        ours.weight_view_for_instruction(2)


def test_weights_as_a_list_broadcasting_and_right():
    arguments = ("2x1o+0e", "2x1o", "3x0e+1o")
    theirs = reference("FullyConnectedTensorProduct", *arguments, shared_weights=False, compile_right=True)
    ours = stp.FullyConnectedTensorProduct(*arguments, shared_weights=False)
    x, y, weight = draw(5, 1, 7), draw(4, 6), draw(4, ours.weight_numel)
    assert_equal(ours(x, y, list(ours.weight_views(weight))), theirs(x, y, weight))
    assert_equal(ours.right(y, weight), theirs.right(y, weight))


def test_explain_and_source_take_the_call_s_arguments():
    module, x = stp.Linear("2x0e", "3x0e"), torch.ones(4, 2)
    assert module.explain(x) == module.compiled.explain(module.weight, x)
    assert module.source(x) == module.compiled.source(module.weight, x)
    assert module.descriptor.operands[1].irreps == module.irreps_in


def test_whole_graph_compilation():
    product, linear = (
        stp.FullyConnectedTensorProduct("2x1o", "0e+1o", "2x0e+1o"),
        stp.Linear("2x0e+1o", "0e", biases=True),
    )
    harmonics, irreps = stp.SphericalHarmonics([0, 1], True), stp.Irreps("0e+1o")

    def model(x, vectors):
        y = harmonics(vectors) + stp.spherical_harmonics([0, 1], vectors, False)
        return linear(product(x, y + stp.spherical_harmonics(irreps, vectors, True)))

    inputs = torch.randn(4, 6), torch.randn(4, 3)
    assert_equal(torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs), model(*inputs), 1e-6)


def test_bad_calls():
    x, y = torch.ones(4, 6), torch.ones(4, 3)
    product = stp.FullyConnectedTensorProduct("2x1o", "1o", "0e", internal_weights=False)
    two = stp.FullyConnectedTensorProduct("2x1o", "1o", "0e+1e", shared_weights=False)
    calls = {
        "weight is missing": lambda: product(x, y),
        "needs a single row": lambda: product(x, y, torch.ones(4, 2)),
        "must end in": lambda: product(x, y, [torch.ones(2)]),
        "after equal axes": lambda: two(x, y, [torch.ones(2, 1, 1), torch.ones(4, 2, 1, 1)]),
        "2x1o needs 6": lambda: product(y, y, torch.ones(2)),
        "takes no weight": lambda: stp.FullTensorProduct("2x1o", "1o")(x, y, torch.ones(2)),
        "bias is missing": lambda: stp.Linear("3x0e", "0e", biases=True, internal_weights=False)(y, torch.ones(3)),
        "before its last axis": lambda: stp.Linear("3x0e", "0e", f_in=2, f_out=2)(y),
        "needs shared_weights=True": lambda: stp.Linear("0e", "0e", internal_weights=True, shared_weights=False),
        "1o needs 3": lambda: stp.spherical_harmonics(1, x, True),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    mistyped = {
        "must hold tensors, but holds a float": lambda: product(x, y, [1.0, 2.0]),
        "y must be a tensor": lambda: product.right([1.0, 2.0, 3.0]),
        "x must be a tensor.*ndarray": lambda: stp.Linear("3x0e", "0e", f_in=4, f_out=2)(y.numpy()),
    }
    for message, call in mistyped.items():
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(IndexError, match="no instruction 2: the module has 2"):
        two.weight_view_for_instruction(2, torch.ones(4))
