"""The linear layer with weights by species, against e3nn's product with a one-hot."""

import copy
import pickle
import random

import pytest
import torch

import stp
from tests.e3nn_reference import LAYOUTS, assert_equal, reference, to_layout

IRREPS = "6x0e+5x1o+2x0e", "3x1o+7x0e+1e"
INDICES = {"shuffled": [3, 0, 2, 1, 3, 3, 0, 2, 1], "unused": [2, 1, 2, 2, 1], "one-species": [3] * 6, "one-row": [2]}


@pytest.fixture(params=["auto", "matmul", "lane", "tile"])
def backend(request):
    if request.param in ("lane", "tile"):
        pytest.importorskip("triton")
    return request.param


def draw(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def derivatives(output, inputs, cotangent, directions):
    first = torch.autograd.grad(output, inputs, cotangent, create_graph=True)
    return output, *first, *torch.autograd.grad(first, [*inputs, cotangent], directions)


def compare(irreps, species, index, device, dtype=torch.float64, **options):
    """The output, and the first and second gradients of `x` and of the product's own weights."""
    theirs = reference("FullyConnectedTensorProduct", irreps[0], f"{species}x0e", irreps[1])
    ours = stp.Linear(*irreps, species=species, internal_weights=False, **options)
    x, cotangent = (draw(len(index), stp.Irreps(side).dim).requires_grad_() for side in irreps)
    weight = torch.cat([w.transpose(0, 1).flatten(1) for w in theirs.weight_views()], 1) / species**0.5
    found = ours(
        to_layout(x, irreps[0], ours.layout_in).to(device, dtype), weight.to(device, dtype), species=index.to(device)
    )
    expected = to_layout(theirs(x, torch.eye(species).double()[index]), irreps[1], ours.layout_out)
    rest = [x, theirs.weight], cotangent, [torch.randn_like(x), torch.randn_like(theirs.weight)]
    for mine, other in zip(derivatives(found.cpu().double(), *rest), derivatives(expected, *rest), strict=True):
        assert_equal(mine, other, 1e-13 if dtype == torch.float64 else 2e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", INDICES)
def test_it_equals_the_product_with_a_one_hot(name, layout, backend, device, poisoned):
    compare(IRREPS, 4, torch.tensor(INDICES[name]), device, layout=layout, backend=backend)


@pytest.mark.parametrize("seed", range(3))
def test_random_layers_in_float32(seed, backend, device, poisoned):
    rng = random.Random(seed)
    irreps = [f"{rng.randint(1, 40)}x0e+{rng.randint(1, 20)}x1o" for _ in range(2)]
    species, rows = [(1, 5), (3, 150), (11, 12)][seed]
    index = torch.randint(species, (rows,), dtype=torch.int32)
    compare(irreps, species, index, device, torch.float32, layout_in=rng.choice(LAYOUTS), backend=backend)


@pytest.mark.parametrize("copies", [{}, {"f_in": 2, "f_out": 3}], ids=["plain", "copies"])
def test_own_weights_and_biases(copies, backend, device, poisoned):
    irreps = "3x0e+2x1o", "2x1o+4x0e"
    ours = stp.Linear(*irreps, species=3, biases=True, backend=backend, **copies).to(device, torch.float64)
    theirs = reference("Linear", *irreps, biases=True, **copies)
    assert (ours.weight.shape, ours.bias.shape) == ((3, *theirs.weight.shape), (3, *theirs.bias.shape))
    torch.nn.init.normal_(ours.bias)
    x, index = draw(4, 2, 9) if copies else draw(4, 9), [2, 0, 2, 2]
    found = ours(x.to(device), torch.tensor(index, device=device)).cpu()
    expected = torch.stack([theirs(x[row], ours.weight[s].cpu(), ours.bias[s].cpu()) for row, s in enumerate(index)])
    assert_equal(found, expected)
    cotangent = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, [ours.weight, ours.bias], cotangent) for output in (found, expected))
    for mine, other in zip(*gradients, strict=True):
        assert_equal(mine, other)
        assert mine[1].count_nonzero() == 0


@pytest.mark.parametrize(
    ("rows", "entries"), [((2, 3), (2, 3)), ((2, 3), (2, 1)), ((2, 3), (3,)), ((4,), ()), ((), (4,)), ((), ())]
)
def test_leading_axes_broadcast(rows, entries, device):
    module = stp.Linear("3x0e", "2x0e", species=5).to(device, torch.float64)
    x, index = draw(*rows, 3).to(device), torch.randint(5, entries, device=device)
    expected = torch.einsum("...u,...uw->...w", x, module.weight_view_for_instruction(0)[index]) / 3**0.5
    assert_equal(module(x, species=index), expected)


