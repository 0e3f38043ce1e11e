"""Renews the stale proofs for `verify --lock`, and checks the recorded ones against the compilers for `--locked`.

A record is one entry's line in a lock file. An entry can have several, from the sides of a merge conflict or from the
files that `--merge` names.
"""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kbuild.checking.assess import Assessor, assess_all
from kbuild.checking.lock_verdicts import fault_location
from kbuild.checking.rules import ceilings
from kbuild.compiling import logs
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.errors import ManifestError, SelectionError
from kbuild.project.dependencies.known import Resolver
from kbuild.project.lock import file
from kbuild.project.lock.file import Key
from kbuild.project.lock.freshness import Freshness, Locks, LockStatus
from kbuild.project.lock.link_proofs import LinkProofs
from kbuild.project.lock.record import EVERY_KERNEL, Basis, Fault, LockRecord, merge_bases
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.load import load
from kbuild.project.manifest.model import Entry
from kbuild.system import files
from kbuild.system.locks import folder_locked
from kbuild.verifying import link_lines, recording
from kbuild.verifying.case import Case
from kbuild.verifying.driver import Driver
from kbuild.verifying.lock_scope import LockScope, oldest_and_newest
from kbuild.verifying.reads import Reads, merge_reads
from kbuild.verifying.trials import Trial, Verdict

_COMPILED_VERDICTS = (Verdict.BUILDS, Verdict.FAILS, Verdict.PARTIAL)


def _recorded_faults(records: Iterable[LockRecord], on: ReleaseSet) -> tuple[Fault, ...]:
    """Returns the distinct failures that the records hold for the releases `on`."""
    faults = []
    for record in records:
        for fault in (*record.faults, *record.earlier):
            if fault.on & on:
                faults.append(fault._replace(on=fault.on & on))
    return tuple(dict.fromkeys(faults))


def _reusable_trials(entry: Entry, proofs: Iterable[LockRecord]) -> dict[Release, Trial]:
    """Returns the trials in these fresh proofs that need no repeating.

    A failure for a missing header is tried again, because the header may have been installed since.
    """
    trials: dict[Release, Trial] = {}
    for proof in proofs:
        trials |= dict.fromkeys(proof.built, Trial(Verdict.BUILDS, cached=True))
        for fault in proof.faults:
            failure = logs.failure(fault.error)
            if failure.missing_header:
                continue
            location = fault_location(entry, fault)
            trial = Trial(
                Verdict.FAILS, fault.error, cached=True, error_location=location, is_ptxas_error=failure.is_from_ptxas
            )
            trials |= dict.fromkeys(fault.on, trial)
    return trials


def _is_among(record: LockRecord, others: Iterable[LockRecord]) -> bool:
    return any(record.to_table() == other.to_table() for other in others)


def _read_records(folder: str, merge_paths: Sequence[str]) -> dict[Key, list[LockRecord]]:
    """Reads the records of the folder's lock file, and of the files to merge into it.

    Each of `merge_paths` is a lock file, or a tree that mirrors the working directory.
    """
    lock_path = os.path.join(folder, file.NAME)
    paths = [lock_path]
    for path in merge_paths:
        paths.append(os.path.join(path, os.path.relpath(lock_path)) if os.path.isdir(path) else path)
    records = defaultdict(list)
    for path in paths:
        for key, record in file.salvage(path):
            records[key].append(record)
    return records


