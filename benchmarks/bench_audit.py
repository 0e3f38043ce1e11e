"""`audit` beside cuobjdump, which PyPI has as nvidia-cuda-cuobjdump.

usage: bench_audit.py time CUOBJDUMP LIBRARY
       bench_audit.py same CUOBJDUMP WHEEL_OR_BINARY...
       bench_audit.py nvcc CUOBJDUMP NVCC...
       bench_audit.py stubs NVDISASM[,NVDISASM] WHEEL_OR_BINARY...

`same` compares each binary's images, and each kernel's registers, stack and shared memory. `nvcc` does that for a
sample's outputs of every kind. `stubs` disassembles 20 of the stubs that are reported, and 20 of the other kernels of
at most 1 KiB; name an nvdisasm of CUDA 12 too, for targets before sm_75.
"""

from __future__ import annotations

import collections
import itertools
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import zstandard
from common import KBUILD, WORK, fresh, report, timed
from elftools.elf.elffile import ELFFile

from kbuild.audit import coverage, cubin, reading
from kbuild.audit.model import Image, Module
from kbuild.cuda.running import Kind
from kbuild.errors import KbuildError

_SAMPLE = """template <int N> __global__ void __launch_bounds__(1024, 2) spills(float* p) {
  float x[N];
  for (int i = 0; i < N; i++) x[i] = p[i * threadIdx.x];
  __syncthreads();
  for (int i = 0; i < N; i++) p[i] = x[i] * x[N - 1 - i];
}
template __global__ void spills<4>(float*);
template __global__ void spills<64>(float*);
__device__ __noinline__ int deep(int* p, int n) { return n ? deep(p, n - 1) * p[n] + deep(p, n / 2) : 1; }
extern "C" __global__ void recursive(int* p) { *p = deep(p, *p); }
static __global__ void tiled(int* p) { __shared__ int s[300]; s[*p] = 1; __syncthreads(); *p = s[7]; }
void launch(int* p) { tiled<<<1, 1>>>(p); }
"""
_OUTPUTS = {"k.o": "-c", "rdc.o": "-dc", "k.fatbin": "-fatbin", "k.a": "-lib", "k.so": "-shared -Xcompiler=-fPIC"}
_OUTPUTS |= {
    "rdc.so": "-shared -rdc=true -Xcompiler=-fPIC",
    "debug.o": "-c -G",
    "packed.o": "-c -Xfatbin=-compress-all",
}


def _theirs(cuobjdump: str, path: Path) -> collections.Counter[tuple[object, ...]]:
    listed = subprocess.run([cuobjdump, "-lelf", "-lptx", path], capture_output=True, text=True).stdout
    found = collections.Counter(re.findall(r"^(ELF|PTX) file .*\.(sm_\d+)[af]?\.(?:cubin|ptx)$", listed, re.M))
    usage = subprocess.run([cuobjdump, "-res-usage", path], capture_output=True, text=True).stdout
    target = next(iter(found))[1] if found else ""
    for arch, name, *numbers in re.findall(
        r"^arch = (sm_\d+)|^ Function (\S+):\n  REG:(\d+) STACK:(\w+) SHARED:(\d+) .*CONSTANT\[0\]", usage, re.M
    ):
        target = arch or target
        if name:
            found[(target, name, *numbers)] += 1
    return found


def _ours(path: Path) -> collections.Counter[tuple[object, ...]]:
    found: collections.Counter[tuple[object, ...]] = collections.Counter()
    for image in (
        image for module in reading.read([str(path)], with_resources=True).modules for image in module.images
    ):
        target = f"sm_{image.code.target.number}"
        if image.code.kind is not Kind.LTO:
            found["PTX" if image.code.kind is Kind.PTX else "ELF", target] += 1
        for one in image.kernels:
            stack = "UNKNOWN" if one.stack is None else str(one.stack)
            found[target, one.symbol, str(one.registers), stack, str(one.shared)] += 1
    return found


def _binaries(path: Path) -> list[Path]:
    if path.suffix != ".whl":
        return [path]
    with zipfile.ZipFile(path) as wheel:
        names = [name for name in wheel.namelist() if re.search(r"\.(so(\.\d+)*|dll|a|cubin|fatbin)$", name)]
        wheel.extractall(folder := fresh("audit-wheel"), names)
    return [folder / name for name in names]


def same(cuobjdump: str, title: str, paths: list[Path]) -> bool:
    images = kernels = differences = 0
    for path in paths:
        theirs = _theirs(cuobjdump, path)
        try:
            ours = _ours(path)
        except KbuildError as error:
            if "no CUDA kernel" not in str(error) or any(len(key) > 2 for key in theirs):
                raise
            continue
        images += sum(count for key, count in theirs.items() if len(key) == 2)
        kernels += sum(count for key, count in theirs.items() if len(key) > 2)
        for side, only in (("kbuild", ours - theirs), ("cuobjdump", theirs - ours)):
            differences += only.total()
            for key, count in itertools.islice(only.items(), 3):
                print(f"{path.name}: only {side} has {count} of {key}")
    print(f"{title}: {images:,} images, {kernels:,} kernels, {differences:,} differences", flush=True)
    return bool(images) and not differences


