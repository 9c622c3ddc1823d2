"""Run each kind of kernel on awkward sizes and a lopsided graph, for a sanitizer to watch.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m tests.sanitize

With a matrix for each edge, `--tool racecheck` reports threads that write one word of shared memory together. That is
how Triton moves a sum that all of them hold, so they write the same value.
"""

import torch

import stp
from stp.codegen import planner
from stp.runtime import convolution

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NODES, EDGES, DEPTH = 13, 1501, 20


def normal(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


def convolve(product, orders=1):
    senders, receivers = torch.randint(NODES, (2, EDGES), device=DEVICE)
    receivers[: EDGES // 2] = NODES - 1
    receivers[receivers == 3] = 4
    x, y = normal(NODES, product.irreps_in1.dim), normal(EDGES, product.irreps_in2.dim)
    radial = normal(EDGES, DEPTH), normal(DEPTH, product.weight_numel)
    weights = (normal(product.weight_numel),) if product.shared_weights else radial
    results = [stp.Convolution(product)(x, y, weights[0] if product.shared_weights else weights, senders, receivers)]
    for _ in range(orders):
        results = torch.autograd.grad(sum(r.square().sum() for r in results), (x, y, *weights), create_graph=True)


def main():
    def channelwise(layout):
        return stp.ChannelwiseTensorProduct("96x0e+10x1o", "0e+1o", layout=layout, backend="triton")

    def connected(**options):
        irreps = "33x0e+10x1o", "0e+1o", "20x0e+17x1o"
        return stp.FullyConnectedTensorProduct(*irreps, internal_weights=False, backend="triton", **options)

    convolve(channelwise("mul_ir"), orders=2)
    convolve(channelwise("ir_mul"), orders=2)
    convolve(connected(shared_weights=True))
    heavy = "33x2e", "6x1o", "21x2o"
    for shared in True, False:  # split, with a tile kernel and with a row kernel
        convolve(stp.FullyConnectedTensorProduct(*heavy, shared_weights=shared, internal_weights=False, backend="tile"))
    linear = stp.Linear("33x0e+10x1o", "20x0e+17x1o", species=5, layout="ir_mul", backend="triton").to(DEVICE)
    linear(normal(EDGES, 63), torch.randint(4, (EDGES,), device=DEVICE)).square().sum().backward()
    convolve(stp.ChannelwiseTensorProduct("96x0e+10x1o", "0e+1o"))  # the plan for few rows
    pairs = "19x3o", "19x4e", "3x5o", [(0, 0, 0, "u<vw", True)]  # padded
    convolve(stp.TensorProduct(*pairs, internal_weights=False, backend="triton"))
    contraction = stp.SymmetricContraction("33x0e+33x1o", "33x0e+33x1o", 3, 5, backend="triton").to(DEVICE)
    contraction(normal(EDGES, 132), torch.randint(4, (EDGES,), device=DEVICE)).square().sum().backward()
    stp.spherical_harmonics(range(7), normal(EDGES, 3), True, backend="triton").square().sum().backward()

    torch.use_deterministic_algorithms(True)
    convolve(channelwise("mul_ir"))
    convolve(connected(shared_weights=False, layout="ir_mul"))
    torch.use_deterministic_algorithms(False)

    convolution.MOST_WEIGHT_BYTES, planner.PIECE_BYTES = 0, 400_000
    convolve(channelwise("ir_mul"))


if __name__ == "__main__":
    main()
