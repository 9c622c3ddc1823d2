"""Accelerated NequIP models against the originals, and all that Allegro's share with them."""

import copy
import types

import pytest
import torch

import stp
from tests import test_allegro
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

VARIANTS = {
    "parity": {},
    "unequal": {
        "l_max": 2,
        "parity": False,
        "num_features": [4, 3, 2],
        "radial_mlp_depth": 2,
        "avg_num_neighbors": {"H": 1.5, "O": 2.0, "Si": 3.0},
        "convnet_resnet": True,
        "num_layers": 4,
    },
    "bare": {"radial_mlp_depth": 0, "convnet_sc": False, "convnet_nonlinearity_type": "norm", "num_layers": 2},
}


def build(**options):
    from nequip.model import NequIPGNNModel

    return nequip_model(NequIPGNNModel, **{"num_layers": 3, "num_features": 4, "radial_mlp_width": 8} | options)


PREPARED_INDICES = {build: 2, test_allegro.build: 1}


@pytest.fixture(scope="module", params=PREPARED_INDICES, ids=["NequIP", "Allegro"])
def builder(request):
    return request.param


@pytest.fixture(scope="module")
def pair(builder):
    plain = builder().to("cuda" if torch.cuda.is_available() else "cpu")
    return plain, stp.accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_batch_of_cells_agrees_through_the_gradients_of_a_force_loss(variant, device):
    model = build(**VARIANTS[variant]).to(device)
    data = nequip_batch(model, crystal(), lone_atom(), crystal(1, cubic=True))
    expected = with_gradients(model, nequip_predictions(model, data))
    report = stp.report(stp.accelerate(model))
    layers = {name for name, _ in model.named_modules() if name.endswith("_convnet")}
    assert layers and all("fused convolution" in report.replaced[f"{name}.conv"] for name in layers)
    assert set(report.left) == layers - set(report.replaced) == (layers if variant == "bare" else set())
    assert_agree(with_gradients(model, nequip_predictions(model, data)), expected)


def test_generated_kernels_agree(builder, device):
    model = builder(num_layers=2).to(device)
    data = nequip_batch(model, crystal()[:3])
    expected = nequip_predictions(model, data)
    assert expected["forces"].norm() > 1e-3
    assert_agree(nequip_predictions(stp.accelerate(model, backend="triton"), data), expected)


def test_a_lone_atom(pair):
    data = nequip_batch(pair[0], lone_atom())
    assert data["edge_index"].shape == (2, 0)
    assert_agree(nequip_predictions(pair[1], data), nequip_predictions(pair[0], data))


def test_checkpoints_load_both_ways(builder, pair, device):
    data = nequip_batch(pair[0], crystal())
    plain, fast = builder(seed=2).to(device), copy.deepcopy(pair[1])
    assert_checkpoints_load_both_ways(plain, fast, lambda model: nequip_predictions(model, data))


def test_forces_prepare_each_index_once_and_no_gradient_of_a_weight(builder, pair):
    data, fast = nequip_batch(pair[0], crystal()), copy.deepcopy(pair[1]).eval()
    names = operations_for_forces(fast, lambda model: nequip_predictions(model, data))
    assert names["prepare_index"] == PREPARED_INDICES[builder]


@pytest.mark.parametrize("builder", [build], ids=["NequIP"], indirect=True)
def test_a_layer_cuts_off_the_ghost_atoms_of_lammps(pair):
    layers = [model.model.func.layer0_convnet for model in pair]
    data = pair[0](nequip_batch(pair[0], crystal()))
    data |= {"node_features": data["node_attrs"], "lmp_mliap_data": types.SimpleNamespace(nlocal=3)}
    expected, found = ({"x": layer(dict(data))["node_features"]} for layer in layers)
    assert len(expected["x"]) == 3
    assert_agree(found, expected)


def test_nequip_traces_it_for_training(builder, pair):
    assert_traces(*pair, indices=PREPARED_INDICES[builder])
