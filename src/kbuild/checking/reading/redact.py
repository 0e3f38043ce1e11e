"""Keeps text from files outside the project out of a unit's findings. Only words from our own tables remain."""

from __future__ import annotations

from kbuild.checking.analysis.findings import Cause, Findings, Requirement
from kbuild.checking.rules.catalog import RULES
from kbuild.project.sources.location import Location
from kbuild.project.sources.reader import Reader
from kbuild.system.privacy import Boundary

_WITHHELD = "details are withheld, because it reads hidden files or ones outside the project; see KBUILD_TRUSTED_DIRS"


def _requirement(found: Requirement, boundary: Boundary, source: str) -> Requirement:
    subject, mnemonic = "#error" if found.kind is Cause.ERROR else "code", ""
    if found.kind in (Cause.HEADER, Cause.NAME):
        subject = found.subject.partition("(")[0]  # the types of a call's arguments are the caller's
    elif found.kind is Cause.PTX and not found.doubt:
        subject, mnemonic = found.subject, found.mnemonic
    # An outside file may have spelled the path too.
    place = (
        found.location if found.location is None or boundary.holds(found.location.path) else Location(source, 1, 1, 0)
    )
    return found._replace(subject=subject, mnemonic=mnemonic, doubt=found.doubt and _WITHHELD, chain=(), location=place)


def findings(found: Findings, boundary: Boundary, reader: Reader) -> Findings:
    """Every analysis ends here, before its result is remembered or seen by anything else."""
    if not (found.requirements or found.lints or found.ignores or found.problem):
        return found
    if all(boundary.holds(path) for path in found.dependencies if not reader.look(path).is_absent):
        return found
    own = (lint for lint in found.lints if boundary.holds(lint.location.path))
    return found._replace(
        requirements=tuple(_requirement(one, boundary, found.dependencies[0]) for one in found.requirements),
        lints=tuple(lint._replace(message=RULES[lint.code].summary) for lint in own),
        ignores=tuple(ignore for ignore in found.ignores if boundary.holds(ignore.location.path)),
        problem=found.problem and _WITHHELD,
    )
