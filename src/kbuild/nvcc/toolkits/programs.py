"""Finds out what a program's name really starts: which file, with which libraries, and whether it is a wrapper."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kbuild.cache import evidence, versions
from kbuild.cache.evidence import Evidence, Observer, Site
from kbuild.nvcc.toolkits import variables
from kbuild.system import files
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir

_HEAD = 4096
_SHELL = re.compile(r"#!\s*(?:/usr/bin/env\s+|(?:/usr)?/bin/)(?:sh|bash|dash)(?:\s+-[eu]+)?\s*")
_EXEC = re.compile(r"""\s*exec\s+("?/[\w/.+@-]+"?|'/[\w/.+@ -]+'|"/[\w/.+@ -]+")\s+"\$@"\s*(?:\s#.*)?""")
_TRIED = re.compile(r"^\s*\d+:\s+(?:trying file=|calling init: |search cache=)(.+)$", re.M)
_STARTED = re.compile(r"^\s*\d+:\s+transferring control: ", re.M)
_LOADERS_FILES = ("/etc/ld.so.preload", "/etc/ld.so.cache")
_MOST_SCRIPTS = 4


class Program(NamedTuple):
    identity: str  # a digest of its contents and its libraries', wherever they lie
    evidence: Evidence
    is_wrapper: bool  # it decides by itself what to run, and may read any file to do so


def recalled(
    subject: object, cwd: str, environment: Mapping[str, str], find: Callable[[], tuple[Any, Evidence | None]]
) -> tuple[Any, Evidence | None]:
    """Returns what `find` last found out about this machine, for as long as its evidence holds. The facts are JSON."""
    notes = Notes(cache_dir(), "tools")
    name = json.dumps([subject, variables.among(variables.FOR_LOOKUPS, environment)])
    if note := notes.recall(name, versions.NOTES):
        facts, known = note[0], Evidence.from_json(note[1])
        if not Observer(environment).stale_reason(known, Site(cwd)):
            return facts, known
    facts, found = find()
    if found is not None:
        notes.remember(name, [facts, found.to_json()], versions.NOTES)
    return facts, found


def _head(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        return stream.read(_HEAD)
    return b""


def _exec_target(head: bytes) -> str | None:
    """Returns the program behind a script that does nothing but `exec /PROGRAM "$@"`."""
    first, *rest = os.fsdecode(head).split("\n")
    commands = [line for line in rest if line.strip() and not line.lstrip().startswith("#")]
    if len(head) == _HEAD or len(commands) != 1 or not _SHELL.fullmatch(first):
        return None
    found = _EXEC.fullmatch(commands[0])
    return shlex.split(found[1])[0] if found and found[1].count('"') != 1 else None


def _looked_at(name: str, site: Site, environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the paths that a shell tries for the name, up to the one that it runs."""
    for folder in [""] if os.sep in name else os.get_exec_path(environment):
        yield (path := evidence.spelled(folder, name))
        if os.path.isfile(site.locate(path)) and os.access(site.locate(path), os.X_OK):
            return


def _examine(name: str, cwd: str, environment: Mapping[str, str]) -> tuple[tuple[str, bool], Evidence]:
    site = Site(cwd)
    tried = list(_looked_at(name, site, environment))
    chain = [tried[-1]]
    while len(chain) <= _MOST_SCRIPTS and (target := _exec_target(_head(site.locate(chain[-1])))):
        chain.append(target)
    # Taken first, so that a program which changes while it is asked is asked again next time.
    found = evidence.observe([*tried, *chain, *_LOADERS_FILES], site)
    head, libraries, is_wrapper = _head(site.locate(chain[-1])), Evidence(), True
    if head.startswith(b"\x7fELF"):
        # The loader reports each file that it looks for, and each program that starts.
        loading = {**variables.accountable(environment), "LD_DEBUG": "libs"}
        report = evidence.ask([site.locate(chain[-1]), "--version"], cwd, loading)
        libraries = evidence.observe((path for path in _TRIED.findall(report) if path not in _LOADERS_FILES), site)
        is_wrapper = len(_STARTED.findall(report)) > (b"/ld-" in head or b"/ld64" in head)
    contents = [[found.files.get(path) for path in chain], sorted(set(libraries.files.values()))]
    # A compiler finds its other parts from where it really lies.
    links = Evidence(links={path: site.target(path) for path in chain})
    return (files.digest(json.dumps(contents).encode()), is_wrapper), evidence.merged([found, libraries, links])


def identify(name: str, cwd: str, environment: Mapping[str, str]) -> Program:
    """Identifies the program that the name would start. One that does not exist counts as a wrapper."""
    (identity, is_wrapper), found = recalled(
        ["program", name], cwd, environment, lambda: _examine(name, cwd, environment)
    )
    return Program(identity, found or Evidence(), is_wrapper)
