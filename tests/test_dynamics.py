"""stp.Calculator against the models' own calculators. On a GPU these replay graphs."""

import copy
import functools
import subprocess
import sys
from collections import Counter
from unittest import mock

import ase
import numpy as np
import pytest
import torch
from ase import units
from ase.calculators.calculator import PropertyNotImplementedError
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stp
from stp.runtime.dynamics import step as steps
from stp.runtime.dynamics.neighbours import Neighbours, lattice
from stp.runtime.models.pieces import Constant
from stp.runtime.models.replacement import replacement_of
from tests.models import CUTOFF, Operations, crystal, default_dtype, lone_atom, mace_model, unscripted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
SMALL = {"max_ell": 1, "correlation": 2}


def sevennet_config(symbols=("H", "O", "Si"), **options):
    """In float32, which is all that SevenNet's calculator takes."""
    from sevenn import __version__, _const, util

    config = _const.DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | util.chemical_species_preprocess(list(symbols))
    config |= {"cutoff": CUTOFF, "channel": 4, "num_convolution_layer": 2, "weight_nn_hidden_neurons": [8]}
    config |= {"conv_denominator": 1.0, "shift": [0.1, -0.2, 0.3], "scale": 1.3, "is_parity": False}
    return config | {"version": __version__} | options


def sevennet(**options):
    from sevenn.model_build import build_E3_equivariant_model

    return build_E3_equivariant_model(sevennet_config(**options))


# Each has its own way of not vanishing beyond the cutoff: an envelope that grows, biases, or the range of ZBL.
MODELS = {
    "mace": lambda: mace_model(**SMALL),
    "mace-heads": lambda: mace_model(
        "RealAgnosticDensity",
        "RealAgnosticResidualNonLinear",
        **SMALL,
        r_max=2.2,
        pair_repulsion=True,
        distance_transform="Agnesi",
        heads=["first", "second", "third"],
        atomic_energies=np.arange(9.0).reshape(3, 3),
        atomic_inter_scale=[1.0, 2.0, 3.0],
        atomic_inter_shift=[0.1, 0.2, 0.3],
    ),
    "sevennet": lambda: sevennet(use_bias_in_linear=True),
    "sevennet-modal": lambda: sevennet(
        cutoff_function={"cutoff_function_name": "XPLOR", "cutoff_on": 2.5},
        use_modality=True,
        _modal_map={"first": 0, "second": 1},
        _number_of_modalities=2,
        use_modal_self_inter_intro=True,
        use_modal_output_block=True,
        use_modal_wise_shift=True,
        use_modal_wise_scale=False,
        shift={"first": 0.1, "second": -0.4},
    ),
}
HEADS = {"mace-heads": "second", "sevennet-modal": "second"}


@functools.cache
def built(name):
    """The original's own calculator on the CPU, and an accelerated copy."""
    from mace.calculators import MACECalculator
    from sevenn.calculator import SevenNetCalculator

    torch.manual_seed(0)
    with unscripted():
        original = MODELS[name]()
        model = stp.accelerate(copy.deepcopy(original))
    if name.startswith("mace"):
        return MACECalculator(models=[original], head=HEADS.get(name)), model
    return SevenNetCalculator(original, "model_instance", "cpu", modal=HEADS.get(name)), model


def calculators(name, device, **options):
    theirs, model = built(name)
    return stp.Calculator(model.to(device), head=HEADS.get(name), **options), theirs


def assert_same(ours, theirs, atoms, properties=("energy", "energies", "forces", "stress"), moving=True):
    tolerance = 1e-10 if next(ours.model.parameters()).dtype == torch.float64 else 3e-5
    for name in properties:
        found, expected = ours.get_property(name, atoms), theirs.get_property(name, atoms)
        size = np.abs(expected).max()
        assert size > 1e-6 or not moving, name
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * size, err_msg=name)


