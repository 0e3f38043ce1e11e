"""Parses a *call*: one run of a compiler, a linker or an archiver by a project's own build."""

from __future__ import annotations

import enum
import functools
import ntpath
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kbuild.compiling import environment as variables
from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine, Option
from kbuild.cuda.options import LISTS_DEPENDENCIES, OUTPUT_SUFFIXES, WRITES_A_DEPFILE, Role, with_role
from kbuild.system import files

CUDA_SUFFIXES = (".cu", ".ptx")
SOURCE_SUFFIXES = (*CUDA_SUFFIXES, *commandline.HOST_SUFFIXES)
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc", "buildcache")
_KBUILD_LAUNCHER = "kbuild-nvcc"
# With one of these, the compiler builds nothing that a link could take.
_QUERY_OPTIONS = (*with_role(Role.QUESTION), "--run", "--preprocess", "-###", "-fsyntax-only")
# The options that stop a compile at some stage, each with the suffix of that stage's output.
_STAGE_SUFFIXES = {**OUTPUT_SUFFIXES, "-S": ".s"}
# The host compiler's options that nvcc has too, each with nvcc's name for it. The flags take no value.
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
# The next word is the value of one of these, and so is not an input.
_OTHER_HOST_OPTIONS_WITH_VALUE = (
    *("-Xlinker", "-Xassembler", "-Xpreprocessor", "-Xclang", "-mllvm", "-isysroot", "--sysroot", "-target", "--param"),
    *("-T", "-u", "-z", "-e", "-m", "-B", "-soname", "-rpath", "-plugin", "-dynamic-linker"),
)


class Tool(enum.Enum):
    """Names the kinds of program that a build calls. Each value is a pattern for the program's name."""

    NVCC = r"nvcc"
    HOST = r"(?:.*-)?(?:cc|c\+\+|gcc|g\+\+|clang|clang\+\+|icx|icpx|nvc|nvc\+\+|ld(?:\.\w+)?)(?:-[\d.]+)?"
    ARCHIVER = r"(?:.*-)?ar(?:-\d+)?"


def _program_name(path: str) -> str:
    return ntpath.basename(path).lower().removesuffix(".exe")


def is_launcher(path: str) -> bool:
    return _program_name(path) in _LAUNCHERS


def _without_kbuild_launcher(words: Sequence[str]) -> Sequence[str]:
    """Rewrites a `kbuild-nvcc` command as the nvcc command that it stands for. Returns any other command as it is.

    That launcher is a Python script, and need not name the compiler. On a cache hit it starts none that we could see.
    """
    names = list(map(_program_name, words[:3]))
    start = 1 if names and "python" in names[0] else 0
    if names[start : start + 1] != [_KBUILD_LAUNCHER]:
        return words
    arguments = words[start + 1 :]
    names_the_compiler = names[start + 1 : start + 2] == ["nvcc"]
    return arguments if names_the_compiler else ["nvcc", *arguments]


def tool_of(words: Sequence[str]) -> Tool | None:
    """Returns the tool that a command starts, directly or through a launcher such as ccache."""
    name = next((_program_name(word) for word in _without_kbuild_launcher(words) if not is_launcher(word)), "")
    return next((tool for tool in Tool if re.fullmatch(tool.value, name)), None)


def host_options(words: Sequence[str]) -> Iterator[Option]:
    """Parses a host compiler's arguments. The options that nvcc has too get its names and spelling, and are `known`."""
    remaining = iter(words)
    for word in remaining:
        if word in _HOST_FLAGS:
            yield Option(_HOST_FLAGS[word], None, (word,))
        elif prefix := next(filter(word.startswith, _HOST_OPTIONS), None):
            value = word[len(prefix) :] or next(remaining, "")
            value = value.replace(",", "\\,")
            yield Option(_HOST_OPTIONS[prefix], value, (prefix + value,))
        elif word in _OTHER_HOST_OPTIONS_WITH_VALUE:
            yield Option(word, None, (word, next(remaining, "")), known=False)
        else:
            yield Option(word, None, (word,), known=False)


