"""`verify --lock` renews the proofs that are stale, and `verify --locked` holds them against the compilers."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kbuild.build import environment, logs
from kbuild.build.options import Options
from kbuild.checker.assess import assess_all
from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.errors import ManifestError, SelectionError
from kbuild.lock import file
from kbuild.lock.file import Key
from kbuild.lock.freshness import Freshness, Locks, Standing
from kbuild.lock.record import Recorded
from kbuild.manifest.document import Document
from kbuild.manifest.load import load
from kbuild.manifest.model import Entry
from kbuild.proof.case import Case
from kbuild.proof.inference import Inference
from kbuild.proof.trials import Trial, Verdict
from kbuild.proof.verify import Search, in_rounds
from kbuild.sources.includes import Scanner
from kbuild.system import files
from kbuild.system.locks import folder_locked


def _is_complete(entry: Entry, proof: Recorded) -> bool:
    """A header that was missing may have been installed since, outside the project."""
    is_open = proof.unmentioned(entry.arch) or proof.unsure & flags.with_nvcc()
    return (
        not is_open
        and proof.proves_floor_of(entry)
        and not any(logs.failure(fault.error).missing_header for fault in proof.faults)
    )


def _trials_of(entry: Entry, proof: Recorded) -> dict[Release, Trial]:
    found = dict.fromkeys(proof.built, Trial(Verdict.BUILDS, cached=True))
    found |= dict.fromkeys(proof.partly, Trial(Verdict.PARTIAL, "NVRTC stood in for nvcc", cached=True))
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


def _present(folder: str, manifests: Iterable[str]) -> Iterator[tuple[str, set[Key] | None]]:
    """Each manifest's entries; None for one that is there and cannot be read, whose proofs may still be wanted."""
    for name in manifests:
        path = os.path.join(folder, name)
        try:
            yield name, set(map(Key.of, load(path).entries)) if os.path.lexists(path) else set()
        except ManifestError:
            yield name, None


def _write(folder: str, renewed: Mapping[Key, Recorded]) -> bool:
    """The other entries' lines stay, whoever wrote them meanwhile. Returns whether the file changed."""
    path = os.path.join(folder, file.NAME)
    with folder_locked(folder):
        records = dict(file.salvage(path)) | dict(renewed)
        present = dict(_present(folder, {key.manifest for key in records}))
        kept = {key: one for key, one in records.items() if (keys := present[key.manifest]) is None or key in keys}
        content = file.spelled(kept)
        with contextlib.suppress(OSError):
            if files.read_file(path).replace(b"\r\n", b"\n") == content:
                return False
        files.rewrite(path, content)
    return True


class Locking:
    def __init__(
        self, entries: Sequence[Entry], documents: Mapping[str, Document], search: Search, options: Options
    ) -> None:
        self._entries = entries
        self._documents = documents
        self._search = search
        kept = environment.without_flags(os.environ)
        if dropped := sorted(name for name in os.environ.keys() - kept.keys() if os.environ[name]):
            options.warn(f"a proof rests on the manifest alone, so {', '.join(dropped)} will not be passed on")
        self._options = options._replace(environment=kept)
        self._scanner = Scanner()
        self.locks = Locks(self._scanner)
        self.trials: dict[Entry, dict[Release, Trial]] = {}
        self.proofs: dict[Entry, Recorded] = {}

    def _record(self, case: Case) -> Recorded | None:
        entry, recorded, fingerprinter = case.entry, Inference(case).record(), self.locks.fingerprinter
        touched = case.static.paths.union(*(trial.touched for trial in case.trials.values()))
        also = fingerprinter.computed_names(entry, touched)
        fingerprint = fingerprinter.of(entry, also)
        # The digests are the ones that the compiles were checked against only if nothing has moved since.
        if not recorded.tried or self._scanner.reader.has_changed(fingerprint.paths):
            return None
        return recorded._replace(inputs=fingerprint.digest, also=also, versions=fingerprint.versions)

    def _prove(self, seeds: Mapping[Entry, dict[Release, Trial]], claimed: Mapping[Entry, ReleaseSet]) -> None:
        """`seeds` are trials that need no repeating, and `claimed` releases that must be tried."""
        search = self._search
        toolkits = search.toolkits(self._options, self._scanner)
        for entry in seeds:
            self.locks.fingerprinter.of(entry)
        cases = [Case(assessment) for assessment in assess_all(list(seeds), self._documents)]
        for case in cases:
            case.trials.update(seeds[case.entry])

        def wanted(case: Case) -> ReleaseSet:
            available = targets.available(case.entry.arch)
            if search.only or search.all_releases:
                return (
                    releases.set_of(r for r in search.only if r in releases.known()) & available
                    if search.only
                    else available
                )
            return Inference(case).wanted(toolkits.within_reach) | claimed.get(case.entry, releases.NONE)

        in_rounds(cases, wanted, toolkits)
        for case in cases:
            self.trials[case.entry] = case.trials
            if recorded := self._record(case):
                self.proofs[case.entry] = recorded

    def renew(self, others: Sequence[str]) -> list[str]:
        """Returns the files that changed."""
        for other in others:
            if not os.path.exists(other):
                raise SelectionError(f"--merge {other}: no such file or folder")
        lines = {folder: _lines_for(folder, others) for folder in map(os.path.dirname, self._documents)}
        seeds = {}
        for entry in self._entries:
            fresh = [one for one in lines[entry.root][Key.of(entry)] if self.locks.judge(entry, one).fresh]
            self.trials[entry] = {r: trial for one in fresh for r, trial in _trials_of(entry, one).items()}
            complete = next((one for one in fresh if _is_complete(entry, one)), None)
            if complete or fresh:
                self.proofs[entry] = complete or fresh[0]
            asks_for_more = self._search.all_releases or not self.trials[entry].keys() >= set(self._search.only)
            if targets.is_known(entry.arch) and (asks_for_more or not complete):
                seeds[entry] = self.trials[entry]
        if seeds:
            self._prove(seeds, {})
        renewed: dict[str, dict[Key, Recorded]] = {folder: {} for folder in lines}
        for entry, proof in self.proofs.items():
            renewed[entry.root][Key.of(entry)] = proof
        return [os.path.join(folder, file.NAME) for folder, records in renewed.items() if _write(folder, records)]

    def audit(self) -> None:
        """Proves every entry afresh, and on every release that the file says was tried."""
        standings = {entry: self.locks.standing(entry).fresh for entry in self._entries}
        claimed = {entry: proof.tried for entry, proof in standings.items() if proof}
        self._prove({entry: {} for entry in self._entries if targets.is_known(entry.arch)}, claimed)

    def standing(self, entry: Entry) -> Standing:
        """By what this run has found."""
        proof = self.proofs.get(entry)
        return Standing(Freshness.FRESH, proof) if proof else Standing(Freshness.NO_LOCK)
