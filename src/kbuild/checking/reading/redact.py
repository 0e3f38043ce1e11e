"""Keeps text from files outside the project out of a unit's findings. Only words from our own tables remain."""

from __future__ import annotations

from kbuild.checking.analysis.findings import Cause, Findings, Requirement
from kbuild.checking.rules.catalog import RULES
from kbuild.project.sources.location import Location
from kbuild.project.sources.reader import Reader
from kbuild.system.privacy import Boundary

_WITHHELD = "details are withheld, because it reads hidden files or ones outside the project; see KBUILD_TRUSTED_DIRS"


def _redact_requirement(requirement: Requirement, boundary: Boundary, source: str) -> Requirement:
    subject = "#error" if requirement.kind is Cause.ERROR else "code"
    mnemonic = ""
    if requirement.kind in (Cause.HEADER, Cause.NAME):
        subject = requirement.subject.partition("(")[0]  # a call's argument types come from the source, not a table
    elif requirement.kind is Cause.PTX and not requirement.doubt:
        subject = requirement.subject
        mnemonic = requirement.mnemonic
    location = requirement.location
    if location is not None and not boundary.may_quote(location.path):
        # The path itself may be text from an outside file.
        location = Location(source, 1, 1, 0)
    doubt = _WITHHELD if requirement.doubt else ""
    return requirement._replace(subject=subject, mnemonic=mnemonic, doubt=doubt, chain=(), location=location)


def redact_findings(findings: Findings, boundary: Boundary, reader: Reader) -> Findings:
    """Removes source text from the findings, if the unit read any file outside the boundary.

    Every analysis ends here, before its result is cached or shown.
    """
    if not (findings.requirements or findings.lints or findings.ignores or findings.problem):
        return findings
    if all(boundary.may_quote(path) for path in findings.dependencies if not reader.look(path).is_absent):
        return findings
    requirements = (
        _redact_requirement(requirement, boundary, findings.dependencies[0]) for requirement in findings.requirements
    )
    project_lints = (lint for lint in findings.lints if boundary.may_quote(lint.location.path))
    return findings._replace(
        requirements=tuple(requirements),
        lints=tuple(lint._replace(message=RULES[lint.code].summary) for lint in project_lints),
        ignores=tuple(ignore for ignore in findings.ignores if boundary.may_quote(ignore.location.path)),
        problem=_WITHHELD if findings.problem else "",
    )
