"""Saved descriptors come back equal, and damaged ones are refused."""

import copy
import io
import json
import pickle
import random
import re

import numpy as np
import pytest

from stp import limits
from stp.descriptor import SegmentedTensorProduct
from stp.descriptors import Irreps, linear
from stp.descriptors.groups import SO3, Group
from stp.evaluator import evaluate
from stp.lower import lower
from stp.polynomial import SegmentedPolynomial, as_polynomial
from stp.serialization import loads
from tests.descriptors import random_descriptor

VERSION_1 = (
    '{"version":1,"type":"SegmentedTensorProduct","subscripts":"iu,ju+ij","operands":['
    '{"segments":[[3,2]],"name":"x","irreps":"2x1o","layout":"ir_mul"},{"segments":[[1,2]]}],'
    '"paths":[{"indices":[0,0],"shape":[3,1],"at":[0,2],"values":[0.5,-2.0]}]}'
)


@pytest.mark.parametrize("seed", range(45))
def test_round_trips(seed):
    d = random_descriptor(seed)
    for twin in (type(d).from_json(d.to_json()), pickle.loads(pickle.dumps(d)), copy.deepcopy(d)):
        assert twin == d and twin is not d
        assert lower(twin) == lower(d)


def test_version_1_stays_readable():
    d = SegmentedTensorProduct.from_json(VERSION_1)
    assert evaluate(d, np.arange(6)).tolist() == [-8, -9.5]
    assert d.operands[0].annotations == {"name": "x", "irreps": "2x1o", "layout": "ir_mul"}
    assert d.to_json() == VERSION_1
    assert SegmentedPolynomial.from_json(as_polynomial(d).to_json()).inputs[0] == d.operands[0]


def test_a_pickle_holds_only_the_json_and_the_name_of_its_reader():
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            return lambda text: (module, name, text)

    saved = pickle.dumps(loads(VERSION_1))
    assert Recorder(io.BytesIO(saved)).load() == ("stp.serialization", "loads", VERSION_1)


def test_other_spellings_of_the_same_text():
    spaced = json.dumps(json.loads(VERSION_1), indent=2, sort_keys=True).replace("\n", "\r\n")
    for text in (spaced, "\ufeff" + spaced, spaced.encode("utf-8-sig"), spaced.encode("utf-16")):
        assert loads(text) == loads(VERSION_1)


def test_every_truncation_is_refused():
    for end in range(len(VERSION_1)):
        with pytest.raises(ValueError, match="cut short"):
            loads(VERSION_1[:end])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2,"more":0', "version 2, but this release of stp reads version 1"),
        ('"version":1', '"version":true', "version must be an integer"),
        ('"version":1,', "", "the key 'version'"),
        ('"version":1', '"version":1,"version":1', "key is repeated"),
        ("SegmentedTensorProduct", "Other", "the type must be"),
        ('"layout"', '"Layout"', "operand 0: it has the unknown key 'Layout'"),
        ('"at"', '"where"', "path 0: it lacks the key 'at'"),
        ("2x1o", "3x1o", "operand 0: x has 6 elements, but 3x1o needs 9"),
        ("[[1,2]]", "[[1,3]]", "path 0: mode 'u' .* extent 2 in operand 0, but 3 in operand 1"),
        ("[0,0]", "[0,null]", "must be an integer, but is None"),
        ("[0,0]", "[0,1]", "number in operand 1 is 1"),
        ("[0,2]", "[0,3]", "positions from 0 to 2"),
        ("[0,2]", "[0,-1]", "positions from 0 to 2"),
        ("[0,2]", "[2,2]", "distinct positions"),
        ("0.5,", "", "must hold 2 numbers"),
        ("0.5", '"0.5"', "must hold 2 numbers"),
        ("0.5", "NaN", "finite"),
        ("0.5", "1e999", "finite"),
        ("0.5", "9" * 400, "real numbers"),
        ("[3,1]", "[1000000,1000000]", "too many coefficients"),
        ("[3,1]", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda text: text[:30],
)
def test_damaged_text(old, new, message):
    with pytest.raises(ValueError, match=message):
        loads(VERSION_1.replace(old, new))


def test_the_wrong_class_or_type():
    with pytest.raises(ValueError, match=r"expected a saved SegmentedPolynomial, but .* SegmentedTensorProduct"):
        SegmentedPolynomial.from_json(VERSION_1)
    with pytest.raises(TypeError, match="JSON text or bytes"):
        loads(json.loads(VERSION_1))


def test_text_past_the_limit_is_neither_read_nor_written(monkeypatch):
    d = loads(VERSION_1)
    monkeypatch.setattr(limits, "JSON", limits.Limit("characters of JSON", 100))
    for attempt in (d.to_json, lambda: loads(VERSION_1)):
        with pytest.raises(ValueError, match="too many characters of JSON"):
            attempt()


def documents():
    return [VERSION_1, as_polynomial(loads(VERSION_1)).to_json(), *(random_descriptor(n).to_json() for n in range(6))]


def documents_with_groups():
    turn, given = [[0, -1], [1, 0]], {("1", "0", "1"): np.eye(2)[:, None]}
    algebra, discrete = {"0": [[[0]]], "1": [turn]}, {"0": [[[1]]], "1": [[[1, 0], [0, -1]]]}
    groups = Group.from_generators("O(2)", algebra=algebra, discrete=discrete, coefficients=given), SO3
    return [linear(*[Irreps("2x1", group)] * 2).to_json() for group in groups]


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("samples", [documents, documents_with_groups])
def test_fuzzed_documents_load_whole_or_raise_a_value_error(samples):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    junk = [None, True, -1, 0, 1, 2, 2**31 - 1, 10**30, 1.5, float("nan"), "", "u", "1o", [], [[]], [0], [[1, 2]], {}]
    junk += [1e300, 10**400]
    texts, rng, loaded = samples(), random.Random(0), 0
    for _ in range(2500):
        data = json.loads(rng.choice(texts))
        node, key = rng.choice(list(places(data)))
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice(junk)
        try:
            d = loads(json.dumps(data))
        except ValueError as error:
            assert str(error).startswith("cannot load the saved descriptor")
            assert not re.search("unpack|unhashable|not iterable|reshape", str(error))  # Python's words, not ours
            continue
        loaded += 1
        assert loads(d.to_json()) == d
        assert len(lower(d).inputs) == len(as_polynomial(d).inputs)
    assert 50 < loaded < 1250
