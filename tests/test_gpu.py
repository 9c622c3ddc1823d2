"""What only a GPU shows: large sizes, races, streams and device-side assertions."""

import contextlib
import subprocess
import sys

import pytest
import torch

import stp
from tests.convolutions import Problem, channelwise, random_edges
from tests.torch_reference import assert_matches, derivatives, normal, plain

pytestmark = pytest.mark.gpu

BACKEND = "auto"
TALL, NODES, EDGES, HUB = 2**20 + 77, 256, 5846, 100_000
MEDIUM = channelwise("64x0e+32x1o", 2)


class Step:
    """A convolution and all its gradients in float32, on tensors that are on the device already."""

    def __init__(self, device, radial=False, reduce="sum"):
        self.problem = Problem(MEDIUM, BACKEND, reduce=reduce)
        x, y, weight = self.problem.inputs(NODES, EDGES)
        weights = [normal(EDGES, 31), normal(31, weight.shape[1]), normal(weight.shape[1])] if radial else [weight]
        tensors = [x, y, *weights, normal(NODES, self.problem.theirs.irreps_out.dim)]
        self.tensors = [x.to(device, torch.float32) for x in tensors]
        self.edges = [index.to(device) for index in random_edges(EDGES, NODES)]

    def convolve(self, x, y, *weights):
        return self.problem.conv(x, y, weights if len(weights) > 1 else weights[0], *self.edges)

    def __call__(self):
        return with_gradients(self.convolve, *self.tensors)

    def expected(self):
        def convolve(x, y, weight, *layer):
            weight = weight @ layer[0] + layer[1] if layer else weight
            return self.problem.expected(x, y, weight, *(index.cpu() for index in self.edges))

        return with_gradients(convolve, *(x.cpu().double() for x in self.tensors))


def with_gradients(function, *tensors):
    inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
    output = function(*inputs)
    return output.detach(), *torch.autograd.grad(output, inputs, tensors[-1])


@contextlib.contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["weights", "radial"])
def step(request, device):
    return Step(device, radial=request.param == "radial")


@pytest.fixture
def roomy():
    if torch.cuda.mem_get_info()[0] < 44 * 2**30:
        pytest.skip("needs 44 GB of free memory")
    yield
    torch.cuda.empty_cache()


