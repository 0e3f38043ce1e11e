"""Decides which releases to try each entry on, and tries them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kbuild.analysis.includes import Scanner
from kbuild.checker.assess import Assessment, assess_many
from kbuild.compiler.choose import usable_engines
from kbuild.compiler.session import Options
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.manifest.dispatch import out_of_range
from kbuild.manifest.document import Document
from kbuild.manifest.model import Entry
from kbuild.proof import settle
from kbuild.proof.trials import Bench, Status, Trial
from kbuild.rules.support import Support, declared_range
from kbuild.toolchain import discover, install
from kbuild.toolchain.toolkit import Toolkit


class Request(NamedTuple):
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

    def lowest_that_builds(self, start: Release) -> Release | None:
        passed = (
            r for r, trial in self.trials.items() if r >= start and trial.status in (Status.BUILDS, Status.PARTIAL)
        )
        return min(passed, default=None)


def _toolkits(request: Request) -> dict[Release, Toolkit]:
    """For each release, the first toolkit with a working nvcc, or else the first at all."""
    found: dict[Release, Toolkit] = {}
    for toolkit in [discover.given_nvcc(request.nvcc)] if request.nvcc else discover.discover():
        earlier = found.get(toolkit.release)
        if earlier is None or ("nvcc" in usable_engines(toolkit) and "nvcc" not in usable_engines(earlier)):
            found[toolkit.release] = toolkit
    return {release: toolkit for release, toolkit in found.items() if not request.only or release in request.only}


def _with_target(entry: Entry) -> tuple[Release, ...]:
    return releases.members(targets.available(entry.arch))


class _Verifier:
    def __init__(self, proofs: Sequence[Proof], request: Request, options: Options, log: Callable[[str], None]) -> None:
        self._proofs = proofs
        self._request = request
        self._options = options
        self._log = log
        self._scanner = Scanner()
        self.toolkits = _toolkits(request)

    def _start(self, proof: Proof) -> Release | None:
        return proof.entry.floor or proof.static.result.floor

    def _newest(self, entry: Entry) -> Release | None:
        """Beyond the tables, a release is taken to have the targets of the last one in them."""
        usable = (
            r for r in self.toolkits if releases.nearest_known(r) in _with_target(entry) and not out_of_range(entry, r)
        )
        return max(usable, default=None)

    def _is_wanted(self, proof: Proof, release: Release) -> bool:
        entry, request = proof.entry, self._request
        if request.only:
            return release in request.only and not out_of_range(entry, release)
        if release in (self._start(proof), self._newest(entry)):
            return True
        if release not in _with_target(entry):
            return False
        # The search goes on past the declared floor, so that `--fix` has a release to raise it to.
        is_searching = (
            request.find
            and proof.lowest_that_builds(
                releases.known()[0] if release <= (entry.floor or release) else entry.floor or release
            )
            is None
        )
        return request.all_releases or is_searching

    def _toolkit(self, release: Release) -> Toolkit | None:
        present = self.toolkits.get(release)
        if self._request.install and not (present and present.nvcc):
            try:
                self.toolkits[release] = install.install(release, self._log)
            except ToolchainError as error:
                self._options.warn(str(error))
        return self.toolkits.get(release)

    def _bench(self, toolkit: Toolkit) -> contextlib.closing[Bench]:
        return contextlib.closing(Bench(toolkit, self._options, self._scanner, self._request.device_only))

    def try_releases(self) -> None:
        floors = {proof.entry.floor for proof in self._proofs}
        for release in sorted({*releases.known(), *self.toolkits, *filter(None, floors)}):
            entries = {
                index: proof.entry for index, proof in enumerate(self._proofs) if self._is_wanted(proof, release)
            }
            if not entries:
                continue
            missing = Trial(Status.UNPROVED, f"CUDA {release} is not installed")
            trials: Mapping[int, Trial] = dict.fromkeys(entries, missing)
            if toolkit := self._toolkit(release):
                self._log(f"trying {len(entries)} on {toolkit}")
                with self._bench(toolkit) as bench:
                    trials = bench.try_all(entries)
            for index, trial in trials.items():
                self._proofs[index].trials[release] = trial

    def settle_doubts(self) -> dict[int, Assessment]:
        wanted: dict[Release, dict[int, Entry]] = {}
        for index, proof in enumerate(self._proofs):
            tried = releases.set_of(r for r, trial in proof.trials.items() if trial.status is not Status.UNPROVED)
            open_doubts = [r for r in proof.static.requirements if r.fails_on & declared_range(proof.entry) & ~tried]
            for release in sorted(proof.trials, reverse=True):
                if proof.trials[release].status is Status.BUILDS and any(
                    settle.can_settle(r, release) for r in open_doubts
                ):
                    wanted.setdefault(release, {})[index] = proof.entry
                    break
        results = {}
        for release, entries in wanted.items():
            with self._bench(self.toolkits[release]) as bench:
                for index, modules in bench.emitted_ptx(entries).items():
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
    request: Request,
    options: Options,
    log: Callable[[str], None],
) -> list[Proof]:
    proofs = [Proof(assessment, {}) for assessment in assess_many(entries, documents)]
    verifier = _Verifier(proofs, request, options, log)
    if not verifier.toolkits and not request.install:
        raise ToolchainError("no toolkit was found; `kbuild verify --install` fetches the ones that it needs")
    verifier.try_releases()
    settled = verifier.settle_doubts()
    return [proof._replace(settled=settled.get(index)) for index, proof in enumerate(proofs)]
