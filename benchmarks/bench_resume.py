"""Times builds with an empty cache beside plain nvcc, in the CPU time of all processes. The outputs must be the same.

corpus: 100 of FlashInfer's kernels to cubins, through `kbuild compile`.
torch: eight generated sources of a PyTorch extension, and then an edit of one. HEADERS is torch's include folder.
light: the small sources of a project, and then an edit of every fourth. Give its checkout and compile_commands.json.
single: one small source, and one heavy CUTLASS unit. HEADERS is CUTLASS's include folder.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import peers
from common import KBUILD, SMALL, cpu_seconds, fresh, report, sample, total_cpu_seconds
from user_project import Project

from kbuild.nvcc.toolkits import libraries
from kbuild.nvcc.toolkits.discover import toolkit_from_nvcc_option

_LIBRARIES = ("cublas", "cufft", "curand", "cusolver", "cusparse")
_TORCH_SOURCE = """#include <torch/extension.h>
__global__ void scale_{index}(float* p, int n) {{ if (threadIdx.x < n) p[threadIdx.x] *= {factor}.0f; }}
void launch_{index}(torch::Tensor t) {{ scale_{index}<<<1, 256>>>(t.data_ptr<float>(), t.numel()); }}
"""
_SMALL_SOURCE = "__global__ void k(float* p) { *p = 1; }\nvoid go(float* p) { k<<<1, 1>>>(p); }\n"
_NEW_KERNEL = "\nstatic __global__ void added(int* p) { *p = 1; }\nstatic auto kept [[gnu::used]] = added;\n"
_CUTLASS_SOURCE = """#include <cutlass/gemm/device/gemm.h>
template <class T, class A, class B> using Gemm = cutlass::gemm::device::Gemm<
    T, A, T, B, T, cutlass::layout::RowMajor, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80>;
template <class T, class A, class B> int run() { return int(Gemm<T, A, B>()(typename Gemm<T, A, B>::Arguments())); }
using Row = cutlass::layout::RowMajor;
using Column = cutlass::layout::ColumnMajor;
template <class T> int all() { return run<T, Row, Row>() + run<T, Row, Column>() + run<T, Column, Row>(); }
int go() { return all<cutlass::half_t>() + all<cutlass::bfloat16_t>(); }
"""


def corpus(nvcc: str) -> bool:
    root = sample("resume", 100)
    before = total_cpu_seconds()
    peers.ninja(root, toolkit_from_nvcc_option(nvcc), 2)
    plain_seconds = total_cpu_seconds() - before
    command = [*KBUILD, "compile", f"--nvcc={nvcc}", "--engine=nvcc", "--jobs=2", "--out=out"]
    report("100 corpus entries", cpu_seconds(command, root, fresh("resume-cache")), "nvcc", plain_seconds)
    expected = {path.read_bytes() for path in (root / "ninja-out").glob("*.cubin")}
    differing = [path.name for path in (root / "out").rglob("*.cubin") if path.read_bytes() not in expected]
    # ptxas does not repeat itself on a few large kernels, so each difference gets a second run of nvcc.
    redone = [path for name in differing for path in (root / "ninja-out").glob(f"*-{name}")]
    for path in redone:
        path.unlink()
    peers.ninja(root, toolkit_from_nvcc_option(nvcc), 2)
    varying = [path.name for path in redone if path.read_bytes() not in expected]
    print(f"{len(differing)} cubins differ from nvcc's; on {len(varying)} of them, so do two runs of nvcc", *differing)
    return len(varying) == len(differing)


def _objects(title: str, folder: Path, names: list[str], command: list[str], cache: Path) -> bool:
    """Builds each source with and without the launcher, in turn, so that both meet the same load."""
    plain_seconds = launched_seconds = 0.0
    is_same = True
    for name in names:
        plain_seconds += cpu_seconds([*command, name, "-o", "plain.o"], folder, cache)
        launched_seconds += cpu_seconds(["kbuild-nvcc", *command, name, "-o", "launched.o"], folder, cache)
        for output in ("plain.o", "launched.o"):
            subprocess.run(["objcopy", "--strip-unneeded", folder / output], check=True)
        is_same &= (folder / "plain.o").read_bytes() == (folder / "launched.o").read_bytes()
    report(title if is_same else f"{title}, WHICH DIFFERS", launched_seconds, "nvcc", plain_seconds)
    return is_same


def _warm_cache(nvcc: str, folder: Path, flags: list[str]) -> Path:
    """Returns a cache that knows the compilers, as a user's has for long, and holds no result of use."""
    (folder / "empty.cu").write_text("")
    cache = fresh("resume-cache")
    cpu_seconds(["env", "KBUILD_RESUME=0", "kbuild-nvcc", nvcc, *flags, "empty.cu"], folder, cache)
    return cache


