"""`check`: from a selection to a report."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from kbuild.analysis.findings import Ignore, Location
from kbuild.checker import commit, lock_verdicts, summary, unlisted
from kbuild.checker.results import Report
from kbuild.checker.summary import Summary
from kbuild.config import Config
from kbuild.external.known import Resolver
from kbuild.manifest import search
from kbuild.manifest.model import Entry
from kbuild.reading.pace import UNHURRIED, Pace
from kbuild.rules import suppress
from kbuild.rules.diagnostic import Diagnostic
from kbuild.selection import choose
from kbuild.selection.arguments import valid_arches
from kbuild.selection.choose import Selection
from kbuild.selection.manifests import Manifests, Targets
from kbuild.sources.changes import Changes
from kbuild.system import files
from kbuild.system.privacy import Boundary

if TYPE_CHECKING:
    from kbuild.checker.priority import Priority


class _Summarised(Manifests):
    """A manifest whose stored summary still holds is not loaded at all."""

    def __init__(self, config: Config, pace: Pace = UNHURRIED) -> None:
        super().__init__(config, pace)
        self.summaries: dict[str, Summary] = {}

    def is_ours(self, path: str) -> bool:
        is_new = not any(path in known for known in (self.summaries, self.loaded, self.foreign))
        if is_new and (stored := summary.recall(path, self.resolve)):
            self.summaries[path] = stored
        return path in self.summaries or super().is_ours(path)

    def targets(self, path: str, using: str = "") -> Targets:
        if not (known := self.summaries.get(path)):
            return super().targets(path, using)
        results = [known.entries[index] for index in known.users.get(using, ())] if using else known.entries
        return {result.name: result.arch for result in results}


def _passed_over(path: str) -> Diagnostic:
    message = f"{files.shown(path)} belongs to some other tool, and was passed over"
    return Diagnostic.of("foreign-file", message, path, None, Location(path, 1, 1, 0))


def _report(summaries: Mapping[str, Summary], chosen: Selection) -> Report:
    report = Report([], [])
    idle: dict[Ignore, str] = {}
    needed: set[Ignore] = set()
    for path, known in sorted(summaries.items()):
        entries = [entry for entry in known.entries if chosen.holds(path, entry.name, entry.arch)]
        names: set[str | None] = {entry.name for entry in entries}
        if entries or path in chosen.whole:
            names.add(None)
        report.entries.extend(entries)
        report.diagnostics.extend(found for found in known.diagnostics if found.entry in names)
        for ignore, used in known.ignores.items():
            if used or path not in chosen.whole or not known.is_whole:
                needed.add(ignore)
            else:
                idle[ignore] = path
    for ignore, path in idle.items():
        # A dependency's suppression is not ours to remove.
        if ignore not in needed and Boundary.around(path).holds(ignore.location.path):
            report.diagnostics.append(suppress.unused(ignore.code, path, ignore.location))
    return report


def _configured(report: Report, config: Config, whole: Sequence[str], locked: bool) -> Report:
    # Two manifests of one folder share a lock, and what is wrong with it is said once.
    numbered = enumerate(report.diagnostics)
    found = list({one.location if one.code == "damaged-lock" else n: one for n, one in numbered}.values())
    whole = [] if report.left else whole
    found += lock_verdicts.unproved_floors(report.entries) if locked else lock_verdicts.staleness(report.entries)
    diagnostics = suppress.apply_config_ignores(config, found, whole)
    return Report(report.entries, suppress.with_severities(diagnostics, config.rules))


def _priority(paths: Iterable[str], is_wanted: Callable[[Entry, bool], bool], config: Config) -> Priority:
    from kbuild.checker.priority import Priority

    return Priority(Changes(paths), commit.revisions()[0], is_wanted, Resolver(config.dependencies))


def check(
    arguments: Sequence[str], arches: Sequence[str], config: Config, *, locked: bool = False, pace: Pace = UNHURRIED
) -> Report:
    suppress.check_codes(config)
    if pace.deadline is not None:
        pace = pace._replace(
            choose=_priority(commit.changed_paths((), config.root) or (), lambda *_: True, config).choose
        )
    opened = _Summarised(config, pace)
    chosen = choose.select(arguments, arches, config, opened)
    needed = (loaded for path, loaded in opened.loaded.items() if chosen.names[path] or path in chosen.whole)
    computed = summary.compute(needed, lambda entry: chosen.holds(entry.manifest, entry.name, entry.arch), pace)
    summaries = opened.summaries | computed
    report = _report(summaries, chosen)
    if not arches and all(map(os.path.isdir, arguments)):
        report.diagnostics.extend(unlisted.findings(summaries, config))
    report.diagnostics[:0] = map(_passed_over, opened.foreign)
    whole = list(chosen.whole)
    is_everything = not arches and [os.path.abspath(path) for path in arguments] in ([], [config.root])
    if is_everything and (config.paths or os.getcwd() == config.root):
        whole.append(config.root)
    return _configured(report, config, whole, locked)


def check_commit(
    changed: Sequence[str], arches: Sequence[str], config: Config, *, locked: bool = False, pace: Pace = UNHURRIED
) -> Report:
    """`changed` are the files of a commit. Those that no entry uses are passed over."""
    suppress.check_codes(config)
    wanted, opened = valid_arches(arches), _Summarised(config)
    for root in choose.roots_of(config):
        opened.open(search.under(root, config.exclude))
    paths = commit.changed_paths(changed, config.root)
    changes = Changes(paths or ())
    entirely = {path for path in opened.loaded if paths is None or commit.touches_all_of(path, changes, config)}

    def may_be_affected(entry: Entry, uses_a_change: bool) -> bool:
        return (uses_a_change or entry.manifest in entirely) and (not wanted or entry.arch in wanted)

    priority = None if pace.deadline is None else _priority(paths or (), may_be_affected, config)
    pace = pace._replace(choose=priority.choose) if priority else pace
    summaries = opened.summaries | summary.compute(opened.loaded.values(), lambda _: True, pace)
    chosen = commit.affected(paths, wanted, summaries, config)
    # Only reading would have shown that one which was left does not use the change.
    left = {(path, one.name) for path, known in summaries.items() for one in known.entries if one.is_left}
    for path, name in left.intersection((one.manifest, one.name) for one in (priority.chosen if priority else ())):
        chosen.names[path].add(name)
    report = _report(summaries, chosen)
    if paths is None or any(path.lower().endswith(".cu") for path in paths):
        new = unlisted.findings(summaries, config)
        report.diagnostics.extend(one for one in new if paths is None or (one.location and one.location.path in paths))
    return _configured(report, config, list(chosen.whole), locked)
