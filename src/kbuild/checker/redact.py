"""Keeps text from files outside the project out of what is reported. Only words from our own tables remain."""

from __future__ import annotations

from kbuild.analysis.findings import Cause, Findings, Requirement
from kbuild.rules.catalog import RULES
from kbuild.sources.privacy import Boundary
from kbuild.sources.reader import Reader


def requirement(found: Requirement) -> Requirement:
    if found.kind in (Cause.HEADER, Cause.NAME, Cause.TARGET) or (found.kind is Cause.PTX and not found.doubt):
        subject = found.subject
    else:
        subject = "#error" if found.kind is Cause.ERROR else "code"
    doubt = found.doubt and "details are withheld, because it reads files outside the project"
    return found._replace(subject=subject, doubt=doubt, chain=())


def findings(found: Findings, boundary: Boundary, reader: Reader) -> Findings:
    if not found.requirements and not found.lints:
        return found
    if all(boundary.holds(path) for path in found.dependencies if reader.digest(path)):
        return found
    own = (lint for lint in found.lints if boundary.holds(lint.location.path))
    return found._replace(
        requirements=tuple(map(requirement, found.requirements)),
        lints=tuple(lint._replace(message=RULES[lint.code].summary) for lint in own),
    )
