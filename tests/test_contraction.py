"""The symmetric contraction: its basis against e3nn and characters, its module, and MACE."""

import copy
import itertools
import pickle
import time

import numpy as np
import pytest
import torch
from e3nn import o3

import stp
from stp.descriptors import symmetric
from stp.descriptors.contraction import symmetric_contraction
from stp.runtime.indices import RowIndex

HARMONICS = "0e+1o+2e+3o"
SHAPES = [(HARMONICS, "0e+1o+2e", 3), ("0e+1o+2e", "0e+1o+1e", 4), ("2o+1e+1e+0o", "1o+0o+3e", 3), ("3o", "2e+0e", 4)]


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def wide(channels, irreps):
    return "+".join(f"{channels}x{ir}" for _, ir in stp.Irreps(irreps))


def basis(source, target, degrees):
    return symmetric.symmetric_basis(*([ir for _, ir in stp.Irreps(side)] for side in (source, target)), degrees)


def values(source, target, degrees, x):
    """[polynomial, row, component], for one channel."""
    d = symmetric_contraction(source, target, degrees)
    return stp.evaluate(d, np.eye(len(basis(source, target, degrees)))[:, None], x)


def blocks(irreps, x):
    irreps = stp.Irreps(irreps)
    return [x[:, at].unflatten(1, (mul, ir.dim)) for (mul, ir), at in zip(irreps, irreps.slices(), strict=True)]


def arranged(layout, irreps, x):
    if layout == "stacked":
        return torch.cat(blocks(irreps, x), dim=2)
    return x if layout == "mul_ir" else torch.cat([block.mT.flatten(1) for block in blocks(irreps, x)], dim=1)


def assert_close(found, expected, tolerance=1e-13):
    assert expected.norm() > 0.01
    assert found.shape == expected.shape and (found - expected).norm() < tolerance * expected.norm()


def with_derivatives(call, x, weights):
    """The output, its gradients, and the gradients of a loss on the gradient of x."""
    y = call(x)
    first = torch.autograd.grad(y.sin().sum(), [x, *weights], create_graph=True)
    return [y, *first, *torch.autograd.grad(first[0].square().sum(), [x, *weights])]


def multiplicity(source, ir, degree):
    """How often an irrep is in a symmetric power, by counting states of each order m."""
    states = [(m, p) for _, (l, p) in stp.Irreps(source) for m in range(-l, l + 1)]
    chosen = itertools.combinations_with_replacement(states, degree)
    orders = [sum(m for m, _ in some) for some in chosen if np.prod([p for _, p in some]) == ir.p]
    return orders.count(ir.l) - orders.count(ir.l + 1)


@pytest.mark.parametrize(("source", "target", "degree"), [*SHAPES, (HARMONICS, "0e+1o+2e", 4)])
def test_the_basis_is_complete_independent_and_equivariant(source, target, degree):
    x, degrees = torch.randn(150, stp.Irreps(source).dim), range(1, degree + 1)
    found = values(source, target, degrees, x)
    count = sum(multiplicity(source, ir, n) for _, ir in stp.Irreps(target) for n in degrees)
    assert len(found) == count and np.linalg.cond(found.reshape(count, -1)) < 1e3
    matrix = -o3.rand_matrix()
    before, after = (o3.Irreps(side).D_from_matrix(matrix) for side in (source, target))
    assert_close(torch.tensor(values(source, target, degrees, x @ before.T)), torch.tensor(found) @ after.T, 1e-11)


def test_the_cubic_polynomials_span_e3nns_couplings():
    x = torch.randn(60, 16)
    for target, rank in (("0e", 8), ("1o", 12)):
        couplings = o3.ReducedTensorProducts("ijk=jik=ikj", i=HARMONICS, filter_ir_out=[target]).change_of_basis
        expected = torch.einsum("bcijk,ni,nj,nk->ncb", couplings.unflatten(0, (rank, -1)), x, x, x).flatten(0, 1)
        found = torch.tensor(values(HARMONICS, target, [3], x)).flatten(1).T
        assert found.shape == expected.shape
        assert_close(found @ torch.linalg.lstsq(found, expected).solution, expected, 1e-11)


