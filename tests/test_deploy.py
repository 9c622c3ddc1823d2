"""Exported programs, and AOTInductor packages that run without stp."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import cpp_extension

import stp
from stp.derivatives import vjp
from stp.interpret import interpret
from stp.ir import SHARED, Indexed
from stp.passes import normalize
from stp.runtime.deploy_aten import AtenRunner
from tests.force_field import SPECIES, ForceField, dynamic_shapes, system
from tests.programs import random_call, random_matrix_program, random_program

ROOT = Path(__file__).parent.parent
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the package itself is tested")

WITHOUT_STP = """
import sys
sys.modules["stp"] = None  # importing it now fails
import torch, torch._inductor.codecache
model = torch._inductor.aoti_load_package(sys.argv[1])
torch.save([model(*arguments) for arguments in torch.load(sys.argv[2])], sys.argv[3])
"""


def agree(found, expected):
    assert expected[0].abs().max() > 1e-3
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4 * max(1e-6, theirs.abs().max().item()))


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def by_aten(program, inputs, sizes, indices):
    runner = AtenRunner(program, torch.device("cpu"), torch.float64)
    return runner(inputs, [*map(torch.tensor, indices)], sizes)


def check_by_aten(program, seed):
    inputs, sizes, indices = random_call(program, seed)
    expected = interpret(program, inputs, sizes, indices)
    assert max(np.abs(y).max(initial=0) for y in expected) > 1e-3
    for ours, theirs in zip(by_aten(program, [*map(torch.tensor, inputs)], sizes, indices), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)


def with_gradients(program):
    return program, vjp(program, range(len(program.inputs)), range(len(program.outputs)))


@pytest.mark.parametrize("seed", range(30))
def test_any_program_as_aten_ops(seed):
    check_by_aten(normalize(random_program(seed)), seed)
    for program in with_gradients(normalize(random_matrix_program(seed, [SHARED, Indexed(0)][seed % 3 == 0]))):
        check_by_aten(program, seed)


@pytest.mark.parametrize("normalized", [False, True])
def test_features_as_aten_ops(normalized):
    for program in with_gradients(stp.SphericalHarmonics([0, 1, 2, 5], normalized).compiled._routine.program):
        check_by_aten(program, 0)
        inputs, sizes, indices = random_call(program, 0)
        inputs[0][0] = 0
        found = by_aten(program, [*map(torch.tensor, inputs)], sizes, indices)
        np.testing.assert_allclose(found[0], interpret(program, inputs, sizes, indices)[0], atol=1e-9)


def test_many_terms_become_few_ops():
    program = stp.SymmetricContraction("2x0e+2x1o+2x2e+2x3o", "2x0e+2x1o", 3, 2).compiled._routine.program
    program = with_gradients(program)[1]
    inputs, sizes, indices = random_call(program, 0)
    graph = make_fx(lambda *xs: by_aten(program, xs, sizes, indices))(*map(torch.tensor, inputs))
    assert sum(len(term.coefficients) for term in program.terms) > 1500
    assert len(graph.graph.nodes) < 500
    check_by_aten(program, 0)


@pytest.fixture(scope="module")
def exported():
    """From an example in which atoms, edges, species and coordinates all number three."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = (ForceField(16, 16) if device == "cuda" else ForceField()).to(device)
    return model, stp.export(model, system(3, 3, device), dynamic_shapes())


@pytest.fixture(scope="module")
def package(exported, tmp_path_factory):
    path = tmp_path_factory.mktemp("package") / "model.pt2"
    return torch._inductor.aoti_compile_and_package(exported[1], package_path=str(path))


def test_an_exported_program_is_saved_with_its_forces(exported, device):
    model, program = exported
    assert {torch.ops.stp.run.default, torch.ops.stp.prepare_index.default} <= {n.target for n in program.graph.nodes}
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(file).module()
    for atoms, edges in (9, 40), (2, 2):
        arguments = system(atoms, edges, device)
        agree(loaded(*arguments), model(*arguments))


