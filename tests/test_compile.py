"""`stp.compile` from end to end, against the evaluator and against plain torch."""

import functools

import numpy as np
import pytest
import torch

import stp
from stp.polynomial import as_polynomial
from stp.runtime import devices
from stp.runtime.routine import Routine
from tests.descriptors import random_descriptor
from tests.torch_reference import assert_matches, assert_same_derivatives, normal, plain

# Some random operands are a single number, whose relative error is as large as its sum's cancellation.
LOOSE = {torch.float64: 1e-12, torch.float32: 2e-5}
PRODUCT = stp.descriptors.channelwise_tensor_product("4x0e+3x1o", "0e+1o")
WIDTHS = [operand.size for operand in as_polynomial(PRODUCT).inputs]


def inputs_of(descriptor, *leading):
    return [normal(*leading, operand.size) for operand in as_polynomial(descriptor).inputs]


def on(device, tensors):
    return [x.to(device) for x in tensors]


def sum_and_product():
    """(a, b) -> (a + b, a * b, a)"""
    same, times = (stp.SegmentedTensorProduct.from_subscripts(subscripts) for subscripts in ("u,u", "u,u,u"))
    same.add_path(None, None, dims={"u": 5})
    times.add_path(None, None, None, dims={"u": 5})
    return stp.SegmentedPolynomial(
        [5, 5], [5] * 3, [(same, [0], 0), (same, [1], 0), (times, [0, 1], 1), (same, [0], 2)]
    )


@pytest.fixture
def written(monkeypatch):
    """The widths of the outputs of each program that runs."""
    calls, execute = [], Routine.execute

    def record(self, *arguments):
        calls.append([buffer.size for buffer in self.program.outputs])
        return execute(self, *arguments)

    monkeypatch.setattr(Routine, "execute", record)
    return calls


@pytest.mark.parametrize("seed", range(12))
def test_random_descriptors_through_third_derivatives(seed, backend, device, poisoned):
    descriptor, dtype = random_descriptor(seed), torch.float32 if seed % 4 == 1 else torch.float64
    inputs, compiled = inputs_of(descriptor, 5), stp.compile(descriptor, backend)
    found, _ = assert_same_derivatives(compiled, plain(descriptor), inputs, 3, device, dtype, LOOSE[dtype])
    specified = stp.evaluate(descriptor, *(x.numpy() for x in inputs))
    assert_matches(found[0], map(torch.tensor, specified if isinstance(specified, tuple) else [specified]))


@pytest.mark.parametrize("seed", range(20, 30))
def test_random_descriptors_with_gather_and_scatter(seed, backend, device, poisoned):
    descriptor, rng = random_descriptor(seed), np.random.default_rng(seed)
    indices = {rows: torch.randint(rows, (9,), dtype=kind) for rows, kind in ((3, torch.int32), (12, torch.int64))}
    shapes = [[(), (9,), (3,), (12,)][rng.integers(4)] for _ in as_polynomial(descriptor).inputs]
    inputs = [normal(*shape, x.size) for shape, x in zip(shapes, as_polynomial(descriptor).inputs, strict=True)]
    gathered = {n: shape[0] for n, shape in enumerate(shapes) if shape and shape[0] in indices}
    rows = [3, 12, None][rng.integers(3 if gathered else 2)]

    def bound(function, device):
        moved = {rows: index.to(device) for rows, index in indices.items()}
        gather = {n: moved[rows] for n, rows in gathered.items()}
        return functools.partial(function, gather=gather, scatter=moved.get(rows), rows=rows)

    ours, theirs = bound(stp.compile(descriptor, backend), device), bound(plain(descriptor), "cpu")
    assert_same_derivatives(ours, theirs, inputs, 2, device, tolerance=LOOSE[torch.float64])


def test_gathered_weights_with_a_scattered_output(backend, device, poisoned):
    descriptor = stp.descriptors.linear("16x0e+8x1o", "8x0e+16x1o")
    species, receivers = torch.randint(3, (11,)), torch.randint(4, (11,))

    def bound(function):
        return lambda w, x: function(w, x, gather={0: species.to(x.device)}, scatter=receivers.to(x.device), rows=5)

    ours, theirs = bound(stp.compile(descriptor, backend)), bound(plain(descriptor))
    assert_same_derivatives(ours, theirs, [normal(4, 256), normal(11, 40)], 2, device)


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), ()],
        [(1,), (1,), (1,)],
        [(), (5,), (5,)],
        [(1, 1), (5,), (5,)],
        [(1,), (2, 1), (3,)],
        [(2, 1, 1), (3, 1), (2, 1, 2)],
    ],
    ids=str,
)
def test_leading_axes_broadcast(leading, backend, device, poisoned):
    inputs = [normal(*shape, width) for shape, width in zip(leading, WIDTHS, strict=True)]
    assert_same_derivatives(stp.compile(PRODUCT, backend), plain(PRODUCT), inputs, 1, device)


