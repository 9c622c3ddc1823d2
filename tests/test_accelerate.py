"""`stp.accelerate` on a model that no adapter knows, against the same model without it."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from e3nn import nn as enn
from e3nn import o3
from torch import nn
from torch.nn.utils import parametrize

import stp
from stp.runtime.compiled import Compiled
from stp.runtime.models import generic
from stp.runtime.models.bessel import BesselMap
from stp.runtime.models.gate import GateMap
from stp.runtime.models.pieces import LinearMap, SpeciesMap
from stp.runtime.models.scope import graph_of, species_of
from stp.runtime.models.silu import silu
from tests.models import assert_agree, default_dtype, gradients, unscripted


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        silu = nn.functional.silu
        self.harmonics = o3.SphericalHarmonics([0, 1, 2], True, "component")
        self.gate = enn.Gate("3x0e+2x0o", [silu, torch.tanh], "2x0e+3x0e", [torch.sigmoid, silu], "2x2e+3x1o")
        self.up = o3.Linear("2x0e+2x1o", "3x0e+2x1o+2x1e", biases=True)
        self.product = o3.FullyConnectedTensorProduct(
            self.up.irreps_out, self.harmonics.irreps_out, self.gate.irreps_in, shared_weights=False
        )
        self.radial = enn.FullyConnectedNet([3, 5, self.product.weight_numel], silu, variance_in=2, variance_out=3)
        self.square = o3.FullyConnectedTensorProduct(self.gate.irreps_out, self.gate.irreps_out, "2x1o+3x0e")
        self.readout = o3.Linear(self.square.irreps_out, "2x0e")

    def forward(self, x, vectors):
        x = self.gate(self.product(self.up(x), self.harmonics(vectors), self.radial(vectors)))
        return self.readout(self.square(x, x))


REPLACED = ["harmonics", "gate", "gate.mul", "up", "product", "radial", "square", "readout"]


def build(make=Net, dtype=torch.float64):
    """Equal calls give equal models."""
    torch.manual_seed(1)
    with default_dtype(dtype):
        model = make()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def inputs(model):
    generator, like = torch.Generator().manual_seed(2), next(model.parameters())
    return [torch.randn(5, width, generator=generator).to(like) for width in (8, 3)]


def results(model):
    """The output, its gradient, and the parameters' gradients of that."""
    x, vectors = inputs(model)
    output = model(x, vectors.requires_grad_())
    (forces,) = torch.autograd.grad(output.sum(), vectors, create_graph=True)
    found = {"output": output, "forces": forces} | gradients(model, forces.square().sum())
    assert all(value.norm() > 1e-3 for value in found.values())
    return found


def test_results_and_derivatives_agree(device):
    model = build().to(device)
    expected = results(model)
    assert stp.accelerate(model) is model
    assert list(stp.report(model).replaced) == REPLACED and not stp.report(model).left
    assert_agree(results(model), expected, 1e-12)


def test_none_of_e3nn_s_generated_code_runs():
    model = stp.accelerate(build())
    for module in model.modules():
        for name in getattr(module, "__codegen__", ()):
            module._modules[name] = None
    results(model)


def test_the_back_end_is_the_one_asked_for(device, monkeypatch):
    model = build(lambda: o3.Linear("2x0e+2x1o", "3x0e+2x1o")).to(device)
    x = inputs(model)[0]
    expected, asked, execute = model(x), [], stp.runtime.routine.Routine.execute
    monkeypatch.setattr(
        stp.runtime.routine.Routine, "execute", lambda self, *rest: asked.append(self.backend) or execute(self, *rest)
    )
    stp.accelerate(model, backend=" Triton")
    assert set(asked) == {"matmul"}
    torch.testing.assert_close(model(x), expected)
    assert asked[-1] == "triton"


def test_the_model_keeps_its_parts_and_the_random_sequence_does_not_move():
    model = build()

    def parts():
        return [(name, id(part)) for name, part in (*model.state_dict(keep_vars=True).items(), *model.named_modules())]

    before, text, state = parts(), repr(model), torch.get_rng_state()
    stp.accelerate(model)
    assert parts() == before and repr(model) == text and torch.equal(torch.get_rng_state(), state)
    assert any("_w3j_" in name for name, _ in before)


