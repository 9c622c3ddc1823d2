"""The symmetric contraction's reference, which e3nn lacks, and the change from its basis to a peer's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bench.cases import Case
from stp.descriptors.contraction import Contraction


def contraction_of(case: Case) -> Contraction:
    return Contraction.of(case.in1, case.out, case.degree, "mul_ir", None, None)


class PlainContraction(torch.nn.Module):
    """stp's basis in plain torch: every monomial, then dense matrices. Its coefficients have the default dtype."""

    factors: Tensor
    coefficients: Tensor
    form_of: Tensor
    component_of: Tensor

    def __init__(self, case: Case) -> None:
        super().__init__()
        contraction = contraction_of(case)
        self.channels, self.forms = contraction.channels, len(contraction.basis)
        self.dims_in, self.dims_out = ([ir.dim for _, ir in side] for side in (contraction.source, contraction.target))
        starts_in, starts_out = (np.cumsum([0, *dims]) for dims in (self.dims_in, self.dims_out))
        values = [(n, form, k) for n, form in enumerate(contraction.basis) for k in range(self.dims_out[form.output])]
        monomials: dict[tuple[int, ...], np.ndarray] = defaultdict(lambda: np.zeros(len(values)))
        for column, (_, form, k) in enumerate(values):
            ones = [starts_in[-1]] * (case.degree - len(form.factors))  # a row of ones follows the components
            for at in np.argwhere(form.coefficients[..., k]):
                monomials[(*(starts_in[list(form.factors)] + at), *ones)][column] = form.coefficients[(*at, k)]
        coefficients = torch.tensor(np.array(list(monomials.values())).T, dtype=torch.get_default_dtype())
        self.register_buffer("factors", torch.tensor(list(monomials)).T)
        self.register_buffer("coefficients", coefficients)
        self.register_buffer("form_of", torch.tensor([n for n, _, _ in values]))
        self.register_buffer("component_of", torch.tensor([starts_out[form.output] + k for _, form, k in values]))

    def forward(self, x: Tensor, one_hot: Tensor, weight: Tensor) -> Tensor:
        """Every intermediate has a column for each channel of each row."""
        blocks = zip(x.split([self.channels * dim for dim in self.dims_in], dim=1), self.dims_in, strict=True)
        components = torch.cat([*(v.reshape(-1, dim).T for v, dim in blocks), x.new_ones(1, len(x) * self.channels)])
        monomials = components.index_select(0, self.factors[0])
        for factor in self.factors[1:]:
            monomials = monomials * components.index_select(0, factor)
        weights = (one_hot @ weight.view(one_hot.shape[1], -1)).view(len(x), self.forms, -1).transpose(0, 1).flatten(1)
        values = (self.coefficients @ monomials) * weights.index_select(0, self.form_of)
        output = values.new_zeros(sum(self.dims_out), values.shape[1]).index_add(0, self.component_of, values)
        return torch.cat([block.T.reshape(len(x), -1) for block in output.split(self.dims_out)], dim=1)


def fitted_weights(case: Case, peer: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Callable[[Tensor], Tensor]:
    """The map from our flat weights to a peer's row for each species, by least squares on random inputs.

    `peer(weight, x)` takes a row of weights for each row of `x`, in float64 and `ir_mul`, and has a minimal basis too.
    """
    import stp

    contraction = contraction_of(case)
    forms, channels = len(contraction.basis), contraction.channels
    ours = stp.descriptors.symmetric_contraction(case.in1, case.out, case.degree, layout="ir_mul")
    samples = np.random.default_rng(0).normal(size=(-(-2 * forms // channels), contraction.source.dim))
    weight, x = np.eye(forms).repeat(channels, axis=1).repeat(len(samples), axis=0), np.tile(samples, (forms, 1))
    theirs, wanted = (y.reshape(forms, -1).T for y in (peer(weight, x), stp.evaluate(ours, weight, x)))
    change = torch.from_numpy(np.linalg.lstsq(theirs, wanted, rcond=None)[0])
    return lambda flat: (change.to(flat.device) @ flat.double().view(-1, forms, channels)).flatten(1).to(flat.dtype)
