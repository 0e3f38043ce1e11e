"""`verify --lock` renews the proofs that are stale, and `verify --locked` holds them against the compilers."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kbuild.build import environment, logs
from kbuild.build.options import Options
from kbuild.checker.classes import Classes
from kbuild.checker.lock_verdicts import with_sound_inferences
from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.errors import ManifestError, SelectionError
from kbuild.external.known import Resolver
from kbuild.lock import file
from kbuild.lock.file import Key
from kbuild.lock.freshness import Freshness, Locks, Standing
from kbuild.lock.record import EVERY_KERNEL, Basis, Fault, Recorded
from kbuild.manifest.linking import Links
from kbuild.manifest.load import load
from kbuild.manifest.model import Entry, Manifest
from kbuild.proof.case import Case
from kbuild.proof.inference import Inference
from kbuild.proof.reads import together
from kbuild.proof.toolkits import Toolkits
from kbuild.proof.trials import Trial, Verdict
from kbuild.proof.verify import Search, cases_of, in_rounds, note_saved_files
from kbuild.sources.includes import Scanner
from kbuild.sources.reader import Reader
from kbuild.system import files
from kbuild.system.locks import folder_locked


def _is_complete(entry: Entry, proof: Recorded) -> bool:
    """A header that was missing may have been installed since, outside the project."""
    is_open = proof.unmentioned(entry.arch) or proof.unsure & flags.with_nvcc() or proof.earlier
    return (
        not is_open
        and proof.proves_floor_of(entry)
        and not any(logs.failure(fault.error).missing_header for fault in proof.faults)
    )


def _uncleared(lines: Iterable[Recorded], tried: ReleaseSet) -> tuple[Fault, ...]:
    """The failures of earlier lines on releases that have not been tried since."""
    faults = (fault for line in lines for fault in (*line.faults, *line.earlier))
    return tuple({one._replace(on=one.on - tried, inferred=releases.NONE): None for one in faults if one.on - tried})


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


class Locking:
    def __init__(
        self, entries: Sequence[Entry], manifests: Mapping[str, Manifest], search: Search, options: Options
    ) -> None:
        self._entries = entries
        self._manifests = manifests
        self.search = search
        kept = environment.without_flags(os.environ)
        if dropped := sorted(name for name in os.environ.keys() - kept.keys() if os.environ[name]):
            options.warn(f"a proof rests on the manifest alone, so {', '.join(dropped)} will not be passed on")
        self._options = options._replace(environment=kept)
        self._scanner = Scanner()
        self._classes = Classes(self._scanner.reader)
        self._lines: dict[Entry, list[Recorded]] = {}  # whatever the files say of each, fresh or not
        self._fresh: dict[Entry, list[Recorded]] = {}
        self.locks = Locks(self._scanner, manifests.values())
        self.trials: dict[Entry, dict[Release, Trial]] = {}
        self.saved: dict[Entry, list[str]] = {}
        self.left: dict[Entry, set[Release]] = {}
        self.proofs: dict[Entry, Recorded] = {}
        for manifest in manifests:
            file.refuse_if_newer(file.path_for(manifest))

    def _basis(self, case: Case) -> Basis:
        """From its trials, and from the fresh lines that some of those came from."""
        entry, fingerprinter, trials = case.entry, self.locks.fingerprinter, case.trials.values()
        earlier = [one.basis for one in self._fresh.get(entry, ()) if not one.is_of_the_first_method]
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

    def _inference(self, case: Case, basis: Basis, toolkits: Toolkits) -> Inference:
        entry = case.entry
        mates = self.locks.fingerprinter.mates(entry, basis, self.locks.links[entry.manifest])
        read = {*self.locks.fingerprinter.scanned_in_dependencies(entry), *map(entry.locate, basis.also)}
        return Inference(case, self._classes.of(entry, mates, read), toolkits.with_nvcc)

    def _record(self, case: Case, toolkits: Toolkits) -> Recorded | None:
        entry, basis = case.entry, self._basis(case)
        recorded = self._inference(case, basis, toolkits).record()
        fingerprint = self.locks.fingerprinter.of(entry, basis, self.locks.links[entry.manifest])
        note_saved_files(case, self._scanner.reader, (*fingerprint.paths, entry.manifest))
        if not recorded.tried or case.saved:
            return None
        earlier = _uncleared(self._lines.get(entry, ()), recorded.tried | recorded.failing)
        suspect = releases.union(fault.on for fault in earlier)
        recorded = recorded._replace(inferred=recorded.inferred - suspect, earlier=earlier)
        # Trials that were taken from a line of the first method do not say what they read, so it stays one.
        first = next((one for one in self._fresh.get(entry, ()) if one.is_of_the_first_method), None)
        if first and not basis.needs:
            recorded = recorded._replace(inputs=first.inputs, basis=first.basis, versions=first.versions)
        else:
            faults = tuple(self.locks.anchored(entry, fault) for fault in recorded.faults)
            recorded = recorded._replace(
                inputs=fingerprint.digest, basis=basis, versions=fingerprint.versions, faults=faults
            )
        return next((one for one in self._fresh.get(entry, ()) if one._replace(written={}) == recorded), recorded)

    def _prove(self, seeds: Mapping[Entry, dict[Release, Trial]], claimed: Mapping[Entry, ReleaseSet]) -> None:
        """`seeds` are trials that need no repeating, and `claimed` releases that must be tried."""
        search = self.search
        toolkits = search.toolkits(self._options, self._scanner, self.locks.links)
        for entry in seeds:
            # So that a file which is saved from now on is seen to differ.
            self._scanner.reader.look(entry.manifest)
            self.locks.fingerprinter.scanned(entry)
        cases = cases_of(list(seeds), self._manifests, Reader())
        for case in cases:
            case.trials.update(seeds[case.entry])

        def wanted(case: Case) -> ReleaseSet:
            available = targets.available(case.entry.arch)
            if search.only:
                return releases.set_of(r for r in search.only if r in releases.known()) & available
            if search.all_releases:
                return available
            failed = releases.union(one.on for one in _uncleared(self._lines.get(case.entry, ()), releases.NONE))
            asked = (failed & toolkits.within_reach & available) | claimed.get(case.entry, releases.NONE)
            return self._inference(case, self._basis(case), toolkits).wanted(toolkits.within_reach) | asked

        in_rounds(cases, wanted, toolkits)
        for case in cases:
            if recorded := self._record(case, toolkits):
                self.proofs[case.entry] = recorded
            self.trials[case.entry], self.saved[case.entry] = case.trials, case.saved
            self.left[case.entry] = case.left

    def _holding(self, entry: Entry, lines: Iterable[Recorded]) -> list[Recorded]:
        fresh = filter(None, (self.locks.judge(entry, one).fresh for one in lines))
        return [with_sound_inferences(entry, one, self.locks, self._classes) for one in fresh]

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

    def renew(self, others: Sequence[str]) -> list[str]:
        """Returns the files that changed."""
        for other in others:
            if not os.path.exists(other):
                raise SelectionError(f"--merge {other}: no such file or folder")
        lines = {folder: _lines_for(folder, others) for folder in map(os.path.dirname, self._manifests)}
        seeds = {}
        for entry in self._entries:
            self._lines[entry] = lines[entry.root][Key.of(entry)]
            self._fresh[entry] = fresh = self._holding(entry, self._lines[entry])
            self.trials[entry] = {r: trial for one in fresh for r, trial in _trials_of(entry, one).items()}
            complete = next((one for one in fresh if _is_complete(entry, one)), None)
            if complete or fresh:
                self.proofs[entry] = complete or fresh[0]
            asks_for_more = self.search.all_releases or not self.trials[entry].keys() >= set(self.search.only)
            if targets.is_known(entry.arch) and (asks_for_more or not complete):
                seeds[entry] = self.trials[entry]
        if seeds:
            self._prove(seeds, {})
        renewed: dict[str, dict[Key, Recorded]] = {folder: {} for folder in lines}
        for entry, proof in self.proofs.items():
            renewed[entry.root][Key.of(entry)] = proof
        return [os.path.join(folder, file.NAME) for folder, records in renewed.items() if self._write(folder, records)]

    def written(self, entry: Entry) -> Standing:
        """Returns the entry's standing by the file as it was."""
        found = self.locks.standing(entry)
        return found._replace(recorded=self._holding(entry, [found.fresh])[0]) if found.fresh else found

    def audit(self) -> None:
        """Proves every entry afresh, and on every release that the file says was tried."""
        claimed = {entry: proof.tried for entry in self._entries if (proof := self.written(entry).fresh)}
        self._prove({entry: {} for entry in self._entries if targets.is_known(entry.arch)}, claimed)

    def standing(self, entry: Entry) -> Standing:
        """Returns the entry's standing by what this run has found.

        Where it proved nothing, the recorded failures stay in view.
        """
        if proof := self.proofs.get(entry):
            return Standing(Freshness.FRESH, proof)
        earlier = _uncleared(self._lines.get(entry, ()), releases.NONE)
        return Standing(Freshness.NO_LOCK, Recorded("", earlier=earlier))
