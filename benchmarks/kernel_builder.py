"""Holds kbuild's reading of generated `build.toml` files against kernel-builder's own CMake functions.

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
_PLAIN = ("7.0", "7.2", "7.5", "8.0", "8.6", "8.7", "8.9", "9.0", "10.0", "10.1", "10.3", "11.0", "12.0", "12.1")
_SPECIFIC = ("9.0a", "10.0a", "10.0f", "10.1a", "10.3a", "11.0a", "11.0f", "12.0a", "12.0f", "12.1a")
_FLAGS = ("-O3", "-DOWN=1", "--use_fast_math", "-DA=1;-DB=2", "-static-global-template-stub=false")
_RELEASES = [release for release in releases.known() if release >= Release(12, 6)]


class Kernel(NamedTuple):
    capabilities: list[str]
    flags: list[str]
    minver: str


class Build(NamedTuple):
    """What is asked of nvcc for one kernel on one release."""

    targets: frozenset[str]
    ptx: frozenset[str]
    flags: tuple[str, ...]


def _template(clone: Path, name: str) -> str:
    path = f"{_COMMIT}:kernel-builder/src/pyproject/templates/{name}"
    return subprocess.check_output(["git", "-C", clone, "show", path], text=True)


def _generate(chance: random.Random) -> Kernel:
    plain = [one + chance.choice(["", "", "+PTX"]) for one in chance.sample(_PLAIN, chance.choice([0, 1, 1, 2, 3, 6]))]
    capabilities = plain + chance.sample(_SPECIFIC, chance.choice([0, 0, 1, 2]))
    chance.shuffle(capabilities)
    minver = chance.choice(["", "", "12.6", "12.8", "12.9", "13.0"])
    return Kernel(capabilities, chance.sample(_FLAGS, chance.randrange(4)), minver)


def _toml(kernel: Kernel) -> str:
    given = {"cuda-capabilities": kernel.capabilities, "cuda-flags": kernel.flags, "cuda-minver": kernel.minver}
    head = '[general]\nname = "k"\nbackends = ["cuda"]\n[torch]\nsrc = []\n'
    table = '[kernel.k]\nbackend = "cuda"\ndepends = []\nsrc = ["k.cu"]\n'
    return head + table + "".join(f"{key} = {json.dumps(value)}\n" for key, value in given.items() if value)


def _write_project(clone: Path, folder: Path) -> None:
    """The builder's functions and its choice of default targets. Its fatal errors are recorded, so that it goes on."""
    preamble = _template(clone, "torch/preamble.cmake")
    start = preamble.index("if(DEFINED CMAKE_CUDA_COMPILER_VERSION")
    (folder / "defaults.cmake").write_text(preamble[start : preamble.index("endif()", start)] + "endif()\n")
    (folder / "functions.cmake").write_text(
        _template(clone, "utils.cmake")
        + _template(clone, "kernel.cmake")
        + "function(message kind)\nif(kind STREQUAL FATAL_ERROR)\nset_property(GLOBAL PROPERTY STOPPED ON)\nendif()\n"
        + "endfunction()\n"
    )


def _theirs(kernels: list[Kernel], release: Release, folder: Path) -> list[Build | None]:
    """None where the builder stops."""
    lines = [
        "cmake_minimum_required(VERSION 3.26)\nproject(k NONE)\ninclude(functions.cmake)",
        f"set(CUDA_VERSION {release})\nset(CMAKE_CUDA_COMPILER_VERSION {release})\ninclude(defaults.cmake)",
        'cuda_remove_ptx_suffixes(CUDA_ARCHS "${CUDA_DEFAULT_KERNEL_ARCHS}")',
        'set(CUDA_KERNEL_ARCHS "${CUDA_DEFAULT_KERNEL_ARCHS}")\nfile(WRITE seen "")',
    ]
    for number, kernel in enumerate(kernels):
        given = {
            "CUDA_MINVER": kernel.minver,
            "CUDA_CAPABILITIES": " ".join(kernel.capabilities),
            "CUDA_FLAGS": kernel.flags and f'"{";".join(kernel.flags)}"',
        }
        arguments = " ".join(f"{key} {value}" for key, value in given.items() if value)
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
            frozenset(f"sm_{one}" for one in re.findall(r"code=compute_(\w+)", options)),
            tuple(word for word in words if not word.startswith(("-gencode", "arch="))),
        )
        builds.append(None if stopped == "ON" else build)
    return builds


def _differences(path: Path, theirs: dict[Release, Build | None]) -> list[str]:
    manifest, found = load(str(path)), []
    if bool(list(manifest.format.objections(manifest))) != (None in theirs.values()):
        found.append(f"the builder stops on {[str(one) for one, build in theirs.items() if not build]}")
    own = {word for flag in _FLAGS for word in flag.split(";")}
    for release, build in theirs.items():
        entries = [entry for entry in manifest.entries if release in entry.declared_range]
        ours = Build(
            frozenset(entry.arch for entry in entries),
            frozenset(entry.arch for entry in entries if entry.asks_for_ptx),
            tuple(word for entry in entries[:1] for word in entry.flags.on(release) if word in own),
        )
        build = build or Build(frozenset(), frozenset(), ())
        # With no list, the builder embeds the PTX of each release's last target, and kbuild counts on the newest alone.
        is_as_safe = ours.ptx <= build.ptx and "cuda-capabilities" not in manifest.document.text
        # A flag that comes with a release is passed after the others.
        if (ours.targets, sorted(ours.flags)) != (build.targets, sorted(build.flags)) or not (
            ours.ptx == build.ptx or is_as_safe
        ):
            found.append(f"on {release}: {ours}, and the builder has {build}")
    return found


def main(clone: Path, count: int = 200, seed: int = 0) -> bool:
    folder, chance = fresh("kernel-builder"), random.Random(seed)
    kernels = [_generate(chance) for _ in range(count)]
    _write_project(clone, folder)
    theirs = {release: _theirs(kernels, release, folder) for release in _RELEASES}
    differing = stopping = 0
    for number, kernel in enumerate(kernels):
        (folder / "build.toml").write_text(_toml(kernel))
        builds = {release: theirs[release][number] for release in _RELEASES}
        stopping += None in builds.values()
        if found := _differences(folder / "build.toml", builds):
            differing += 1
            print(kernel, found[0])
    print(f"{count} files on {len(_RELEASES)} releases: the builder stops on {stopping}; {differing} differ")
    return not differing


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), *map(int, sys.argv[2:])))