def test_offsets_beyond_32_bits(device, roomy):
    """One test, so that no two of these hold their memory at once."""
    ends = torch.tensor([0, TALL // 2, TALL - 2, TALL - 1], device=device)
    x = torch.randn(TALL, 2048, device=device)

    def check(function, expected, *others):
        """Rows are independent, and the gradient of the output is x."""
        inputs = [tensor.detach().requires_grad_() for tensor in (*others, x)]
        output = function(*inputs)
        found = output.detach()[ends]
        gradient = output.detach().copy_(x)
        gradients = torch.autograd.grad(output, inputs, gradient)
        wanted = with_gradients(expected, *(tensor.double() for tensor in (*others, x[ends], x[ends])))
        assert_matches([found, gradients[-1][ends]], [wanted[0], wanted[-1]])
        return gradients[0]

    times = stp.SegmentedTensorProduct.from_subscripts("u,u,u")
    times.add_path(None, None, None, dims={"u": 2048})
    weight, compiled = torch.randn(2048, device=device), stp.compile(times, BACKEND)
    squares = sum(part.double().square().sum(0) for part in x.split(2**15))
    assert_matches(check(compiled, torch.mul, weight), squares)

    linear = stp.descriptors.linear("128x0e+128x7o", "128x0e+128x7o")
    check(stp.compile(linear, BACKEND), plain(linear), torch.randn(2 * 128 * 128, device=device))

    rows = torch.randn(4, 2048, device=device)
    gathered, _, dx = with_gradients(lambda w, x: compiled(w, x, gather={1: ends}), weight, x, rows)
    assert_matches([gathered, dx[ends]], [weight.double() * x[ends], weight.double() * rows])
    assert dx.any(1).sum() == 4
    del dx
    scattered = compiled(weight, x, gather={1: ends}, scatter=ends.flip(0), rows=TALL)
    assert_matches(scattered[ends.flip(0)], weight.double() * x[ends])
    assert scattered.any(1).sum() == 4
    del scattered
    receivers = (torch.arange(TALL, device=device) == TALL - 1).long()
    assert_matches(compiled(weight, x, scatter=receivers, rows=2)[1], weight.double() * x[-1])


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_the_23_path_convolution(layout, device, poisoned):
    problem = Problem(channelwise("128x0e+64x1o+32x2e+32x3o", 3), BACKEND, layout=layout)
    assert len(problem.theirs.instructions) == 23
    order = 2 if layout == "mul_ir" else 1
    found, expected = problem.check(*random_edges(EDGES, NODES), NODES, device, order, dtype=torch.float32)
    if layout == "mul_ir":
        problem.check_each_path(found, expected)


@pytest.mark.parametrize("hub", ["receiver", "sender"])
def test_one_node_with_100_000_edges(hub, device, poisoned):
    senders, receivers = random_edges(HUB + 500, 50)
    (receivers if hub == "receiver" else senders)[torch.randperm(HUB + 500)[:HUB]] = 7
    Problem(channelwise("16x0e+8x1o", 1), BACKEND).check(senders, receivers, 50, device, order=1)


def test_the_first_call_equals_the_second(step, poisoned):
    expected = step.expected()
    for _ in range(2):
        assert_matches(step(), expected)


def test_deterministic_results_repeat_bit_for_bit(step, device, deterministic):
    step.edges[0][::3], step.edges[1][::2] = 5, 9
    assert_matches(step(), step.expected())
    first, *later = (derivatives(step.convolve, step.tensors[:-1], 2, device, torch.float32) for _ in range(4))
    for orders in later:
        for results, again in zip(first, orders, strict=True):
            assert all(map(torch.equal, results, again))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("radial", [False, True])
def test_plain_indices_do_not_make_the_host_wait(radial, dtype, device):
    step = Step(device, radial, reduce="mean")
    step.edges = [index.to(dtype) for index in step.edges]
    step()
    with without_waiting():
        found = step()
    assert_matches(found, step.expected())


def test_a_side_stream(step):
    """The inputs arrive late on the side stream, so a launch on any other stream would read NaN."""
    step()
    values, stream = step.tensors, torch.cuda.Stream()
    step.tensors = [torch.full_like(x, torch.nan) for x in values]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        torch._foreach_copy_(step.tensors, values)
        found = step()
    stream.synchronize()
    assert_matches(found, step.expected())


def test_a_cuda_graph_replays_with_new_values_and_edges(step):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    for _ in range(2):
        for x in step.tensors:
            x.normal_()
        for index in step.edges:
            index.random_(NODES)
        graph.replay()
        assert_matches(found, step.expected())


@pytest.mark.parametrize("backend", ["tile", "matmul"])
def test_a_first_call_inside_the_cuda_graphs_of_torch_compile(backend, device):
    """These back ends keep constants on the device, which must stay out of the graphs' memory."""
    torch.compiler.reset()
    descriptor = stp.descriptors.fully_connected_tensor_product("17x1o", "1o", "19x1e")
    compiled = torch.compile(stp.compile(descriptor, backend), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = normal(17 * 19), normal(40, 51), normal(40, 3)
        assert_matches(compiled(*(x.to(device, torch.float32) for x in inputs)), plain(descriptor)(*inputs))


def test_misaligned_tensors_between_aligned_calls(step):
    def shifted(x):
        return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)

    expected, aligned = step.expected(), (step.tensors, step.edges)
    for step.tensors, step.edges in (aligned, [list(map(shifted, tensors)) for tensors in aligned], aligned):
        assert_matches(step(), expected)


def test_batched_gradients_do_not_make_the_host_wait(device):
    step = Step(device)
    x, y, weight, direction = step.tensors
    output, directions = step.convolve(x, y.requires_grad_(), weight), torch.stack([direction, direction.cos()])

    def gradients():
        return torch.autograd.grad(output, y, directions, retain_graph=True, is_grads_batched=True)[0]

    gradients()
    with without_waiting():
        found = gradients()
    for step.tensors[-1], gradient in zip(directions, found, strict=True):
        assert_matches(gradient, step.expected()[2])


def test_building_and_running_on_the_cpu_leaves_the_gpu_alone():
    script = """if True:
        import torch, stp
        product = stp.FullyConnectedTensorProduct("16x0e+8x1o", "1o", "16x0e+8x1o")
        with torch.no_grad():
            product(torch.ones(2, 40), stp.spherical_harmonics(1, torch.ones(2, 3), True))
        print(torch.cuda.is_initialized())
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.stdout == "False\n", done.stderr


@pytest.mark.parametrize(("senders", "receivers", "dtype"), [(4, 0, "int64"), (0, -1, "int32"), (0, 2**32, "int64")])
def test_an_index_out_of_range_asserts_on_the_device(senders, receivers, dtype):
    """In a process of its own, as the assertion leaves the device unusable to it."""
    script = f"""if True:
        import torch, stp
        conv = stp.Convolution(stp.ChannelwiseTensorProduct("8x0e", "0e"))
        x, y, w = (torch.ones(shape, device="cuda") for shape in [(4, 8), (2, 1), (2, 8)])
        for pair in [(1, 2), ({senders}, {receivers})]:
            edges = [torch.tensor([0, value], dtype=torch.{dtype}, device="cuda") for value in pair]
            print(conv(x, y, w, *edges).sum().item(), flush=True)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode and done.stdout.splitlines()[0] == "16.0", done.stderr
    assert "device-side assert" in done.stderr and "illegal memory access" not in done.stderr


@pytest.mark.parametrize("species", [None, 5])
def test_a_small_weight_s_gradient_over_many_rows(species, device):
    linear = stp.Linear("5x0e+3x2o", "25x0e+135x2o", species=species).to(device)
    x, gradient = (torch.randn(TALL, irreps.dim, device=device) for irreps in (linear.irreps_in, linear.irreps_out))
    index = torch.randint(species or 1, (TALL,), device=device)
    (ours,) = torch.autograd.grad(linear(x, species=index if species else None), linear.weight, gradient)
    for number, found in enumerate(ours.view(species or 1, -1)):
        rows, gradients = (y[index == number].double() for y in (x, gradient))
        exact = torch.einsum("zui,zwi->uw", rows[:, 5:].view(-1, 3, 5), gradients[:, 25:].view(-1, 135, 5)) / 3**0.5
        assert (found[125:] - exact.flatten()).norm() < 4e-7 * exact.norm()
