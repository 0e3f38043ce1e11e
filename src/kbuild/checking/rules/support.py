"""An entry's support set, and the requirements that its target and its flags add to those of its sources."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.cuda import commandline, flags, releases, targets, wording
from kbuild.cuda.commandline import Option
from kbuild.cuda.releases import ReleaseSet, union
from kbuild.project.manifest import generated
from kbuild.project.manifest.model import Entry
from kbuild.system import files
from kbuild.system.privacy import project_of

_OF_CCCL = re.compile(r"<?(?:thrust|cub|cuda)[:/]")


class Support(NamedTuple):
    builds_on: ReleaseSet  # all but those that are certain to fail
    doubtful: ReleaseSet  # those of them that may fail

    @classmethod
    def of(cls, requirements: Sequence[Requirement]) -> Support:
        builds_on = releases.everything() - union(r.fails_on for r in requirements if not r.doubt)
        return cls(builds_on, builds_on & union(r.fails_on for r in requirements if r.doubt))


@functools.cache
def of_target(arch: str) -> Requirement:
    available = targets.available(arch)
    return Requirement(
        Cause.TARGET, f"the target {arch}", wording.availability(available), releases.everything() - available
    )


def of_targets(entry: Entry) -> list[Requirement]:
    """Returns the requirements of its own target, and of the one whose PTX it is assembled from."""
    has_another = entry.virtual_arch != entry.arch and targets.is_known(entry.virtual_arch)
    return [of_target(entry.arch), *([of_target(entry.virtual_arch)] if has_another else [])]


def _of_option(option: Option, tool: str, live_on: ReleaseSet, arch: str) -> Requirement:
    subject = f"the flag {option}" if tool == "nvcc" else f"the {tool} flag {option}"
    if option.name == "--options-file":
        doubt = "it is missing, outside the project, or names too many others"
        return Requirement(Cause.FLAG, subject, "names a file that was not read", live_on, doubt)
    if option.known:
        rejected, inferred = flags.rejection(option, tool)
        reason = wording.availability(releases.everything() - rejected, targets.available(arch))
        return Requirement(Cause.FLAG, subject, reason, rejected & live_on, inferred=inferred)
    if tool == "nvcc" and flags.is_rejected(option):
        hint = "--options-file" if option.name.startswith("@") else "-Xcompiler"
        return Requirement(Cause.FLAG, subject, f"is rejected by nvcc; use {hint}", live_on)
    return Requirement(Cause.FLAG, subject, "may be rejected", live_on, f"no {tool} lists it in --help")


@functools.lru_cache(maxsize=4096)
def of_flags(words: tuple[str, ...], live_on: ReleaseSet, arch: str) -> tuple[Requirement, ...]:
    line = commandline.parse(words)
    own = (_of_option(option, "nvcc", live_on, arch) for option in line if not line.forwards(option))
    passed_on = (_of_option(option, "ptxas", live_on, arch) for option in line.of_ptxas)
    return tuple(requirement for requirement in (*own, *passed_on) if requirement.fails_on)


def with_inferences_in_doubt(entry: Entry, requirements: Sequence[Requirement]) -> list[Requirement]:
    """A verdict on a release whose nvcc could not be measured is never grounds for an error."""
    result = []
    for requirement in requirements:
        weak = requirement.inferred & requirement.fails_on & entry.declared_range
        if weak and not requirement.fails_on & entry.declared_range - weak:
            doubt = f"nvcc {weak} could not be measured"
            result.append(requirement._replace(fails_on=weak, doubt=doubt))
            requirement = requirement._replace(fails_on=requirement.fails_on - weak)
        result.append(requirement)
    return result


def _is_in_an_empty_submodule(folder: str) -> bool:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if files.listing(folder):
        return False
    project = project_of(folder)
    with contextlib.suppress(OSError):
        paths = re.findall(r"^\s*path\s*=\s*(.*\S)", os.fsdecode(files.read_file(f"{project}/.gitmodules")), re.M)
        return files.portable(files.relative(os.path.realpath(folder), project)) in paths
    return False


def may_await_a_header(entry: Entry, requirements: Sequence[Requirement]) -> bool:
    """Tells whether a header that was not found may be one that the build has yet to generate."""
    for one in requirements:
        if one.kind is Cause.MISSING_HEADER and entry.generated:
            beside = [os.path.dirname(one.location.path)] if one.location else []
            if generated.place_of(entry, one.subject.strip('<>"'), releases.known()[-1], beside):
                return True
    return False


def with_absent_headers_in_doubt(entry: Entry, requirements: list[Requirement]) -> list[Requirement]:
    """A fresh clone lacks generated headers, which may define any macro, and submodules, which may replace CCCL."""
    of_cccl = [one for one in requirements if one.kind in (Cause.NAME, Cause.HEADER) and _OF_CCCL.match(one.subject)]
    lacks_a_header = entry.generated and any(one.kind is Cause.MISSING_HEADER for one in requirements)
    if not (of_cccl or lacks_a_header):
        return requirements
    line = commandline.parse(entry.flags.on(releases.known()[-1]))
    searched = (*entry.include_dirs, *line.searched_dirs)
    if lacks_a_header and (
        absent := next(filter(entry.is_yet_to_be_generated, (*searched, *line.forced_includes)), "")
    ):
        return [one._replace(doubt=f"the build has yet to generate {absent}") for one in requirements]
    if absent := next((folder for folder in searched if _is_in_an_empty_submodule(entry.locate(folder))), ""):
        doubt = f"{absent} may have its own; run `git submodule update --init`"
        return [one._replace(doubt=doubt) if one in of_cccl else one for one in requirements]
    return requirements
