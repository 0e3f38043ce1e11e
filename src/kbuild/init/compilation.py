"""Turns a build's calls into *compilations*: each source with its settings, less those of one machine or one run."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kbuild.compiling import environment as variables
from kbuild.cuda import gencode
from kbuild.cuda.commandline import HOST_SUFFIXES, Option
from kbuild.cuda.headers import is_toolkit_folder
from kbuild.cuda.options import Role, with_role
from kbuild.errors import ManifestError
from kbuild.init.call import CUDA_SUFFIXES, Call, Tool, host_options
from kbuild.project.dependencies import known
from kbuild.system import files

# These name outputs, or bear on the link alone.
_DROPPED_OPTIONS = with_role(Role.STAGE, Role.QUESTION, Role.DEPFILE, Role.FILES, Role.PARALLEL)
_DROPPED_OPTIONS |= with_role(Role.LINK, Role.LANGUAGE, Role.TARGET) | {"-MP", "-Xlinker", "-S"}
# These macros describe one installation of PyTorch.
_TORCH_ABI_MACRO = re.compile(r"-D(?:PYBIND11_(?:COMPILER_TYPE|STDLIB|BUILD_ABI)|_GLIBCXX_USE_CXX11_ABI)=")
_PATH_OPTIONS = {"--include-path": "-I", "--system-include": "-isystem", "--pre-include": "-include"}
_PATH_OPTION_PREFIXES = ("-I", "-i")
_LINKER_INPUT_SUFFIXES = (".o", ".a", ".so", ".obj")


class Compilation(NamedTuple):
    """Describes how one source is compiled. Its paths are absolute."""

    source: str
    targets: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # as nvcc takes them
    include_dirs: tuple[str, ...] = ()
    path_flags: tuple[tuple[str, str], ...] = ()  # such as -isystem, each with its path
    depends: tuple[str, ...] = ()
    gencode: tuple[tuple[str, ...], ...] = ()  # the target flags of each command that compiles it
    by_host: bool = False  # the host compiler builds it, and not nvcc
    linked_into: tuple[str, ...] = ()

    @property
    def searched_dirs(self) -> tuple[str, ...]:
        return (*self.include_dirs, *(path for flag, path in self.path_flags if flag == "-isystem"))


def _is_machine_include_dir(folder: str) -> bool:
    """Tells whether an include folder belongs to the toolkit, a virtual environment or the system."""
    base = os.path.dirname(folder) if os.path.basename(folder) == "cccl" else folder
    is_in_toolkit = is_toolkit_folder(folder) or "NVIDIA GPU Computing Toolkit" in folder
    is_in_venv = os.path.isfile(os.path.join(os.path.dirname(folder), "pyvenv.cfg"))
    is_named_like_toolkit = bool(re.search(r"/cuda[-\d.]*/(?:targets/[^/]+/)?include$", base))
    is_in_missing_toolkit = is_named_like_toolkit and not os.path.isdir(folder)
    return is_in_toolkit or is_in_venv or is_in_missing_toolkit or folder in ("/usr/include", "/usr/local/include")


def _dependency_at(folder: str, project: str) -> str | None:
    """Returns the name of the known dependency that an include folder belongs to.

    A copy that the project keeps among its own files is an include folder like any other.
    """
    is_vendored = files.is_within(folder, project) and "site-packages" not in folder
    if is_vendored:
        return None
    if folder.endswith(os.path.join("tools", "util", "include")):  # CUTLASS's second include folder
        return known.name_at(os.path.join(folder, os.pardir, os.pardir, os.pardir, "include"))
    return known.name_at(folder)


def _through_nvcc(option: Option) -> Option:
    """Wraps a host compiler's option in `-Xcompiler`, unless nvcc knows it, it is to be dropped, or it is an input."""
    if option.known or option.name in _DROPPED_OPTIONS or not option.name.startswith("-"):
        return option
    value = ",".join(word.replace(",", "\\,") for word in option.words)
    return Option("--compiler-options", value, (f"-Xcompiler={value}",))


def _defined_macros(options: Iterable[Option]) -> list[str]:
    return [(option.value or "").partition("=")[0] for option in options if option.name == "--define-macro"]


def _host_call_options(call: Call) -> Iterator[Option]:
    """Yields the options of a call of the host compiler, as nvcc takes them."""
    options = call.line.options
    for index, option in enumerate(options):
        # nvcc would move the -U of `-UX -DX=2` to the end.
        is_redefined = option.name == "--undefine-macro" and option.value in _defined_macros(options[index:])
        if not is_redefined and not option.name.startswith("-Wl,"):
            yield _through_nvcc(option)


def _nvcc_call_options(call: Call) -> Iterator[Option]:
    """Yields the options of a call of nvcc. Paths meant for the host compiler are unwrapped, to be made relative."""
    host_words = call.line.host_options.words
    if not any(word.startswith(_PATH_OPTION_PREFIXES) for word in host_words):
        yield from call.line
        return
    for option in host_options(host_words):
        yield option if option.name in _PATH_OPTIONS else _through_nvcc(option._replace(known=False))
    for option in call.line:
        is_forwarded = option.name == "--compiler-options" or call.line.forwards(option)
        if not is_forwarded:
            yield option


