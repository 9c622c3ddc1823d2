"""Accelerated Allegro models against the originals. What they share with NequIP is in `test_nequip.py`."""

import pytest

import stp
from tests.models import (
    assert_agree,
    assert_checkpoints_load_both_ways,
    crystal,
    lone_atom,
    nequip_batch,
    nequip_model,
    nequip_predictions,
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


def test_a_checkpoint_s_coefficients_are_followed(device):
    plain, fast = build(seed=2).to(device), stp.accelerate(build().to(device))
    data = nequip_batch(plain, crystal())
    plain.get_submodule(f"{LAYERS}.tps.0").w3j[1].neg_()
    assert_checkpoints_load_both_ways(plain, fast, lambda model: nequip_predictions(model, data))
    assert LAYERS in stp.report(fast).replaced
