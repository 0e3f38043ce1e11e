"""What goes into a key: all that is known of a job before it runs."""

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
from kbuild.compiling.keys.search_paths import Account
from kbuild.cuda.releases import Release
from kbuild.nvcc.toolkits.variables import FOR_MESSAGES, among
from kbuild.project.dependencies.known import IMPLICIT
from kbuild.project.sources.includes import Closure, Scanner
from kbuild.system.files import digest, digest_of, is_within, joined, relative
from kbuild.system.privacy import project_of


@dataclass(frozen=True)
class Description:
    """`--why` compares two of these."""

    command: list[Any]  # in the order of `describe`, which the stored keys fix
    flags: list[str]
    environment: dict[str, str]
    files: dict[str, str | None]
    toolchain: str  # the toolkit's and the host compiler's main programs
    setup: str  # all else that the tools' work depends on: which parts they find, their libraries and settings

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
        """The key less the toolchain's identity."""
        return digest(json.dumps([versions.RESULTS, self.command, self.flags, self.environment, self.files]).encode())

    @functools.cached_property
    def key(self) -> str:
        return digest(f"{self.recipe} {self.toolchain} {self.setup}".encode())

    @property
    def first_key(self) -> str:
        """The key under which earlier releases stored the result."""
        return digest(f"{self.recipe} {self.toolchain}".encode())


def closure_of(job: Job, scanner: Scanner, account: Account) -> Closure:
    forced = [joined(folder, name) for name in account.forced for folder in (job.root, *account.dirs)]
    folders = account.dirs
    if job.emit is Emit.COMMAND:
        # Nothing declares its dependencies. Scanning those would cost every hit, and the evidence covers them.
        project = project_of(joined(job.root, job.source))
        folders = tuple(one for one in folders if is_within(one, project) and "site-packages" not in one)
    return scanner.closure([joined(job.root, job.source), *filter(os.path.isfile, forced)], folders)


def describe(
    job: Job,
    release: Release,
    scanner: Scanner,
    environment: Mapping[str, str],
    account: Account,
    toolchain: str = "",
    setup: str = "",
) -> Description:
    reader, closure = scanner.reader, closure_of(job, scanner, account)
    digests = {relative(path, job.root): reader.digest(path) for path in closure.files}
    digests |= {
        name: reader.digest(os.path.join(job.root, name)) or digest_of(os.path.join(job.root, name))
        for name in account.named
    }
    command = [job.engine, job.emit, str(release), job.source, bool(job.dependencies), job.prelude]
    if declared := [(one.name, one.version) for one in job.dependencies if one.name != IMPLICIT]:
        command.append(declared)
    if job.emit is Emit.PROOF:
        command.append(versions.PROOFS)
    if job.instances:
        command.append(list(job.instances))
    if job.call:
        command.append([job.call.mode, job.call.listing, job.call.option_files, among(FOR_MESSAGES, environment)])
    return Description(command, list(job.flags), variables.seen_by(job.engine, environment), digests, toolchain, setup)
