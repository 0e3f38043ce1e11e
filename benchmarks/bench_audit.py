"""Compares the speed and the results of `audit` with those of cuobjdump, which PyPI has as nvidia-cuda-cuobjdump.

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
from kbuild.cuda.running import ImageKind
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
_FLAGS_BY_OUTPUT = {
    "k.o": "-c",
    "rdc.o": "-dc",
    "k.fatbin": "-fatbin",
    "k.a": "-lib",
    "k.so": "-shared -Xcompiler=-fPIC",
    "rdc.so": "-shared -rdc=true -Xcompiler=-fPIC",
    "debug.o": "-c -G",
    "packed.o": "-c -Xfatbin=-compress-all",
}


# Counts a binary's images by (format, target), and its kernels by (target, symbol, registers, stack, shared memory).
Inventory = collections.Counter[tuple[object, ...]]


def _cuobjdump_inventory(cuobjdump: str, path: Path) -> Inventory:
    listing = subprocess.run([cuobjdump, "-lelf", "-lptx", path], capture_output=True, text=True).stdout
    inventory = Inventory(re.findall(r"^(ELF|PTX) file .*\.(sm_\d+)[af]?\.(?:cubin|ptx)$", listing, re.M))
    usage = subprocess.run([cuobjdump, "-res-usage", path], capture_output=True, text=True).stdout
    # Kernels that come before any `arch` line belong to the first image.
    target = next(iter(inventory))[1] if inventory else ""
    for arch, name, *numbers in re.findall(
        r"^arch = (sm_\d+)|^ Function (\S+):\n  REG:(\d+) STACK:(\w+) SHARED:(\d+) .*CONSTANT\[0\]", usage, re.M
    ):
        target = arch or target
        if name:
            inventory[(target, name, *numbers)] += 1
    return inventory


def _kbuild_inventory(path: Path) -> Inventory:
    inventory = Inventory()
    for module in reading.read([str(path)], with_resources=True).modules:
        for image in module.images:
            target = f"sm_{image.code.target.number}"
            if image.code.kind is not ImageKind.LTO:
                image_format = "PTX" if image.code.kind is ImageKind.PTX else "ELF"
                inventory[image_format, target] += 1
            for kernel in image.kernels:
                stack = "UNKNOWN" if kernel.stack is None else str(kernel.stack)
                inventory[target, kernel.symbol, str(kernel.registers), stack, str(kernel.shared)] += 1
    return inventory


def _binaries(path: Path) -> list[Path]:
    """Unpacks and returns the binaries of a wheel. Any other file is taken to be a binary itself."""
    if path.suffix != ".whl":
        return [path]
    with zipfile.ZipFile(path) as wheel:
        names = [name for name in wheel.namelist() if re.search(r"\.(so(\.\d+)*|dll|a|cubin|fatbin)$", name)]
        folder = fresh("audit-wheel")
        wheel.extractall(folder, names)
    return [folder / name for name in names]


def agrees_with_cuobjdump(cuobjdump: str, title: str, paths: list[Path]) -> bool:
    """Prints how the two tools differ on these binaries. Returns True if there are images and no differences."""
    images = kernels = differences = 0
    for path in paths:
        expected = _cuobjdump_inventory(cuobjdump, path)
        image_count = sum(count for key, count in expected.items() if len(key) == 2)
        kernel_count = expected.total() - image_count
        try:
            actual = _kbuild_inventory(path)
        except KbuildError as error:
            if "no CUDA kernel" not in str(error) or kernel_count:
                raise
            continue
        images += image_count
        kernels += kernel_count
        for tool, surplus in (("kbuild", actual - expected), ("cuobjdump", expected - actual)):
            differences += surplus.total()
            for key, count in itertools.islice(surplus.items(), 3):
                print(f"{path.name}: only {tool} has {count} of {key}")
    print(f"{title}: {images:,} images, {kernels:,} kernels, {differences:,} differences", flush=True)
    return bool(images) and not differences


def _build_samples(nvcc: str) -> list[Path]:
    """Compiles the sample to every kind of output, and to a cubin for each target."""
    folder = fresh("audit-outputs")
    (folder / "k.cu").write_text(_SAMPLE)
    codes = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    gencodes = [f"-gencode=arch=compute_{code[3:]},code={code}" for code in (min(codes), codes[-1], "sm_80", "sm_90a")]
    builds = {name: [*flags.split(), *gencodes, "-arch=compute_80"] for name, flags in _FLAGS_BY_OUTPUT.items()}
    builds |= {f"{code}.cubin": ["-cubin", f"-arch={code}"] for code in codes}
    for name, flags in builds.items():
        timed([nvcc, *flags, f"-L{Path(nvcc).parent.parent / 'lib'}", "k.cu", "-o", name], folder)
    return [path for path in folder.iterdir() if path.suffix != ".cu"]


_WRITES = re.compile(r"\s(?:ST|STG|ATOMG?|REDG?|SU(?:ST|ATOM|RED)|UTMA(?:STG|REDG)|UBLK(?:CP|RED))[. ]")


def _read_with_cubins(path: Path) -> tuple[list[Module], dict[int, bytes]]:
    """Returns the modules, and the compressed bytes of each cubin by the id of its image's `bodies`."""
    contents = {}
    real_read = cubin.read

    def read_and_keep(content: bytes, **options: bool) -> Image:
        image = real_read(content, **options)
        contents[id(image.bodies)] = zstandard.compress(content, 1)
        return image

    with mock.patch.object(cubin, "read", read_and_keep):
        return reading.read([str(path)], with_resources=True).modules, contents


