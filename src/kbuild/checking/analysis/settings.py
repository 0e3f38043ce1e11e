"""Extracts from a command line the settings that affect preprocessing and reachability."""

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

_NVRTC_MACROS = (
    MacroOption("__CUDACC_RTC__", "__CUDACC_RTC__ 1"),
    MacroOption("__NVCC__", None),
    MacroOption("__GNUC__", None),
)
_DEVICE_PASS_MACROS = ("__CUDACC__", "__CUDA_ARCH__", "__CUDA_ARCH_SPECIFIC__", "__CUDA_ARCH_FAMILY_SPECIFIC__")
# Patterns for the macros that a host flag may define, if the tables have not measured that flag.
_MACHINE_FLAG_MACROS = r"__(?:AVX|SS+E|FMA|F16C|BMI|AMX|POPCNT|LZCNT|AES|ARM_)"
_OTHER_FLAG_MACROS = r"__(?:SANITIZE|OPTIMIZE|FAST_MATH|FINITE_MATH|NO_MATH|SSP|PI[CE]|pi[ce]|CET|cpp_)|_OPEN"
_NON_GCC_MACROS = "__clang|__llvm|__NVCOMPILER|__INTEL"
# The options that may keep a deprecation warning from being given.
_SILENCERS = ("--diag-suppress", "--diag-warn", "-Xcudafe", "--system-include")


class Deprecations(enum.Enum):
    """Says whether the use of a deprecated name fails the build."""

    PASS = enum.auto()
    MAY_FAIL = enum.auto()
    FAIL = enum.auto()


class Compiler(enum.Enum):
    """Says which compiler reads the source."""

    NVCC = enum.auto()
    NVRTC = enum.auto()
    HOST_THROUGH_NVCC = enum.auto()  # nvcc passes a .cpp file on, with its own version in macros
    HOST = enum.auto()


class Settings(NamedTuple):
    """Holds all that the analysis needs to know about a command line."""

    predefined: tuple[str, ...]  # the definitions that flags add to the compilers' own, as the tables spell them
    not_predefined: tuple[str, ...]
    macros: tuple[MacroOption, ...]  # in the preprocessor's order
    unsure_macros: str  # a pattern for the predefined macros that flags outside the tables may change
    include_dirs: tuple[str, ...]  # absolute
    forced_includes: tuple[str, ...]
    dialect: str
    deprecations: Deprecations
    keeps_visible_functions: bool  # -rdc and -G emit device functions that no kernel calls
    folds_constants: bool
    nvrtc: bool
    dependencies: tuple[Dependency, ...]


def _macro_effects(line: CommandLine) -> tuple[list[headers.MacroEffect], list[str]]:
    """Returns the flags' known effects on the predefined macros, and patterns for other macros that they may affect.

    Of two flags that conflict, such as `-O1` and `-O2`, the last wins.
    """
    host_flags: dict[str, str] = {}
    for word in line.host_options.words:
        family = "-O" if word.startswith("-O") else word.replace("-fno-", "-f")
        host_flags[family] = word
    options = {option.name: option for option in line}
    if "--optimize" in options:
        host_flags.pop("-O", None)
    effects = []
    unsure_patterns = []
    for word in host_flags.values():
        if effect := headers.effect_of_flag(word, of_host_compiler=True):
            effects.append(effect)
        elif word.startswith("-m"):
            unsure_patterns.append(_MACHINE_FLAG_MACROS)
        elif word.startswith(("-f", "-O")):
            unsure_patterns.append(_OTHER_FLAG_MACROS)
    for name, option in options.items():
        if effect := headers.effect_of_flag(option.joined):
            effects.append(effect)
        elif name == "--optimize":
            unsure_patterns.append(_OTHER_FLAG_MACROS)
        elif name == "--compiler-bindir" and not re.search(r"g(?:cc|\+\+)", os.path.basename(option.value or "")):
            unsure_patterns.append(_NON_GCC_MACROS)
    return effects, unsure_patterns


def _deprecations(line: CommandLine) -> Deprecations:
    if line.has("--disable-warnings", "--Wno-deprecated-declarations"):
        return Deprecations.PASS
    if {"all-warnings", "deprecated-declarations"}.intersection(line.items("--Werror")):
        return Deprecations.MAY_FAIL if line.has(*_SILENCERS) else Deprecations.FAIL
    host_flags = line.host_options.words
    is_strict = "-Werror" in host_flags or "-Werror=deprecated-declarations" in host_flags
    is_excused = "-Wno-deprecated-declarations" in host_flags or "-Wno-error=deprecated-declarations" in host_flags
    return Deprecations.MAY_FAIL if is_strict and not is_excused else Deprecations.PASS


def _macro_overrides(compiler: Compiler) -> tuple[MacroOption, ...]:
    """Returns the options that turn the macros of nvcc's device pass into the macros of this compiler."""
    if compiler is Compiler.NVCC:
        return ()
    if compiler is Compiler.NVRTC:
        return _NVRTC_MACROS
    names = headers.nvcc_macro_names()
    if compiler is Compiler.HOST_THROUGH_NVCC:
        names = [name for name in names if name in _DEVICE_PASS_MACROS or name.startswith("__CUDA_ARCH_FEAT_")]
    return tuple(MacroOption(name, None) for name in names)


def for_host_pass(settings: Settings) -> Settings:
    """Returns the settings of nvcc's second pass over a CUDA source, which lacks the macros that name the target."""
    if settings.nvrtc:
        return settings
    overrides = (option for option in _macro_overrides(Compiler.HOST_THROUGH_NVCC) if option.name != "__CUDACC__")
    return settings._replace(macros=(*overrides, *settings.macros))


def _dialect(line: CommandLine, compiler: Compiler) -> str:
    """Returns the C++ dialect. In host code, the host compiler's own `--std` overrides nvcc's."""
    if compiler in (Compiler.HOST, Compiler.HOST_THROUGH_NVCC):
        host_dialect = line.host_options.last("--std")
        if host_dialect and "++" in host_dialect:
            return host_dialect.replace("gnu", "c")
    return line.dialect


@functools.lru_cache(maxsize=1024)
def from_flags(
    words: tuple[str, ...],
    root: str,
    include_dirs: tuple[str, ...],
    compiler: Compiler = Compiler.NVCC,
    dependencies: tuple[Dependency, ...] = (),
) -> Settings:
    """Returns the settings for a command line. Relative include folders are taken from `root`."""
    line = commandline.parse(words)
    effects, unsure_patterns = _macro_effects(line)
    dialect = _dialect(line, compiler)
    if dialect != line.dialect and (dialect_effect := headers.effect_of_flag(f"--std={dialect}")):
        effects.append(dialect_effect)
    folders = [*line.include_dirs, *include_dirs, *line.system_include_dirs]
    for dependency in dependencies:
        if not dependency.is_host:
            folders += dependency.include_dirs
    return Settings(
        predefined=tuple(definition for effect in effects for definition in effect.defines),
        not_predefined=tuple(name for effect in effects for name in effect.undefines),
        macros=(*_macro_overrides(compiler), *line.macros),
        unsure_macros="|".join(sorted(set(unsure_patterns))),
        include_dirs=tuple(joined(root, folder.strip('"')) for folder in folders),
        forced_includes=tuple(line.forced_includes),
        dialect=dialect,
        deprecations=_deprecations(line),
        keeps_visible_functions=line.keeps_visible_functions,
        folds_constants=not line.is_debug or line.last("--dopt") == "on",
        nvrtc=compiler is Compiler.NVRTC,
        dependencies=dependencies,
    )
