"""A toolkit with its host compiler and its environment: all that a job's result depends on besides its files."""

from __future__ import annotations

import os
from collections.abc import Mapping

from kbuild.compiling.environment import as_nvcc_sees
from kbuild.compiling.job import Job
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits import host_compilers, identity, libraries
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.nvcc.toolkits.identity import HostCompiler
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.project.dependencies.dependency import Dependency
from kbuild.system import files

NVRTC_HEADERS = os.path.join(os.path.dirname(__file__), "nvrtc_headers")


class Places:
    """Names for the folders that lie elsewhere on each machine."""

    def __init__(self, folders: Mapping[str, str]) -> None:
        self.folders = dict(sorted(folders.items(), key=lambda item: -len(item[1])))
        # nvcc names its own headers by their real paths, also if the toolkit was found through a link.
        self._real = [(name, os.path.realpath(folder)) for name, folder in self.folders.items()]
        self._portables: dict[str, str] = {}

    def _named(self, path: str) -> str | None:
        homes = (*self.folders.items(), *self._real)
        return next((name + path[len(folder) :] for name, folder in homes if files.is_within(path, folder)), None)

    def portable(self, path: str) -> str:
        if path not in self._portables:
            found = self._named(os.path.normpath(path)) or (".." in path and self._named(os.path.realpath(path)))
            self._portables[path] = found or path
        return self._portables[path]

    def local(self, portable: str) -> str:
        name, slash, rest = portable.partition("/")
        return self.folders[name] + slash + rest if name in self.folders else portable


class Compilers:
    """It remembers what it measures, so make a new one for each build."""

    def __init__(
        self, toolkit: Toolkit, environment: Mapping[str, str] | None = None, *, picks_host: bool = True
    ) -> None:
        """With `picks_host`, a g++ that was installed for this release is used unless another is named."""
        self.toolkit = toolkit
        self.environment = dict(os.environ if environment is None else environment)
        self._fitting_host = host_compilers.installed_for(toolkit.release) if picks_host else None
        self._hosts: dict[tuple[str | None, str], HostCompiler] = {}
        self._places: dict[tuple[Dependency, ...], Places] = {}
        self._identities: dict[Engine, str] = {}

    def chosen_host(self, words: tuple[str, ...] = ()) -> str | None:
        """The host compiler that a flag or the environment names, or else one that was installed for this release."""
        named = as_nvcc_sees(words, self.environment).host_compiler or self.environment.get("NVCC_CCBIN")
        return named or self._fitting_host

    def host(self, default: str, words: tuple[str, ...] = ()) -> HostCompiler:
        key = (self.chosen_host(words), default)
        if key not in self._hosts:
            self._hosts[key] = identity.host(*key)
        return self._hosts[key]

    def host_option(self, job: Job) -> list[str]:
        """Some releases of nvcc ignore NVCC_CCBIN, and the key names the compiler that it picks."""
        is_needed = self.chosen_host(job.flags) and not as_nvcc_sees(job.flags, self.environment).host_compiler
        return ["-ccbin", self.host("g++").program] if is_needed else []

    def host_of(self, job: Job) -> HostCompiler | None:
        if job.engine in (Engine.NVRTC, Engine.PTXAS):
            return None
        return self.host("gcc", job.flags) if job.engine is Engine.NVCC else self.host("g++")

    def identity(self, job: Job) -> str:
        toolkit, engine = self.toolkit, job.engine
        if engine is not Engine.HOST and engine not in toolkit.tools:
            raise ToolchainError(f"{toolkit} has no {engine}")
        if engine not in self._identities:
            self._identities[engine] = identity.of_engine(toolkit, engine)
        host = self.host_of(job)
        return files.digest(f"{toolkit.version} {self._identities[engine]} {host and host.identity}".encode())

    def own_include_dirs(self, job: Job) -> list[str]:
        """The folders that kbuild adds to the job's flags."""
        folders = [folder for one in job.dependencies for folder in one.include_dirs]
        if job.engine in (Engine.NVRTC, Engine.HOST):
            folders += map(str, self.toolkit.include_dirs)
        return [*folders, NVRTC_HEADERS] if job.engine is Engine.NVRTC else folders

    def library_dirs(self, job: Job) -> list[str]:
        """Where kbuild keeps this release's library headers, whether or not it has fetched any yet."""
        return [str(libraries.include_dir(self.toolkit.release))] if job.uses_libraries else []

    def system_dirs(self, job: Job) -> tuple[str, ...]:
        """Every folder outside the project in which the job's compiler looks for headers."""
        host = self.host_of(job)
        folders = (
            *self.own_include_dirs(job),
            *map(str, self.toolkit.include_dirs),
            *filter(os.path.isdir, self.library_dirs(job)),
            *(host.include_dirs if host else ()),
        )
        return tuple(dict.fromkeys(folders))

    def places(self, job: Job) -> Places:
        if job.dependencies not in self._places:
            named = {f"<cuda{index}>": str(folder) for index, folder in enumerate(self.toolkit.include_dirs)}
            for one in job.dependencies:
                named |= {
                    f"<{one.name.partition('-')[0]}{index}>": folder for index, folder in enumerate(one.include_dirs)
                }
            named |= {"<libraries>": str(libraries.include_dir(self.toolkit.release)), "<kbuild>": NVRTC_HEADERS}
            self._places[job.dependencies] = Places(named)
        return self._places[job.dependencies]
