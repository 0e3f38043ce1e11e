"""Lists and applies the environment variables that change what a compiler does."""

from __future__ import annotations

import os
from collections.abc import Mapping

from kbuild.compiling.job import Job
from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.nvcc.toolkits.variables import SHAPING, without_unaccountable

_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")
_HOST_VARIABLES = (*_SEARCH_VARIABLES, "GCC_EXEC_PREFIX", "COMPILER_PATH", "SOURCE_DATE_EPOCH", "CCC_OVERRIDE_OPTIONS")
# nvcc.profile extends these rather than sets them.
PROFILE_VARIABLES = (
    "INCLUDES",
    "SYSTEM_INCLUDES",
    "CUDAFE_FLAGS",
    "NVVM_FLAGS",
    "NVOPENCC_FLAGS",
    "PTXAS_FLAGS",
    "OCG_FLAGS",
)
_NVCC_VARIABLES = (
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    *PROFILE_VARIABLES,
)
VARIABLES = (*_NVCC_VARIABLES, *_HOST_VARIABLES, *SHAPING)


def key_variables(engine: Engine, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that go into the key of a job for this engine."""
    names = {Engine.NVCC: VARIABLES, Engine.HOST: (*_HOST_VARIABLES, *SHAPING)}.get(engine, SHAPING)
    return {name: environment[name] for name in names if environment.get(name)}


def without_flags(environment: Mapping[str, str]) -> dict[str, str]:
    """Drops the variables that would make a verdict specific to this machine, but keeps the host compiler choice."""
    dropped = (*_NVCC_VARIABLES, *_SEARCH_VARIABLES, *SHAPING)
    kept = {name: value for name, value in without_unaccountable(environment).items() if name not in dropped}
    host_compiler = as_nvcc_sees((), environment).host_compiler or environment.get("NVCC_CCBIN")
    return {**kept, "NVCC_CCBIN": host_compiler} if host_compiler else kept


def _split(text: str) -> tuple[str, ...]:
    return commandline.split(text) or tuple(text.split())


def as_nvcc_sees(words: tuple[str, ...], environment: Mapping[str, str]) -> CommandLine:
    """Parses the flags together with those that NVCC_PREPEND_FLAGS and NVCC_APPEND_FLAGS add."""
    before = environment.get("NVCC_PREPEND_FLAGS", "")
    after = environment.get("NVCC_APPEND_FLAGS", "")
    if before or after:
        words = (*_split(before), *words, *_split(after))
    return commandline.parse(words)


def effective_line(job: Job, environment: Mapping[str, str]) -> CommandLine:
    """Returns the job's command line, including any flags that the environment adds."""
    return as_nvcc_sees(job.flags, environment) if job.engine is Engine.NVCC else job.line


def include_dirs(job: Job, environment: Mapping[str, str]) -> list[str]:
    """Returns the include folders that the job's flags and the environment add, as they are written."""
    variables = key_variables(job.engine, environment)
    folders = list(effective_line(job, variables).searched_dirs)
    for name in _SEARCH_VARIABLES:
        if name in variables:
            folders += variables[name].split(os.pathsep)
    return folders