def test_each_polynomial_has_its_share_of_a_mean_square_of_one():
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)  # exact up to degree 9
    grid = np.array(list(itertools.product(range(5), repeat=5)))
    for source, target in (("2e", "2e"), ("0e+0o+1o", "1o")):
        squares = values(source, target, [1, 2, 3, 4], nodes[grid]) ** 2
        means = np.einsum("bnk,n->bk", squares, (weights / weights.sum())[grid].prod(axis=1))
        np.testing.assert_allclose(means, 1 / len(means), rtol=1e-12)


def test_so3_has_the_polynomials_of_even_irreps_and_mixes_with_no_other_group():
    irreps, x = stp.Irreps("0+1+2", stp.SO3), torch.randn(5, 9)
    found, expected = (torch.tensor(values(side, side, [1, 2, 3], x)) for side in (irreps, "0e+1e+2e"))
    assert_close(found, expected)
    stp.testing.assert_equivariant(stp.SymmetricContraction(irreps, irreps, 3, 2))
    with pytest.raises(ValueError, match="groups cannot be mixed"):
        symmetric_contraction(irreps, "0e", 2)
    other = stp.Irreps("odd", stp.Group.from_generators("C2", discrete={"odd": [[[-1]]]}))
    with pytest.raises(ValueError, match=r"O\(3\) or SO\(3\).* odd of C2"):
        symmetric_contraction(other, other, 2)


def test_stored_weights_keep_their_meaning():
    """A change in these numbers changes what every saved model computes."""
    expected = {
        2: [0.0943664745754, 0.530251353581, 0.800385233227, -0.266863564603],
        3: [0.387224350754, 0.160522718142, -0.137020101963, -0.0319400798076],
        4: [0.256263735433, 0.0925330643893, 0.353027402155, 0.0258465385938],
    }
    for degree, output in expected.items():
        d = symmetric_contraction(HARMONICS, "0e+1o+2e", degree)
        found = stp.evaluate(d, np.cos(np.arange(d.inputs[0].size)), np.sin(np.arange(1, 17)))
        np.testing.assert_allclose(found[[0, 1, 4, 8]], output, rtol=1e-10)


def test_rounding_does_not_change_the_basis(monkeypatch):
    exact, rng, coupling = basis(HARMONICS, HARMONICS, [3, 4]), np.random.default_rng(0), symmetric.clebsch_gordan
    monkeypatch.setattr(symmetric, "clebsch_gordan", lambda *l: coupling(*l) * rng.normal(1, 1e-15, coupling(*l).shape))
    monkeypatch.setattr(symmetric, "_forms", symmetric._forms.__wrapped__)
    for form, other in zip(exact, basis(HARMONICS, HARMONICS, [3, 4]), strict=True):
        np.testing.assert_allclose(other.coefficients, form.coefficients, rtol=1e-8, atol=0)