def test_export_needs_a_tuple():
    with pytest.raises(TypeError, match=r"args must be a tuple.*Tensor"):
        stp.export(torch.sin, torch.ones(3))


def test_a_package_runs_at_any_size_without_stp(exported, package, device, tmp_path):
    systems = [
        system(*sizes, device) for sizes in [(3, 3), (50, 700), (2, 1), (4, 3000), (9000, 40_000), (5, 0), (1, 0)]
    ]
    torch.save(systems, tmp_path / "systems")
    run(sys.executable, "-c", WITHOUT_STP, package, "systems", "results", cwd=tmp_path)
    results = torch.load(tmp_path / "results")
    for arguments, found in zip(systems, results, strict=True):
        agree(found, exported[0](*arguments))
    assert results[1][1].abs().max() > 0.1 and not results[-1][1].any()


@pytest.mark.parametrize("value", [-1, SPECIES])
def test_a_package_checks_indices(package, device, tmp_path, value):
    arguments = system(5, 9, device)
    arguments[1][2] = value
    torch.save([arguments], tmp_path / "systems")
    command = [sys.executable, "-c", WITHOUT_STP, package, "systems", "results"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=tmp_path)
    assert done.returncode and ("out of range" in done.stderr or "out of bounds" in done.stderr)


def test_a_package_runs_from_cpp(exported, package, device, tmp_path):
    folder = cpp_extension.TORCH_LIB_PATH
    libraries = ["-ltorch", "-ltorch_cpu", "-lc10", *(["-ltorch_cuda"] if device.type == "cuda" else [])]
    flags = ["-std=c++20", *(f"-I{path}" for path in cpp_extension.include_paths()), f"-L{folder}"]
    linking = [f"-Wl,-rpath,{folder},--no-as-needed", *libraries]
    run("c++", ROOT / "tests/loader.cpp", "-o", tmp_path / "loader", *flags, *linking)
    arguments = system(20, 150, device)
    text = " ".join(map(str, [20, 150, *(number for x in arguments for number in x.flatten().tolist())]))
    numbers = run(tmp_path / "loader", package, device.type, input=text).stdout.split()
    found = torch.tensor([*map(float, numbers)], device=device)
    agree((found[0], found[1:].view(20, 3)), exported[0](*arguments))


@without_gpu
def test_kernels_in_a_package_serve_any_size():
    offline = pytest.importorskip("tests.packaging_offline")
    model, reference = ForceField(16, 16, "triton"), ForceField(16, 16, "matmul")
    reference.load_state_dict(model.state_dict())

    def with_weight_gradient(model, *arguments):
        """Adds a shared output, which has a partial sum for each run."""
        positions, _, senders, receivers = arguments
        x, y, hidden = (positions[:, :1].repeat(1, width) for width in (16, 4, 16))
        matrix = model.radial.detach().requires_grad_()
        output = model.convolution(x, y[senders], (hidden[senders], matrix), senders, receivers)
        return *model(*arguments), torch.autograd.grad(output.sum(), matrix)[0]

    program = stp.export(lambda *given: with_weight_gradient(model, *given), system(3, 3), dynamic_shapes())
    with offline.pretended_driver():
        found = offline.lowered(program)
        assert "kernel_0.run" in found.code and "ops.stp" not in found.code
        # A reduction over an index would be tuned for the three entries of the example.
        assert "aten.any" not in found.graph.code and "_assert_async" in found.graph.code
        # Only that two arguments have one length.
        assert all(guard.is_Equality and all(side.is_Symbol for side in guard.args) for guard in found.guards)
        for sizes in (2, 300), (1, 0):
            arguments = system(*sizes)
            results = torch.fx.Interpreter(found.graph).run(*arguments, enable_io_processing=False)
            agree(results, with_weight_gradient(reference, *arguments))


@without_gpu
def test_kernels_in_a_package_compile_with_their_options():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = run(sys.executable, "-m", "tests.packaging_offline", cwd=ROOT, env=environment)
    assert "assuming every input is mutated" not in done.stderr
    assert all(json.loads(done.stdout).values()), done.stdout
