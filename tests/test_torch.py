"""The op under torch's transforms, tracers and modes. Each result is compared with plain torch, far from zero."""

import copy
import io
import pickle

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import stp
from stp.runtime import convolution
from tests.torch_reference import assert_matches, assert_same_derivatives, derivatives, normal, plain

DEPTH = 3
CLOSE = 1e-12


class Model(torch.nn.Module):
    """One kind of call, as a function of x, y, weights or hidden features, senders and receivers."""

    def __init__(self, kind, backend, layout="mul_ir"):
        super().__init__()
        self.kind = kind
        self.product = stp.ChannelwiseTensorProduct("2x1o", "1o", "0e+1e", backend=backend, layout=layout)
        self.conv = stp.Convolution(self.product, "sum" if kind == "convolution" else "mean")
        self.matrix = torch.nn.Parameter(normal(DEPTH, self.product.weight_numel))
        self.bias = torch.nn.Parameter(normal(self.product.weight_numel))

    def forward(self, x, y, w, *graph):
        if self.kind == "plain":
            return self.product(x, y, w)
        return self.conv(x, y, w if self.kind == "convolution" else (w, self.matrix, self.bias), *graph)

    def expected(self, x, y, w, senders, receivers):
        function = plain(self.product.descriptor)
        if self.kind == "plain":
            return function(w, x, y)
        w = w if self.kind == "convolution" else w @ self.matrix.to(w) + self.bias.to(w)
        total = function(w, x, y, gather={1: senders}, scatter=receivers, rows=len(x))
        degrees = (receivers == torch.arange(len(x), device=x.device)[:, None]).sum(1, keepdim=True)
        return total if self.kind == "convolution" else total / degrees.clamp(min=1)

    def arguments(self, nodes=2, edges=5):
        nodes = edges if self.kind == "plain" else nodes
        width = self.product.weight_numel if self.kind in ("plain", "convolution") else DEPTH
        floats = [x.to(self.matrix) for x in (normal(nodes, 6), normal(edges, 3), normal(edges, width))]
        return *floats, *(torch.randint(nodes, (edges,), device=self.matrix.device) for _ in range(2))


@pytest.fixture(params=["plain", "convolution", "radial", "recomputed radial"])
def model(request, backend, device, monkeypatch):
    if request.param == "recomputed radial":
        monkeypatch.setattr(convolution, "MOST_WEIGHT_BYTES", 0)
    torch.compiler.reset()
    return Model(request.param, backend).to(device)


def kinds(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


# What happens above the op does not depend on the back end below it.
one_backend = pytest.mark.parametrize("backend", ["triton" if torch.cuda.is_available() else "matmul"], indirect=True)


def energy(function):
    return lambda *arguments: function(*arguments).pow(3).sum()


def forces(function):
    def differentiate(x, y, *rest):
        y = y.detach().requires_grad_()
        return torch.autograd.grad(energy(function)(x, y, *rest), y)[0]

    return differentiate


def agree(model, transform, *sizes):
    """`transform` takes a function of three tensors, and values for them."""
    x, y, w, *graph = model.arguments(*sizes)
    found, expected = (transform(lambda *a, f=f: f(*a, *graph), x, y, w) for f in (model, model.expected))
    assert_matches(found, expected, CLOSE)


def agree_with_gradients(function, model, arguments):
    inputs, graph, device = arguments[:3], arguments[3:], model.matrix.device
    ours, theirs = lambda *a: function(*a, *graph), lambda *a: model.expected(*a, *(index.cpu() for index in graph))
    assert_same_derivatives(ours, theirs, inputs, 1, device, tolerance=CLOSE)


def test_opcheck(model):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, named=None):
            if op.namespace == "stp":
                calls.append((op, arguments))
            return op(*arguments, **named or {})

    with Record():
        model(*model.arguments())
    assert calls[-1][0] == torch.ops.stp.run.default
    op, (text, inputs, *rest) = calls[-1]
    arguments = text, [x.detach().requires_grad_() for x in inputs], *rest
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("group", [False, True])
def test_opcheck_of_preparing_an_index(group, device):
    arguments = torch.randint(3, (5,), device=device), 3, group, "index"
    assert set(torch.library.opcheck(torch.ops.stp.prepare_index.default, arguments).values()) == {"SUCCESS"}


def jvp(f, *inputs):
    return func.jvp(f, inputs, tuple(x.cos() for x in inputs))


def grad(f, *inputs):
    return func.grad(energy(f), (0, 1, 2))(*inputs)


def vjp_called_later(f, *inputs):
    output, backward = func.vjp(f, *inputs)
    return backward(output.cos())


def vmap(f, x, y, w):
    return func.vmap(f, (0, 2, None))(torch.stack([x, x.cos()]), torch.stack([y, y.sin()], 2), w)


