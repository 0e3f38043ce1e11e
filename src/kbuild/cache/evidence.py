"""What a result rests on, and the one function that says whether all of that still holds.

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

_NANOSECONDS = 10**9
# With fewer files than this, digesting them costs less than keeping a note that they are unchanged.
_MANY_FILES = 16


class Question(NamedTuple):
    """A command whose answer rests on more than can be listed, so that it has to be asked again."""

    words: Sequence[str]
    variables: Mapping[str, str]  # to set for it
    answer: str  # a digest


class Evidence(NamedTuple):
    """Each path is as it was spelled, links and all. It is absolute, relative to the root, or starts with a place."""

    files: Mapping[str, str] = {}  # that were read, with their digests
    unread: Mapping[str, str] = {}  # the same, for files that were there to be found
    folders: Sequence[str] = ()
    names: Sequence[str] = ()  # each was looked for in each folder, and is absent unless it is listed above
    absent: Sequence[str] = ()  # other paths that were looked for. One that ends in a slash is a folder
    links: Mapping[str, str] = {}  # where a path really leads, if the result shows that
    times: Mapping[str, int] = {}  # a file's time in seconds, if the result shows that
    variables: Mapping[str, str | None] = {}
    questions: Sequence[Question] = ()

    def to_json(self) -> dict[str, Any]:
        return {field: value for field, value in self._asdict().items() if value}

    @classmethod
    def from_json(cls, fields: Any) -> Evidence:
        """Raises TypeError or ValueError."""
        evidence = cls(**fields)
        return evidence._replace(questions=[Question(*question) for question in evidence.questions])

    def packed(self) -> bytes:
        return json.dumps(self.to_json(), sort_keys=True).encode()

    def only(self, keep: Callable[[str], bool]) -> Evidence:
        """Returns what it says of the files and folders that `keep` accepts."""
        return Evidence(
            {path: digest for path, digest in self.files.items() if keep(path)},
            {path: digest for path, digest in self.unread.items() if keep(path)},
            list(filter(keep, self.folders)),
            self.names,
            list(filter(keep, self.absent)),
        )


@functools.lru_cache(maxsize=256)
def unpacked(listing: bytes) -> Evidence:
    """Raises TypeError, ValueError or RecursionError."""
    return Evidence.from_json(json.loads(listing))


def merged(parts: Iterable[Evidence]) -> Evidence:
    """Joins evidence that searched no folders."""
    parts = list(parts)
    return Evidence(
        files={path: digest for part in parts for path, digest in part.files.items()},
        absent=list(dict.fromkeys(path for part in parts for path in part.absent)),
        links={path: target for part in parts for path, target in part.links.items()},
        variables={name: value for part in parts for name, value in part.variables.items()},
        questions=[question for part in parts for question in part.questions],
    )


class StoredEvidence(NamedTuple):
    """A result's evidence in two parts, since many results share the larger one."""

    inputs: Mapping[str, str]  # the project's files that were read, with their digests
    listing: bytes  # all the rest, as packed `Evidence`
    visible: str = ""  # only a record of the first format has it; see `build/keys/migration.py`


class Site(NamedTuple):
    """Says where the paths of some evidence lead on this machine."""

    root: str  # the compiler's working directory
    places: tuple[tuple[str, str], ...] = ()  # names such as "<nvcc>", for folders that lie elsewhere on each machine

    def locate(self, path: str) -> str:
        if path.startswith("<"):
            name, slash, rest = path.partition("/")
            for place, folder in self.places:
                if place == name:
                    return folder + slash + rest
        return path if path.startswith("/") else f"{self.root}/{path}"

    def target(self, path: str) -> str:
        """Follows the path's links. What lies in the root is named from there, as it would be in another checkout."""
        real, root = os.path.realpath(self.locate(path)), os.path.realpath(self.root)
        return os.path.relpath(real, root) if files.is_within(real, root) else real


def spelled(folder: str, name: str) -> str:
    """Joins the two as a preprocessor does, which resolves no `..`."""
    return name if folder in ("", ".") or name.startswith("/") else f"{folder.rstrip('/')}/{name}"


def is_there(path: str) -> bool:
    """Tells whether a search would stop at the path. It passes over a folder, unless that holds precompiled headers."""
    try:
        return not stat.S_ISDIR(os.stat(path).st_mode) or path.endswith(("/", ".gch"))
    except (OSError, ValueError):
        return False


def modified_at(path: str) -> int | None:
    state = files.state(path)
    return state.modified // _NANOSECONDS if state else None


def ask(words: Sequence[str], cwd: str, environment: Mapping[str, str]) -> str:
    """Runs a quick command, and returns all that it printed, in English. Returns nothing if it does not run."""
    from kbuild.system import processes  # most hits ask nothing, and cannot afford the import

    done = processes.ask(words, cwd, environment)
    return os.fsdecode(done.stderr + done.stdout) if done.status >= 0 else ""


