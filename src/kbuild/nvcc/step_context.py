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
from kbuild.cuda import module_id
from kbuild.nvcc import relocation, step_options, stub, toolset, validation
from kbuild.nvcc.dryrun import NotUnderstood, Script, Step, StepKind
from kbuild.nvcc.executor import Executor
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.relocation import Location
from kbuild.nvcc.remote_steps import Sender
from kbuild.nvcc.resume.paused import Setting
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.toolkits import variables
from kbuild.system import files, scratch
from kbuild.system.cores import Lanes
from kbuild.system.processes import Finished, Processes

_SOURCE_NAME_OPTIONS = ("--orig_src_file_name", "--orig_src_path_name")
# The host compiler's key covers the effect of these options by other means.
_PREPROCESSOR_OPTIONS = ("-D", "-U", "-I", "-isystem")
_DIGITS_TO_BLANKS = bytes.maketrans(b"0123456789abcdef", b"?" * 16)


class Command(NamedTuple):
    """Describes one nvcc command to run."""

    words: Sequence[str]  # nvcc and its arguments, with one source and an output in the scratch folder
    cwd: str
    environment: Mapping[str, str]
    scratch: str  # a folder of its own, in which the files of every step are left
    source: str = ""
    lanes: Lanes | None = None  # None to run the steps one after another
    sender: Sender | None = None
    destination: str = ""  # where the output will go, which tells it from an equal command's
    is_strict: bool = False  # leave the command to nvcc if it has an unknown option, which may write a file
    runs_every_step: bool = False  # the caller wants every intermediate file, which the cache does not hold


class StepResult(NamedTuple):
    """Describes how one step ended."""

    finished: Finished  # for a skipped step, its messages and its time from when it ran
    rung: Rung | None = None  # None if it ran
    unstored_reason: str = ""  # why its result could not be stored
    reads: Reads = Reads(())  # including the files in the scratch folder
    dated_sources: tuple[str, ...] = ()  # the sources whose time its output records


