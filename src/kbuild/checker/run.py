"""`check`: from a selection to a report."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kbuild import files
from kbuild.analysis.findings import Ignore, Location
from kbuild.checker import summary
from kbuild.checker.results import Report
from kbuild.checker.summary import Summary
from kbuild.config import Config
from kbuild.manifest import selection
from kbuild.manifest.load import ForeignFileError, load
from kbuild.manifest.model import Entry, Manifest
from kbuild.manifest.selection import Selector
from kbuild.rules import suppress
from kbuild.rules.diagnostic import Diagnostic


class _Run:
    def __init__(self, selectors: Sequence[Selector], arches: Sequence[str], lenient: bool) -> None:
        self._selectors = selectors
        self._arches = arches
        self._lenient = lenient
        self.notes: list[Diagnostic] = []
        self.summaries: dict[str, Summary] = {}
        self._loaded: dict[str, tuple[Manifest, str | None]] = {}
        self.picked: dict[str, set[str]] = defaultdict(set)  # manifest to entry names
        self.whole: set[str] = set()
        named = {path for selector in selectors if not selector.searched for path in selector.manifests}
        for path in dict.fromkeys(path for selector in selectors for path in selector.manifests):
            self._open(path, path in named and not lenient)

    def _open(self, path: str, must_be_ours: bool) -> None:
        if known := summary.recall(path):
            self.summaries[path] = known
            return
        try:
            stamp = files.stamp(path)
            self._loaded[path] = (load(path), stamp)
        except ForeignFileError:
            if must_be_ours:
                raise
            message = f"{files.shown(path)} belongs to some other tool, and was passed over"
            self.notes.append(Diagnostic("foreign-file", "note", message, path, None, Location(path, 1, 1, 0)))

    def _arch_of(self, path: str) -> dict[str, str]:
        if path in self._loaded:
            return {entry.name: entry.arch for entry in self._loaded[path][0].entries}
        return {entry.name: entry.arch for entry in self.summaries[path].entries} if path in self.summaries else {}

    def _pick_by_name(self, selector: Selector) -> None:
        by_manifest = {path: self._arch_of(path) for path in selector.manifests}
        everything = {name: arch for arch_of in by_manifest.values() for name, arch in arch_of.items()}
        if not any(path in self.summaries or path in self._loaded for path in by_manifest) and not self._lenient:
            raise selection.no_manifest(selector)
        names = selection.match_names(selector, everything) if selector.pattern else everything.keys()
        for path, arch_of in by_manifest.items():
            self.picked[path] |= arch_of.keys() & names
            self.whole |= set() if selector.pattern or self._arches else {path}

    def _pick_by_file(self, selector: Selector) -> None:
        found = False
        for path in selector.manifests:
            known = self.summaries.get(path)
            if known and (indexes := known.users.get(selector.file)):
                arch_of = {known.entries[index].name: known.entries[index].arch for index in indexes}
                self.picked[path] |= selection.match_names(selector, arch_of) if selector.pattern else set(arch_of)
                found = True
        if not found and not self._lenient:
            raise selection.unused_file(selector)

    def run(self) -> None:
        by_file = [selector for selector in self._selectors if selector.file]
        for selector in self._selectors:
            if not selector.file:
                self._pick_by_name(selector)
        searched = {path for selector in by_file for path in selector.manifests}

        def wanted(entry: Entry) -> bool:
            named = entry.name in self.picked[entry.manifest] and (not self._arches or entry.arch in self._arches)
            return named or entry.manifest in searched

        if self._loaded:
            self.summaries.update(summary.compute(self._loaded, wanted))
        for selector in by_file:
            self._pick_by_file(selector)
        # A commit that deletes a file does not name it, so a hook has to look for what is missing.
        for path, known in self.summaries.items() if self._lenient else ():
            for diagnostic in known.diagnostics:
                if diagnostic.code == "missing-source" or (
                    diagnostic.code == "possibly-fails" and "not found" in diagnostic.message
                ):
                    self.picked[path] |= {diagnostic.entry} if diagnostic.entry else {e.name for e in known.entries}

    def report(self) -> Report:
        report = Report([], [] if self._lenient else self.notes)
        ignores: dict[Ignore, tuple[bool, str]] = {}
        for path in sorted(self.summaries):
            known, picked = self.summaries[path], self.picked[path]
            entries = [e for e in known.entries if e.name in picked and (not self._arches or e.arch in self._arches)]
            names: set[str | None] = {entry.name for entry in entries}
            names |= {None} if entries or path in self.whole else set()
            report.entries.extend(entries)
            report.diagnostics.extend(found for found in known.diagnostics if found.entry in names)
            for ignore, used in known.ignores.items():
                ignores[ignore] = (used or path not in self.whole or ignores.get(ignore, (False,))[0], path)
        for ignore, (used, path) in ignores.items():
            if not used and files.is_within(os.path.realpath(ignore.location.path), files.project_of(path)):
                report.diagnostics.append(suppress.unused(ignore.code, path, ignore.location))
        if self._arches and not report.entries and not self._lenient:
            present = {
                arch
                for path, names in self.picked.items()
                for name, arch in self._arch_of(path).items()
                if name in names
            }
            raise selection.no_such_arch(self._arches, present)
        return report


def selectors_of(arguments: Sequence[str], config: Config) -> list[Selector]:
    roots = config.paths or (os.getcwd(),)
    return selection.resolve(arguments or roots, roots, config.exclude)


def with_severities(diagnostics: Sequence[Diagnostic], severities: Mapping[str, str]) -> list[Diagnostic]:
    rated = (one._replace(severity=severities[one.code]) if one.code in severities else one for one in diagnostics)
    return [diagnostic for diagnostic in rated if diagnostic.severity != "off"]


def _for_a_commit(changed: Sequence[str], config: Config) -> list[Selector]:
    """Of the changed files, only those within the configured paths are manifests; any other may be a header."""
    roots = config.paths or (os.getcwd(),)
    everywhere = tuple(found for root in roots for found in selection.under(root, config.exclude))
    selectors = [Selector("", everywhere, True, file=os.devnull)]
    for typed in changed:
        path = os.path.abspath(typed)
        if config.document and path in (config.document.path, config.baseline):
            selectors.append(Selector(typed, everywhere, True))
        elif path in everywhere:
            selectors.append(Selector(typed, (path,), False))
        else:
            selectors.append(Selector(typed, everywhere, True, file=os.path.realpath(path)))
    return selectors


def check(arguments: Sequence[str], arches: Sequence[str], config: Config, *, changed: bool = False) -> Report:
    """With `changed`, the arguments are the files of a commit: those that no entry uses are passed over."""
    suppress.check_codes(config)
    selectors = _for_a_commit(arguments, config) if changed else selectors_of(arguments, config)
    run = _Run(selectors, selection.valid_arches(arches), changed)
    run.run()
    report = run.report()
    is_everything = not (changed or arches) and [os.path.abspath(path) for path in arguments] in ([], [config.root])
    whole = [*run.whole, *([config.root] if is_everything and (config.paths or os.getcwd() == config.root) else [])]
    diagnostics = suppress.apply_config_ignores(config, report.diagnostics, whole)
    return Report(report.entries, with_severities(diagnostics, config.rules))