def strained(atoms, strain):
    atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_trajectory_with_searches_overflows_and_changes_of_cell(name, device):
    ours, theirs = calculators(name, device, skin=0.6)
    atoms, random = crystal(cubic=True).repeat((2, 1, 1)), np.random.default_rng(0)

    def check():
        assert_same(ours, theirs, atoms)
        return ours.searches, ours.captures

    assert check() == (1, 1)
    atoms.positions += random.uniform(-0.03, 0.03, (len(atoms), 3))
    assert check() == (1, 1)
    atoms.positions += random.integers(-2, 3, (len(atoms), 3)) @ atoms.cell
    strained(atoms, random.uniform(0, 0.01, (3, 3)))
    assert check() == (1, 1)
    atoms.positions[3] += 0.25
    assert check() == (2, 1)
    for _ in range(4):
        strained(atoms, -0.09 * np.eye(3))
        searches, captures = check()
    assert searches > 2 and captures > 1
    strained(atoms, 0.4 * np.eye(3))
    assert check() == (searches, captures)
    atoms.numbers = np.roll(atoms.numbers, 1)
    assert check()[1] == captures + 1
    del atoms[0]
    assert check()[1] == captures + 2


@pytest.mark.parametrize(("dtype", "usual"), [(torch.float64, torch.float32), (torch.float32, torch.float64)])
def test_torch_s_default_dtype_is_neither_used_nor_changed(dtype, usual, device):
    theirs, model = built("mace-heads")
    ours, seen = stp.Calculator(copy.deepcopy(model).to(device, dtype), head="second"), set()
    ours.model.readouts[0].register_forward_hook(lambda *_: seen.add(torch.get_default_dtype()))
    atoms = crystal()
    strained(atoms, -0.2 * np.eye(3))  # into the range of ZBL
    with default_dtype(usual):
        ours.calculate(atoms)
    assert seen == {usual}
    assert_same(ours, theirs, atoms)


def test_sevennet_s_layers_are_computed_together_on_one_graph():
    ours, _ = calculators("sevennet", "cpu")
    ours.calculate(crystal())
    convolution = type(replacement_of(ours.model._modules["0_convolution"]))
    with mock.patch.object(convolution, "forward") as alone, Operations() as operations:
        ours.step.compute()
    assert not alone.called
    assert [name for name, _ in operations.calls].count("prepare_index") == 3  # senders, receivers and species


def test_edges_can_outgrow_the_step_between_two_searches(device):
    ours, theirs = calculators("mace", device, skin=2.0)
    atoms = crystal(cubic=True).repeat((2, 1, 1))
    assert_same(ours, theirs, atoms)
    strained(atoms, -0.15 * np.eye(3))
    assert_same(ours, theirs, atoms)
    assert (ours.searches, ours.captures) == (1, 2)


@pytest.mark.parametrize("name", MODELS)
def test_padding_and_skin_change_nothing(name, device, monkeypatch):
    atoms = crystal(cubic=True)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "_padded", lambda count, _: count)
        bare, _ = calculators(name, device, skin=0)
        bare.calculate(atoms)
    assert bare.step.edges == bare.step.room == len(neighbor_list("i", atoms, bare.potential.cutoff))
    monkeypatch.setattr(steps, "_padded", lambda count, _: count + 1000)
    assert_same(calculators(name, device, skin=2.5)[0], bare, atoms)


@pytest.mark.parametrize("name", ["mace", "sevennet"])
def test_unusual_structures(name, device):
    ours, theirs = calculators(name, device)
    tiny = ase.Atoms("OH", [[0, 0, 0], [0.7, 0.6, 0.5]], cell=[[1.9, 0, 0], [1.2, 1.8, 0], [0.1, 0.3, -2.1]], pbc=True)
    assert_same(ours, theirs, tiny)
    atoms = crystal(cubic=True)
    for pbc in ([True, True, True], [True, False, True], [False, False, False]):
        atoms.pbc = pbc
        assert_same(ours, theirs, atoms, ["energy", "forces"])
    molecule = ase.Atoms(atoms.numbers, atoms.positions)
    assert_same(ours, theirs, molecule, ["energy", "forces"])
    with pytest.raises(PropertyNotImplementedError):
        ours.get_stress(molecule)
    assert_same(ours, theirs, lone_atom(), moving=False)
    assert ours.get_potential_energy(ase.Atoms()) == 0


