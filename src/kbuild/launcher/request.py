"""Parses an nvcc command into a job, if the command is a single compile whose every effect is known."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from kbuild.compiling.engines.launched import is_a_stream
from kbuild.compiling.environment import as_nvcc_sees
from kbuild.compiling.job import Emit, Job, NvccCall
from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine, Option
from kbuild.cuda.options import LISTS_DEPENDENCIES, OUTPUT_SUFFIXES, WRITES_A_DEPFILE, Role, with_role
from kbuild.launcher import cached_options, paths
from kbuild.launcher.cached_options import MODES, TAKEN_OVER
from kbuild.launcher.call import Bypass, Call
from kbuild.launcher.delivery import STDOUT, Destination
from kbuild.nvcc import dryrun
from kbuild.nvcc.toolkits import variables
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system import files, processes
from kbuild.system.limits import usable_cores

_PARALLEL = with_role(Role.PARALLEL)
# nvcc is asked whether it accepts these. The other options that the launcher takes over have been in every release.
_CHECKED_BY_NVCC = (*WRITES_A_DEPFILE, *_PARALLEL, "--generate-dependency-targets")
_PATH_OPTIONS = ("--output-file", "--dependency-output", "--output-directory", "--keep-dir")


class Request(NamedTuple):
    """Holds the job that a command asks for, and the files that the command names."""

    job: Job
    destination: Destination
    environment: Mapping[str, str]  # without the options that the launcher takes over
    option_files: dict[str, str]  # the digest of each options file that was read
    respells_an_options_file: bool  # the job depends on the working directory through a path in such a file


def _exactly_one(options: list[Option], description: str) -> Option:
    if len(options) != 1:
        raise Bypass(f"more than one {description}" if options else f"no {description}")
    return options[0]


def _mode(line: CommandLine) -> Option:
    """Returns the option that says what to make. -c beside -dc or -dw adds nothing."""
    modes = {option.name: option for option in line if option.name in MODES}
    if not modes:
        raise Bypass("it is a link, or no compile")
    if modes.keys() & {"--device-c", "--device-w"}:
        modes.pop("--compile", None)
    return _exactly_one(list(modes.values()), "kind of output")


def _with_parallel_options_inline(call: Call) -> tuple[tuple[str, ...], dict[str, str]]:
    """Moves --threads and --jobserver from nvcc's variables to the command. Returns its words and its environment."""
    environment = dict(call.environment)
    moved: dict[str, tuple[str, ...]] = {}
    for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        line = commandline.parse(tuple(environment.get(name, "").split()))
        moved[name] = CommandLine(option for option in line if option.name in _PARALLEL).words
        if moved[name]:
            words = list(line.without(*_PARALLEL).words)
            # Splitting at blanks is exact only if no quote joins two words.
            if " ".join(line.words) != environment[name].strip() and any(mark in environment[name] for mark in "\"'"):
                raise Bypass(f"{name} cannot be taken apart")
            environment[name] = " ".join(words)
    return (*moved["NVCC_PREPEND_FLAGS"], *call.arguments, *moved["NVCC_APPEND_FLAGS"]), environment


def _thread_count(line: CommandLine) -> int | None:
    """Returns the value of --threads, where 0 stands for every core."""
    value = line.last("--threads")
    if value is None:
        return None
    if not value.isdecimal():
        raise Bypass("--threads is not a number")
    return int(value) or usable_cores()


def _refuse_odd_files(source: str, other_inputs: list[str], destination: Destination) -> None:
    """Raises Bypass if an input cannot be read twice, or if an output would overwrite the source or another output."""
    if is_a_stream(source) or any(is_a_stream(path) for path in other_inputs if not os.path.isdir(path)):
        raise Bypass("it reads a pipe or its standard input")
    named = [path for path in (source, destination.output, destination.depfile) if path]
    if len(set(map(os.path.realpath, named))) < len(named):
        raise Bypass("an output has the name of the source or of another output")
    if destination.keep_prefix and not os.path.isdir(destination.keep_prefix):
        raise Bypass("the folder for --keep does not exist")


def _expand_option_files(words: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, bytes]]:
    """Returns the words with each options file replaced by its content, and the contents of those files."""
    contents: dict[str, bytes] = {}

    def read(name: str) -> str | None:
        if not os.path.isfile(name):
            return None
        contents[name] = files.read_file(name)
        return os.fsdecode(contents[name])

    return commandline.expanded(words, read, as_nvcc=True), contents


