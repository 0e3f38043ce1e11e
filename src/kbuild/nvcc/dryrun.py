"""The steps that nvcc would run for a command, as its `--dryrun` prints them."""

from __future__ import annotations

import enum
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
_FOR_THE_SHELL = re.compile(r"""[$`;&|<>*?\[\]{}()~#'"]""")
_DEPFILE_STEP = "-- Filter Dependencies --"


class NotUnderstood(Exception):
    """nvcc has to run the command itself. The message is the reason."""


class Kind(enum.Enum):
    PREPROCESS = "the preprocessor"
    SPLIT = "cudafe++"
    DEVICE = "cicc"
    ASSEMBLE = "ptxas"
    PACK = "fatbinary"
    HOST = "the host compiler"
    OTHER = "a step that is not known"


_BY_PROGRAM = {"cudafe++": Kind.SPLIT, "cicc": Kind.DEVICE, "ptxas": Kind.ASSEMBLE, "fatbinary": Kind.PACK}


class Step(NamedTuple):
    kind: Kind
    words: tuple[str, ...]

    def value(self, option: str) -> str | None:
        """The word after the option's last use."""
        found = (self.words[index + 1] for index, word in enumerate(self.words[:-1]) if word == option)
        return [None, *found][-1]

    @property
    def output(self) -> str:
        return self.value("-o") or self.value("--gen_c_file_name") or ""

    @property
    def source(self) -> str:
        """Returns the file that the host compiler is given, which nvcc and kbuild put just before the output."""
        return self.words[len(self.words) - self.words[::-1].index("-o") - 2]

    def input(self, suffix: str) -> str:
        """Raises NotUnderstood unless it reads one file of that kind."""
        found = [word for word in self.words if word.endswith(suffix) and word != self.output]
        if len(found) != 1:
            raise NotUnderstood(f"{self.kind.value} is not given one {suffix} file")
        return found[0]

    def replaced(self, option: str, value: str) -> Step:
        pairs = zip(("", *self.words), self.words, strict=False)
        return self._replace(words=tuple(value if before == option else word for before, word in pairs))

    def without(self, flag: str) -> Step:
        return self._replace(words=tuple(word for word in self.words if word != flag))

    def adding(self, *words: str) -> Step:
        return self._replace(words=(*self.words, *words))


class Script(NamedTuple):
    variables: dict[str, str]  # that nvcc sets for its steps
    notices: bytes  # nvcc's own warnings
    steps: list[Step]

    def of_kind(self, *kinds: Kind) -> list[Step]:
        return [step for step in self.steps if step.kind in kinds]


def _words(line: str, variables: dict[str, str], is_strict: bool) -> list[str]:
    """nvcc hands each step to a shell. One that needs no more of it than quotes can be run directly."""
    program = []
    if line.startswith(_CICC):
        program, line = [f"{variables.get('CICC_PATH', '')}/cicc"], line.removeprefix(_CICC)
    if is_strict and (_FOR_THE_SHELL.search(_QUOTED.sub("", line)) or re.search(r"\\[$`]|\\$", line)):
        raise NotUnderstood("a step needs the shell")
    try:
        return [*program, *shlex.split(line)]
    except ValueError:
        raise NotUnderstood("a step leaves a quote open") from None


def _kind(words: Sequence[str], is_strict: bool) -> Kind:
    if kind := _BY_PROGRAM.get(os.path.basename(words[0])):
        return kind
    if "-o" in words and "-x" in words and ("-E" in words) != ("-c" in words):
        return Kind.PREPROCESS if "-E" in words else Kind.HOST
    if is_strict:
        raise NotUnderstood(f"the step {os.path.basename(words[0])} is not known")
    return Kind.OTHER


def variables_in(printed: bytes) -> dict[str, str]:
    """Returns the variables that a dry run printed, even if it failed before its steps."""
    found = filter(None, map(_VARIABLE.fullmatch, os.fsdecode(printed).split("\n")))
    return {match[1]: match[2][1:-1] if match[1] in _PRINTED_IN_QUOTES else match[2] for match in found}


def parse(printed: bytes, *, is_strict: bool = True) -> Script:
    """Raises NotUnderstood. Unless it `is_strict`, the steps are fit to be looked at, and not to be run."""
    variables, notices, steps = variables_in(printed), [], []
    for line in os.fsdecode(printed).removesuffix("\n").split("\n"):
        if _VARIABLE.fullmatch(line):
            continue
        if line.startswith("nvcc "):
            notices.append(f"{line}\n")
        elif not line.startswith("#$ "):
            if is_strict:
                raise NotUnderstood("nvcc printed something other than steps")
        elif not line.startswith(f"#$ {_DEPFILE_STEP}"):
            words = _words(_REDIRECTED.sub("", line[3:]), variables, is_strict)
            steps.append(Step(_kind(words, is_strict), tuple(words)))
    if not steps:
        raise NotUnderstood("nvcc printed no steps")
    return Script(variables, os.fsencode("".join(notices)), steps)
