"""A repeated call skips its checks, and a plain one the dispatcher. Nothing may be able to tell."""

import contextlib
import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import stp
from stp.runtime.routine import Routine
from tests.torch_reference import as_tuple, assert_matches, normal, plain

PRODUCT = stp.descriptors.channelwise_tensor_product("3x1o", "1o", "0e+1e+2e")  # the weights are as wide as x
EDGES = 5
SENDERS, RECEIVERS = torch.tensor([4, 0, 1, 1, 3]), torch.tensor([2, 0, 2, 1, 2])
FORMS = {
    "rows": {},
    "gathered": {"gather": {1: SENDERS}},
    "convolution": {"gather": {1: SENDERS}, "scatter": RECEIVERS, "rows": 4},
}


class Subclass(torch.Tensor):
    pass


class Forwarding(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), named=None):
        return function(*arguments, **named or {})


def inputs(requires_grad=False):
    return [normal(EDGES, width, seed=n).requires_grad_(requires_grad) for n, width in enumerate((9, 9, 3))]


def warm(form, requires_grad=False):
    compiled = stp.compile(PRODUCT)
    compiled(*inputs(requires_grad), **FORMS[form])
    return compiled


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_repeated_call_takes_the_shortcut(form, requires_grad, monkeypatch):
    compiled = warm(form, requires_grad)
    monkeypatch.delattr(stp.Compiled, "_call")
    assert_matches(compiled(*inputs(requires_grad), **FORMS[form]), plain(PRODUCT)(*inputs(), **FORMS[form]))


def within(mode):
    def call(f, *tensors):
        with mode():
            return f(*tensors)

    return call


def traced(tracer):
    """A tracer cannot see a kernel, so the graph must hold the op."""

    def call(f, *tensors):
        graph = tracer(lambda w, x, y: f(w, x, y))(*tensors)
        assert ("stp.run" in graph.code) == isinstance(f.func, stp.Compiled)
        return graph(*(x.cos() for x in tensors))

    return call


def dual_numbers(f, w, x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(w, x, forward_ad.make_dual(y, y.cos())))


def two_tensors(f, w, x, y):
    output = f(w, x, TwoTensor(y.detach(), y.detach().cos()))
    return output.a, output.b


def fake(f, *tensors):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        output = f(*tensors)
        assert mode.is_our_fake(output)
    return torch.ones(output.shape, dtype=output.dtype)


