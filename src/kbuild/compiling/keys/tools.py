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
from kbuild.compiling.environment import effective_line
from kbuild.compiling.job import Job
from kbuild.nvcc import dryrun, toolset
from kbuild.nvcc.dryrun import NotUnderstood, Script, StepKind
from kbuild.nvcc.toolkits import host_driver, programs, variables
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system import files, scratch

NVCC_PLACE = "<nvcc>"
# These options choose no program and no folder. Without them, most jobs of a project can share one probe.
_PER_SOURCE_OPTIONS = ("--define-macro", "--undefine-macro", "--x", "--cubin", "--ptx", "--fatbin", "--compile")
_PROFILE_VARIABLE = re.compile(r"\$\((\w+)\)|^\s*([\w-]+)\s*[+?=]", re.M)
_LANGUAGES = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++"}


class Tools(NamedTuple):
    """Describes the programs that a job would run, and where they would look for headers."""

    identity: str = ""  # a digest of the programs, their libraries and their settings, wherever the toolkit lies
    home: str = ""  # the toolkit's folder, as nvcc spells it, unless that is a relative path
    folders: Sequence[str] | None = ()  # as `SearchPath` has them; None if the compiler did not say
    forced: Sequence[str] = ()
    is_wrapped: bool = False  # nvcc is behind a wrapper
    gap: str = ""  # why no stored result from these tools can be trusted
    evidence: Evidence = Evidence()  # what the fields above depend on; it must stay the last field


class _Probe(NamedTuple):
    """Holds a compiler command with no source, which is run to find out what the compiler would do."""

    command: list[str]  # the compiler and its options
    language: str
    root: str
    environment: Mapping[str, str]


def language_of(job: Job) -> str:
    """Returns the language of the job's source, as the `-x` option spells it."""
    by_suffix = _LANGUAGES.get(os.path.splitext(job.source)[1])
    if job.engine is Engine.HOST:
        return by_suffix or "c++"
    return job.line.last("--x") or by_suffix or "cu"


def _digest(*parts: object) -> str:
    return files.digest(json.dumps(parts).encode())


def _wrapper_gap(name: str) -> str:
    return f"{os.path.basename(name)} is a wrapper, which may read anything"


def _dry_run(probe: _Probe, folder: str, *extra_flags: str) -> str:
    """Runs `nvcc --dryrun` on an empty source, and returns what it printed."""
    words = [*probe.command, *extra_flags, "--dryrun", "--keep", "--keep-dir", folder, "-x", probe.language, os.devnull]
    return evidence.ask(
        [*words, "-o", f"{folder}/output"], probe.root, variables.without_unaccountable(probe.environment)
    )


def _wrapped_environment(probe: _Probe, folder: str) -> dict[str, str] | None:
    """Returns the environment that a wrapper gives nvcc, or None if it cannot be captured.

    Even a dry run starts the host compiler, so a fake host compiler can write its environment to a file.
    """
    fake_compiler = Path(folder, "gcc")
    dump = Path(folder, "environment")
    fake_compiler.write_text(f"#!/bin/sh\n/usr/bin/env -0 > {shlex.quote(str(dump))}\nexit 1\n")
    fake_compiler.chmod(0o700)
    _dry_run(probe, folder, "-ccbin", str(fake_compiler))
    if not dump.exists():
        return None
    pairs = (os.fsdecode(pair).partition("=") for pair in dump.read_bytes().split(b"\0") if pair)
    return {name: value.replace(folder + os.pathsep, "") for name, _, value in pairs}


def _profile_evidence(script: Script, probe: _Probe) -> Evidence:
    """Records nvcc's profile, the variables that the profile names, and a missing `targets` folder in the toolkit."""
    nvcc_folder = script.variables.get("_HERE_", "")
    site = Site(probe.root)
    profile = evidence.observe([f"{nvcc_folder}/nvcc.profile"], site)
    text = "".join(os.fsdecode(files.read_file(site.locate(path))) for path in profile.files)
    names = {used or assigned for used, assigned in _PROFILE_VARIABLE.findall(text)}
    absent = list(profile.absent)
    target_folder = f"{nvcc_folder}/../targets/{os.uname().machine}-linux/"
    if not evidence.stops_a_search(site.locate(target_folder)):
        absent.append(target_folder)
    return profile._replace(absent=absent, variables={name: probe.environment.get(name) for name in sorted(names)})


def _host_search_path(script: Script, root: str, environment: Mapping[str, str]) -> host_driver.SearchPath | None:
    """Asks the host compiler where the script's first host step would look for headers."""
    host_steps = script.of_kind(StepKind.PREPROCESS, StepKind.HOST)
    if not host_steps:
        return None
    step = host_steps[0]
    # Drop `-include cuda_runtime.h`. That header is slow to read, and does not depend on the flags.
    pairs = zip(step.words, (*step.words[1:], ""), strict=True)
    words = [word for word, next_word in pairs if "cuda_runtime.h" not in (word, next_word)]
    command = [word for word in words[: words.index(os.devnull)] if word not in ("-E", "-c")]
    return host_driver.search_path(command, step.value("-x") or "c++", root, environment)


