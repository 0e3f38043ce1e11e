"""Gives the steps of one command their folder, their environment and their access to the cache."""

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
from kbuild.cache.item import MultipartOutput
from kbuild.cache.steps import StepCache
from kbuild.nvcc import step_options, stub, toolset, validation
from kbuild.nvcc.dryrun import NotUnderstood, Script, Step, StepKind
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.toolkits import variables
from kbuild.system import files, scratch
from kbuild.system.processes import Finished, Processes

_SOURCE_NAME_OPTIONS = ("--orig_src_file_name", "--orig_src_path_name")
# The host compiler's step is keyed by its preprocessed text, which already shows the effect of these options.
_PREPROCESSOR_OPTIONS = ("-D", "-U", "-I", "-isystem")


class Command(NamedTuple):
    """Describes one nvcc command to run."""

    words: Sequence[str]  # nvcc and its arguments, with one source and an output in the scratch folder
    cwd: str
    environment: Mapping[str, str]
    scratch: str  # a folder of its own, in which the files of every step are left
    threads: int = 1
    destination: str = ""  # where the output will go, which tells it from an equal command's
    is_strict: bool = False  # leave the command to nvcc if it has an unknown option, which may write a file


class StepResult(NamedTuple):
    """Describes how one step ended."""

    finished: Finished  # for a skipped step, its messages and its time from when it ran
    rung: Rung | None = None  # None if it ran
    unstored_reason: str = ""  # why its result could not be stored
    reads: Reads = Reads(())  # including the files in the scratch folder
    dated_sources: tuple[str, ...] = ()  # the sources whose time its output records


def _text_part_indices(outputs: Sequence[str]) -> list[int]:
    """Returns the indices of the stored parts that may name temporary files: stdout, stderr and the launch stubs."""
    stub_indices = [index for index, path in enumerate(outputs, start=2) if path.endswith(stub.SUFFIX)]
    return [0, 1, *stub_indices]


class StepContext:
    """Runs the steps of one command, computes their cache keys, and stores and restores their outputs."""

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
        """Returns why the step's key would not cover all of its inputs, or "" if it would."""
        if self._tools[step].program.is_wrapper:
            return f"{step.kind.value} is a wrapper"
        return step_options.unknown_option_reason(step)

    def has_gnu_assembler(self, step: Step) -> bool:
        return self._tools[step].has_gnu_assembler

    def run(self, step: Step, cwd: str = "") -> Finished:
        return self.processes.run(step.words, cwd or self.cwd, self._environment)

    def read(self, path: str) -> bytes:
        return files.read_file(os.path.join(self.cwd, path), limit=None)

    def _is_temporary(self, word: str) -> bool:
        return word.startswith(self.scratch + os.sep)

    def _portable_words(self, step: Step) -> Iterator[str]:
        """Yields the step's arguments without the paths that differ between runs or checkouts."""
        for before, word in itertools.pairwise(step.words):
            is_for_preprocessor = before == "-isystem" or word.startswith(_PREPROCESSOR_OPTIONS)
            if step.kind is StepKind.HOST and is_for_preprocessor:
                continue
            if self._is_temporary(word):
                yield ""
            elif before in _SOURCE_NAME_OPTIONS:
                yield os.path.basename(word)
            else:
                yield word

    def key(self, step: Step, *inputs: object) -> str:
        """Returns the step's cache key. It is the same in every checkout, unless `inputs` hold a location."""
        tool = self._tools[step].program.identity
        settings = variables.values_of(variables.SHAPING, self._environment)
        fields = [versions.RESULTS, versions.STEPS, tool, settings, list(self._portable_words(step)), inputs]
        return files.digest(json.dumps(fields).encode())

    def source_location(self, step: Step) -> list[str | None]:
        """Returns the working directory and the source's names, for the key of a result that depends on them."""
        folders = [self.cwd, os.path.realpath(self.cwd), self._environment.get("PWD")]
        return [*folders, *map(step.value, _SOURCE_NAME_OPTIONS)]

    @functools.cached_property
    def _tokens_of_every_pass(self) -> list[str]:
        return [PreprocessedText(self.read(step.output)).tokens for step in self.script.of_kind(StepKind.PREPROCESS)]

    def _words_outside_scratch(self, step: Step) -> list[str]:
        return [word for word in step.words if self.scratch not in word]

    def id_seed(self, step: Step) -> str:
        """Returns the seed from which a random module id is drawn.

        Relocatable objects that are linked together need distinct ids, so their seed covers all that could tell two of
        them apart. Any other unit keeps its id through edits.
        """
        seed: list[object] = [self.source_location(step)]
        if step_options.is_relocatable(step):
            commands = list(map(self._words_outside_scratch, self.script.steps))
            seed += [self._destination, commands, self._tokens_of_every_pass]
        return files.digest(json.dumps(seed).encode())

    def seeded_key(self, key: str, step: Step) -> str:
        """Returns the key for a result that holds a random module id."""
        return files.digest(f"{key} {self.id_seed(step)}".encode())

    def _temporary_placeholders(self, step: Step) -> list[tuple[bytes, bytes]]:
        """Pairs each temporary path with a placeholder for the cache, since the paths differ in every run.

        The longest paths come first, because one path may be a prefix of another.
        """
        indices = {word: index for index, word in enumerate(filter(self._is_temporary, step.words))}
        return [(os.fsencode(word), b"\0%d\0" % indices[word]) for word in sorted(indices, key=len, reverse=True)]

    def refuse_if_truncated(self, step: Step, outputs: Sequence[str]) -> None:
        """Raises NotUnderstood if a step that succeeded may not have written all of its outputs."""
        if not scratch.has_room(self.scratch):
            raise NotUnderstood("the temporary folder is full")
        if not all(validation.is_complete(path, self.read(path)) for path in outputs):
            raise NotUnderstood(f"{step.kind.value} wrote a file that is cut short")

    def store(self, key: str, step: Step, finished: Finished, outputs: Sequence[str]) -> None:
        """Stores the step's messages and outputs under the key. Raises NotUnderstood if an output is cut short."""
        self.refuse_if_truncated(step, outputs)
        program_evidence = self._tools[step].program.evidence._replace(questions=())
        if Observer(self._environment).stale_reason(program_evidence, Site(self.cwd)):
            return  # the program changed while the command ran
        parts = [finished.stdout, finished.stderr, *map(self.read, outputs)]
        for index, (name, placeholder) in itertools.product(
            _text_part_indices(outputs), self._temporary_placeholders(step)
        ):
            parts[index] = parts[index].replace(name, placeholder)
        self.cache.put(key, MultipartOutput({"seconds": finished.seconds}, parts))

    def restore(self, keys: Sequence[str], step: Step, outputs: Sequence[str]) -> Finished | None:
        """Writes the outputs that are stored under any of the keys, and returns the messages. None is a miss."""
        stored = self.cache.get(*keys)
        if stored is None or len(stored.parts) != 2 + len(outputs):
            return None
        parts = list(stored.parts)
        for index, (name, placeholder) in itertools.product(
            _text_part_indices(outputs), self._temporary_placeholders(step)
        ):
            parts[index] = parts[index].replace(placeholder, name)
        for path, content in zip(outputs, parts[2:], strict=True):
            Path(self.cwd, path).write_bytes(content)
        return Finished(0, parts[0], parts[1], stored.facts["seconds"])
