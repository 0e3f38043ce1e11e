"""A toolkit with its host compiler and its environment: all that a job's result depends on besides its files."""

from __future__ import annotations

import functools
import importlib.util
import os
import shlex
from collections.abc import Mapping

from kbuild import files
from kbuild.compiler.job import Job
from kbuild.cuda import flags
from kbuild.errors import ToolchainError
from kbuild.toolchain import identity
from kbuild.toolchain.identity import HostCompiler
from kbuild.toolchain.toolkit import Toolkit

NVRTC_HEADERS = os.path.join(os.path.dirname(__file__), "nvrtc_headers")
SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")
_HOST_VARIABLES = (*SEARCH_VARIABLES, "GCC_EXEC_PREFIX", "COMPILER_PATH", "SOURCE_DATE_EPOCH", "CCC_OVERRIDE_OPTIONS")
# The last ones are those that nvcc.profile extends rather than sets.
_NVCC_VARIABLES = (
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
    *("INCLUDES", "SYSTEM_INCLUDES", "CUDAFE_FLAGS", "NVVM_FLAGS", "NVOPENCC_FLAGS", "PTXAS_FLAGS", "OCG_FLAGS"),
)
VARIABLES = {"nvcc": (*_NVCC_VARIABLES, *_HOST_VARIABLES), "host": _HOST_VARIABLES, "nvrtc": (), "ptxas": ()}


def environment_of(engine: str, environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in VARIABLES[engine] if environment.get(name)}


def injected_flags(environment: Mapping[str, str], name: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(environment.get(name, "")))
    except ValueError:
        return tuple(environment.get(name, "").split())


def with_injected(words: tuple[str, ...], environment: Mapping[str, str]) -> tuple[str, ...]:
    """The command line as nvcc sees it."""
    return (
        *injected_flags(environment, "NVCC_PREPEND_FLAGS"),
        *words,
        *injected_flags(environment, "NVCC_APPEND_FLAGS"),
    )


@functools.cache
def tvm_ffi_includes() -> tuple[str, ...]:
    """Empty if tvm-ffi is not installed. A wheel's headers are found without the cost of importing it."""
    spec = importlib.util.find_spec("tvm_ffi")
    if spec is None or spec.origin is None:
        return ()
    folder = os.path.join(os.path.dirname(spec.origin), "include")
    if os.path.isdir(os.path.join(folder, "dlpack")):
        return (folder,)
    libinfo = importlib.import_module("tvm_ffi.libinfo")
    return tuple(dict.fromkeys((libinfo.find_include_path(), libinfo.find_dlpack_include_path())))


class Kit:
    """It remembers what it measures, so make a new one for each build."""

    def __init__(self, toolkit: Toolkit, environment: Mapping[str, str] | None = None) -> None:
        self.toolkit = toolkit
        self.environment = dict(os.environ if environment is None else environment)
        self._hosts: dict[tuple[str | None, str], HostCompiler] = {}
        self._identities: dict[str, str] = {}

    def host(self, default: str, words: tuple[str, ...] = ()) -> HostCompiler:
        chosen = flags.last_value(flags.parse(with_injected(words, self.environment)), "--compiler-bindir")
        key = (chosen or self.environment.get("NVCC_CCBIN"), default)
        if key not in self._hosts:
            self._hosts[key] = identity.host(*key)
        return self._hosts[key]

    def host_of(self, job: Job) -> HostCompiler | None:
        if job.engine in ("nvrtc", "ptxas"):
            return None
        return self.host("gcc", job.flags) if job.engine == "nvcc" else self.host("g++")

    def identity(self, job: Job) -> str:
        toolkit, engine = self.toolkit, job.engine
        if engine != "host" and engine not in toolkit.tools:
            raise ToolchainError(f"{toolkit} has no {engine}")
        if engine not in self._identities:
            parts = identity.nvrtc_libraries(toolkit) if engine == "nvrtc" else [toolkit.ptxas] * (engine == "ptxas")
            self._identities[engine] = identity.of_nvcc(toolkit) if engine == "nvcc" else identity.of_files(parts)
        host = self.host_of(job)
        return files.digest(f"{toolkit.version} {self._identities[engine]} {host and host.identity}".encode())

    def own_include_dirs(self, job: Job) -> list[str]:
        """The folders that kbuild adds to the job's flags."""
        folders = list(tvm_ffi_includes()) if job.tvm_ffi else []
        folders += map(str, self.toolkit.include_dirs) if job.engine in ("nvrtc", "host") else ()
        return [*folders, NVRTC_HEADERS] if job.engine == "nvrtc" else folders

    def system_dirs(self, job: Job) -> tuple[str, ...]:
        """Every folder outside the project in which the job's compiler looks for headers."""
        host = self.host_of(job)
        folders = (
            *self.own_include_dirs(job),
            *map(str, self.toolkit.include_dirs),
            *(host.include_dirs if host else ()),
        )
        return tuple(dict.fromkeys(folders))

    @functools.cached_property
    def places(self) -> dict[str, str]:
        """Names for the folders that lie elsewhere on each machine, the longest path first."""
        named = {f"<cuda{index}>": str(folder) for index, folder in enumerate(self.toolkit.include_dirs)}
        named |= {f"<tvm{index}>": folder for index, folder in enumerate(tvm_ffi_includes())}
        return dict(sorted({**named, "<kbuild>": NVRTC_HEADERS}.items(), key=lambda item: -len(item[1])))

    def portable(self, path: str) -> str:
        for spelling in (os.path.normpath(path), os.path.realpath(path)):
            for name, folder in self.places.items():
                if spelling == folder or spelling.startswith(folder + os.sep):
                    return name + spelling[len(folder) :]
            if ".." not in path:
                break
        return path

    def local(self, portable: str) -> str:
        name, slash, rest = portable.partition("/")
        return self.places[name] + slash + rest if name in self.places else portable
