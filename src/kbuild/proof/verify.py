"""Decides which releases to try each entry on, and tries them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.build.builder import Builder
from kbuild.build.options import Options
from kbuild.checker.assess import Assessment, assess_all
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.manifest.dispatch import out_of_range
from kbuild.manifest.document import Document
from kbuild.manifest.model import Entry
from kbuild.proof import settle
from kbuild.proof.trials import Prover, Trial, Verdict
from kbuild.rules.support import Support
from kbuild.sources.includes import Scanner
from kbuild.toolchain import discover, engines, install
from kbuild.toolchain.choose import Choice
from kbuild.toolchain.engines import Engine
from kbuild.toolchain.toolkit import Toolkit


class Search(NamedTuple):
    all_releases: bool = False
    find: bool = False
    install: bool = False
    device_only: bool = False
    nvcc: str | None = None
    only: tuple[Release, ...] = ()


class Proof(NamedTuple):
    static: Assessment
    trials: dict[Release, Trial]
    settled: Assessment | None = None  # the static verdict again, in the light of emitted PTX

    @property
    def entry(self) -> Entry:
        return self.static.entry

    @property
    def floor_by_reading(self) -> Release | None:
        """The lowest release from the declared floor on that is not certain to fail."""
        possible = (self.settled or self.static).result.builds_on.since(self.entry.floor or releases.known()[0])
        return possible.oldest if possible else None

    def lowest_that_builds(self, start: Release) -> Release | None:
        passed = (r for r, trial in self.trials.items() if r >= start and trial.verdict.passed)
        return min(passed, default=None)


def _has_nvcc(toolkit: Toolkit) -> bool:
    return Engine.NVCC in engines.usable(toolkit)


def _toolkits(search: Search) -> dict[Release, Toolkit]:
    """For each release, the first toolkit with a working nvcc, or else the first at all."""
    found: dict[Release, Toolkit] = {}
    for toolkit in [discover.given_nvcc(search.nvcc)] if search.nvcc else discover.discover():
        earlier = found.get(toolkit.release)
        if earlier is None or (_has_nvcc(toolkit) and not _has_nvcc(earlier)):
            found[toolkit.release] = toolkit
    return {release: toolkit for release, toolkit in found.items() if not search.only or release in search.only}


class _Verifier:
    def __init__(self, proofs: Sequence[Proof], search: Search, options: Options) -> None:
        self._proofs = proofs
        self._search = search
        self._options = options
        self._scanner = Scanner()
        self.toolkits = _toolkits(search)

    def _start(self, proof: Proof) -> Release | None:
        return proof.entry.floor or proof.static.result.floor

    def _newest(self, entry: Entry) -> Release | None:
        """Beyond the tables, a release is taken to have the targets of the last one in them."""
        usable = (
            r
            for r in self.toolkits
            if releases.nearest_known(r) in targets.available(entry.arch) and not out_of_range(entry, r)
        )
        return max(usable, default=None)

    def _is_wanted(self, proof: Proof, release: Release) -> bool:
        entry, search = proof.entry, self._search
        if search.only:
            return release in search.only and not out_of_range(entry, release)
        if release in (self._start(proof), self._newest(entry)):
            return True
        if release not in releases.known() or release not in targets.available(entry.arch):
            return False
        # Where the declared floor fails, the one that reading gives is the likeliest to be right.
        is_likely = release == proof.floor_by_reading and proof.lowest_that_builds(entry.floor or release) is None
        if search.all_releases or (is_likely and (release in self.toolkits or search.install)):
            return True
        # The search goes on past the declared floor, so that `--fix` has a release to raise it to.
        start = entry.floor if entry.floor and release > entry.floor else releases.known()[0]
        return search.find and proof.lowest_that_builds(start) is None

    def _toolkit(self, release: Release) -> Toolkit | None:
        present = self.toolkits.get(release)
        if self._search.install and not (present and present.nvcc):
            try:
                self.toolkits[release] = install.install(release, self._options.log)
            except ToolchainError as error:
                self._options.warn(str(error))
        return self.toolkits.get(release)

    @contextlib.contextmanager
    def _prover(self, toolkit: Toolkit) -> Iterator[Prover]:
        choice = Choice(toolkit, Engine.NVCC if _has_nvcc(toolkit) else Engine.NVRTC)
        with Builder(choice, self._options, self._scanner, keep_failures=True) as builder:
            yield Prover(builder, device_only=self._search.device_only)

    def try_releases(self) -> None:
        floors = {proof.entry.floor for proof in self._proofs}
        for release in sorted({*releases.known(), *self.toolkits, *filter(None, floors)}):
            entries = {
                index: proof.entry for index, proof in enumerate(self._proofs) if self._is_wanted(proof, release)
            }
            if not entries:
                continue
            missing = Trial(Verdict.UNPROVED, f"CUDA {release} is not installed", lacks_toolkit=True)
            trials: Mapping[int, Trial] = dict.fromkeys(entries, missing)
            if toolkit := self._toolkit(release):
                self._options.log(f"trying {len(entries)} on {toolkit}")
                with self._prover(toolkit) as prover:
                    trials = prover.try_all(entries)
            for index, trial in trials.items():
                self._proofs[index].trials[release] = trial

    def settle_doubts(self) -> dict[int, Assessment]:
        wanted: dict[Release, dict[int, Entry]] = {}
        for index, proof in enumerate(self._proofs):
            tried = releases.set_of(r for r, trial in proof.trials.items() if trial.verdict is not Verdict.UNPROVED)
            open_doubts = [r for r in proof.static.requirements if r.fails_on & proof.entry.declared_range - tried]
            for release in sorted(proof.trials, reverse=True):
                if proof.trials[release].verdict is Verdict.BUILDS and any(
                    settle.can_settle(r, release) for r in open_doubts
                ):
                    wanted.setdefault(release, {})[index] = proof.entry
                    break
        results = {}
        for release, entries in wanted.items():
            with self._prover(self.toolkits[release]) as prover:
                for index, modules in prover.emitted_ptx(entries).items():
                    static = self._proofs[index].static
                    requirements = [
                        left
                        for one in static.requirements
                        for left in (
                            settle.settled(one, modules, static.entry.arch)
                            if settle.can_settle(one, release)
                            else [one]
                        )
                    ]
                    builds_on, doubtful = Support.of(requirements)
                    results[index] = static._replace(
                        requirements=requirements,
                        result=static.result._replace(builds_on=builds_on, certain=not doubtful),
                    )
        return results


def verify(
    entries: Sequence[Entry],
    documents: Mapping[str, Document],
    search: Search,
    options: Options,
) -> list[Proof]:
    proofs = [Proof(assessment, {}) for assessment in assess_all(entries, documents)]
    verifier = _Verifier(proofs, search, options)
    if not verifier.toolkits and not search.install:
        raise ToolchainError("no toolkit was found; `kbuild verify --install` fetches the ones that it needs")
    verifier.try_releases()
    settled = verifier.settle_doubts()
    return [proof._replace(settled=settled.get(index)) for index, proof in enumerate(proofs)]