def dual_numbers(f, x, y, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(x, forward_ad.make_dual(y, y.cos()), w))


def batched_gradients(f, x, y, w):
    output = f(x, y.requires_grad_(), w)
    return torch.autograd.grad(output, y, torch.stack([output, output.cos()]), is_grads_batched=True)


def gradient_of_a_sign(f, x, y, w):
    """Torch's gradient of `sgn` is a zero that has no memory."""
    loss = f(x, y.requires_grad_(), w).sgn().sum() + y.square().sum()
    return torch.autograd.grad(loss, y)


def checkpointed(f, x, y, w):
    return torch.autograd.grad(checkpoint(energy(f), x, y.requires_grad_(), w, use_reentrant=False), y)


@pytest.mark.parametrize(
    "transform", [jvp, grad, vjp_called_later, vmap, dual_numbers, batched_gradients, gradient_of_a_sign, checkpointed]
)
def test_transforms(transform, model):
    agree(model, transform)


def vectorised(strategy):
    return lambda f: lambda y: torch.autograd.functional.hessian(f, y, vectorize=True, outer_jacobian_strategy=strategy)


HESSIANS = {
    "hessian": func.hessian,
    "jacfwd(jacfwd)": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev(jacrev)": lambda f: func.jacrev(func.jacrev(f)),
    "jacrev(jacfwd)": lambda f: func.jacrev(func.jacfwd(f)),
    "vectorised reverse": vectorised("reverse-mode"),
    "vectorised forward": vectorised("forward-mode"),
}


@one_backend
@kinds("plain", "convolution", "recomputed radial")
@pytest.mark.parametrize("name", HESSIANS)
def test_hessians(name, model):
    def hessian(f, x, y, w):
        return HESSIANS[name](lambda t: energy(f)(x * t[0], y + t[1], w * t.sum()))(x.new_tensor([0.7, -1.2]))

    agree(model, hessian)


@one_backend
@kinds("convolution")
def test_nested_batched_gradients(model):
    def nested(f, x, y, w):
        output, batched = f(x, y.requires_grad_(), w), torch._vmap_internals._vmap
        pull = batched(batched(lambda direction: torch.autograd.grad(output, y, direction, retain_graph=True)[0]))
        return pull(normal(2, 3, *output.shape, seed=0).to(x))

    agree(model, nested)


@one_backend
@kinds("convolution")
def test_vmap_over_graphs_and_over_nothing(model):
    stacked = [torch.stack(pair) for pair in zip(model.arguments(), model.arguments(), strict=True)]
    expected = torch.stack([model.expected(*(x[n] for x in stacked)) for n in range(2)])
    assert_matches(func.vmap(model)(*stacked), expected)
    assert func.vmap(model)(*(x[:0] for x in stacked)).shape == expected[:0].shape


@kinds("plain")
def test_a_tangent_of_another_dtype(model):
    x, y, *rest = model.arguments()
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(model(x, forward_ad.make_dual(y, y.float()), *rest)).tangent
    assert_matches(found, model.expected(x, y, *rest), CLOSE)


@kinds("plain")
def test_a_lazily_negated_input(model):
    x, *rest = model.arguments()
    assert_matches(model(torch._neg_view(x), *rest), model.expected(-x, *rest))


@one_backend
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile(fullgraph, model):
    agree_with_gradients(torch.compile(model, backend="aot_eager", fullgraph=fullgraph), model, model.arguments())


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_product_of_high_degrees(fullgraph, backend, device):
    torch.compiler.reset()
    descriptor = stp.descriptors.fully_connected_tensor_product("2e", "3e", "2e")
    compiled = torch.compile(stp.compile(descriptor, backend), backend="aot_eager", fullgraph=fullgraph)
    assert_same_derivatives(compiled, plain(descriptor), [normal(1), normal(4, 5), normal(4, 7)], 1, device)


@one_backend
@kinds("convolution")
@pytest.mark.parametrize("transform", [grad, jvp])
def test_a_transform_around_a_compiled_module(transform, model):
    x, y, w, *graph = model.arguments()
    functions = torch.compile(model, backend="aot_eager"), model.expected
    assert_matches(*(transform(lambda *a, f=f: f(*a, *graph), x, y, w) for f in functions), CLOSE)


@one_backend
@kinds("plain", "convolution")
def test_a_second_derivative_of_a_compiled_graph_raises(model):
    """The loss on the energy alone has a gradient, so nothing else would notice that the forces have none."""
    x, y, w, *graph = model.arguments()
    total = torch.compile(energy(model), backend="aot_eager")(x, y.requires_grad_(), w.requires_grad_(), *graph)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        (force,) = torch.autograd.grad(total, y, create_graph=True)
        (total + force.square().sum()).backward()