def test_a_checkpoint_with_other_signs_is_followed():
    plain, fast = build(), stp.accelerate(build())
    before = results(plain)
    state = {name: -value if "_w3j_1_2_1" in name else value for name, value in plain.state_dict().items()}
    for model in (plain, fast):
        model.load_state_dict(state, strict=True)
    assert not torch.allclose(results(plain)["output"], before["output"])
    assert list(stp.report(fast).replaced) == REPLACED
    assert_agree(results(fast), results(plain), 1e-12)


def test_parameters_are_read_at_each_call():
    plain, fast = build(), stp.accelerate(build())
    others = {name: 2 * value.detach() for name, value in plain.named_parameters()}
    for model in (plain, fast):
        model.load_state_dict(others, strict=False, assign=True)
        parametrize.register_parametrization(model.up, "weight", nn.Tanh())
    assert_agree(results(fast), results(plain), 1e-12)


def saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved])
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate, device):
    model = build().to(device)
    expected = results(model)
    results(stp.accelerate(model))
    other = duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert list(stp.report(other).replaced) == REPLACED
    assert_agree(results(other), expected, 1e-12)
    assert_agree(results(stp.restore(other)), expected, 1e-12)


def test_a_float32_model_moves_and_becomes_float64_as_the_original_does(device):
    plain, fast = build(dtype=torch.float32), stp.accelerate(build(dtype=torch.float32))
    assert_agree(results(fast), results(plain), 1e-4)
    assert_agree(results(fast.to(device).double()), results(plain.to(device).double()), 1e-12)


def test_restoring_leaves_no_trace_even_after_accelerating_twice():
    plain, model = build(), stp.accelerate(stp.accelerate(build()))
    assert_agree(results(model), results(plain), 1e-12)
    for each in (plain, model):
        each.float().up.weight.data.mul_(2)
    assert stp.restore(model) is model and stp.report(model) == ({}, {})
    assert b"stp.runtime" not in pickle.dumps(model)
    assert_agree(results(model), results(plain), 1e-6)


def test_a_shared_module_is_replaced_once():
    linear = o3.Linear("2x0e+2x1o", "2x0e+2x1o")
    model = stp.accelerate(nn.Sequential(linear, linear))
    assert model[0] is model[1] and list(stp.report(model).replaced) == ["0"]


def test_hooks_are_called_and_only_by_the_model():
    plain, fast, calls = build(), build(), []
    for model in (plain, fast):
        model.up.register_forward_hook(lambda _, __, output: calls.append(1) or 2 * output)
        model.gate.act_gates.register_forward_hook(lambda _, __, output: calls.append(1) or 3 * output)
    stp.accelerate(fast)
    assert not calls and "up" in stp.report(fast).replaced and "hooks" in stp.report(fast).left["gate"]
    for model in (plain, fast):
        model.radial.layer0.register_forward_hook(lambda _, __, output: 4 * output)
    assert "hooks" in stp.report(fast).left["radial"]
    assert_agree(results(fast), results(plain), 1e-12)


def test_a_module_that_is_added_or_patched_later_is_called():
    plain, fast = build(), stp.accelerate(build())
    for model in (plain, fast):
        model.radial.add_module("last", nn.Tanh())
        model.gate.act_gates.forward = torch.sin
    assert list(stp.report(fast).left) == ["gate", "radial"]
    assert_agree(results(fast), results(plain), 1e-12)


def test_a_wrong_sign_on_any_one_path_fails_the_check(monkeypatch):
    """In float32. The smallest path has a single weight, among some 200,000."""
    with unscripted():
        module = o3.FullyConnectedTensorProduct("128x0e+8x1o+2e", "89x0e+1o+2e", "16x0e+64x1o+2e")
    assert not stp.report(stp.accelerate(module)).left
    forward = stp.TensorProduct.forward
    monkeypatch.setattr("stp.runtime.from_e3nn._measure_coefficients", lambda *_: {})  # which would mend some
    for number in range(len(module.instructions)):
        signs = torch.ones(module.weight_numel)
        module.weight_view_for_instruction(number, signs).neg_()
        monkeypatch.setattr(stp.TensorProduct, "forward", lambda self, x, y, w, s=signs: forward(self, x, y, w * s))
        assert "does not compute" in stp.report(stp.accelerate(module)).left[""], number


