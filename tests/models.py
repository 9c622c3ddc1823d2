"""Small models with random weights, structures to run them on, and ways to compare two models."""

import contextlib
import copy
import os
import warnings
from collections import Counter
from unittest import mock

import ase
import ase.build
import ase.data
import mace  # noqa: F401  (lets e3nn 0.4.4 load its constants, so it comes first)
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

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


@contextlib.contextmanager
def unscripted():
    """e3nn builds its modules without TorchScript, which takes far less time."""
    import e3nn

    before = e3nn.get_optimization_defaults()
    e3nn.set_optimization_defaults(jit_mode="eager")
    try:
        yield
    finally:
        e3nn.set_optimization_defaults(**before)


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


def pretrained_sevennet(name):
    """SevenNet "0" or "l3i5" from the package, or from the file in a variable such as STP_SEVENNET_L3I5."""
    from sevenn.util import load_checkpoint

    path = os.environ.get(f"STP_SEVENNET_{name.upper()}", f"7net-{name}")
    with default_dtype(torch.float32):
        return load_checkpoint(path).build_model().eval()


def sevennet_model(parallel=False, **options):
    """In float64, which SevenNet manages only if its one-hot vectors are cast."""
    from sevenn import _const, model_build, util
    from sevenn.nn.node_embedding import OnehotEmbedding

    settings = _const.DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | util.chemical_species_preprocess(symbols())
    settings |= {"cutoff": CUTOFF, "channel": 4, "lmax": 2, "is_parity": False, "num_convolution_layer": 3}
    settings |= {
        "weight_nn_hidden_neurons": [8, 8],
        "conv_denominator": [1.5, 2.0, 2.5],
        "train_denominator": True,
    }
    settings |= {"shift": [0.1, -0.2, 0.3], "scale": [1.3, 0.9, 1.1], "train_shift_scale": True}
    with default_dtype(torch.float64), unscripted():
        built = model_build.build_E3_equivariant_model(copy.deepcopy(settings | options), parallel)
    for model in built if parallel else [built]:
        for module in model.double():
            if isinstance(module, OnehotEmbedding):
                module.register_forward_hook(_to_float64)
    return built


def _to_float64(module, _, data):
    for key in filter(None, [module.key_output, module.key_additional_output]):
        data[key] = data[key].double()


def sevennet_batch(model, *structures, modality=None):
    """The input of a SevenNet model, which is told whether that is a batch. A call edits it."""
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import unlabeled_atoms_to_graph
    from torch_geometric.data import Batch

    graphs, weight = [], next(model.parameters())
    for atoms in structures:
        arrays = unlabeled_atoms_to_graph(atoms, model.cutoff)
        exact = {key: torch.tensor(arrays[key], dtype=weight.dtype) for key in ("edge_vec", "cell_volume")}
        graphs.append(AtomGraphData.from_numpy_dict(arrays).update(exact | {"data_modality": modality}))
    model.set_is_batch_data(len(graphs) > 1)
    return (Batch.from_data_list(graphs) if len(graphs) > 1 else graphs[0]).to(weight.device)


def nequip_model(builder, **options):
    """A model of NequIP's framework, which Allegro shares."""
    settings = {"seed": 1, "model_dtype": "float64", "r_max": CUTOFF, "type_names": symbols(), "avg_num_neighbors": 2.0}
    settings |= {"per_type_energy_scales": 1.3, "per_type_energy_shifts": 0.1}
    # NequIP asks for its global settings, which would outlast the test. Only these two matter.
    with default_dtype(torch.float64), unscripted(), mock.patch("nequip.utils.global_state._GLOBAL_STATE_INITIALIZED"):
        return builder(**settings | options)


def nequip_batch(model, *structures):
    from nequip import data

    with default_dtype(torch.float64):
        frames = [data.compute_neighborlist_(data.from_ase(atoms), CUTOFF) for atoms in structures]
    for frame in frames:
        frame["atom_types"] = torch.bucketize(frame["atomic_numbers"].flatten(), torch.tensor(ELEMENTS))
    return data.AtomicDataDict.to_(data.AtomicDataDict.batched_from_list(frames), next(model.parameters()).device)


def nequip_predictions(model, data):
    output = model(dict(data))
    return {name: output[name] for name in ("total_energy", "atomic_energy", "node_features", "forces", "stress")}


def symbols():
    return [ase.data.chemical_symbols[number] for number in ELEMENTS]


class Operations(TorchDispatchMode):
    """Lists the calls that compute something."""

    def __enter__(self):
        self.calls = []
        return super().__enter__()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        output = function(*arguments, **named or {})
        if not function.is_view and function.__name__ != "_unsafe_view.default":
            self.calls.append((function.__name__.split(".")[0], output))
        return output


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


def with_gradients(model, found):
    """The predictions, which must be far from zero, and the gradients of a loss on their forces."""
    assert found["forces"].norm() > 1e-2 and found["stress"].norm() > 1e-4
    return found | gradients(model, found["forces"].square().sum())


def assert_checkpoints_load_both_ways(plain, fast, predict):
    """The two models must start with different weights."""
    states = [copy.deepcopy(model.state_dict()) for model in (plain, fast)]
    before = [predict(model) for model in (plain, fast)]
    assert list(states[0]) == list(states[1])
    assert not torch.allclose(before[0]["forces"], before[1]["forces"], rtol=1e-2)
    plain.load_state_dict(states[1], strict=True)
    fast.load_state_dict(states[0], strict=True)
    assert_agree(predict(plain), before[1])
    assert_agree(predict(fast), before[0])


def operations_for_forces(model, predict):
    """How often each operation runs, which must not depend on whether the weights require gradients."""
    seen = []
    for variant in (model, copy.deepcopy(model).requires_grad_(False)):
        predict(variant)
        with Operations() as operations:
            predict(variant)
        seen.append([(name, len(output) if name == "run" else 1) for name, output in operations.calls])
    assert seen[0] == seen[1]
    return Counter(name for name, _ in seen[0])


def assert_traces(plain, fast, indices):
    """NequIP's tracer, which demands one graph for two sizes. The graph is then trained on a third."""
    from nequip.nn.compile import ListInputOutputStateDictWrapper
    from nequip.utils.fx import nequip_make_fx

    data, other = (nequip_batch(plain, crystal(cubic=True), *more) for more in ([crystal()], [crystal(1), crystal(2)]))
    expected = nequip_predictions(plain, other)
    fields, state = sorted(data.keys() & fast.model_input_fields), fast.model.state_dict(keep_vars=True)
    flat = ListInputOutputStateDictWrapper(copy.deepcopy(fast.model), fields, list(expected), list(state))
    with default_dtype(torch.float64):
        graph = nequip_make_fx(flat, data, fields, list(state.values()))
    assert graph.code.count("stp.prepare_index") == indices and "stp.run" in graph.code
    found = dict(zip(expected, graph(*[other[key] for key in fields], *state.values()), strict=True))
    assert_agree(with_gradients(fast, found), with_gradients(plain, expected))