@one_backend
@kinds("convolution")
def test_a_force_loss_is_not_dropped_when_a_compiled_graph_saves_no_input(model):
    x, y, w, *graph = model.arguments()
    y, w = y.requires_grad_(), w.requires_grad_()
    compiled = torch.compile(lambda y, w: energy(model)(x, y.cumsum(0), w.cumsum(0), *graph), backend="aot_eager")
    total = compiled(y, w)
    with pytest.raises(RuntimeError, match="take them inside"):
        (force,) = torch.autograd.grad(total, y, create_graph=True)
        torch.autograd.grad(total + force.square().sum(), w)
    expected = torch.autograd.grad(energy(model.expected)(x, y.cumsum(0), w.cumsum(0), *graph), (y, w))
    for total in compiled(y, w), checkpoint(compiled, y, w, use_reentrant=False):
        assert_matches(torch.autograd.grad(total, (y, w), retain_graph=True), expected, CLOSE)


@one_backend
@kinds("convolution")
def test_a_compiled_call_is_checked_too(model):
    x, y, w, senders, receivers = model.arguments()
    compiled = torch.compile(model, backend="aot_eager", dynamic=True)
    compiled(x, y, w, senders, receivers)
    with pytest.raises(ValueError, match="y has 2 columns"):
        compiled(x, y[:, :2], w, senders, receivers)
    with pytest.raises(ValueError, match=r"weight has shape \[4, 4\], but the index has 5"):
        compiled(x, y, w[:4], senders, receivers)


@one_backend
@kinds("convolution")
def test_inductor(model):
    agree_with_gradients(torch.compile(model, fullgraph=True), model, model.arguments())


@one_backend
@pytest.mark.parametrize("prepared", [False, True])
def test_dynamic_sizes_compile_once(prepared, model):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for nodes, edges in [(7, 11), (5, 16), (9, 9)]:
        x, y, w, *graph = arguments = model.arguments(nodes, edges)
        graph = [stp.Graph(*graph, len(x))] if prepared else graph
        assert_matches(compiled(x, y, w, *graph), model.expected(*arguments), CLOSE)
    assert counter.frame_count == 1


@one_backend
@kinds("radial", "recomputed radial")
def test_a_radial_layer_whose_sizes_are_dynamic_too(model):
    x, y, hidden, *graph = arguments = model.arguments(7, 11)
    compiled = torch.compile(model.conv, backend="aot_eager", fullgraph=True, dynamic=True)
    found = compiled(x, y, stp.Radial(hidden, model.matrix.detach(), model.bias.detach()), *graph)
    assert_matches(found, model.expected(*arguments), CLOSE)


@one_backend
def test_compiled_modules_of_one_shape_are_told_apart(model, backend, device):
    other = Model(model.kind, backend, layout="ir_mul").to(device)
    compiled = torch.compile(lambda module, *arguments: module(*arguments), backend="aot_eager", fullgraph=True)
    arguments = model.arguments()
    for module in (model, other):
        assert_matches(compiled(module, *arguments), module.expected(*arguments), CLOSE)


@one_backend
def test_training_on_compiled_forces(model):
    arguments = model.arguments()
    compiled = torch.compile(func.grad(energy(model), 1), backend="aot_eager", fullgraph=True)
    results = []
    for function in (compiled, func.grad(energy(model.expected), 1)):
        w = arguments[2].clone().requires_grad_()
        force = function(*arguments[:2], w, *arguments[3:])
        trained = [w, model.matrix, model.bias] if "radial" in model.kind else [w]
        results.append([force, *torch.autograd.grad(force.square().sum(), trained)])
    assert_matches(*results, CLOSE)


@one_backend
def test_symbolic_forces_are_one_graph_at_two_sizes(model):
    def traced(*sizes):
        def with_parameters(parameters, *arguments):
            return forces(lambda *arguments: func.functional_call(model, parameters, arguments))(*arguments)

        return make_fx(with_parameters, tracing_mode="symbolic")(parameters, *model.arguments(*sizes))

    parameters = {name: x.detach() for name, x in model.named_parameters()}
    first, second, arguments = traced(7, 11), traced(5, 13), model.arguments(9, 10)
    assert first.code == second.code
    assert_matches(first(parameters, *arguments), forces(model.expected)(*arguments), CLOSE)


@kinds("plain", "convolution")
def test_a_graph_traced_for_one_size_refuses_another(model):
    traced = make_fx(model)(*model.arguments(2, 5))
    with pytest.raises(ValueError, match="traced"):
        traced(*model.arguments(2, 3))


