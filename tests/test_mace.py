"""Accelerated MACE models against the originals."""

import copy
import functools
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from ase.build import molecule

import stp
from stp.runtime.models.mace_model import OPTIONS, RARE_OPTIONS
from stp.runtime.models.replacement import replacement_of
from tests.models import (
    CUTOFF,
    Operations,
    assert_agree,
    crystal,
    lone_atom,
    mace_batch,
    mace_model,
    operations_for_forces,
    with_gradients,
)

NON_LINEAR = "RealAgnosticResidualNonLinear"
VARIANTS = {
    "residual": {},
    "plain": {
        "first": "RealAgnostic",
        "rest": "RealAgnostic",
        "avg_num_neighbors": 0.7,
        "use_reduced_cg": True,
        "distance_transform": "Soft",
        "use_last_readout_only": True,
    },
    "density": {
        "first": "RealAgnosticDensity",
        "rest": "RealAgnosticDensityResidual",
        "apply_cutoff": False,
        "pair_repulsion": True,
        "distance_transform": "Agnesi",
    },
    "non-linear": {
        "first": NON_LINEAR,
        "rest": NON_LINEAR,
        "apply_cutoff": False,
        "use_agnostic_product": True,
        "heads": ["one", "two"],
        "atomic_energies": np.arange(6.0).reshape(2, 3),
        "atomic_inter_scale": [1.3, 0.8],
        "atomic_inter_shift": [0.1, -0.1],
    },
    "attention": {"rest": "RealAgnosticAttResidual", "max_ell": 1, "correlation": 2},
}
BLOCKS = {
    "",
    "interactions.0",
    "interactions.1",
    "products.0",
    "products.1",
    "radial_embedding",
    "radial_embedding.cutoff_fn",
}
LEFT = {"density": {"radial_embedding"}, "non-linear": {"radial_embedding"}, "attention": {"interactions.1"}}


def build(variant="residual", **options):
    """Equal calls give equal models."""
    torch.manual_seed(1)
    model = mace_model(**VARIANTS[variant] | options)
    for name, parameter in model.named_parameters():
        if name.endswith(("alpha", "beta", "_embedding.weight")):  # these start too large or small to matter
            torch.nn.init.uniform_(parameter, 0.5, 1)
    return model


