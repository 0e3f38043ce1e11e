"""Finds or installs the toolkits that `verify` needs, and runs trials with them."""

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
from kbuild.verifying.trials import Missing, Prover, Trial, Verdict


class Toolkits:
    """Holds one toolkit for each release, and installs missing ones if the user allows it."""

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
        self._install_lock = threading.Lock()
        self._has_nvcc = functools.cache(lambda toolkit: Engine.NVCC in engines.usable(toolkit))
        self._install_attempts: set[Release] = set()
        # For each release, the first toolkit with a working nvcc, or else the first at all.
        self.installed: dict[Release, Toolkit] = {}
        candidates = [discover.toolkit_from_nvcc_option(nvcc)] if nvcc else discover.discover()
        for toolkit in candidates:
            if toolkit.mismatch:
                options.warn(f"{toolkit.mismatch}; this one proves nothing of either release")
                continue
            incumbent = self.installed.setdefault(toolkit.release, toolkit)
            if incumbent is not toolkit and self._has_nvcc(toolkit) and not self._has_nvcc(incumbent):
                self.installed[toolkit.release] = toolkit

    def with_options(self, options: Options) -> Toolkits:
        """Returns a view of the same toolkits that builds with other options. Threads may share it."""
        view = copy.copy(self)
        view._options = options
        return view

    def without_deadline(self) -> Toolkits:
        return self.with_options(self._options._replace(deadline=None))

    def require_any(self) -> None:
        """Raises ToolchainError if no toolkit is installed and none may be."""
        if not self.installed and not self._may_install:
            raise ToolchainError("no toolkit was found; `kbuild verify --install` fetches the ones that it needs")

    @property
    def within_reach(self) -> ReleaseSet:
        """Returns the known releases that can be tried here. A release that has an nvcc counts only if that works."""
        if self._may_install:
            return releases.everything()
        usable = (
            release
            for release, toolkit in self.installed.items()
            if self._has_nvcc(toolkit) or release not in flags.with_nvcc()
        )
        return releases.set_of(release for release in usable if release in releases.known())

    @property
    def with_nvcc(self) -> ReleaseSet:
        """Returns the releases whose nvcc is installed here, or is known to be obtainable."""
        working = (release for release, toolkit in self.installed.items() if self._has_nvcc(toolkit))
        return flags.with_nvcc() | releases.set_of(release for release in working if release in releases.known())

    @contextlib.contextmanager
    def _warn_if_install_fails(self) -> Iterator[None]:
        """Turns a failed install into a warning. It leaves some trials unproved, and need not stop the others."""
        try:
            yield
        except ToolchainError as error:
            self._options.warn(str(error))

    def _find_or_install(self, release: Release) -> Toolkit | None:
        toolkit = self.installed.get(release)
        lacks_nvcc = toolkit is None or not toolkit.nvcc
        if self._may_install and lacks_nvcc and release not in self._install_attempts:
            self._install_attempts.add(release)
            with self._warn_if_install_fails():
                self.installed[release] = install.install(release, self._log)
        return self.installed.get(release)

    def _run_trials(self, toolkit: Toolkit, entries: Mapping[int, Entry], *, any_host: bool) -> dict[int, Trial]:
        choice = Choice(toolkit, Engine.NVCC if self._has_nvcc(toolkit) else Engine.NVRTC)
        with Builder(choice, self._options, self._scanner, keep_failures=True) as builder:
            return Prover(builder, self._links, device_only=self._device_only, any_host=any_host).try_all(entries)

    def try_all(self, release: Release, entries: Mapping[int, Entry]) -> dict[int, Trial]:
        """Tries the entries on one release, and returns each one's trial under the same key.

        A trial that lacked a host compiler or a library is repeated after an attempt to supply it.
        """
        if self._options.is_out_of_time:
            return dict.fromkeys(entries, Trial(Verdict.UNPROVED, missing=Missing.TIME))
        with self._install_lock:
            toolkit = self._find_or_install(release)
        if toolkit is None:
            trial = Trial(Verdict.UNPROVED, f"CUDA {release} is not installed", missing=Missing.TOOLKIT)
            return dict.fromkeys(entries, trial)
        self._options.log(f"trying {len(entries)} on {toolkit}")
        trials = self._run_trials(toolkit, entries, any_host=False)
        lacked_host_compiler = any(trial.missing is Missing.HOST_COMPILER for trial in trials.values())

        def retry(missing: Missing) -> None:
            to_retry = {index: entries[index] for index, trial in trials.items() if trial.missing is missing}
            trials.update(self._run_trials(toolkit, to_retry, any_host=lacked_host_compiler))

        if lacked_host_compiler:
            if self._may_install and not host_compilers.installed_for(release):
                with self._warn_if_install_fails():
                    host_compilers.install(toolkit, self._log)
            retry(Missing.HOST_COMPILER)
        # A compile stops at its first missing header, so each retry may reveal another library.
        requested_libraries: set[str] = set()
        while self._may_install:
            missing_libraries = {trial.missing_library for trial in trials.values() if trial.missing_library}
            new_libraries = missing_libraries - requested_libraries
            if not new_libraries:
                break
            requested_libraries |= new_libraries
            with self._warn_if_install_fails():
                libraries.install(release, new_libraries, self._log)
                retry(Missing.LIBRARY)
        return trials