@dataclass(frozen=True)
class Call:
    """Holds one run of a tool, and works out its inputs and outputs."""

    folder: str
    tool: Tool
    words: tuple[str, ...]  # the arguments, with those from option files and from nvcc's variables
    environment: Mapping[str, str]  # the variables that change what a compiler does

    @functools.cached_property
    def line(self) -> CommandLine:
        return commandline.parse(self.words) if self.tool is Tool.NVCC else CommandLine(host_options(self.words))

    def locate(self, path: str) -> str:
        """Returns the absolute form of a path on the command line."""
        return os.path.normpath(os.path.join(self.folder, path.strip('"')))

    @functools.cached_property
    def _operands(self) -> list[str]:
        """Lists the arguments that are not options. An archiver's count only if it adds members (`q` or `r`)."""
        if self.tool is not Tool.ARCHIVER:
            return [str(option) for option in self.line if not option.name.startswith("-") or option.name == "-"]
        if self.words and re.fullmatch(r"-?[A-Za-z]*[qr][A-Za-z]*", self.words[0]):
            return [word for word in self.words[1:] if not word.startswith("-")]
        return []

    @property
    def inputs(self) -> list[str]:
        return self._operands[1:] if self.tool is Tool.ARCHIVER else self._operands

    @property
    def is_query(self) -> bool:
        """Tells whether the call only asks for something, such as a version or a list of dependencies."""
        return not self.inputs or self.line.has(*_QUERY_OPTIONS, *LISTS_DEPENDENCIES)

    @property
    def compiled_suffix(self) -> str | None:
        """Returns the suffix of the file that each source is compiled to, or None if the call links or archives."""
        if self.tool is Tool.ARCHIVER:
            return None
        return next((suffix for name, suffix in _STAGE_SUFFIXES.items() if self.line.has(name)), None)

    def output_of(self, source: str) -> str:
        """Returns the file that the call makes from one of its inputs."""
        if self.tool is Tool.ARCHIVER:
            return self._operands[0]
        if named_outputs := self.line.items("--output-file"):
            return named_outputs[-1]
        if self.compiled_suffix:
            folder = self.line.last("--output-directory") or ""
            return os.path.join(folder, os.path.splitext(os.path.basename(source))[0] + self.compiled_suffix)
        return "a_dlink.o" if self.line.has("--device-link") else "a.out"

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys(map(self.output_of, self.inputs)))

    def depfile_of(self, output: str) -> str | None:
        """Returns the depfile that the call writes with an output, if any."""
        default = os.path.splitext(output)[0] + ".d" if self.line.has(*WRITES_A_DEPFILE) else None
        return self.line.last("--dependency-output") or default


def _expand_response_files(words: Sequence[str], read: Callable[[str], str | None]) -> tuple[str, ...]:
    """Replaces each `@FILE` with the file's words. One that cannot be read stays as it is."""
    expanded: list[str] = []
    for word in words:
        text = read(word[1:]) if word.startswith("@") else None
        if text is None:
            expanded.append(word)
        else:
            expanded += commandline.split(text) or text.split()
    return tuple(expanded)


def parse_call(folder: str, words: Sequence[str], environment: Mapping[str, str]) -> Call | None:
    """Parses a command, or returns None if its program is no compiler, linker or archiver.

    Option files are read at once, since a build may delete them.
    """
    if (tool := tool_of(words)) is None:
        return None

    def read(name: str) -> str | None:
        try:
            return os.fsdecode(files.read_file(os.path.join(folder, name)))
        except OSError:
            return None

    words = _without_kbuild_launcher(words)
    tool_index = next(index for index, word in enumerate(words) if not is_launcher(word))
    arguments = tuple(words[tool_index + 1 :])
    if tool is Tool.NVCC:
        arguments = commandline.expanded(variables.as_nvcc_sees(arguments, environment).words, read)
    else:
        arguments = _expand_response_files(arguments, read)
    compiler_variables = {name: environment[name] for name in variables.VARIABLES if environment.get(name)}
    return Call(folder, tool, arguments, compiler_variables)
