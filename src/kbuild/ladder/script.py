"""The steps that nvcc would run for a command, as its `--dryrun` prints them."""

from __future__ import annotations

import enum
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

_VARIABLE = re.compile(r"#\$ (\w+)=(.*)")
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


def _words(line: str, variables: dict[str, str]) -> list[str]:
    """nvcc hands each step to a shell. One that needs no more of it than quotes can be run directly."""
    program = []
    if line.startswith(_CICC):
        program, line = [f"{variables.get('CICC_PATH', '')}/cicc"], line.removeprefix(_CICC)
    if _FOR_THE_SHELL.search(_QUOTED.sub("", line)) or re.search(r"\\[$`]|\\$", line):
        raise NotUnderstood("a step needs the shell")
    return [*program, *shlex.split(line)]


def _kind(words: Sequence[str]) -> Kind:
    if kind := _BY_PROGRAM.get(os.path.basename(words[0])):
        return kind
    if "-o" in words and "-x" in words and ("-E" in words) != ("-c" in words):
        return Kind.PREPROCESS if "-E" in words else Kind.HOST
    raise NotUnderstood(f"the step {os.path.basename(words[0])} is not known")


def parse(printed: bytes) -> Script:
    """Raises NotUnderstood."""
    variables, notices, steps = {}, [], []
    for line in os.fsdecode(printed).removesuffix("\n").split("\n"):
        if variable := _VARIABLE.fullmatch(line):
            variables[variable[1]] = variable[2]
        elif line.startswith("nvcc "):
            notices.append(f"{line}\n")
        elif not line.startswith("#$ "):
            raise NotUnderstood("nvcc printed something other than steps")
        elif not line.startswith(f"#$ {_DEPFILE_STEP}"):
            words = _words(_REDIRECTED.sub("", line[3:]), variables)
            steps.append(Step(_kind(words), tuple(words)))
    if not steps:
        raise NotUnderstood("nvcc printed no steps")
    return Script(variables, os.fsencode("".join(notices)), steps)