@pytest.mark.parametrize(("degree", "terms", "seconds"), [(3, 1201, 2), (4, 9915, 10)])
def test_mace_large_is_sparse_and_quick_to_build(degree, terms, seconds):
    symmetric._forms.cache_clear()
    build, start = stp.SymmetricContraction, time.process_time()
    layer = build(wide(128, HARMONICS), wide(128, "0e+1o+2e"), degree, 89)
    assert time.process_time() - start < seconds
    assert sum(operation.product.totals.nonzeros for operation in layer.descriptor.operations) == terms


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul", "stacked"])
def test_the_module_equals_dense_einsums(layout, backend, device, poisoned):
    source, target, layout_out = "0e+1o", "1o+0o+0e", "ir_mul" if layout == "ir_mul" else "mul_ir"
    options = {"backend": backend, "layout_in": layout, "layout_out": layout_out}
    layer = stp.SymmetricContraction(wide(3, source), wide(3, target), 4, 4, **options).to(device)
    x, species = torch.randn(5, 12, device=device, requires_grad=True), torch.tensor([3, 0, 3, 3, 1], device=device)

    def dense(x):
        inputs, outputs = blocks(layer.irreps_in, x), [x.new_zeros(5, 3, ir.dim) for _, ir in layer.irreps_out]
        weights = layer.weight[species].split(3, dim=1)
        for (factors, output, array), weight in zip(basis(source, target, range(1, 5)), weights, strict=True):
            modes = "abcd"[: len(factors)]
            formula = f"{modes}k,nu,{','.join('nu' + mode for mode in modes)}->nuk"
            outputs[output] += torch.einsum(formula, x.new_tensor(array), weight, *(inputs[n] for n in factors))
        return arranged(layout_out, layer.irreps_out, torch.cat([y.flatten(1) for y in outputs], dim=1))

    found = with_derivatives(lambda x: layer(arranged(layout, layer.irreps_in, x), species), x, [layer.weight])
    for result, expected in zip(found, with_derivatives(dense, x, [layer.weight]), strict=True):
        assert_close(result, expected, 1e-11)


@pytest.mark.parametrize("group", [False, True])
def test_a_prepared_index_serves_contractions_and_linear_layers(group, backend, device):
    x, species = torch.randn(6, 8, device=device), torch.tensor([2, 0, 2, 2, 0, 1], device=device)
    prepared = RowIndex.of("species", species, 3, group)
    for layer in (
        stp.SymmetricContraction("2x0e+2x1o", "2x0e", 2, 3, backend=backend),
        stp.Linear("2x0e+2x1o", "3x0e+1x1o", species=3, biases=True, backend=backend),
    ):
        assert_close(layer.to(device)(x, prepared), layer(x, species))
        with pytest.raises(ValueError, match="was prepared for 4 rows, but there are 3"):
            layer(x, RowIndex.of("species", species, 4, group))


def test_other_ways_to_call_and_to_save():
    layer = stp.SymmetricContraction("2x0e+0x2e+2x1o", "2x1o", 3, 3)
    x, species = torch.randn(4, 2, 8), torch.randint(3, (4,))
    expected = torch.stack([layer(x[:, n], species) for n in range(2)], dim=1)
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(twin(x, species[:, None].int()), expected)
    assert_close(layer(x, species[:, None], 2 * layer.weight), 2 * expected)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x[:, 0], species), expected[:, 0])
    assert list(layer.state_dict()) == ["weight"]
    assert layer(x[:0, 0], species[:0]).shape == (0, 6)