def torch(nvcc: str, headers: Path) -> bool:
    folder = fresh("resume")
    names = [f"op_{index}.cu" for index in range(8)]
    for index, name in enumerate(names):
        (folder / name).write_text(_TORCH_SOURCE.format(index=index, factor=index + 2))
    include_dirs = (headers, headers / "torch/csrc/api/include", sysconfig.get_paths()["include"])
    flags = ["-c", "-MD", "-arch=sm_80", "-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC"]
    flags += [f"-I{include_dir}" for include_dir in include_dirs]
    cache = _warm_cache(nvcc, folder, flags)
    is_same = _objects("eight sources", folder, names, [nvcc, *flags], cache)
    (folder / names[3]).write_text(_TORCH_SOURCE.format(index=3, factor=99))
    return _objects("after an edit", folder, names[3:4], [nvcc, *flags], cache) and is_same


def light(nvcc: str, checkout: Path, compile_commands: Path) -> bool:
    project = Project(checkout, compile_commands)
    release = toolkit_from_nvcc_option(nvcc).release
    libraries.install(release, _LIBRARIES, print)
    # A source that only instantiates templates is small too, but it is not light.
    units = [unit for unit in project.units() if "__global__" in (project.tree / unit.source).read_text()]
    units = [unit for unit in units if (project.tree / unit.source).stat().st_size < SMALL]
    flags = ["-c", "-MD", "-arch=sm_80", *units[0].flags, *(f"-I{folder}" for folder in units[0].include_dirs)]
    flags.append(f"-isystem={libraries.include_dir(release)}")
    names = [unit.source for unit in units]
    cache = _warm_cache(nvcc, project.tree, flags)
    is_same = _objects(f"{len(names)} sources", project.tree, names, [nvcc, *flags], cache)
    edited = names[3::4]
    for name in edited:
        with (project.tree / name).open("a") as source:
            source.write(_NEW_KERNEL)
    return _objects(f"after an edit of {len(edited)}", project.tree, edited, [nvcc, *flags], cache) and is_same


def single(nvcc: str, headers: Path) -> bool:
    folder = fresh("resume")
    flags = ["-c", "-MD", "-arch=sm_80", "-O3", "--expt-relaxed-constexpr", f"-I{headers}"]
    results = []
    for title, text in (("a small source", _SMALL_SOURCE), ("a heavy CUTLASS unit", _CUTLASS_SOURCE)):
        (folder / "k.cu").write_text(text)
        results.append(_objects(title, folder, ["k.cu"], [nvcc, *flags], _warm_cache(nvcc, folder, flags)))
    return all(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    jobs: dict[str, Callable[..., bool]] = {"corpus": corpus, "torch": torch, "light": light, "single": single}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("nvcc")
    parser.add_argument("paths", nargs="*", type=lambda path: Path(path).absolute(), help="what the job takes")
    arguments = parser.parse_args()
    sys.exit(not jobs[arguments.job](arguments.nvcc, *arguments.paths))