def test_the_report_says_why_modules_were_left():
    class Doubled(o3.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def linear():
        return o3.Linear("2x0e+2x1o", "2x0e+2x1o")

    patched, edited = linear(), linear()
    patched.forward = torch.sin
    edited.instructions[0] = edited.instructions[0]._replace(path_weight=5.0)
    modules = {"plain": linear(), "doubled": Doubled("2x0e+2x1o", "2x0e+2x1o"), "patched": patched, "edited": edited}
    modules |= {"scripted": torch.jit.script(nn.Linear(8, 8)), "meta": linear().to("meta")}
    model, x = nn.ModuleDict(modules), torch.randn(3, 8)
    expected = {name: model[name](x) for name in modules if name != "meta"}
    report = stp.report(stp.accelerate(model))
    assert report.replaced == {"plain": "stp.Linear"}
    reasons = ["forward of its own", "forward of its own", "results differ", "TorchScript", "meta device"]
    assert all(reason in text for reason, text in zip(reasons, report.left.values(), strict=True))
    assert "5 left\n  doubled   this Doubled has a forward of its own" in str(report)
    assert_agree({name: model[name](x) for name in expected}, expected, 1e-6)
    assert stp.restore(model).patched.forward is torch.sin


def test_a_replacement_that_computes_something_else_is_not_used(monkeypatch):
    forward = generic.Gate.forward
    monkeypatch.setattr(generic.Gate, "forward", lambda self, x: forward(self, x) * (1 + 1e-5))
    assert stp.report(stp.accelerate(build())).left == {"gate": "its results differ from the replacement's"}


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: o3.Linear("2x0e+1o", "0e+2x1o", f_in=2, f_out=3), [(4, 2, 5)]),
        (lambda: o3.Linear("2x0e+1o", "0e+2x1o", shared_weights=False), [(4, 5), (4, 4)]),
        (lambda: o3.Linear("2x0e", "3x0e"), [(2, 4, 2), (6,)]),
        (lambda: o3.Linear("1o+2x0e", "3x0e"), [(2, 4, 5)]),
        (lambda: o3.Linear("2x0e", "0x1o+3x0e", path_normalization="path"), [(2,)]),
        (lambda: o3.FullTensorProduct("1o", "2e"), [(4, 1, 3), (2, 5)]),
        (lambda: enn.FullyConnectedNet([2, 3, 4], torch.tanh, variance_out=2, out_act=True), [(4, 2)]),
        (lambda: enn.FullyConnectedNet([2, 3, 4], variance_in=3), [(4, 2)]),
        (lambda: enn.Gate("3x0e", [torch.relu], "", [], ""), [(4, 3)]),
        (lambda: enn.Gate("0e", [None], "5x0e", [torch.sigmoid], "2x1o+3x1e"), [(2, 4, 21)]),
    ],
)
def test_each_way_to_call_a_module(make, shapes):
    module, arguments = build(make), [torch.randn(shape).double() for shape in shapes]
    expected = module(*arguments)
    assert "" in stp.report(stp.accelerate(module)).replaced and expected.norm() > 0.1
    assert_agree({"output": module(*arguments)}, {"output": expected}, 1e-12)


def test_a_linear_layer_reads_blocks_that_it_joins_as_they_were_written():
    module = build(lambda: o3.Linear("5x1o+2x0e", "2x0e+3x1o"))
    blocks = [torch.randn(4, *shape).double() for shape in ((2, 3), (3, 3), (2, 1))]
    found = LinearMap(module, "ir_mul", blocks="2x1o+3x1o+2x0e")(torch.cat([x.mT.flatten(1) for x in blocks], 1))
    torch.testing.assert_close(found, module(torch.cat([x.flatten(1) for x in blocks], 1)))
    with pytest.raises(ValueError, match="takes 5x1o"):
        LinearMap(module, "ir_mul", blocks="2x0e+5x1o")


def test_a_product_with_species_of_several_widths():
    module = build(lambda: o3.FullyConnectedTensorProduct("2x0e+3x1o+2e", "4x0e", "5x0e+2x1o+2x2e"))
    x, one_hot = torch.randn(6, 16).double(), torch.eye(4).double()[torch.randint(4, (6,))]
    torch.testing.assert_close(SpeciesMap(module)(x, species_of(one_hot)), module(x, one_hot))


def test_torch_compile_takes_the_whole_model():
    model = build()
    expected = model(*inputs(model))
    compiled = torch.compile(stp.accelerate(model), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs(model)), expected)


def test_bad_arguments_change_nothing():
    model = stp.accelerate(build())
    with pytest.raises(ValueError, match="backend must be one of"):
        stp.accelerate(model, backend="cuda")
    for function in (stp.accelerate, stp.restore, stp.report):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, but is str"):
            function("model.pt")
    with pytest.raises(ValueError, match=r"x has 4 columns, but 2x1o\+3x0e needs 9"):
        model.readout(torch.randn(2, 4).double())
    assert list(stp.report(model).replaced) == REPLACED


