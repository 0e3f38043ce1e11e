"""What the analysis of a unit yields. Everything here survives a round trip through JSON."""

from __future__ import annotations

from typing import Any, NamedTuple

from kbuild.cuda.releases import ReleaseSet


class Location(NamedTuple):
    path: str
    line: int
    column: int
    length: int = 1


class Requirement(NamedTuple):
    """Something that rules out releases."""

    kind: str  # "target", "flag", "ptx", "header", "name", "error" or "unseen"
    subject: str
    reason: str  # reads on from the subject
    fails_on: ReleaseSet
    doubt: str = ""  # empty if it is certain
    location: Location | None = None
    chain: tuple[str, ...] = ()  # from a kernel to the function that holds it
    isa: str = ""
    inferred: ReleaseSet = 0  # the part of `fails_on` that rests on neighbouring releases
    live_on: ReleaseSet = 0  # releases that see the very text in which it was found

    def __str__(self) -> str:
        return f"{self.subject} {self.reason}"


class Lint(NamedTuple):
    code: str
    message: str
    fix: str
    location: Location


class Ignore(NamedTuple):
    """A `kbuild: ignore[code]` comment, and the lines that it covers."""

    code: str
    location: Location
    last_line: int

    def covers(self, code: str, location: Location | None) -> bool:
        here = self.location
        inside = location is not None and location.path == here.path and here.line <= location.line <= self.last_line
        return inside and self.code in (code, "")


class Findings(NamedTuple):
    requirements: tuple[Requirement, ...] = ()
    lints: tuple[Lint, ...] = ()
    ignores: tuple[Ignore, ...] = ()
    dependencies: tuple[str, ...] = ()  # every path that was read or looked for
    problem: str = ""  # why the unit could not be analysed

    @classmethod
    def from_json(cls, value: Any) -> Findings:
        requirements, lints, ignores, dependencies, problem = value
        loaded = (Requirement(*item) for item in requirements)
        return cls(
            tuple(r._replace(location=r.location and Location(*r.location), chain=tuple(r.chain)) for r in loaded),
            tuple(Lint(code, message, fix, Location(*place)) for code, message, fix, place in lints),
            tuple(Ignore(code, Location(*place), last) for code, place, last in ignores),
            tuple(dependencies),
            problem,
        )
