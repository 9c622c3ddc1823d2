"""The examples on real models, and the benchmark of whole models, briefly and with a small SevenNet."""

import argparse
import re

import ase.io
import pytest
import torch

from bench import models, simulation
from bench.results import Results
from examples import dynamics, fine_tune
from tests.test_bench import own_environment  # noqa: F401
from tests.test_bench_studies import published
from tests.test_dynamics import sevennet_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def checkpoint(tmp_path):
    from sevenn.model_build import build_E3_equivariant_model

    config, path = sevennet_config(["Si", "Cu"], shift=0.0), tmp_path / "small.pth"
    torch.save({"config": config, "model_state_dict": build_E3_equivariant_model(config).state_dict()}, path)
    return str(path)


def figures(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


def test_a_fine_tuned_checkpoint_is_better_and_runs_dynamics(checkpoint, tmp_path, capsys):
    tuned, data, plot = (str(tmp_path / name) for name in ("tuned.pth", "data.xyz", "energies.png"))
    structures = [fine_tune.copper(seed) for seed in range(10)]
    for atoms in structures:
        atoms.get_forces()
    ase.io.write(data, structures)
    fine_tune.main(["--model", checkpoint, "--data", data, "--epochs", "15", "--rate", "0.05", "--save", tuned])
    before, after = figures(capsys.readouterr().out)
    assert after < 0.7 * before
    fine_tune.main(["--model", tuned, "--data", data, "--epochs", "0", "--save", tuned])
    assert figures(capsys.readouterr().out) == pytest.approx([after, after], abs=2e-4)
    dynamics.main(["--model", tuned, "--cells", "1", "--steps", "20", "--plot", plot])
    assert figures(capsys.readouterr().out)[0] < 0.1
    assert (tmp_path / "energies.png").stat().st_size > 10_000


def test_the_benchmark_measures_resumes_and_notices_wrong_forces(checkpoint, tmp_path):
    def run(text):
        usual = "--device cpu --budget 1 --cells 1 --steps 2 --models sevennet --workers 2"
        return models.main([*f"{usual} {text}".split(), "--checkpoint", checkpoint, "--out", str(tmp_path)])

    assert run("--variants e3nn stp-replayed --measures call step drift") == 0
    first = Results.load(tmp_path / "models.json").records
    assert run("--variants e3nn stp --measures call") == run("--variants stp --measures training") == 0
    results = Results.load(tmp_path / "models.json")
    assert first.items() <= results.records.items()
    assert [record["status"] for record in results.records.values()] == ["ok"] * 10
    theirs, ours = (r["drift"] for r in results.records.values() if (r["measure"], r["batch"]) == ("drift", 2))
    assert ours == pytest.approx(theirs, abs=1e-6)
    page = published(tmp_path)
    assert re.search(r"\| 8 \| stp replayed \| [\d.]+ \|.* \([\d.]+\) \|.*e-0[5-8] \|", page)
    assert "| SevenNet | stp replayed |" in page

    call = results.records["models/sevennet", "float32", "stp", 8, "call"]
    results.add([call | {"forces": [1.001 * x for x in call["forces"]]}])
    assert run("--variants stp --measures call") == 1
    assert "**1.0e-03**" in published(tmp_path)


def test_each_size_of_stp_compiles_in_a_process_of_its_own():
    options = {"models": ["mace"], "variants": models.VARIANTS, "measures": models.MEASURES, "checkpoint": ""}
    jobs = models._jobs(argparse.Namespace(cells=[2, 6], steps=2000, **options))
    ours = [job for job in jobs if job.variant.library.name == "stp"]
    assert len({job.kernels for job in ours}) == len(ours) == 6
    assert all(len({point.batch for point in job.points if point.measure != "drift"}) == 1 for job in ours)
    assert {point.measure for point in min(jobs, key=lambda job: job.tier).points} == {"drift"}


def test_launches_are_tallied_between_the_markers():
    marker = ("at::cuda::(anonymous namespace)::spin_kernel(long)", 9.0)
    launches = [("early", 5.0), marker, ("a", 1.0), ("void b", 3.0), ("a", 0.5), marker, ("a", 2.0)]
    small, large = simulation.tallies(launches, named=True)
    assert (small["ms"], small["launches"], large["ms"]) == (4.5, 3, 2.0)
    assert small["kernels"] == [("b", 1, 3.0), ("a", 2, 1.5)]