@pytest.mark.parametrize("leading", [(0,), (2, 0), (0, 3)], ids=str)
def test_no_rows(leading, backend, device, poisoned):
    w, x, y = (x.requires_grad_() for x in on(device, [normal(WIDTHS[0]), *inputs_of(PRODUCT, *leading)[1:]]))
    output = stp.compile(PRODUCT, backend)(w, x, y)
    assert output.shape == (*leading, as_polynomial(PRODUCT).outputs[0].size)
    output.sum().backward()
    assert torch.equal(w.grad, torch.zeros_like(w)) and x.grad.shape == x.shape


def test_transposed_sliced_and_expanded_tensors(backend, device):
    def second_derivative(function, w, x, y):
        leaves = [tensor.clone().requires_grad_() for tensor in (w, x, y)]
        w, x, y = leaves[0].T, leaves[1][::2, 1:-1], leaves[2].expand(6, -1)
        gradients = torch.autograd.grad(function(w, x, y).sum(), leaves, create_graph=True)
        return *gradients, *torch.autograd.grad(sum(gradient.sum() for gradient in gradients), leaves)

    inputs = [normal(WIDTHS[0], 6), normal(12, WIDTHS[1] + 2), normal(WIDTHS[2])]
    found = second_derivative(stp.compile(PRODUCT, backend), *on(device, inputs))
    assert_matches(found, second_derivative(plain(PRODUCT), *inputs))


def test_several_outputs_of_which_some_are_used(backend, device, poisoned):
    compiled, inputs = stp.compile(sum_and_product(), backend), [normal(3, 5), normal(3, 5)]
    assert isinstance(compiled(*on(device, inputs)), tuple)
    assert_same_derivatives(compiled, lambda a, b: (a + b, a * b, a), inputs, 1, device)
    assert_same_derivatives(lambda a, b: compiled(a, b)[1], torch.mul, inputs, 1, device)


@pytest.mark.parametrize("leading", [(), (3,), (3, 2)], ids=str)
def test_outputs_and_gradients_may_be_edited_in_place(leading, backend, device):
    """The last output equals an input, and so two gradients equal the one that comes in."""
    compiled = stp.compile(sum_and_product(), backend)
    a, b, ones = on(device, [normal(*leading, 5), normal(5), torch.ones(*leading, 5).double()])
    before = a.clone()
    total, product, same = compiled(a.requires_grad_(), b.requires_grad_())
    same.mul_(3), total.mul_(2), product.zero_()
    assert_matches((a, same, total), (before, 3 * before, 2 * (before + b)))
    da, db = torch.autograd.grad([total, product, same], [a, b], [ones] * 3, create_graph=True)
    da.add_(1), db.neg_()
    assert_matches((da, db), (6 * ones, -2 * ones.reshape(-1, 5).sum(0)))
    assert (ones == 1).all()


def test_an_input_edited_before_the_backward_pass_is_noticed(backend, device):
    w, x, y = on(device, inputs_of(PRODUCT, 5))
    output = stp.compile(PRODUCT, backend)(w.requires_grad_(), x, y)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_later_edits_to_the_descriptor_do_not_reach_it(backend, device):
    descriptor = stp.SegmentedTensorProduct.from_subscripts("u,u,u")
    descriptor.add_path(None, None, None, c=2.0, dims={"u": 5})
    compiled = stp.compile(descriptor, backend)
    for edited in (descriptor, compiled.descriptor):
        edited.add_path(0, 0, 0, c=5.0)
        edited.add_segment(2, (7,))
    a, b = on(device, [normal(3, 5), normal(3, 5)])
    assert_matches(compiled(a, b), 2 * a * b)
    assert_matches(stp.compile(compiled.descriptor, backend)(a, b), 2 * a * b)