@pytest.mark.parametrize("seed", range(8))
def test_a_list_is_kept_only_while_it_is_complete(seed):
    random, skin = np.random.default_rng(seed), 0.8
    cell = np.diag(random.uniform(2, 8, 3)) + random.uniform(-0.9, 0.9, (3, 3))
    atoms = ase.Atoms("H6", random.uniform(-2, 6, (6, 3)), cell=cell, pbc=[seed & 1, seed & 2, seed & 4])
    atoms.cell[~atoms.pbc] *= random.integers(2)
    listed, searches = None, 0
    for _ in range(25):
        atoms.positions += random.normal(0, 0.05, (6, 3)) + random.integers(-1, 2, (6, 3)) * atoms.pbc @ atoms.cell[:]
        strain = np.eye(3) + random.normal(-0.004 * np.eye(3), 0.01)
        atoms.cell, atoms.positions = atoms.cell[:] @ strain, atoms.positions @ strain
        cell = lattice(atoms)
        if listed is None or (positions := listed.follow(atoms.positions, cell, atoms.pbc)) is None:
            listed, positions = Neighbours(atoms.positions, cell, atoms.pbc, 5.0, skin), atoms.positions
            searches += 1
        first, second = positions[listed.pairs]
        lengths, expected = (
            np.linalg.norm(second - first + listed.shifts @ cell, axis=1),
            neighbor_list("d", atoms, 5.0),
        )
        assert len(expected)
        np.testing.assert_allclose(np.sort(lengths[lengths < 5]), np.sort(expected))
    assert 1 < searches < 20


@pytest.mark.parametrize("name", ["mace", "sevennet"])
def test_energy_drifts_no_more_than_the_original_s(name, device):
    def energies(calculator):
        atoms = crystal(cubic=True)
        atoms.set_masses([30] * len(atoms))
        atoms.set_velocities(np.random.default_rng(0).normal(0, 0.06, (len(atoms), 3)))
        atoms.calc = calculator
        run = VelocityVerlet(atoms, units.fs).irun(40)
        return np.array([(atoms.get_total_energy(), atoms.get_potential_energy()) for _ in run]).T

    ours, theirs = calculators(name, device, skin=0.3)
    (found, _), (expected, potential) = energies(ours), energies(theirs)
    assert ours.searches > 2
    assert np.ptp(potential) > 30 * np.ptp(expected)
    assert np.ptp(found) <= 1.02 * np.ptp(expected) + 2e-6


class Obstacles(TorchDispatchMode):
    """Counts what a CUDA graph cannot hold. stp's own op is opaque here, and tests/test_gpu.py captures it."""

    def __init__(self):
        super().__init__()
        self.found, self.calls = Counter(), 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result, name = function(*arguments, **named or {}), function.__name__.split(".")[0]
        given, made = ([x for x in tree_leaves(part) if isinstance(x, torch.Tensor)] for part in (arguments, result))
        indexes = name.startswith(("index", "_index"))
        tags = {torch.Tag.data_dependent_output, *([] if indexes else [torch.Tag.dynamic_output_shape])}
        waits = tags & set(function.tags) or (indexes and any(x.dtype == torch.bool for x in given))
        solves = "linalg" in name and "norm" not in name
        if waits or solves or name == "lift_fresh" or len({x.device for x in given + made}) > 1:
            self.found[name] += 1
        self.calls += 1
        return result


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize("name", MODELS)
def test_nothing_in_a_step_would_break_a_capture(name, place, monkeypatch):
    """On the meta device, whatever comes from the host shows as a second device."""
    ours, _ = calculators(name, "cpu")
    ours.calculate(crystal())
    step = ours.step
    if place == "meta":
        potential = copy.copy(ours.potential)
        potential.model = copy.deepcopy(ours.model).to(place)
        step = steps.Step(potential, [0, 1, 2, 0], step.neighbours, 10)
        # Real devices get these in the first call, and keep them.
        monkeypatch.setattr(Constant, "like", lambda self, other: other.new_empty(self.values.shape))
    else:  # only on a CPU does it look at the values
        monkeypatch.setattr(torch.nn.functional, "one_hot", lambda x, n: (x[..., None] == torch.arange(n)).long())
    with Obstacles() as obstacles:
        step.compute()
    assert obstacles.calls > 100 and not obstacles.found


