import contextlib
import functools
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from PIL import Image

from bench import accuracy, adapters, docs, report
from bench.__main__ import main
from bench.cases import CASES, Case
from bench.jobs import Job, Point, Selection, Settings, Tier, plan, remaining
from bench.measure import Measurement, work
from bench.pool import PROCESSES, Pool
from bench.problem import Instance, Problem, diamond, differentiate
from bench.results import Results
from bench.variants import LIBRARIES, PEERS, Variant, variants
from stp.runtime import cache

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
BY_ID = {case.id: case for case in CASES}
IRREPS = "5x0e+3x1o+3x1e", "0e+1o", "4x0e+2x1o+2x1e"
SMALL = {
    "channelwise": Case("channelwise", "small", "uvu", *IRREPS, 40),
    "shared": Case("fully-connected", "small", "uvw", *IRREPS, 40, shared=True),
    "per-row": Case("fully-connected", "small", "uvw", *IRREPS, 40),
    "full": Case("full", "small", "full", *IRREPS, 40),
    "linear": Case("linear", "small", "linear", IRREPS[0], "", IRREPS[2], 40, shared=True),
    "species": Case("linear", "small", "linear", IRREPS[0], "", IRREPS[2], 40, shared=True, species=3),
    "harmonics": replace(BY_ID["harmonics/l3"], batch=40),
    "contraction": Case(
        "contraction", "small", "contraction", "3x0e+3x1o+3x2e", "", "3x0e+3x1o", 40, shared=True, species=3, degree=3
    ),
    "convolution": Case("convolution", "small", "uvu", *IRREPS, 1792),
    "radial": Case("convolution", "small", "uvu", *IRREPS, 1792, radial=4),
    "radial-uvw": Case("convolution", "small", "uvw", *IRREPS, 1792, radial=4),
}
MACHINE = {
    "name": "A card",
    "date": "2030-01-01",
    "cores": 2,
    "processor": "A processor",
    "versions": {},
    "copy_rate": 1e12,
    "matmul_rates": {"float32": 1e13, "float16": 9e13},
}


@pytest.fixture(autouse=True)
def own_environment(tmp_path):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "cache")):
        yield


def job(name="case", library="stp", layout="mul_ir", measures=("forward",)):
    case = replace(SMALL["channelwise"], name=name, in1=name)
    return Job(case, Variant(LIBRARIES[library], layout), "float32", tuple(Point(40, m) for m in measures))


def test_cases_have_the_sizes_of_their_models():
    for name, paths, weights in [
        ("mace-medium", 10, 1280),
        ("nequip-m", 11, 768),
        ("nequip-l", 23, 1312),
        ("nequip-xl", 42, 3616),
        ("sevennet-0", 15, 960),
        ("sevennet-l3i5", 34, 1760),
        ("diffdock", 12, 7128),
    ]:
        problem = Problem(BY_ID[f"convolution/{name}"])
        assert (len(problem.paths), problem.weights) == (paths, weights)
    assert Problem(BY_ID["contraction/mace-medium"]).weights == 89 * 29 * 128
    assert not Instance(BY_ID["contraction/mace-medium-one-species"], 99, torch.float32, CPU).indices.any()
    assert len(BY_ID) == len(CASES)


@pytest.mark.parametrize("wanted", [1, 1792, 20_000, 235_984])
def test_a_graph_has_the_promised_edges_sorted_and_both_ways(wanted):
    edges = SMALL["convolution"].nearest_batch(wanted)
    graph = diamond(edges, CPU)
    pairs = graph.receivers * graph.nodes + graph.senders
    assert len(pairs) == edges == SMALL["convolution"].nearest_batch(edges)
    assert (pairs.diff() > 0).all()
    assert torch.equal(pairs, (graph.senders * graph.nodes + graph.receivers).sort().values)


def test_least_bytes_count_each_tensor_of_each_pass():
    instance = Instance(BY_ID["channelwise/mace-large"], 50_000, torch.float32, CPU)
    assert [round(instance.least_bytes(order) / 3e9, 2) for order in (0, 1)] == [0.83, 1.88]


