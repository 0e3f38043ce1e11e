"""The environment variables that change what a compiler does."""

from __future__ import annotations

import os
from collections.abc import Mapping

from kbuild.compiling.job import Job
from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.nvcc.toolkits.variables import SHAPING, accountable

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


def seen_by(engine: Engine, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that go into the key of a job for this engine."""
    names = {Engine.NVCC: VARIABLES, Engine.HOST: (*_HOST_VARIABLES, *SHAPING)}.get(engine, SHAPING)
    return {name: environment[name] for name in names if environment.get(name)}


def without_flags(environment: Mapping[str, str]) -> dict[str, str]:
    """Drops the variables that would make a verdict this machine's alone. The choice of host compiler stays."""
    dropped = (*_NVCC_VARIABLES, *_SEARCH_VARIABLES, *SHAPING)
    kept = {name: value for name, value in accountable(environment).items() if name not in dropped}
    chosen = as_nvcc_sees((), environment).host_compiler or environment.get("NVCC_CCBIN")
    return {**kept, "NVCC_CCBIN": chosen} if chosen else kept


def _split(text: str) -> tuple[str, ...]:
    return commandline.split(text) or tuple(text.split())


def as_nvcc_sees(words: tuple[str, ...], environment: Mapping[str, str]) -> CommandLine:
    before, after = (environment.get(name) for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
    if before or after:
        words = (*_split(before or ""), *words, *_split(after or ""))
    return commandline.parse(words)


def whole_line(job: Job, environment: Mapping[str, str]) -> CommandLine:
    return as_nvcc_sees(job.flags, environment) if job.engine is Engine.NVCC else job.line


def include_dirs(job: Job, environment: Mapping[str, str]) -> list[str]:
    """The folders that the job's flags and these variables add to the search, as written."""
    own = seen_by(job.engine, environment)
    searched = (part for name in _SEARCH_VARIABLES if name in own for part in own[name].split(os.pathsep))
    return [*whole_line(job, own).searched_dirs, *searched]
