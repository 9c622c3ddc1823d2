"""Building products and polynomials, and refusing malformed ones."""

import copy
import dataclasses
import doctest
import random
import re
import time
from fractions import Fraction

import numpy as np
import pytest

import stp.descriptor
import stp.operand
import stp.polynomial
import stp.subscripts
from stp import limits
from stp.descriptor import SegmentedTensorProduct
from stp.descriptors.irreps import Irreps
from stp.lower import lower
from stp.operand import Operand
from stp.polynomial import Operation, SegmentedPolynomial, as_polynomial
from stp.subscripts import Subscripts

new = SegmentedTensorProduct.from_subscripts


def coupling():
    d = new("u,iu,j,ku+ijk")
    d.add_path(None, None, None, None, c=np.eye(3)[:, :, None], dims={"u": 4})
    return d


@pytest.mark.parametrize("module", [stp.descriptor, stp.operand, stp.polynomial, stp.subscripts])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@pytest.mark.parametrize(
    ("text", "operands", "coefficients"),
    [
        ("uv,iu,iv", ("uv", "iu", "iv"), ""),
        (" u ,\t, u + \r\n", ("u", "", "u"), ""),
        ("", ("",), ""),
        ("uU,U+k", ("uU", "U"), "k"),
    ],
)
def test_subscripts(text, operands, coefficients):
    subscripts = Subscripts(text)
    assert (subscripts.operands, subscripts.coefficients) == (operands, coefficients)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("uv,iu->iv", "unexpected '-'"),
        ("u,u+i+j", r"unexpected '\+'"),
        ("u,u+i,j", "unexpected ','"),
        ("u1,u", "unexpected '1'"),
        ("é,é", "unexpected 'é'"),
        ("...u,u", r"unexpected '\.'"),
        ("u,uu", "'u' is repeated in operand 1"),
        ("u,u+ii", "'i' is repeated in the coefficients"),
        ("," * 10**6, "too many operands"),
        ("abcdefghijklmnopqrstuvwxyz,ABCDE", "too many modes"),
        (None, "must be a string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_subscripts(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new(text)


def test_fuzzed_subscripts_are_accepted_exactly_when_they_follow_the_grammar():
    rng, accepted = random.Random(0), 0
    for _ in range(5000):
        text = "".join(rng.choices("uvijkU,,,+ \n" * 3 + "->1.\0é", k=rng.randrange(10)))
        bare = re.sub(r"\s", "", text)
        if re.fullmatch(r"[a-zA-Z,]*(\+[a-zA-Z]*)?", bare) and not re.search(r"(\w)\w*\1", bare):
            accepted += 1
            assert Subscripts(text) == bare.removesuffix("+")
        else:
            with pytest.raises(ValueError):
                Subscripts(text)
    assert 1000 < accepted < 4000


def test_new_segments_take_their_shapes_from_the_rest_of_the_path():
    d = coupling()
    assert d.add_segments(1, [(1, 2), (5, 2)]) == [1, 2]
    assert d.add_path(None, -1, 0, None, c=np.ones((5, 3, 7))) == 1
    assert [o.segments for o in d.operands] == [((4,), (2,)), ((3, 4), (1, 2), (5, 2)), ((3,),), ((1, 4), (7, 2))]
    assert (d.operands[1].size, d.operands[1].offsets) == (24, (0, 12, 14))
    assert [path.indices for path in d.paths] == [(0, 0, 0, 0), (1, 2, 0, 1)]


def test_coefficients_are_copied_and_read_only():
    d, c = new("i,j+ij"), np.ones((2, 2))
    d.add_path(None, None, c=c)
    c[:] = 7
    assert d.paths[0].coefficients.tolist() == [[1, 1], [1, 1]]
    with pytest.raises(ValueError, match="read-only"):
        d.paths[0].coefficients[0, 0] = 2


def test_exact_numbers_are_accepted():
    d = new("i+i")
    d.add_path(None, c=[Fraction(1, 4), 10**30])
    assert d.paths[0].coefficients.tolist() == [0.25, 1e30]


C = np.ones((3, 3, 1))
BAD_EDITS = {
    "operand's number is 4, but there are 4": lambda d: d.add_segment(4, (3,)),
    "operand's number must be an integer": lambda d: d.add_segment("x", (3,)),
    r"operand 1 .* one extent for each mode in 'iu', but the shape is \(3,\)": lambda d: d.add_segment(1, (3,)),
    "shape in operand 0 must be a sequence, but is 3": lambda d: d.add_segment(0, 3),
    "operand 0 must not be negative, but is -1": lambda d: d.add_segments(0, [(2,), (-1,)]),
    "must be an integer, but is 2.5": lambda d: d.add_segment(0, (2.5,)),
    "must be an integer, but is True": lambda d: d.add_segment(0, (True,)),
    "too many elements.* 2,147,483,648": lambda d: d.add_segments(0, [(1,), (2**31 - 5,)]),
    "too many elements.* 1,099,511,627,776": lambda d: d.add_segment(1, (0, 2**40)),
    "too many elements.* 3,221,225,484": lambda d: d.add_path(None, None, 0, None, c=C, dims={"u": 2**30}),
    "too many segments": lambda d: d.add_segments(0, [(1,)] * limits.SEGMENTS.most),
    "needs 4 segments, but got 3": lambda d: d.add_path(0, 0, 0, c=C),
    "number in operand 2 is 1, but there is only 1": lambda d: d.add_path(None, 0, 1, 0, c=C),
    "'u' .* extent 5 in dims, but 4 in operand 1": lambda d: d.add_path(None, 0, 0, 0, c=C, dims={"u": 5}),
    "'k' .* 1 in operand 3, but 2 in the coefficients": lambda d: d.add_path(None, 0, 0, 0, c=np.ones((3, 3, 2))),
    r"coefficients .* 'ijk', but the shape is \(\)": lambda d: d.add_path(None, 0, 0, 0, c=1.0),
    "operand 0 needs the extent of mode 'u'": lambda d: d.add_path(None, None, None, None, c=C),
    "no mode 'w'": lambda d: d.add_path(0, 0, 0, 0, c=C, dims={"w": 1}),
    "dims must map": lambda d: d.add_path(0, 0, 0, 0, c=C, dims=4),
    "finite, but c holds nan": lambda d: d.add_path(None, 0, 0, 0, c=C * np.nan),
    "finite, but c holds inf": lambda d: d.add_path(None, 0, 0, 0, c=C * np.inf),
    "real numbers, but holds complex128": lambda d: d.add_path(None, 0, 0, 0, c=C * 1j),
    "real numbers, but holds str": lambda d: d.add_path(None, 0, 0, 0, c="1.0"),
    "real numbers, but is None": lambda d: d.add_path(None, 0, 0, 0, c=None),
    r"real numbers, but is \[\[1\]": lambda d: d.add_path(None, 0, 0, 0, c=[[1], [1, 2]]),
    "too many coefficients": lambda d: d.add_path(0, None, None, None, c=np.broadcast_to(0.0, (10**4,) * 3)),
    "too many non-zero": lambda d: d.add_path(0, None, None, None, c=np.broadcast_to(1.0, (160,) * 3)),
    "has 12 elements, but 4x2e needs 20": lambda d: d.annotate(1, irreps="4x2e"),
    "one of 'mul_ir', 'ir_mul', but is 'iu'": lambda d: d.annotate(1, layout="iu"),
    "one line of text": lambda d: d.annotate(1, name="x\nimport os"),
    "too many characters": lambda d: d.annotate(1, name="x" * 1000),
}


@pytest.mark.parametrize("message", BAD_EDITS)
def test_a_bad_edit_is_explained_and_changes_nothing(message):
    d = coupling()
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_EDITS[message](d)
    assert (d, d.totals, repr(d)) == (coupling(), coupling().totals, repr(coupling()))


def test_segments_must_agree_along_a_path():
    d = new("uv,iu,iv")
    x, y = d.add_segment(1, (3, 8)), d.add_segment(2, (5, 8))
    with pytest.raises(ValueError, match=r"mode 'i' .* extent 3 in operand 1, but 5 in operand 2, of shape \(5, 8\)"):
        d.add_path(None, x, y)


def test_too_many_paths(monkeypatch):
    monkeypatch.setattr(limits, "PATHS", limits.Limit("paths", 2))
    d = coupling()
    with pytest.raises(ValueError, match="too many paths: 3"):
        SegmentedPolynomial([4, 12, 3], [4], [(d, (0, 1, 2), 0)] * 3)
    d.add_path(0, 0, 0, 0, c=C)
    with pytest.raises(ValueError, match="too many paths: 3"):
        d.add_path(0, 0, 0, 0, c=C)


def test_building_and_lowering_take_linear_time():
    def seconds(paths):
        start, d = time.process_time(), new("u,u,u")
        for _ in range(paths):
            d.add_path(None, d.add_segment(1, (2,)), None)
        assert len(lower(d).terms) == paths
        return time.process_time() - start

    assert seconds(16_000) < 4 * 16 * seconds(1000)


def test_annotations():
    plain = coupling()
    d = plain.annotate(1, name="x", irreps="4x1o").annotate(1, layout="ir_mul")
    assert d.operands[1] == Operand([(3, 4)], "x", Irreps("4x1o"), "ir_mul")
    assert as_polynomial(d).inputs[1] == d.operands[1]
    assert d != plain == coupling()
    d.add_segment(1, (1, 4))
    assert d.operands[1] == Operand([(3, 4), (1, 4)], "x")
    assert plain == coupling()


def test_equality_sees_coefficients():
    assert coupling() == coupling() != 2 * coupling()
    assert as_polynomial(coupling()) == as_polynomial(coupling()) != as_polynomial(2 * coupling())
    assert hash(as_polynomial(coupling())) == hash(as_polynomial(coupling()))


def test_a_large_descriptor_prints_briefly():
    d = new("u,u")
    for n in range(100):
        d.add_path(None, None, dims={"u": n})
    assert "100 paths in all" in str(d) and len(str(d)) < 1000
    assert "50 operations in all" in str(SegmentedPolynomial([4950], [4950], [(d, [0], 0)] * 50))


def test_a_polynomial_is_immutable():
    d = coupling()
    polynomial = SegmentedPolynomial([4, 12, 3], [4], [Operation(d, [0, 1, 2], 0)])
    d.add_path(0, 0, 0, 0, c=C)
    held = polynomial.operations[0].product
    with pytest.raises(ValueError, match="frozen"):
        held.add_path(0, 0, 0, 0, c=C)
    with pytest.raises(dataclasses.FrozenInstanceError):
        polynomial.inputs = ()
    held.copy().add_segment(0, (1,))
    copy.copy(held).add_segment(0, (1,))
    assert polynomial.operations == ((coupling(), (0, 1, 2), 0),)


@pytest.mark.parametrize(
    ("inputs", "operation", "message"),
    [
        ([4, 12, 5], (coupling(), (0, 1, 2), 0), "operand 2 of operation 0 has size 3, but input 2 has 5"),
        ([4, 12, 3], (coupling(), (0, 1), 0), "names 2 inputs, but its product .* has 3"),
        ([4, 12, 3], (coupling(), (0, 1, 3), 0), "input's number in operation 0 is 3, but there are 3"),
        ([4, 12, 3], (coupling(), (0, 1, 2), 1), "output's number in operation 0 is 1"),
        ([4, 12, 3], ((0, 1, 2), 0, coupling()), r"must be \(product, inputs, output\)"),
        ([4, 12, 3], coupling(), "operation 0 must be a sequence"),
        ([4, -1, 3], (coupling(), (0, 1, 2), 0), "size of input 1 must not be negative"),
        ([1] * 1000, (coupling(), (0, 1, 2), 0), "too many inputs and outputs"),
    ],
)
def test_malformed_polynomials(inputs, operation, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SegmentedPolynomial(inputs, [4], [operation])


def test_too_many_operations():
    with pytest.raises(ValueError, match="too many operations"):
        SegmentedPolynomial([], [0], [(new(""), (), 0)] * (limits.OPERATIONS.most + 1))