def _built_by(nvcc: str) -> list[Path]:
    folder = fresh("audit-outputs")
    (folder / "k.cu").write_text(_SAMPLE)
    codes = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    every = [f"-gencode=arch=compute_{code[3:]},code={code}" for code in (min(codes), codes[-1], "sm_80", "sm_90a")]
    commands = {name: [*flags.split(), *every, "-arch=compute_80"] for name, flags in _OUTPUTS.items()}
    for name, flags in (commands | {f"{code}.cubin": ["-cubin", f"-arch={code}"] for code in codes}).items():
        timed([nvcc, *flags, f"-L{Path(nvcc).parent.parent / 'lib'}", "k.cu", "-o", name], folder)
    return [path for path in folder.iterdir() if path.suffix != ".cu"]


_WRITES = re.compile(r"\s(?:ST|STG|ATOMG?|REDG?|SU(?:ST|ATOM|RED)|UTMA(?:STG|REDG)|UBLK(?:CP|RED))[. ]")


def _cubins(path: Path) -> tuple[list[Module], dict[int, bytes]]:
    """Returns the modules, and the packed bytes of each cubin by the id of its image's `bodies`."""
    contents, read = {}, cubin.read

    def keeping(content: bytes, **options: bool) -> Image:
        image = read(content, **options)
        contents[id(image.bodies)] = zstandard.compress(content, 1)
        return image

    with mock.patch.object(cubin, "read", keeping):
        return reading.read([str(path)], with_resources=True).modules, contents


def _writes_memory(tools: list[str], packed: bytes, symbol: str) -> bool:
    (path := fresh("audit-sample") / "sample.cubin").write_bytes(zstandard.decompress(packed))
    with path.open("rb") as stream:
        index = next(
            n
            for n, one in enumerate(ELFFile(stream).get_section_by_name(".symtab").iter_symbols())
            if one.name == symbol
        )
    runs = (subprocess.run([tool, "-c", "-fun", str(index), path], capture_output=True, text=True) for tool in tools)
    listing = next(run.stdout for run in runs if not run.returncode)
    return bool(_WRITES.search(listing.partition(f".text.{symbol}:")[2].partition("\t.section")[0]))


def stubs(tools: list[str], path: Path) -> bool:
    (modules, contents), chance = _cubins(path), random.Random(0)
    reported, small = [], []
    for module in modules:
        cubins = [image for image in module.images if image.code.kind is Kind.CUBIN]
        for image in cubins:
            gaps = coverage.kernel_gaps(module, image.code)
            named = {symbol for gap in gaps if gap.cause is coverage.Cause.STUB for symbol in gap.symbols}
            for kernel in image.kernels:
                if kernel.symbol in named or kernel.code <= 1024:
                    (reported if kernel.symbol in named else small).append((kernel.symbol, image, cubins))

    def is_stub(symbol: str, image: Image, cubins: list[Image]) -> bool:
        others = (other for other in cubins if other is not image and symbol in other.bodies)
        writing = (_writes_memory(tools, contents[id(other.bodies)], symbol) for other in others)
        return not _writes_memory(tools, contents[id(image.bodies)], symbol) and any(writing)

    alarms = [one[0] for one in chance.sample(reported, min(20, len(reported))) if not is_stub(*one)]
    misses = [one[0] for one in chance.sample(small, min(20, len(small))) if is_stub(*one)]
    print(
        f"{path.name}: {len(reported):,} stubs, with false alarms {alarms}; {len(small):,} others, with misses {misses}"
    )
    return not alarms and not misses


def time(cuobjdump: str, library: str) -> None:
    runs = [
        (timed([*KBUILD, "audit", library], WORK), timed([cuobjdump, "-lelf", "-lptx", library], WORK))
        for _ in range(3)
    ]
    ours, theirs = (sorted(side)[1] for side in zip(*runs, strict=True))
    report("the table", ours.seconds, "cuobjdump", theirs.seconds)
    print(f"memory: kbuild {ours.peak_mib:.0f} MiB, cuobjdump {theirs.peak_mib:.0f} MiB")


if __name__ == "__main__":
    verb, tool, *rest = sys.argv[1:]
    if verb == "time":
        time(tool, *rest)
    elif verb == "stubs":
        sys.exit(sum(not stubs(tool.split(","), Path(one)) for one in rest))
    else:
        results = [same(tool, one, _binaries(Path(one)) if verb == "same" else _built_by(one)) for one in rest]
        sys.exit(not all(results))
