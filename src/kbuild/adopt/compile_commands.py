"""Reads the nvcc commands of a `compile_commands.json`, as CMake and ninja write it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kbuild import files
from kbuild.cuda import flags
from kbuild.cuda.flags import Option
from kbuild.errors import ManifestError
from kbuild.manifest.document import Document

# These describe one build on one machine, and not the kernel.
_OF_THE_BUILD = {
    *("--compile", "--output-file", "--x", "--compiler-bindir", "--cubin", "--ptx", "--fatbin", "--keep", "--keep-dir"),
    *("--generate-dependencies-with-compile", "--generate-nonsystem-dependencies-with-compile", "--threads"),
    *("--dependency-output", "--dependency-target-name", "--generate-dependency-targets", *flags.TARGET_OPTIONS),
}


class Kernel(NamedTuple):
    """Paths are absolute."""

    source: str
    targets: tuple[str, ...]
    flags: tuple[str, ...]
    include_dirs: tuple[str, ...]
    forced_includes: tuple[str, ...] = ()


def _is_the_toolkits(folder: str) -> bool:
    parent = os.path.dirname(folder) if os.path.basename(folder) == "cccl" else folder
    return os.path.isfile(os.path.join(parent, "cuda_runtime.h"))


def _targets(options: Sequence[Option]) -> list[str]:
    """A target for which only PTX is embedded counts too: the source has to build for it."""
    real = [name for _, name in flags.built_targets(options)]
    spelled = " ".join(option.value or "" for option in options if option.name in flags.TARGET_OPTIONS)
    virtual = [f"sm_{number}" for number in re.findall(r"compute_(\d+[af]?)", spelled)]
    covered = {name for name, _ in flags.built_targets(options)}
    return list(dict.fromkeys([*real, *(name for name in virtual if name not in covered)]))


def _kernel(folder: str, source: str, words: Sequence[str]) -> Kernel:
    def absolute(path: str) -> str:
        return os.path.normpath(os.path.join(folder, path.strip('"')))

    def read(name: str) -> str:
        try:
            return os.fsdecode(files.read_file(absolute(name)))
        except OSError as error:
            raise ManifestError(f"{files.shown(absolute(name))}: {error.strerror}; configure the build again") from None

    options = flags.parse(flags.expanded(tuple(words), read))
    kept, folders, forced = [], [], []
    for option in options:
        if option.name in ("--include-path", "--system-include"):
            folders += [path for path in map(absolute, option.items) if not _is_the_toolkits(path)]
        elif option.name == "--pre-include":
            forced += [absolute(item) if os.path.exists(absolute(item)) else item for item in option.items]
        elif option.name == "--device-c":
            kept.append("-rdc=true")
        elif option.name not in _OF_THE_BUILD and option.name.startswith("-"):
            kept += option.words
    return Kernel(absolute(source), tuple(_targets(options)), tuple(kept), tuple(dict.fromkeys(folders)), tuple(forced))


def read(path: str) -> Iterator[Kernel]:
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
        if start is not None and (
            source.endswith((".cu", ".ptx")) or flags.last_value(flags.parse(tuple(words)), "--x") == "cu"
        ):
            end = next((n for n, word in enumerate(words) if word in ("&&", ";")), len(words))
            kernel = _kernel(folder, source, words[start + 1 : end])
            yield kernel if source.endswith((".cu", ".ptx")) else kernel._replace(flags=(*kernel.flags, "-x=cu"))
