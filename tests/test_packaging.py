"""Installing outside the checkout, the demo, and the script that sets up."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stp import demo

ROOT = Path(__file__).parent.parent
FOLDERS = {"stp": "stp", "codegen": "stp/codegen", "descriptors": "stp/descriptors", "runtime": "stp/runtime"}


def run(*command, cwd, status=0, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, text=True, capture_output=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def checkout(tmp_path):
    """A copy, so that building leaves nothing in the real one."""
    copy = tmp_path / "a checkout"
    for folder in (*FOLDERS, "scripts"):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    settings = ".python-version", "pyproject.toml", "constraints.txt", "requirements-models.txt"
    for name in (*settings, "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)  # by way of the source archive
    return next(checkout.glob("dist/*.whl"))


def git_url(checkout):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add everything"]):
        run("git", *settings, *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_runs_the_demo(package, checkout, tmp_path):
    site, offline = tmp_path / "site", ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(checkout), cwd=tmp_path)
    # An editable install in this environment would stand in for any file that the package lacks.
    sources = {
        home / file.relative_to(checkout / folder)
        for folder, home in FOLDERS.items()
        for file in (checkout / folder).rglob("*.py")
    }
    assert {file.relative_to(site) for file in site.rglob("*.py")} == sources
    assert (site / "stp" / "py.typed").exists()
    assert next(site.glob("*.dist-info/licenses/LICENSE")).read_text() == (ROOT / "LICENSE").read_text()
    shutil.rmtree(checkout)

    def python(*arguments):
        return run(sys.executable, *arguments, cwd=tmp_path, PYTHONPATH=str(site))

    assert str(site) in python("-c", "import stp.codegen as found; print(found.__file__)")
    output = python("-m", "stp.demo")
    assert output.count(", ok\n") == output.count("ms with all gradients") == 2
    assert output.count("Plan for an H100") == (0 if torch.cuda.is_available() else 2)


def test_the_calculator_names_the_extra_that_it_needs():
    code = "import sys, stp; sys.modules['ase'] = None; stp.Calculator"
    assert "needs stp's extra `dynamics`" in run(sys.executable, "-c", code, cwd=ROOT, status=1)


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    evaluate = demo.evaluate
    monkeypatch.setattr(demo, "evaluate", lambda *arguments: evaluate(*arguments) * (1 + 1e-5))
    monkeypatch.setattr(demo.Trial, "seconds", lambda *_: 1.0)
    monkeypatch.setattr(sys, "argv", ["demo"])
    assert demo.main() == 1
    assert capsys.readouterr().out.count("over the limit") == 2


def stand_in(folder, body):
    """A script in the place of Python."""
    script = folder / "python"
    script.write_text(f"#!/bin/sh\n{body}\n")
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize("script", ["demo", "test"])
def test_an_old_or_missing_python_gets_a_clear_message(script, checkout, tmp_path):
    old = stand_in(tmp_path, '[ "$1" = --version ] && echo Python 3.9.2')
    for python, found in ((old, "Python 3.9.2"), (str(tmp_path / "absent"), "not a working Python")):
        output = run(checkout / "scripts" / script, cwd=tmp_path, status=1, PYTHON=python)
        assert f"needs Python 3.14 or newer, but {python} is {found}" in output
    assert not (checkout / ".venv").exists()


def test_setting_up_is_repeated_only_after_a_failure_or_a_change(checkout, tmp_path):
    python = stand_in(
        tmp_path,
        """case $2 in
            venv) mkdir -p .venv/bin && cp "$0" .venv/bin ;;
            pip) echo installing; exit "$PIP_STATUS" ;;
            pytest) shift 2; printf '<%s>' "$@" ;;
        esac""",
    )

    def test(status=0):
        script = checkout / "scripts" / "test"
        return run(script, "-k", "a or b", cwd=tmp_path, status=status, PYTHON=python, PIP_STATUS=str(status))

    assert "<-k>" not in test(status=1)
    assert "installing" in test()
    assert test().endswith("<-k><a or b>")
    (checkout / "constraints.txt").write_text("torch\n")
    assert "installing" in test()
