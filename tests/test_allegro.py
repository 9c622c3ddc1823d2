"""Accelerated Allegro models against the originals."""

import copy

import pytest
import torch

import stp
from tests.models import (
    assert_agree,
    assert_checkpoints_load_both_ways,
    assert_traces,
    crystal,
    lone_atom,
    nequip_batch,
    nequip_model,
    nequip_predictions,
    operations_for_forces,
    with_gradients,
)

LAYERS = "model.func.allegro"
VARIANTS = {
    "parity": {"l_max": 2, "num_layers": 3, "avg_num_neighbors": {"H": 1.5, "O": 2.0, "Si": 3.0}},
    "uncoupled": {"parity": False, "tp_path_channel_coupling": False, "weight_individual_irreps": False},
    "one path": {"l_max": 0, "num_layers": 1},
}


def build(**options):
    from allegro.model import AllegroModel

    widths = dict.fromkeys([f"{part}_mlp_hidden_layers_width" for part in ("scalar_embed", "allegro", "readout")], 8)
    embedding = {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed", "num_bessels": 4}
    settings = {"l_max": 1, "num_scalar_features": 8, "num_tensor_features": 3, "radial_chemical_embed": embedding}
    return nequip_model(AllegroModel, **widths | settings | options)


@pytest.fixture(scope="module")
def pair():
    plain = build().to("cuda" if torch.cuda.is_available() else "cpu")
    return plain, stp.accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_batch_of_cells_agrees_through_the_gradients_of_a_force_loss(variant, device):
    model = build(**VARIANTS[variant]).to(device)
    data = nequip_batch(model, crystal(), lone_atom(), crystal(1, cubic=True))
    expected = with_gradients(model, nequip_predictions(model, data))
    report = stp.report(stp.accelerate(model))
    assert LAYERS in report.replaced and set(report.left.values()) <= {"it is one product already"}
    assert_agree(with_gradients(model, nequip_predictions(model, data)), expected)

    # With a hook inside the layers, each product is computed by itself.
    model.get_submodule(f"{LAYERS}.latents.0").register_forward_hook(lambda *_: None)
    assert LAYERS in stp.report(model).left and f"{LAYERS}.tps.0" in stp.report(model).replaced
    assert_agree(with_gradients(model, nequip_predictions(model, data)), expected)


def test_generated_kernels_agree(device):
    model = build().to(device)
    data = nequip_batch(model, crystal()[:3])
    expected = nequip_predictions(model, data)
    assert expected["forces"].norm() > 1e-3
    assert_agree(nequip_predictions(stp.accelerate(model, backend="triton"), data), expected)


def test_a_lone_atom(pair):
    data = nequip_batch(pair[0], lone_atom())
    assert data["edge_index"].shape == (2, 0)
    assert_agree(nequip_predictions(pair[1], data), nequip_predictions(pair[0], data))


def test_checkpoints_load_both_ways_with_their_coefficients(pair, device):
    data = nequip_batch(pair[0], crystal())
    plain, fast = build(seed=2).to(device), copy.deepcopy(pair[1])
    plain.get_submodule(f"{LAYERS}.tps.0").w3j[1].neg_()
    assert_checkpoints_load_both_ways(plain, fast, lambda model: nequip_predictions(model, data))
    assert LAYERS in stp.report(fast).replaced


def test_forces_prepare_one_index_and_no_gradient_of_a_weight(pair):
    data, fast = nequip_batch(pair[0], crystal()), copy.deepcopy(pair[1]).eval()
    assert operations_for_forces(fast, lambda model: nequip_predictions(model, data))["prepare_index"] == 1


def test_nequip_traces_it_for_training(pair):
    assert_traces(*pair, indices=1)
