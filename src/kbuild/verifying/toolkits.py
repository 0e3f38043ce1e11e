"""The toolkits that `verify` has or may fetch, and the trials on one of them."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator, Mapping

from kbuild.compiling.builder import Builder
from kbuild.compiling.options import Options
from kbuild.cuda import flags, releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits import discover, engines, host_compilers, install, libraries
from kbuild.nvcc.toolkits.choose import Choice
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.includes import Scanner
from kbuild.verifying.trials import Lack, Prover, Trial, Verdict


class Toolkits:
    def __init__(
        self,
        options: Options,
        scanner: Scanner,
        links: Mapping[str, Links],
        nvcc: str | None,
        *,
        may_install: bool,
        device_only: bool,
    ) -> None:
        self._options = options
        self._scanner = scanner
        self._links = links
        self._may_install = may_install
        self._device_only = device_only
        self._log = options.log
        self._guard = threading.Lock()
        self._has_nvcc = functools.cache(lambda toolkit: Engine.NVCC in engines.usable(toolkit))
        self._asked_for: set[Release] = set()
        # For each release, the first toolkit with a working nvcc, or else the first at all.
        self.found: dict[Release, Toolkit] = {}
        for toolkit in [discover.given_nvcc(nvcc)] if nvcc else discover.discover():
            if toolkit.mismatch:
                options.warn(f"{toolkit.mismatch}; this one proves nothing of either release")
                continue
            earlier = self.found.get(toolkit.release)
            if earlier is None or (self._has_nvcc(toolkit) and not self._has_nvcc(earlier)):
                self.found[toolkit.release] = toolkit

    def running(self, options: Options) -> Toolkits:
        """The same toolkits, for builds that run in another way. Threads may share it."""
        other = copy.copy(self)
        other._options = options
        return other

    def without_deadline(self) -> Toolkits:
        return self.running(self._options._replace(deadline=None))

    def require_any(self) -> None:
        if not self.found and not self._may_install:
            raise ToolchainError("no toolkit was found; `kbuild verify --install` fetches the ones that it needs")

    @property
    def within_reach(self) -> ReleaseSet:
        """The known releases that can be tried: with nvcc, if they have one at all."""
        if self._may_install:
            return releases.everything()
        usable = (r for r, one in self.found.items() if self._has_nvcc(one) or r not in flags.with_nvcc())
        return releases.set_of(release for release in usable if release in releases.known())

    @property
    def with_nvcc(self) -> ReleaseSet:
        """The releases whose nvcc is known to be obtainable, or is here."""
        here = (release for release, one in self.found.items() if self._has_nvcc(one) and release in releases.known())
        return flags.with_nvcc() | releases.set_of(here)

    @contextlib.contextmanager
    def _installing(self) -> Iterator[None]:
        """What cannot be installed leaves trials unproved, and stops nothing."""
        try:
            yield
        except ToolchainError as error:
            self._options.warn(str(error))

    def _toolkit(self, release: Release) -> Toolkit | None:
        present = self.found.get(release)
        can_improve = present is None or not present.nvcc
        if self._may_install and can_improve and release not in self._asked_for:
            self._asked_for.add(release)
            with self._installing():
                self.found[release] = install.install(release, self._log)
        return self.found.get(release)

    def _try(self, toolkit: Toolkit, entries: Mapping[int, Entry], *, any_host: bool = False) -> dict[int, Trial]:
        choice = Choice(toolkit, Engine.NVCC if self._has_nvcc(toolkit) else Engine.NVRTC)
        with Builder(choice, self._options, self._scanner, keep_failures=True) as builder:
            return Prover(builder, self._links, device_only=self._device_only, any_host=any_host).try_all(entries)

    def try_all(self, release: Release, entries: Mapping[int, Entry]) -> dict[int, Trial]:
        """A trial that lacked something is tried again once that has been seen to."""
        if self._options.is_out_of_time:
            return dict.fromkeys(entries, Trial(Verdict.UNPROVED, lack=Lack.TIME))
        with self._guard:
            toolkit = self._toolkit(release)
        if toolkit is None:
            return dict.fromkeys(
                entries, Trial(Verdict.UNPROVED, f"CUDA {release} is not installed", lack=Lack.TOOLKIT)
            )
        self._options.log(f"trying {len(entries)} on {toolkit}")
        trials, any_host = self._try(toolkit, entries), False

        def again(lack: Lack) -> None:
            lacking = {index: entries[index] for index, trial in trials.items() if trial.lack is lack}
            trials.update(self._try(toolkit, lacking, any_host=any_host))

        if any(trial.lack is Lack.HOST_COMPILER for trial in trials.values()):
            if self._may_install and not host_compilers.installed_for(release):
                with self._installing():
                    host_compilers.install(toolkit, self._log)
            any_host = True
            again(Lack.HOST_COMPILER)
        asked: set[str] = set()
        while self._may_install and (wanted := {trial.library for trial in trials.values() if trial.library} - asked):
            asked |= wanted
            with self._installing():
                libraries.install(release, wanted, self._log)
                again(Lack.LIBRARY)
        return trials
