"""Works out which releases an entry builds on, and the requirements that come from its target and its flags.

A requirement rules out some releases. A doubt is a requirement that the analysis is not certain of: its `doubt` field
says why, and it can cause a warning but never an error.
"""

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

_CCCL_NAME = re.compile(r"<?(?:thrust|cub|cuda)[:/]")


class Support(NamedTuple):
    """Holds the releases that an entry builds on."""

    builds_on: ReleaseSet  # every release that is not certain to fail
    doubtful: ReleaseSet  # the part of `builds_on` that may fail

    @classmethod
    def from_requirements(cls, requirements: Sequence[Requirement]) -> Support:
        """Combines an entry's requirements."""
        failing = union(requirement.fails_on for requirement in requirements if not requirement.doubt)
        possibly_failing = union(requirement.fails_on for requirement in requirements if requirement.doubt)
        builds_on = releases.everything() - failing
        return cls(builds_on, builds_on & possibly_failing)


@functools.cache
def target_requirement(arch: str) -> Requirement:
    available = targets.available(arch)
    return Requirement(
        Cause.TARGET, f"the target {arch}", wording.availability(available), releases.everything() - available
    )


def target_requirements(entry: Entry) -> list[Requirement]:
    """Returns the requirements of the entry's target, and of the virtual target whose PTX it is assembled from."""
    requirements = [target_requirement(entry.arch)]
    if entry.virtual_arch != entry.arch and targets.is_known(entry.virtual_arch):
        requirements.append(target_requirement(entry.virtual_arch))
    return requirements


def _option_requirement(option: Option, tool: str, live_on: ReleaseSet, arch: str) -> Requirement:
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
def flag_requirements(words: tuple[str, ...], live_on: ReleaseSet, arch: str) -> tuple[Requirement, ...]:
    """Returns the requirements of the nvcc and ptxas flags in a command line that the releases `live_on` get."""
    line = commandline.parse(words)
    requirements = [_option_requirement(option, "nvcc", live_on, arch) for option in line if not line.forwards(option)]
    requirements += [_option_requirement(option, "ptxas", live_on, arch) for option in line.ptxas_options]
    return tuple(requirement for requirement in requirements if requirement.fails_on)


def with_inferences_in_doubt(entry: Entry, requirements: Sequence[Requirement]) -> list[Requirement]:
    """Turns a failure into a doubt if, within the declared range, it rests only on inferred verdicts.

    A verdict is inferred for a release whose nvcc could not be measured, and is never grounds for an error.
    """
    result = []
    for requirement in requirements:
        failing = requirement.fails_on & entry.declared_range
        if failing and not (failing - requirement.inferred):
            doubt = f"nvcc {failing} could not be measured"
            result.append(requirement._replace(fails_on=failing, doubt=doubt))
            requirement = requirement._replace(fails_on=requirement.fails_on - failing)
        result.append(requirement)
    return result


def _is_in_an_empty_submodule(folder: str) -> bool:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if files.listing(folder):
        return False
    project = project_of(folder)
    with contextlib.suppress(OSError):
        gitmodules = os.fsdecode(files.read_file(f"{project}/.gitmodules"))
        submodule_paths = re.findall(r"^\s*path\s*=\s*(.*\S)", gitmodules, re.M)
        return files.portable(files.relative(os.path.realpath(folder), project)) in submodule_paths
    return False


def may_lack_generated_header(entry: Entry, requirements: Sequence[Requirement]) -> bool:
    """Tells whether a header that was not found may be one that the build has yet to generate."""
    for requirement in requirements:
        if requirement.kind is Cause.MISSING_HEADER and entry.generated:
            includer_dirs = [os.path.dirname(requirement.location.path)] if requirement.location else []
            if generated.generated_place_for(
                entry, requirement.subject.strip('<>"'), releases.known()[-1], includer_dirs
            ):
                return True
    return False


def _is_about_cccl(requirement: Requirement) -> bool:
    return requirement.kind in (Cause.NAME, Cause.HEADER) and bool(_CCCL_NAME.match(requirement.subject))


def absent_generated_path(entry: Entry, requirements: Sequence[Requirement]) -> str:
    """Returns a folder or a header that the entry lacks only because the build has yet to generate it, or ""."""
    if not may_lack_generated_header(entry, requirements):
        return ""
    line = commandline.parse(entry.flags.on(releases.known()[-1]))
    paths = (*entry.include_dirs, *line.searched_dirs, *line.forced_includes, *entry.generated)
    return next(filter(entry.is_yet_to_be_generated, paths), "")


def with_absent_headers_in_doubt(entry: Entry, requirements: list[Requirement]) -> list[Requirement]:
    """Turns requirements into doubts if headers that a fresh clone lacks could change them.

    A generated header may define any macro, and a submodule may bring its own copy of CCCL. What was in doubt anyway is
    dropped until the header is there.
    """
    if absent_path := absent_generated_path(entry, requirements):
        doubt = f"the build has yet to generate {absent_path}"
        return [requirement._replace(doubt=doubt) for requirement in requirements if not requirement.doubt]
    if not any(map(_is_about_cccl, requirements)):
        return requirements
    line = commandline.parse(entry.flags.on(releases.known()[-1]))
    search_dirs = (*entry.include_dirs, *line.searched_dirs)
    absent_dir = next((folder for folder in search_dirs if _is_in_an_empty_submodule(entry.locate(folder))), "")
    if absent_dir:
        doubt = f"{absent_dir} may have its own; run `git submodule update --init`"
        return [
            requirement._replace(doubt=doubt) if _is_about_cccl(requirement) else requirement
            for requirement in requirements
        ]
    return requirements