def digest_answer(answer: str) -> str:
    """Leaves out the working directory, which clang repeats in its plan."""
    return files.digest(os.fsencode(" ".join(word for word in answer.split('"') if "compilation-dir=" not in word)))


class Observer:
    """Looks at each file and folder once, so make a new one for each build."""

    def __init__(
        self, environment: Mapping[str, str], digest_input: Callable[[str], str | None] = files.digest_of
    ) -> None:
        """`digest_input` is for a caller that digests the project's files anyway."""
        self._environment = environment
        self._digest_input = digest_input
        self._states: dict[str, files.State | None] = {}
        self._digests: dict[str, str | None] = {}
        self._listings: dict[str, frozenset[str] | None] = {}
        self._answers: dict[str, str] = {}
        self._verdicts: dict[tuple[bytes, Site], str] = {}

    def _state(self, path: str) -> files.State | None:
        if path not in self._states:
            self._states[path] = files.state(path)
        return self._states[path]

    def _digest(self, path: str) -> str | None:
        if path not in self._digests:
            self._digests[path] = memo.digest_of(path)
        return self._digests[path]

    def _listing(self, folder: str) -> frozenset[str] | None:
        """Lists a folder in lower case, since some file systems ignore case. None if it may only be searched."""
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset([".", "..", *map(str.lower, os.listdir(folder))])
            except PermissionError:
                self._listings[folder] = None
            except (OSError, ValueError):
                self._listings[folder] = frozenset()
        return self._listings[folder]

    def search(self, folders: Iterable[str], names: Iterable[str], site: Site) -> list[tuple[str, str]]:
        """Returns each folder and name that make a file, in the order of the folders."""
        by_first_part = defaultdict(list)
        for name in names:
            by_first_part[name.partition("/")[0].lower()].append(name)
        found = []
        for folder in folders:
            listing = self._listing(site.locate(folder))
            for part in sorted(by_first_part if listing is None else listing.intersection(by_first_part)):
                found += [
                    (folder, name) for name in by_first_part[part] if is_there(site.locate(spelled(folder, name)))
                ]
        return found

    def _changed_file(self, digests: Mapping[str, str], site: Site) -> str | None:
        expected = {site.locate(path): digest for path, digest in digests.items()}
        now = time.time_ns()
        stamps = [state and state.stamp(now) for state in map(self._state, expected)]
        is_noted = len(expected) >= _MANY_FILES and None not in stamps
        notes, subject, context = Notes(cache_dir(), "tools"), f"unchanged {expected}", str(stamps)
        if is_noted and notes.recall(subject, context):
            return None
        for path, digest in expected.items():
            if self._digest(path) != digest:
                return path
        if is_noted:
            notes.remember(subject, True, context)
        return None

    def _new_file(self, evidence: Evidence, site: Site) -> str | None:
        for folder, name in self.search(evidence.folders, evidence.names, site):
            path = spelled(folder, name)
            if path not in evidence.files and path not in evidence.unread:
                return site.locate(path)
        return next(filter(is_there, map(site.locate, evidence.absent)), None)

    def _answer(self, question: Question, root: str) -> str:
        if (key := repr((question, root))) not in self._answers:
            self._answers[key] = digest_answer(ask(question.words, root, {**self._environment, **question.variables}))
        return self._answers[key]

    def stale_reason(self, evidence: Evidence, site: Site) -> str:
        """Says what is no longer as the evidence has it, or nothing if all of it holds."""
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
        """Applies `stale_reason` to a stored result. Anyone may have written that, so it may be of any shape."""
        try:
            for name, digest in stored.inputs.items():
                if self._digest_input(files.joined(site.root, name)) != digest:
                    return f"{name} changed"
            if (key := (stored.listing, site)) not in self._verdicts:
                evidence = unpacked(stored.listing)
                # A shared cache must not get to choose a command.
                self._verdicts[key] = self.stale_reason(evidence._replace(questions=()), site)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return "its cache entry is damaged"
        return self._verdicts[key]


def observe(paths: Iterable[str], site: Site) -> Evidence:
    """Records which of the paths are files now, with their digests, and which are absent."""
    digests, absent = {}, dict[str, None]()
    for path in dict.fromkeys(paths):
        if digest := memo.digest_of(site.locate(path)):
            digests[path] = digest
        elif not is_there(site.locate(path)):
            absent[_first_missing(path, site)] = None
    return Evidence(files=digests, absent=list(absent))


def _first_missing(path: str, site: Site) -> str:
    """Shortens a path to its first folder that is missing, which stands for all that were looked for in it."""
    missing, folder = path, os.path.dirname(path)
    while folder.strip("/") and not os.path.isdir(site.locate(folder)):
        missing, folder = f"{folder}/", os.path.dirname(folder)
    return missing
