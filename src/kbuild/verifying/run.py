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
from kbuild.verifying.locking import Locking
from kbuild.verifying.report import report
from kbuild.verifying.search import Search, wanted_of


class LockMode(enum.Enum):
    NONE = enum.auto()
    RENEW = enum.auto()  # --lock
    AUDIT = enum.auto()  # --locked


class Request(NamedTuple):
    entries: Sequence[Entry]
    manifests: Mapping[str, Manifest]
    search: Search
    changes: Mapping[Entry, Change] | None = None  # if given, the likeliest trials to fail come first
    lock: LockMode = LockMode.NONE
    merge: Sequence[str] = ()  # other locks to take fresh proofs from


class Outcome(NamedTuple):
    cases: list[Case]
    report: Report
    written: Sequence[str] = ()  # the lock files that changed


def _without_flag_variables(options: Options) -> Options:
    kept = environment.without_flags(os.environ)
    if dropped := sorted(name for name in os.environ.keys() - kept.keys() if os.environ[name]):
        options.warn(f"a proof rests on the manifest alone, so {', '.join(dropped)} will not be passed on")
    return options._replace(environment=kept)


def _with_lock(request: Request, options: Options) -> Outcome:
    driver = Driver(request.manifests, request.search, _without_flag_variables(options), request.changes or {})
    locking, is_audit = Locking(request.entries, driver), request.lock is LockMode.AUDIT
    written = []
    if is_audit:
        locking.audit()
    else:
        written = locking.renew(request.merge)
    cases = locking.cases()
    return Outcome(cases, report(cases, driver.documents, options.config, locking, audited=is_audit), written)


def verify(request: Request, options: Options) -> Outcome:
    """Proves the entries with the real compilers."""
    if request.lock is not LockMode.NONE:
        return _with_lock(request, options)
    if request.changes is not None and not request.changes:
        return Outcome([], report([], {}, options.config))
    driver = Driver(request.manifests, request.search, options, request.changes or {})
    driver.toolkits.require_any()
    if request.changes:
        cases = ChangePlan(driver).prove()
    else:
        cases = driver.read(request.entries)
        driver.prove(cases, lambda case: wanted_of(case, request.search, driver.toolkits))
    for case in cases:
        driver.note_saved_files(case)
    return Outcome(cases, report(cases, driver.documents, options.config))
