"""Every module under torch's compiler, transforms and modes, against the same module with einsums for its kernels.

What happens above the op does not depend on the device or the back end, so all of this runs on the CPU.
"""

import copy
import pickle
from unittest import mock

import pytest
import torch
from e3nn import o3
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import stp
from stp.lower import Recurrence
from stp.runtime.indices import RowIndex
from stp.runtime.routine import Routine
from tests.torch_reference import assert_matches, normal, plain

IRREPS, SPECIES, CLOSE = "2x0e+2x1o", 3, 1e-11


def from_mace():
    build = pytest.importorskip("mace.modules.symmetric_contraction").SymmetricContraction
    theirs = build(o3.Irreps(IRREPS), o3.Irreps("2x1o"), 2, num_elements=SPECIES)
    return stp.SymmetricContraction.from_mace(theirs)


def channelwise():
    return stp.ChannelwiseTensorProduct(IRREPS, "1o", "0e+1o")


def vectors(x, senders, receivers):
    return x[receivers, 2:5] - x[senders, 5:]


def radial(module, x, senders, receivers, _):
    y, layer = vectors(x, senders, receivers), x.sum(0)[:4, None] * torch.arange(1, 5, device=x.device)
    weight = stp.Radial(y.cos(), layer[:3], layer[3], y[:, 0])
    return module(x, y, weight, stp.Graph(senders, receivers, x.shape[0]))


def prepared(module, x, senders, receivers, species):
    senders, receivers = (stp.prepare_index(index, x.shape[0]) for index in (senders, receivers))
    return module(x[:, :4], x, x[0, :3], gather={0: receivers, 1: senders}, scatter=receivers)


# How to build each, and how to call it with the nodes' features, the senders, the receivers and the species.
MODULES = {
    "fully connected": (
        lambda: stp.FullyConnectedTensorProduct(IRREPS, "1o", "0e+1o"),
        lambda m, x, *_: m(x, x[:, 5:]),
    ),
    "full": (
        lambda: stp.FullTensorProduct("1o", "1o"),
        lambda m, x, *_: m(x[:, None, :3], x[:, 2:].unflatten(1, (2, 3))),
    ),
    "elementwise": (lambda: stp.ElementwiseTensorProduct(IRREPS, IRREPS), lambda m, x, *_: m(x, x.cos())),
    "square": (lambda: stp.TensorSquare(IRREPS, "0e+2e"), lambda m, x, *_: m(x)),
    "linear": (lambda: stp.Linear("0e+1o", "2x0e+1o", f_in=2, f_out=3), lambda m, x, *_: m(x.unflatten(1, (2, 4)))),
    "from e3nn": (lambda: stp.from_e3nn(o3.Linear(IRREPS, "0e+1o", biases=True)), lambda m, x, *_: m(x)),
    "species": (lambda: stp.Linear(IRREPS, "0e+1o", species=SPECIES, biases=True), lambda m, x, *a: m(x, a[2])),
    "contraction": (lambda: stp.SymmetricContraction(IRREPS, "2x1o", 3, SPECIES), lambda m, x, *a: m(x, a[2])),
    "from MACE": (from_mace, lambda m, x, *a: m(x.unflatten(1, (2, 4)), stp.prepare_index(a[2], SPECIES))),
    "rotation": (lambda: stp.Rotation(IRREPS), lambda m, x, *_: m(x[:, 0], 0.4, x[0, 1], x)),
    "harmonics": (lambda: stp.SphericalHarmonics([0, 1, 3], True), lambda m, x, s, r, _: m(vectors(x, s, r))),
    "solid harmonics": (torch.nn.Identity, lambda m, x, *_: stp.spherical_harmonics([1, 2], x[:, :3], False)),
    "convolution": (
        lambda: stp.Convolution(channelwise()),
        lambda m, x, s, r, _: m(x, vectors(x, s, r), x[r, :4].sin(), s, r),
    ),
    "radial mean": (lambda: stp.Convolution(channelwise(), "mean"), radial),
    "descriptor": (lambda: stp.compile(channelwise().descriptor), prepared),
}


