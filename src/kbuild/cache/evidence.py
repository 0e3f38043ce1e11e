"""Records what a result depends on, and checks whether all of that is unchanged.

A result's *evidence* is that record: the files that were read, the paths that were looked for and were absent, the
environment variables, and so on. A *site* maps the recorded paths to paths on this machine.

The launcher imports this module for every source, so it imports little.
"""

from __future__ import annotations

import functools
import json
import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.system import files, memo
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir

CWD_PLACE = "<cwd>"  # stands for the working directory in a path that is spelled absolutely
_NANOSECONDS = 10**9
# With fewer files than this, digesting them costs less than keeping a note that they are unchanged.
_MANY_FILES = 16


class Question(NamedTuple):
    """Records a command whose output depends on more than can be listed, so that a check has to run it again."""

    words: Sequence[str]
    variables: Mapping[str, str]  # the environment variables to set for the command
    answer: str  # the digest of its output


class Evidence(NamedTuple):
    """Lists everything that a result depends on.

    Each path is kept as it was spelled, with its links unresolved. It is absolute, or relative to the site's root, or
    starts with one of the site's places, such as "<nvcc>".
    """

    files: Mapping[str, str] = {}  # the files that were read, with their digests
    unread: Mapping[str, str] = {}  # the files that a search could find but that were not read, with their digests
    folders: Sequence[str] = ()  # the folders that were searched
    names: Sequence[str] = ()  # each name was looked for in each folder, and is absent unless it is listed above
    absent: Sequence[str] = ()  # other paths that were looked for. One that ends in a slash is a folder
    links: Mapping[str, str] = {}  # where a path really leads, if the result shows that
    times: Mapping[str, int] = {}  # a file's time in seconds, if the result shows that
    variables: Mapping[str, str | None] = {}
    questions: Sequence[Question] = ()

    def to_json(self) -> dict[str, Any]:
        return {field: value for field, value in self._asdict().items() if value}

    @classmethod
    def from_json(cls, fields: Any) -> Evidence:
        """Rebuilds evidence from the result of `to_json`. Raises TypeError or ValueError."""
        evidence = cls(**fields)
        return evidence._replace(questions=[Question(*question) for question in evidence.questions])

    def packed(self) -> bytes:
        """Serialises the evidence, so that equal evidence gives equal bytes."""
        return json.dumps(self.to_json(), sort_keys=True).encode()

    def only(self, keep: Callable[[str], bool]) -> Evidence:
        """Returns the evidence about the files and folders that `keep` accepts, and drops every other kind."""
        return Evidence(
            {path: digest for path, digest in self.files.items() if keep(path)},
            {path: digest for path, digest in self.unread.items() if keep(path)},
            list(filter(keep, self.folders)),
            self.names,
            list(filter(keep, self.absent)),
        )


@functools.lru_cache(maxsize=256)
def unpacked(listing: bytes) -> Evidence:
    """Parses the result of `Evidence.packed`. Raises TypeError, ValueError or RecursionError."""
    return Evidence.from_json(json.loads(listing))


def merged(parts: Iterable[Evidence]) -> Evidence:
    """Joins pieces of evidence, none of which may record a search of folders."""
    digests: dict[str, str] = {}
    absent: list[str] = []
    links: dict[str, str] = {}
    variables: dict[str, str | None] = {}
    questions: list[Question] = []
    for part in parts:
        digests.update(part.files)
        absent.extend(part.absent)
        links.update(part.links)
        variables.update(part.variables)
        questions.extend(part.questions)
    return Evidence(
        files=digests, absent=list(dict.fromkeys(absent)), links=links, variables=variables, questions=questions
    )


class StoredEvidence(NamedTuple):
    """Holds a result's evidence in two parts, since many results share the larger part."""

    inputs: Mapping[str, str]  # the project's files that were read, with their digests
    listing: bytes  # all the rest, as packed `Evidence`
    visible: str = ""  # only a record of the first format has it; see `compiling/keys/migration.py`


