"""`audit` against a real driver, on generated mixes of targets, releases and compression.

usage: stress_audit.py make FOLDER MIXES SEED NVCC...
       stress_audit.py run FOLDER      on the GPU; it needs only Python, and writes FOLDER/driver.json
       stress_audit.py judge FOLDER

Four in five are fatbins. The others are programs of two modules, some of them device-linked. Each runs with the
driver's JIT and without, which tells what is native.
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
_PACKING = ("", "-Xfatbin=-compress-all", "--no-compress", *(f"--compress-mode={one}" for one in ("size", "speed")))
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


def _flags(chance: random.Random) -> list[str]:
    if chance.random() < 0.15:
        return [f"-arch=sm_{chance.choice(_TARGETS)}", *chance.choice(_PACKING).split()]
    flags = []
    for number in dict.fromkeys(chance.sample(_TARGETS, chance.randint(1, 3))):
        code = chance.choice(("sm_{0}", "sm_{0}", "compute_{0}", "[sm_{0},compute_{0}]")).format(number)
        flags.append(f"-gencode=arch=compute_{number},code={code}")
    return [*flags, *chance.choice(_PACKING).split()]


def _commands(nvcc: str, out: Path, chance: random.Random) -> list[list[str]]:
    flags = _flags(chance)
    if out.suffix == ".fatbin":
        return [[nvcc, "-fatbin", *flags, "k.cu", "-o", str(out)]]
    libraries = f"-L{Path(nvcc).parent.parent / 'lib'}"
    if chance.random() < 0.5:
        return [[nvcc, "-rdc=true", *flags, libraries, "a.cu", "b.cu", "main.cpp", "-o", str(out)]]
    link = [nvcc, *flags, libraries, "a.o", "b.o", "main.cpp", "-o", str(out)]
    return [[nvcc, "-c", *flags, "a.cu"], [nvcc, "-c", *_flags(chance), "b.cu"], link]


def make(folder: Path, count: int, seed: int, nvccs: list[str]) -> None:
    chance = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as sources:
        texts = {f"{name}.cu": (_KERNEL + _LAUNCH).format(name) for name in "ab"}
        for name, text in {**texts, "k.cu": _KERNEL.format("k"), "main.cpp": _MAIN}.items():
            Path(sources, name).write_text(text)
        for index in range(count):
            out = folder / f"{index:03}.{'fatbin' if index % 5 else 'program'}"
            # A release lacks some targets and flags.
            for _ in range(100):
                commands = _commands(nvccs[index % len(nvccs)], out, chance)
                if not any(subprocess.run(one, cwd=sources, capture_output=True).returncode for one in commands):
                    break
            else:
                sys.exit(f"nothing builds, as in {commands}")
            out.with_suffix(".commands").write_text(json.dumps(commands))


def _launched(folder: Path) -> dict[str, object]:
    """How many of each file's kernels ran."""
    cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    assert not (cuda.cuCtxSetCurrent(context) or cuda.cuMemAlloc_v2(ctypes.byref(memory), 4))
    found: dict[str, object] = {}
    for path in folder.glob("*.fatbin"):
        module, kernel, got = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
        cuda.cuMemsetD32_v2(memory, 0, 1)
        failed = (
            cuda.cuModuleLoadData(ctypes.byref(module), path.read_bytes())
            or cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"k")
            or cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
            or cuda.cuMemcpyDtoH_v2(ctypes.byref(got), memory, 4)
        )
        found[path.name] = float(not failed and got.value == 7)
    for path in folder.glob("*.program"):
        found[path.name] = int(subprocess.check_output([path])) / 2
    return found


def run(folder: Path) -> None:
    query = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    found = dict(zip(("gpu", "driver"), subprocess.check_output(query, text=True).strip().split(", "), strict=True))
    for name, variables in (("with_jit", {}), ("native", {"CUDA_DISABLE_PTX_JIT": "1"})):
        environment = {**os.environ, **variables, "CUDA_CACHE_DISABLE": "1"}
        found[name] = json.loads(subprocess.check_output([sys.executable, __file__, "launch", folder], env=environment))
    (folder / "driver.json").write_text(json.dumps(found))


def judge(folder: Path) -> None:
    seen, total, wrong = json.loads((folder / "driver.json").read_text()), collections.Counter(), 0
    for name, share in sorted(seen["with_jit"].items()):
        expected = {0: "none", 0.5: "partial", 1: "native" if seen["native"][name] == 1 else "jit"}[share]
        command = ["kbuild", "audit", folder / name, "--gpu", seen["gpu"], "--driver", seen["driver"], "--format=json"]
        (verdict,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["gpus"]
        total[expected] += 1
        if verdict["status"] != expected:
            wrong += 1
            print(f"{name} is {expected}, not {verdict}: {(folder / name).with_suffix('.commands').read_text()}")
    print(f"{total.total() - wrong} of {total.total()} agree with driver {seen['driver']}: {dict(total)}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    verb, where = sys.argv[1], Path(sys.argv[2]).absolute()
    if verb == "make":
        make(where, int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
    elif verb == "launch":
        print(json.dumps(_launched(where)))
    else:
        {"run": run, "judge": judge}[verb](where)