class LockRun:
    """Carries out one run of `verify --lock` or `verify --locked`."""

    def __init__(self, entries: Sequence[Entry], driver: Driver) -> None:
        self._entries = entries
        self._driver = driver
        self._options = driver.options
        self._toolkits = driver.toolkits
        self._records: dict[Entry, list[LockRecord]] = {}  # all that the files hold, fresh or not
        self._fresh_records: dict[Entry, list[LockRecord]] = {}
        self._recorded_trials: dict[Entry, dict[Release, Trial]] = {entry: {} for entry in entries}
        self._proved_cases: dict[Entry, Case] = {}
        self._link_proofs: dict[str, LinkProofs] = {}  # by folder
        self._linked_apart: dict[Entry, LockRecord] = {}  # the proofs that take an entry's line and a link line
        self.locks = Locks(driver.scanner, driver.manifests.values())
        self.proofs: dict[Entry, LockRecord] = {}
        self.scope = LockScope(driver.search, driver.options.config.releases, driver.toolkits)
        for manifest in driver.manifests:
            file.refuse_if_newer(file.path_for(manifest))

    def _basis_of_reads(self, case: Case, reads: Reads, linked_entries: Sequence[Entry]) -> Basis:
        """Returns what scanning would miss of the files that the compilers read."""
        fingerprinter = self.locks.fingerprinter
        paths = reads.paths
        if reads.has_gaps and fingerprinter.scanned(case.entry).computed:
            # A compiler does not list the files that it failed to find. For a computed include, the analysis does.
            paths |= case.assessment.paths
        return Basis(tuple(fingerprinter.unscanned([case.entry, *linked_entries], paths)), tuple(reads.outside))

    def _basis(self, case: Case) -> Basis:
        """Works out what the case's proof depends on, from its trials and from the fresh records that it reuses."""
        entry = case.entry
        bases = [record.basis for record in self._fresh_records.get(entry, ())]
        bases += [Basis(needs=tuple(trial.needs)) for trial in case.trials.values()]
        linked = self.locks.fingerprinter.linked_entries(entry, merge_bases(bases), self.locks.links[entry.manifest])
        reads = merge_reads(trial.reads for trial in case.trials.values())
        return merge_bases([*bases, self._basis_of_reads(case, reads, linked)])

    def _is_own_failure(self, entry: Entry, release: Release, own_lines: Sequence[LockRecord]) -> bool:
        """Tells whether the entry is known to fail on the release before any link."""
        if release in self._recorded_trials[entry]:
            return any(release in line.failing for line in own_lines)
        trial = self._proved_cases[entry].trials.get(release)
        return trial is not None and not trial.needs

    def _unlinked_line(self, entry: Entry, proof: LockRecord) -> LockRecord | None:
        """Returns the entry's line if its link is to have a line of its own, or else None.

        A line that already says as much is kept as it is. A failed link stays in the entry's line.
        """
        if EVERY_KERNEL not in proof.basis.needs or not proof.built:
            return None
        fingerprinter = self.locks.fingerprinter
        own_lines = [
            line
            for line in self._records[entry]
            if line.unlinked and fingerprinter.own_fingerprint(entry, line.basis).matches(line)
        ]
        if not all(self._is_own_failure(entry, release, own_lines) for release in proof.failing):
            return None
        for line in own_lines:
            if not (proof.built - line.built) and not (proof.failing - line.failing):
                return line
        bases = [Basis(needs=(EVERY_KERNEL,)), *(line.basis for line in own_lines)]
        bases += [record.basis for record in self._fresh_records[entry] if not record.unlinked]
        if case := self._proved_cases.get(entry):
            reads = merge_reads(trial.own_reads for trial in case.trials.values())
            bases.append(self._basis_of_reads(case, reads, ()))
        basis = merge_bases(bases)
        fingerprint = fingerprinter.own_fingerprint(entry, basis)
        return proof._replace(
            inputs=fingerprint.digest, basis=basis, versions=fingerprint.versions, unlinked=True, written={}
        )

    def _make_record(self, case: Case) -> LockRecord | None:
        """Returns the case's record, or None if no trial was conclusive or a file was saved during the run."""
        entry = case.entry
        basis = self._basis(case)
        record = recording.record_trials(case)
        fingerprint = self.locks.fingerprinter.fingerprint(entry, basis, self.locks.links[entry.manifest])
        self._driver.note_saved_files(case, (*fingerprint.paths, entry.manifest))
        if not record.tried or case.saved_files:
            return None
        uncompiled = entry.declared_releases - case.releases_with(*_COMPILED_VERDICTS)
        record = record._replace(
            inputs=fingerprint.digest,
            basis=basis,
            versions=fingerprint.versions,
            faults=tuple(self.locks.anchored(entry, fault) for fault in record.faults),
            earlier=_recorded_faults(self._records.get(entry, ()), uncompiled),
        )
        # An equal record from the file is kept, because its line may hold fields that only a newer kbuild knows.
        for old_record in self._fresh_records.get(entry, ()):
            if old_record._replace(written={}) == record:
                return old_record
        return record

    def _announce(self, untried: Mapping[Entry, ReleaseSet]) -> None:
        """Logs how many compiles the run may take."""
        count = sum(len(entry.sources) * len(entry_releases) for entry, entry_releases in untried.items())
        if count:
            compiles = "1 compile" if count == 1 else f"{count:,} compiles"
            advice = "for fewer, use --cuda, --budget or `releases` in [tool.kbuild]"
            self._options.log(f"up to {compiles}, on CUDA {releases.union(untried.values())}; {advice}")

    def _prove(self, wanted: Mapping[Entry, ReleaseSet]) -> None:
        """Tries each entry on those of its wanted releases that have no recorded verdict, and records the results."""
        for entry in wanted:
            # Reading the files before any compile makes it possible to notice one that is saved during the run.
            self._driver.scanner.reader.look(entry.manifest)
            self.locks.fingerprinter.scanned(entry)
        untried = {entry: wanted[entry] - releases.set_of(self._recorded_trials[entry]) for entry in wanted}
        if any(untried.values()):
            self._toolkits.require_any()
        self._announce(untried)
        cases = self._driver.analyse(list(wanted))
        for case in cases:
            case.trials.update(self._recorded_trials[case.entry])
        self._driver.prove(cases, lambda case: oldest_and_newest(wanted[case.entry]), lambda case: wanted[case.entry])
        for case in cases:
            self._proved_cases[case.entry] = case
            if record := self._make_record(case):
                self.proofs[case.entry] = record

    def _fresh_among(self, entry: Entry, records: Iterable[LockRecord]) -> list[LockRecord]:
        """Returns the records that hold for the entry's current inputs."""
        statuses = (self.locks.judge(entry, record, self._link_proofs[entry.root]) for record in records)
        return [status.fresh for status in statuses if status.fresh]

    def _load_entries(self, folder: str, manifest_name: str) -> dict[Key, Entry] | None:
        """Loads a manifest's entries. Returns None if it exists but cannot be read: its proofs may still be wanted."""
        path = os.path.join(folder, manifest_name)
        if not os.path.lexists(path):
            return {}
        try:
            manifest = load(path, Resolver(self._options.config.dependencies))
        except ManifestError:
            return None
        self.locks.links.setdefault(path, Links(manifest))
        return {Key.for_entry(entry): entry for entry in manifest.entries}

    def _resolve_conflict(self, entry: Entry | None, records: Sequence[LockRecord]) -> LockRecord:
        """Picks one of an entry's records: a fresh one if possible, with the most failures, then the most trials."""
        if entry and len(records) > 1:
            records = self._fresh_among(entry, records) or records
        return max(records, key=lambda record: (len(record.faults + record.earlier), len(record.tried)))

    def _write(self, folder: str, new_records: Mapping[Key, LockRecord]) -> bool:
        """Updates the folder's lock file, and returns whether it changed.

        The records of other entries stay, even if another run wrote them meanwhile, unless their entry is gone.
        """
        path = os.path.join(folder, file.NAME)
        with folder_locked(folder):
            old_records = _read_records(folder, ())
            records_by_key = old_records | {key: [record] for key, record in new_records.items()}
            manifest_names = {key.manifest for key in records_by_key}
            entries_by_manifest = {name: self._load_entries(folder, name) for name in manifest_names}
            all_entries = [entry for entries in entries_by_manifest.values() for entry in (entries or {}).values()]
            tables = {table for key in map(Key.for_entry, all_entries) for table in (key.kernel, f"{key.manifest}#")}
            final_records = {}
            for key, records in records_by_key.items():
                entries = entries_by_manifest[key.manifest]
                if entries is None:
                    final_records[key] = self._resolve_conflict(None, records)
                elif key in entries:
                    final_records[key] = self._resolve_conflict(entries[key], records)
                elif key.linked_target and key.kernel in tables:
                    final_records[key] = records[0]
            changed = [key for key, record in new_records.items() if not _is_among(record, old_records.get(key, ()))]
            proofs = {entry: proof for entry, proof in self._linked_apart.items() if entry.root == folder}
            link_lines.update(final_records, changed, proofs, all_entries, self.locks)
            content = file.format_lock(final_records)
            with contextlib.suppress(OSError):
                if files.read_file(path).replace(b"\r\n", b"\n") == content:
                    return False
            files.rewrite(path, content)
        return True

    def _is_complete(self, entry: Entry, wanted: ReleaseSet) -> bool:
        """Tells whether one fresh record has every wanted release, and every release that the other records have."""
        proof = self.proofs.get(entry)
        recorded_releases = releases.set_of(self._recorded_trials[entry])
        return proof is not None and recorded_releases == proof.tried and not (wanted - recorded_releases)

    def _reuse_records(self, entry: Entry, records: list[LockRecord]) -> None:
        """Notes the entry's records, and takes its proof and its trials from the fresh ones."""
        fresh_records = self._fresh_among(entry, records)
        self._records[entry] = records
        self._fresh_records[entry] = fresh_records
        self._recorded_trials[entry] = _reusable_trials(entry, fresh_records)
        if fresh_records:
            self.proofs[entry] = max(fresh_records, key=lambda record: len(record.tried))

    def _beyond_ceilings(self) -> dict[Entry, ReleaseSet]:
        """Returns the releases to try above each max_cuda that reading finds no reason for."""
        capped = [
            entry
            for entry in self._entries
            if ceilings.has_declared_ceiling(entry) and ceilings.CODE not in entry.ignore
        ]
        if self._options.config.rules.get(ceilings.CODE) == "off":
            return {}
        return {
            assessment.entry: self.scope.at_hand(ceilings.run_above(assessment.entry, assessment.result.builds_on))
            for assessment in assess_all(capped, {}, self._driver.reader)
        }

    def _with_current_digest(self, entry: Entry, proof: LockRecord) -> LockRecord:
        """Returns the proof with a digest that does not rest on the name of the build folder."""
        digest = self.locks.fingerprinter.fingerprint(entry, proof.basis, self.locks.links[entry.manifest]).digest
        return proof if digest == proof.inputs else proof._replace(inputs=digest, unlinked=False, written={})

    def renew(self, merge_paths: Sequence[str]) -> list[str]:
        """Proves what the lock files lack, and writes them. Returns the paths of the files that changed."""
        for path in merge_paths:
            if not os.path.exists(path):
                raise SelectionError(f"--merge {path}: no such file or folder")
        folders = map(os.path.dirname, self._driver.manifests)
        records_by_folder = {folder: _read_records(folder, merge_paths) for folder in folders}
        for folder, by_key in records_by_folder.items():
            lines = ((key, record) for key, records in by_key.items() for record in records)
            self._link_proofs[folder] = LinkProofs(lines, self.locks.fingerprinter)
        beyond_ceilings = self._beyond_ceilings()
        wanted = {}
        for entry in self._entries:
            self._reuse_records(entry, records_by_folder[entry.root][Key.for_entry(entry)])
            if targets.is_known(entry.arch):
                faults = _recorded_faults(self._records[entry], entry.declared_releases & self._toolkits.within_reach)
                wanted[entry] = self.scope.wanted(entry, releases.union(fault.on for fault in faults))
                wanted[entry] |= beyond_ceilings.get(entry, releases.NONE)
        self._prove({entry: wanted[entry] for entry in wanted if not self._is_complete(entry, wanted[entry])})

        new_records: dict[str, dict[Key, LockRecord]] = {folder: {} for folder in records_by_folder}
        for entry, proof in self.proofs.items():
            unlinked_line = self._unlinked_line(entry, proof)
            if unlinked_line:
                self._linked_apart[entry] = proof
            new_records[entry.root][Key.for_entry(entry)] = unlinked_line or self._with_current_digest(entry, proof)
        changed_files = []
        for folder, records in new_records.items():
            if self._write(folder, records):
                changed_files.append(os.path.join(folder, file.NAME))
        return changed_files

    def audit(self) -> None:
        """Proves every entry afresh, and on every release that the file says was tried."""
        wanted = {}
        for entry in self._entries:
            record = self.locks.status(entry).fresh
            if targets.is_known(entry.arch):
                wanted[entry] = self.scope.wanted(entry, record.tried if record else releases.NONE)
        self._prove(wanted)

    def _lock_status(self, entry: Entry) -> LockStatus:
        """Returns the entry's lock status after this run. If it has no proof, its recorded failures are still shown."""
        if proof := self.proofs.get(entry):
            return LockStatus(Freshness.FRESH, proof)
        faults = _recorded_faults(self._records.get(entry, ()), entry.declared_releases)
        return LockStatus(Freshness.NO_LOCK, LockRecord("", earlier=faults))

    def cases(self) -> list[Case]:
        """Returns each entry's case, assessed as `check` would assess it with the new proofs."""
        driver = self._driver
        cases = dict(self._proved_cases)
        assessor = Assessor(driver.documents, driver.reader)
        for entry, case in cases.items():
            case.assessment = assessor.assess(entry, case.assessment.findings, self._lock_status(entry))
        remaining_entries = [entry for entry in self._entries if entry not in cases]
        for assessment in assess_all(remaining_entries, driver.documents, driver.reader, self._lock_status):
            case = Case(assessment)
            case.trials.update(self._recorded_trials[case.entry])
            cases[case.entry] = case
        return [cases[entry] for entry in self._entries]
