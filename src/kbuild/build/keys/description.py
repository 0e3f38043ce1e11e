"""What goes into a key: all that is known of a job before it runs."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kbuild.build import environment as variables
from kbuild.build.job import Job
from kbuild.cache.item import FORMAT
from kbuild.cuda.releases import Release
from kbuild.sources.includes import Closure, Scanner
from kbuild.system.files import digest, relative


@dataclass(frozen=True)
class Description:
    """`--why` compares two of these."""

    command: list[Any]
    flags: list[str]
    environment: dict[str, str]
    files: dict[str, str | None]
    toolchain: str

    def to_json(self) -> list[Any]:
        return [self.command, self.flags, self.environment, self.files, self.toolchain]

    @functools.cached_property
    def recipe(self) -> str:
        """The key less the toolchain's identity."""
        return digest(json.dumps([FORMAT, self.command, self.flags, self.environment, self.files]).encode())

    @functools.cached_property
    def key(self) -> str:
        return digest(f"{self.recipe} {self.toolchain}".encode())


def project_dirs(job: Job, environment: Mapping[str, str]) -> list[str]:
    return [os.path.normpath(os.path.join(job.root, folder)) for folder in variables.include_dirs(job, environment)]


def closure_of(job: Job, scanner: Scanner, environment: Mapping[str, str]) -> Closure:
    folders, names = project_dirs(job, environment), variables.whole_line(job, environment).forced_includes
    forced = [os.path.join(folder, name) for name in names for folder in (job.root, *folders)]
    sources = [os.path.join(job.root, job.source), *filter(os.path.isfile, forced)]
    return scanner.closure(list(map(os.path.normpath, sources)), folders)


def describe(
    job: Job, release: Release, scanner: Scanner, environment: Mapping[str, str], toolchain: str
) -> Description:
    reader, environment = scanner.reader, variables.seen_by(job.engine, environment)
    digests = {relative(path, job.root): reader.digest(path) for path in closure_of(job, scanner, environment).files}
    # Options files, response files and the like are in no depfile.
    for name in variables.whole_line(job, environment).named_files:
        if os.path.isfile(path := os.path.join(job.root, name)):
            digests[name] = reader.digest(path)
    command = [job.engine, job.emit, str(release), job.source, bool(job.dependencies), job.prelude]
    return Description(command, list(job.flags), environment, digests, toolchain)
