"""Graph convolution against e3nn's product followed by `index_add`, through second gradients."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stp
from stp.codegen import planner
from stp.runtime import convolution, executor
from stp.runtime.routine import Routine
from tests.convolutions import Problem, channelwise, random_edges
from tests.torch_reference import assert_matches, assert_same_derivatives, derivatives, normal

SMALL = channelwise("8x0e+4x1o", 1)
DIFFDOCK = "6x0e+2x1o", "0e+1o", "6x0e+2x1o+2x1e"
DEPTH = 5

PRODUCTS = {
    "unequal multiplicities": (channelwise("12x0e+5x1o+2x2e", 1), {}),
    "ir_mul in float32": (SMALL, {"layout": "ir_mul"}),
    "shared weights": (SMALL, {"shared_weights": True}),
    "fully connected": (DIFFDOCK, {"name": "FullyConnectedTensorProduct"}),
    "fully connected, shared": (
        ("16x0e+8x1o", "0e+1o", "16x0e+8x1o"),
        {"name": "FullyConnectedTensorProduct", "shared_weights": True},
    ),
}


def by(which):
    def sort(*edges):
        order = edges[which].argsort()
        return edges[0][order], edges[1][order]

    return sort


GRAPHS = {
    "shuffled": lambda s, r: (s, r),
    "sorted by sender": by(0),
    "sorted by receiver": by(1),
    "int32": lambda s, r: (s.int(), r.int()),
    "int32 and int64": lambda s, r: (s.int(), r),
    "strided": lambda s, r: torch.stack([s, r], 1).unbind(1),
    "repeated pairs": lambda s, r: (s[:3].repeat(4), r[:3].repeat(4)),
    "loops, one tensor": lambda s, r: (s, s),
    "nodes without edges": lambda s, r: (s % 2 * 3 + 1, r % 2 * 2 + 1),
    "one edge": lambda s, r: (s[:1], r[:1]),
    "as many edges as nodes": lambda s, r: (s[:6], r[:6]),
}


def lopsided(edges=150):
    """As when a batch is padded."""
    senders, receivers = random_edges(edges, 6)
    return senders.where(torch.rand(edges) < 0.3, 4), receivers.where(torch.rand(edges) < 0.1, 2)


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    """Lists the number of pieces of each run that has several."""
    counts, run = [], executor.Executor._run_in_pieces

    def record(self, slots, sizes, piece):
        counts.append(-(-sizes.batch // piece))
        run(self, slots, sizes, piece)

    monkeypatch.setattr(executor.Executor, "_run_in_pieces", record)
    if request.param == "whole":
        return None
    monkeypatch.setattr(convolution, "MOST_WEIGHT_BYTES", 0)
    monkeypatch.setattr(planner, "PIECE_BYTES", 1100)
    return counts


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, backend, device, poisoned):
    arguments, options = PRODUCTS[name]
    problem, dtype = Problem(arguments, backend, **options), torch.float32 if "float32" in name else torch.float64
    problem.check_each_path(*problem.check(*random_edges(11, 4), 4, device, dtype=dtype))


def test_each_of_23_paths(backend, device, poisoned):
    problem = Problem(channelwise("4x0e+3x1o+2x2e+2x3o", 3), backend)
    assert len(problem.theirs.instructions) == 23
    problem.check_each_path(*problem.check(*random_edges(3, 2), 2, device, order=1))


def test_products_with_their_own_weights_or_none(backend, device):
    x, y, senders, receivers = (t.to(device) for t in (normal(3, 20), normal(7, 4), *random_edges(7, 3)))
    problem = Problem(SMALL, backend, shared_weights=True, internal_weights=True)
    conv = problem.conv.to(device, torch.float64)
    edges, weight = (senders.cpu(), receivers.cpu()), conv.product.weight.detach().cpu()
    assert_matches(conv(x, y, None, senders, receivers), problem.expected(x.cpu(), y.cpu(), weight, *edges))
    scalars = stp.Convolution(stp.FullTensorProduct("20x0e", "4x0e", backend=backend))
    messages = (x[senders, :, None] * y[:, None]).flatten(1)
    assert_matches(scalars(x, y, None, senders, receivers), x.new_zeros(3, 80).index_add(0, receivers, messages))


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(name, backend, device, poisoned):
    Problem(SMALL, backend).check(*GRAPHS[name](*random_edges(8, 6)), 6, device)


def test_a_lopsided_graph(backend, device, poisoned):
    Problem(SMALL, backend).check(*lopsided(), 6, device)


@pytest.mark.parametrize("reduce", ["sum", " Mean"])
@pytest.mark.parametrize(("nodes", "rows"), [(3, 9), (7, 2), (1, 1)])
def test_two_node_sets(nodes, rows, reduce, backend, device, poisoned):
    problem = Problem(SMALL, backend, reduce=reduce.strip().lower())
    problem.conv = stp.Convolution(problem.conv.product, reduce)
    problem.check(*random_edges(8, nodes, rows), nodes, device, order=1, rows=rows)


@pytest.mark.parametrize("rows", [255, 256, 2**15 - 1, 2**15, 2**16 + 1])
def test_receivers_at_each_width_of_sorting_keys(rows, device):
    receivers = torch.tensor([rows - 1, 0, rows - 1, rows // 2])
    degrees = stp.Graph(receivers.to(device), receivers.to(device), rows).degrees()
    assert torch.equal(degrees.cpu().long(), torch.bincount(receivers, minlength=rows))


@pytest.mark.parametrize("radial", [False, True])
@pytest.mark.parametrize("nodes", [0, 3])
def test_no_edges(nodes, radial, backend, device, poisoned):
    problem, none = Problem(SMALL, backend, reduce="mean"), torch.zeros(0, dtype=torch.int64, device=device)
    x, y, weight = problem.inputs(nodes, 0)
    inputs = [x, y, normal(0, DEPTH), normal(DEPTH, weight.shape[1])] if radial else [x, y, weight]
    orders = derivatives(lambda x, y, *w: problem.conv(x, y, w if radial else w[0], none, none), inputs, 2, device)
    assert orders[0][0].shape == (nodes, problem.theirs.irreps_out.dim)
    assert not any(result.any() for results in orders for result in results)


def test_a_graph_serves_several_layers_and_keeps_its_own_indices(backend, device):
    senders, receivers = random_edges(9, 4, 5)
    given = [index.to(device, torch.int32) for index in (senders, receivers)]
    graph = stp.Graph(*given, 5, sender_rows=4)
    for index in given:
        index.zero_()
    assert repr(graph) == "Graph(9 edges, 4 senders, 5 receivers)"
    for reduce in ("sum", "mean"):
        Problem(SMALL, backend, reduce=reduce).check(senders, receivers, 4, device, rows=5, graph=graph)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_indices_are_never_stale(dtype, backend, device):
    """The edits go through `data`, so neither the address nor the version changes."""
    problem, buffer = Problem(SMALL, backend), torch.zeros(2, 9, dtype=dtype, device=device)
    inputs, (senders, receivers) = problem.inputs(4, 9), buffer
    for _ in range(2):
        edges = random_edges(9, 4)
        buffer.data.copy_(torch.stack(edges))

        def edited_before_the_backward_pass(*inputs):
            output = problem.conv(*inputs, senders, receivers)
            buffer.data.zero_()
            return output

        expected = lambda *inputs, edges=edges: problem.expected(*inputs, *edges)  # noqa: E731
        assert_same_derivatives(edited_before_the_backward_pass, expected, inputs, 1, device)


def test_changing_sizes_plan_and_compile_once(backend, device, monkeypatch):
    problem, again = Problem(SMALL, backend), []
    problem.check(*random_edges(17, 3), 3, device, order=1)
    monkeypatch.setattr("stp.runtime.routine.plan", lambda *arguments: again.append("plan") or planner.plan(*arguments))
    if device.type != "cpu":
        monkeypatch.setattr("triton.knobs.compilation.listener", lambda **_: again.append("kernel"))
    for edges, nodes in [(1, 1), (2, 5), (16, 16), (5, 2)]:
        problem.check(*random_edges(edges, nodes), nodes, device, order=1)
    assert not again


def test_no_message_reaches_memory(device, plain_allocations):
    """The inputs are the largest tensors there are, so nothing holds an edge's 60 outputs."""
    problem, edges, largest = Problem(channelwise("4x2e", 2), "triton"), 96, []
    graph = stp.Graph(*(index.to(device) for index in random_edges(edges, 3)), 3)
    execute = Routine.execute

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, named=None):
            result = op(*arguments, **named or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                largest.append(result.numel())
            return result

    def watched(*arguments):
        with Watch():
            return execute(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Routine, "execute", watched)
        derivatives(lambda *inputs: problem.conv(*inputs, graph), problem.inputs(3, edges), 2, device)
    assert max(largest) == edges * problem.theirs.weight_numel < edges * problem.theirs.irreps_out.dim


def check_radial(problem, senders, receivers, device, extras=(), dtype=torch.float64, order=2):
    x, y, weight = problem.inputs(6, len(senders))
    shapes = {
        "hidden": (len(y), DEPTH),
        "matrix": (DEPTH, weight.shape[1]),
        "bias": weight.shape[1:],
        "scale": (len(y),),
    }
    names, edges = ["hidden", "matrix", *extras], (senders.to(device), receivers.to(device))

    def ours(x, y, *radial):
        return problem.conv(x, y, stp.Radial(**dict(zip(names, radial, strict=True))), *edges)

    def theirs(x, y, hidden, matrix, *rest):
        given = dict(zip(extras, rest, strict=True))
        weight = (hidden @ matrix + given.get("bias", 0)) * given.get("scale", y.new_ones(1))[:, None]
        return problem.expected(x, y, weight, senders, receivers)

    assert_same_derivatives(ours, theirs, [x, y, *(normal(*shapes[name]) for name in names)], order, device, dtype)


@pytest.mark.parametrize("extras", [(), ("bias", "scale"), ("bias",), ("scale",)], ids="+".join)
def test_radial(extras, pieces, backend, device, poisoned):
    order, dtype = 1 if len(extras) == 1 else 2, torch.float32 if "bias" in extras else torch.float64
    check_radial(Problem(SMALL, backend), *random_edges(23, 6), device, extras, dtype, order)
    assert pieces is None or backend == "matmul" or (len(pieces) == order + 1 and min(pieces) > 1)


def test_radial_fully_connected_mean(pieces, backend, device, poisoned):
    problem = Problem(DIFFDOCK, backend, "FullyConnectedTensorProduct", reduce="mean")
    check_radial(problem, *random_edges(13, 6), device, ["bias"], order=1)


def test_the_matrix_s_gradient_is_skipped_for_forces(pieces, backend, device, monkeypatch):
    problem, widths, execute = Problem(SMALL, backend), [], Routine.execute
    x, y, weight = problem.inputs(3, 7)
    x, y, hidden, matrix = (t.to(device) for t in (x, y, normal(7, DEPTH), normal(DEPTH, weight.shape[1])))
    edges = [index.to(device) for index in random_edges(7, 3)]
    energy = problem.conv(x, y, (hidden.requires_grad_(), matrix.requires_grad_()), *edges).sum()

    def record(self, *arguments):
        widths.extend(buffer.size for buffer in self.program.outputs)
        return execute(self, *arguments)

    monkeypatch.setattr(Routine, "execute", record)
    (found,) = torch.autograd.grad(energy, hidden)
    assert DEPTH in widths and matrix.numel() not in widths
    expected = problem.expected(x.cpu(), y.cpu(), (hidden @ matrix).cpu(), *(index.cpu() for index in edges))
    assert_matches(found, torch.autograd.grad(expected.sum(), hidden))


@pytest.mark.parametrize("prepared", [False, True])
def test_deterministic_mode(prepared, backend, device, poisoned, request):
    """A graph may have been prepared before the mode was set."""
    senders, receivers = lopsided(70)
    graph = stp.Graph(senders.to(device), receivers.to(device), 6) if prepared else None
    request.getfixturevalue("deterministic")
    Problem(SMALL, backend).check(senders, receivers, 6, device, graph=graph)


def test_deterministic_radial(pieces, backend, device, deterministic):
    check_radial(Problem(SMALL, backend), *lopsided(23), device, order=1)


def test_explain_and_source(pieces, device, monkeypatch):
    monkeypatch.delattr(Routine, "execute")
    problem = Problem(channelwise("32x0e+32x1o", 1), "auto")
    x, y, weight = (t.to(device, torch.float32) for t in problem.inputs(3, 50_000))
    edges = [index.to(device) for index in random_edges(50_000, 3)]
    assert "50,000 rows" in problem.conv.explain(x, y, weight, *edges, device="h100")
    assert "index0" in problem.conv.source(x, y, weight, stp.Graph(*edges, 3), device="h100")
    radial = x.new_ones(50_000, 16), x.new_ones(16, weight.shape[1])
    explained = problem.conv.explain(x, y, radial, *edges, device="h100")
    assert {"tile", "lane"} == {line.split()[2] for line in explained.splitlines() if line.startswith("step")}
    assert ("in pieces" in explained) == (pieces is not None)
    assert "tl.dot" in problem.conv.source(x, y, radial, *edges, device="h100")


def test_bad_calls(device):
    problem = Problem(SMALL, "auto")
    conv, (x, y, w) = problem.conv, (t.to(device) for t in problem.inputs(3, 7))
    s, r = (index.to(device) for index in random_edges(7, 3))
    hidden, matrix, graph = w[:, :2], w[:2], stp.Graph(s, r, 3)
    for arguments, kind, message in [
        ((x, y, w, s), TypeError, "receivers must be an int32 or int64 tensor"),
        ((x, y, w, s.double(), r), TypeError, "senders must be an int32 or int64 tensor, but is torch.float64"),
        ((x, y, w, torch.stack([s, r]), r), ValueError, r"senders must have one axis.*\[2, 7\]"),
        ((x, y, w, s[:5], r), ValueError, "senders has 5 entries, but receivers has 7"),
        ((x, y, w, s.to("meta"), r), ValueError, "senders is on meta, but receivers is on"),
        ((x, y, w, s, r, -1), ValueError, "receivers needs rows.*-1"),
        ((x, y[:5], w, s, r), ValueError, r"y has shape \[5, 4\], but the index has 7"),
        ((x, y, w[:5], s, r), ValueError, r"weight has shape \[5, \d+\], but the index has 7"),
        ((x[:, :9], y, w, s, r), ValueError, r"x has 9 columns, but 8x0e\+4x1o needs 20"),
        ((x[0], y, w, s, r), ValueError, "x must be a tensor with a row for each sender"),
        ((x, y, None, s, r), ValueError, "weight is missing"),
        ((x[:2], y, w, graph), ValueError, "x was prepared for 3 rows, but there are 2"),
        ((x, y, w, graph, r), TypeError, "a Graph stands for"),
        ((x, y, (hidden,), graph), ValueError, r"\(hidden, matrix.*tuple of 1"),
        ((x, y, (hidden[:5], matrix), graph), ValueError, r"hidden must have shape \[7, width\]"),
        ((x, y, (hidden, matrix.T), graph), ValueError, r"matrix must have shape \[2, \d+\]"),
        ((x, y, (hidden, matrix, w), graph), ValueError, r"bias must have shape \[\d+\]"),
        ((x, y, (hidden, matrix, None, y), graph), ValueError, r"scale must have shape \[7\]"),
        ((x, y, (hidden, matrix, w[0].float()), graph), TypeError, "bias is torch.float32, but hidden is"),
        ((x, y, (hidden, matrix, None, y[:, 0].to("meta")), graph), ValueError, "scale is on meta, but hidden is"),
    ]:
        with pytest.raises(kind, match=message):
            conv(*arguments)
    with pytest.raises(IndexError, match="receivers holds 3, but there are 3 rows"):
        stp.Graph(torch.tensor([0, 1]), torch.tensor([0, 3]), 3)
    with pytest.raises(IndexError, match="senders holds -1, but there are 3 rows"):
        stp.Graph(torch.tensor([0, -1]), torch.tensor([0, 2]), 3)
    with pytest.raises(ValueError, match="this product has no weights"):
        stp.Convolution(stp.FullTensorProduct("20x0e", "4x0e"))(x, y, (hidden, matrix), graph)
    with pytest.raises(TypeError, match="one of stp's tensor products of x and y, but is Linear"):
        stp.Convolution(stp.Linear("0e", "0e"))
    with pytest.raises(ValueError, match="'sum', 'mean', but is 'max'"):
        stp.Convolution(conv.product, "max")
