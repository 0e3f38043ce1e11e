"""What a command line means to the preprocessor and to reachability."""

from __future__ import annotations

import enum
import functools
import os
import re
from typing import NamedTuple

from kbuild.cuda import commandline, headers
from kbuild.cuda.commandline import CommandLine, MacroOption
from kbuild.project.dependencies.dependency import Dependency
from kbuild.system.files import joined

_OF_NVRTC = (
    MacroOption("__CUDACC_RTC__", "__CUDACC_RTC__ 1"),
    MacroOption("__NVCC__", None),
    MacroOption("__GNUC__", None),
)
_OF_DEVICE_PASSES = ("__CUDACC__", "__CUDA_ARCH__", "__CUDA_ARCH_SPECIFIC__", "__CUDA_ARCH_FAMILY_SPECIFIC__")
# What a host flag that was not measured may define.
_BY_MACHINE_FLAG = r"__(?:AVX|SS+E|FMA|F16C|BMI|AMX|POPCNT|LZCNT|AES|ARM_)"
_BY_OTHER_FLAG = r"__(?:SANITIZE|OPTIMIZE|FAST_MATH|FINITE_MATH|NO_MATH|SSP|PI[CE]|pi[ce]|CET|cpp_)|_OPEN"
_SILENCERS = ("--diag-suppress", "--diag-warn", "-Xcudafe", "--system-include")


class Deprecations(enum.Enum):
    PASS = enum.auto()
    MAY_FAIL = enum.auto()
    FAIL = enum.auto()


class Compiler(enum.Enum):
    """Which one reads the source."""

    NVCC = enum.auto()
    NVRTC = enum.auto()
    HOST_THROUGH_NVCC = enum.auto()  # nvcc passes a .cpp file on, with its own version in macros
    HOST = enum.auto()


class Settings(NamedTuple):
    predefined: tuple[str, ...]  # what flags add to the compilers' own macros, as the tables spell it
    not_predefined: tuple[str, ...]
    macros: tuple[MacroOption, ...]  # in the preprocessor's order
    unsure_macros: str  # a pattern for the predefined ones that these flags may change unmeasured
    include_dirs: tuple[str, ...]  # absolute
    forced_includes: tuple[str, ...]
    dialect: str
    deprecations: Deprecations
    keeps_visible_functions: bool  # -rdc and -G emit device functions that no kernel calls
    folds_constants: bool
    nvrtc: bool
    dependencies: tuple[Dependency, ...]


def _changes(line: CommandLine) -> tuple[list[headers.MacroEffect], list[str]]:
    """What the flags do to the predefined macros, and patterns for what they may do. Of rival flags the last wins."""
    last = {"-O" if word.startswith("-O") else word.replace("-fno-", "-f"): word for word in line.of_host.words}
    by_name = {option.name: option for option in line}
    if "--optimize" in by_name:
        last.pop("-O", None)
    changes, unsure = [], []
    for word in last.values():
        if change := headers.change_by(word, of_host_compiler=True):
            changes.append(change)
        elif word.startswith(("-m", "-f", "-O")):
            unsure.append(_BY_MACHINE_FLAG if word.startswith("-m") else _BY_OTHER_FLAG)
    for name, option in by_name.items():
        if change := headers.change_by(option.joined):
            changes.append(change)
        elif name == "--optimize":
            unsure.append(_BY_OTHER_FLAG)
        elif name == "--compiler-bindir" and not re.search(r"g(?:cc|\+\+)", os.path.basename(option.value or "")):
            unsure.append("__clang|__llvm|__NVCOMPILER|__INTEL")
    return changes, unsure


def _deprecations(line: CommandLine) -> Deprecations:
    if line.has("--disable-warnings", "--Wno-deprecated-declarations"):
        return Deprecations.PASS
    if {"all-warnings", "deprecated-declarations"}.intersection(line.items("--Werror")):
        return Deprecations.MAY_FAIL if line.has(*_SILENCERS) else Deprecations.FAIL
    of_host = line.of_host.words
    is_strict = "-Werror" in of_host or "-Werror=deprecated-declarations" in of_host
    is_excused = "-Wno-deprecated-declarations" in of_host or "-Wno-error=deprecated-declarations" in of_host
    return Deprecations.MAY_FAIL if is_strict and not is_excused else Deprecations.PASS


def _withheld(compiler: Compiler) -> tuple[MacroOption, ...]:
    """Turns the macros of nvcc's device pass into those of this compiler."""
    if compiler in (Compiler.NVCC, Compiler.NVRTC):
        return _OF_NVRTC if compiler is Compiler.NVRTC else ()
    names = headers.names_of_nvcc()
    if compiler is Compiler.HOST_THROUGH_NVCC:
        names = [name for name in names if name in _OF_DEVICE_PASSES or name.startswith("__CUDA_ARCH_FEAT_")]
    return tuple(MacroOption(name, None) for name in names)


def on_the_host_pass(settings: Settings) -> Settings:
    """nvcc reads a CUDA source a second time, without the macros that tell of the target."""
    names = (one for one in _withheld(Compiler.HOST_THROUGH_NVCC) if one.name != "__CUDACC__")
    return settings if settings.nvrtc else settings._replace(macros=(*names, *settings.macros))


def _dialect(line: CommandLine, compiler: Compiler) -> str:
    of_host = line.of_host.last("--std") if compiler in (Compiler.HOST, Compiler.HOST_THROUGH_NVCC) else None
    return of_host.replace("gnu", "c") if of_host and "++" in of_host else line.dialect


@functools.lru_cache(maxsize=1024)
def of_flags(
    words: tuple[str, ...],
    root: str,
    include_dirs: tuple[str, ...],
    compiler: Compiler = Compiler.NVCC,
    dependencies: tuple[Dependency, ...] = (),
) -> Settings:
    line = commandline.parse(words)
    changes, unsure = _changes(line)
    if (dialect := _dialect(line, compiler)) != line.dialect:
        changes += filter(None, [headers.change_by(f"--std={dialect}")])
    folders = (*line.include_dirs, *include_dirs, *line.system_include_dirs)
    folders += tuple(folder for one in dependencies if not one.is_host for folder in one.include_dirs)
    return Settings(
        tuple(definition for change in changes for definition in change.defines),
        tuple(name for change in changes for name in change.undefines),
        (*_withheld(compiler), *line.macros),
        "|".join(sorted(set(unsure))),
        tuple(joined(root, folder.strip('"')) for folder in folders),
        tuple(line.forced_includes),
        dialect,
        _deprecations(line),
        line.keeps_visible_functions,
        not line.is_debug or line.last("--dopt") == "on",
        compiler is Compiler.NVRTC,
        dependencies,
    )
