"""The examples' force field learns the same eagerly, compiled, on e3nn, and on two processes."""

import copy
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from e3nn import o3
from torch._dynamo.testing import CompileCounterWithBackend

from examples import force_field
from examples.force_field import ForceField, cluster, loss, train
from tests.torch_reference import assert_matches

ROOT = Path(__file__).parents[1]
STEPS = 20


class Messages(torch.nn.Module):
    """A convolution in e3nn."""

    def __init__(self, product):
        super().__init__()
        irreps = map(str, (product.irreps_in1, product.irreps_in2, product.irreps_out))
        self.product = o3.TensorProduct(*irreps, [path[:5] for path in product.instructions], shared_weights=False)

    def forward(self, x, y, weight, senders, receivers):
        messages = self.product(x[senders], y, weight)
        return messages.new_zeros(len(x), messages.shape[1]).index_add(0, receivers, messages)


def on_e3nn(model):
    twin = copy.deepcopy(model)
    twin.harmonics = o3.SphericalHarmonics([0, 1, 2], normalize=True, normalization="component")
    twin.convolution = Messages(model.convolution.product)
    twin.linear = o3.Linear(str(model.linear.irreps_in), str(model.linear.irreps_out))
    twin.readout = o3.TensorSquare(twin.linear.irreps_out, o3.Irreps("0e"))
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(model.parameters()), twin.parameters())
    return twin


def test_one_loss_curve_eagerly_compiled_and_on_e3nn(device):
    torch.compiler.reset()
    model = ForceField()
    compiled, twin = copy.deepcopy(model), on_e3nn(model)
    counter = CompileCounterWithBackend("aot_eager" if device.type == "cpu" else "inductor")
    compiled.compile(backend=counter, fullgraph=True, dynamic=True)
    with torch.jit.optimized_execution(False):  # or e3nn's scripts would compile kernels of their own
        *curves, expected = (list(train(m.to(device), STEPS, device)) for m in (model, compiled, twin))
    print(*(" ".join(f"{value:.6f}" for value in curve) for curve in (*curves, expected)), sep="\n")
    assert 1e-3 < expected[-1] < expected[0] / 2
    assert curves == [pytest.approx(expected, rel=1e-3)] * 2
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_training_in_the_cuda_graphs_of_torch_compile(device):
    """The first steps warm up and record. Later ones replay, with other positions and edges."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    model, sample = ForceField().to(device), cluster(0, device)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        order = torch.randperm(len(sample.senders), device=device)
        moved = sample.positions + 0.02 * torch.randn_like(sample.positions)
        sample = sample._replace(positions=moved, senders=sample.senders[order], receivers=sample.receivers[order])
        expected = torch.autograd.grad(loss(model, sample), list(model.parameters()))
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches(torch.autograd.grad(loss(compiled, sample), list(model.parameters())), expected, 1e-4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    manager = torch._inductor.cudagraph_trees.get_manager(moved.device.index, create_if_none_exists=False)
    assert any(manager.roots.values())


def test_the_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["force_field.py", "--steps", "2"])
    force_field.main()
    assert capsys.readouterr().out.count("loss") == 2


def test_two_processes_under_torchrun_take_the_steps_of_one(tmp_path):
    """Without momentum, a step is the gradient."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    example = [ROOT / "examples" / "distributed.py", "--cpu", "--steps", "3", "--save", tmp_path / "state.pt"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *example]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]

    model = ForceField()
    start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        (loss(model, cluster(2 * step)) + loss(model, cluster(2 * step + 1))).div(2).backward()
        optimizer.step()
    saved, names = torch.load(tmp_path / "state.pt", weights_only=True), dict(model.named_parameters())
    assert_matches([saved[n] - start[n] for n in names], [value - start[n] for n, value in names.items()], 1e-3)
