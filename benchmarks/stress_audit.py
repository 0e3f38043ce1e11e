"""Compares `audit` with a real driver, on generated mixes of targets, releases and compression.

usage: stress_audit.py make FOLDER MIXES SEED NVCC...
       stress_audit.py run FOLDER      on the GPU; it needs only Python, and writes FOLDER/driver.json
       stress_audit.py judge FOLDER

Four in five are fatbins. The others are programs of two modules, some of them device-linked. Each runs with the
driver's JIT and without it, which shows whether its code is native.
"""

from __future__ import annotations

import collections
import ctypes
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

_TARGETS = ("75", "80", "86", "89", "90", "90", "90a", "90a", "100", "100a", "100f", "120")
_PACKING = ("", "-Xfatbin=-compress-all", "--no-compress", "--compress-mode=size", "--compress-mode=speed")
_KERNEL = 'extern "C" __global__ void {0}(int* p) {{ *p = 7; }}\n'
_LAUNCH = """bool run_{0}() {{
  int *p, got = 0;
  cudaMalloc(&p, 4);
  cudaMemset(p, 0, 4);
  {0}<<<1, 1>>>(p);
  cudaMemcpy(&got, p, 4, cudaMemcpyDeviceToHost);
  return got == 7;
}}
"""
_MAIN = '#include <cstdio>\nbool run_a(), run_b();\nint main() { printf("%d", run_a() + run_b()); }\n'


def _random_flags(rng: random.Random) -> list[str]:
    if rng.random() < 0.15:
        return [f"-arch=sm_{rng.choice(_TARGETS)}", *rng.choice(_PACKING).split()]
    flags = []
    for number in dict.fromkeys(rng.sample(_TARGETS, rng.randint(1, 3))):
        code = rng.choice(("sm_{0}", "sm_{0}", "compute_{0}", "[sm_{0},compute_{0}]")).format(number)
        flags.append(f"-gencode=arch=compute_{number},code={code}")
    return [*flags, *rng.choice(_PACKING).split()]


def _random_commands(nvcc: str, out: Path, rng: random.Random) -> list[list[str]]:
    """Returns the nvcc commands that build `out`, a fatbin or a program, with random flags."""
    flags = _random_flags(rng)
    if out.suffix == ".fatbin":
        return [[nvcc, "-fatbin", *flags, "k.cu", "-o", str(out)]]
    libraries = f"-L{Path(nvcc).parent.parent / 'lib'}"
    if rng.random() < 0.5:
        return [[nvcc, "-rdc=true", *flags, libraries, "a.cu", "b.cu", "main.cpp", "-o", str(out)]]
    link = [nvcc, *flags, libraries, "a.o", "b.o", "main.cpp", "-o", str(out)]
    return [[nvcc, "-c", *flags, "a.cu"], [nvcc, "-c", *_random_flags(rng), "b.cu"], link]


def make(folder: Path, count: int, seed: int, nvccs: list[str]) -> None:
    """Builds the binaries, and records the commands of each beside it."""
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as sources:
        texts = {f"{name}.cu": (_KERNEL + _LAUNCH).format(name) for name in "ab"}
        for name, text in {**texts, "k.cu": _KERNEL.format("k"), "main.cpp": _MAIN}.items():
            Path(sources, name).write_text(text)
        for index in range(count):
            out = folder / f"{index:03}.{'fatbin' if index % 5 else 'program'}"
            # Each release lacks some targets and flags, so try until a mix builds.
            for _ in range(100):
                commands = _random_commands(nvccs[index % len(nvccs)], out, rng)
                runs = (subprocess.run(command, cwd=sources, capture_output=True) for command in commands)
                if all(process.returncode == 0 for process in runs):
                    break
            else:
                sys.exit(f"nothing builds, as in {commands}")
            out.with_suffix(".commands").write_text(json.dumps(commands))


def _launch_all(folder: Path) -> dict[str, object]:
    """Launches the kernels of every file, and returns the fraction of each file's kernels that ran."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    memory = ctypes.c_void_p()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    assert not (cuda.cuCtxSetCurrent(context) or cuda.cuMemAlloc_v2(ctypes.byref(memory), 4))
    fractions: dict[str, object] = {}
    for path in folder.glob("*.fatbin"):
        module = ctypes.c_void_p()
        kernel = ctypes.c_void_p()
        result = ctypes.c_int()
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
        cuda.cuMemsetD32_v2(memory, 0, 1)
        failed = (
            cuda.cuModuleLoadData(ctypes.byref(module), path.read_bytes())
            or cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"k")
            or cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
            or cuda.cuMemcpyDtoH_v2(ctypes.byref(result), memory, 4)
        )
        fractions[path.name] = float(not failed and result.value == 7)
    for path in folder.glob("*.program"):
        fractions[path.name] = int(subprocess.check_output([path])) / 2
    return fractions


def run(folder: Path) -> None:
    """Launches everything with the driver's JIT and without it, and writes the results to driver.json."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    gpu, driver = subprocess.check_output(query, text=True).strip().split(", ")
    results = {"gpu": gpu, "driver": driver}
    for name, variables in (("with_jit", {}), ("native", {"CUDA_DISABLE_PTX_JIT": "1"})):
        environment = {**os.environ, **variables, "CUDA_CACHE_DISABLE": "1"}
        output = subprocess.check_output([sys.executable, __file__, "launch", folder], env=environment)
        results[name] = json.loads(output)
    (folder / "driver.json").write_text(json.dumps(results))


def judge(folder: Path) -> None:
    """Compares the verdict of `audit` on each file with driver.json, and exits 1 on a difference."""
    driver_results = json.loads((folder / "driver.json").read_text())
    gpu = driver_results["gpu"]
    driver = driver_results["driver"]
    total = collections.Counter()
    wrong_count = 0
    for name, fraction in sorted(driver_results["with_jit"].items()):
        status_if_all_ran = "native" if driver_results["native"][name] == 1 else "jit"
        expected = {0: "none", 0.5: "partial", 1: status_if_all_ran}[fraction]
        command = ["kbuild", "audit", folder / name, "--gpu", gpu, "--driver", driver, "--format=json"]
        (verdict,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["gpus"]
        total[expected] += 1
        if verdict["status"] != expected:
            wrong_count += 1
            print(f"{name} is {expected}, not {verdict}: {(folder / name).with_suffix('.commands').read_text()}")
    print(f"{total.total() - wrong_count} of {total.total()} agree with driver {driver}: {dict(total)}")
    sys.exit(bool(wrong_count))


if __name__ == "__main__":
    verb = sys.argv[1]
    folder = Path(sys.argv[2]).absolute()
    if verb == "make":
        make(folder, int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
    elif verb == "launch":
        print(json.dumps(_launch_all(folder)))
    else:
        {"run": run, "judge": judge}[verb](folder)
