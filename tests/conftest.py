import gc
import importlib.util
import os
import tempfile

import pytest
import torch

gc.set_threshold(50_000)  # importing, tracing and interpreting make millions of objects, and few cycles
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
else:
    # Workers inherit the cache, so that each kernel is compiled once in a run of the suite.
    CACHE = tempfile.TemporaryDirectory(prefix="stp-tests-")
    os.environ["STP_CACHE_DIR"] = CACHE.name


def pytest_configure():
    if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        from tests import interpreter

        interpreter.adapt()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton 3.9 reports its own types as leaks


HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
collect_ignore = [] if HAS_TORCHSCRIPT else ["test_model_examples.py"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """SevenNet and e3nn's scripted modules call `torch.jit.script`, which torch 2.16 lacks."""
    try:
        return (yield)
    except AttributeError as error:
        if error.obj is torch.jit and error.name == "script":
            pytest.skip("this torch has no torch.jit.script")
        raise


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """So that collections need not walk torch, and all that earlier tests have cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def device():
    """The GPU if there is one. On the CPU, Triton kernels run in Triton's interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["matmul", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def fresh_plans(monkeypatch):
    from stp.runtime import routine

    monkeypatch.setattr(routine.Routine, "_plan", lambda self, target: routine.plan(self.program, target))


@pytest.fixture(autouse=True)
def no_patched_plans_on_disk(request):
    """A test may patch the planner, which the keys of the cache know nothing of."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("fresh_plans")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def plain_allocations(monkeypatch):
    """Kernels' outputs come from `torch.empty`, where a test can see them."""

    def allocator(rows, size, dtype, device):
        return lambda: torch.empty(rows, size, dtype=dtype, device=device)

    monkeypatch.setattr("stp.runtime.runners.allocator", allocator)


@pytest.fixture
def poisoned(monkeypatch, plain_allocations):
    """Fresh memory holds NaN, so an element that nothing writes shows."""
    empty = torch.empty

    def poison(*shape, **options):
        tensor = empty(*shape, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", poison)