@pytest.mark.parametrize("name", ["shared", "species", "contraction", "radial", "radial-uvw"])
def test_the_sampled_and_chunked_reference_equals_the_whole(name, monkeypatch):
    monkeypatch.setattr(accuracy, "_row_size", lambda _: 2**14)
    instance = Instance(SMALL[name], 1792, torch.float64, CPU)
    expected, problem = accuracy.reference(instance, 2, True), instance.problem
    call = problem.unfused(accuracy._module(instance.case, torch.float64, CPU), instance.indices)
    for order in range(3):
        arguments = [instance.draw(i).requires_grad_() for i in range(len(problem.arguments(order)))]
        for label, whole in zip(problem.results(order), differentiate(call, arguments, order), strict=True):
            assert expected[label].values.norm() > 1
            torch.testing.assert_close(whole[expected[label].where], expected[label].values)


@pytest.mark.parametrize(
    ("library", "name"),
    [(n, k) for n in LIBRARIES if "e3nn" not in n for k, case in SMALL.items() if variants(LIBRARIES[n], case, True)],
)
def test_each_adapter_computes_what_e3nn_does(library, name, device):
    library, case, gpu = LIBRARIES[library], SMALL[name], device.type == "cuda"
    if library.needs_gpu and not gpu:
        pytest.skip("needs a GPU")
    pytest.importorskip(library.module)
    instance = Instance(case, case.batch, torch.float32, device)
    expected = accuracy.reference(instance, 1, library.name == "stp")
    for variant in variants(library, case, gpu)[:2]:
        runner = adapters.build(variant, instance.problem, device)
        for order in (0, 1):
            errors = accuracy.errors(runner, instance, order, runner.step(instance, order)(), expected)
            assert 0 < max(errors.values()) < 1e-5


class Unsupervised:
    """Stands in for the pool."""

    def __init__(self):
        self.records = []

    def tell(self, _, record):
        self.records.append(record)

    def memory(self, _):
        return contextlib.nullcontext(1e9)

    def silence(self):
        return self.memory(0)


def measure(library, distort, slowest=10):
    """The outcomes of e3nn's product, distorted, under the name of a library."""
    link, points = Unsupervised(), tuple(Point(40, m) for m in ("forward", "gradients", "second"))
    task = Job(SMALL["shared"], Variant(LIBRARIES[library]), "float32", points)
    measurement = Measurement(Settings("cpu", 1e-3, slowest, Path()), task, link, CPU)
    module = Problem(task.case).e3nn_module()
    measurement.runner = adapters.Runner(lambda _: functools.partial(distort, module))
    for point in points:
        measurement.report(point, measurement.time)
    return [record["status"] for record in link.records]


def raising(error):
    def distort(*_):
        raise error

    return distort


def last_row_lost(module, x, y, weight):
    return module(x, y, weight) * (torch.arange(len(x)) < len(x) - 1)[:, None]


def half_the_weights_gradient(module, x, y, weight):
    return module(x, y, (weight + weight.detach()) / 2)


@pytest.mark.parametrize(
    ("library", "distort", "outcomes"),
    [
        ("stp", lambda module, *xs: module(*xs), ["ok"] * 3),
        ("stp", lambda module, *xs: module(*xs) * (1 + 1e-6), ["imprecise"] * 3),
        ("stp", lambda module, *xs: module(*xs) * torch.nan, ["wrong"] * 3),
        ("stp", last_row_lost, ["wrong"] * 3),
        ("stp", half_the_weights_gradient, ["ok", "wrong", "wrong"]),
        ("stp", raising(ValueError()), ["failed"] * 3),
        ("e3nn", raising(ValueError()), ["refused"] * 3),
        ("e3nn", raising(torch.OutOfMemoryError()), ["out of memory"] * 3),
        ("e3nn-compiled", lambda module, *xs: module(*xs), ["ok", "ok", "refused"]),
    ],
)
def test_faults_get_their_outcomes(library, distort, outcomes):
    assert measure(library, distort) == outcomes


def test_a_slow_call_is_not_differentiated():
    assert measure("e3nn", lambda module, *xs: module(*xs), slowest=1e-9) == ["ok", "too slow", "too slow"]