def test_no_rows_no_paths_and_a_bias_alone(backend, device):
    module = stp.Linear("3x0e", "2x0e", species=2, backend=backend).to(device)
    x, index = torch.ones(2, 3, device=device), torch.tensor([1, 0], device=device)
    module(x[:0], index[:0]).sum().backward()
    assert module.weight.grad.tolist() == [[0] * 6] * 2
    assert module(x[:0, None], index).shape == (0, 2, 2)
    assert stp.Linear("1o", "2x0e", species=2, backend=backend)(x, index).tolist() == [[0, 0]] * 2
    biased = stp.Linear("1o", "2x0e", species=2, biases=True, backend=backend)
    assert biased(x, index, bias=torch.tensor([[1.0, 2], [3, 4]], device=device)).tolist() == [[3, 4], [1, 2]]


def test_a_gpu_s_plan_has_tile_kernels():
    module, x, index = (
        stp.Linear("128x0e+128x1o", "128x0e+128x1o", species=3),
        torch.ones(9000, 512),
        torch.arange(9000) % 3,
    )
    plan = module.explain(x, index, device="h100")
    assert "step 0   tile" in plan and plan == module.compiled.explain(
        module.weight, x, gather={0: index}, device="h100"
    )
    assert "tl.dot" in module.source(x, species=index, device="h100")


def test_copies_and_whole_graph_compilation():
    module = stp.Linear("3x0e+1o", "2x0e+1o", species=3, biases=True)
    assert repr(module) == "Linear(3x0e+1x1o -> 2x0e+1x1o | 7 weights for each of 3 species)"
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)
    for x, index in [(torch.randn(4, 6), torch.randint(3, (4,))), (torch.randn(5, 2, 6), torch.randint(3, (5, 1)))]:
        for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
            assert_equal(twin(x, index), module(x, index), 1e-6)


def test_bad_input():
    module, x, index = stp.Linear("3x0e", "2x0e", species=4, biases=True), torch.ones(2, 3), torch.tensor([0, 3])
    calls = [
        (ValueError, "species is missing", lambda: module(x)),
        (ValueError, "integers from 0 to 3", lambda: module(x, torch.eye(4)[index])),
        (TypeError, "int64 tensor, but is torch.float32", lambda: module(x, species=index.float())),
        (TypeError, "int64 tensor, but is torch.bool", lambda: module(x, index.bool())),
        (TypeError, "int64 tensor, but is <class 'list'>", lambda: module(x, species=[0, 3])),
        (TypeError, "x must be a tensor", lambda: module([1.0, 2, 3], index)),
        (IndexError, "holds 4, but there are 4 rows", lambda: module(x, index + 1)),
        (IndexError, "holds -1", lambda: module(x, index - 1)),
        (ValueError, r"shape \[3\], which does not broadcast", lambda: module(x, torch.arange(3))),
        (ValueError, "3x0e needs 3", lambda: module(torch.ones(2, 4), index)),
        (ValueError, r"weight has shape \(5, 6\), .* needs \(4, 6\)", lambda: module(x, torch.ones(5, 6), None, index)),
        (ValueError, r"bias has shape \(2,\), .* needs \(4, 2\)", lambda: module(x, index, bias=torch.ones(2))),
        (
            ValueError,
            "weight is missing",
            lambda: stp.Linear("3x0e", "0e", species=4, internal_weights=False)(x, index),
        ),
        (ValueError, "built without species", lambda: stp.Linear("3x0e", "0e")(x, species=index)),
        (ValueError, "needs shared_weights=True", lambda: stp.Linear("0e", "0e", species=2, shared_weights=False)),
        *((ValueError, "positive integer", lambda n=n: stp.Linear("0e", "0e", species=n)) for n in (0, 2.0, True)),
    ]
    for kind, message, call in calls:
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.parametrize(("rows", "learns", "grouped"), [(10, False, False), (10, True, True), (10**5, False, True)])
def test_few_rows_are_grouped_only_for_a_gradient(rows, learns, grouped):
    module = stp.Linear("64x0e", "64x0e", species=4).requires_grad_(learns)
    x, species = torch.empty(rows, 64), torch.zeros(rows, dtype=torch.long)
    assert ("order" in module.source(x, species, device="h100")) == grouped


@pytest.mark.parametrize(
    ("channels", "species", "rows"), [(2, 2, 300_000), (32, 1, 30_000), (192, 89, 20_000), (2, 200, 300_000)]
)
def test_the_gradient_of_one_species_with_many_rows(channels, species, rows, device):
    linear = stp.Linear(f"{channels}x1o", f"{channels}x1o", species=species, backend="matmul").to(device)
    x, gradient = torch.randn(2, rows, channels, 3, device=device)
    index = torch.zeros(rows, dtype=torch.long, device=device)
    (ours,) = torch.autograd.grad(linear(x.flatten(1), species=index), linear.weight, gradient.flatten(1))
    exact = torch.einsum("zui,zwi->uw", x.double(), gradient.double()).flatten() / channels**0.5
    assert (ours[0] - exact).norm() < 1.5e-6 * exact.norm()
