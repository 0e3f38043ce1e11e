"""One run of a compiler, a linker or an archiver by a project's own build."""

from __future__ import annotations

import enum
import functools
import ntpath
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kbuild.compiling import environment as variables
from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine, Option
from kbuild.cuda.options import LISTS_DEPENDENCIES, OUTPUT_SUFFIXES, WRITES_A_DEPFILE, Role, with_role
from kbuild.system import files

CUDA_SUFFIXES = (".cu", ".ptx")
SOURCE_SUFFIXES = (*CUDA_SUFFIXES, *commandline.HOST_SUFFIXES)
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc", "buildcache")
_OWN_LAUNCHER = "kbuild-nvcc"
_QUESTIONS = (*with_role(Role.QUESTION), "--run", "--preprocess", "-###", "-fsyntax-only")
# What a compile is asked to stop at, and the suffix of its output.
_STAGES = {**OUTPUT_SUFFIXES, "-S": ".s"}
# The host compiler's options that nvcc has too, by nvcc's names for them.
_HOST_FLAGS = {
    "-c": "--compile",
    "-E": "--preprocess",
    "-shared": "--shared",
    **dict(zip(("-M", "-MM", "-MD", "-MMD"), (*LISTS_DEPENDENCIES, *WRITES_A_DEPFILE), strict=True)),
}
_HOST_OPTIONS = {
    "-include": "--pre-include",
    "-imacros": "--pre-include",
    "-isystem": "--system-include",
    "-idirafter": "--system-include",
    "-iquote": "--include-path",
    "-MF": "--dependency-output",
    "-MT": "--dependency-target-name",
    "-MQ": "--dependency-target-name",
    "-I": "--include-path",
    "-D": "--define-macro",
    "-U": "--undefine-macro",
    "-L": "--library-path",
    "-l": "--library",
    "-o": "--output-file",
    "-x": "--x",
}
_HOST_OPTIONS_WITH_A_WORD = (
    *("-Xlinker", "-Xassembler", "-Xpreprocessor", "-Xclang", "-mllvm", "-isysroot", "--sysroot", "-target", "--param"),
    *("-T", "-u", "-z", "-e", "-m", "-B", "-soname", "-rpath", "-plugin", "-dynamic-linker"),
)


class Tool(enum.Enum):
    NVCC = r"nvcc"
    HOST = r"(?:.*-)?(?:cc|c\+\+|gcc|g\+\+|clang|clang\+\+|icx|icpx|nvc|nvc\+\+|ld(?:\.\w+)?)(?:-[\d.]+)?"
    ARCHIVER = r"(?:.*-)?ar(?:-\d+)?"


def _program(path: str) -> str:
    return ntpath.basename(path).lower().removesuffix(".exe")


def is_launcher(path: str) -> bool:
    return _program(path) in _LAUNCHERS


def _as_nvccs(words: Sequence[str]) -> Sequence[str]:
    """kbuild's own launcher is a script of Python's, and need not name the compiler. On a hit it starts none."""
    names = list(map(_program, words[:3]))
    start = int(names[:1] != [_OWN_LAUNCHER] and "python" in "".join(names[:1]))
    if names[start : start + 1] != [_OWN_LAUNCHER]:
        return words
    return words[start + 1 :] if names[start + 1 : start + 2] == ["nvcc"] else ["nvcc", *words[start + 1 :]]


def tool_of(words: Sequence[str]) -> Tool | None:
    """The tool that a command starts, itself or through a launcher such as ccache."""
    name = next((_program(word) for word in _as_nvccs(words) if not is_launcher(word)), "")
    return next((tool for tool in Tool if re.fullmatch(tool.value, name)), None)


def host_options(words: Sequence[str]) -> Iterator[Option]:
    """A host compiler's arguments. Those that nvcc has too get its names and its spelling, and count as known."""
    remaining = iter(words)
    for word in remaining:
        if word in _HOST_FLAGS:
            yield Option(_HOST_FLAGS[word], None, (word,))
        elif short := next(filter(word.startswith, _HOST_OPTIONS), None):
            value = (word[len(short) :] or next(remaining, "")).replace(",", "\\,")
            yield Option(_HOST_OPTIONS[short], value, (short + value,))
        else:
            value_words = (next(remaining, ""),) if word in _HOST_OPTIONS_WITH_A_WORD else ()
            yield Option(word, None, (word, *value_words), known=False)


@dataclass(frozen=True)
class Call:
    folder: str
    tool: Tool
    words: tuple[str, ...]  # with those from files of options and from nvcc's variables
    environment: Mapping[str, str]  # the variables that change what a compiler does

    @functools.cached_property
    def line(self) -> CommandLine:
        return commandline.parse(self.words) if self.tool is Tool.NVCC else CommandLine(host_options(self.words))

    def locate(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder, path.strip('"')))

    @functools.cached_property
    def _operands(self) -> list[str]:
        if self.tool is Tool.ARCHIVER:
            named = [word for word in self.words[1:] if not word.startswith("-")]
            return named if self.words and re.fullmatch(r"-?[A-Za-z]*[qr][A-Za-z]*", self.words[0]) else []
        return [str(option) for option in self.line if not option.name.startswith("-") or option.name == "-"]

    @property
    def inputs(self) -> list[str]:
        return self._operands[1:] if self.tool is Tool.ARCHIVER else self._operands

    @property
    def is_question(self) -> bool:
        return not self.inputs or self.line.has(*_QUESTIONS, *LISTS_DEPENDENCIES)

    @property
    def stage(self) -> str | None:
        """The suffix of what it compiles each source to; None if it links or archives."""
        is_compiler = self.tool is not Tool.ARCHIVER
        return next((suffix for name, suffix in _STAGES.items() if is_compiler and self.line.has(name)), None)

    def output_of(self, source: str) -> str:
        if self.tool is Tool.ARCHIVER:
            return self._operands[0]
        if named := self.line.items("--output-file"):
            return named[-1]
        if self.stage:
            folder = self.line.last("--output-directory") or ""
            return os.path.join(folder, os.path.splitext(os.path.basename(source))[0] + self.stage)
        return "a_dlink.o" if self.line.has("--device-link") else "a.out"

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys(map(self.output_of, self.inputs)))

    def depfile_of(self, output: str) -> str | None:
        by_default = os.path.splitext(output)[0] + ".d" if self.line.has(*WRITES_A_DEPFILE) else None
        return self.line.last("--dependency-output") or by_default


def of(folder: str, words: Sequence[str], environment: Mapping[str, str]) -> Call | None:
    """Parses a command, or returns None for another program.

    Files of options are read now, since a build may delete them.
    """
    if (tool := tool_of(words)) is None:
        return None

    def read(name: str) -> str | None:
        try:
            return os.fsdecode(files.read_file(os.path.join(folder, name)))
        except OSError:
            return None

    words = _as_nvccs(words)
    start = next(index for index, word in enumerate(words) if not is_launcher(word))
    arguments = tuple(words[start + 1 :])
    if tool is Tool.NVCC:
        arguments = commandline.expanded(variables.as_nvcc_sees(arguments, environment).words, read)
    else:
        texts = ((word, read(word[1:]) if word.startswith("@") else None) for word in arguments)
        arguments = tuple(
            one for word, text in texts for one in ([word] if text is None else commandline.split(text) or text.split())
        )
    return Call(
        folder, tool, arguments, {name: environment[name] for name in variables.VARIABLES if environment.get(name)}
    )