def act(folder, task, link):
    """A worker's part in the tests of the pool. The case's name says what to do."""
    name, ticks = task.case.name, folder / "ticks"
    if name == "absent":
        link.ask("missing", "not installed")
    link.tell("record", task.record(task.points[0], "ok"))
    figures = {}
    if name == "crash":
        os._exit(3)
    elif name == "hang":
        with link.memory(1), link.silence():
            time.sleep(60)
    elif name == "compile":
        loop = f"import time\nwhile True: open({str(ticks)!r}, 'a').write('.'); time.sleep(0.005)"
        compiler = subprocess.Popen([sys.executable, "-c", loop], start_new_session=True)
        (folder / "pid").write_text(str(compiler.pid))
        compiler.wait()
    elif name == "watch":

        def growth():
            before = ticks.stat().st_size
            time.sleep(0.2)
            return ticks.stat().st_size - before

        while not ticks.exists():
            time.sleep(0.01)
        with link.silence():
            time.sleep(0.05)
            figures["during"] = growth()
        figures["after"] = growth()
    elif name.startswith("hold"):
        with link.memory(6):
            figures["start"] = time.monotonic()
            time.sleep(0.1)
            figures["end"] = time.monotonic()
    link.tell("record", task.record(task.points[1], "ok", **figures))
    return True


def supervise(folder, jobs, **limits):
    PROCESSES.set_forkserver_preload(["bench.measure"])
    records = []
    limits = {"job_limit": 30, "silence_limit": 1.5} | limits
    Pool(functools.partial(act, folder), records.extend, folder / "log", 2, 10, **limits).run(jobs)
    return {r["case"].partition("/")[2]: r for r in records if r["measure"] == "gradients"}, records


def acting(name, library="stp"):
    return job(name, library, measures=("forward", "gradients"))


def test_a_crash_a_hang_or_a_missing_library_costs_only_its_own_points(tmp_path):
    jobs = [acting("crash"), acting("hang"), acting("absent", "openequivariance"), acting("later", "openequivariance")]
    last, records = supervise(tmp_path, [*jobs, acting("hold-1"), acting("hold-2")])
    assert {name: record["status"] for name, record in last.items()} == {
        "crash": "crashed",
        "hang": "timed out",
        "absent": "missing",
        "later": "missing",
        "hold-1": "ok",
        "hold-2": "ok",
    }
    assert sum(record["status"] == "ok" for record in records) == 6
    first, second = sorted((last["hold-1"], last["hold-2"]), key=lambda record: record["start"])
    assert first["end"] <= second["start"]


def test_silence_stops_compilers_too_and_the_limit_ends_them(tmp_path):
    last, _ = supervise(tmp_path, [acting("compile"), acting("watch")], job_limit=5)
    assert last["watch"]["during"] == 0 < last["watch"]["after"]
    assert last["compile"]["status"] == "timed out"
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


def test_the_deadline_leaves_points_unreported(tmp_path):
    start = time.monotonic()
    last, _ = supervise(tmp_path, [acting("hang"), acting("compile")], silence_limit=60, deadline=start + 2)
    assert not last and time.monotonic() - start < 20


def test_headline_cases_come_first_and_each_point_is_planned_once():
    jobs = plan(Selection(CASES, PEERS, gpu=True, sweep=["*"], start_up=["*"]))
    points = [(task.case, task.variant, point) for task in jobs for point in task.points]
    assert len(points) == len(set(points))
    last_of_ours = max(i for i, t in enumerate(jobs) if t.tier == Tier.OURS)
    assert all(task.case.rival for task in jobs[: last_of_ours + 1])


def test_resuming_measures_exactly_what_is_open(tmp_path):
    jobs = plan(Selection(CASES[:3], ["e3nn", "luna"], gpu=True, sweep=["*"]))
    chance, results = random.Random(0), Results(tmp_path / "results.json")
    statuses = {(t, p): chance.choice(["ok", "failed", "not run", "missing"]) for t in jobs for p in t.points}
    results.add([task.record(point, status) for (task, point), status in statuses.items()])
    for redo in ([], ["stp"], ["failed"]):
        left = remaining(jobs, Results.load(results.path), redo)
        assert {(t.case, t.variant, p) for t in left for p in t.points} == {
            (t.case, t.variant, p)
            for (t, p), status in statuses.items()
            if status in ("not run", "missing", *redo) or t.variant.library.name in redo
        }


