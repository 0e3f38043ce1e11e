"""A toolkit with its host compiler and its environment: all that a job's result depends on besides its files."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping

from kbuild.build.environment import as_nvcc_sees
from kbuild.build.job import Job
from kbuild.errors import ToolchainError
from kbuild.external.known import DEPENDENCIES
from kbuild.system import files
from kbuild.toolchain import identity
from kbuild.toolchain.engines import Engine
from kbuild.toolchain.identity import HostCompiler
from kbuild.toolchain.toolkit import Toolkit

NVRTC_HEADERS = os.path.join(os.path.dirname(__file__), "nvrtc_headers")


class Compilers:
    """It remembers what it measures, so make a new one for each build."""

    def __init__(self, toolkit: Toolkit, environment: Mapping[str, str] | None = None) -> None:
        self.toolkit = toolkit
        self.environment = dict(os.environ if environment is None else environment)
        self._hosts: dict[tuple[str | None, str], HostCompiler] = {}
        self._identities: dict[Engine, str] = {}

    def host(self, default: str, words: tuple[str, ...] = ()) -> HostCompiler:
        chosen = as_nvcc_sees(words, self.environment).host_compiler
        key = (chosen or self.environment.get("NVCC_CCBIN"), default)
        if key not in self._hosts:
            self._hosts[key] = identity.host(*key)
        return self._hosts[key]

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
        folders = [folder for name in job.dependencies for folder in DEPENDENCIES[name].include_dirs()]
        if job.engine in (Engine.NVRTC, Engine.HOST):
            folders += map(str, self.toolkit.include_dirs)
        return [*folders, NVRTC_HEADERS] if job.engine is Engine.NVRTC else folders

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
        """FileNames for the folders that lie elsewhere on each machine, the longest path first."""
        named = {f"<cuda{index}>": str(folder) for index, folder in enumerate(self.toolkit.include_dirs)}
        for dependency in DEPENDENCIES.values():
            named |= {f"<{dependency.place}{index}>": folder for index, folder in enumerate(dependency.include_dirs())}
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