class Site(NamedTuple):
    """Maps the paths in some evidence to paths on this machine."""

    root: str  # the compiler's working directory
    places: tuple[tuple[str, str], ...] = ()  # names such as "<nvcc>", for folders that lie elsewhere on each machine

    def locate(self, path: str) -> str:
        """Returns the absolute path on this machine for a recorded path."""
        if path.startswith("<"):
            name, slash, rest = path.partition("/")
            for place, folder in self.places:
                if place == name:
                    return folder + slash + rest
        return path if path.startswith("/") else f"{self.root}/{path}"

    def target(self, path: str) -> str:
        """Resolves the path's links. A target inside the root is relative to it, and so the same in every checkout."""
        real_path = os.path.realpath(self.locate(path))
        real_root = os.path.realpath(self.root)
        return os.path.relpath(real_path, real_root) if files.is_within(real_path, real_root) else real_path


def join_as_preprocessor(folder: str, name: str) -> str:
    """Joins a folder and a name as a preprocessor does, without resolving `..`."""
    return name if folder in ("", ".") or name.startswith("/") else f"{folder.rstrip('/')}/{name}"


def stops_a_search(path: str) -> bool:
    """Tells whether a search for a header would stop at the path.

    A search skips a folder, unless the folder holds precompiled headers. A path that ends in a slash asks for a folder.
    """
    try:
        return not stat.S_ISDIR(os.stat(path).st_mode) or path.endswith(("/", ".gch"))
    except (OSError, ValueError):
        return False


def modified_at(path: str) -> int | None:
    """Returns the file's modification time in whole seconds, or None if the file is missing."""
    state = files.state(path)
    return state.modified // _NANOSECONDS if state else None


def ask(words: Sequence[str], cwd: str, environment: Mapping[str, str]) -> str:
    """Runs a quick command, and returns all that it printed, in English. Returns "" if it does not run to its end."""
    from kbuild.system import processes  # most hits ask nothing, and cannot afford the import

    finished = processes.run_quick_command(words, cwd, environment)
    return os.fsdecode(finished.stderr + finished.stdout) if finished.status >= 0 else ""


def digest_answer(answer: str) -> str:
    """Digests a command's output without the working directory, which clang repeats in its `-###` output."""
    words = [word for word in answer.split('"') if "compilation-dir=" not in word]
    return files.digest(os.fsencode(" ".join(words)))