@pytest.mark.parametrize("layouts", [("ir_mul", "ir_mul"), ("ir_mul", "mul_ir"), ("mul_ir", "ir_mul")], ids="-".join)
def test_a_gate_in_other_layouts(layouts, device):
    def arranged(x, irreps, layout):
        blocks = [x[:, place].unflatten(1, (mul, -1)) for (mul, _), place in zip(irreps, irreps.slices(), strict=True)]
        return torch.cat([block.mT.flatten(1) for block in blocks], 1) if layout == "ir_mul" else x

    with default_dtype(torch.float64):
        gate = enn.Gate("3x0e+2x0o", [torch.sigmoid, torch.tanh], "6x0e", [torch.tanh], "4x1o+2x2e").to(device)
    x = torch.randn(5, gate.irreps_in.dim, dtype=torch.float64, device=device)
    found, expected = GateMap(gate, *layouts)(arranged(x, gate.irreps_in, layouts[0])), gate(x)
    assert expected.norm() > 1
    assert_agree({"x": found}, {"x": arranged(expected, gate.irreps_out, layouts[1])})


@pytest.mark.parametrize("senders", [0, 1])
def test_either_row_of_an_index_may_hold_the_senders(senders):
    index = torch.tensor([[0, 0, 0, 1], [1, 2, 2, 2]])
    graph = graph_of(index, 3, senders)
    assert graph.senders.tensor[:4].tolist() == index[senders].tolist()
    assert graph.degrees().tolist() == [[0, 1, 3], [3, 1, 0]][senders]


def derivatives(function, inputs, orders):
    """The value, then each order's gradients of a function of the order before."""
    found, last = {}, [function(*inputs)]
    for order in range(orders + 1):
        found |= {(order, number): x for number, x in enumerate(last)}
        if order < orders:
            last = torch.autograd.grad(sum(x.sin().sum() for x in last), inputs, create_graph=order < orders - 1)
    assert all(x.norm() > 1e-2 for x in found.values())
    return found


@pytest.mark.parametrize("orders", [1, 2, 3])
def test_silu_has_torch_s_derivatives(orders, device):
    x = torch.tensor([-800, 800, *range(-20, 20)], dtype=torch.float64, device=device).div(3).requires_grad_()
    assert_agree(derivatives(silu, [x], orders), derivatives(nn.functional.silu, [x], orders), 1e-13)


@pytest.mark.parametrize("create_graph", [False, True])
def test_silu_s_second_derivative_can_be_mapped(create_graph):
    def hessian(function):
        x = torch.linspace(-3, 3, 5, dtype=torch.float64, requires_grad=True)
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        rows = torch.vmap(lambda row: torch.autograd.grad(slope, x, row, create_graph=create_graph)[0])
        return {"hessian": rows(torch.eye(5, dtype=x.dtype))}

    assert_agree(hessian(silu), hessian(nn.functional.silu))


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("p", [None, 1, 6])
def test_the_bessel_basis_and_its_derivatives(p, backend, device):
    def expected(scale, frequencies, r):
        u = r / 2
        if p is not None:
            u = (u < 1) * (1 - u**p * ((p + 1) * (p + 2) / 2 - p * (p + 2) * u + p * (p + 1) / 2 * u**2))
        return scale * (frequencies * r).sin() / r * u

    basis = BesselMap(10, p)
    basis.compiled = Compiled(basis.compiled.descriptor, backend)
    values = [0.7], [*range(1, 11)], [[0.3], [0.9], [1.5], [1.99], [2.5]]
    inputs = [torch.tensor(x, dtype=torch.float64, device=device, requires_grad=True) for x in values]
    found = derivatives(lambda *x: basis(*x, x[2] / 2), inputs, 2)
    assert_agree(found, derivatives(expected, inputs, 2))
    assert p is None or not (found[0, 0][-1].any() or found[1, 2][-1].any())


def test_nothing_is_imported_for_models_that_are_not_there():
    script = "import sys, stp, torch; stp.accelerate(torch.nn.Linear(1, 1)); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, text=True, capture_output=True).stdout.split()
    assert "stp.runtime.models.accelerate" in loaded and not {"e3nn", "mace", "stp.runtime.models.mace"} & set(loaded)
