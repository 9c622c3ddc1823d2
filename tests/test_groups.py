"""SO(3), and groups made from generators: of real, complex and quaternionic type, finite and not."""

import copy
import itertools
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from e3nn import o3

import stp
from stp import O3, SO3, Group, Irrep, Irreps, descriptors
from stp.descriptors import clebsch_gordan
from stp.serialization import loads
from stp.testing import assert_equivariant

SAVED = Path(__file__).parent / "saved"
QUARTER, MIRROR = np.array([[0.0, -1], [1, 0]]), np.diag([1.0, -1])


def turn(share):
    return np.cos(2 * np.pi * share) * np.eye(2) + np.sin(2 * np.pi * share) * QUARTER


def triangle(**options):
    matrices = {"A1": [[[1]], [[1]]], "A2": [[[1]], [[-1]]], "E": [turn(1 / 3), MIRROR]}
    return Group.from_generators("D3", discrete=matrices, **options)


D3 = triangle()
C5 = Group.from_generators("C5", discrete={"A": [[[1]]], "E1": [turn(1 / 5)], "E2": [turn(2 / 5)]})
SO2 = Group.from_generators("SO(2)", algebra={"0": [[[0]]], "1": [QUARTER], "2": [2 * QUARTER]})
O2 = Group.from_generators(
    "O(2)",
    algebra={"0e": [[[0]]], "0o": [[[0]]], "1": [QUARTER], "2": [2 * QUARTER]},
    discrete={"0e": [[[1]]], "0o": [[[-1]]], "1": [MIRROR], "2": [MIRROR]},
)
Q8 = Group.from_generators(
    "Q8",
    discrete={
        **{name: [[[i]], [[j]]] for name, (i, j) in zip("ABCD", itertools.product([1, -1], repeat=2), strict=True)},
        "H": [np.kron(np.eye(2), QUARTER), np.kron(QUARTER, MIRROR)],
    },
)
TETRAHEDRON = Group.from_generators(
    "T",
    discrete={"A": [[[1]], [[1]]], "E": [turn(1 / 3), np.eye(2)], "T": [np.eye(3)[[1, 2, 0]], np.diag([1, -1, -1])]},
)
FINITE = {D3: "A1 A2 E", C5: "A E1 E2", Q8: "A B C D H", TETRAHEDRON: "A E T"}
NAMES = {SO3: "0 1 2", SO2: "0 1 2", O2: "0e 0o 1 2", **FINITE}


def mixed(group, seed):
    rng, names = random.Random(seed), NAMES[group].split()
    return Irreps([(rng.randint(1, 3), name) for name in (names[-1], rng.choice(names), names[0])], group)


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
@pytest.mark.parametrize("group", NAMES, ids=str)
def test_prebuilt_descriptors_are_equivariant(group, layout):
    x, y, z = (mixed(group, f"{layout}{n}") for n in range(3))
    for d in (
        descriptors.linear(x, z, biases=True, layout=layout),
        descriptors.linear(x, z, layout_in=layout),
        descriptors.fully_connected_tensor_product(x, y, z, layout=layout),
        descriptors.channelwise_tensor_product(x, y, layout=layout),
        descriptors.full_tensor_product(x, y, layout=layout),
        descriptors.elementwise_tensor_product(x, Irreps(x[::-1]), layout=layout),
    ):
        assert_equivariant(d, tolerance=1e-13)


@pytest.mark.parametrize("group", [SO3, C5], ids=str)
def test_modules_compile_and_match_their_descriptors(group, backend, device):
    x, y = Irreps([(2, name) for name in NAMES[group].split()[:2]], group), Irreps(NAMES[group].split()[1], group)
    options = {"backend": backend}
    for module, inputs in [
        (stp.Linear(x, x, biases=True, **options), [x]),
        (stp.FullyConnectedTensorProduct(x, y, x, **options), [x, y]),
        (stp.ChannelwiseTensorProduct(x, y, internal_weights=True, **options), [x, y]),
        (stp.FullTensorProduct(x, y, **options), [x, y]),
        (stp.ElementwiseTensorProduct(x, x, **options), [x, x]),
    ]:
        module.to(device, torch.float64)
        given = [torch.randn(3, irreps.dim, dtype=torch.float64, device=device) for irreps in inputs]
        expected = stp.evaluate(module.descriptor, *(t.detach().cpu() for t in module.operands(*given)))
        assert abs(expected).max() > 0.1
        np.testing.assert_allclose(module(*given).detach().cpu(), expected, atol=1e-13)
        assert module.irreps_out.group == group


