import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from e3nn import o3

from stp.descriptors import Irrep, Irreps, clebsch_gordan


@pytest.mark.parametrize("seed", range(20))
def test_irreps_behave_as_e3nn_s(seed):
    rng = random.Random(seed)
    text = "+".join(["2x1o", *(f"{rng.randint(0, 3)}x{rng.randint(0, 2)}{rng.choice('eoy')}" for _ in range(5))])
    ours, theirs = Irreps(text), o3.Irreps(text)
    assert ours == theirs == o3.Irreps(ours) == Irreps(theirs)
    assert (str(ours), hash(ours)) == (str(theirs), hash(theirs))
    for name in ("dim", "num_irreps", "ls", "lmax"):
        assert getattr(ours, name) == getattr(theirs, name)
    for name in ("sort", "simplify", "regroup", "slices", "remove_zero_multiplicities"):
        assert getattr(ours, name)() == getattr(theirs, name)()
    assert (ours.count("1o"), "2o" in ours) == (theirs.count("1o"), "2o" in theirs)
    assert str(2 * ours[1:] + "0e") == str(2 * theirs[1:] + "0e")
    assert ours[1].ir * ours[2].ir == tuple(theirs[1].ir * theirs[2].ir)


@pytest.mark.parametrize(
    "given",
    ["1x0e+2x1o", "\ufeff 0E +\r\n2 X 1Y\n", ["0e", (2, "1o")], [o3.Irrep("0e"), [np.int64(2), (1, -1)]]],
)
def test_spellings(given):
    assert Irreps(given) == ((1, (0, 1)), (2, (1, -1)))


def test_small_constructors():
    assert Irreps("") == Irreps() == ()
    assert Irreps(o3.Irrep("1o")) == Irreps(Irrep(1, -1)) == o3.Irreps("1x1o")
    assert Irreps.spherical_harmonics(3) == o3.Irreps.spherical_harmonics(3)
    assert str(3 * Irrep("1e")) == "3x1e"


def test_copies_keep_their_class():
    irreps = Irreps("2x1o+0e")
    for twin in (copy.deepcopy(irreps), pickle.loads(pickle.dumps(irreps))):
        assert (str(twin), twin[0].ir.dim) == ("2x1o+1x0e", 3)


@pytest.mark.parametrize(
    "given",
    ["1", "2x", "x1o", "1o+", "-1x0e", "1.5x0e", "2x3x1o", "1q", "65e", "9" * 5000 + "e", [(1, 1)], [(-1, "0e")]],
)
def test_malformed_irreps(given):
    with pytest.raises(ValueError, match="got"):
        Irreps(given)


def test_irreps_of_the_wrong_type():
    with pytest.raises(TypeError, match="got 3"):
        Irreps(3)


def test_clebsch_gordan_equals_e3nn_s():
    small = [(a, b, c) for a, b in itertools.product(range(5), repeat=2) for c in range(abs(a - b), a + b + 1)]
    for degrees in [*small, (7, 9, 5), (12, 12, 11)]:
        expected = o3.wigner_3j(*degrees, dtype=torch.float64).numpy()
        found = clebsch_gordan(*degrees)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-15)
        np.testing.assert_array_equal(found != 0, abs(expected) > 1e-14)


def test_clebsch_gordan_cannot_be_edited_in_the_cache():
    with pytest.raises(ValueError, match="read-only"):
        clebsch_gordan(1, 1, 1)[0, 0, 0] = 1


def test_degrees_that_do_not_couple():
    with pytest.raises(ValueError, match="0 through 2, got 3"):
        clebsch_gordan(1, 1, 3)


@pytest.fixture
def float64():
    """e3nn builds its generators in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


WIDE = "2x0e+0o+3x1o+1e+0x2e+2x2o+3o+4e+5o+12e"


@pytest.mark.parametrize("angles", [(0.3, 1.1, -2.0), (4.0, -0.2, 9.0), (0.5, 0.0, 0.7), (0.5, np.pi, 0.7)])
@pytest.mark.parametrize("k", [0, 1])
def test_wigner_matrices_equal_e3nn_s(angles, k, float64):
    expected = o3.Irreps(WIDE).D_from_angles(*torch.tensor(angles), torch.tensor(k)).numpy()
    matrix = (-1) ** k * o3.angles_to_matrix(*torch.tensor(angles)).numpy()
    np.testing.assert_allclose(Irreps(WIDE).D_from_angles(*angles, k), expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(Irreps(WIDE).D_from_matrix(matrix), expected, rtol=0, atol=1e-12)


def test_wigner_matrices_of_a_matrix_in_both_layouts(float64):
    matrix = -o3.rand_matrix()
    expected = o3.Irreps(WIDE).D_from_matrix(matrix).numpy()
    np.testing.assert_allclose(Irreps(WIDE).D_from_matrix(matrix), expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(Irreps("2x1o").D_from_matrix(matrix, "ir_mul"), np.kron(matrix, np.eye(2)), atol=1e-14)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: x.D_from_matrix(2 * np.eye(3)), "one orthogonal matrix"),
        (lambda x: x.D_from_angles([0, 1], 0, 0), "one finite number"),
        (lambda x: x.D_from_angles(np.nan, 0, 0), "one finite number"),
        (lambda x: x.D_from_angles(0, 0, 0, layout="other"), "layout must be"),
        (lambda x: x.matrix([(4, 1)]), "is 4, but there are 4"),
        (lambda x: x.transform(np.ones(4), []), "needs 3 columns"),
    ],
)
def test_bad_group_elements(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(Irreps("1o"))


def test_fuzzed_text_is_read_as_e3nn_reads_it_or_refused():
    rng, accepted = random.Random(0), 0
    junk = [*"0123xeoyE+ \n\t-_.*,()\0é٣²", "\ufeff", "99", "9" * 20, ""]
    for _ in range(4000):
        letters = list("+".join(f"{rng.randrange(20)}x{rng.randrange(9)}e" for _ in range(rng.randint(1, 3))))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(letters) + 1)
            letters[at : at + rng.randrange(2)] = [rng.choice(junk)]
        text = "".join(letters)
        try:
            irreps = Irreps(text)
        except ValueError as error:
            assert "got" in str(error) and len(str(error)) < 200
            continue
        accepted += 1
        assert irreps == o3.Irreps(text.lower().replace("\ufeff", "")) == Irreps(str(irreps)), text
    assert 400 < accepted < 3000