def gradients(f, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(f(*leaves).square().sum(), leaves)


USES = {
    "gradients": gradients,
    "no gradients": lambda f, *tensors: f(*(x.detach() for x in tensors)),
    "one gradient": lambda f, w, x, y: gradients(lambda y: f(w.detach(), x.detach(), y), y),
    "the same tensor twice": lambda f, w, x, y: gradients(lambda x, y: f(x, x, y), x, y),
    "parameters": lambda f, *tensors: f(*map(torch.nn.Parameter, tensors)),
    "float32": lambda f, *tensors: f(*(x.float() for x in tensors)),
    "one row": lambda f, w, x, y: f(w[:1], x, y),
    "a vector": lambda f, w, x, y: f(w[0], x, y),
    "transposed": lambda f, *tensors: f(*(x.T.contiguous().T for x in tensors)),
    "expanded": lambda f, w, x, y: f(w[:1].expand_as(w), x, y[:, :1].expand_as(y)),
    "sliced": lambda f, w, x, y: f(w, x, w[:, 1:7:2]),
    "negated lazily": lambda f, w, x, y: f(w, x, torch._neg_view(y)),
    "part of a conjugate": lambda f, w, x, y: f(w, x, torch.complex(y, 2 * y).conj().imag),
    "a subclass": lambda f, w, x, y: f(w, x, y.as_subclass(Subclass)),
    "a wrapper subclass": two_tensors,
    "no_grad": within(torch.no_grad),
    "inference mode": within(torch.inference_mode),
    "autocast": within(lambda: torch.autocast("cpu")),
    "a function mode": within(Forwarding),
    "fake tensors": fake,
    "dual numbers": dual_numbers,
    "grad": lambda f, *tensors: func.grad(lambda *a: f(*a).square().sum(), (0, 1, 2))(*tensors),
    "jvp": lambda f, *tensors: func.jvp(f, tensors, tuple(x.cos() for x in tensors)),
    "vmap": lambda f, w, x, y: func.vmap(f, (None, None, 0))(w, x, torch.stack([y, y.cos()])),
    "functionalize": lambda f, *tensors: func.functionalize(f)(*tensors),
    "make_fx": traced(make_fx),
    "make_fx before dispatch": traced(functools.partial(make_fx, pre_dispatch=True)),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("form", ["rows", "convolution"])
@pytest.mark.parametrize("use", USES)
def test_other_uses_after_a_plain_call(use, form, requires_grad):
    ours, theirs = (functools.partial(f, **FORMS[form]) for f in (warm(form, requires_grad), plain(PRODUCT)))
    expected = as_tuple(USES[use](theirs, *inputs(requires_grad)))
    for _ in range(2):
        found = as_tuple(USES[use](ours, *inputs(requires_grad)))
        assert_matches(found, expected)
        assert [(type(y), y.dtype, y.requires_grad) for y in found] == [
            (type(y), y.dtype, y.requires_grad) for y in expected
        ]
    assert_matches(ours(*inputs(requires_grad)), theirs(*inputs()))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("form", FORMS)
def test_torchscript_is_refused(form):
    compiled = warm(form)
    with pytest.raises(RuntimeError, match=r"jit\.trace cannot record.*use stp\.export"):
        torch.jit.trace(lambda *tensors: compiled(*tensors, **FORMS[form]), inputs())


@pytest.mark.parametrize("form", FORMS)
def test_results_follow_the_inputs_and_not_the_default_device(form):
    compiled, tensors = warm(form), inputs()
    with torch.device("meta"):
        found = [gradients(functools.partial(compiled, **FORMS[form]), *tensors) for _ in range(2)]
    assert_matches(found[0] + found[1], gradients(functools.partial(plain(PRODUCT), **FORMS[form]), *tensors) * 2)


def outcome(compiled, *arguments, **named):
    try:
        return compiled(*arguments, **named).tolist()
    except (TypeError, ValueError, IndexError) as error:
        return repr(error)


CORRUPTIONS = [
    *(lambda x, part=part: x[part] for part in [(..., slice(1, None)), (0, 0), slice(3), slice(0), None]),
    *(lambda x, to=to: x.to(to) for to in [torch.float32, torch.int64, torch.complex128, "meta"]),
    *(torch.Tensor.to_sparse, torch.Tensor.numpy, torch.Tensor.tolist, lambda x: None),
]
INDICES = [
    *(SENDERS[:4], SENDERS[None], SENDERS + 4, SENDERS - 1, SENDERS.float(), SENDERS.to("meta"), SENDERS.tolist()),
    *(None, RECEIVERS, RECEIVERS.int(), *(stp.prepare_index(RECEIVERS, rows) for rows in (3, 4, 5))),
    stp.prepare_index(RECEIVERS[:4], 4),
]
INDEXINGS = [
    *({"gather": gather} for gather in [None, {}, [1], {0: SENDERS}, {3: SENDERS}, {"x": SENDERS}, {-2: SENDERS}]),
    *({"gather": {1: SENDERS, 2: index}} for index in (SENDERS, RECEIVERS)),
    *({"gather": {1: index}} for index in INDICES),
    *({"scatter": index} for index in INDICES),
    *({"rows": rows} for rows in [None, -1, 0, 2, 5, 4.0, "4", 2**40]),
    {"scatter": None, "rows": None},
    {"scatter": stp.prepare_index(RECEIVERS, 3), "rows": None},
]


@pytest.mark.parametrize("form", FORMS)
def test_other_arguments_get_what_a_first_call_gets(form):
    good, indexing = inputs(), FORMS[form]
    calls = [([*good[:n], corrupt(good[n]), *good[n + 1 :]], indexing) for n in range(3) for corrupt in CORRUPTIONS]
    calls += [(tensors, indexing) for tensors in ([], good[:2], good + good[:1], [x[:3] for x in good])]
    calls += [(good, indexing | change) for change in INDEXINGS]
    first, refused = stp.compile(PRODUCT), 0
    for number, (tensors, named) in enumerate(calls):
        compiled, fresh = copy.copy(first), copy.copy(first)
        compiled(*good, **indexing)
        expected = outcome(fresh, *tensors, **named)
        assert outcome(compiled, *tensors, **named) == expected, number
        refused += isinstance(expected, str)
    assert len(calls) / 2 < refused < len(calls) - 5


def test_threads_share_a_module():
    compiled = warm("convolution")

    def work(number):
        edges, tracks = 3 + number % 3, number % 2 == 0
        w, x, y = (tensor * (number + 1) for tensor in inputs(requires_grad=True))
        indexing = {"gather": {1: SENDERS[:edges]}, "scatter": RECEIVERS[:edges], "rows": 3 + number % 4}
        expected = plain(PRODUCT)(w[:edges], x, y[:edges], **indexing)
        with contextlib.nullcontext() if tracks else torch.no_grad():
            for _ in range(40):
                found = compiled(w[:edges], x, y[:edges], **indexing)
                assert_matches(found, expected)
                assert found.requires_grad == tracks

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def hooks(f, w, x, y):
    seen = []
    y.register_hook(lambda gradient: seen.append(gradient.clone()) or 2 * gradient)
    y.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))
    for _ in range(2):
        f(w, x, y).square().sum().backward()
    return *seen, y.grad