def test_a_triangle_s_product_commutes_with_matrices_written_by_hand():
    d = descriptors.full_tensor_product(Irreps("E", D3), Irreps("E", D3))
    x, y = np.array([1.0, 2]), np.array([-3.0, 0.5])
    output = stp.evaluate(d, x, y)
    np.testing.assert_allclose(output[:2], np.array([x @ y, x[0] * y[1] - x[1] * y[0]]) / 2**0.5)
    np.testing.assert_allclose(stp.evaluate(d, turn(1 / 3) @ x, turn(1 / 3) @ y)[2:], turn(1 / 3) @ output[2:])


def elements(irreps):
    """The matrices of all of a finite group, on irreps that tell its elements apart."""
    steps = [irreps.matrix([(n, 1)]) for n in range(len(irreps.group.generators(irreps[0].ir).discrete))]
    found = [np.eye(irreps.dim)]
    for known in found:
        found += [new for step in steps if not np.isclose(found, new := known @ step).all((1, 2)).any()]
    return found


@pytest.mark.parametrize("group", FINITE, ids=str)
def test_the_weights_span_every_equivariant_map(group):
    """Characters count the maps, and the rank shows that no weight repeats another."""
    irreps = Irreps(NAMES[group].split(), group)
    characters = np.trace(elements(irreps), axis1=1, axis2=2)
    linear, product = stp.Linear(irreps, irreps), stp.FullyConnectedTensorProduct(irreps, irreps, irreps)
    basis = np.eye(irreps.dim)
    for module, inputs in ((linear, [basis]), (product, [basis[:, None], basis])):
        count = module.weight_numel
        maps = stp.evaluate(module.descriptor, np.eye(count)[:, None, None], *inputs).reshape(count, -1)
        assert count == np.linalg.matrix_rank(maps) == round(np.mean(characters ** (len(inputs) + 1)))


@pytest.mark.parametrize("group", FINITE, ids=str)
def test_the_full_product_is_a_change_of_basis(group):
    irreps = Irreps(NAMES[group].split(), group)
    basis = np.eye(irreps.dim)
    matrix = stp.evaluate(descriptors.full_tensor_product(irreps, irreps), basis[:, None], basis)
    matrix = matrix.reshape(irreps.dim**2, -1)
    np.testing.assert_allclose(matrix.T @ matrix, np.eye(irreps.dim**2), atol=1e-13)


def test_linear_maps_of_complex_type_multiply_by_complex_numbers():
    d = descriptors.linear(Irreps("1", SO2), Irreps("1", SO2), f_in=1, f_out=2)
    expected = np.array([2 + 3j, 5 - 1j]) * (1 + 4j) / 2**0.5
    np.testing.assert_allclose(stp.evaluate(d, [2, 3, 5, -1], [1, 4]), expected.view(float))


def test_an_instruction_picks_its_solution():
    vector, scalar = Irreps("1", SO2), Irreps("0", SO2)

    def product(*solution):
        return stp.TensorProduct(vector, vector, scalar, [(0, 0, 0, "uuu", False, 2.0, *solution)])

    x, y = torch.tensor([1.0, 2]), torch.tensor([3.0, 5])
    assert [product(*n)(x, y).item() for n in [(), (0,), (1,)]] == pytest.approx([13, 13, -1])
    assert pickle.loads(pickle.dumps(product(1))).instructions[0].solution == 1
    with pytest.raises(ValueError, match="from 0 to 1, got 2"):
        product(2)


def test_solved_coefficients_equal_the_exact_ones_up_to_a_sign():
    solved = Group.from_generators("R", algebra={str(l): SO3.generators((l, SO3)).algebra for l in range(4)})
    for degrees in itertools.product(range(4), repeat=3):
        found = solved.projections(*(Irrep(l, group=solved) for l in degrees))
        assert len(found) == (2 * max(degrees) <= sum(degrees))
        for array in found:
            exact = clebsch_gordan(*degrees)
            np.testing.assert_allclose(array * np.sign(np.vdot(array, exact)), exact, atol=1e-14)
            np.testing.assert_array_equal(array != 0, exact != 0)


def test_solved_coefficients_do_not_depend_on_the_generators_chosen():
    other = Group.from_generators(
        "T", discrete={n: [Irreps(n, TETRAHEDRON).matrix(e) for e in ([(0, 1), (1, 1)], [(0, 2)])] for n in "AET"}
    )
    for names in itertools.product("AET", repeat=3):
        first, second = (group.projections(*(Irrep(n, group=group) for n in names)) for group in (TETRAHEDRON, other))
        np.testing.assert_allclose(first, second, atol=1e-14)
    assert Irrep("T", group=other) * "T" == tuple(Irrep(name, group=other) for name in "AETT")