@pytest.mark.parametrize("how", ["requires_grad", "grad", "backward", "behind other ops"])
def test_only_the_wanted_gradients_are_computed(how, backend, device, written):
    inputs = inputs_of(PRODUCT, 5)
    w, x, y = (x.clone().requires_grad_(how != "requires_grad") for x in on(device, inputs))
    y.requires_grad_()
    loss = stp.compile(PRODUCT, backend)(*((w * 1, x * 1, y * 1) if how == "behind other ops" else (w, x, y))).sum()
    if how in ("grad", "behind other ops"):
        (y.grad,) = torch.autograd.grad(loss, y)
    else:
        loss.backward(inputs=[y] if how == "backward" else None)
    assert written[1:] == [[WIDTHS[2]]]
    assert_matches(y.grad, torch.func.grad(lambda y: plain(PRODUCT)(*inputs[:2], y).sum())(inputs[2]))


def test_explain_and_source(backend, device, written):
    compiled, inputs = stp.compile(PRODUCT, backend), on(device, inputs_of(PRODUCT, 5))
    explained, source = compiled.explain(*inputs), compiled.source(*inputs)
    assert "5 rows" in explained and "float64" in explained and "it was asked for" in explained
    assert ("lane" in explained) == ("@triton.jit" in source) == (backend == "triton")
    assert source.startswith("# Step 0") and not written


@pytest.mark.parametrize(("rows", "kind"), [(100, "lane"), (2000, "tile")])
def test_a_slow_lane_kernel_takes_only_the_smallest_calls(rows, kind):
    linear = stp.Linear("18x6o", "135x6o")  # 3,000 rows would have too few products for tiles
    assert f"step 0   {kind}" in linear.explain(torch.empty(rows, 18 * 13), device="h100")


@pytest.mark.parametrize("where", ["meta", "here"])
def test_explain_and_source_for_a_named_device(where, device):
    device = device if where == "here" else where
    compiled, inputs = stp.compile(PRODUCT), [x.to(device, torch.float32) for x in inputs_of(PRODUCT, 5)]
    explained = compiled.explain(*inputs, device=" H100 ")
    assert explained.startswith("h100 (227 kB") and "float32" in explained and "lane" in explained
    assert "does not run Triton" in compiled.explain(*inputs, device="cpu")
    own = stp.Device("mine", cache=2**20, processors=8, shared_memory=48 * 1024)
    assert compiled.explain(*inputs, device=own).startswith("mine (48 kB")
    index = torch.zeros(5, dtype=torch.int64, device=device)
    rowwise, scattered = (
        compiled.source(*inputs, device="a100", **indexing) for indexing in ({}, {"scatter": index, "rows": 2})
    )
    assert "@triton.jit" in rowwise and "index0" not in rowwise and "index0" in scattered
    with pytest.raises(ValueError, match=r"unknown device 'h1000'.*h100"):
        compiled.explain(*inputs, device="h1000")


@pytest.mark.parametrize(("name", "index"), [("cuda", 1), (" CUDA:0 ", 0), (torch.device("cuda", 1), 1)], ids=str)
def test_explain_for_a_gpu_by_torchs_name(name, index, monkeypatch):
    compiled, inputs = stp.compile(PRODUCT), [torch.empty(5, width, device="meta") for width in WIDTHS]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ValueError, match=r"there is no device.*finds 0.*h100"):
        compiled.explain(*inputs, device=name)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(devices, "limits", lambda found, _: stp.Device(str(found), cache=2**20))
    assert compiled.explain(*inputs, device=name).startswith(f"cuda:{index},")
    for absent in ("cuda:2", "cuda:one"):
        with pytest.raises(ValueError, match=r"there is no device.*finds 2"):
            compiled.source(*inputs, device=absent)


@pytest.mark.gpu
def test_explain_for_the_present_gpu(device):
    compiled, inputs = stp.compile(PRODUCT), [torch.ones(5, width) for width in WIDTHS]
    assert compiled.explain(*inputs, device="cuda") == compiled.explain(*(x.to(device) for x in inputs))


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    ("corrupt", "kind", "message"),
    [
        (lambda x: x[:, 1:], ValueError, r"has \d+ columns, but .* needs \d+"),
        (lambda x: x[0, 0], ValueError, "has no columns"),
        (lambda x: x[:3], ValueError, r"leading axes \[\d\], which do not broadcast: .*\[\d\]"),
        (lambda x: x.float(), TypeError, "is torch.float.., but .* is torch.float"),
        (lambda x: x.long(), TypeError, "floating-point tensor, but is torch.int64"),
        (lambda x: x.cdouble(), TypeError, "floating-point tensor, but is torch.complex128"),
        (lambda x: x.to_sparse(), TypeError, "dense .*, but is .*sparse"),
        (lambda x: x.cpu().numpy(), TypeError, "tensor, but is .*ndarray"),
        (lambda x: None, TypeError, "tensor, but is .*NoneType"),
        (lambda x: x.to("meta"), ValueError, "is on .*, but .* is on"),
    ],
    ids=["width", "scalar", "batch", "dtype", "integers", "complex", "sparse", "array", "none", "device"],
)
def test_wrong_tensors(corrupt, kind, message, position, backend, device, written):
    inputs = on(device, inputs_of(PRODUCT, 5))
    inputs[position] = corrupt(inputs[position])
    with pytest.raises(kind, match=message) as caught:
        stp.compile(PRODUCT, backend)(*inputs)
    assert ["weight", "x", "y"][position] in str(caught.value).split() and not written


