"""Defines the results of analysing a unit. They all survive a round trip through JSON.

A *doubt* is a short phrase that says why a conclusion is not certain, such as "its `#if` could not be evaluated". It is
the empty string for a conclusion that is certain. Only a requirement without a doubt can cause an error.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.releases import NONE, ReleaseSet
from kbuild.project.sources.location import Location
from kbuild.system.enums import StrEnum
from kbuild.system.files import digest


class Cause(StrEnum):
    """Says what kind of thing a requirement comes from."""

    TARGET = "target"
    FLAG = "flag"
    PTX = "ptx"
    HEADER = "header"
    MISSING_HEADER = "missing-header"
    NAME = "name"
    ERROR = "error"  # `#error`, `static_assert`, or code that was not followed
    PROOF = "proof"  # a verdict in the lock
    UNTRIED = "untried"  # the nearest verdict in the lock is a failure that the analysis does not explain
    CHIP_SPECIFIC = "chip-specific"  # it rules nothing out, and only the guard lints care


class Requirement(NamedTuple):
    """Describes something in a source or a manifest that rules out releases."""

    kind: Cause
    subject: str
    reason: str  # completes a sentence that starts with the subject
    fails_on: ReleaseSet
    doubt: str = ""  # empty if it is certain
    location: Location | None = None
    chain: tuple[str, ...] = ()  # the calls from a kernel to the function that holds it
    isa: str = ""
    inferred: ReleaseSet = NONE  # the part of `fails_on` that is inferred from neighbouring releases
    live_on: ReleaseSet = NONE  # the releases that see exactly the text in which it was found
    mnemonic: str = ""  # of an instruction whose text is known; `%1` stands for a number

    def __str__(self) -> str:
        return f"{self.subject} {self.reason}".rstrip()

    @property
    def tag(self) -> str:
        """Returns the requirement's short name in the lock file. An edit that moves the code does not change it."""
        return digest(str(self).encode(errors="surrogatepass"))[:4]

    @classmethod
    def from_json(cls, value: Any) -> Requirement:
        kind, subject, reason, fails_on, doubt, place, chain, isa, inferred, live_on, mnemonic = value
        fails_on, inferred, live_on = map(releases.decode, (fails_on, inferred, live_on))
        location = Location(*place) if place else None
        return cls(
            Cause(kind), subject, reason, fails_on, doubt, location, tuple(chain), isa, inferred, live_on, mnemonic
        )


class Lint(NamedTuple):
    """Describes code that compiles but is probably wrong, and says how to fix it."""

    code: str
    message: str
    fix: str
    location: Location


class Ignore(NamedTuple):
    """Describes a `kbuild: ignore[code]` comment and the lines that it covers."""

    code: str
    location: Location
    last_line: int

    def covers(self, code: str, location: Location | None) -> bool:
        """Tells whether the comment suppresses a diagnostic. A comment that names no code suppresses every code."""
        if location is None or location.path != self.location.path:
            return False
        return self.location.line <= location.line <= self.last_line and self.code in (code, "")


class Findings(NamedTuple):
    """Holds everything that the analysis of one unit found."""

    requirements: tuple[Requirement, ...] = ()
    lints: tuple[Lint, ...] = ()
    ignores: tuple[Ignore, ...] = ()
    dependencies: tuple[str, ...] = ()  # every path that was read or looked for
    problem: str = ""  # why the unit could not be analysed

    @classmethod
    def from_json(cls, value: Any) -> Findings:
        requirements, lints, ignores, dependencies, problem = value
        return cls(
            tuple(map(Requirement.from_json, requirements)),
            tuple(Lint(code, message, fix, Location(*place)) for code, message, fix, place in lints),
            tuple(Ignore(code, Location(*place), last) for code, place, last in ignores),
            tuple(dependencies),
            problem,
        )