def _identify_nvcc(probe: _Probe) -> Tools:
    """Identifies nvcc and every program in its dry run."""
    nvcc = programs.identify(probe.command[0], probe.root, probe.environment)
    with scratch.folder() as folder:
        nvcc_environment = _wrapped_environment(probe, folder) if nvcc.is_wrapper else probe.environment
        dry_run_log = _dry_run(probe, folder).replace(folder, "")
    try:
        script = dryrun.parse(os.fsencode(dry_run_log), is_strict=False)
    except NotUnderstood:
        return Tools(nvcc.identity, folders=None, gap="nvcc lists no steps for its flags")

    if nvcc_environment is None:
        gap = "nvcc is a wrapper that hides its settings"
    else:
        gap = variables.unaccountable_reason(nvcc_environment)
    wrapper_settings = []
    if nvcc.is_wrapper:
        wrapper_settings = [variables.digest_all(probe.environment), variables.digest_all(nvcc_environment or {})]
    step_environment = {**(nvcc_environment or probe.environment), **script.variables}
    tools = toolset.identify(script, probe.root, step_environment)
    wrapped_steps = [step for step, tool in tools.items() if tool.program.is_wrapper]
    if wrapped_steps and not gap:
        gap = _wrapper_gap(wrapped_steps[0].words[0])

    search = _host_search_path(script, probe.root, step_environment)
    home = script.variables.get("_HERE_", "") + "/.."
    # Sort the folders: the commands already fix their order, and the compiler's order depends on which of them exist.
    portable_words = sorted(folder.replace(home, NVCC_PLACE) for folder in search.folders) if search else []
    for step in script.steps:
        portable_words += (word.replace(home, NVCC_PLACE) for word in step.words)
    step_programs = [tool.program for tool in tools.values()]
    evidence_parts = [nvcc.evidence, _profile_evidence(script, probe), *(program.evidence for program in step_programs)]
    return Tools(
        identity=_digest(
            nvcc.identity, [program.identity for program in step_programs], portable_words, wrapper_settings
        ),
        home=home if os.path.isabs(home) else "",
        folders=search.folders if search else None,
        forced=search.forced if search else (),
        is_wrapped=nvcc.is_wrapper,
        gap=gap,
        evidence=evidence.merged(evidence_parts),
    )


def _identify_host(probe: _Probe) -> Tools:
    """Identifies the host compiler, for a job that runs it without nvcc."""
    name, *arguments = probe.command
    driver_command = [name, *host_driver.tool_selecting_options(arguments, "")]
    program = host_driver.identify(driver_command, probe.language, probe.root, probe.environment).program
    search = host_driver.search_path(probe.command, probe.language, probe.root, probe.environment)
    return Tools(
        _digest(program.identity, sorted(search.folders if search else ())),
        folders=search.folders if search else None,
        forced=search.forced if search else (),
        gap=_wrapper_gap(name) if program.is_wrapper else "",
        evidence=program.evidence,
    )


def _nvcc_command(job: Job, compilers: Compilers) -> list[str]:
    """Returns the nvcc command to probe, which is the job's command without its per-source options."""
    line = job.line.without(*_PER_SOURCE_OPTIONS)
    if job.call is None:
        return [str(compilers.toolkit.nvcc), "-c", *line.words, *compilers.host_option(job)]
    mode = job.call.mode if job.call.writes_an_object else "-c"
    return [job.call.nvcc, mode, *line.words, *job.call.taken_over]


def probe_key(job: Job, compilers: Compilers) -> tuple[str, ...]:
    """Returns all that `identify` takes from a job besides its root, so that similar jobs can share an answer."""
    if job.engine is Engine.NVCC:
        return (language_of(job), *_nvcc_command(job, compilers))
    if job.engine is Engine.HOST:
        words = job.line.without("--define-macro", "--undefine-macro").words
        return (language_of(job), compilers.host("g++").program, *words)
    return (job.engine,)


def identify(job: Job, compilers: Compilers, named_digests: Mapping[str, str | None]) -> Tools:
    """Returns the tools that a job would run. The answer is kept on disk for as long as its evidence holds.

    `named_digests` are the digests of the files that the job's flags name.
    """
    environment = compilers.environment
    if job.engine is Engine.NVRTC:
        return Tools(gap=variables.unaccountable_reason(environment))
    if job.engine is Engine.PTXAS:
        ptxas = programs.identify(str(compilers.toolkit.ptxas), job.root, environment)
        gap = _wrapper_gap("ptxas") if ptxas.is_wrapper else variables.unaccountable_reason(environment)
        return Tools(ptxas.identity, gap=gap, evidence=ptxas.evidence)
    language, *command = probe_key(job, compilers)
    probe = _Probe(command, language, job.root, variables.without_unaccountable(environment))
    tools: Tools | None = None

    def run_probe() -> tuple[Any, Evidence | None]:
        """Returns every field but the evidence, and the evidence if the answer may be kept."""
        nonlocal tools
        tools = _identify_nvcc(probe) if job.engine is Engine.NVCC else _identify_host(probe)
        is_volatile = tools.gap or tools.is_wrapped or tools.folders is None or asks_for_the_gpu(job, environment)
        return tools[:-1], None if is_volatile else tools.evidence

    subject = ["tools", language, command, named_digests]
    fields, stored_evidence = programs.cached_facts(subject, job.root, environment, run_probe)
    if tools is None:  # the stored answer was still valid, so no probe ran
        tools = Tools(*fields)._replace(evidence=stored_evidence or Evidence())
    return tools._replace(gap=variables.unaccountable_reason(environment) or tools.gap)


def asks_for_the_gpu(job: Job, environment: Mapping[str, str]) -> bool:
    """Tells whether the target is whichever GPU is in this machine, which no file shows."""
    return effective_line(job, environment).last("--gpu-architecture") == "native"
