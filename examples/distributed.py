"""Train the force field on several processes: `torchrun --standalone --nproc-per-node 2 examples/distributed.py`."""

from __future__ import annotations

import argparse
import os

import torch
from force_field import ForceField, cluster, loss
from torch import distributed
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone; otherwise each process needs one")
    parser.add_argument("--save", metavar="FILE", help="where to save the trained state dict")
    options = parser.parse_args()
    device = torch.device("cpu")
    if not options.cpu and (accelerator := torch.accelerator.current_accelerator(check_available=True)):
        device = torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    rank, processes = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)
    model = DistributedDataParallel(ForceField().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(options.steps):
        optimizer.zero_grad()
        value = loss(model, cluster(step * processes + rank, device))
        value.backward()  # averages the gradients of all processes
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {value.item():.5f}")
    if rank == 0 and options.save:
        torch.save(model.module.state_dict(), options.save)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
