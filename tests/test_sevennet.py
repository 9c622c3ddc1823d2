"""Accelerated SevenNet models against the originals."""

import copy
import functools
import pickle

import ase.build
import pytest
import torch
from torch import nn

import stp
from stp.runtime.compiled import Compiled
from stp.runtime.models.replacement import replacement_of
from tests.models import (
    CUTOFF,
    assert_agree,
    assert_checkpoints_load_both_ways,
    crystal,
    lone_atom,
    operations_for_forces,
    pretrained_sevennet,
    sevennet_batch,
    sevennet_model,
    with_gradients,
)

XPLOR = {"cutoff_function": {"cutoff_function_name": "XPLOR", "cutoff_on": 2.0}}
MODAL = {"use_modality": True, "_number_of_modalities": 2, "_modal_map": {"one": 0, "two": 1}}
MODAL |= {"shift": [0.1, -0.2], "scale": [1.3, 0.9]} | {
    f"use_modal_{part}": True
    for part in ("node_embedding", "self_inter_intro", "self_inter_outro", "output_block", "wise_shift", "wise_scale")
}
VARIANTS = {
    "linear": {"self_connection_type": "linear"},
    "species": {"self_connection_type": "nequip", "is_parity": True, "lmax": 1, "use_bias_in_linear": True} | XPLOR,
    "modal": {"self_connection_type": "linear", "lmax": 1, "weight_nn_hidden_neurons": []} | MODAL,
}
OUTPUTS = {"energy": "inferred_total_energy", "forces": "inferred_force", "stress": "inferred_stress"}


def build(variant="linear", seed=1, **options):
    torch.manual_seed(seed)
    model = sevennet_model(**VARIANTS[variant] | options)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.uniform_(parameter)
    return model


@functools.cache
def _pair():
    plain = build().to("cuda" if torch.cuda.is_available() else "cpu")
    return plain, stp.accelerate(copy.deepcopy(plain))


def pair():
    """An original and an accelerated model."""
    return copy.deepcopy(_pair())


def predictions(model, *structures, modality="two"):
    return outputs(model(sevennet_batch(model, *structures or [crystal()], modality=modality)))


def outputs(data):
    return {name: data[key] for name, key in OUTPUTS.items()} | {key: data[key] for key in ("x", "atomic_energy")}


def assert_applied(model):
    report = stp.report(model)
    assert not report.left and "layers computed together" in report.replaced[""]
    assert {"force_output", "edge_embedding", "edge_embedding.cutoff_function"} < set(report.replaced)


@pytest.mark.parametrize(("name", "energy"), [("0", -42.943699), ("l3i5", -43.076969)])
def test_pretrained_models_keep_their_forces(name, energy, device):
    model, silicon = pretrained_sevennet(name).to(device), ase.build.bulk("Si", "diamond", a=5.43, cubic=True)
    silicon.rattle(0.05, seed=0)
    salt, mixed = ase.build.bulk("NaCl", "rocksalt", a=5.6, cubic=True), silicon.copy()
    salt.numbers[:3], mixed.numbers[:4] = [19, 9, 3], [6, 32, 31, 15]
    salt.rattle(0.15, seed=1)
    structures = salt, mixed, lone_atom()
    expected = [predictions(model, atoms) for atoms in structures]
    assert all(found["forces"].abs().max() > 0.3 for found in expected[:2])
    assert_applied(stp.accelerate(model))
    for atoms, reference in zip(structures, expected, strict=True):
        found = predictions(model, atoms)
        for key, tolerance in ("forces", 1e-5), ("stress", 1e-6), ("energy", 2e-5):
            torch.testing.assert_close(found[key], reference[key], rtol=0, atol=tolerance)
    assert predictions(model, silicon)["energy"].item() == pytest.approx(energy, abs=2e-5)

    names = operations_for_forces(model, predictions)
    assert names.total() < 260 and names["prepare_index"] == 2
    # The three inner layers have one shape, and different weights and denominators.
    programs = [
        [part.text for part in layer.modules() if isinstance(part, Compiled)]
        for layer in replacement_of(model).layers.layers[1:4]
    ]
    assert programs[0] and programs[0] == programs[1] == programs[2]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_batch_of_cells_agrees_through_the_gradients_of_a_force_loss(variant, device):
    model, structures = build(variant).to(device), (crystal(), lone_atom(), crystal(1, cubic=True))
    expected, alone = with_gradients(model, predictions(model, *structures)), predictions(model, modality="one")
    with torch.no_grad():
        assert_applied(stp.accelerate(model))
    assert_agree(with_gradients(model, predictions(model, *structures)), expected)
    assert_agree(predictions(model, modality="one"), alone)