@functools.cache
def pair():
    """An original and an accelerated model, for the tests that change neither."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return build().to(device), stp.accelerate(build().to(device))


def predictions(model, data, **options):
    output = model(dict(data), compute_stress=True, **options)
    return {name: output[name] for name in ("energy", "node_energy", "node_feats", "forces", "stress")}


def results(model, data):
    return with_gradients(model, predictions(model, data, training=True))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_batch_of_cells_agrees_through_the_gradients_of_a_force_loss(variant, device):
    model = build(variant).to(device)
    data = mace_batch(model, crystal(), lone_atom(), crystal(1, cubic=True))
    data["head"][0] = len(model.heads) - 1
    expected = results(model, data)
    report = stp.report(stp.accelerate(model))
    assert set(report.left) == BLOCKS - set(report.replaced) == LEFT.get(variant, set())
    assert "edge vectors" in report.replaced[""]
    assert_agree(results(model, data), expected)


@pytest.mark.parametrize("option", sorted(OPTIONS | RARE_OPTIONS - {"lammps_mliap", "compute_hessian"}))
def test_each_option_gives_the_same_outputs(option):
    for structures in [crystal()], [molecule("H2O"), crystal()]:
        data = mace_batch(pair()[0], *structures)
        del data["head"]
        expected, found = (model(dict(data), **{option: option != "compute_force"}) for model in pair())
        kinds = [{name: getattr(x, "dtype", x) for name, x in output.items()} for output in (expected, found)]
        assert kinds[0] == kinds[1]
        assert_agree(*({name: x for name, x in output.items() if x is not None} for output in (found, expected)))


@pytest.mark.parametrize("count", [1, 2])
def test_a_stress_is_differentiable_by_the_strain_the_geometry_and_the_weights(count):
    data, found = mace_batch(pair()[0], *map(crystal, range(count))), []
    for model in pair():
        inputs = {name: data[name].detach().requires_grad_() for name in ("positions", "cell")}
        output = model(data | inputs, training=True, compute_stress=True)
        inputs |= {"strain": output["displacement"], "weight": model.node_embedding.linear.weight}
        slopes = torch.autograd.grad(output["stress"].square().sum(), [*inputs.values()])
        found.append(dict(zip(inputs, slopes, strict=True)))
    assert all(slope.norm() > 1e-8 for slope in found[0].values())
    assert_agree(found[1], found[0])


def test_a_forward_that_computes_something_else_is_kept(monkeypatch):
    """As that of another version of MACE might."""
    model = build()
    forward, data = type(model).forward, mace_batch(model, crystal())

    def other(*arguments, **named):
        output = forward(*arguments, **named)
        return output | {"stress": -output["stress"]}

    monkeypatch.setattr(type(model), "forward", other)
    expected = predictions(model, data)
    assert "its own forward" in stp.report(stp.accelerate(model)).replaced[""]
    assert_agree(predictions(model, data), expected)


def test_a_hook_sees_only_the_user_s_calls():
    model, seen = build(), []
    model.readouts[0].register_forward_hook(lambda _, __, output: seen.append(len(output)))
    predictions(stp.accelerate(model), mace_batch(model, crystal(cubic=True)))
    assert seen == [8]


@pytest.mark.parametrize("training", [False, True])
def test_training_does_not_keep_the_transposed_weights_of_the_species(training):
    model, tables = copy.deepcopy(pair()[1]).train(training), []
    compiled = replacement_of(model.interactions[0]).skip.compiled
    compiled.register_forward_pre_hook(lambda _, inputs: tables.append(weakref.ref(inputs[0].untyped_storage())))
    forces = predictions(model, mace_batch(model, crystal()), training=True)["forces"]
    assert forces.requires_grad and (tables[0]() is None) == training


def test_a_stress_outside_training_is_no_part_of_a_graph():
    output = pair()[1](mace_batch(pair()[1], crystal()), compute_stress=True)
    assert not any(output[name].requires_grad for name in ("forces", "virials", "stress"))


def test_a_weight_that_changes_before_the_backward_pass_is_refused():
    model = copy.deepcopy(pair()[1])
    forces = predictions(model, mace_batch(model, crystal()), training=True)["forces"]
    with torch.no_grad():
        model.interactions[1].skip_tp.weight.mul_(2)
    with pytest.raises(RuntimeError, match="weight of a product with the species was changed in place"):
        forces.square().sum().backward()


def test_generated_kernels_agree(device):
    model = build(max_ell=1, correlation=2).to(device)
    data = mace_batch(model, crystal()[:3])
    expected = predictions(model, data)
    assert expected["forces"].norm() > 1e-3
    assert_agree(predictions(stp.accelerate(model, backend="triton"), data), expected)


def test_a_linear_layer_that_joins_the_convolution_s_blocks(device):
    """As in the models that older versions of MACE saved."""
    from e3nn import o3

    model = build()
    block = model.interactions[1]
    block.linear = o3.Linear(block.conv_tp.irreps_out.simplify(), block.irreps_out).double()
    assert len(block.linear.irreps_in) < len(block.conv_tp.irreps_out)
    data = mace_batch(model.to(device), crystal())
    expected = results(model, data)
    assert not stp.report(stp.accelerate(model)).left
    assert_agree(results(model, data), expected)


def test_a_lone_atom():
    plain, fast = pair()
    data = mace_batch(plain, lone_atom())
    assert data["edge_index"].shape == (2, 0)
    assert_agree(predictions(fast, data), predictions(plain, data))


def test_the_hessian():
    data = mace_batch(pair()[0], crystal())
    expected, found = ({"hessian": model(dict(data), compute_hessian=True)["hessian"]} for model in pair())
    assert expected["hessian"].norm() > 0.1
    assert_agree(found, expected)


def test_long_self_edges_change_nothing():
    plain, fast = pair()
    data = mace_batch(plain, crystal())
    padded, far = dict(data), data["unit_shifts"].new_tensor([[2.0, 0, 0]] * 5)
    assert (far @ data["cell"]).norm(dim=1).min() > CUTOFF
    padded["edge_index"] = torch.nn.functional.pad(data["edge_index"], (0, 5))
    padded["unit_shifts"] = torch.cat([data["unit_shifts"], far])
    assert_agree(predictions(fast, padded), predictions(plain, data))


def test_indices_that_are_edited_between_calls_are_followed():
    plain, fast = pair()
    data = mace_batch(plain, crystal())
    before = predictions(fast, data)
    data["node_attrs"].copy_(data["node_attrs"].roll(1, 1))
    data["edge_index"].copy_(data["edge_index"].flip(0))
    data["unit_shifts"].neg_()
    assert not torch.allclose(predictions(plain, data)["forces"], before["forces"])
    assert_agree(predictions(fast, data), predictions(plain, data))


def test_species_that_require_a_gradient_get_it():
    data = mace_batch(pair()[0], crystal())
    species = data["node_attrs"] = torch.rand_like(data["node_attrs"]).requires_grad_()
    expected, found = (
        {"species": torch.autograd.grad(model(dict(data), training=True)["forces"].norm(), species)[0]}
        for model in pair()
    )
    assert expected["species"].norm() > 1e-2
    assert_agree(found, expected)


def test_mixed_species_are_computed_on_a_cpu_and_refused_where_values_are_not_seen():
    plain, fast = build(), stp.accelerate(build())
    data = mace_batch(plain, crystal())
    data["node_attrs"][1] += 0.25 * data["node_attrs"][1].roll(1)
    assert_agree(predictions(fast, data), predictions(plain, data))
    with Operations(), pytest.raises(RuntimeError, match="not one-hot"):
        predictions(fast, data)


def test_forces_take_few_operations_and_no_gradient_of_a_weight():
    fast = pair()[1]
    data = mace_batch(fast, crystal())
    names = operations_for_forces(fast, lambda model: predictions(model, data))
    assert names.total() < 160
    assert names["prepare_index"] == 3  # senders, receivers and species
    assert not {"_local_scalar_dense", "nonzero", "lift_fresh", "index_put", "_index_put_impl_"} & set(names)


def test_an_optimiser_carries_on_and_checkpoints_load_both_ways(device):
    plain, fast = models = build().to(device), build().to(device)
    data, before = mace_batch(plain, crystal()), copy.deepcopy(plain.state_dict())
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for step in range(3):
            if model is fast and step == 1:
                stp.accelerate(model)
            optimiser.zero_grad()
            predictions(model, data, training=True)["forces"].square().sum().backward()
            optimiser.step()
    assert_agree(dict(fast.named_parameters()), dict(plain.named_parameters()))
    assert list(fast.state_dict()) == list(before)

    trained = predictions(fast, data)
    plain.load_state_dict(before, strict=True)
    untrained = predictions(plain, data)
    assert not torch.allclose(trained["forces"], untrained["forces"], rtol=1e-3)
    plain.load_state_dict(fast.state_dict(), strict=True)
    fast.load_state_dict(before, strict=True)
    assert_agree(predictions(plain, data), trained)
    assert_agree(predictions(fast, data), untrained)


def test_a_checkpoint_s_constants_are_followed():
    plain, fast = build(), stp.accelerate(build())
    state = {name: -value if name.endswith("U_matrix_2") else value for name, value in plain.state_dict().items()}
    state["radial_embedding.cutoff_fn.p"] = torch.tensor(3)
    for model in (plain, fast):
        model.load_state_dict(state)
        model.interactions[0].set_avg_num_neighbors(0.5)
    data = mace_batch(plain, crystal())
    assert set(stp.report(fast).replaced) >= BLOCKS
    assert_agree(predictions(fast, data), predictions(plain, data))


def test_a_float32_model_is_saved_moved_and_made_float64(device):
    plain, fast = build(dtype=torch.float32), stp.accelerate(build(dtype=torch.float32))
    data = mace_batch(plain, crystal())
    assert_agree(predictions(fast, data), predictions(plain, data), 1e-5)
    fast = pickle.loads(pickle.dumps(fast)).to(device).double()
    data = mace_batch(plain.to(device).double(), crystal())
    assert set(stp.report(fast).replaced) >= BLOCKS
    # Rounded to float32, MACE's coefficients are equivariant to no more than this.
    assert_agree(predictions(fast, data), predictions(plain, data), 1e-6)
    assert_agree(predictions(stp.restore(fast), data), predictions(plain, data))


def test_a_layer_that_is_exchanged_later_is_used():
    plain, fast = build(), stp.accelerate(build())
    for model in (plain, fast):
        model.interactions[1].linear = torch.nn.Sequential(model.interactions[1].linear, torch.nn.Tanh())
    data = mace_batch(plain, crystal())
    assert list(stp.report(fast).left) == ["interactions.1"]
    assert_agree(predictions(fast, data), predictions(plain, data))


def test_the_e3nn_that_mace_pins():
    site = Path(sys.prefix, "e3nn-0.4.4")
    if not site.exists():
        pytest.skip(f"needs {site}, which scripts/setup makes")
    script = """if True:
        import copy, mace, e3nn, stp, torch
        from tests import test_accelerate, test_mace
        assert e3nn.__version__ == "0.4.4"
        test_accelerate.test_results_and_derivatives_agree("cpu")
        test_accelerate.test_a_copy_is_accelerated_and_has_its_own_weights(copy.deepcopy, "cpu")
        test_mace.test_a_batch_of_cells_agrees_through_the_gradients_of_a_force_loss("residual", "cpu")
    """
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    root, variables = Path(__file__).parent.parent, os.environ | {"PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", script], cwd=root, env=variables, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