def _is_cuda_source(call: Call, name: str) -> bool:
    if name.lower().endswith(CUDA_SUFFIXES):
        return True
    return call.line.forces_cuda and not name.endswith(_LINKER_INPUT_SUFFIXES)


class Translator:
    """Translates calls into compilations."""

    def __init__(self, project: str, apparent_root: str, warn: Callable[[str], object]) -> None:
        """`apparent_root` is the path at which the build saw the project. It differs if the build ran in a copy."""
        self._project = project
        self._apparent_root = apparent_root
        self._warn = warn

    def real_path(self, call: Call, path: str) -> str:
        """Returns where a path of the call really lies, undoing the move into a copy of the project."""
        located = call.locate(path)
        apparent_parent = os.path.dirname(self._apparent_root)
        if self._apparent_root == self._project or not files.is_within(located, apparent_parent):
            return located
        return os.path.normpath(os.path.dirname(self._project) + located[len(apparent_parent) :])

    def _environment_options(self, call: Call) -> Iterator[Option]:
        """Yields the options that the call's variables amount to, and warns of variables that are not translated."""
        for name, value in call.environment.items():
            if name in ("CPATH", "CPLUS_INCLUDE_PATH"):
                option_name = "--include-path" if name == "CPATH" else "--system-include"
                for folder in value.split(os.pathsep):
                    yield Option(option_name, folder or ".", ())
            elif name in variables.PROFILE_VARIABLES and call.tool is Tool.NVCC:
                self._warn(f"left out {name}={shlex.quote(value)}, which nvcc reads; add its flags by hand")

    def _with_relative_root(self, word: str) -> str:
        return re.sub(rf"{re.escape(self._apparent_root)}(?![\w.-])", ".", word)

    def _shared_settings(self, call: Call, options: Iterable[Option]) -> Compilation:
        """Returns the settings that all the call's sources share, as a compilation with no source."""
        flags: list[str] = []
        paths: dict[tuple[str, str], None] = {}
        depends = []
        for option in options:
            if option.name == "--options-file" or option.name.startswith("@"):
                name = files.display_path(self.real_path(call, option.value or option.name[1:]))
                raise ManifestError(f"{name}: this file of options cannot be read; configure the build again")
            if option.name == "--pre-include":
                for item in option.items:
                    path = self.real_path(call, item)
                    is_a_path = os.path.exists(path) or "/" in item
                    paths["-include", path if is_a_path else item] = None
            elif option.name in _PATH_OPTIONS:
                for item in option.items:
                    path = self.real_path(call, item)
                    if dependency := _dependency_at(path, self._project):
                        depends.append(dependency)
                    elif not _is_machine_include_dir(path):
                        paths[_PATH_OPTIONS[option.name], path] = None
            elif option.name == "--device-c":
                flags.append("-rdc=true")
            elif option.name == "--compiler-bindir" or _TORCH_ABI_MACRO.match(option.words[0]):
                self._warn(f"left out {option}, which is of this machine")
            elif option.known and option.value is None and option.words[0] in flags:
                continue  # a repeated flag adds nothing
            elif option.name.startswith("-") and option.name not in _DROPPED_OPTIONS:
                flags += map(self._with_relative_root, option.words)
        if "torch" in depends:
            # torch brings Python's headers and pybind11's with it.
            depends = [name for name in depends if name not in ("python", "pybind11")]
        return Compilation(
            "",
            flags=tuple(flags),
            include_dirs=tuple(path for flag, path in paths if flag == "-I"),
            path_flags=tuple((flag, path) for flag, path in paths if flag != "-I"),
            depends=tuple(dict.fromkeys(depends)),
            by_host=call.tool is Tool.HOST,
        )

    def compilations(self, call: Call) -> Iterator[tuple[str, Compilation]]:
        """Yields each source's name as the call spells it, with its compilation."""
        is_cuda = {name: _is_cuda_source(call, name) for name in call.inputs}
        sources = [name for name in call.inputs if is_cuda[name] or name.lower().endswith(HOST_SUFFIXES)]
        if call.tool is Tool.ARCHIVER or not sources:
            return
        options = _host_call_options(call) if call.tool is Tool.HOST else _nvcc_call_options(call)
        settings = self._shared_settings(call, [*options, *self._environment_options(call)])
        if call.tool is Tool.NVCC:
            words = gencode.canonical_flags(call.line, embeds=call.compiled_suffix not in (".cubin", ".ptx"))
            settings = settings._replace(targets=tuple(call.line.targets), gencode=(words,) if words else ())
        for name in sources:
            source = self.real_path(call, name)
            if call.tool is Tool.HOST and call.line.last("--x") in ("cuda", "hip"):
                self._warn(
                    f"left out {files.display_path(source)}, whose device code another compiler than nvcc builds"
                )
            elif call.tool is Tool.HOST and is_cuda[name]:
                self._warn(f"left out {files.display_path(source)} as the host compiler builds it")
            elif call.line.has("--optix-ir"):
                self._warn(f"left out {files.display_path(source)} as it is built for OptiX, which gives no cubin")
            elif is_cuda[name] and not name.lower().endswith(CUDA_SUFFIXES):
                yield name, settings._replace(source=source, flags=(*settings.flags, "-x=cu"))
            else:
                yield name, settings._replace(source=source)
