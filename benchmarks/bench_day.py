"""Takes a CMake project through a developer's day, with plain nvcc and behind each compiler cache.

Each figure is the CPU time of all processes, as a share of plain nvcc's for the same step of the day. Without --project
it generates eight light sources that share a header with CUB. Every object must have the bytes of nvcc's own.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import peers
from common import fresh, timed, total_cpu_seconds

_CMAKE_LISTS = """cmake_minimum_required(VERSION 3.24)
project(day LANGUAGES CUDA)
configure_file(config.h.in config.h)
file(GLOB sources src/*.cu)
add_library(day OBJECT ${sources})
target_include_directories(day PRIVATE include ${CMAKE_BINARY_DIR})
"""
_HEADER = """#pragma once
#include <cub/block/block_reduce.cuh>
#include <vector>
#include "config.h"
__device__ inline float block_sum(float x) {
  __shared__ cub::BlockReduce<float, THREADS>::TempStorage storage;
  return cub::BlockReduce<float, THREADS>(storage).Sum(x);
}
"""
_SOURCE = """#include "common.cuh"
__global__ void sum_{index}(const float* in, float* out) {{
  float total = block_sum(in[threadIdx.x] * {index}.5f);
  if (threadIdx.x == 0) *out = total;
}}
void launch_{index}(const std::vector<float*>& buffers) {{ sum_{index}<<<1, THREADS>>>(buffers[0], buffers[1]); }}
"""
_NEW_KERNEL = "\n__global__ void added_kernel_{}(int* p) {{ *p = threadIdx.x; }}\n"


class Project(NamedTuple):
    tree: Path
    header: str  # one that many sources include
    source: str
    cmake_arguments: list[str]
    targets: list[str]


def generate() -> Project:
    tree = fresh("day-project")
    texts = {"CMakeLists.txt": _CMAKE_LISTS, "config.h.in": "#define THREADS 128\n", "include/common.cuh": _HEADER}
    texts |= {f"src/sum_{index}.cu": _SOURCE.format(index=index) for index in range(8)}
    for name, text in texts.items():
        (tree / name).parent.mkdir(exist_ok=True)
        (tree / name).write_text(text)
    return Project(tree, "include/common.cuh", "src/sum_3.cu", [], [])


def _stripped(path: Path) -> bytes:
    """Returns an object without the temporary name that nvcc leaves in it."""
    subprocess.run(["objcopy", "--strip-unneeded", path, copy := path.with_suffix(".stripped")], check=True)
    return copy.read_bytes()


class Day:
    """Runs the day's builds with one launcher. Every day has the same folders, so that its objects can be compared."""

    def __init__(self, project: Project, nvcc: str, launcher: str, environment: Mapping[str, object]) -> None:
        self._project = project
        self._nvcc = nvcc
        self._launcher = launcher
        self._environment = dict(environment)
        self._root = fresh("day")
        self.seconds: dict[str, float] = {}
        self.objects: dict[tuple[str, str], bytes] = {}

    def configure(self, checkout: str, folder: str = "build") -> Path:
        tree = self._root / checkout
        if not tree.exists():
            shutil.copytree(self._project.tree, tree, ignore=shutil.ignore_patterns(".git"))
        settings = [f"-DCMAKE_CUDA_COMPILER={self._nvcc}", f"-DCMAKE_CUDA_COMPILER_LAUNCHER={self._launcher}"]
        settings += ["-DCMAKE_CUDA_ARCHITECTURES=80", "-DCMAKE_BUILD_TYPE=Release", *self._project.cmake_arguments]
        timed(["cmake", "-GNinja", "-B", folder, *settings], tree, self._environment)
        return tree / folder

    def build(self, title: str, folder: Path, statuses: Sequence[int] = (0,), **variables: object) -> None:
        # No cache trusts a file that was written a moment ago.
        time.sleep(2)
        before = total_cpu_seconds()
        timed(["ninja", "-j2", *self._project.targets], folder, {**self._environment, **variables}, ok=statuses)
        self.seconds[title] = total_cpu_seconds() - before
        if "base folder" not in title:
            self.objects |= {(title, path.name): _stripped(path) for path in folder.rglob("*.cu.o")}

    def run(self) -> None:
        first = self.configure("first")
        header, source = (first.parent / name for name in (self._project.header, self._project.source))
        self.build("cold", first)
        source.write_text(source.read_text() + _NEW_KERNEL.format(1))
        self.build("an edit of a kernel", first)
        text = source.read_text()
        source.write_text(f"{text}int typo = nope;\n")
        self.build("a typo", first, statuses=range(1, 256))
        shutil.copy(self._project.tree / self._project.source, source)
        self.build("(the edit undone)", first)
        if not self._launcher:
            # Plain nvcc does all of its work again in each of the other steps.
            self.seconds["a new build folder"] = self.seconds["with a base folder"] = self.seconds["cold"]
        else:
            self.build("a new build folder", self.configure("first", "another-build"))
        self.build("a second checkout", self.configure("second"))
        header.write_text(f"// A comment.\n{header.read_text()}")
        self.build("a comment in a shared header", first)
        if self._launcher:
            base = {"KBUILD_BASE_DIR": self._root}
            self.build("(the first build with a base folder)", self.configure("third"), **base)
            self.build("with a base folder", self.configure("fourth"), **base)


@contextlib.contextmanager
def _environment_of(launcher: str, root: Path) -> Iterator[dict[str, object]]:
    cache = fresh("day-cache")
    if launcher == "sccache":
        with peers.sccache(root, {"SCCACHE_DIR": cache}) as environment:
            yield environment
    else:
        yield {"KBUILD_CACHE_DIR": cache, **peers.ccache(root, cache)}


def main(project: Project, nvcc: str, launchers: list[str]) -> bool:
    days = {}
    for launcher in ("", *launchers):
        with _environment_of(launcher, fresh("day")) as environment:
            # Each cache identifies the compilers once, as a user's did long ago.
            (warm_up := fresh("day-warm-up") / "k.cu").write_text("")
            timed([*launcher.split(), nvcc, "-c", warm_up.name], warm_up.parent, environment)
            days[launcher] = Day(project, nvcc, launcher, environment)
            days[launcher].run()
    plain = days.pop("")
    print(f"{'':32}{'nvcc':>9}", *(f"{launcher:>12}" for launcher in launchers))
    for title, seconds in plain.seconds.items():
        if not title.startswith("("):
            print(f"{title:32}{seconds:7.1f} s", *(f"{day.seconds[title] / seconds:12.2f}" for day in days.values()))
    objects = days["kbuild-nvcc"].objects
    differing = [name for name, content in plain.objects.items() if objects[name] != content]
    print(f"{len(differing)} of kbuild-nvcc's {len(plain.objects)} objects differ from nvcc's", *differing[:5])
    return not differing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nvcc", type=os.path.abspath)
    parser.add_argument("--peers", type=str.split, default="ccache sccache")
    parser.add_argument("--project", nargs=3, metavar=("CHECKOUT", "HEADER", "SOURCE"), help="and two files to edit")
    parser.add_argument("--cmake", type=str.split, default=[], help="the project's own arguments for cmake")
    parser.add_argument("--targets", type=str.split, default=[], help="what ninja is to build")
    arguments = parser.parse_args()
    if arguments.project:
        checkout, *names = arguments.project
        chosen = Project(Path(checkout).absolute(), *names, arguments.cmake, arguments.targets)
    else:
        chosen = generate()
    sys.exit(not main(chosen, arguments.nvcc, ["kbuild-nvcc", *arguments.peers]))
