"""Measures Python's time for a launch, beside CuPy's `RawKernel`. It needs a Hopper GPU, PyTorch and CuPy."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import cupy
import numpy as np
import torch

import kbuild
from kbuild.jit.kernel import Kernel

LAUNCHES = 2_000
ROUNDS = 101
REPOSITORY = Path(__file__).parent.parent


def microseconds_per_launch(launch: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(LAUNCHES):
        launch()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / LAUNCHES * 1e6


kbuild_kernel = kbuild.load(f"{REPOSITORY}/manifests#rmsnorm")["rmsnorm"]
cupy_kernel = cupy.RawKernel((REPOSITORY / "kernels_src/rmsnorm.cu").read_text(), "rmsnorm")
tensors = [torch.ones(32, dtype=torch.half, device="cuda") for _ in range(3)]
arrays = [cupy.ones(32, "f2") for _ in range(3)]
numbers = (np.int32(32), np.float32(1e-5))
launches = {
    "CuPy's RawKernel": lambda: cupy_kernel((1,), (32,), (*arrays, *numbers)),
    "torch tensors": lambda: kbuild_kernel(1, 32, *tensors, 32, 1e-5),
    "CuPy arrays": lambda: kbuild_kernel(1, 32, *arrays, 32, 1e-5),
    "CuPy arrays, tuples and NumPy scalars": lambda: kbuild_kernel((1,), (32,), *arrays, *numbers),
    "torch tensors, with no generated code": lambda: Kernel.__call__(kbuild_kernel, 1, 32, *tensors, 32, 1e-5),
}
rounds = [[microseconds_per_launch(launch) for launch in launches.values()] for _ in range(ROUNDS)]
for index, name in enumerate(launches):
    # The machine's speed drifts, so each time is compared with CuPy's time in the same round.
    ratio = statistics.median(times[index] / times[0] for times in rounds)
    print(f"{name}: {statistics.median(times[index] for times in rounds):.1f} microseconds, ratio {ratio:.2f}")
