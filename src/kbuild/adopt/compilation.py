"""One source as a project's own build compiles it, less what is of that machine or that run."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kbuild.cuda import commandline
from kbuild.errors import ManifestError
from kbuild.external import known
from kbuild.system import files

_OF_THE_BUILD = {
    *("--compile", "--output-file", "--x", "--compiler-bindir", "--cubin", "--ptx", "--fatbin", "--keep", "--keep-dir"),
    *("--generate-dependencies-with-compile", "--generate-nonsystem-dependencies-with-compile", "--threads"),
    *("--dependency-output", "--dependency-target-name", "--generate-dependency-targets", *commandline.TARGET_OPTIONS),
    *("--library", "--library-path", "--linker-options", "--shared", "--cudart", "--use-local-env"),
}
# Those of one installation of PyTorch.
_OF_ONE_ABI = re.compile(r"-D(?:PYBIND11_(?:COMPILER_TYPE|STDLIB|BUILD_ABI)|_GLIBCXX_USE_CXX11_ABI)=")
_CUDA_SUFFIXES = (".cu", ".ptx")


class Compilation(NamedTuple):
    """Paths are absolute."""

    source: str
    targets: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()
    forced_includes: tuple[str, ...] = ()
    depends: tuple[str, ...] = ()


def _is_the_machines(folder: str) -> bool:
    parent = os.path.dirname(folder) if os.path.basename(folder) == "cccl" else folder
    is_the_toolkits = os.path.isfile(os.path.join(parent, "cuda_runtime.h")) or "NVIDIA GPU Computing Toolkit" in folder
    is_of_a_venv = os.path.isfile(os.path.join(os.path.dirname(folder), "pyvenv.cfg"))
    return is_the_toolkits or is_of_a_venv or folder in ("/usr/include", "/usr/local/include")


def _dependency_at(folder: str, project: str) -> str | None:
    """A copy that the project keeps among its own files is an include folder like any other."""
    is_its_own = files.is_within(folder, project) and "site-packages" not in folder
    if is_its_own:
        return None
    is_of_its_tools = folder.endswith(os.path.join("tools", "util", "include"))
    return known.name_at(
        os.path.join(folder, os.pardir, os.pardir, os.pardir, "include") if is_of_its_tools else folder
    )


def of_command(
    folder: str, words: Sequence[str], project: str, place: Callable[[str], str] = str
) -> Iterator[Compilation]:
    """`words` are nvcc's arguments. `place` says where a path of the build lies in the project."""

    def absolute(path: str) -> str:
        return place(os.path.normpath(os.path.join(folder, path.strip('"'))))

    def read(name: str) -> str:
        try:
            return os.fsdecode(files.read_file(os.path.join(folder, name)))
        except OSError as error:
            raise ManifestError(f"{files.shown(absolute(name))}: {error.strerror}; configure the build again") from None

    line = commandline.parse(commandline.expanded(tuple(words), read))
    inputs = [str(option) for option in line if not option.name.startswith("-")]
    kept, folders, forced, depends = [], [], [], []
    for option in line.without(*_OF_THE_BUILD):
        if option.name in ("--include-path", "--system-include"):
            for path in map(absolute, option.items):
                if name := _dependency_at(path, project):
                    depends.append(name)
                elif not _is_the_machines(path):
                    folders.append(path)
        elif option.name == "--pre-include":
            forced += [absolute(item) if os.path.exists(absolute(item)) else item for item in option.items]
        elif option.name == "--device-c":
            kept.append("-rdc=true")
        elif option.name.startswith("-") and not _OF_ONE_ABI.match(option.words[0]):
            kept += option.words
    # torch brings Python's headers and pybind11's with it.
    depends = [name for name in dict.fromkeys(depends) if "torch" not in depends or name not in ("python", "pybind11")]
    for source in inputs:
        is_cuda = source.lower().endswith(_CUDA_SUFFIXES)
        if is_cuda or (line.forces_cuda and not source.endswith((".o", ".a", ".so", ".obj"))):
            flags = tuple(kept) if is_cuda else (*kept, "-x=cu")
            yield Compilation(
                absolute(source),
                tuple(line.targets),
                flags,
                tuple(dict.fromkeys(folders)),
                tuple(forced),
                tuple(depends),
            )
