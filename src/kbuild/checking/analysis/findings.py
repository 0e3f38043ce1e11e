"""What the analysis of a unit yields. Everything here survives a round trip through JSON."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.releases import NONE, ReleaseSet
from kbuild.project.sources.location import Location
from kbuild.system.enums import Word
from kbuild.system.files import digest


class Cause(Word):
    """What kind of thing a requirement comes from."""

    TARGET = "target"
    FLAG = "flag"
    PTX = "ptx"
    HEADER = "header"
    MISSING_HEADER = "missing-header"
    NAME = "name"
    ERROR = "error"  # `#error`, `static_assert`, or code that was not followed
    PROOF = "proof"  # a verdict in the lock
    UNTRIED = "untried"  # the nearest verdict in the lock is a failure that reading does not explain
    CHIP_SPECIFIC = "chip-specific"  # it rules nothing out, and only the guard lints care


class Requirement(NamedTuple):
    """Something that rules out releases."""

    kind: Cause
    subject: str
    reason: str  # reads on from the subject
    fails_on: ReleaseSet
    doubt: str = ""  # empty if it is certain
    location: Location | None = None
    chain: tuple[str, ...] = ()  # from a kernel to the function that holds it
    isa: str = ""
    inferred: ReleaseSet = NONE  # the part of `fails_on` that rests on neighbouring releases
    live_on: ReleaseSet = NONE  # releases that see the very text in which it was found
    mnemonic: str = ""  # of an instruction whose text is known; `%1` stands for a number

    def __str__(self) -> str:
        return f"{self.subject} {self.reason}".rstrip()

    @property
    def tag(self) -> str:
        """A short name for it in the lock, which outlasts edits that move it."""
        return digest(str(self).encode(errors="surrogatepass"))[:4]

    @classmethod
    def from_json(cls, value: Any) -> Requirement:
        kind, subject, reason, fails_on, doubt, place, chain, isa, inferred, live_on, mnemonic = value
        fails_on, inferred, live_on = map(releases.decode, (fails_on, inferred, live_on))
        place = place and Location(*place)
        return cls(Cause(kind), subject, reason, fails_on, doubt, place, tuple(chain), isa, inferred, live_on, mnemonic)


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
    entered: Mapping[str, int] = {}  # for each header, a bit for each directive whose branch was read

    def moved(self, place: Callable[[Location], Location]) -> Findings:
        return self._replace(
            requirements=tuple(
                one._replace(location=one.location and place(one.location)) for one in self.requirements
            ),
            lints=tuple(one._replace(location=place(one.location)) for one in self.lints),
        )

    @classmethod
    def from_json(cls, value: Any) -> Findings:
        requirements, lints, ignores, dependencies, problem, _ = value
        return cls(
            tuple(map(Requirement.from_json, requirements)),
            tuple(Lint(code, message, fix, Location(*place)) for code, message, fix, place in lints),
            tuple(Ignore(code, Location(*place), last) for code, place, last in ignores),
            tuple(dependencies),
            problem,
        )
