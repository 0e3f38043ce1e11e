"""Suppressions: comments in sources, a manifest's `ignore` lists, and the configuration's."""

from __future__ import annotations

import bisect
import fnmatch
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence

from kbuild.checking.analysis.findings import Ignore, Requirement
from kbuild.checking.rules import declaration
from kbuild.checking.rules.catalog import RULES, Severity
from kbuild.checking.rules.diagnostic import Diagnostic, location_of
from kbuild.errors import did_you_mean
from kbuild.project.config import AT, Config
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.manifest.search import excluded
from kbuild.project.sources.location import Location


def unused(code: str, manifest: str, location: Location) -> Diagnostic:
    if not code:
        message = "this suppression hides nothing"
    elif code in RULES:
        message = f"this suppression of {code} hides nothing"
    else:
        message = f"this suppression names no rule{did_you_mean(code, RULES)}"
    return Diagnostic.of("unused-suppression", message, manifest, None, location, fix="remove it")


class Comments:
    """The `kbuild: ignore` comments in one entry's sources."""

    def __init__(self, ignores: Iterable[Ignore]) -> None:
        self.used = dict.fromkeys(ignores, False)
        self._in_order = sorted(self.used, key=lambda ignore: ignore.location)
        ends = ((ignore.location.path, ignore.last_line) for ignore in self._in_order)
        self._reach = list(itertools.accumulate(ends, max))  # of each one and those before it

    def hide(self, code: str, location: Location | None) -> bool:
        if location is None:
            return False
        first = bisect.bisect_left(self._reach, location[:2])
        last = bisect.bisect_right(self._in_order, location[:2], key=lambda ignore: ignore.location[:2])
        covering = [ignore for ignore in self._in_order[first:last] if ignore.covers(code, location)]
        self.used.update(dict.fromkeys(covering, True))
        return bool(covering)

    def judge(self, entry: Entry, requirements: Sequence[Requirement]) -> list[Diagnostic]:
        """A suppressed cause is set aside and the entry judged again, so that it cannot hide another."""
        while True:
            judgements = declaration.judge(entry, requirements)
            # Those that rule out the same releases would each be the next cause.
            hidden = {
                (cause.fails_on, bool(cause.doubt)): found.code
                for found, cause in judgements
                if cause and self.hide(found.code, cause.location)
            }
            if not hidden:
                return [diagnostic for diagnostic, _ in judgements]
            codes = (hidden.get((one.fails_on, bool(one.doubt))) for one in requirements)
            pairs = zip(requirements, codes, strict=True)
            requirements = [one for one, code in pairs if not (code and self.hide(code, one.location))]


def with_severities(diagnostics: Iterable[Diagnostic], severities: Mapping[str, str]) -> list[Diagnostic]:
    rated = (
        one._replace(severity=Severity(severities[one.code])) if one.code in severities else one for one in diagnostics
    )
    return [diagnostic for diagnostic in rated if diagnostic.severity is not Severity.OFF]


def apply_entry_ignores(
    manifest: Manifest, entries: Sequence[Entry], diagnostics: list[Diagnostic], is_whole: bool
) -> list[Diagnostic]:
    """The targets of one kernel share its list, so a code is in use if any of them needs it."""
    listed = {(entry.name, code): (*entry.at, "ignore", n) for entry in entries for n, code in enumerate(entry.ignore)}
    used = {listed.get((diagnostic.entry or "", diagnostic.code)) for diagnostic in diagnostics}
    kept = [diagnostic for diagnostic in diagnostics if (diagnostic.entry, diagnostic.code) not in listed]
    idle = {at: code for (_, code), at in listed.items() if at not in used and is_whole}
    return kept + [unused(code, manifest.path, location_of(manifest.document, at)) for at, code in idle.items()]


def check_codes(config: Config) -> None:
    named: list[tuple[tuple[str | int, ...], str]] = [(("rules", code), code) for code in config.rules]
    named += [(("ignore", key, n), code) for key, codes in config.ignore.items() for n, code in enumerate(codes)]
    for at, code in named:
        if code not in RULES and config.document:
            raise config.document.error((*AT, *at), f"there is no rule {code!r}{did_you_mean(code, RULES)}")


def apply_config_ignores(config: Config, diagnostics: Iterable[Diagnostic], whole: Sequence[str]) -> list[Diagnostic]:
    """`whole` are the manifests that were checked in full: only these can show that a suppression is unused."""
    kept = list(diagnostics)
    for key, codes in config.ignore.items():
        path, _, entry = key.partition("#")
        places = [config.absolute(path)]
        for index, code in enumerate(codes):
            before = len(kept)
            kept = [
                diagnostic
                for diagnostic in kept
                if diagnostic.code != code
                or not excluded(diagnostic.manifest, places)
                or not fnmatch.fnmatchcase(diagnostic.entry or "", f"*{entry}*")
            ]
            names_one = os.path.isfile(places[0]) and places[0] in whole
            if len(kept) == before and config.document and (names_one or config.root in whole):
                kept.append(
                    unused(code, config.document.path, location_of(config.document, (*AT, "ignore", key, index)))
                )
    return kept
