"""Small models with random weights, structures to run them on, and ways to compare two models."""

import contextlib
import warnings

import ase
import ase.build
import mace  # noqa: F401  (lets e3nn 0.4.4 load its constants, so it comes first)
import numpy as np
import torch

ELEMENTS = [1, 8, 14]
CUTOFF = 3.0


@contextlib.contextmanager
def default_dtype(dtype):
    """Models take the precision of their constants from torch's default."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript's remarks on e3nn
            yield
    finally:
        torch.set_default_dtype(before)


def crystal(seed=0, cubic=False, repeat=1):
    """A rattled cell with all the elements: 4 atoms, or 8 if cubic, times `repeat` cubed."""
    atoms = ase.build.bulk("Si", "diamond", a=4.6, cubic=cubic).repeat((1 if cubic else 2, 1, 1)).repeat(repeat)
    atoms.numbers = np.random.default_rng(seed).permutation(np.resize(ELEMENTS, len(atoms)))
    atoms.rattle(0.15, seed=seed)
    return atoms


def lone_atom():
    return ase.Atoms("O", cell=[20, 20, 20], pbc=True)


def mace_model(first="RealAgnosticResidual", rest="RealAgnosticResidual", dtype=torch.float64, **options):
    """With one neighbour on average, so that the cubic terms matter."""
    from e3nn import o3
    from mace import modules

    settings = {
        "r_max": CUTOFF,
        "num_bessel": 4,
        "num_polynomial_cutoff": 5,
        "max_ell": 2,
        "interaction_cls_first": modules.interaction_classes[f"{first}InteractionBlock"],
        "interaction_cls": modules.interaction_classes[f"{rest}InteractionBlock"],
        "num_interactions": 2,
        "num_elements": len(ELEMENTS),
        "hidden_irreps": "4x0e+4x1o",
        "MLP_irreps": o3.Irreps("4x0e"),
        "atomic_energies": np.array([0.1, -0.2, 0.3]),
        "avg_num_neighbors": 1.0,
        "atomic_numbers": ELEMENTS,
        "correlation": 3,
        "gate": torch.nn.functional.silu,
        "radial_MLP": [8, 8],
        "atomic_inter_scale": 1.3,
        "atomic_inter_shift": 0.1,
        "use_reduced_cg": False,
    } | options
    with default_dtype(dtype):
        return modules.ScaleShiftMACE(**settings | {"hidden_irreps": o3.Irreps(settings["hidden_irreps"])})


def mace_batch(model, *structures):
    """The input of a MACE model, in its dtype and on its device. A call edits it, so pass a copy."""
    from mace import data, tools

    table = tools.AtomicNumberTable(model.atomic_numbers.tolist())
    with default_dtype(model.r_max.dtype):
        graphs = [
            data.AtomicData.from_config(data.config_from_atoms(atoms), z_table=table, cutoff=float(model.r_max))
            for atoms in structures
        ]
    return tools.torch_geometric.Batch.from_data_list(graphs).to(model.r_max.device).to_dict()


def assert_agree(found, expected, tolerance=1e-10):
    """Each tensor of two dicts, by the norm of the difference over the norm of the expected one."""
    assert list(found) == list(expected)
    for name, reference in expected.items():
        assert found[name].shape == reference.shape, name
        error, size = (found[name] - reference).norm().item(), reference.norm().item()
        assert error <= tolerance * size, f"{name}: {error:.1e} of {size:.1e}"


def gradients(model, loss):
    """The gradient of each parameter that the loss reaches."""
    wanted = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    found = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(wanted, found, strict=True))