def test_the_page_shows_losses_and_gaps(tmp_path):
    results = Results(tmp_path / "card.json", MACHINE)
    work = {"least_bytes": 1e9, "least_flops": 1e9}
    for name, ours, status, peer in [("won", 2, "ok", 8), ("lost", 4, "ok", 3), ("broken", 1, "wrong", 9)]:
        tries = [(job(name), status, ours), (job(name, layout="ir_mul"), "ok", 1), (job(name, "e3nn"), "ok", peer)]
        results.add([task.record(task.points[0], outcome, ms=ms, **work) for task, outcome, ms in tries])
    results.add([job("won", "luna").record(Point(40, "forward"), "not run")])
    docs.write(tmp_path, tmp_path / "docs")
    page = (tmp_path / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert "| won, 40 rows | 4.00x † | 2.00 | 1.00 | 8.00 | not run | 1.00 | 50% |" in page
    assert "| lost, 40 rows | **0.75x slower** |" in page
    assert "| broken, 40 rows |  | 1.00 **wrong** |" in page
    assert "1.73x, **slower in 1 of 2**" in page
    assert "(benchmarks/card-speed-up-channelwise.png)" in page
    assert (tmp_path / "docs" / "benchmarks" / "card-speed-up-channelwise.png").stat().st_size < 50_000
    assert "0.75x" in report.brief(results, {"channelwise/lost"})


def test_the_published_page_is_up_to_date(tmp_path, monkeypatch):
    monkeypatch.setattr(docs.plots.Figure, "savefig", lambda _, file, dpi: Image.new("RGB", (1, 1)).save(file, "png"))
    docs.write(ROOT / "bench" / "results", tmp_path)
    assert (tmp_path / "benchmarks.md").read_bytes() == (ROOT / "docs" / "benchmarks.md").read_bytes()


def test_a_cold_start_leaves_the_cache_that_the_environment_names(tmp_path):
    os.environ["STP_CACHE_DIR"] = str(tmp_path / "filled")
    with mock.patch("bench.measure.load", side_effect=SystemExit), pytest.raises(SystemExit):
        work(Settings("cpu", 1, 1, tmp_path / "scratch"), job(measures=("cold",)), None)
    assert cache.directory().is_relative_to(tmp_path / "scratch") and not any(cache.directory().iterdir())


def test_a_run_on_the_cpu_saves_plots_and_resumes(tmp_path):
    command = "channelwise --case NequIP-water --device cpu --batch 8 --dtype float64 --budget 1 --peers e3nn"
    command = [*command.split(), "--layout", "ir_mul", "--order", "1", "--out", str(tmp_path)]
    assert main([*command, "--plot"]) == 0
    saved = json.loads((tmp_path / "results.json").read_text())
    assert {record["status"] for record in saved["records"]} == {"ok"}
    assert {record["measure"] for record in saved["records"]} == {"forward", "gradients", "cold", "warm"}
    assert {path.name for path in tmp_path.glob("*.png")} == {"speed-up-channelwise.png", "batch-1.png", "roofline.png"}

    next(r for r in saved["records"] if r["library"] == "stp").update(status="wrong", note="")
    (tmp_path / "results.json").write_text(json.dumps(saved))
    assert main(command) == 1
    assert json.loads((tmp_path / "results.json").read_text())["records"] == saved["records"]


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("linear --case mace-large", None, "no case matches 'mace-large'; there are linear/mace-out"),
        ("linear --batch 0", None, "expected a positive number"),
        ("linear --device tpu", None, "the device must be one of cpu"),
        ("linear --device cpu --peers luna", None, "luna cannot run on a CPU"),
        ("linear", '{"format": 1, "mach', "is not a file of benchmark results"),
        ("linear", json.dumps({"format": 1, "machine": MACHINE, "commands": [], "records": []}), "is from A card"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(arguments, content, message, tmp_path, capsys):
    file = tmp_path / "results.json"
    if content:
        file.write_text(content)
    with pytest.raises(SystemExit):
        main([*arguments.split(), "--out", str(tmp_path)])
    assert message in capsys.readouterr().err
    assert (file.read_text() if file.exists() else None) == content
