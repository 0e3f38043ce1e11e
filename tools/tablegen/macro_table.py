"""Measures the macros that nvcc and the host compiler predefine, by target and by flag, and the system headers'."""

from __future__ import annotations

import functools
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kbuild.checking.analysis.integers import Unsigned
from kbuild.checking.analysis.preprocess import conditions, macros
from kbuild.cuda import headers, releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import common
from tablegen.frontend import FrontEnd

# Each is spelled as `settings` asks for it: the long name, and `=value`.
_NVCC_FLAGS = """--optimize=0 --optimize=1 --optimize=2 --optimize=3 --device-debug --debug --use_fast_math
    --default-stream=per-thread --default-stream=legacy --relocatable-device-code=true --device-c --extended-lambda
    --expt-extended-lambda --expt-relaxed-constexpr --extensible-whole-program --no-exceptions --std=c++03 --std=c++11
    --std=c++14 --std=c++17 --std=c++20 --std=c++23"""
_HOST_FLAGS = """-O -O0 -O1 -O2 -O3 -Os -Og -Ofast -fopenmp -fPIC -fpic -fPIE -fpie -pthread -fexceptions
    -fno-exceptions -frtti -fno-rtti -ffast-math -funsigned-char -fsigned-char -fpermissive -fvisibility=hidden
    -fvisibility-inlines-hidden -fno-strict-aliasing -fno-omit-frame-pointer -ffunction-sections -fdata-sections -fwrapv
    -fstack-protector-strong -fsanitize=address -fsanitize=thread -m64 -mcmodel=medium -mcmodel=large -msse3 -mssse3
    -msse4.1 -msse4.2 -mavx -mavx2 -mavx512f -mfma -mf16c -mbmi2"""
# The toolkit's headers define these from the target's own macros, so they too differ on every target.
_ABOUT_THE_TARGET = re.compile(r"__CUDA_(?:HAS_ARCH|ARCH_HAS)\w*\(")
_DEFINE = re.compile(r"^#define ((\w+).*)", re.M)


def _preprocessor_command(front: FrontEnd, target: str, *flags: str) -> list[str]:
    """Returns the preprocessor command that nvcc runs for the device pass, without its files."""
    steps = front.run("", target, "--dryrun", "-cubin", *flags).stderr
    words = shlex.split(next(line for line in steps.splitlines() if " -E " in line))[1:]
    return [word for word in words[: words.index("-include")] if "NO_HOST_COMPILER_CHECK" not in word]


def _macros_after(command: Sequence[str], text: str = "") -> dict[str, str]:
    """Preprocesses the text, and maps each macro that is then defined to its definition, as after `#define`."""
    process = subprocess.run([*command, "-dM", "-"], input=text, capture_output=True, text=True, check=True)
    return {name: definition.strip() for definition, name in _DEFINE.findall(process.stdout)}


def _command_line_macros(command: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the name and the value of each `-D` in the command."""
    definitions = (word[2:].partition("=") for word in command if word.startswith("-D"))
    return [(name, value) for name, _, value in definitions]


def _nvcc_macros(front: FrontEnd) -> dict[str, list[str]]:
    """Maps each of the release's targets to the definitions that nvcc makes for it."""

    def ask(target: str) -> list[str]:
        command = _preprocessor_command(front, target)
        definitions = []
        for name, value in _command_line_macros(command):
            # The nvcc that runs may be another release's.
            if part := re.search(r"_VER_(MAJOR|MINOR|BUILD)__", name):
                value = front.toolkit.version.split(".")[("MAJOR", "MINOR", "BUILD").index(part[1])]
            definitions.append(f"{name} {value or 1}")
        from_headers = _macros_after(command, "#include <device_types.h>\n").values()
        return definitions + [definition for definition in from_headers if _ABOUT_THE_TARGET.match(definition)]

    names = [target for target in targets.known() if front.has_target(target)]
    return common.saved(front.toolkit, ["nvcc macros", names], lambda: {target: ask(target) for target in names})


def _format_macros(defined: Mapping[str, str], known: Mapping[str, str]) -> str:
    """Lists the macros that are not defined as in `known`, each with its value if that is an integer."""
    lookup = {name: macros.define(definition) for name, definition in defined.items()}.get
    items = []
    for name in sorted(name for name in defined if known.get(name) != defined[name]):
        value = conditions.constant(name, lookup)
        if value is None:
            items.append(name)
        else:
            suffix = "u" if isinstance(value, Unsigned) else ""
            items.append(f"{name}={value}{suffix}")
    return " ".join(items)


def _effect_of_flag(front: FrontEnd, baseline: Mapping[str, str], flag: str) -> dict[str, str]:
    """Returns the macros that the flag defines and undefines. `baseline` holds the macros without the flag."""
    defined = _macros_after(_preprocessor_command(front, "sm_90", flag))
    record = {
        "define": _format_macros(defined, baseline),
        "undefine": " ".join(sorted(baseline.keys() - defined.keys())),
    }
    return {key: names for key, names in record.items() if names}


def _in_every_unit(front: FrontEnd) -> set[str]:
    """Returns the macros of the system headers that this release's cuda_runtime.h includes."""
    listing = front.run("", "sm_90", "-E", "-Xcompiler=-dD").stdout
    sections = re.split(r'^# \d+ "([^"]*)".*', listing, flags=re.M)
    system_texts = (text for path, text in zip(sections[1::2], sections[2::2], strict=True) if not front.name_of(path))
    return {name for text in system_texts for _, name in _DEFINE.findall(text)}


def generate(toolkits: Sequence[Toolkit]) -> None:
    fronts = [FrontEnd(toolkit, toolkits) for toolkit in toolkits]
    predefined: dict[str, dict[str, ReleaseSet]] = defaultdict(lambda: defaultdict(lambda: releases.NONE))
    for front, answer in zip(fronts, common.in_parallel(_nvcc_macros, fronts), strict=True):
        for target, definitions in answer.items():
            for definition in definitions:
                predefined[definition][target] |= releases.only(front.release)
    measured = [name for name in targets.known() if any(name in by_target for by_target in predefined.values())]

    newest = fronts[-1]
    command = _preprocessor_command(newest, "sm_90")
    baseline = _macros_after(command)
    from_nvcc = {name for name, _ in _command_line_macros(command)}
    implicit = set.intersection(*common.in_parallel(_in_every_unit, fronts)) - from_nvcc
    with_runtime = _macros_after(command, "#include <cuda_runtime.h>\n")
    excluded = {name: text for name, text in with_runtime.items() if name not in implicit}
    system = {}
    for header in headers.MEASURED:
        defined = _macros_after(command, f"#include <{header}>\n")
        # Reserved names are private to the library.
        known = {name: text for name, text in defined.items() if name[0] == "_" or name in implicit or name in baseline}
        system[header] = _format_macros(defined, known)
    effect_of = functools.partial(_effect_of_flag, newest, baseline)
    record = {
        "nvcc": {
            definition: common.encode_support({target: by_target[target] for target in measured})
            for definition, by_target in sorted(predefined.items())
        },
        "nvcc_flags": {flag: effect_of(flag) for flag in _NVCC_FLAGS.split()},
        "host_flags": {flag: effect_of(f"-Xcompiler={flag}") for flag in _HOST_FLAGS.split()},
        "host": _format_macros(with_runtime, excluded),
        "system": {header: names for header, names in system.items() if names},
    }
    common.write_table("macros", record)
