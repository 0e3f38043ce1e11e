"""Asks the compilers what a job would run and where it would look for headers, and keeps evidence of the answer."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kbuild.cache import evidence
from kbuild.cache.evidence import Evidence, Site
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.environment import whole_line
from kbuild.compiling.job import Job
from kbuild.nvcc import dryrun, step_options, toolset
from kbuild.nvcc.dryrun import Kind, NotUnderstood, Script
from kbuild.nvcc.toolkits import host_driver, programs, variables
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system import files, scratch

NVCC_PLACE = "<nvcc>"
# They choose no program and no folder. Without them, most jobs of a project ask the same question.
_PER_SOURCE = ("--define-macro", "--undefine-macro", "--x", "--cubin", "--ptx", "--fatbin", "--compile")
_IN_A_PROFILE = re.compile(r"\$\((\w+)\)|^\s*([\w-]+)\s*[+?=]", re.M)
_LANGUAGES = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++"}


class Tools(NamedTuple):
    """What a job would run."""

    identity: str = ""  # a digest of the programs, their libraries and their settings, wherever the toolkit lies
    home: str = ""  # the toolkit's folder, as nvcc spells it, unless that is a relative path
    folders: Sequence[str] | None = ()  # as `SearchPath` has them; None if the compiler did not say
    forced: Sequence[str] = ()
    is_relocatable: bool = False
    is_wrapped: bool = False  # nvcc is behind a wrapper
    gap: str = ""  # why no stored result of theirs can be trusted
    evidence: Evidence = Evidence()  # of all the above


class _Probe(NamedTuple):
    command: list[str]  # the compiler and its options
    language: str
    root: str
    environment: Mapping[str, str]


def language_of(job: Job) -> str:
    by_suffix = _LANGUAGES.get(os.path.splitext(job.source)[1])
    if job.engine is Engine.HOST:
        return by_suffix or "c++"
    return job.line.last("--x") or by_suffix or "cu"


def _digest(*parts: object) -> str:
    return files.digest(json.dumps(parts).encode())


def _wrapper_gap(name: str) -> str:
    return f"{os.path.basename(name)} is a wrapper, which may read anything"


def _dry_run(probe: _Probe, folder: str, *more: str) -> str:
    words = [*probe.command, *more, "--dryrun", "--keep", "--keep-dir", folder, "-x", probe.language, os.devnull]
    return evidence.ask([*words, "-o", f"{folder}/output"], probe.root, variables.accountable(probe.environment))


def _behind_the_wrapper(probe: _Probe, folder: str) -> dict[str, str] | None:
    """Returns the environment that a wrapper gives nvcc. Even a dry run starts the host compiler, which can tell."""
    stand_in, told = Path(folder, "gcc"), Path(folder, "environment")
    stand_in.write_text(f"#!/bin/sh\n/usr/bin/env -0 > {shlex.quote(str(told))}\nexit 1\n")
    stand_in.chmod(0o700)
    _dry_run(probe, folder, "-ccbin", str(stand_in))
    if not told.exists():
        return None
    pairs = (os.fsdecode(pair).partition("=") for pair in told.read_bytes().split(b"\0") if pair)
    return {name: value.replace(folder + os.pathsep, "") for name, _, value in pairs}


def _profile(steps: Script, probe: _Probe) -> Evidence:
    """nvcc reads its profile, the variables that this names, and whether the toolkit has a folder for the target."""
    here, site = steps.variables.get("_HERE_", ""), Site(probe.root)
    found = evidence.observe([f"{here}/nvcc.profile"], site)
    text = "".join(os.fsdecode(files.read_file(site.locate(path))) for path in found.files)
    names = {used or assigned for used, assigned in _IN_A_PROFILE.findall(text)}
    targets = f"{here}/../targets/{os.uname().machine}-linux/"
    return found._replace(
        absent=[*found.absent, *([] if evidence.is_there(site.locate(targets)) else [targets])],
        variables={name: probe.environment.get(name) for name in sorted(names)},
    )


def _of_nvcc(probe: _Probe) -> Tools:
    nvcc = programs.identify(probe.command[0], probe.root, probe.environment)
    with scratch.folder() as folder:
        environment = _behind_the_wrapper(probe, folder) if nvcc.is_wrapper else probe.environment
        printed = _dry_run(probe, folder).replace(folder, "")
    try:
        steps = dryrun.parse(os.fsencode(printed), is_strict=False)
    except NotUnderstood:
        return Tools(nvcc.identity, folders=None, gap="nvcc lists no steps for its flags")
    gap = "nvcc is a wrapper that hides its settings" if environment is None else variables.unaccountable(environment)
    settings = [variables.digest_all(given or {}) for given in (probe.environment, environment) if nvcc.is_wrapper]
    environment = {**(environment or probe.environment), **steps.variables}
    tools = toolset.identify(steps, probe.root, environment)
    gap = gap or next((_wrapper_gap(step.words[0]) for step in tools if tools[step].program.is_wrapper), "")
    search = None
    for step in steps.of_kind(Kind.PREPROCESS, Kind.HOST)[:1]:
        # The implicit header takes long to read, and is no matter of the flags.
        pairs = zip(step.words, (*step.words[1:], ""), strict=True)
        words = [word for word, after in pairs if "cuda_runtime.h" not in (word, after)]
        command = [word for word in words[: words.index(os.devnull)] if word not in ("-E", "-c")]
        search = host_driver.search_path(command, step.value("-x") or "c++", probe.root, environment)
    home = steps.variables.get("_HERE_", "") + "/.."
    # The order of the folders follows from the commands, and in the compiler's list also from which of them exist.
    portable = sorted(folder.replace(home, NVCC_PLACE) for folder in (search.folders if search else ()))
    portable += (word.replace(home, NVCC_PLACE) for step in steps.steps for word in step.words)
    return Tools(
        _digest(nvcc.identity, [tool.program.identity for tool in tools.values()], portable, settings),
        home if os.path.isabs(home) else "",
        search and search.folders,
        search.forced if search else (),
        any(map(step_options.is_relocatable, steps.steps)),
        nvcc.is_wrapper,
        gap,
        evidence.merged([nvcc.evidence, _profile(steps, probe), *(tool.program.evidence for tool in tools.values())]),
    )


def _of_the_host(probe: _Probe) -> Tools:
    name, *arguments = probe.command
    choosing = [name, *host_driver.choosing_options(arguments, "")]
    program = host_driver.identify(choosing, probe.language, probe.root, probe.environment).program
    search = host_driver.search_path(probe.command, probe.language, probe.root, probe.environment)
    return Tools(
        _digest(program.identity, sorted(search.folders if search else ())),
        folders=search and search.folders,
        forced=search.forced if search else (),
        gap=_wrapper_gap(name) if program.is_wrapper else "",
        evidence=program.evidence,
    )


def _nvcc_command(job: Job, compilers: Compilers) -> list[str]:
    line = job.line.without(*_PER_SOURCE)
    if job.call is None:
        return [str(compilers.toolkit.nvcc), "-c", *line.words, *compilers.host_option(job)]
    mode = job.call.mode if job.call.writes_an_object else "-c"
    return [job.call.nvcc, mode, *line.words, *job.call.taken_over]


def question_of(job: Job, compilers: Compilers) -> tuple[str, ...]:
    """Returns all that `of` takes from a job besides its root, so that like jobs can share an answer."""
    if job.engine is Engine.NVCC:
        return (language_of(job), *_nvcc_command(job, compilers))
    if job.engine is Engine.HOST:
        words = job.line.without("--define-macro", "--undefine-macro").words
        return (language_of(job), compilers.host("g++").program, *words)
    return (job.engine,)


def of(job: Job, compilers: Compilers, named: Mapping[str, str | None]) -> Tools:
    """`named` are the digests of the files that the job's flags name."""
    environment = compilers.environment
    if job.engine is Engine.NVRTC:
        return Tools(gap=variables.unaccountable(environment))
    if job.engine is Engine.PTXAS:
        ptxas = programs.identify(str(compilers.toolkit.ptxas), job.root, environment)
        gap = _wrapper_gap("ptxas") if ptxas.is_wrapper else variables.unaccountable(environment)
        return Tools(ptxas.identity, gap=gap, evidence=ptxas.evidence)
    language, *command = question_of(job, compilers)
    probe = _Probe(command, language, job.root, variables.accountable(environment))
    asked: list[Tools] = []

    def ask() -> tuple[Any, Evidence | None]:
        asked.append(tools := _of_nvcc(probe) if job.engine is Engine.NVCC else _of_the_host(probe))
        is_lasting = not (tools.gap or tools.is_wrapped or tools.folders is None or asks_for_the_gpu(job, environment))
        return tools[:-1], tools.evidence if is_lasting else None

    facts, found = programs.recalled(["tools", language, command, named], job.root, environment, ask)
    tools = asked[0] if asked else Tools(*facts)._replace(evidence=found or Evidence())
    return tools._replace(gap=variables.unaccountable(environment) or tools.gap)


def asks_for_the_gpu(job: Job, environment: Mapping[str, str]) -> bool:
    """Tells whether the target is whichever GPU is in this machine, which no file shows."""
    return whole_line(job, environment).last("--gpu-architecture") == "native"