class Restored(NamedTuple):
    """Describes a result that came from the cache."""

    finished: Finished
    key: str  # under which it was first stored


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
        self._runs_every_step = command.runs_every_step
        self._environment = {**command.environment, **script.variables}
        self._texts: dict[str, PreprocessedText] = {}
        self.executor = Executor(
            Setting(script, self._environment, self.scratch, cache.root, processes),
            files.joined(self.cwd, command.source),
            command.sender,
        )
        self._tools = toolset.identify(script, self.cwd, self._environment)

    def why_not_stored(self, step: Step) -> str:
        """Returns why the step's key would not cover all of its inputs, or "" if it would."""
        if self._tools[step].program.is_wrapper:
            return f"{step.kind.value} is a wrapper"
        return step_options.unknown_option_reason(step)

    def is_cached(self, step: Step) -> bool:
        """Tells whether the step's result is looked up and stored."""
        return not (self._runs_every_step or step_options.is_opaque(step) or self.why_not_stored(step))

    def has_gnu_assembler(self, step: Step) -> bool:
        return self._tools[step].has_gnu_assembler

    def run(self, step: Step, cwd: str = "") -> Finished:
        return self.executor.run(step, cwd or self.cwd, may_send=step in self._tools and self.is_cached(step))

    def run_front_end(self, step: Step, text: PreprocessedText | None = None, cwd: str = "") -> Finished:
        """Runs cudafe++ or cicc, after a pause if it can. `text` is the step's input, unless a step made that."""
        original = next(known for known in self.script.steps if known.kind is step.kind)
        if not self.is_cached(original):
            return self.run(step, cwd)
        tool = self._tools[original].program.identity
        return self.executor.resume(
            step, tool, text or self.text(step.input(".ii")), cwd or self.cwd, may_send=text is None
        )

    def read(self, path: str) -> bytes:
        return files.read_file(os.path.join(self.cwd, path), limit=None)

    def text(self, path: str) -> PreprocessedText:
        """Returns the output of a preprocessing step."""
        if path not in self._texts:
            self._texts[path] = PreprocessedText(self.read(path))
        return self._texts[path]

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

    @functools.cached_property
    def _logical_cwd(self) -> str:
        """Returns the working directory as the tools spell it, which is by $PWD if that leads there."""
        real = os.path.realpath(self.cwd)
        logical = self._environment.get("PWD", "")
        return logical if os.path.isabs(logical) and os.path.realpath(logical) == real else real

    def source_location(self, step: Step) -> list[str | None]:
        """Returns the source's names and the working directory, for the key of a result that depends on them."""
        return [self.cwd, self._logical_cwd, *map(step.value, _SOURCE_NAME_OPTIONS)]

    def text_location(self, step: Step) -> list[str | None]:
        """Does the same for a front end, which uses the working directory only for relative paths."""
        paths = self.text(step.input(".ii")).paths
        if step_options.is_lto(step) or not all(path.startswith((b"/", b"<")) for path in paths):
            return self.source_location(step)
        return list(map(step.value, _SOURCE_NAME_OPTIONS))

    @functools.cached_property
    def id_seed(self) -> str:
        """Returns the seed from which a random module id is drawn.

        Objects that are linked together need distinct ids, so the seed covers all that could tell two of them apart.
        """
        front_ends = self.script.of_kind(StepKind.SPLIT, StepKind.DEVICE)
        # Other code keeps its id through edits. For relocatable code, the runner makes every pass's text first.
        passes = front_ends if step_options.is_relocatable(front_ends[0]) else []
        tokens = [self.text(step.input(".ii")).tokens for step in passes]
        commands = [[word for word in step.words if self.scratch not in word] for step in self.script.steps]
        seed = [self.source_location(front_ends[0]), self._destination, commands, tokens]
        return files.digest(json.dumps(seed).encode())

    @functools.cached_property
    def id_parts(self) -> list[bytes]:
        """Returns the parts of the module id that depend on the checkout: the path's hash, and a random id's end."""
        front_ends = self.script.of_kind(StepKind.SPLIT, StepKind.DEVICE)
        if not front_ends:
            return []
        source_path = front_ends[0].value("--orig_src_path_name") or ""
        return [module_id.path_hash(source_path), module_id.random_end(self.id_seed.encode())]

    def seed_for(self, step: Step, used_id: bytes) -> str:
        """Returns a part of a key that keeps two objects from sharing an id that the step drew at random, or ""."""
        is_linked = bool(self.script.of_kind(StepKind.HOST)) or step_options.is_relocatable(step)
        is_drawn_here = module_id.GENERATE in step.words and not used_id.endswith(self.id_parts[1])
        return self.id_seed if is_linked and is_drawn_here and module_id.is_random(used_id) else ""

    def without_id_parts(self, content: bytes) -> bytes:
        """Returns content as it is in every checkout, for use in a key."""
        blanks = [part.translate(_DIGITS_TO_BLANKS) for part in self.id_parts]
        return relocation.replace_id_parts(content, self.id_parts, blanks)

    def can_replace_id(self, step: Step) -> bool:
        """Tells whether a front end's outputs can be given another checkout's id, and only the id would change."""
        text = self.text(step.input(".ii"))
        return not step_options.is_lto(step) and not any(text.has_code(part.strip(b"_")) for part in self.id_parts)

    def location(self, text: PreprocessedText | None = None) -> Location:
        """Returns this checkout's location. It includes the paths of the text, if one is given."""
        return Location(self.id_parts, text.paths if text else (), os.fsencode(self._logical_cwd))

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

    def store(
        self, key: str, step: Step, finished: Finished, outputs: Sequence[str], text: PreprocessedText | None = None
    ) -> None:
        """Stores the step's messages and outputs under the key. Raises NotUnderstood if an output is cut short.

        If the step's `text` is given, `restore` can later put another checkout's paths in the result.
        """
        self.refuse_if_truncated(step, outputs)
        program_evidence = self._tools[step].program.evidence._replace(questions=())
        if Observer(self._environment).stale_reason(program_evidence, Site(self.cwd)):
            return  # the program changed while the command ran
        parts = [finished.stdout, finished.stderr, *map(self.read, outputs)]
        for index, (name, placeholder) in itertools.product(
            _text_part_indices(outputs), self._temporary_placeholders(step)
        ):
            parts[index] = parts[index].replace(name, placeholder)
        facts = {"key": key, "seconds": finished.seconds, **self.location(text).to_json()}
        self.cache.put(key, MultipartOutput(facts, parts))

    def restore(self, keys: Sequence[str], step: Step, outputs: Sequence[str]) -> Restored | None:
        """Writes the outputs that are stored under any of the keys, and returns the messages. None is a miss."""
        stored = self.cache.get(*keys)
        if stored is None or len(stored.parts) != 2 + len(outputs):
            return None
        old = Location.from_json(stored.facts)
        new = self.location(self.text(step.input(".ii")) if old.paths else None)
        parts = [relocation.relocate_messages(part, old, new) for part in stored.parts[:2]]
        parts += (relocation.relocate_file(part, old, new) for part in stored.parts[2:])
        for index, (name, placeholder) in itertools.product(
            _text_part_indices(outputs), self._temporary_placeholders(step)
        ):
            parts[index] = parts[index].replace(placeholder, name)
        for path, content in zip(outputs, parts[2:], strict=True):
            Path(self.cwd, path).write_bytes(content)
        return Restored(Finished(0, parts[0], parts[1], stored.facts["seconds"]), stored.facts["key"])