@one_backend
@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, model):
    edges = torch.export.Dim("edges")
    nodes = edges if model.kind == "plain" else torch.export.Dim("nodes")
    shapes = {0: nodes}, {0: edges}, {0: edges}, ({0: edges}, {0: edges})
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, model.arguments(7, 11), dynamic_shapes=shapes, strict=strict), file)
    agree_with_gradients(torch.export.load(file).module(), model, model.arguments(4, 9))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@kinds("plain", "convolution")
def test_low_precision_storage_is_rounded_once(dtype, model, device):
    """Sums of hundreds of edges in this dtype would be several times less accurate."""
    x, y, w, *graph = model.arguments(2, 5 if model.kind == "plain" else 200)
    inputs = [tensor.to(dtype) for tensor in (10 * x, 10 * y, w)]
    found = derivatives(lambda *a: model(*a, *graph), inputs, 1, device, dtype)
    leaves = [tensor.double().requires_grad_() for tensor in inputs]
    output = model.expected(*leaves, *graph)
    gradients = torch.autograd.grad(output, leaves, normal(*output.shape, seed=0).to(device, dtype).double())
    assert {y.dtype for results in found for y in results} == {dtype}
    assert_matches([*found[0], *found[1]], [output, *gradients], torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("lowered", [False, True])
def test_autocast_keeps_float32_arithmetic(lowered, model, device):
    x, y, w, *graph = model.float().arguments()
    w = w.bfloat16() if lowered else w
    with torch.autocast(device.type, torch.bfloat16):
        found = model(x, y, w, *graph), forces(model)(x, y, w, *graph)
        traced = make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(x, y, w, *graph)
    assert found[0].dtype == traced.graph.output_node().args[0].meta["val"].dtype == torch.float32
    arguments = x.double(), y.double(), w.double(), *graph
    assert_matches(found, [model.expected(*arguments), forces(model.expected)(*arguments)], 1e-5)


def test_inference_mode_and_training_after_it(model):
    arguments = model.arguments()
    with torch.inference_mode():
        assert_matches(model(*(x.clone() for x in arguments)), model.expected(*arguments), CLOSE)
        graph = stp.Graph(*arguments[3:], len(arguments[0]))
    assert_matches(forces(model)(*arguments[:3], graph), forces(model.expected)(*arguments), CLOSE)


def test_meta_tensors(model):
    arguments = model.arguments()
    shape, (x, y, *rest) = model.expected(*arguments).shape, [x.to("meta") for x in arguments]
    output = model.to("meta")(x, y.requires_grad_(), *rest)
    assert output.is_meta and (output.shape, output.dtype) == (shape, torch.float64)
    assert torch.autograd.grad(output.sum(), y)[0].shape == y.shape
    with pytest.raises(TypeError, match=r"x is torch\.float32"):
        model(x.float(), y, *rest)


def test_saved_state(model):
    arguments, before = model.arguments(), pickle.dumps(model.product.compiled)
    expected = model.expected(*arguments)
    assert_matches(model(*arguments), expected, CLOSE)
    assert pickle.dumps(model.product.compiled) == before
    for restored in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_matches(restored(*arguments), expected, CLOSE)


def test_saved_on_one_device_and_loaded_on_the_cpu(device):
    model, file = Model("radial", "auto").to(device), io.BytesIO()
    arguments = model.arguments()
    output = model(*arguments)
    torch.save([model, *arguments[:3], stp.Graph(*arguments[3:], 2)], file)
    loaded, *moved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert_matches([output, loaded(*moved)], [model.expected(*arguments)] * 2, CLOSE)


def test_a_backward_pass_after_a_graph_break_is_not_traced():
    layer, x = stp.Linear("4x0e+2x1o", "3x0e+2x1o"), torch.randn(5, 10, requires_grad=True)

    def forces(x):
        energy = layer(x).sin().sum()
        torch._dynamo.graph_break()
        return torch.autograd.grad(energy, x)[0]

    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(forces, backend="eager")(x), forces(x))
    traced = {code().co_name for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert "forces" in traced and not traced & {"backward", "run", "execute"}


def test_the_ops_are_not_traced_where_their_caller_is_left_to_python():
    module, x = stp.Linear("2x0e+1o", "1o", species=2), torch.randn(3, 5)
    routine, index = module.compiled._routine.with_rows((0, -1, -1)), torch.tensor([1, 0, 1])

    @torch.compiler.disable(recursive=False)
    def call(x):
        prepared = torch.ops.stp.prepare_index.default(index, 2, False, "species")
        return torch.ops.stp.run.default(routine.text, [module.weight, x], [prepared], [3, 2])[0]

    def doubled(x):
        return 2 * call(x)

    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(doubled, backend="eager")(x), 2 * module(x, index))
    traced = {code() for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert {code.co_filename for code in traced if "/torch/" not in code.co_filename} == {__file__}
