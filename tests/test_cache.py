"""The cache on disk, alone and under real compilations in new processes."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import stp
from stp.runtime import cache, routine

ROOT = Path(__file__).parents[1]
NAME = cache.key("a")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fresh_plans():
    """Unlike the other tests that patch something, these keep the cache of plans."""


def test_an_entry_that_is_cut_changed_or_renamed_is_a_miss(folder):
    cache.write(NAME, [1, 2, 3])
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    assert cache.read(NAME) == [1, 2, 3]
    for n in range(len(whole)):
        for damaged in (whole[:n], whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :]):
            path.write_bytes(damaged)
            assert cache.read(NAME) is None
    path.write_bytes(whole)
    path.rename(path.with_stem(cache.key("b")))
    assert cache.read(cache.key("b")) is None


def test_an_entry_that_others_could_have_written_is_a_miss(folder, monkeypatch):
    cache.write(NAME, 1)
    (path,) = folder.iterdir()
    for mode, expected in [(0o620, None), (0o602, None), (0o644, 1)]:
        path.chmod(mode)
        assert cache.read(NAME) == expected
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert cache.read(NAME) is None


def test_the_directory_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("STP_CACHE_DIR", "")
    cache.write(NAME, 1)
    assert cache.directory() is None and cache.read(NAME) is None
    monkeypatch.delenv("STP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "stp"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.directory() == tmp_path / ".cache" / "stp"


def test_trimming_removes_the_least_used_and_the_abandoned_and_nothing_else(folder, monkeypatch):
    names = [cache.key(number) for number in range(4)]
    for name in names:
        cache.write(name, bytes(1000))
    for other in ("notes.entry", "stp-unfinished-old"):
        (folder / other).write_bytes(bytes(5000))
    for age, stem in enumerate([*names, "notes", "stp-unfinished-old"], 2):
        os.utime(next(folder.glob(f"{stem}*")), (time.time() - age * cache.ABANDONED_SECONDS,) * 2)
    (folder / "stp-unfinished-new").touch()
    cache.read(names[3])
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    cache.trim(folder)
    assert {path.stem for path in folder.iterdir()} == {names[0], names[3], "notes", "stp-unfinished-new"}


@pytest.mark.parametrize("file", ["passes.py", "codegen/planner.py", "runtime/runners.py"])
def test_the_hash_follows_the_code(file, tmp_path, monkeypatch):
    shutil.copytree(Path(stp.__file__).parent, tmp_path / "stp", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(stp, "__file__", str(tmp_path / "stp" / "__init__.py"))
    before = cache.code_hash.__wrapped__()
    with open(tmp_path / "stp" / file, "a") as code:
        code.write("\n")
    assert cache.code_hash.__wrapped__() != before


def test_a_stored_plan_gives_the_same_numbers_and_serves_only_its_own_target(device, backend, monkeypatch):
    descriptor, plans, plan = stp.descriptors.fully_connected_tensor_product("16x1o", "1o", "16x1e"), [], routine.plan
    monkeypatch.setattr(routine, "plan", lambda *arguments: plans.append(1) or plan(*arguments))
    for dtype, expected_plans in [(torch.float32, 1), (torch.float32, 1), (torch.float64, 2)]:
        monkeypatch.setattr(routine, "_LIVE", {})
        inputs = [torch.randn(*shape, dtype=dtype) for shape in ([256], [5, 48], [5, 3])]
        expected = torch.from_numpy(stp.evaluate(descriptor, *(x.double().numpy() for x in inputs)))
        output = stp.compile(descriptor, backend)(*(x.to(device) for x in inputs))
        assert expected.abs().max() > 0.1 and len(plans) == expected_plans
        torch.testing.assert_close(output.cpu().double(), expected, atol=1e-5, rtol=1e-5)


def test_first_use_imports_nothing_heavy():
    code = "import sys, stp; assert 'torch' not in sys.modules; import torch; x = torch.ones(2, 3, requires_grad=True)"
    code += "; f = stp.FullTensorProduct('1o', '1o'); f(x, x).sum().backward(); f.explain(x, x, device='h100')"
    code += "; print(*{'networkx', 'sympy', 'triton', 'torch._dynamo'} & sys.modules.keys())"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not done.stdout.strip()


@pytest.fixture(scope="module")
def first_calls(tmp_path_factory):
    """Runs processes at once, with a home, and so a cache for Triton, that cannot be written."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    from tests import pretend_gpu

    driver = tmp_path_factory.mktemp("driver")
    pretend_gpu.build(driver)
    unset = ("TRITON_INTERPRET", "TRITON_CACHE_DIR", "TRITON_HOME", "XDG_CACHE_HOME", "STP_CACHE_DIR")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    environment["HOME"] = str(driver / "libcuda.so.1" / "home")

    def run(folder, processes=1, way="", **more):
        command = [sys.executable, "-m", "tests.first_calls", str(driver), str(processes), way]
        settings = environment | more | ({"STP_CACHE_DIR": str(folder)} if folder else {})
        done = subprocess.run(command, env=settings, cwd=ROOT, capture_output=True, text=True, timeout=300)
        reports = [json.loads(line) for line in done.stdout.splitlines()]
        assert len(reports) == (0 if way == "killed" else processes), done.stderr[-3000:]
        assert all(report["right"] for report in reports)
        return reports, done.stderr

    return run


def test_eight_processes_fill_a_cache_that_then_survives_damage(first_calls, folder, tmp_path):
    cold, messages = first_calls(folder, 8, TRITON_CACHE_DIR=str(tmp_path / "triton"))
    assert any(report["plans"] and report["compiled"] for report in cold) and "stp is" not in messages
    assert "UserWarning" not in messages
    assert not (tmp_path / "triton").exists()  # so nothing there can be damaged
    assert all(path.suffix == ".entry" for path in folder.iterdir())

    (warm,), _ = first_calls(folder, CC="false")
    assert warm == {"right": True, "plans": 0, "compiled": 0, "sizes": cold[0]["sizes"]}

    (unaligned,), _ = first_calls(folder, way="unaligned", CC="false")
    assert not unaligned["plans"] and unaligned["compiled"] and len(unaligned["sizes"]) == 2

    for path in folder.iterdir():
        os.truncate(path, path.stat().st_size // 2)
    (again,), _ = first_calls(folder)
    assert again["plans"] and again["compiled"] and again["sizes"] == warm["sizes"]


def test_a_process_killed_while_writing_harms_no_other(first_calls, folder):
    first_calls(folder, way="killed")
    assert any(path.is_file() and path.suffix != ".entry" for path in folder.iterdir())
    (after,), _ = first_calls(folder)
    assert not after["plans"]


def test_a_home_that_cannot_be_written_costs_only_time_which_is_announced_once(first_calls):
    (report,), messages = first_calls(None, way="slow")
    assert report["compiled"] and messages.count("stp is ") == 1
