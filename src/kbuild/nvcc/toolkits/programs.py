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

_HEAD_BYTES = 4096
_SHELL_SHEBANG = re.compile(r"#!\s*(?:/usr/bin/env\s+|(?:/usr)?/bin/)(?:sh|bash|dash)(?:\s+-[eu]+)?\s*")
_EXEC = re.compile(r"""\s*exec\s+("?/[\w/.+@-]+"?|'/[\w/.+@ -]+'|"/[\w/.+@ -]+")\s+"\$@"\s*(?:\s#.*)?""")
_LOADER_TRIED = re.compile(r"^\s*\d+:\s+(?:trying file=|calling init: |search cache=)(.+)$", re.M)
_LOADER_STARTED = re.compile(r"^\s*\d+:\s+transferring control: ", re.M)
_LOADERS_FILES = ("/etc/ld.so.preload", "/etc/ld.so.cache")
_MAX_SCRIPTS = 4


class Program(NamedTuple):
    """Identifies a program by its content."""

    identity: str  # a digest of its contents and its libraries', wherever they lie
    evidence: Evidence  # holds for as long as the name starts the same program
    is_wrapper: bool  # it decides by itself what to run, and may read any file to do so


def cached_facts(
    subject: object, cwd: str, environment: Mapping[str, str], find: Callable[[], tuple[Any, Evidence | None]]
) -> tuple[Any, Evidence | None]:
    """Returns the facts and the evidence that `find` gives, and caches them for as long as the evidence holds.

    The facts must be JSON. Facts that come with no evidence are not cached.
    """
    notes = Notes(cache_dir(), "tools")
    name = json.dumps([subject, variables.values_of(variables.FOR_LOOKUPS, environment)])
    if note := notes.recall(name, versions.NOTES):
        stored_evidence = Evidence.from_json(note[1])
        if not Observer(environment).stale_reason(stored_evidence, Site(cwd)):
            return note[0], stored_evidence
    facts, new_evidence = find()
    if new_evidence is not None:
        notes.remember(name, [facts, new_evidence.to_json()], versions.NOTES)
    return facts, new_evidence


def _read_head(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        return stream.read(_HEAD_BYTES)
    return b""


def _exec_target(head: bytes) -> str | None:
    """Returns the program behind a script that does nothing but `exec /PROGRAM "$@"`."""
    first, *rest = os.fsdecode(head).split("\n")
    commands = [line for line in rest if line.strip() and not line.lstrip().startswith("#")]
    if len(head) == _HEAD_BYTES or len(commands) != 1 or not _SHELL_SHEBANG.fullmatch(first):
        return None
    match = _EXEC.fullmatch(commands[0])
    if not match or match[1].count('"') == 1:  # the quote is never closed
        return None
    return shlex.split(match[1])[0]


def _script_chain(path: str, site: Site) -> list[str]:
    """Returns the files that lead from a path, through any `exec` scripts, to the real program."""
    chain = [path]
    while len(chain) <= _MAX_SCRIPTS and (target := _exec_target(_read_head(site.locate(chain[-1])))):
        chain.append(target)
    return chain


def behind_scripts(path: str) -> str:
    """Returns the program that a script only hands over to, or else the path itself."""
    return _script_chain(path, Site(os.getcwd()))[-1]


def _paths_tried(name: str, site: Site, environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the paths that a shell tries for the name, up to the one that it runs."""
    folders = [""] if os.sep in name else os.get_exec_path(environment)
    for folder in folders:
        path = evidence.join_as_preprocessor(folder, name)
        yield path
        if os.path.isfile(site.locate(path)) and os.access(site.locate(path), os.X_OK):
            return


def _examine(name: str, cwd: str, environment: Mapping[str, str]) -> tuple[tuple[str, bool], Evidence]:
    """Returns the program's identity and whether it is a wrapper, with the evidence for both."""
    site = Site(cwd)
    tried_paths = list(_paths_tried(name, site, environment))
    chain = _script_chain(tried_paths[-1], site)
    # The files are digested first, so that a program which changes while it runs is examined again next time.
    program_files = evidence.observe([*tried_paths, *chain, *_LOADERS_FILES], site)
    program_path = site.locate(chain[-1])
    head = _read_head(program_path)
    libraries = Evidence()
    is_wrapper = True
    if head.startswith(b"\x7fELF"):
        # With LD_DEBUG, the loader reports each file that it looks for, and each program that starts.
        debug_environment = {**variables.without_unaccountable(environment), "LD_DEBUG": "libs"}
        report = evidence.ask([program_path, "--version"], cwd, debug_environment)
        library_paths = [path for path in _LOADER_TRIED.findall(report) if path not in _LOADERS_FILES]
        libraries = evidence.observe(library_paths, site)
        is_dynamic = b"/ld-" in head or b"/ld64" in head
        expected_starts = 1 if is_dynamic else 0
        is_wrapper = len(_LOADER_STARTED.findall(report)) > expected_starts
    contents = [[program_files.files.get(path) for path in chain], sorted(set(libraries.files.values()))]
    identity = files.digest(json.dumps(contents).encode())
    # A compiler finds its other parts from where it really lies.
    links = Evidence(links={path: site.target(path) for path in chain})
    return (identity, is_wrapper), evidence.merged([program_files, libraries, links])


def identify(name: str, cwd: str, environment: Mapping[str, str]) -> Program:
    """Identifies the program that the name would start. One that does not exist counts as a wrapper."""
    (identity, is_wrapper), program_evidence = cached_facts(
        ["program", name], cwd, environment, lambda: _examine(name, cwd, environment)
    )
    return Program(identity, program_evidence or Evidence(), is_wrapper)
