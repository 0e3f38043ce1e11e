"""What a command line means to the preprocessor and to reachability."""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.cuda import flags, headers
from kbuild.cuda.flags import Option

_DEFAULT_DIALECT = "c++17"
# What a host flag that was not measured may define.
_BY_MACHINE_FLAG = r"__(?:AVX|SS+E|FMA|F16C|BMI|AMX|POPCNT|LZCNT|AES|ARM_)"
_BY_OTHER_FLAG = r"__(?:SANITIZE|OPTIMIZE|FAST_MATH|FINITE_MATH|NO_MATH|SSP|PI[CE]|pi[ce]|CET|cpp_)|_OPEN"
_SILENCERS = ("--diag-suppress", "--diag-warn", "-Xcudafe", "--system-include")


class Deprecations(enum.Enum):
    PASS = enum.auto()
    MAY_FAIL = enum.auto()
    FAIL = enum.auto()


class Settings(NamedTuple):
    predefined: tuple[str, ...]  # what flags add to the compilers' own macros, as the tables spell it
    not_predefined: tuple[str, ...]
    macros: tuple[tuple[str, str | None], ...]  # each -D and -U, in the preprocessor's order
    unsure_macros: str  # a pattern for the predefined ones that these flags may change unmeasured
    include_dirs: tuple[str, ...]  # absolute
    forced_includes: tuple[str, ...]
    dialect: str
    deprecations: Deprecations
    keeps_visible_functions: bool  # -rdc and -G emit device functions that no kernel calls
    folds_constants: bool
    nvrtc: bool


def _values(options: Sequence[Option], name: str) -> list[str]:
    return [item for option in options if option.name == name for item in option.items]


def _macro_options(options: Sequence[Option]) -> list[tuple[str, str | None]]:
    found: list[tuple[str, str | None]] = []
    for option in options:
        for item in option.items if option.name in ("--define-macro", "--undefine-macro") else ():
            name, equals, value = item.partition("=")
            definition = f"{name} {value if equals else 1}" if option.name == "--define-macro" else None
            found.append((name.partition("(")[0], definition))
    return found


def _changes(own: Sequence[Option], of_host: Sequence[str]) -> tuple[list[headers.Change], list[str]]:
    """What the flags do to the predefined macros, and patterns for what they may do. Of rival flags the last wins."""
    last = {"-O" if word.startswith("-O") else word.replace("-fno-", "-f"): word for word in of_host}
    by_name = {option.name: option for option in own}
    if "--optimize" in by_name:
        last.pop("-O", None)
    changes, unsure = [], []
    for word in last.values():
        if change := headers.change_by(word, of_host_compiler=True):
            changes.append(change)
        elif word.startswith(("-m", "-f", "-O")):
            unsure.append(_BY_MACHINE_FLAG if word.startswith("-m") else _BY_OTHER_FLAG)
    for name, option in by_name.items():
        if change := headers.change_by(name if option.value is None else f"{name}={option.value}"):
            changes.append(change)
        elif name == "--optimize":
            unsure.append(_BY_OTHER_FLAG)
        elif name == "--compiler-bindir" and not re.search(r"g(?:cc|\+\+)", os.path.basename(option.value or "")):
            unsure.append("__clang|__llvm|__NVCOMPILER|__INTEL")
    return changes, unsure


def _deprecations(own: Sequence[Option], of_host: Sequence[str]) -> Deprecations:
    if flags.has(own, "--disable-warnings", "--Wno-deprecated-declarations"):
        return Deprecations.PASS
    if {"all-warnings", "deprecated-declarations"}.intersection(_values(own, "--Werror")):
        return Deprecations.MAY_FAIL if flags.has(own, *_SILENCERS) else Deprecations.FAIL
    is_strict = "-Werror" in of_host or "-Werror=deprecated-declarations" in of_host
    is_excused = "-Wno-deprecated-declarations" in of_host or "-Wno-error=deprecated-declarations" in of_host
    return Deprecations.MAY_FAIL if is_strict and not is_excused else Deprecations.PASS


@functools.lru_cache(maxsize=1024)
def of_flags(words: tuple[str, ...], root: str, include_dirs: tuple[str, ...], nvrtc: bool = False) -> Settings:
    own = flags.parse(words)
    # The device pass runs the host's preprocessor, so `-Xcompiler -DX` defines X there too.
    of_host = flags.forwarded(own, "--compiler-options")
    passed_on = [option for option in flags.parse(of_host) if option.words[0].startswith(("-D", "-U", "-I", "-i"))]
    options = [*passed_on, *own]
    changes, unsure = _changes(own, of_host)
    # nvcc puts the host's options first, and then every -D of its own before every -U.
    macros = [*_macro_options(passed_on), *sorted(_macro_options(own), key=lambda macro: macro[1] is None)]
    if nvrtc:
        macros[:0] = [("__CUDACC_RTC__", "__CUDACC_RTC__ 1"), ("__NVCC__", None), ("__GNUC__", None)]
    separate = flags.last_value(own, "--relocatable-device-code") == "true" or flags.has(own, "--device-c")
    debug = flags.has(own, "--device-debug")
    folders = (*_values(options, "--include-path"), *include_dirs, *_values(options, "--system-include"))
    return Settings(
        tuple(definition for change in changes for definition in change.defines),
        tuple(name for change in changes for name in change.undefines),
        tuple(macros),
        "|".join(sorted(set(unsure))),
        tuple(os.path.normpath(os.path.join(root, folder.strip('"'))) for folder in folders),
        tuple(_values(options, "--pre-include")),
        flags.last_value(own, "--std") or _DEFAULT_DIALECT,
        _deprecations(own, of_host),
        separate or debug,
        not debug or flags.last_value(own, "--dopt") == "on",
        nvrtc,
    )