def test_generated_kernels_agree(device):
    model, atoms = build("species", num_convolution_layer=2).to(device), crystal()[:3]
    expected = predictions(model, atoms)
    assert expected["forces"].norm() > 1e-3
    assert_applied(stp.accelerate(model, backend="triton"))
    assert_agree(predictions(model, atoms), expected)


def test_a_lone_atom_and_a_molecule_without_a_cell():
    plain, fast = pair()
    for model in (plain, fast):
        model.force_output.use_atomic_virial = True
    for atoms in (lone_atom(), ase.build.molecule("H2O")):
        expected, found = (model(sevennet_batch(model, atoms)) for model in (plain, fast))
        assert_agree(
            *(outputs(data) | {"virial": data[plain.force_output.key_atomic_virial]} for data in (found, expected))
        )
    assert expected["inferred_stress"].norm() > 1


@pytest.mark.parametrize("cutoff", [{}, XPLOR], ids=["polynomial", "XPLOR"])
def test_long_self_edges_change_nothing(cutoff, device):
    model = build(num_convolution_layer=2, lmax=1, **cutoff).to(device)
    expected, data = predictions(model), sevennet_batch(model, crystal())
    data["edge_index"] = nn.functional.pad(data["edge_index"], (0, 5))
    data["edge_vec"] = torch.cat([data["edge_vec"], data["edge_vec"].new_tensor([[2 * CUTOFF, 0, 0]] * 5)])
    assert_agree(outputs(stp.accelerate(model)(data)), expected)


def test_the_forward_reads_no_value():
    """Meta tensors have none."""
    fast = pair()[1].to("meta")
    data = sevennet_batch(fast, crystal())
    assert outputs(fast(data))["forces"].shape == (4, 3)


def test_checkpoints_load_both_ways():
    plain, fast = pair()
    plain.load_state_dict(build(seed=2).state_dict())
    assert_checkpoints_load_both_ways(plain, fast, predictions)
    assert_applied(fast)


def test_a_checkpoint_s_coefficients_are_followed():
    plain, fast = pair()
    state = {name: -value if name.endswith("_w3j_1_1_2") else value for name, value in plain.state_dict().items()}
    before = predictions(plain)
    for model in (plain, fast):
        model.load_state_dict(state)
    assert not torch.allclose(predictions(plain)["forces"], before["forces"])
    assert_applied(fast)
    assert_agree(predictions(fast), predictions(plain))


def test_a_pickled_model_is_accelerated_until_it_is_restored():
    plain, fast = pair()
    fast = pickle.loads(pickle.dumps(fast))
    assert_applied(fast)
    assert_agree(predictions(fast), predictions(plain))
    assert not stp.report(stp.restore(fast)).replaced


def test_a_hook_between_the_layers_sees_the_original_features():
    seen = []
    for model in pair():
        model.get_submodule("1_convolution").register_forward_hook(lambda _, __, data: seen.append({"x": data["x"]}))
        seen.append(predictions(model))
    assert_agree(seen[2], seen[0])
    assert_agree(seen[3], seen[1])
    assert list(stp.report(model).left) == [""] and "1_convolution" in stp.report(model).replaced


def test_modules_may_be_added_around_the_layers_and_taken_from_among_them():
    plain, fast = pair()
    fast.prepand_module("first", nn.Identity())
    assert_applied(fast)
    assert_agree(predictions(fast), predictions(plain))
    for model in (plain, fast):
        model.delete_module_by_key("1_self_interaction_1")
    assert list(stp.report(fast).left) == [""]
    assert_agree(predictions(fast), predictions(plain))


def test_the_convolutions_of_a_parallel_model_are_left_with_a_reason(device):
    torch.manual_seed(1)
    part = sevennet_model(parallel=True, num_convolution_layer=2, lmax=1)[0].to(device)

    def features():
        data = sevennet_batch(part, crystal())
        types = torch.arange(4, device=device) % 3
        data.update({"x": types[:3], "x_ghost": types[3:], "nlocal": torch.tensor([3])})
        return {"x": part(data)["x"]}

    expected, left = features(), stp.report(stp.accelerate(part)).left
    assert set(left) == {"", "0_convolution"} and all("parallel model" in reason for reason in left.values())
    assert expected["x"].norm() > 0.1
    assert_agree(features(), expected)
