"""Builds a job's cache key from everything that is known about the job before it runs."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kbuild.cache import versions
from kbuild.compiling import environment as variables
from kbuild.compiling.job import Emit, Job
from kbuild.compiling.keys.search_paths import SearchPaths
from kbuild.cuda.releases import Release
from kbuild.nvcc.toolkits.variables import FOR_MESSAGES, values_of
from kbuild.project.dependencies.known import IMPLICIT
from kbuild.project.sources.includes import Closure, Scanner
from kbuild.system.files import digest, digest_of, is_within, joined, relative, relative_inside
from kbuild.system.privacy import project_of


@dataclass(frozen=True)
class Description:
    """Holds the parts of a job's cache key. `--why` compares two descriptions."""

    command: list[Any]  # filled in by `describe`; changing the order would change every key
    flags: list[str]
    environment: dict[str, str]
    files: dict[str, str | None]
    toolchain: str  # a digest of the toolkit's and the host compiler's main programs
    setup: str  # a digest of all else that affects the tools: the subprograms they find, their libraries and settings

    @property
    def engine(self) -> str:
        return str(self.command[0])

    @property
    def release(self) -> str:
        return str(self.command[2])

    def to_json(self) -> list[Any]:
        return [self.command, self.flags, self.environment, self.files, self.toolchain, self.setup]

    @functools.cached_property
    def recipe(self) -> str:
        """Returns a digest of everything but the toolchain, which a machine with no compiler can compute too."""
        return digest(json.dumps([versions.RESULTS, self.command, self.flags, self.environment, self.files]).encode())

    @functools.cached_property
    def key(self) -> str:
        return digest(f"{self.recipe} {self.toolchain} {self.setup}".encode())

    @property
    def legacy_key(self) -> str:
        """Returns the key under which earlier releases of kbuild stored the result."""
        return digest(f"{self.recipe} {self.toolchain}".encode())


def closure_of(job: Job, scanner: Scanner, paths: SearchPaths) -> Closure:
    """Scans the job's source and forced includes for all the files that they include, without running a compiler."""
    forced = [joined(folder, name) for name in paths.forced for folder in (job.root, *paths.dirs)]
    folders = paths.dirs
    if job.emit is Emit.COMMAND:
        # A launcher's command declares no dependencies, so their folders look like the project's. Scanning them would
        # slow down every hit, and the evidence covers them anyway.
        project = project_of(joined(job.root, job.source))
        folders = tuple(folder for folder in folders if is_within(folder, project) and "site-packages" not in folder)
    return scanner.closure([joined(job.root, job.source), *filter(os.path.isfile, forced)], folders)


def describe(
    job: Job,
    release: Release,
    scanner: Scanner,
    environment: Mapping[str, str],
    paths: SearchPaths,
    toolchain: str = "",
    setup: str = "",
) -> Description:
    """Collects the parts of a job's key. `toolchain` and `setup` may be omitted if only the recipe is needed."""
    reader = scanner.reader
    closure = closure_of(job, scanner, paths)
    # A command that names its source by an absolute path can be the same in a build folder at another depth.
    name_of = relative_inside if job.call and os.path.isabs(job.source) else relative
    digests = {name_of(path, job.root): reader.digest(path) for path in closure.files}
    digests |= {
        name: reader.digest(os.path.join(job.root, name)) or digest_of(os.path.join(job.root, name))
        for name in paths.named
    }
    command = [job.engine, job.emit, str(release), job.source, bool(job.dependencies), job.prelude]
    if declared := [dependency for dependency in job.dependencies if dependency.name != IMPLICIT]:
        command.append([(dependency.name, dependency.version) for dependency in declared])
    if job.emit is Emit.PROOF:
        command.append(versions.PROOFS)
    if job.instances:
        command.append(list(job.instances))
    if job.call:
        call = job.call
        command.append([call.mode, call.depfile_mode, call.spelling, call.keep_prefix, call.notices])
        command.append(values_of(FOR_MESSAGES, environment))
    return Description(
        command, list(job.flags), variables.key_variables(job.engine, environment), digests, toolchain, setup
    )