def test_wrong_indices(backend, device, written):
    compiled, (w, x, y) = stp.compile(PRODUCT, backend), on(device, inputs_of(PRODUCT, 5))
    index = torch.arange(5, device=device)
    for options, kind, message in [
        ({"gather": {3: index}}, ValueError, r"0 to 2.*\[3\]"),
        ({"gather": {"x": index}}, ValueError, r"0 to 2.*\['x'\]"),
        ({"gather": {1.0: index}}, ValueError, r"0 to 2.*\[1.0\]"),
        ({"gather": [index]}, ValueError, "gather must map.*list"),
        ({"gather": index}, ValueError, "gather must map.*Tensor"),
        ({"gather": {1: index.float()}}, TypeError, "index of x must be an int32 or int64.*float32"),
        ({"gather": {1: index > 0}}, TypeError, "index of x must be an int32 or int64.*bool"),
        ({"gather": {1: [0] * 5}}, TypeError, "index of x must be an int32 or int64.*list"),
        ({"gather": {1: index[None]}}, ValueError, r"index of x must have one axis.*\[1, 5\]"),
        ({"gather": {1: index[:4]}}, ValueError, r"weight has shape \[5, \d+\], but the index has 4"),
        ({"gather": {1: index.to("meta")}}, ValueError, "index of x is on meta"),
        ({"gather": {1: index[:4]}, "scatter": index, "rows": 5}, ValueError, "index of x has 4 entries.*5"),
        ({"scatter": index}, ValueError, "scatter needs rows.*None"),
        ({"scatter": index, "rows": -1}, ValueError, "scatter needs rows.*-1"),
        ({"scatter": index, "rows": 5.0}, ValueError, "scatter needs rows.*5.0"),
        ({"scatter": index, "rows": 2**40}, ValueError, "scatter .*1,099,511,627,776.*limit"),
        ({"scatter": index, "rows": 0}, IndexError, "scatter holds 4, but there are 0 rows"),
        ({"rows": 5}, ValueError, "no scatter"),
    ]:
        with pytest.raises(kind, match=message):
            compiled(w, x, y, **options)
    with pytest.raises(ValueError, match="x is gathered, so it needs two axes"):
        compiled(w, x[0], y, gather={1: index})
    assert not written


@pytest.mark.parametrize("value", [-1, 5, 2**32])
def test_an_index_out_of_range_on_the_cpu(value, backend):
    compiled, index = stp.compile(PRODUCT, backend), torch.tensor([0, 1, value, 3, 4])
    with pytest.raises(IndexError, match=f"the index of x holds {value}, but there are 5 rows"):
        compiled(*inputs_of(PRODUCT, 5), gather={1: index})
    with pytest.raises(IndexError, match=f"scatter holds {value}, but there are 5 rows"):
        compiled(*inputs_of(PRODUCT, 5), scatter=index, rows=5)


def test_rows_may_be_a_numpy_integer(device):
    inputs, index = on(device, inputs_of(PRODUCT, 5)), torch.tensor([0, 2, 2, 1, 0], device=device)
    found = stp.compile(PRODUCT, "matmul")(*inputs, scatter=index, rows=np.int64(4))
    assert_matches(found, plain(PRODUCT)(*inputs, scatter=index, rows=4))


def test_wrong_arguments():
    with pytest.raises(TypeError, match=r"expected 3 inputs \(weight, x, y\), but got 2"):
        stp.compile(PRODUCT)(*inputs_of(PRODUCT, 5)[:2])
    with pytest.raises(ValueError, match=r"backend must be one of 'auto'.*but is 'cuda'"):
        stp.compile(PRODUCT, "cuda")
    with pytest.raises(TypeError, match="a descriptor must be"):
        stp.compile("u,u,u")
    assert stp.compile(PRODUCT, " Matmul\n").backend == "matmul"
