"""Compares kbuild's reading of generated `build.toml` files with kernel-builder's own CMake functions.

usage: kernel_builder.py CHECKOUT [COUNT] [SEED]

For each file and each release, it compares whether the builder stops, the targets, the PTX that is embedded and the
kernel's own flags. CHECKOUT is a clone of huggingface/kernels. It needs cmake and no toolkit, and exits 1 on a
difference.
"""

from __future__ import annotations

import json
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from common import fresh

from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.project.manifest.load import load

_COMMIT = "8ac69fc542a4306eade0759ef7c45b4f2ae57df0"
_PLAIN_CAPABILITIES = (
    "7.0",
    "7.2",
    "7.5",
    "8.0",
    "8.6",
    "8.7",
    "8.9",
    "9.0",
    "10.0",
    "10.1",
    "10.3",
    "11.0",
    "12.0",
    "12.1",
)
_SUFFIXED_CAPABILITIES = ("9.0a", "10.0a", "10.0f", "10.1a", "10.3a", "11.0a", "11.0f", "12.0a", "12.0f", "12.1a")
_FLAGS = ("-O3", "-DOWN=1", "--use_fast_math", "-DA=1;-DB=2", "-static-global-template-stub=false")
_RELEASES = [release for release in releases.known() if release >= Release(12, 6)]


class Kernel(NamedTuple):
    """Holds the CUDA settings of one kernel in a `build.toml`."""

    capabilities: list[str]
    flags: list[str]
    minver: str


class Build(NamedTuple):
    """Holds what nvcc is asked to build for one kernel on one release."""

    targets: frozenset[str]
    ptx: frozenset[str]
    flags: tuple[str, ...]


def _template(clone: Path, name: str) -> str:
    """Returns one of the builder's CMake templates, at the pinned commit."""
    path = f"{_COMMIT}:kernel-builder/src/pyproject/templates/{name}"
    return subprocess.check_output(["git", "-C", clone, "show", path], text=True)


def _generate(rng: random.Random) -> Kernel:
    plain_capabilities = rng.sample(_PLAIN_CAPABILITIES, rng.choice([0, 1, 1, 2, 3, 6]))
    capabilities = [capability + rng.choice(["", "", "+PTX"]) for capability in plain_capabilities]
    capabilities += rng.sample(_SUFFIXED_CAPABILITIES, rng.choice([0, 0, 1, 2]))
    rng.shuffle(capabilities)
    minver = rng.choice(["", "", "12.6", "12.8", "12.9", "13.0"])
    return Kernel(capabilities, rng.sample(_FLAGS, rng.randrange(4)), minver)


def _toml(kernel: Kernel) -> str:
    settings = {"cuda-capabilities": kernel.capabilities, "cuda-flags": kernel.flags, "cuda-minver": kernel.minver}
    head = '[general]\nname = "k"\nbackends = ["cuda"]\n[torch]\nsrc = []\n'
    table = '[kernel.k]\nbackend = "cuda"\ndepends = []\nsrc = ["k.cu"]\n'
    return head + table + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value)


def _write_project(clone: Path, folder: Path) -> None:
    """Writes the builder's functions and its choice of default targets as CMake files.

    `message` is redefined to record a fatal error instead of stopping, so that one run covers every kernel.
    """
    preamble = _template(clone, "torch/preamble.cmake")
    start = preamble.index("if(DEFINED CMAKE_CUDA_COMPILER_VERSION")
    (folder / "defaults.cmake").write_text(preamble[start : preamble.index("endif()", start)] + "endif()\n")
    (folder / "functions.cmake").write_text(
        _template(clone, "utils.cmake")
        + _template(clone, "kernel.cmake")
        + "function(message kind)\nif(kind STREQUAL FATAL_ERROR)\nset_property(GLOBAL PROPERTY STOPPED ON)\nendif()\n"
        + "endfunction()\n"
    )