def _writes_memory(tools: list[str], compressed_cubin: bytes, symbol: str) -> bool:
    """Disassembles a kernel with the first nvdisasm that can, and tells whether it has a store or an atomic."""
    path = fresh("audit-sample") / "sample.cubin"
    path.write_bytes(zstandard.decompress(compressed_cubin))
    with path.open("rb") as stream:
        symbols = ELFFile(stream).get_section_by_name(".symtab").iter_symbols()
        index = next(number for number, elf_symbol in enumerate(symbols) if elf_symbol.name == symbol)
    runs = (subprocess.run([tool, "-c", "-fun", str(index), path], capture_output=True, text=True) for tool in tools)
    listing = next(run.stdout for run in runs if not run.returncode)
    body = listing.partition(f".text.{symbol}:")[2].partition("\t.section")[0]
    return bool(_WRITES.search(body))


def stubs_are_right(tools: list[str], path: Path) -> bool:
    """Checks a sample of the stubs that `audit` reports, and of the small kernels that it does not, with nvdisasm."""
    modules, contents = _read_with_cubins(path)
    rng = random.Random(0)
    stubs = []
    small_kernels = []
    for module in modules:
        cubins = [image for image in module.images if image.code.kind is ImageKind.CUBIN]
        for image in cubins:
            stub_symbols = set()
            for gap in coverage.kernel_gaps(module, image.code):
                if gap.cause is coverage.Cause.STUB:
                    stub_symbols.update(gap.symbols)
            for kernel in image.kernels:
                if kernel.symbol in stub_symbols:
                    stubs.append((kernel.symbol, image, cubins))
                elif kernel.code <= 1024:
                    small_kernels.append((kernel.symbol, image, cubins))

    def is_stub(symbol: str, image: Image, cubins: list[Image]) -> bool:
        """Tells whether the kernel writes no memory in this cubin, although it does in another."""
        if _writes_memory(tools, contents[id(image.bodies)], symbol):
            return False
        siblings = [sibling for sibling in cubins if sibling is not image and symbol in sibling.bodies]
        return any(_writes_memory(tools, contents[id(sibling.bodies)], symbol) for sibling in siblings)

    stub_sample = rng.sample(stubs, min(20, len(stubs)))
    small_sample = rng.sample(small_kernels, min(20, len(small_kernels)))
    false_alarms = [symbol for symbol, image, cubins in stub_sample if not is_stub(symbol, image, cubins)]
    misses = [symbol for symbol, image, cubins in small_sample if is_stub(symbol, image, cubins)]
    print(
        f"{path.name}: {len(stubs):,} stubs, with false alarms {false_alarms}; "
        f"{len(small_kernels):,} others, with misses {misses}"
    )
    return not false_alarms and not misses


def compare_speed(cuobjdump: str, library: str) -> None:
    """Prints each tool's time and memory, from the median of three runs."""
    kbuild_runs = []
    peer_runs = []
    for _ in range(3):
        kbuild_runs.append(timed([*KBUILD, "audit", library], WORK))
        peer_runs.append(timed([cuobjdump, "-lelf", "-lptx", library], WORK))
    kbuild_run = sorted(kbuild_runs)[1]
    peer_run = sorted(peer_runs)[1]
    report("the table", kbuild_run.seconds, "cuobjdump", peer_run.seconds)
    print(f"memory: kbuild {kbuild_run.peak_mib:.0f} MiB, cuobjdump {peer_run.peak_mib:.0f} MiB")


if __name__ == "__main__":
    verb, tool, *arguments = sys.argv[1:]
    if verb == "time":
        compare_speed(tool, *arguments)
    elif verb == "stubs":
        sys.exit(sum(not stubs_are_right(tool.split(","), Path(argument)) for argument in arguments))
    else:
        results = []
        for argument in arguments:
            paths = _binaries(Path(argument)) if verb == "same" else _build_samples(argument)
            results.append(agrees_with_cuobjdump(tool, argument, paths))
        sys.exit(not all(results))
