"""The stated limits at their real sizes, in a process with little memory and time: `python -m tests.test_limits`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import stp
from stp import descriptors, limits
from stp.serialization import loads

resource = pytest.importorskip("resource")

MEMORY, SECONDS = 2 * 2**30, 3
new = stp.SegmentedTensorProduct.from_subscripts


def one_path(subscripts, c=1.0, **dims):
    product = new(subscripts)
    product.add_path(*[None] * len(product.operands), c=c, dims=dims)
    return product


def repeated(product, times):
    return stp.SegmentedPolynomial([1], [1], [(product, [0], 0)] * times)


def with_paths(count):
    product = one_path(",")
    for _ in range(count - 1):
        product.add_path(0, 0)
    return product


def saved_zeros(count):
    path = {"indices": [0, 0], "shape": [count], "at": [], "values": []}
    operands = [{"segments": [[count]]}, {"segments": [[]]}]
    body = {"type": "SegmentedTensorProduct", "subscripts": "i,+i", "operands": operands, "paths": [path]}
    return loads(json.dumps({"version": 1, **body}))


def padded(length):
    text = one_path(",").to_json().encode()
    return loads(text.ljust(length))


# Each makes something of a size, which may be the limit but not the size after it.
CASES = {
    "operands": (lambda n: one_path(",".join("u" * n), u=2), limits.OPERANDS.most, 1),
    "modes": (lambda n: new("abcdefghijklmnopqrstuvwxyzABCDEF"[:n] + ","), limits.MODES.most, 1),
    "elements": (lambda n: one_path("u,u", u=n), limits.ELEMENTS.most, 1),
    "name": (lambda n: new("u,u").annotate(0, name="x" * n), limits.NAME.most, 1),
    "paths": (lambda n: repeated(with_paths(n // 1000), 1000), limits.PATHS.most, 1000),
    "segments": (lambda n: new(",").add_segments(0, [()] * n), limits.SEGMENTS.most, 1),
    "non-zeros": (lambda n: one_path("i,+i", np.ones(n)), limits.NONZEROS.most, 1),
    "coefficients": (saved_zeros, limits.COEFFICIENTS.most, 1),
    "buffers": (lambda n: stp.SegmentedPolynomial([1] * (n - 1), [1], []), limits.BUFFERS.most, 1),
    "operations": (lambda n: repeated(one_path(","), n), limits.OPERATIONS.most, 1),
    "JSON": (padded, limits.JSON.most, 1),
    "degree": (lambda n: stp.Irreps(f"{n}e"), 64, 1),
}
ENORMOUS = {
    "subscripts": lambda: new("u," * 10**7),
    "saved zeros": lambda: saved_zeros(2**31 - 1),
    "broadcast coefficients": lambda: one_path("i,j+ij", np.broadcast_to(1.0, (10**5, 10**5))),
    "channels": lambda: descriptors.linear("999999999999x1o", "999999999999x1o"),
    "weights": lambda: descriptors.fully_connected_tensor_product(*["10000x0e"] * 3),
    "harmonics": lambda: descriptors.spherical_harmonics(64),
    "degrees": lambda: descriptors.fully_connected_tensor_product(*[stp.Irreps.spherical_harmonics(64, 1)] * 3),
    "blocks": lambda: descriptors.fully_connected_tensor_product(*["+".join(["0e+1e"] * 500)] * 3),
    "pairs": lambda: descriptors.channelwise_tensor_product(*["+".join(["0e+1e"] * 5000)] * 2),
    "empty blocks": lambda: descriptors.fully_connected_tensor_product(*["+".join(["0x0e"] * 500)] * 3),
    "matrices": lambda: descriptors.linear(*["+".join(["0e"] * 5000)] * 2),
    "square": lambda: descriptors.tensor_square("+".join(["0e+1e"] * 5000), "0e"),
    "contraction": lambda: descriptors.symmetric_contraction(*[stp.Irreps.spherical_harmonics(8)] * 2, 4),
    "group": lambda: stp.Group.from_generators("G", discrete={"A": [np.eye(2000)]}),
}


def attempt(function, *arguments):
    start = time.process_time()
    try:
        function(*arguments)
    except ValueError as error:
        return str(error), time.process_time() - start
    return None, time.process_time() - start


def test_each_limit_can_be_reached_and_what_lies_beyond_is_refused_quickly():
    command, environment = [sys.executable, "-m", __name__], os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-2000:]
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == 2 * len(CASES) + len(ENORMOUS)
    for name, allowed, message, seconds in results:
        assert message is None if allowed else any(words in message for words in ("limit is", "at most")), name
        assert allowed or seconds < SECONDS, name


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    for name, (make, most, step) in CASES.items():
        for size in (most, most + step):
            print(json.dumps([name, size == most, *attempt(make, size)]), flush=True)
    for name, make in ENORMOUS.items():
        print(json.dumps([name, False, *attempt(make)]), flush=True)