def retained(f, w, x, y):
    doubled = 2 * x
    output = f(w, doubled, y)
    doubled.retain_grad(), output.retain_grad()
    output.square().sum().backward()
    return doubled.grad, output.grad, x.grad


def some_leaves(f, w, x, y):
    f(w, x, y).square().sum().backward(inputs=[y])
    assert w.grad is x.grad is None
    return y.grad


def stepped(f, w, x, y):
    for _ in range(2):
        (gradient,) = torch.autograd.grad(f(w, x, y).square().sum(), w)
        with torch.no_grad():
            w -= 0.1 * gradient
    return w


def frozen_before_the_backward_pass(f, w, x, y):
    output = f(w, x, y)
    w.requires_grad_(False)
    output.square().sum().backward()
    assert w.grad is None
    return x.grad


def offloaded(f, *leaves):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().numpy().copy(), torch.from_numpy):
        output = f(*leaves)
    return torch.autograd.grad(output.square().sum(), leaves)


def checkpointed_forces(f, w, x, y):
    output = checkpoint(f, w, x, y, use_reentrant=False)
    (force,) = torch.autograd.grad(output.square().sum(), y, create_graph=True)
    return force, *torch.autograd.grad(force.square().sum(), (w, x))


def reentrant(f, *leaves):
    checkpoint(f, *leaves, use_reentrant=True).square().sum().backward()
    return [x.grad for x in leaves]


@pytest.mark.parametrize("form", ["rows", "convolution"])
@pytest.mark.parametrize(
    "use",
    [hooks, retained, some_leaves, stepped, frozen_before_the_backward_pass, offloaded, checkpointed_forces, reentrant],
)
def test_leaves_behave_as_in_plain_torch(use, form):
    ours, theirs = (functools.partial(f, **FORMS[form]) for f in (warm(form, True), plain(PRODUCT)))
    assert_matches(use(ours, *inputs(True)), use(theirs, *inputs(True)), 1e-12)


@pytest.mark.parametrize("kind", [torch.clone, torch.nn.Parameter])
def test_no_gradient_of_a_leaf_is_computed_unasked(kind, monkeypatch):
    w, x, y = (kind(normal(5, width, seed=n)).requires_grad_() for n, width in enumerate((9, 9, 3)))
    energy, computed, execute = stp.compile(PRODUCT)(w, x, y).square().sum(), [], Routine.execute
    monkeypatch.setattr(Routine, "execute", lambda self, *rest: computed.append(self) or execute(self, *rest))
    assert_matches(torch.autograd.grad(energy, y), torch.autograd.grad(plain(PRODUCT)(w, x, y).square().sum(), y))
    assert [len(routine.program.outputs) for routine in computed] == [1]


def test_the_op_itself_is_seen_by_a_tracer_and_a_profiler_and_checks_its_arguments():
    w, x, y = inputs()
    with torch.no_grad():
        graph = make_fx(lambda *given: stp.compile(PRODUCT)(*given))(w, x, y)
        assert "stp.run" in make_fx(graph)(w, x, y).code
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            graph(w, x, y)
        assert "stp::run" in [event.name for event in profile.events()]
        assert_matches(graph(w, x, 2 * y), plain(PRODUCT)(w, x, 2 * y))
        with pytest.raises(ValueError, match="the traced call needs"):
            graph(w, x, y[1:])


def test_a_leaf_edited_before_the_backward_pass_is_noticed():
    w, x, y = inputs(requires_grad=True)
    output = warm("rows", True)(w, x, y)
    with torch.no_grad():
        y.mul_(2)
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        output.sum().backward()
