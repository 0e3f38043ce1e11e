"""Applies suppressions: comments in sources, and the `ignore` lists of manifests and of the configuration."""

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
from kbuild.project.manifest.search import is_excluded
from kbuild.project.sources.location import Location


def unused_suppression(code: str, manifest: str, location: Location) -> Diagnostic:
    """Returns the warning for a suppression that hides nothing. `code` is empty if it suppresses every rule."""
    if not code:
        message = "this suppression hides nothing"
    elif code in RULES:
        message = f"this suppression of {code} hides nothing"
    else:
        message = f"this suppression names no rule{did_you_mean(code, RULES)}"
    return Diagnostic.create("unused-suppression", message, manifest, None, location, fix="remove it")


class IgnoreComments:
    """Applies the `kbuild: ignore` comments in one entry's sources, and records which of them were used."""

    def __init__(self, ignores: Iterable[Ignore]) -> None:
        self.used = dict.fromkeys(ignores, False)
        self._sorted_ignores = sorted(self.used, key=lambda ignore: ignore.location)
        ends = ((ignore.location.path, ignore.last_line) for ignore in self._sorted_ignores)
        # For each comment, the last line that it or an earlier comment covers. This is sorted, so it can be bisected.
        self._furthest_ends = list(itertools.accumulate(ends, max))

    def hide(self, code: str, location: Location | None) -> bool:
        """Tells whether a comment suppresses the rule at this location, and marks each such comment as used."""
        if location is None:
            return False
        position = (location.path, location.line)
        start = bisect.bisect_left(self._furthest_ends, position)
        stop = bisect.bisect_right(self._sorted_ignores, position, key=lambda ignore: ignore.location[:2])
        covering = [ignore for ignore in self._sorted_ignores[start:stop] if ignore.covers(code, location)]
        self.used.update(dict.fromkeys(covering, True))
        return bool(covering)

    def judge(self, entry: Entry, requirements: Sequence[Requirement]) -> list[Diagnostic]:
        """Returns the diagnostics about the entry's declared range that no comment suppresses.

        A suppressed cause is removed and the entry is judged again, so that one cause cannot hide another.
        """
        while True:
            judgements = declaration.judge(entry, requirements)
            hidden_codes = {}
            for diagnostic, cause in judgements:
                if cause and self.hide(diagnostic.code, cause.location):
                    hidden_codes[cause.fails_on, bool(cause.doubt)] = diagnostic.code
            if not hidden_codes:
                return [diagnostic for diagnostic, _ in judgements]
            # Requirements that rule out the same releases would each be the next cause, so one round handles them all.
            remaining = []
            for requirement in requirements:
                code = hidden_codes.get((requirement.fails_on, bool(requirement.doubt)))
                if not (code and self.hide(code, requirement.location)):
                    remaining.append(requirement)
            requirements = remaining


def with_severities(diagnostics: Iterable[Diagnostic], severities: Mapping[str, str]) -> list[Diagnostic]:
    """Applies the configured severity of each rule, and drops the diagnostics whose rule is off."""
    result = []
    for diagnostic in diagnostics:
        if diagnostic.code in severities:
            diagnostic = diagnostic._replace(severity=Severity(severities[diagnostic.code]))
        if diagnostic.severity is not Severity.OFF:
            result.append(diagnostic)
    return result


def apply_entry_ignores(
    manifest: Manifest, entries: Sequence[Entry], diagnostics: list[Diagnostic], is_fully_checked: bool
) -> list[Diagnostic]:
    """Drops the diagnostics that the entries' `ignore` lists name, and reports the codes there that hide nothing.

    The targets of one kernel share its list, so a code is in use if any of them needs it. Unused codes are reported
    only if the whole manifest was checked.
    """
    pointers = {}
    for entry in entries:
        for index, code in enumerate(entry.ignore):
            pointers[entry.name, code] = (*entry.at, "ignore", index)
    result = [diagnostic for diagnostic in diagnostics if (diagnostic.entry, diagnostic.code) not in pointers]
    if is_fully_checked:
        used_pointers = {pointers.get((diagnostic.entry or "", diagnostic.code)) for diagnostic in diagnostics}
        unused_codes = {at: code for (_, code), at in pointers.items() if at not in used_pointers}
        for at, code in unused_codes.items():
            result.append(unused_suppression(code, manifest.path, location_of(manifest.document, at)))
    return result


def check_codes(config: Config) -> None:
    """Raises an error if the configuration names a rule that does not exist."""
    mentions: list[tuple[tuple[str | int, ...], str]] = [(("rules", code), code) for code in config.rules]
    for key, codes in config.ignore.items():
        mentions += [(("ignore", key, index), code) for index, code in enumerate(codes)]
    for at, code in mentions:
        if code not in RULES and config.document:
            raise config.document.error((*AT, *at), f"there is no rule {code!r}{did_you_mean(code, RULES)}")


def _matches(diagnostic: Diagnostic, code: str, path_pattern: str, entry_pattern: str) -> bool:
    """Tells whether one item of the configuration's `ignore` table covers the diagnostic."""
    return (
        diagnostic.code == code
        and is_excluded(diagnostic.manifest, [path_pattern])
        and fnmatch.fnmatchcase(diagnostic.entry or "", f"*{entry_pattern}*")
    )


def apply_config_ignores(
    config: Config, diagnostics: Iterable[Diagnostic], fully_checked: Sequence[str]
) -> list[Diagnostic]:
    """Drops the diagnostics that the configuration's `ignore` table covers, and reports its items that hide nothing.

    `fully_checked` are the manifests that were checked in full, and the project's root if all of them were. Only these
    can show that a suppression is unused.
    """
    result = list(diagnostics)
    for key, codes in config.ignore.items():
        relative_path, _, entry_pattern = key.partition("#")
        path = config.absolute(relative_path)
        for index, code in enumerate(codes):
            count_before = len(result)
            result = [diagnostic for diagnostic in result if not _matches(diagnostic, code, path, entry_pattern)]
            names_checked_manifest = os.path.isfile(path) and path in fully_checked
            is_scope_checked = names_checked_manifest or config.root in fully_checked
            if len(result) == count_before and is_scope_checked and config.document:
                location = location_of(config.document, (*AT, "ignore", key, index))
                result.append(unused_suppression(code, config.document.path, location))
    return result
