"""Reads the nvcc commands of a `compile_commands.json`, as CMake and ninja write it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kbuild.cuda import commandline
from kbuild.errors import ManifestError
from kbuild.manifest.document import Document
from kbuild.system import files

# These describe one build on one machine, and not the kernel.
_OF_THE_BUILD = {
    *("--compile", "--output-file", "--x", "--compiler-bindir", "--cubin", "--ptx", "--fatbin", "--keep", "--keep-dir"),
    *("--generate-dependencies-with-compile", "--generate-nonsystem-dependencies-with-compile", "--threads"),
    *("--dependency-output", "--dependency-target-name", "--generate-dependency-targets", *commandline.TARGET_OPTIONS),
}


class Compilation(NamedTuple):
    """Paths are absolute."""

    source: str
    targets: tuple[str, ...]
    flags: tuple[str, ...]
    include_dirs: tuple[str, ...]
    forced_includes: tuple[str, ...] = ()


def _is_the_toolkits(folder: str) -> bool:
    parent = os.path.dirname(folder) if os.path.basename(folder) == "cccl" else folder
    return os.path.isfile(os.path.join(parent, "cuda_runtime.h"))


def _compilation(folder: str, source: str, words: Sequence[str]) -> Compilation:
    def absolute(path: str) -> str:
        return os.path.normpath(os.path.join(folder, path.strip('"')))

    def read(name: str) -> str:
        try:
            return os.fsdecode(files.read_file(absolute(name)))
        except OSError as error:
            raise ManifestError(f"{files.shown(absolute(name))}: {error.strerror}; configure the build again") from None

    line = commandline.parse(commandline.expanded(tuple(words), read))
    kept, folders, forced = [], [], []
    for option in line:
        if option.name in ("--include-path", "--system-include"):
            folders += [path for path in map(absolute, option.items) if not _is_the_toolkits(path)]
        elif option.name == "--pre-include":
            forced += [absolute(item) if os.path.exists(absolute(item)) else item for item in option.items]
        elif option.name == "--device-c":
            kept.append("-rdc=true")
        elif option.name not in _OF_THE_BUILD and option.name.startswith("-"):
            kept += option.words
    return Compilation(absolute(source), tuple(line.targets), tuple(kept), tuple(dict.fromkeys(folders)), tuple(forced))


def read(path: str) -> Iterator[Compilation]:
    document = Document.read(path)
    if not isinstance(document.data, list):
        raise document.error((), "not a compile_commands.json, which is a list of commands")
    for index, item in enumerate(document.data):
        try:
            words: Any = item["arguments"] if "arguments" in item else shlex.split(item["command"])
            folder, source = os.path.join(os.path.dirname(path), item["directory"]), item["file"] + ""
            start = next((n for n, word in enumerate(words[:4]) if os.path.basename(word).startswith("nvcc")), None)
            words = [word + "" for word in words]
        except (KeyError, TypeError, ValueError, AttributeError):
            raise document.error(
                (index,), 'a command needs "directory", "file", and "command" or "arguments"'
            ) from None
        if start is not None and (source.endswith((".cu", ".ptx")) or commandline.parse(tuple(words)).forces_cuda):
            end = next((n for n, word in enumerate(words) if word in ("&&", ";")), len(words))
            compilation = _compilation(folder, source, words[start + 1 : end])
            yield (
                compilation
                if source.endswith((".cu", ".ptx"))
                else compilation._replace(flags=(*compilation.flags, "-x=cu"))
            )