def test_given_coefficients_are_used():
    group = triangle(coefficients={("E", "E", "A1"): -3 * np.eye(2)[..., None], ("E", "E", "A2"): []})
    d = descriptors.full_tensor_product(Irreps("E", group), Irreps("E", group))
    assert stp.evaluate(d, [1, 2], [3, 4])[0] == pytest.approx(-11 / 2**0.5)
    assert str(d.operands[-1].irreps) == "1xA1+1xE"
    assert loads(d.to_json()).operands[0].irreps.group == group != D3


def test_so3_is_o3_without_parity():
    x, even = Irreps("2x0+3x1+2", SO3), "2x0e+3x1e+2e"
    ours, theirs = stp.FullyConnectedTensorProduct(x, x, x), o3.FullyConnectedTensorProduct(even, even, even)
    ours.weight.data.copy_(theirs.weight)
    a, b = torch.randn(2, 5, x.dim)
    assert theirs(a, b).norm() > 1
    torch.testing.assert_close(ours(a, b), theirs(a, b))
    np.testing.assert_array_equal(x.D_from_angles(1, 2, 3), Irreps(even).D_from_angles(1, 2, 3))
    assert (str(x + "1"), x.count(1), "3" in x, x.lmax, x != Irreps(even)) == ("2x0+3x1+1x2+1x1", 3, False, 2, True)
    assert str(stp.FullTensorProduct(x[1:2], x[1:2], [Irrep(0, group=SO3), "2"]).irreps_out) == "9x0+9x2"


def test_spellings():
    assert Irreps("\ufeff 2 X e +\r\na1\n", D3) == Irreps([(2, "E"), Irrep("A1", group=D3)], triangle())
    assert str(Irreps("E+A2+E+A1", D3).regroup()) == "1xA1+1xA2+2xE"
    assert Irreps("1o", O3) == Irreps("1o")


VECTOR = Irreps("1", SO3)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Irreps("32x0+32x1"), "got '32x0'.*stp.SO3"),
        (lambda: Irrep(1), "got 1"),
        (lambda: Irreps("1o", SO3), r"of SO\(3\) to be like '8x1'"),
        (lambda: Irreps("65", SO3), "at most 64"),
        (lambda: Irreps("B", D3), "of D3 to be like '8xE'"),
        (lambda: VECTOR[0].ir.p, "has a parity"),
        (lambda: Irreps("E", D3).lmax, "has a degree"),
        (lambda: VECTOR.D_from_matrix(-np.eye(3)), "no inversion"),
        (lambda: Irreps("E", D3).D_from_angles(0, 0, 0), "not of D3"),
        (lambda: Irreps([*VECTOR, "1o"]), "cannot be mixed"),
        (lambda: Irreps("1o") + VECTOR, "cannot be mixed"),
        (lambda: Irrep("1o") * VECTOR[0].ir, "cannot be mixed"),
        (lambda: Irrep("1o").solutions(*[VECTOR[0].ir] * 2), "cannot be mixed"),
        (lambda: stp.Linear(VECTOR, "1o"), r"irreps_in is 1x1 of SO\(3\), but irreps_out is 1x1o of O\(3\)"),
        (lambda: stp.FullyConnectedTensorProduct(VECTOR, VECTOR, "1e"), "but irreps_out"),
        (lambda: stp.TensorProduct(VECTOR, "1o", VECTOR, []), "but irreps_in2"),
        (lambda: stp.ChannelwiseTensorProduct(VECTOR, "1o"), "but irreps_in2"),
        (lambda: stp.ElementwiseTensorProduct(VECTOR, Irreps("1", SO2)), "but irreps_in2"),
        (lambda: stp.FullTensorProduct(VECTOR, VECTOR, Irreps("1e")), "cannot be mixed"),
        (lambda: stp.Linear(*(Irreps("E", g) for g in (D3, triangle(coefficients={("E",) * 3: []})))), "another group"),
        (lambda: stp.Linear(*[Irreps("A2", D3)] * 2, biases=[True]), "only scalar blocks"),
    ],
)
def test_wrong_or_mixed_groups(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


SIGNS = {"A": [[[1]]], "B": [[[-1]]]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "at least one irrep"),
        ({"discrete": {"E": turn(1 / 3)}}, "lists of square matrices"),
        ({"discrete": {"E": [turn(1 / 3).round(7)]}}, "of E in discrete must be orthogonal"),
        ({"discrete": {"A": [[[np.nan]]]}}, "finite"),
        ({"algebra": {"E": [MIRROR]}}, "antisymmetric"),
        ({"discrete": {"E": [MIRROR]}}, "E must be irreducible"),
        ({"discrete": {"E": [turn(1 / 3)], "F": [turn(2 / 3)]}}, "E and F are equivalent"),
        ({"discrete": {"A": [[[1]]], "B": [[[1]], [[-1]]]}}, r"B has \(0, 2\)"),
        ({"discrete": SIGNS, "algebra": {"A": [[[0]]]}}, "only one has {'B'}"),
        ({"discrete": {"2xA": [[[1]]]}}, "an irrep's name"),
        ({"discrete": {"a": [[[1]]], "A": [[[-1]]]}}, "letter case"),
        ({"discrete": {"A": [np.eye(33)]}}, "too many components"),
        ({"discrete": {f"A{n}": [] for n in range(257)}}, "too many irreps"),
        ({"discrete": SIGNS, "coefficients": {("A", "A", "C"): []}}, "three of the irreps"),
        ({"discrete": SIGNS, "coefficients": {("A", "A", "A"): [1]}}, r"shape \(1, 1, 1\)"),
        ({"discrete": SIGNS, "coefficients": {("A", "A", "B"): [[[1]]]}}, "must be invariant"),
        ({"discrete": SIGNS, "coefficients": {("A", "A", "A"): np.ones((2, 1, 1, 1))}}, "orthogonal copies"),
    ],
)
def test_bad_definitions(options, message):
    with pytest.raises(ValueError, match=message):
        Group.from_generators("G", **options)


