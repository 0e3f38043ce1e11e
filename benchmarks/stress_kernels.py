"""Compares `audit` with a real driver, on generated programs with absent, empty and trapping kernels.

usage: stress_kernels.py make FOLDER PROGRAMS SEED NVCC...
       stress_kernels.py run FOLDER      on a Hopper GPU; it needs only Python, and writes FOLDER/driver.json
       stress_kernels.py judge FOLDER

Each program is a fatbin whose kernels are real for some of its targets. A kernel runs if its launch writes a 7.
"""

from __future__ import annotations

import collections
import ctypes
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_KERNELS = ("a", "b", "c", "d")
_WORKING_BODIES = (
    "*p = 7;",
    "atomicAdd(p, 7);",
    "p[1] = atomicExch(p, 7);",
    "__shared__ volatile int s[32]; s[threadIdx.x] = 7; __syncthreads(); *p = s[0];",
    'printf("starting\\n"); *p = 7;',
    "assert(p); if (*p) __trap(); *p = 7;",
    "set(p);",
    'asm volatile("red.global.add.s32 [%0], 7;" :: "l"(p));',
    "volatile int x[9]; x[*p] = 7; *p = x[p[1]];",
)
_STUB_BODIES = (
    "",
    "return;",
    "__trap();",
    "assert(false);",
    'printf("not for this GPU\\n");',
    'printf("built for %d\\n", __CUDA_ARCH__); __trap();',
    'if (threadIdx.x == 0 && blockIdx.x == 0) printf("no\\n"); asm volatile("trap;");',
    "if (*p > 100) return; __syncthreads(); __trap();",
    "refuse();",
)
_HELPERS = """#include <cassert>
#include <cstdio>
static __device__ __noinline__ void set(int* p) { *p = 7; }
static __device__ __noinline__ void refuse() { printf("no device code\\n"); __trap(); }
"""
_FLAGS = ("", "", "-Xfatbin=-compress-all", "-lineinfo", "--use_fast_math", "-Xptxas=-O1", "--concat")


def _random_program(rng: random.Random) -> tuple[str, list[str]]:
    """Returns a source and nvcc's flags. Each kernel is real for at least one target."""
    hopper_code = rng.choice(("sm_90", "sm_90", "sm_90a", "compute_90", "compute_80", "compute_75"))
    codes = [
        hopper_code,
        *rng.sample(("sm_75", "sm_80", "sm_86", "sm_89", "compute_75", "sm_100", "sm_120"), rng.randint(1, 3)),
    ]
    numbers = sorted({int(code.partition("_")[2].rstrip("a")) * 10 for code in codes})
    text = _HELPERS
    for name in _KERNELS:
        real_on = rng.sample(numbers, rng.randint(1, len(numbers)))
        condition = " || ".join(f"__CUDA_ARCH__ == {number}" for number in real_on)
        start = f'extern "C" __global__ void {name}(int* p) {{'
        body = rng.choice(_WORKING_BODIES)
        if rng.random() < 0.3:
            text += f"#if {condition}\n{start} {body} }}\n#endif\n"
        else:
            stub = rng.choice(_STUB_BODIES)
            text += f"{start}\n#if {condition}\n{body}\n#elif defined(__CUDA_ARCH__)\n{stub}\n#endif\n}}\n"
    flags = [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in dict.fromkeys(codes)]
    return text, [*flags, *rng.choice(_FLAGS).split()]


def make(folder: Path, count: int, seed: int, nvccs: list[str]) -> None:
    """Builds the fatbins, and keeps the source of each beside it."""
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        out = folder / f"{index:03}.fatbin"
        # Each release lacks some targets and flags, so try until a program builds.
        for _ in range(100):
            text, flags = _random_program(rng)
            command = [nvccs[index % len(nvccs)], "-fatbin", *flags, str(out.with_suffix(".cu")), "-o", str(out)]
            out.with_suffix(".cu").write_text(f"// {' '.join(command)}\n{text}")
            if not subprocess.run(command, capture_output=True).returncode:
                break
        else:
            sys.exit(f"nothing builds, as in {command}")


def launch(path: Path, name: str) -> bool:
    """Launches one kernel, and tells whether it ran. A trap destroys the context, so each launch needs a process."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context, memory, module, kernel = (ctypes.c_void_p() for _ in range(4))
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    assert not (cuda.cuCtxSetCurrent(context) or cuda.cuMemAlloc_v2(ctypes.byref(memory), 8))
    cuda.cuMemsetD32_v2(memory, 0, 2)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    result = ctypes.c_int()
    failed = (
        cuda.cuModuleLoadData(ctypes.byref(module), path.read_bytes())
        or cuda.cuModuleGetFunction(ctypes.byref(kernel), module, name.encode())
        or cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
        or cuda.cuMemcpyDtoH_v2(ctypes.byref(result), memory, 4)
    )
    return not failed and result.value == 7


def run(folder: Path) -> None:
    """Launches every kernel of every fatbin, and writes the names of those that fail to driver.json."""

    def failing_kernels(path: Path) -> list[str]:
        launches = {
            name: subprocess.run([sys.executable, __file__, "launch", path, name], capture_output=True)
            for name in _KERNELS
        }
        assert not any(process.returncode for process in launches.values()), launches
        return [name for name, process in launches.items() if b"ran=True" not in process.stdout]

    query = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    gpu, driver = subprocess.check_output(query, text=True).strip().split(", ")
    paths = sorted(folder.glob("*.fatbin"))
    with ThreadPoolExecutor(8) as pool:
        failures = dict(zip((path.name for path in paths), pool.map(failing_kernels, paths), strict=True))
    (folder / "driver.json").write_text(json.dumps({"gpu": gpu, "driver": driver, "failing": failures}))


def judge(folder: Path) -> None:
    """Compares the kernels that `audit` says are lacking with driver.json, and exits 1 on a difference."""
    driver_results = json.loads((folder / "driver.json").read_text())
    gpu = driver_results["gpu"]
    driver = driver_results["driver"]
    causes = collections.Counter()
    wrong_count = 0
    for name, failing in driver_results["failing"].items():
        command = ["kbuild", "audit", folder / name, "--gpu", gpu, "--driver", driver, "--format=json"]
        (verdict,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["gpus"]
        cause_by_kernel = {}
        for gap in verdict["lacking"]:
            for kernel in gap.get("kernels", _KERNELS):
                cause_by_kernel[kernel] = gap["cause"]
        causes.update(cause_by_kernel.get(kernel, "runs") for kernel in _KERNELS)
        if sorted(cause_by_kernel) != failing:
            wrong_count += 1
            print(f"{name}: {failing} fail, and audit says {cause_by_kernel}")
    total = len(driver_results["failing"])
    print(f"{total - wrong_count} of {total} programs agree with driver {driver}; their kernels: {dict(causes)}")
    sys.exit(bool(wrong_count))


if __name__ == "__main__":
    verb = sys.argv[1]
    path = Path(sys.argv[2]).absolute()
    if verb == "make":
        make(path, int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
    elif verb == "launch":
        print(f"ran={launch(path, sys.argv[3])}")
    else:
        {"run": run, "judge": judge}[verb](path)
