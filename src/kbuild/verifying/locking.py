"""`verify --lock` renews the proofs that are stale, and `verify --locked` holds them against the compilers."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kbuild.checking.assess import Judge, assess_all
from kbuild.compiling import logs
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.errors import ManifestError, SelectionError
from kbuild.project.dependencies.known import Resolver
from kbuild.project.lock import file
from kbuild.project.lock.file import Key
from kbuild.project.lock.freshness import Freshness, Locks, Standing
from kbuild.project.lock.record import EVERY_KERNEL, Basis, Fault, Recorded
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.load import load
from kbuild.project.manifest.model import Entry
from kbuild.system import files
from kbuild.system.locks import folder_locked
from kbuild.verifying import recording
from kbuild.verifying.case import Case
from kbuild.verifying.driver import Driver
from kbuild.verifying.lock_scope import Scope, ends
from kbuild.verifying.reads import together
from kbuild.verifying.trials import Trial, Verdict

_ANSWERED = (Verdict.BUILDS, Verdict.FAILS, Verdict.PARTIAL)


def _uncleared(lines: Iterable[Recorded], where: ReleaseSet) -> tuple[Fault, ...]:
    """Returns the failures that earlier lines record for these releases."""
    faults = (fault for line in lines for fault in (*line.faults, *line.earlier))
    return tuple({one._replace(on=one.on & where): None for one in faults if one.on & where})


def _trials_of(entry: Entry, proof: Recorded) -> dict[Release, Trial]:
    """Returns the trials that need no repeating. A header that was missing may have been installed since."""
    found = dict.fromkeys(proof.built, Trial(Verdict.BUILDS, cached=True))
    for fault in proof.faults:
        failure, place = logs.failure(fault.error), fault.at and fault.at._replace(path=entry.locate(fault.at.path))
        if not failure.missing_header:
            trial = Trial(Verdict.FAILS, fault.error, cached=True, blamed=place, is_of_ptxas=failure.is_of_ptxas)
            found |= dict.fromkeys(fault.on, trial)
    return found


def _lines_for(folder: str, others: Sequence[str]) -> dict[Key, list[Recorded]]:
    """From the folder's own file, and from others: lock files, or trees that mirror the working directory."""
    own = os.path.join(folder, file.NAME)
    found = defaultdict(list)
    for path in (
        own,
        *(os.path.join(other, os.path.relpath(own)) if os.path.isdir(other) else other for other in others),
    ):
        for key, recorded in file.salvage(path):
            found[key].append(recorded)
    return found