class Subject(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.module = name, MODULES[name][0]()

    def forward(self, x, *indices):
        return MODULES[self.name][1](self.module, x, *indices)


@pytest.fixture(params=MODULES)
def subject(request):
    torch.compiler.reset()
    return Subject(request.param).double()


def arguments(nodes=5, edges=7):
    return normal(nodes, 8), *torch.randint(nodes, (2, edges)), torch.randint(SPECIES, (nodes,))


def einsums(compiled, *inputs, gather=None, scatter=None, rows=None):
    def values(index):
        return index.tensor[: index.length].long() if isinstance(index, RowIndex) else index

    descriptor = compiled.descriptor
    if isinstance(descriptor, Recurrence):
        inputs = [x / x.square().sum(-1, keepdim=True).sqrt() if descriptor.normalize else x for x in inputs]
        descriptor = stp.descriptors.spherical_harmonics(descriptor.irreps_out, descriptor.normalization)
    gather = {n: values(index) for n, index in (gather or {}).items()}
    return plain(descriptor)(*inputs, gather=gather, scatter=values(scatter), rows=getattr(scatter, "rows", rows))


def in_plain_torch(function, *arguments):
    with mock.patch.object(stp.Compiled, "forward", einsums):
        return function(*arguments)


def energy(function):
    return lambda *arguments: function(*arguments).sin().sum()


def forces(function):
    def differentiate(x, *indices):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(energy(function)(x, *indices), x, create_graph=True)[0]

    return differentiate


def with_gradients(function, subject, x, *indices):
    """A result, and the gradients of a loss on it."""
    x = x.detach().requires_grad_()
    result = function(x, *indices)
    return result, *torch.autograd.grad(result.square().sum(), [x, *subject.parameters()])


def second_derivatives(subject, x, *indices):
    """In the plane of two directions, by each way that maps over them."""

    def function(t):
        return energy(subject)(x * t[0] + x.cos() * t[1], *indices)

    t = x.new_tensor([0.7, -1.2])
    vectorised = torch.autograd.functional.hessian(function, t, vectorize=True)
    return func.hessian(function)(t), func.jacfwd(func.jacfwd(function))(t), vectorised


def each_graph_s_gradients(subject, x, *indices):
    def loss(parameters, *arguments):
        return func.functional_call(subject, parameters, arguments).sin().sum()

    stacked = [torch.stack([tensor, tensor.roll(1, 0)]) for tensor in (x, *indices)]
    parameters, dx = func.vmap(func.grad(loss, (0, 1)), (None, 0, 0, 0, 0))(dict(subject.named_parameters()), *stacked)
    return dx, *parameters.values()


def dual_numbers(subject, x, *indices):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(subject(forward_ad.make_dual(x, x.cos()), *indices))


def checkpointed_forces(subject, *arguments):
    return with_gradients(forces(lambda *a: checkpoint(subject, *a, use_reentrant=False)), subject, *arguments)


def reentrant_checkpoint(subject, x, *indices):
    subject.zero_grad()
    x = x.detach().requires_grad_()
    checkpoint(energy(subject), x, *indices, use_reentrant=True).backward()
    return [leaf.grad for leaf in (x, *subject.parameters())]


def training_after_inference(subject, *arguments):
    with torch.inference_mode():
        first = subject(*(x.clone() for x in arguments))
    return first, *with_gradients(forces(subject), subject, *arguments)


def copies(subject, *arguments):
    subject(*arguments)
    return copy.deepcopy(subject)(*arguments), pickle.loads(pickle.dumps(subject))(*arguments)


@pytest.mark.parametrize(
    "use",
    [
        second_derivatives,
        each_graph_s_gradients,
        dual_numbers,
        checkpointed_forces,
        reentrant_checkpoint,
        training_after_inference,
        copies,
    ],
)
def test_transforms_and_modes(use, subject):
    given = arguments()
    assert_matches(use(subject, *given), in_plain_torch(use, subject, *given), CLOSE)


def test_training_on_compiled_forces_compiles_once(subject):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(func.grad(energy(subject)), backend=counter, fullgraph=True, dynamic=True)
    for sizes in [(11, 13), (9, 20), (6, 6)]:
        given = arguments(*sizes)
        expected = in_plain_torch(with_gradients, forces(subject), subject, *given)
        assert_matches(with_gradients(compiled, subject, *given), expected, CLOSE)
    assert counter.frame_count == 1


def test_training_on_forces_traced_at_another_size(subject):
    def with_parameters(parameters, *arguments):
        return forces(lambda *arguments: func.functional_call(subject, parameters, arguments))(*arguments)

    parameters, given = dict(subject.named_parameters()), arguments(9, 20)
    x, *indices = arguments(11, 13)
    trace = make_fx(with_parameters, tracing_mode="symbolic", _allow_non_fake_inputs=True)
    graph = trace(parameters, x.requires_grad_(), *indices)
    found = with_gradients(lambda *arguments: graph(parameters, *arguments), subject, *given)
    assert_matches(found, in_plain_torch(with_gradients, forces(subject), subject, *given), CLOSE)


@pytest.mark.parametrize("subject", ["harmonics", "contraction", "rotation"], indirect=True)
def test_opcheck_of_the_forces(subject):
    """Their program has several outputs, or shared ones, or columns that it computes."""
    with mock.patch.object(Routine, "execute", autospec=True, side_effect=Routine.execute) as execute:
        forces(subject)(*arguments())
    routine, inputs, indices, counts = execute.call_args.args
    call = routine.text, [x.detach().requires_grad_() for x in inputs], list(indices), list(counts)
    assert set(torch.library.opcheck(torch.ops.stp.run.default, call).values()) == {"SUCCESS"}


def test_autocast_keeps_float32_arithmetic(subject):
    x, *indices = arguments()
    expected = in_plain_torch(subject, x, *indices)
    with torch.autocast("cpu", torch.bfloat16):
        found = subject.float()(x.float(), *indices)
    assert found.dtype == torch.float32
    assert_matches(found, expected, 1e-5)


def test_bfloat16(subject):
    x, *indices = arguments()
    found = subject.bfloat16()(x.bfloat16(), *indices)
    assert found.dtype == torch.bfloat16
    assert_matches(found, in_plain_torch(subject.double(), x.bfloat16().double(), *indices), 2e-2)


def test_meta_tensors(subject):
    given = arguments()
    expected = with_gradients(forces(subject), subject, *given)
    found = with_gradients(forces(subject), subject.to("meta"), *(x.to("meta") for x in given))
    assert [(y.shape, y.dtype, y.is_meta) for y in found] == [(y.shape, y.dtype, True) for y in expected]
