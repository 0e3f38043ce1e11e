"""Parses an nvcc command into a job, if the command is a single compile whose every effect is known."""

from __future__ import annotations

import os
from typing import NamedTuple

from kbuild.compiling import environment
from kbuild.compiling.engines.launched import is_a_stream
from kbuild.compiling.job import Emit, Job, NvccCall
from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine, Option
from kbuild.cuda.options import OUTPUT_SUFFIXES, WRITES_A_DEPFILE, Role, with_role
from kbuild.launcher.call import Bypass, Call
from kbuild.nvcc.toolkits import variables
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system import files
from kbuild.system.limits import usable_cores

_SUFFIXES = {name: suffix for name, suffix in OUTPUT_SUFFIXES.items() if suffix in (".o", ".cubin", ".ptx", ".fatbin")}
_DEPFILE_OPTIONS = with_role(Role.DEPFILE)
# The launcher carries these options out itself, so they are not passed on to the steps.
_TAKEN_OVER = (*_DEPFILE_OPTIONS, "--output-file", "--threads", "--jobserver")
_TAKEN_OVER_WITHOUT_A_PATH = (*WRITES_A_DEPFILE, "--generate-dependency-targets", "--threads", "--jobserver")
# These options only shape the steps' commands, or do nothing in a compile.
_KNOWN_OPTIONS = with_role(Role.LINK, Role.LANGUAGE, Role.TARGET, Role.PREPROCESSOR, Role.FORWARDED)
_KNOWN_OPTIONS |= with_role(Role.DEVICE, Role.NVCC_ONLY, Role.HOST)
_COMPRESSION = ("-compress", "--compress")


class Request(NamedTuple):
    """Holds the job that a command asks for, and the files that the command names."""

    job: Job
    outputs: list[str]  # the output, and the depfile if there is one
    option_files: dict[str, str]  # the digest of each options file that was read


def _is_an_input(option: Option) -> bool:
    return not option.name.startswith("-")


def _refuse_if_unknown(flags: CommandLine) -> None:
    """Raises Bypass for an option whose effects are not known, or for a further input."""
    for option in flags:
        if option.name not in _KNOWN_OPTIONS:
            if _is_an_input(option):
                raise Bypass("an input that is not named directly")
            if not flags.forwards(option):
                raise Bypass(f"the option {option.name}")
        if option.name == "-Xfatbin" and not all(word.startswith(_COMPRESSION) for word in option.forwarded):
            raise Bypass("the option -Xfatbin")


def _exactly_one(options: list[Option], description: str) -> Option:
    if len(options) != 1:
        raise Bypass(f"more than one {description}" if options else f"no {description}")
    return options[0]


def _thread_count(line: CommandLine) -> int:
    """Returns the value of --threads, where 0 stands for every core."""
    value = line.last("--threads") or "1"
    if not value.isdecimal():
        raise Bypass("the option --threads")
    return int(value) or usable_cores()


def _refuse_odd_files(source: str, other_inputs: list[str], outputs: list[str]) -> None:
    """Raises Bypass if an input cannot be read twice, or if an output would overwrite the source or another output."""
    if is_a_stream(source) or any(is_a_stream(path) for path in other_inputs if not os.path.isdir(path)):
        raise Bypass("it reads a pipe or its standard input")
    paths = [source, *outputs]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise Bypass("an output has the name of the source or of another output")


def _expand_option_files(words: tuple[str, ...]) -> tuple[CommandLine, dict[str, str]]:
    """Returns the flags with each options file replaced by its content, and the digests of those files."""
    digests: dict[str, str] = {}

    def read(name: str) -> str | None:
        if not os.path.isfile(name):
            return None
        content = files.read_file(name)
        digests[name] = files.digest(content)
        return os.fsdecode(content)

    flags = commandline.parse(commandline.expanded(words, read, as_nvcc=True))
    return flags, digests


def _parse_depfile_options(line: CommandLine, source_stem: str) -> tuple[str | None, tuple[str, ...]]:
    """Returns the depfile's path and the options that shape its content, or None and no options. Raises Bypass."""
    options = tuple(short_name for name, short_name in WRITES_A_DEPFILE.items() if line.has(name))
    if len(options) != 1:
        if line.has(*_DEPFILE_OPTIONS):
            raise Bypass("the options of the depfile do not go together")
        return None, options
    named_output = line.last("--output-file")
    output_stem = os.path.splitext(named_output)[0] if named_output else source_stem
    path = line.last("--dependency-output") or f"{output_stem}.d"
    target = line.last("--dependency-target-name") or named_output or f"{source_stem}.o"
    options += ("-MT", target)
    if line.has("--generate-dependency-targets"):
        options += ("-MP",)
    return path, options


def parse_request(call: Call) -> Request:
    """Turns the call into a job. Raises Bypass unless it is a single compile whose every effect is known."""
    line = commandline.parse(call.arguments)
    if not line.has(*_SUFFIXES):
        raise Bypass("it is a link, or no compile")
    modes = {option.name: option for option in line if option.name in _SUFFIXES}
    mode = _exactly_one(list(modes.values()), "kind of output")
    source = _exactly_one([option for option in line if _is_an_input(option)], "source")
    if reason := variables.unaccountable_reason(call.environment):
        raise Bypass(reason)
    # nvcc warns of a repeated option, but it never sees the options that the launcher takes over.
    taken_over_names = [option.name for option in line if option.name in _TAKEN_OVER]
    if len(taken_over_names) > len(set(taken_over_names)):
        raise Bypass("an option is repeated")

    dropped_names = (mode.name, *_TAKEN_OVER)
    words = CommandLine(option for option in line if option != source and option.name not in dropped_names).words
    flags, option_files = _expand_option_files(words)
    _refuse_if_unknown(environment.as_nvcc_sees(flags.words, call.environment))
    if line.has("--jobserver") and flags.has("--split-compile"):
        raise Bypass("the option --jobserver, with --split-compile")

    source_stem = os.path.splitext(os.path.basename(str(source)))[0]
    output = line.last("--output-file") or source_stem + _SUFFIXES[mode.name]
    output_options = [option for option in line if option.name in ("--output-file", "--dependency-output")]
    if output == "-" or not all(option.value for option in output_options):
        raise Bypass("an output is not a plain file")
    depfile, depfile_options = _parse_depfile_options(line, source_stem)
    outputs = [output, depfile] if depfile else [output]
    _refuse_odd_files(str(source), [*option_files, *flags.named_files], outputs)

    taken_over_words: list[str] = []
    for option in line:
        if option.name in _TAKEN_OVER_WITHOUT_A_PATH:
            taken_over_words += option.words
    nvcc_call = NvccCall(
        nvcc=call.nvcc,
        mode=str(mode),
        words=words,
        taken_over=tuple(taken_over_words),
        option_files=tuple(option_files.items()),
        output=output,
        suffix=_SUFFIXES[mode.name],
        listing=depfile_options,
        threads=_thread_count(line),
        uses_jobserver=line.has("--jobserver"),
    )
    job = Job(Engine.NVCC, Emit.COMMAND, call.cwd, str(source), flags.words, call=nvcc_call)
    return Request(job, outputs, option_files)