class Locking:
    def __init__(self, entries: Sequence[Entry], driver: Driver) -> None:
        self._entries = entries
        self._driver = driver
        self._options = driver.options
        self._toolkits = driver.toolkits
        self._lines: dict[Entry, list[Recorded]] = {}  # whatever the files say of each, fresh or not
        self._fresh: dict[Entry, list[Recorded]] = {}
        self._recorded_trials: dict[Entry, dict[Release, Trial]] = {entry: {} for entry in entries}
        self._proved: dict[Entry, Case] = {}
        self.locks = Locks(driver.scanner, driver.manifests.values())
        self.proofs: dict[Entry, Recorded] = {}
        self.scope = Scope(driver.search, driver.options.config.releases, driver.toolkits)
        for manifest in driver.manifests:
            file.refuse_if_newer(file.path_for(manifest))

    def _basis(self, case: Case) -> Basis:
        """From its trials, and from the fresh lines that some of those came from."""
        entry, fingerprinter, trials = case.entry, self.locks.fingerprinter, case.trials.values()
        earlier = [one.basis for one in self._fresh.get(entry, ())]
        needs = set[str]().union(*(trial.needs for trial in trials), *(one.needs for one in earlier))
        basis = Basis(needs=(EVERY_KERNEL,) if EVERY_KERNEL in needs else tuple(sorted(needs)))
        reads = together(trial.reads for trial in trials)
        # A compiler lists no file that it missed. Reading knows those that a computed include asks for.
        paths = reads.paths | (case.static.paths if reads.has_gaps and fingerprinter.scanned(entry).computed else set())
        also = fingerprinter.unscanned(
            [entry, *fingerprinter.mates(entry, basis, self.locks.links[entry.manifest])], paths
        )
        return basis._replace(
            also=tuple(sorted(also.union(*(one.also for one in earlier)))),
            outside=tuple(sorted(reads.outside.union(*(one.outside for one in earlier)))),
        )

    def _record(self, case: Case) -> Recorded | None:
        entry, basis, recorded = case.entry, self._basis(case), recording.record(case)
        fingerprint = self.locks.fingerprinter.of(entry, basis, self.locks.links[entry.manifest])
        self._driver.note_saved_files(case, (*fingerprint.paths, entry.manifest))
        if not recorded.tried or case.saved:
            return None
        recorded = recorded._replace(
            inputs=fingerprint.digest,
            basis=basis,
            versions=fingerprint.versions,
            faults=tuple(self.locks.anchored(entry, fault) for fault in recorded.faults),
            earlier=_uncleared(self._lines.get(entry, ()), entry.declared_releases - case.where(*_ANSWERED)),
        )
        return next((one for one in self._fresh.get(entry, ()) if one._replace(written={}) == recorded), recorded)

    def _announce(self, untried: Mapping[Entry, ReleaseSet]) -> None:
        if count := sum(len(entry.sources) * len(where) for entry, where in untried.items()):
            compiles = "1 compile" if count == 1 else f"{count:,} compiles"
            advice = "for fewer, use --cuda, --budget or `releases` in [tool.kbuild]"
            self._options.log(f"up to {compiles}, on CUDA {releases.union(untried.values())}; {advice}")

    def _prove(self, wanted: Mapping[Entry, ReleaseSet]) -> None:
        """Tries each entry on those of its wanted releases that have no recorded verdict, and records it."""
        for entry in wanted:
            # So that a file which is saved from now on is seen to differ.
            self._driver.scanner.reader.look(entry.manifest)
            self.locks.fingerprinter.scanned(entry)
        untried = {entry: where - releases.set_of(self._recorded_trials[entry]) for entry, where in wanted.items()}
        if any(untried.values()):
            self._toolkits.require_any()
        self._announce(untried)
        cases = self._driver.read(list(wanted))
        for case in cases:
            case.trials.update(self._recorded_trials[case.entry])
        self._driver.prove(cases, lambda case: ends(wanted[case.entry]), lambda case: wanted[case.entry])
        for case in cases:
            self._proved[case.entry] = case
            if recorded := self._record(case):
                self.proofs[case.entry] = recorded

    def _holding(self, entry: Entry, lines: Iterable[Recorded]) -> list[Recorded]:
        return [fresh for one in lines if (fresh := self.locks.judge(entry, one).fresh)]

    def _entries_of(self, folder: str, name: str) -> dict[Key, Entry] | None:
        """None for a manifest that is there and cannot be read, whose proofs may still be wanted."""
        if not os.path.lexists(path := os.path.join(folder, name)):
            return {}
        try:
            manifest = load(path, Resolver(self._options.config.dependencies))
        except ManifestError:
            return None
        self.locks.links.setdefault(path, Links(manifest))
        return {Key.of(entry): entry for entry in manifest.entries}

    def _write(self, folder: str, renewed: Mapping[Key, Recorded]) -> bool:
        """The other entries' lines stay, whoever wrote them meanwhile. Returns whether the file changed."""
        path = os.path.join(folder, file.NAME)
        with folder_locked(folder):
            lines = _lines_for(folder, ()) | {key: [one] for key, one in renewed.items()}
            present = {name: self._entries_of(folder, name) for name in {key.manifest for key in lines}}
            kept = {}
            for key, sides in lines.items():
                entry = (entries := present[key.manifest]) and entries.get(key)
                if entry or entries is None:
                    # Of the sides of a conflict, one that holds; or else one that has a failure to keep in view.
                    holding = self._holding(entry, sides) if entry and len(sides) > 1 else []
                    kept[key] = max(holding or sides, key=lambda one: (len(one.faults + one.earlier), len(one.tried)))
            content = file.spelled(kept)
            with contextlib.suppress(OSError):
                if files.read_file(path).replace(b"\r\n", b"\n") == content:
                    return False
            files.rewrite(path, content)
        return True

    def _is_complete(self, entry: Entry, wanted: ReleaseSet) -> bool:
        """Tells whether one fresh line has every wanted release, and all that the other lines know."""
        proof, known = self.proofs.get(entry), releases.set_of(self._recorded_trials[entry])
        return proof is not None and known == proof.tried and not wanted - known

    def renew(self, others: Sequence[str]) -> list[str]:
        """Returns the files that changed."""
        for other in others:
            if not os.path.exists(other):
                raise SelectionError(f"--merge {other}: no such file or folder")
        lines = {folder: _lines_for(folder, others) for folder in map(os.path.dirname, self._driver.manifests)}
        wanted = {}
        for entry in self._entries:
            self._lines[entry] = lines[entry.root][Key.of(entry)]
            self._fresh[entry] = fresh = self._holding(entry, self._lines[entry])
            self._recorded_trials[entry] = {r: trial for one in fresh for r, trial in _trials_of(entry, one).items()}
            if fresh:
                self.proofs[entry] = max(fresh, key=lambda one: len(one.tried))
            if targets.is_known(entry.arch):
                failed = _uncleared(self._lines[entry], entry.declared_releases & self._toolkits.within_reach)
                wanted[entry] = self.scope.wanted(entry, releases.union(fault.on for fault in failed))
        self._prove({entry: where for entry, where in wanted.items() if not self._is_complete(entry, where)})
        renewed: dict[str, dict[Key, Recorded]] = {folder: {} for folder in lines}
        for entry, proof in self.proofs.items():
            renewed[entry.root][Key.of(entry)] = proof
        return [os.path.join(folder, file.NAME) for folder, records in renewed.items() if self._write(folder, records)]

    def audit(self) -> None:
        """Proves every entry afresh, and on every release that the file says was tried."""
        wanted = {}
        for entry in self._entries:
            claimed = self.locks.standing(entry).fresh
            if targets.is_known(entry.arch):
                wanted[entry] = self.scope.wanted(entry, claimed.tried if claimed else releases.NONE)
        self._prove(wanted)

    def _standing(self, entry: Entry) -> Standing:
        """Returns the entry's standing by what this run has found.

        Where it proved nothing, the recorded failures stay in view.
        """
        if proof := self.proofs.get(entry):
            return Standing(Freshness.FRESH, proof)
        earlier = _uncleared(self._lines.get(entry, ()), entry.declared_releases)
        return Standing(Freshness.NO_LOCK, Recorded("", earlier=earlier))

    def cases(self) -> list[Case]:
        """Returns each entry's case, judged as `check` would judge it with the new proofs."""
        driver, cases = self._driver, dict(self._proved)
        judge = Judge(driver.documents, driver.reader)
        for entry, case in cases.items():
            case.static = judge.assess(entry, case.static.findings, self._standing(entry))
        others = [entry for entry in self._entries if entry not in cases]
        for assessment in assess_all(others, driver.documents, driver.reader, self._standing):
            cases[assessment.entry] = Case(assessment)
            cases[assessment.entry].trials.update(self._recorded_trials[assessment.entry])
        return [cases[entry] for entry in self._entries]