def _run_builder(kernels: list[Kernel], release: Release, folder: Path) -> list[Build | None]:
    """Returns the builder's build of each kernel on a release, or None for a kernel on which the builder stops."""
    lines = [
        "cmake_minimum_required(VERSION 3.26)\nproject(k NONE)\ninclude(functions.cmake)",
        f"set(CUDA_VERSION {release})\nset(CMAKE_CUDA_COMPILER_VERSION {release})\ninclude(defaults.cmake)",
        'cuda_remove_ptx_suffixes(CUDA_ARCHS "${CUDA_DEFAULT_KERNEL_ARCHS}")',
        'set(CUDA_KERNEL_ARCHS "${CUDA_DEFAULT_KERNEL_ARCHS}")\nfile(WRITE seen "")',
    ]
    for number, kernel in enumerate(kernels):
        settings = {
            "CUDA_MINVER": kernel.minver,
            "CUDA_CAPABILITIES": " ".join(kernel.capabilities),
            "CUDA_FLAGS": f'"{";".join(kernel.flags)}"' if kernel.flags else "",
        }
        arguments = " ".join(f"{key} {value}" for key, value in settings.items() if value)
        lines += [
            "set_property(GLOBAL PROPERTY STOPPED OFF)",
            f"cuda_kernel_component(SRC NAME k SOURCES k{number}.cu {arguments})",
            f"get_property(passed SOURCE k{number}.cu PROPERTY COMPILE_OPTIONS)",
            'get_property(stopped GLOBAL PROPERTY STOPPED)\nfile(APPEND seen "${stopped} ${passed}\\n")',
        ]
    (folder / "CMakeLists.txt").write_text("\n".join(lines))
    subprocess.run(["cmake", "-S", folder, "-B", folder / "build"], check=True, stdout=subprocess.DEVNULL)
    builds: list[Build | None] = []
    for line in (folder / "seen").read_text().splitlines():
        stopped, _, options = line.partition(" ")
        words = list(filter(None, re.sub(r"\$<\$<COMPILE_LANGUAGE:CUDA>:|>", "", options).split(";")))
        build = Build(
            frozenset(re.findall(r"code=(sm_\w+)", options)),
            frozenset(f"sm_{arch}" for arch in re.findall(r"code=compute_(\w+)", options)),
            tuple(word for word in words if not word.startswith(("-gencode", "arch="))),
        )
        builds.append(None if stopped == "ON" else build)
    return builds


def _differences(path: Path, builds: dict[Release, Build | None]) -> list[str]:
    """Describes each way in which kbuild's reading of a `build.toml` differs from the builder's builds."""
    manifest = load(str(path))
    differences = []
    kbuild_objects = bool(list(manifest.format.find_incompatibilities(manifest)))
    stopped_releases = [str(release) for release, build in builds.items() if build is None]
    if kbuild_objects != bool(stopped_releases):
        differences.append(f"the builder stops on {stopped_releases}")
    kernel_flags = set(";".join(_FLAGS).split(";"))
    for release, build in builds.items():
        entries = [entry for entry in manifest.entries if release in entry.declared_range]
        flags = entries[0].flags.on(release) if entries else ()
        actual = Build(
            frozenset(entry.arch for entry in entries),
            frozenset(entry.arch for entry in entries if entry.asks_for_ptx),
            tuple(word for word in flags if word in kernel_flags),
        )
        expected = build or Build(frozenset(), frozenset(), ())
        # With no list of capabilities, the builder embeds the PTX of each release's last target. kbuild counts only on
        # the newest one, which is safe.
        is_safe_subset = actual.ptx <= expected.ptx and "cuda-capabilities" not in manifest.document.text
        ptx_agrees = actual.ptx == expected.ptx or is_safe_subset
        # Order is ignored, because a flag that depends on the release is passed after the others.
        flags_agree = sorted(actual.flags) == sorted(expected.flags)
        if not (actual.targets == expected.targets and flags_agree and ptx_agrees):
            differences.append(f"on {release}: {actual}, and the builder has {expected}")
    return differences


def main(clone: Path, count: int = 200, seed: int = 0) -> bool:
    folder = fresh("kernel-builder")
    rng = random.Random(seed)
    kernels = [_generate(rng) for _ in range(count)]
    _write_project(clone, folder)
    builds_by_release = {release: _run_builder(kernels, release, folder) for release in _RELEASES}
    differing_count = stopped_count = 0
    for number, kernel in enumerate(kernels):
        (folder / "build.toml").write_text(_toml(kernel))
        builds = {release: builds_by_release[release][number] for release in _RELEASES}
        if None in builds.values():
            stopped_count += 1
        if differences := _differences(folder / "build.toml", builds):
            differing_count += 1
            print(kernel, differences[0])
    print(f"{count} files on {len(_RELEASES)} releases: the builder stops on {stopped_count}; {differing_count} differ")
    return not differing_count


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), *map(int, sys.argv[2:])))
