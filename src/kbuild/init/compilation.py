"""One source as a project's own build compiles it, less what is of that machine or that run."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kbuild.compiling import environment as variables
from kbuild.cuda import gencode
from kbuild.cuda.commandline import HOST_SUFFIXES, Option
from kbuild.cuda.options import Role, with_role
from kbuild.errors import ManifestError
from kbuild.init.call import CUDA_SUFFIXES, Call, Tool, host_options
from kbuild.project.dependencies import known
from kbuild.system import files

# These name outputs, or bear on the link alone.
_OF_THE_BUILD = with_role(Role.STAGE, Role.QUESTION, Role.DEPFILE, Role.FILES, Role.PARALLEL)
_OF_THE_BUILD |= with_role(Role.LINK, Role.LANGUAGE, Role.TARGET) | {"-MP", "-Xlinker", "-S"}
# Those of one installation of PyTorch.
_OF_ONE_ABI = re.compile(r"-D(?:PYBIND11_(?:COMPILER_TYPE|STDLIB|BUILD_ABI)|_GLIBCXX_USE_CXX11_ABI)=")
_PATH_OPTIONS = {"--include-path": "-I", "--system-include": "-isystem", "--pre-include": "-include"}
_NAMES_A_PATH = ("-I", "-i")
_LINKED = (".o", ".a", ".so", ".obj")


class Compilation(NamedTuple):
    """Paths are absolute."""

    source: str
    targets: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # as nvcc takes them
    include_dirs: tuple[str, ...] = ()
    path_flags: tuple[tuple[str, str], ...] = ()  # such as -isystem, each with its path
    depends: tuple[str, ...] = ()
    gencode: tuple[tuple[str, ...], ...] = ()  # the target flags of each command that compiles it
    by_host: bool = False  # the host compiler gets it, and not nvcc
    linked_into: tuple[str, ...] = ()

    @property
    def searched_dirs(self) -> tuple[str, ...]:
        return (*self.include_dirs, *(path for flag, path in self.path_flags if flag == "-isystem"))


def _is_the_machines(folder: str) -> bool:
    parent = os.path.dirname(folder) if os.path.basename(folder) == "cccl" else folder
    is_the_toolkits = os.path.isfile(os.path.join(parent, "cuda_runtime.h")) or "NVIDIA GPU Computing Toolkit" in folder
    is_of_a_venv = os.path.isfile(os.path.join(os.path.dirname(folder), "pyvenv.cfg"))
    is_a_missing_toolkit = not os.path.isdir(folder) and re.search(r"/cuda[-\d.]*/(?:targets/[^/]+/)?include$", parent)
    return (
        is_the_toolkits
        or is_of_a_venv
        or bool(is_a_missing_toolkit)
        or folder in ("/usr/include", "/usr/local/include")
    )


def _dependency_at(folder: str, project: str) -> str | None:
    """A copy that the project keeps among its own files is an include folder like any other."""
    is_its_own = files.is_within(folder, project) and "site-packages" not in folder
    if is_its_own:
        return None
    is_of_its_tools = folder.endswith(os.path.join("tools", "util", "include"))
    return known.name_at(
        os.path.join(folder, os.pardir, os.pardir, os.pardir, "include") if is_of_its_tools else folder
    )


def _through_nvcc(option: Option) -> Option:
    """One of the host compiler's, as nvcc is told to pass it on."""
    if option.known or option.name in _OF_THE_BUILD or not option.name.startswith("-"):
        return option
    value = ",".join(word.replace(",", "\\,") for word in option.words)
    return Option("--compiler-options", value, (f"-Xcompiler={value}",))


def _options(call: Call) -> Iterator[Option]:
    """As nvcc takes them. A path that is meant for the host compiler is brought out, to be made relative."""
    if call.tool is Tool.HOST:
        for index, option in enumerate(call.line.options):
            # nvcc would move the -U of `-UX -DX=2` to the end.
            later = (one.value or "" for one in call.line.options[index:] if one.name == "--define-macro")
            is_undone = option.name == "--undefine-macro" and option.value in [one.partition("=")[0] for one in later]
            if not (is_undone or option.name.startswith("-Wl,")):
                yield _through_nvcc(option)
        return
    of_host = call.line.of_host.words
    if has_paths := any(word.startswith(_NAMES_A_PATH) for word in of_host):
        for option in host_options(of_host):
            yield option if option.name in _PATH_OPTIONS else _through_nvcc(option._replace(known=False))
    for option in call.line:
        is_forwarded = option.name == "--compiler-options" or call.line.forwards(option)
        if not (has_paths and is_forwarded):
            yield option