def test_coefficients_too_large_to_solve_must_be_given():
    algebra = {"6": SO3.generators((6, SO3)).algebra}
    with pytest.raises(ValueError, match=r"must be given the coefficients of \('6', '6', '6'\)"):
        Irrep("6", group=Group.from_generators("R", algebra=algebra)) * "6"
    group = Group.from_generators("R", algebra=algebra, coefficients={("6",) * 3: clebsch_gordan(6, 6, 6)})
    assert_equivariant(descriptors.full_tensor_product(*[Irreps("6", group)] * 2))


@pytest.mark.parametrize("group", [SO3, O2, C5], ids=str)
def test_saving_keeps_the_group(group):
    x = mixed(group, 0)
    for module in (stp.Linear(x, x, biases=True), stp.FullyConnectedTensorProduct(x, x, x)):
        d = module.descriptor
        assert loads(d.to_json()) == pickle.loads(pickle.dumps(d)) == d
        assert len(json.loads(d.to_json()).get("groups", [])) == (group is not SO3)
        inputs = torch.randn(1 if isinstance(module, stp.Linear) else 2, 4, x.dim)
        for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert (twin.irreps_out, twin.irreps_out.group, twin.descriptor) == (x, group, d)
            assert torch.equal(twin(*inputs), module(*inputs))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"group":0', '"group":1', "a position in 'groups'"),
        ('"group":0', '"group":"os.getcwd"', "a position in 'groups'"),
        ('"group":0,', "", "expected each block"),
        ('"irreps":"1xE",', "", "irreps must be text"),
        ("[[-1.0]]", "[[-2.0]]", "group 0: the generators of A2"),
        ('["A2"', '["A1"', "listed twice"),
        ('"coefficients":[]', '"coefficients":[3]', "group 0"),
    ],
)
def test_damaged_groups(old, new, message):
    text = descriptors.linear(Irreps("E", D3), Irreps("E", D3)).to_json()
    with pytest.raises(ValueError, match=message):
        loads(text.replace(old, new))


def test_the_first_release_s_descriptor_loads_unchanged():
    text = (SAVED / "first_release_linear.json").read_text(encoding="utf-8")
    d = loads(text)
    assert d.to_json() == text
    assert d == descriptors.linear("0e+2x1o", "0e+1o", biases=True)
    assert d.inputs[1].irreps.group is O3


def test_the_first_release_s_modules_load_unchanged():
    product, linear = pickle.loads((SAVED / "first_release_modules.pickle").read_bytes())
    output = linear(product(torch.tensor([1.0, 2, 3]), torch.tensor([-1.0, 0, 2])))
    assert output.tolist() == pytest.approx([-9.6922846, -0.4717651, 0.5897064, -0.2358826], rel=1e-5)
    assert product.instructions == stp.FullyConnectedTensorProduct("1o", "1o", "0e+1e").instructions
    assert (product.instructions[0].solution, product.irreps_out.group) == (0, O3)