def test_the_search_for_obstacles_finds_them():
    x, far = torch.eye(3), torch.eye(3, device="meta")
    for fault in (
        lambda: float(x[0, 0]),
        lambda: x[x > 0],
        lambda: x.nonzero(),
        lambda: torch.linalg.det(x),
        lambda: torch.tensor([1.0]),
        lambda: x.clone().__setitem__((torch.arange(2), torch.arange(2)), 1),
        lambda: far + x.to(far),
    ):
        with Obstacles() as obstacles:
            fault()
        assert obstacles.found


def test_it_follows_the_model_and_leaves_it_alone(device):
    theirs, accelerated = built("mace")
    model, atoms = stp.restore(copy.deepcopy(accelerated)).to(device), crystal()
    ours = stp.Calculator(model)
    with torch.inference_mode():
        ours.calculate(atoms)
    assert_same(ours, theirs, atoms)
    assert stp.report(model).replaced and model.training
    assert all(x.requires_grad and x.grad is None for x in model.parameters() if x.numel())
    assert_same(copy.deepcopy(ours), theirs, atoms)
    forces = ours.get_forces(atoms)
    with torch.no_grad():
        model.readouts[0].linear.weight.mul_(2)
        model.readouts[1].linear_2.weight.mul_(2)
    ours.calculate(atoms)
    np.testing.assert_allclose(ours.get_forces(atoms), 2 * forces, rtol=1e-9)
    assert ours.captures == 1
    model.float()
    ours.calculate(atoms)
    np.testing.assert_allclose(ours.get_forces(atoms), 2 * forces, atol=1e-4 * np.abs(forces).max())


def test_what_a_graph_would_not_see_makes_a_new_step(device):
    model, atoms = copy.deepcopy(built("mace")[1]).to(device), crystal()
    ours, linear = stp.Calculator(model), model.readouts[0].linear
    edits = [
        lambda: setattr(linear, "weight", torch.nn.Parameter(2 * linear.weight.detach())),
        lambda: setattr(model.scale_shift, "scale", 2 * model.scale_shift.scale),
        lambda: setattr(model.interactions[0], "avg_num_neighbors", torch.tensor(0.5).to(linear.weight)),
        lambda: model.load_state_dict({"radial_embedding.cutoff_fn.p": torch.tensor(3)}, strict=False),
    ]
    for captures, edit in enumerate(edits, 2):
        before = ours.get_forces(atoms)
        edit()
        ours.calculate(atoms)
        assert ours.captures == captures and not np.allclose(ours.get_forces(atoms), before)


def test_bad_input_is_refused_and_loses_nothing(device):
    ours, theirs = calculators("mace", device)
    atoms = crystal()
    unknown, lost, flat = atoms.copy(), atoms.copy(), atoms.copy()
    unknown.numbers[0], lost.positions[2, 1], flat.cell[2] = 26, np.nan, 0
    for bad, message in [(unknown, "Fe, but the model knows H, O, Si"), (lost, "atom 2"), (flat, "independent")]:
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                ours.get_forces(bad)
        assert_same(ours, theirs, atoms)
    with pytest.raises(TypeError, match="but is Linear"):
        stp.Calculator(torch.nn.Linear(1, 1))
    for skin in (-1, np.nan, "1"):
        with pytest.raises(ValueError, match="skin must be"):
            stp.Calculator(ours.model, skin=skin)
    for name, head in [("mace", "other"), ("mace-heads", None), ("sevennet", "first"), ("sevennet-modal", None)]:
        with pytest.raises(ValueError, match="head must be"):
            stp.Calculator(built(name)[1], head=head)
    assert stp.Calculator(built("mace-heads")[1], head=" Third").potential.head == 2


def test_ase_is_needed_only_for_the_calculator():
    code = "import sys; sys.modules['ase'] = sys.modules['vesin'] = None; from stp import *"
    subprocess.run([sys.executable, "-c", code], check=True)
