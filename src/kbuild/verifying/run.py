"""Runs `verify`: plans the trials, has the driver run them, and reports."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.checking.results import Report
from kbuild.compiling import environment
from kbuild.compiling.options import Options
from kbuild.project.changes import Change
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.verifying.case import Case
from kbuild.verifying.change import ChangePlan
from kbuild.verifying.driver import Driver
from kbuild.verifying.locking import LockRun
from kbuild.verifying.report import build_report
from kbuild.verifying.search import SearchOptions, releases_to_try


class LockMode(enum.Enum):
    """Says what `verify` does with the lock files."""

    NONE = enum.auto()
    RENEW = enum.auto()  # --lock
    AUDIT = enum.auto()  # --locked


class Request(NamedTuple):
    """Says which entries to verify, and how."""

    entries: Sequence[Entry]
    manifests: Mapping[str, Manifest]
    search: SearchOptions
    changes: Mapping[Entry, Change] | None = None  # if given, the likeliest trials to fail come first
    lock: LockMode = LockMode.NONE
    merge: Sequence[str] = ()  # other locks to take fresh proofs from


class Outcome(NamedTuple):
    """Holds the results of one run of `verify`."""

    cases: list[Case]
    report: Report
    written: Sequence[str] = ()  # the lock files that changed


def _without_flag_variables(options: Options) -> Options:
    """Hides the environment variables that add compiler flags, and warns of the ones that were set."""
    clean_environment = environment.without_flags(os.environ)
    dropped_names = sorted(name for name in os.environ.keys() - clean_environment.keys() if os.environ[name])
    if dropped_names:
        options.warn(f"a proof rests on the manifest alone, so {', '.join(dropped_names)} will not be passed on")
    return options._replace(environment=clean_environment)


def _verify_with_lock(request: Request, options: Options) -> Outcome:
    driver = Driver(request.manifests, request.search, _without_flag_variables(options), request.changes or {})
    lock_run = LockRun(request.entries, driver)
    is_audit = request.lock is LockMode.AUDIT
    changed_files = []
    if is_audit:
        lock_run.audit()
    else:
        changed_files = lock_run.renew(request.merge)
    cases = lock_run.cases()
    report = build_report(cases, driver.documents, options.config, lock_run, is_audit=is_audit)
    return Outcome(cases, report, changed_files)


def verify(request: Request, options: Options) -> Outcome:
    """Proves the entries with the real compilers."""
    if request.lock is not LockMode.NONE:
        return _verify_with_lock(request, options)
    if request.changes is not None and not request.changes:
        return Outcome([], build_report([], {}, options.config))
    driver = Driver(request.manifests, request.search, options, request.changes or {})
    driver.toolkits.require_any()
    if request.changes:
        cases = ChangePlan(driver).prove()
    else:
        cases = driver.analyse(request.entries)
        driver.prove(cases, lambda case: releases_to_try(case, request.search, driver.toolkits))
    for case in cases:
        driver.note_saved_files(case)
    return Outcome(cases, build_report(cases, driver.documents, options.config))
