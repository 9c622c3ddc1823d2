"""Merging: the same values as before, from few operations."""

import itertools
import math

import numpy as np
import pytest

from stp import derivatives
from stp.descriptor import SegmentedTensorProduct
from stp.descriptors.contraction import symmetric_contraction
from stp.evaluator import evaluate
from stp.interpret import interpret
from stp.ir import Sizes
from stp.lower import lower
from stp.passes import flatten
from stp.polynomial import SegmentedPolynomial, as_polynomial
from tests.descriptors import random_descriptor, random_inputs
from tests.test_evaluator import assert_same, outputs_of


def power(subscripts, size, c=1.0, **dims):
    """One path, all of whose inputs are the same vector."""
    d = SegmentedTensorProduct.from_subscripts(subscripts)
    d.add_path(*[None] * len(d.operands), c=c, dims=dims)
    return SegmentedPolynomial([size], [d.operands[-1].size], [(d, [0] * (len(d.operands) - 1), 0)])


def counts(p):
    totals = [operation.product.totals for operation in p.operations]
    return len(totals), sum(total.paths for total in totals), sum(total.nonzeros for total in totals)


@pytest.mark.parametrize("seed", range(60))
def test_reordered_and_renamed_copies_merge_into_one(seed):
    p, rng = as_polynomial(random_descriptor(seed)), np.random.default_rng(seed)
    copies = []
    for product, inputs, output in p.operations:
        order, modes = rng.permutation(len(inputs)).tolist(), product.subscripts.modes
        renamed = product.permute_operands([*order, -1]).rename_modes(dict(zip(modes, modes[::-1], strict=True)))
        copies.append((renamed, [inputs[n] for n in order], output))
    merged = SegmentedPolynomial(p.inputs, p.outputs, [*p.operations, *copies]).merged()
    inputs = random_inputs(p, seed)
    assert_same(outputs_of(merged, inputs), [2 * y for y in outputs_of(p, inputs)])
    assert counts(merged) == counts(p.merged())
    assert merged.merged() == merged == SegmentedPolynomial.from_json(merged.to_json())


@pytest.mark.parametrize("degree", [3, 5, 20])
def test_each_derivative_of_a_power_is_one_path(degree):
    p = power(",".join("u" * (degree + 1)), 2, u=2)
    for order in (1, 2, 3):
        p = p.backward([0])
        assert counts(p) == (1, 1, 1)
        assert p.operations[0].product.paths[0].coefficients == math.perm(degree, order)


def test_a_dense_cubic_keeps_each_monomial_once():
    c = np.random.default_rng(0).normal(size=(5, 5, 5))
    p, x = power("i,j,k,+ijk", 5, c), np.arange(5.0)
    assert counts(p.merged()) == (1, 1, math.comb(7, 3))
    assert counts(p.backward()) == (1, 1, 5 * math.comb(6, 2))
    assert_same([evaluate(p.backward(), x, [1.0])], [sum(np.moveaxis(c, n, 0) @ x @ x for n in range(3))])


def test_only_factors_that_can_change_places_are_merged():
    c = np.random.default_rng(0).normal(size=(3, 3))
    for p in (
        power("iu,jv,uv+ij", 6, c, u=2, v=2),
        power("i,j,i+ij", 3, c),
        power("iu,uj,u+ij", 9, c, u=3),
        power("ij,kl,+ijkl", 9, np.multiply.outer(c, c + 1)),
    ):
        inputs = random_inputs(p, 0)
        assert_same(outputs_of(p.merged(), inputs), outputs_of(p, inputs))


def test_what_cancels_is_dropped():
    assert power("i,j,+ij", 2, [[0, 1], [-1, 0]]).merged().operations == ()


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul", "stacked"])
def test_derivatives_of_a_contraction_list_each_monomial_once(layout):
    p = symmetric_contraction("2x0e+2x1o+2x2e", "2x0e+2x1o", 3, layout_in=layout)
    program = lower(p)
    for operations in (6, 14, 37):
        program = derivatives.vjp(program, range(len(p.inputs)), range(len(p.outputs)))
        p = p.backward()
        inputs = random_inputs(p, 0)
        assert_same(outputs_of(p, inputs), interpret(program, inputs, Sizes(5)))
        scalars = itertools.chain.from_iterable(flatten(term, []) for term in lower(p).terms)
        assert len({term.accesses for term in scalars}) == 2 * counts(p)[2]
        assert counts(p)[0] == operations
