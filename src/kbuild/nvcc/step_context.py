"""One command's folder, environment and cache: where its steps are run, keyed, stored and restored."""

from __future__ import annotations

import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.cache import versions
from kbuild.cache.evidence import Observer, Site
from kbuild.cache.item import Stored
from kbuild.cache.steps import StepCache
from kbuild.nvcc import step_options, stub, toolset, validation
from kbuild.nvcc.dryrun import Kind, NotUnderstood, Script, Step
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.preprocessed import Text
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.toolkits import variables
from kbuild.system import files, scratch
from kbuild.system.processes import Finished, Processes

_SOURCE_NAMES = ("--orig_src_file_name", "--orig_src_path_name")
# The host compiler's step is keyed by its preprocessed text, in which these have done their work.
_FOR_THE_PREPROCESSOR = ("-D", "-U", "-I", "-isystem")


class Command(NamedTuple):
    words: Sequence[str]  # nvcc and its arguments, with one source and an output in the scratch folder
    cwd: str
    environment: Mapping[str, str]
    scratch: str  # a folder of its own, in which the files of every step are left
    threads: int = 1
    destination: str = ""  # where the output will go, which tells it from an equal command's
    is_strict: bool = False  # an unknown option, which may write a file of its own, leaves it to nvcc


class Done(NamedTuple):
    """How a step ended."""

    finished: Finished  # for one that was spared, what it printed and took when it ran
    rung: Rung | None = None  # None if it ran
    unstored: str = ""  # why its result could not be stored
    reads: Reads = Reads(())  # outside the scratch folder or in it
    dated: tuple[str, ...] = ()  # the sources whose time its output records


def _texts(outputs: Sequence[str]) -> list[int]:
    """Which parts of an entry may name the step's own files. The first two are what it printed."""
    return [0, 1, *(index for index, path in enumerate(outputs, 2) if path.endswith(stub.SUFFIX))]


class Workbench:
    def __init__(self, script: Script, command: Command, cache: StepCache, processes: Processes) -> None:
        self.script = script
        self.cwd = command.cwd
        self.scratch = command.scratch
        self.cache = cache
        self.processes = processes
        self._destination = command.destination
        self._environment = {**command.environment, **script.variables}
        self._tools = toolset.identify(script, self.cwd, self._environment)

    def why_not_stored(self, step: Step) -> str:
        """Says why the step's key would not cover all that its result rests on, or nothing if it would."""
        return f"{step.kind.value} is a wrapper" if self._tools[step].program.is_wrapper else step_options.unknown(step)

    def has_gnu_assembler(self, step: Step) -> bool:
        return self._tools[step].has_gnu_assembler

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
        tool, settings = self._tools[step].program.identity, variables.among(variables.SHAPING, self._environment)
        return files.digest(
            json.dumps(
                [versions.RESULTS, versions.STEPS, tool, settings, list(self._portable_words(step)), inputs]
            ).encode()
        )

    def place(self, step: Step) -> list[str | None]:
        """Where the source is, for the key of a result that shows it."""
        folders = [self.cwd, os.path.realpath(self.cwd), self._environment.get("PWD")]
        return [*folders, *map(step.value, _SOURCE_NAMES)]

    @functools.cached_property
    def _all_code(self) -> list[str]:
        return [Text(self.read(step.output)).tokens for step in self.script.of_kind(Kind.PREPROCESS)]

    def id_seed(self, step: Step) -> str:
        """Returns what a random module id is drawn from.

        Relocatable objects that are linked together need ids of their own, so theirs is drawn from all that could tell
        two of them apart. Any other unit keeps its id through edits.
        """
        seed: list[object] = [self.place(step)]
        if step_options.is_relocatable(step):
            commands = [[word for word in other.words if self.scratch not in word] for other in self.script.steps]
            seed += [self._destination, commands, self._all_code]
        return files.digest(json.dumps(seed).encode())

    def seeded(self, key: str, step: Step) -> str:
        """Returns the key for a result that holds a random module id."""
        return files.digest(f"{key} {self.id_seed(step)}".encode())

    def _temporary_names(self, step: Step) -> list[tuple[bytes, bytes]]:
        """They are called something else next time."""
        named = {word: index for index, word in enumerate(filter(self._is_temporary, step.words))}
        return [(os.fsencode(word), b"\0%d\0" % named[word]) for word in sorted(named, key=len, reverse=True)]

    def refuse_if_cut(self, step: Step, outputs: Sequence[str]) -> None:
        """Raises NotUnderstood if a step that succeeded may not have written all of its outputs."""
        if not scratch.has_room(self.scratch):
            raise NotUnderstood("the temporary folder is full")
        if not all(validation.is_whole(path, self.read(path)) for path in outputs):
            raise NotUnderstood(f"{step.kind.value} wrote a file that is cut short")

    def store(self, key: str, step: Step, finished: Finished, outputs: Sequence[str]) -> None:
        self.refuse_if_cut(step, outputs)
        lookups = self._tools[step].program.evidence._replace(questions=())
        if Observer(self._environment).stale_reason(lookups, Site(self.cwd)):
            return  # the program changed while the command ran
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