class Translator:
    """From calls to compilations."""

    def __init__(self, project: str, seen_at: str, warn: Callable[[str], object]) -> None:
        """`seen_at` is where the build saw the project."""
        self._project = project
        self._seen_at = seen_at
        self._warn = warn

    def place(self, call: Call, path: str) -> str:
        """Where a path of the build really lies."""
        located, above = call.locate(path), os.path.dirname(self._seen_at)
        if self._seen_at == self._project or not files.is_within(located, above):
            return located
        return os.path.normpath(os.path.dirname(self._project) + located[len(above) :])

    def _from_the_environment(self, call: Call) -> Iterator[Option]:
        for name, value in call.environment.items():
            if name in ("CPATH", "CPLUS_INCLUDE_PATH"):
                kind = "--include-path" if name == "CPATH" else "--system-include"
                yield from (Option(kind, folder or ".", ()) for folder in value.split(os.pathsep))
            elif name in variables.PROFILE_VARIABLES and call.tool is Tool.NVCC:
                self._warn(f"left out {name}={shlex.quote(value)}, which nvcc reads; add its flags by hand")

    def _settings(self, call: Call, options: Iterable[Option]) -> Compilation:
        """Without a source."""
        kept: list[str] = []
        paths: dict[tuple[str, str], None] = {}
        depends = []
        for option in options:
            if option.name == "--options-file" or option.name.startswith("@"):
                name = files.shown(self.place(call, option.value or option.name[1:]))
                raise ManifestError(f"{name}: this file of options cannot be read; configure the build again")
            if option.name == "--pre-include":
                for item in option.items:
                    is_a_path = os.path.exists(path := self.place(call, item)) or "/" in item
                    paths["-include", path if is_a_path else item] = None
            elif option.name in _PATH_OPTIONS:
                for path in (self.place(call, item) for item in option.items):
                    if dependency := _dependency_at(path, self._project):
                        depends.append(dependency)
                    elif not _is_the_machines(path):
                        paths[_PATH_OPTIONS[option.name], path] = None
            elif option.name == "--device-c":
                kept.append("-rdc=true")
            elif option.name == "--compiler-bindir" or _OF_ONE_ABI.match(option.words[0]):
                self._warn(f"left out {option}, which is of this machine")
            elif option.known and option.value is None and option.words[0] in kept:
                continue
            elif option.name.startswith("-") and option.name not in _OF_THE_BUILD:
                kept += (re.sub(rf"{re.escape(self._seen_at)}(?![\w.-])", ".", word) for word in option.words)
        # torch brings Python's headers and pybind11's with it.
        depends = [name for name in depends if "torch" not in depends or name not in ("python", "pybind11")]
        return Compilation(
            "",
            flags=tuple(kept),
            include_dirs=tuple(path for flag, path in paths if flag == "-I"),
            path_flags=tuple(pair for pair in paths if pair[0] != "-I"),
            depends=tuple(dict.fromkeys(depends)),
            by_host=call.tool is Tool.HOST,
        )

    def compilations(self, call: Call) -> Iterator[tuple[str, Compilation]]:
        """One for each source of the call, with the name that the call has for it."""
        is_cuda = {
            name: name.lower().endswith(CUDA_SUFFIXES) or (call.line.forces_cuda and not name.endswith(_LINKED))
            for name in call.inputs
        }
        sources = [name for name in call.inputs if is_cuda[name] or name.lower().endswith(HOST_SUFFIXES)]
        if call.tool is Tool.ARCHIVER or not sources:
            return
        shared = self._settings(call, [*_options(call), *self._from_the_environment(call)])
        if call.tool is Tool.NVCC:
            words = gencode.of_command(call.line, embeds=call.stage not in (".cubin", ".ptx"))
            shared = shared._replace(targets=tuple(call.line.targets), gencode=(words,) if words else ())
        for name in sources:
            one = shared._replace(source=self.place(call, name))
            if call.tool is Tool.HOST and call.line.last("--x") in ("cuda", "hip"):
                self._warn(f"left out {files.shown(one.source)}, whose device code another compiler than nvcc builds")
            elif call.tool is Tool.HOST and is_cuda[name]:
                self._warn(f"left out {files.shown(one.source)} as the host compiler builds it")
            elif call.line.has("--optix-ir"):
                self._warn(f"left out {files.shown(one.source)} as it is built for OptiX, which gives no cubin")
            elif is_cuda[name] and not name.lower().endswith(CUDA_SUFFIXES):
                yield name, one._replace(flags=(*one.flags, "-x=cu"))
            else:
                yield name, one