@pytest.mark.parametrize(("source", "target", "width"), [("2x0e", "2x1o", 6), ("0x0e", "2x0e", 2), ("2x0e", "", 0)])
def test_nothing_to_contract_gives_zeros(source, target, width, poisoned):
    layer = stp.SymmetricContraction(source, target, 3, 2)
    assert torch.equal(layer(torch.randn(3, layer.irreps_in.dim), torch.tensor([0, 1, 0])), torch.zeros(3, width))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("2x0e+3x1o", "2x0e", 2, 1), ValueError, "one multiplicity in all blocks"),
        *((("0e", "0e", bad, 1), ValueError, "degree must be from 1 to 4") for bad in (0, 5, 10**12, [], [2, 2])),
        (("0e", "0e", "2", 1), TypeError, "degree must be an integer"),
        (("0e", "0e", 2, 0), ValueError, "species must be a positive integer"),
        (("+".join(["0e"] * 500), "0e", 4, 1), ValueError, "too many choices"),
        (("64e", "64e", 4, 1), ValueError, "too many entries"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        stp.SymmetricContraction(*arguments)


def test_bad_calls_are_refused():
    layer = stp.SymmetricContraction("2x0e+2x1o", "2x0e", 2, 3, layout_in=" Stacked")
    x, species = torch.randn(3, 2, 4), torch.arange(3)
    for arguments, error, message in [
        ((x.mT, species), ValueError, r"needs \(2, 4\) as its last axes"),
        ((x, torch.eye(3)), TypeError, "species must be an int32 or int64 tensor"),
        ((x, species[:2]), ValueError, "does not broadcast"),
        ((x, species + 1), IndexError, "holds 3, but there are 3 rows"),
        ((x, species, layer.weight[:2]), ValueError, r"species=3 needs \(3, 6\)"),
    ]:
        with pytest.raises(error, match=message):
            layer(*arguments)
    with pytest.raises(TypeError, match="expected MACE's SymmetricContraction, but got a Linear"):
        stp.SymmetricContraction.from_mace(torch.nn.Linear(1, 1))


def mace_module(source, target, degree, **options):
    build = pytest.importorskip("mace.modules.symmetric_contraction").SymmetricContraction
    return build(o3.Irreps(wide(2, source)), o3.Irreps(wide(2, target)), degree, num_elements=3, **options)


@pytest.mark.parametrize(
    ("source", "target", "degree", "reduced", "layout"),
    [
        (HARMONICS, "0e+1o", 3, False, "stacked"),
        ("0e+1o+2e", "0e+2e", 3, True, "mul_ir"),
        ("0e+1o", "0e+2e", 4, False, "ir_mul"),  # nothing of degree 1 reaches 2e, so MACE freezes those weights
        ("0e+1o", "1o", 1, False, "stacked"),
    ],
)
def test_from_mace_has_its_results_gradients_and_state(source, target, degree, reduced, layout):
    theirs = mace_module(source, target, degree, use_reduced_cg=reduced)
    ours = stp.SymmetricContraction.from_mace(theirs, layout_in=layout)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert all(a is b for a, b in zip(ours.parameters(), theirs.parameters(), strict=True))
    x, species = torch.randn(7, ours.irreps_in.dim, requires_grad=True), torch.arange(7) % 3
    weights, irreps = [weight for weight in theirs.parameters() if weight.requires_grad], ours.irreps_in
    found = with_derivatives(lambda x: ours(arranged(layout, irreps, x), species), x, weights)
    expected = with_derivatives(lambda x: theirs(arranged("stacked", irreps, x), torch.eye(3)[species]), x, weights)
    for result, reference in zip(found, expected, strict=True):
        assert_close(result, reference, 1e-11)


def test_from_mace_follows_loaded_coefficients_and_copies_stand_alone():
    theirs = mace_module("0e+1o+2e", "0e+1o", 3)
    x, species = torch.randn(3, 2, 9), torch.arange(3)
    first, before = stp.SymmetricContraction.from_mace(theirs), theirs(x, torch.eye(3))
    assert b"mace." not in pickle.dumps(first)
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    with torch.no_grad():
        theirs.contractions[1].U_matrix_3[..., ::2] *= -1  # as another version of e3nn might
        theirs.contractions[0].weights_max.normal_()
    for ours in copies:
        assert_close(ours(x, species), before)
        ours.load_state_dict(theirs.state_dict())
        assert_close(ours(x, species), theirs(x, torch.eye(3)))
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(x, species), ours(x, species))
    assert_close(ours.float()(x.float(), species), theirs(x, torch.eye(3)), 2e-6)
    assert_close(stp.SymmetricContraction.from_mace(theirs.float())(x.float(), species), ours(x.float(), species), 2e-6)

    theirs.contractions[1].U_matrix_2[0, 0, 0, 0] += 0.01
    with pytest.raises(ValueError, match=r"contractions\.1\.U_matrix_2 must be equivariant"):
        stp.SymmetricContraction.from_mace(theirs)
