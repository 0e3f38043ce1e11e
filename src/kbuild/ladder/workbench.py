"""One command's folder, environment and cache: where its steps are run, keyed, stored and restored."""

from __future__ import annotations

import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.cache.item import FORMAT, Stored
from kbuild.cache.steps import StepCache
from kbuild.errors import ToolchainError
from kbuild.ladder import stub
from kbuild.ladder.rungs import Rung
from kbuild.ladder.script import Kind, NotUnderstood, Script, Step
from kbuild.system import files
from kbuild.system.processes import Finished, Processes
from kbuild.toolchain import identity

# Part of every step's key. Raise it when a key or an entry changes its meaning.
_LAYOUT = 1
_SOURCE_NAMES = ("--orig_src_file_name", "--orig_src_path_name")
# The host compiler's step is keyed by its preprocessed text, in which these have done their work.
_FOR_THE_PREPROCESSOR = ("-D", "-U", "-I", "-isystem")


class Done(NamedTuple):
    """How a step ended."""

    finished: Finished  # for one that was spared, what it printed and took when it ran
    rung: Rung | None = None  # None if it ran
    unstored: str = ""  # why its result could not be stored


def _texts(outputs: Sequence[str]) -> list[int]:
    """Which parts of an entry may name the step's own files. The first two are what it printed."""
    return [0, 1, *(index for index, path in enumerate(outputs, 2) if path.endswith(stub.SUFFIX))]


class Workbench:
    def __init__(
        self, script: Script, cwd: str, environment: Mapping[str, str], scratch: str, cache: StepCache, run: Processes
    ) -> None:
        self.script = script
        self.cwd = cwd
        self.scratch = scratch
        self.cache = cache
        self._environment = {**environment, **script.variables}
        self.processes = run
        programs = {step.words[0]: step for step in script.steps if step.kind is not Kind.PACK}
        self._tools = {name: self._identify(step) for name, step in programs.items()}
        self.host = next((self._tools[step.words[0]] for step in script.of_kind(Kind.PREPROCESS, Kind.HOST)), "")

    def _identify(self, step: Step) -> str:
        name = step.words[0]
        program = shutil.which(os.path.join(self.cwd, name) if os.sep in name else name, path=self._environment["PATH"])
        if program is None:
            raise NotUnderstood(f"{step.kind.value} was not found")
        if step.kind not in (Kind.PREPROCESS, Kind.HOST):
            folder = self._environment.get("NVVMIR_LIBRARY_DIR") if step.kind is Kind.DEVICE else None
            return identity.of_files([Path(program), *sorted(Path(folder).glob("*.bc") if folder else ())])
        try:
            return identity.host(program, "gcc").identity
        except ToolchainError:
            raise NotUnderstood("the host compiler does not say what it is") from None

    def run(self, step: Step, cwd: str = "") -> Finished:
        return self.processes.run(step.words, cwd or self.cwd, self._environment)

    def read(self, path: str) -> bytes:
        return files.read_file(os.path.join(self.cwd, path), limit=None)

    def _is_temporary(self, word: str) -> bool:
        return word.startswith(self.scratch + os.sep)

    def _portable_words(self, step: Step) -> Iterator[str]:
        for before, word in zip(step.words, step.words[1:], strict=False):
            if step.kind is Kind.HOST and (before == "-isystem" or word.startswith(_FOR_THE_PREPROCESSOR)):
                continue
            yield "" if self._is_temporary(word) else os.path.basename(word) if before in _SOURCE_NAMES else word

    def key(self, step: Step, *inputs: object) -> str:
        """It is the same in every checkout, unless the inputs say where this one is."""
        material = [FORMAT, _LAYOUT, self._tools[step.words[0]], list(self._portable_words(step)), inputs]
        return files.digest(json.dumps(material).encode())

    def place(self, step: Step) -> list[str | None]:
        """Where the source is, for the key of a result that shows it."""
        return [self.cwd, os.path.realpath(self.cwd), *map(step.value, _SOURCE_NAMES)]

    def _temporary_names(self, step: Step) -> list[tuple[bytes, bytes]]:
        """They are called something else next time."""
        named = {word: index for index, word in enumerate(filter(self._is_temporary, step.words))}
        return [(os.fsencode(word), b"\0%d\0" % named[word]) for word in sorted(named, key=len, reverse=True)]

    def store(self, key: str, step: Step, finished: Finished, outputs: Sequence[str]) -> None:
        parts = [finished.stdout, finished.stderr, *map(self.read, outputs)]
        for index, (name, mark) in itertools.product(_texts(outputs), self._temporary_names(step)):
            parts[index] = parts[index].replace(name, mark)
        self.cache.put(key, Stored({"seconds": finished.seconds}, parts))

    def restore(self, keys: Sequence[str], step: Step, outputs: Sequence[str]) -> Finished | None:
        stored = self.cache.get(*keys)
        if stored is None or len(parts := list(stored.parts)) != 2 + len(outputs):
            return None
        for index, (name, mark) in itertools.product(_texts(outputs), self._temporary_names(step)):
            parts[index] = parts[index].replace(mark, name)
        for path, content in zip(outputs, parts[2:], strict=True):
            Path(self.cwd, path).write_bytes(content)
        return Finished(0, parts[0], parts[1], stored.facts["seconds"])
