"""Translates nvcc's flags for the other engines. A flag that changes device code is never dropped silently."""

from __future__ import annotations

from collections.abc import Iterator

from kbuild.compiling.job import Refusal
from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine, Option
from kbuild.cuda.options import Role, with_role


class UntranslatableError(Refusal):
    """NVRTC has no equivalent of an option that may change device code."""

    def __init__(self, option: Option) -> None:
        super().__init__(f"NVRTC has no equal of {option}, which may change device code; use --engine nvcc")


_PREPROCESSOR = {"--define-macro": "-D", "--undefine-macro": "-U", "--include-path": "-I", "--system-include": "-I"}
_SAME_IN_NVRTC = with_role(Role.DEVICE)
_NO_EFFECT_ON_A_CUBIN = with_role(Role.HOST, Role.LINK, Role.LANGUAGE, Role.PARALLEL)
_HARMLESS_ON_THE_HOST = (
    *("-W", "-w", "-pedantic", "-fdiagnostics", "-O", "-g", "-m", "-pipe", "-pthread", "-fopenmp"),
    *("-fPIC", "-fpic", "-fPIE", "-fvisibility", "-fno-strict-aliasing", "-fstack-protector", "-fno-omit-frame"),
)
_SAME_IN_PTXAS = {
    "--device-debug": "-g",
    "--generate-line-info": "--generate-line-info",
    "--device-c": "--compile-only",
}
_HOST_PREFIXES = {"--std": "-std=", "--optimize": "-O", "--debug": "-g"}
_HOST_DEFAULTS = ("-fPIC", "-std=c++17")
_DEVICE_ONLY = (_SAME_IN_NVRTC - {"--std"}) | {"--ptxas-options", "-Xcudafe", *commandline.TARGET_OPTIONS}


def _preprocessor(option: Option) -> list[str]:
    """Spells a macro, include folder or forced include option with one word for each of its values."""
    if option.name == "--pre-include":
        return [f"--pre-include={item}" for item in option.items]
    return [f"{_PREPROCESSOR[option.name]}{item}" for item in option.items]


def _host_flags_for_nvrtc(option: Option, words: tuple[str, ...]) -> Iterator[str]:
    """Yields the preprocessor flags among those that `option` forwards to the host compiler.

    Flags that cannot change device code are dropped. Any other raises UntranslatableError.
    """
    for host_option in commandline.parse(words):
        if host_option.name in _PREPROCESSOR:
            yield from _preprocessor(host_option)
        elif not host_option.words[0].startswith(_HARMLESS_ON_THE_HOST):
            raise UntranslatableError(option)


def _leaves_cubin_unchanged(option: Option) -> bool:
    is_diagnostic_setting = option.name == "-Xcudafe" and "diag" in str(option)
    return option.name in _NO_EFFECT_ON_A_CUBIN or is_diagnostic_setting


def for_nvrtc(line: CommandLine) -> list[str]:
    """Translates the flags for NVRTC. Raises UntranslatableError."""
    # nvcc's device pass sees unannotated constexpr functions and has __int128; NVRTC has to be told both.
    words = ["-default-device", "--device-int128"]
    for option in line:
        if option.name in _PREPROCESSOR or option.name == "--pre-include":
            words += _preprocessor(option)
        elif option.name in _SAME_IN_NVRTC:
            words.append(option.joined)
        elif option.name == "--ptxas-options":
            words += [f"--ptxas-options={word}" for word in option.forwarded]
        elif option.name == "--compiler-options" or line.forwards(option):
            words += _host_flags_for_nvrtc(option, option.forwarded if option.known else option.words)
        elif not _leaves_cubin_unchanged(option):
            raise UntranslatableError(option)
    return words


def for_ptxas(line: CommandLine) -> list[str]:
    """Returns the flags that nvcc passes on to ptxas when its input is PTX. The others concern only C++."""
    words = list(line.ptxas_options.words)
    for option in line:
        if option.name in _SAME_IN_PTXAS:
            words.append(_SAME_IN_PTXAS[option.name])
        elif option.name in ("--maxrregcount", "--fmad", "--Ofast-compile", "--extensible-whole-program"):
            words.append(option.joined)
        elif option.joined == "--relocatable-device-code=true":
            words.append("--compile-only")
    return words


def for_host(line: CommandLine) -> list[str] | None:
    """Translates the flags for the host compiler. Returns None if only nvcc understands them."""
    words = list(_HOST_DEFAULTS)
    for option in line:
        if option.name in _PREPROCESSOR:
            words += _preprocessor(option)
        elif option.name == "--compiler-options":
            words += option.forwarded
        elif line.forwards(option):
            words += option.words
        elif option.name in _HOST_PREFIXES:
            words.append(_HOST_PREFIXES[option.name] + (option.value or ""))
        elif option.joined == "--default-stream=per-thread":
            words.append("-DCUDA_API_PER_THREAD_DEFAULT_STREAM=1")
        elif option.name == "--compiler-bindir" or option.name not in (_NO_EFFECT_ON_A_CUBIN | _DEVICE_ONLY):
            return None
    return words


def _is_cpp_dialect(flag: str) -> bool:
    return flag.startswith("-std=") and "++" in flag


def for_host_alone(line: CommandLine, *, is_c: bool) -> list[str]:
    """Translates the flags of a source that the project's own build gives to the host compiler."""
    words = ["-fPIC"]
    for option in line:
        if option.name in ("--system-include", "--pre-include"):
            host_flag = "-isystem" if option.name == "--system-include" else "-include"
            for item in option.items:
                words += [host_flag, item]
        elif (host_words := for_host(CommandLine([option]))) is None:
            raise Refusal(f"the host compiler has no equal of {option}; pass its own flags with -Xcompiler")
        else:
            words += host_words[len(_HOST_DEFAULTS) :]
    if is_c:
        return [word for word in words if not _is_cpp_dialect(word)]
    return words
