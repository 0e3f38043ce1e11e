"""Describes a toolkit, its host compiler and their environment: all that a result depends on besides its files."""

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
    """Maps folders whose paths differ between machines to portable names such as `<cuda0>`, called places."""

    def __init__(self, folders: Mapping[str, str]) -> None:
        self.folders = dict(sorted(folders.items(), key=lambda item: -len(item[1])))
        # nvcc names its own headers by their real paths, also if the toolkit was found through a link.
        self._real_folders = [(name, os.path.realpath(folder)) for name, folder in self.folders.items()]
        self._portable_paths: dict[str, str] = {}

    def _with_place_name(self, path: str) -> str | None:
        """Replaces the start of a path with the name of its place. Returns None if the path is in no place."""
        for name, folder in (*self.folders.items(), *self._real_folders):
            if files.is_within(path, folder):
                return name + path[len(folder) :]
        return None

    def portable(self, path: str) -> str:
        """Returns the path as every machine spells it. A path outside all the places is returned unchanged."""
        if path not in self._portable_paths:
            portable = self._with_place_name(os.path.normpath(path))
            if not portable and ".." in path:
                portable = self._with_place_name(os.path.realpath(path))
            self._portable_paths[path] = portable or path
        return self._portable_paths[path]

    def local(self, portable: str) -> str:
        """Converts a portable path back to a path on this machine."""
        name, slash, rest = portable.partition("/")
        return self.folders[name] + slash + rest if name in self.folders else portable


class Compilers:
    """Identifies a job's compilers and their include folders. It caches the answers, so make one for each build."""

    def __init__(
        self, toolkit: Toolkit, environment: Mapping[str, str] | None = None, *, picks_host: bool = True
    ) -> None:
        """Sets up the compilers. With `picks_host`, a g++ installed for this release is the default host compiler."""
        self.toolkit = toolkit
        self.environment = dict(os.environ if environment is None else environment)
        self._installed_host = host_compilers.installed_for(toolkit.release) if picks_host else None
        self._hosts: dict[tuple[str | None, str], HostCompiler] = {}
        self._places: dict[tuple[Dependency, ...], Places] = {}
        self._identities: dict[Engine, str] = {}

    def chosen_host(self, words: tuple[str, ...] = ()) -> str | None:
        """Returns the host compiler that a flag or the environment names, or else one installed for this release."""
        named_host = as_nvcc_sees(words, self.environment).host_compiler or self.environment.get("NVCC_CCBIN")
        return named_host or self._installed_host

    def host(self, default: str, words: tuple[str, ...] = ()) -> HostCompiler:
        """Identifies the host compiler for the flags in `words`. `default` is the program to use if none is chosen."""
        key = (self.chosen_host(words), default)
        if key not in self._hosts:
            self._hosts[key] = identity.identify_host_compiler(*key)
        return self._hosts[key]

    def host_option(self, job: Job) -> list[str]:
        """Returns the `-ccbin` option that makes nvcc use the chosen host compiler, unless the flags already have one.

        Some releases of nvcc ignore NVCC_CCBIN, and the cache key names the compiler that this variable picks.
        """
        is_needed = self.chosen_host(job.flags) and not as_nvcc_sees(job.flags, self.environment).host_compiler
        return ["-ccbin", self.host("g++").program] if is_needed else []

    def host_of(self, job: Job) -> HostCompiler | None:
        """Returns the job's host compiler, or None if its engine uses none."""
        if job.engine in (Engine.NVRTC, Engine.PTXAS):
            return None
        return self.host("gcc", job.flags) if job.engine is Engine.NVCC else self.host("g++")

    def identity(self, job: Job) -> str:
        """Returns a digest of the toolkit's version, the job's engine and its host compiler."""
        toolkit = self.toolkit
        engine = job.engine
        if engine is not Engine.HOST and engine not in toolkit.tools:
            raise ToolchainError(f"{toolkit} has no {engine}")
        if engine not in self._identities:
            self._identities[engine] = identity.engine_identity(toolkit, engine)
        host = self.host_of(job)
        return files.digest(f"{toolkit.version} {self._identities[engine]} {host and host.identity}".encode())

    def added_include_dirs(self, job: Job) -> list[str]:
        """Returns the include folders that kbuild adds to the job's flags."""
        folders = [folder for dependency in job.dependencies for folder in dependency.include_dirs]
        if job.engine in (Engine.NVRTC, Engine.HOST):
            folders += map(str, self.toolkit.include_dirs)
        return [*folders, NVRTC_HEADERS] if job.engine is Engine.NVRTC else folders

    def library_dirs(self, job: Job) -> list[str]:
        """Returns the folder for this release's library headers if the job may use them, even if it is still empty."""
        return [str(libraries.include_dir(self.toolkit.release))] if job.uses_libraries else []

    def system_dirs(self, job: Job) -> tuple[str, ...]:
        """Returns every folder outside the project in which the job's compiler looks for headers."""
        host = self.host_of(job)
        folders = (
            *self.added_include_dirs(job),
            *map(str, self.toolkit.include_dirs),
            *filter(os.path.isdir, self.library_dirs(job)),
            *(host.include_dirs if host else ()),
        )
        return tuple(dict.fromkeys(folders))

    def places(self, job: Job) -> Places:
        """Returns the portable names for the include folders of the toolkit, the job's dependencies and kbuild."""
        if job.dependencies not in self._places:
            folders = {f"<cuda{index}>": str(folder) for index, folder in enumerate(self.toolkit.include_dirs)}
            for dependency in job.dependencies:
                short_name = dependency.name.partition("-")[0]
                for index, folder in enumerate(dependency.include_dirs):
                    folders[f"<{short_name}{index}>"] = folder
            folders["<libraries>"] = str(libraries.include_dir(self.toolkit.release))
            folders["<kbuild>"] = NVRTC_HEADERS
            self._places[job.dependencies] = Places(folders)
        return self._places[job.dependencies]