def _destination(line: CommandLine, mode: Option, source: str) -> Destination:
    """Works out where nvcc would write each file. Raises Bypass."""
    if not all(option.value and option.value != STDOUT for option in line if option.name in _PATH_OPTIONS):
        raise Bypass("an output is not a plain file")
    only_lists = mode.name in LISTS_DEPENDENCIES
    depfile_modes = [name for name in WRITES_A_DEPFILE if line.has(name)]
    if len(depfile_modes) + only_lists != 1 and line.has(*with_role(Role.DEPFILE)):
        raise Bypass("the options of the depfile do not go together")
    output_dir = line.last("--output-directory")
    if output_dir and not os.path.isdir(output_dir):
        raise Bypass("the output directory does not exist")
    prefix = f"{output_dir}/" if output_dir else ""
    stem = os.path.splitext(os.path.basename(source))[0]
    named_output = line.last("--output-file") or ""
    named_depfile = line.last("--dependency-output")
    if only_lists:
        output = ""
        depfile = named_output or named_depfile or STDOUT
        default_target = f"{stem}.o"
    else:
        output = named_output or prefix + stem + OUTPUT_SUFFIXES[mode.name]
        depfile = named_depfile or f"{os.path.splitext(output)[0]}.d"
        default_target = named_output or f"{stem}.o"
    keep_dir = line.last("--keep-dir")
    keep_prefix = f"{keep_dir}/" if keep_dir else ""
    return Destination(
        output=output,
        depfile=depfile if only_lists or depfile_modes else "",
        depfile_target=prefix + (line.last("--dependency-target-name") or default_target),
        has_phony_targets=line.has("--generate-dependency-targets"),
        keep_prefix=keep_prefix if line.has("--keep", "--save-temps") else None,
    )


def _notices_of_repeats(call: Call, line: CommandLine) -> str | None:
    """Returns nvcc's own warnings if it may have one about a repeated option that the steps do not see, else None."""
    names = [option.name for option in line if option.name in TAKEN_OVER]
    if len(names) == len(set(names)):
        return None
    dry_run = processes.run_quick_command([call.nvcc, *call.arguments, "--dryrun"], call.cwd, call.environment)
    if dry_run.status:
        raise Bypass("nvcc rejects a repeated option")
    return os.fsdecode(dryrun.parse(dry_run.stderr, is_strict=False).notices)


def parse_request(call: Call) -> Request:
    """Turns the call into a job. Raises Bypass unless it is a single compile whose every effect is known."""
    base_dir = paths.base_dir(call.environment)
    arguments, environment = _with_parallel_options_inline(call)
    line = commandline.parse(paths.made_relative(arguments, base_dir, call.cwd))
    cached_options.refuse_what_is_not_cached(line)
    mode = _mode(line)
    source = _exactly_one([option for option in line if not option.name.startswith("-")], "source")
    if reason := variables.unaccountable_reason(environment):
        raise Bypass(reason)

    words = CommandLine(option for option in line if option != source).without(*MODES, *TAKEN_OVER).words
    expanded_words, option_files = _expand_option_files(words)
    flags = paths.made_relative(expanded_words, base_dir, call.cwd)
    if flags != expanded_words:
        words = flags
    effective_flags = as_nvcc_sees(flags, environment)
    cached_options.refuse_if_unknown(effective_flags)
    if line.has("--jobserver") and effective_flags.has("--split-compile", "--split-compile-extended"):
        raise Bypass("--jobserver lets --split-compile take slots")
    destination = _destination(line, mode, str(source))
    _refuse_odd_files(str(source), [*option_files, *commandline.parse(flags).named_files], destination)

    (job_source, *job_flags), respelled = paths.for_any_build_folder((str(source), *flags), call.cwd)
    # nvcc may read an options file otherwise than the same words on its command line.
    cwd = os.fsencode(os.path.join(call.cwd, ""))
    file_texts = [os.fsdecode(content.replace(cwd, b"<cwd>/")) for content in option_files.values() if words != flags]
    depfile_mode = next((str(option) for option in line if option.name in WRITES_A_DEPFILE), "")
    option_digests = {name: files.digest(content) for name, content in option_files.items()}
    nvcc_call = NvccCall(
        nvcc=call.nvcc,
        mode=str(mode),
        source=str(source),
        words=words,
        taken_over=CommandLine(option for option in line if option.name in _CHECKED_BY_NVCC).words,
        option_files=tuple(option_digests.items()),
        spelling=json.dumps([respelled, file_texts, bool(base_dir)]),
        output=destination.output,
        suffix=OUTPUT_SUFFIXES.get(mode.name, ""),
        depfile_mode=depfile_mode,
        omits_system_headers=any("nonsystem" in option.name for option in line),
        keep_prefix=destination.keep_prefix,
        notices=_notices_of_repeats(call, line),
        is_spelled_from_cwd=bool(respelled),
        has_base_dir=bool(base_dir),
        threads=_thread_count(line),
        uses_jobserver=line.has("--jobserver"),
    )
    job = Job(Engine.NVCC, Emit.COMMAND, call.cwd, job_source, tuple(job_flags), call=nvcc_call)
    respells_a_file = bool(option_files) and bool(base_dir or any(cwd[:-1] in text for text in option_files.values()))
    return Request(job, destination, environment, option_digests, respells_a_file)
