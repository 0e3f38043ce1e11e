"""Parses the steps that nvcc would run for a command, as its `--dryrun` prints them."""

from __future__ import annotations

import enum
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

_VARIABLE = re.compile(r"#\$ (\w+)=(.*)")
_PRINTED_IN_QUOTES = ("NV_NVVM_VERSION",)
_CICC = '"$CICC_PATH/cicc"'
# Under --threads, nvcc collects what each step prints in files of its own.
_REDIRECTED = re.compile(r" > \S+_stdout 2>\S+_stderr\s*$")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\$`]|\\.)*\"""")
_SHELL_SYNTAX = re.compile(r"""[$`;&|<>*?\[\]{}()~#'"]""")
_DEPFILE_STEP = "-- Filter Dependencies --"


class NotUnderstood(Exception):
    """nvcc has to run the command itself. The message is the reason."""


class StepKind(enum.Enum):
    """Says which tool a step runs. The value is the tool's name in messages."""

    PREPROCESS = "the preprocessor"
    SPLIT = "cudafe++"
    DEVICE = "cicc"
    ASSEMBLE = "ptxas"
    ASSEMBLE_TILE = "tileiras"
    PACK = "fatbinary"
    HOST = "the host compiler"
    OTHER = "a step that is not known"


_KIND_BY_PROGRAM = {
    kind.value: kind
    for kind in (StepKind.SPLIT, StepKind.DEVICE, StepKind.ASSEMBLE, StepKind.ASSEMBLE_TILE, StepKind.PACK)
}


class Step(NamedTuple):
    """Holds one command that nvcc would run. The first word is the program."""

    kind: StepKind
    words: tuple[str, ...]

    def value(self, option: str) -> str | None:
        """Returns the word after the option's last use, or None if the step lacks the option."""
        value = None
        for before, word in itertools.pairwise(self.words):
            if before == option:
                value = word
        return value

    @property
    def output(self) -> str:
        return self.value("-o") or self.value("--gen_c_file_name") or ""

    @property
    def source(self) -> str:
        """Returns the file that the host compiler is given, which nvcc and kbuild put just before the output."""
        last_output_option = len(self.words) - 1 - self.words[::-1].index("-o")
        return self.words[last_output_option - 1]

    def input(self, suffix: str) -> str:
        """Returns the step's input that has this suffix. Raises NotUnderstood unless there is exactly one."""
        paths = [word for word in self.words if word.endswith(suffix) and word != self.output]
        if len(paths) != 1:
            raise NotUnderstood(f"{self.kind.value} is not given one {suffix} file")
        return paths[0]

    def replaced(self, option: str, value: str) -> Step:
        """Returns the step with a new value for each use of the option."""
        pairs = zip(("", *self.words), self.words, strict=False)
        return self._replace(words=tuple(value if before == option else word for before, word in pairs))

    def without(self, flag: str) -> Step:
        return self._replace(words=tuple(word for word in self.words if word != flag))

    def adding(self, *words: str) -> Step:
        return self._replace(words=(*self.words, *words))


class Script(NamedTuple):
    """Holds all that a dry run printed."""

    variables: dict[str, str]  # the environment variables that nvcc sets for its steps
    notices: bytes  # nvcc's own warnings
    steps: list[Step]
    depfile_inputs: int = 0  # how many steps come before nvcc makes its depfile from their outputs

    def of_kind(self, *kinds: StepKind) -> list[Step]:
        return [step for step in self.steps if step.kind in kinds]


def _needs_the_shell(line: str) -> bool:
    has_unquoted_syntax = _SHELL_SYNTAX.search(_QUOTED.sub("", line))
    return bool(has_unquoted_syntax or re.search(r"\\[$`]|\\$", line))


def _split_step(line: str, variables: dict[str, str], is_strict: bool) -> list[str]:
    """Splits a step's line into words.

    nvcc hands each step to a shell. A step that needs the shell only for its quotes can be run directly.
    """
    program = []
    if line.startswith(_CICC):
        program = [f"{variables.get('CICC_PATH', '')}/cicc"]
        line = line.removeprefix(_CICC)
    if is_strict and _needs_the_shell(line):
        raise NotUnderstood("a step needs the shell")
    try:
        return [*program, *shlex.split(line)]
    except ValueError:
        raise NotUnderstood("a step leaves a quote open") from None


def _classify_step(words: Sequence[str], is_strict: bool) -> StepKind:
    if kind := _KIND_BY_PROGRAM.get(os.path.basename(words[0])):
        return kind
    if "-o" in words and "-x" in words:
        if "-E" in words and "-c" not in words:
            return StepKind.PREPROCESS
        if "-c" in words and "-E" not in words:
            return StepKind.HOST
    if is_strict:
        raise NotUnderstood(f"the step {os.path.basename(words[0])} is not known")
    return StepKind.OTHER


def variables_in(printed: bytes) -> dict[str, str]:
    """Returns the variables that a dry run printed, even if it failed before its steps."""
    variables = {}
    for line in os.fsdecode(printed).split("\n"):
        if match := _VARIABLE.fullmatch(line):
            name, value = match.groups()
            variables[name] = value[1:-1] if name in _PRINTED_IN_QUOTES else value
    return variables


def parse(printed: bytes, *, is_strict: bool = True) -> Script:
    """Parses the output of a dry run. Raises NotUnderstood.

    Without `is_strict` it accepts unknown steps and shell syntax, so the steps may be inspected but not run.
    """
    variables = variables_in(printed)
    notices = []
    steps: list[Step] = []
    depfile_inputs = 0
    for line in os.fsdecode(printed).removesuffix("\n").split("\n"):
        if _VARIABLE.fullmatch(line):
            continue
        if line.startswith("nvcc "):
            notices.append(f"{line}\n")
        elif not line.startswith("#$ "):
            if is_strict:
                raise NotUnderstood("nvcc printed something other than steps")
        elif line.startswith(f"#$ {_DEPFILE_STEP}"):
            depfile_inputs = len(steps)
        else:
            words = _split_step(_REDIRECTED.sub("", line[3:]), variables, is_strict)
            steps.append(Step(_classify_step(words, is_strict), tuple(words)))
    if not steps:
        raise NotUnderstood("nvcc printed no steps")
    return Script(variables, os.fsencode("".join(notices)), steps, depfile_inputs)
