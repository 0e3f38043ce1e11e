"""Takes an nvcc command apart, if it is one compile whose every effect is known."""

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
_OF_THE_DEPFILE = with_role(Role.DEPFILE)
# What these ask for is done here, and not by the steps.
_TAKEN_OVER = (*_OF_THE_DEPFILE, "--output-file", "--threads", "--jobserver")
_WITHOUT_A_PATH = (*WRITES_A_DEPFILE, "--generate-dependency-targets", "--threads", "--jobserver")
# These only shape the steps' commands, or do nothing in a compile.
_KNOWN = with_role(Role.LINK, Role.LANGUAGE, Role.TARGET, Role.PREPROCESSOR, Role.FORWARDED)
_KNOWN |= with_role(Role.DEVICE, Role.NVCC_ONLY, Role.HOST)
_COMPRESSION = ("-compress", "--compress")


class Request(NamedTuple):
    job: Job
    outputs: list[str]  # the output, and the depfile if there is one
    option_files: dict[str, str]  # with their digests


def _is_an_input(option: Option) -> bool:
    return not option.name.startswith("-")


def _refuse_if_unknown(flags: CommandLine) -> None:
    for option in flags:
        if option.name not in _KNOWN and (_is_an_input(option) or not flags.forwards(option)):
            raise Bypass("an input that is not named directly" if _is_an_input(option) else f"the option {option.name}")
        if option.name == "-Xfatbin" and not all(word.startswith(_COMPRESSION) for word in option.forwarded):
            raise Bypass("the option -Xfatbin")


def _only(options: list[Option], what: str) -> Option:
    if len(options) != 1:
        raise Bypass(f"more than one {what}" if options else f"no {what}")
    return options[0]


def _threads(line: CommandLine) -> int:
    if not (given := line.last("--threads") or "1").isdecimal():
        raise Bypass("the option --threads")
    return int(given) or usable_cores()


def _refuse_odd_files(source: str, named: list[str], outputs: list[str]) -> None:
    if is_a_stream(source) or any(is_a_stream(path) for path in named if not os.path.isdir(path)):
        raise Bypass("it reads a pipe or its standard input")
    if len({os.path.realpath(path) for path in (source, *outputs)}) <= len(outputs):
        raise Bypass("an output has the name of the source or of another output")


def of(call: Call) -> Request:
    """Raises Bypass."""
    line, digests = commandline.parse(call.arguments), dict[str, str]()
    if not line.has(*_SUFFIXES):
        raise Bypass("it is a link, or no compile")
    mode = _only(list({one.name: one for one in line if one.name in _SUFFIXES}.values()), "kind of output")
    source = _only([option for option in line if _is_an_input(option)], "source")
    if reason := variables.unaccountable(call.environment):
        raise Bypass(reason)
    # nvcc warns of a repeated option, and would not see these.
    if len(names := [option.name for option in line if option.name in _TAKEN_OVER]) > len(set(names)):
        raise Bypass("an option is repeated")
    words = CommandLine(one for one in line if one != source and one.name not in (mode.name, *_TAKEN_OVER)).words

    def read(name: str) -> str | None:
        if not os.path.isfile(name):
            return None
        digests[name] = files.digest(content := files.read_file(name))
        return os.fsdecode(content)

    flags = commandline.parse(commandline.expanded(words, read, as_nvcc=True))
    _refuse_if_unknown(environment.as_nvcc_sees(flags.words, call.environment))
    if line.has("--jobserver") and flags.has("--split-compile"):
        raise Bypass("the option --jobserver, with --split-compile")
    stem = os.path.splitext(os.path.basename(str(source)))[0]
    named = line.last("--output-file")
    output = named or stem + _SUFFIXES[mode.name]
    if output == "-" or any(not one.value for one in line if one.name in ("--output-file", "--dependency-output")):
        raise Bypass("an output is not a plain file")
    depfile, listing = None, tuple(short for name, short in WRITES_A_DEPFILE.items() if line.has(name))
    if len(listing) == 1:
        depfile = line.last("--dependency-output") or f"{os.path.splitext(named)[0] if named else stem}.d"
        listing += ("-MT", line.last("--dependency-target-name") or named or f"{stem}.o")
        listing += ("-MP",) * line.has("--generate-dependency-targets")
    elif line.has(*_OF_THE_DEPFILE):
        raise Bypass("the options of the depfile do not go together")
    outputs = [output, depfile] if depfile else [output]
    _refuse_odd_files(str(source), [*digests, *flags.named_files], outputs)
    taken_over = tuple(word for option in line if option.name in _WITHOUT_A_PATH for word in option.words)
    asked = NvccCall(
        nvcc=call.nvcc,
        mode=str(mode),
        words=words,
        taken_over=taken_over,
        option_files=tuple(digests.items()),
        output=output,
        suffix=_SUFFIXES[mode.name],
        listing=listing,
        threads=_threads(line),
        uses_jobserver=line.has("--jobserver"),
    )
    return Request(Job(Engine.NVCC, Emit.COMMAND, call.cwd, str(source), flags.words, call=asked), outputs, digests)