class Observer:
    """Checks evidence against this machine. It looks at each file and folder once, so each build needs a new one."""

    def __init__(
        self, environment: Mapping[str, str], digest_input: Callable[[str], str | None] = files.digest_of
    ) -> None:
        """Takes the build's environment. A caller that digests the project's files anyway passes `digest_input`."""
        self._environment = environment
        self._digest_input = digest_input
        self._states: dict[str, files.State | None] = {}
        self._digests: dict[str, str | None] = {}
        self._listings: dict[str, frozenset[str] | None] = {}
        self._stops_a_search = functools.cache(stops_a_search)
        self._answers: dict[str, str] = {}
        self._stale_reasons: dict[tuple[bytes, Site], str] = {}

    def _state(self, path: str) -> files.State | None:
        if path not in self._states:
            self._states[path] = files.state(path)
        return self._states[path]

    def _digest(self, path: str) -> str | None:
        if path not in self._digests:
            self._digests[path] = memo.digest_of(path)
        return self._digests[path]

    def _listing(self, folder: str) -> frozenset[str] | None:
        """Lists a folder in lower case, since some file systems ignore case. Returns None if listing is forbidden."""
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset([".", "..", *map(str.lower, os.listdir(folder))])
            except PermissionError:
                self._listings[folder] = None
            except (OSError, ValueError):
                self._listings[folder] = frozenset()
        return self._listings[folder]

    def search(self, folders: Iterable[str], names: Iterable[str], site: Site) -> list[tuple[str, str]]:
        """Returns each pair of a folder and a name that leads to a file, in the order of the folders."""
        names_by_first_part = defaultdict(list)
        for name in names:
            names_by_first_part[name.partition("/")[0].lower()].append(name)
        matches = []
        for folder in folders:
            # One listing rules out most of the names, which spares a `stat` for each.
            listing = self._listing(site.locate(folder))
            first_parts = names_by_first_part if listing is None else listing.intersection(names_by_first_part)
            for first_part in sorted(first_parts):
                for name in names_by_first_part[first_part]:
                    if self._stops_a_search(site.locate(join_as_preprocessor(folder, name))):
                        matches.append((folder, name))
        return matches

    def _changed_file(self, digests: Mapping[str, str], site: Site) -> str | None:
        """Returns the first file that does not have its recorded digest, or None."""
        expected = {site.locate(path): digest for path, digest in digests.items()}
        now = time.time_ns()
        stamps = [state.stamp(now) if state else None for state in map(self._state, expected)]
        uses_a_note = len(expected) >= _MANY_FILES and None not in stamps
        notes = Notes(cache_dir(), "tools")
        subject = f"unchanged {expected}"
        context = str(stamps)
        if uses_a_note and notes.recall(subject, context):
            return None
        for path, digest in expected.items():
            if self._digest(path) != digest:
                return path
        if uses_a_note:
            notes.remember(subject, True, context)
        return None

    def _new_file(self, evidence: Evidence, site: Site) -> str | None:
        """Returns the first path that was looked for in vain and that exists now, or None."""
        for folder, name in self.search(evidence.folders, evidence.names, site):
            path = join_as_preprocessor(folder, name)
            if path not in evidence.files and path not in evidence.unread:
                return site.locate(path)
        return next(filter(stops_a_search, map(site.locate, evidence.absent)), None)

    def _answer(self, question: Question, root: str) -> str:
        """Runs the question's command, and returns the digest of its output."""
        if (key := repr((question, root))) not in self._answers:
            self._answers[key] = digest_answer(ask(question.words, root, {**self._environment, **question.variables}))
        return self._answers[key]

    def stale_reason(self, evidence: Evidence, site: Site) -> str:
        """Returns the first way in which this machine differs from the evidence, or "" if all of it holds."""
        for name, value in evidence.variables.items():
            if self._environment.get(name) != value:
                return f"{name} changed"
        if path := self._changed_file({**evidence.files, **evidence.unread}, site):
            return f"{files.relative_inside(path, site.root)} changed"
        if path := self._new_file(evidence, site):
            return f"{files.relative_inside(path, site.root)} is new, and was looked for"
        for path, target in evidence.links.items():
            if site.target(path) != target:
                return f"{path} leads somewhere else"
        for path, seconds in evidence.times.items():
            if modified_at(site.locate(path)) != seconds:
                return f"{path} has another time, which the result records"
        for question in evidence.questions:
            if self._answer(question, site.root) != question.answer:
                return f"{question.words[0]} would run something else"
        return ""

    def stored_stale_reason(self, stored: StoredEvidence, site: Site) -> str:
        """Applies `stale_reason` to a stored result. Anyone may have written the result, so it may be malformed."""
        try:
            for name, digest in stored.inputs.items():
                if self._digest_input(files.joined(site.root, name)) != digest:
                    return f"{name} changed"
            if (key := (stored.listing, site)) not in self._stale_reasons:
                evidence = unpacked(stored.listing)
                # A shared cache must not get to choose a command.
                self._stale_reasons[key] = self.stale_reason(evidence._replace(questions=()), site)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return "its cache entry is damaged"
        return self._stale_reasons[key]


def observe(paths: Iterable[str], site: Site) -> Evidence:
    """Records which of the paths are files now, with their digests, and which are absent."""
    digests = {}
    absent = []
    for path in dict.fromkeys(paths):
        if digest := memo.digest_of(site.locate(path)):
            digests[path] = digest
        elif not stops_a_search(site.locate(path)):
            absent.append(_first_missing(path, site))
    return Evidence(files=digests, absent=list(dict.fromkeys(absent)))


def _first_missing(path: str, site: Site) -> str:
    """Shortens a path to its outermost missing folder, which stands for every path that was looked for in it."""
    missing = path
    folder = os.path.dirname(path)
    while folder.strip("/") and not os.path.isdir(site.locate(folder)):
        missing = f"{folder}/"
        folder = os.path.dirname(folder)
    return missing
