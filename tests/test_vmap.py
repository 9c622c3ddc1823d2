"""`vmap` is one call of the op, whichever operands and indices are mapped."""

import numpy as np
import pytest
import torch
from torch import func

import stp
from stp.polynomial import as_polynomial
from stp.runtime.routine import Routine
from tests.descriptors import random_descriptor
from tests.torch_reference import as_tuple, assert_matches, assert_same_derivatives, normal, plain

SLICES, BATCH, TABLE, ROWS = 3, 5, 4, 2
LINEAR = stp.descriptors.linear("16x0e+8x1o", "8x0e+16x1o")


@pytest.fixture
def calls(monkeypatch):
    """The inputs of each program that runs."""
    found, execute = [], Routine.execute

    def record(self, inputs, *arguments):
        found.append(inputs)
        return execute(self, inputs, *arguments)

    monkeypatch.setattr(Routine, "execute", record)
    return found


def looped(function, axes):
    def each(*arguments):
        slices = (
            [x if axis is None else x.select(axis, n) for x, axis in zip(arguments, axes, strict=True)]
            for n in range(SLICES)
        )
        return tuple(map(torch.stack, zip(*(as_tuple(function(*sliced)) for sliced in slices), strict=True)))

    return each


@pytest.mark.parametrize(
    ("backend", "seed"), [("matmul", n) for n in range(40)] + [("triton", n) for n in range(3)], indirect=["backend"]
)
def test_random_operands_and_indices_are_mapped(seed, backend, device, poisoned, calls):
    descriptor, rng = random_descriptor(seed), np.random.default_rng(seed)
    operands = as_polynomial(descriptor).inputs
    leading = [[(), (BATCH,), (TABLE,)][rng.integers(3)] for _ in operands]
    scatters = rng.random() < 0.5
    axes = [[None, 0, -1][rng.integers(3)] for _ in range(len(operands) + 2)]
    axes[0] = axes[0] or 0

    def draw(sample, shape, axis):
        return sample(shape) if axis is None else sample((SLICES, *shape)).movedim(0, axis)

    shapes = [(*rows, operand.size) for rows, operand in zip(leading, operands, strict=True)]
    inputs = [draw(lambda shape: normal(*shape), shape, axis) for shape, axis in zip(shapes, axes, strict=False)]
    indices = [draw(lambda s, n=n: torch.randint(n, s), (BATCH,), axes[k]) for k, n in ((-2, TABLE), (-1, ROWS))]

    def mapped(function, transform):
        def call(*arguments):
            *inputs, senders, receivers = arguments
            gather = {n: senders for n, rows in enumerate(leading) if rows == (TABLE,)}
            return function(*inputs, gather=gather, **({"scatter": receivers, "rows": ROWS} if scatters else {}))

        return lambda *inputs: transform(call, tuple(axes))(*inputs, *(index.to(inputs[0].device) for index in indices))

    ours, theirs = mapped(stp.compile(descriptor, backend), func.vmap), mapped(plain(descriptor), looped)
    assert_same_derivatives(ours, theirs, inputs, 1, device, tolerance=1e-11)
    assert len(calls) == 2


@pytest.mark.parametrize("species", [False, True])
def test_an_ensemble_of_matrices(species, backend, device, poisoned):
    index = torch.randint(TABLE, (BATCH,))

    def bound(function):
        return lambda w, x: function(w, x, gather={0: index.to(x.device)} if species else None)

    ours, theirs = func.vmap(bound(stp.compile(LINEAR, backend)), (0, None)), looped(bound(plain(LINEAR)), (0, None))
    assert_same_derivatives(ours, theirs, [normal(SLICES, *[TABLE] * species, 256), normal(BATCH, 40)], 1, device)


def batched_gradients(function, x):
    output = function(x.requires_grad_())
    return torch.autograd.grad(output, x, normal(7, *output.shape, seed=0), is_grads_batched=True)[0]


def hessian(function, x):
    return func.hessian(lambda x: function(x).pow(3).sum())(x)


def vectorised_hessian(function, x):
    return torch.autograd.functional.hessian(lambda x: function(x).pow(3).sum(), x, vectorize=True)


@pytest.mark.parametrize(("transform", "most"), [(batched_gradients, 2), (hessian, 5), (vectorised_hessian, 5)])
def test_directions_share_their_calls_and_the_other_inputs(transform, most, calls):
    descriptor = stp.descriptors.channelwise_tensor_product("4x0e+3x1o", "0e+1o")
    w, x, y = (normal(BATCH, operand.size) for operand in descriptor.operands[:3])
    indexing = {"gather": {1: torch.randint(BATCH, (BATCH,))}, "scatter": torch.randint(ROWS, (BATCH,)), "rows": ROWS}
    found, expected = (
        transform(lambda y, f=f: f(w, x, y, **indexing), y) for f in (stp.compile(descriptor), plain(descriptor))
    )
    assert_matches(found, expected, 1e-12)
    assert len(calls) <= most
    assert {(inputs[0].data_ptr(), inputs[1].data_ptr()) for inputs in calls} == {(w.data_ptr(), x.data_ptr())}


@pytest.mark.parametrize(("slices", "batch"), [(0, BATCH), (SLICES, 0), (1, 1)])
def test_no_slices_no_rows_and_one_of_each(slices, batch, poisoned):
    def gradient(function):
        return func.vmap(func.grad(lambda w, x: function(w, x).square().sum()), (None, 0))(w, x)

    w, x = normal(256), normal(slices, batch, 40)
    expected = gradient(plain(LINEAR)) if x.numel() else w.new_zeros(slices, 256)
    torch.testing.assert_close(gradient(stp.compile(LINEAR)), expected)
