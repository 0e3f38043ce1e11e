"""What a command line means to the preprocessor and to reachability."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from kbuild.cuda import flags

_STANDARDS = {"03": 199711, "11": 201103, "14": 201402, "17": 201703, "20": 202002, "23": 202302}
_MACRO_OF_OPTION = {
    "--expt-relaxed-constexpr": "__CUDACC_RELAXED_CONSTEXPR__",
    "--extended-lambda": "__CUDACC_EXTENDED_LAMBDA__",
    "--expt-extended-lambda": "__CUDACC_EXTENDED_LAMBDA__",
    "--device-debug": "__CUDACC_DEBUG__",
    "--extensible-whole-program": "__CUDACC_EWP__",
}


class Settings(NamedTuple):
    definitions: tuple[str, ...]  # as after `#define`
    undefined: tuple[str, ...]
    include_dirs: tuple[str, ...]  # absolute
    forced_includes: tuple[str, ...]
    keeps_visible_functions: bool  # -rdc and -G emit device functions that no kernel calls
    folds_constants: bool
    nvrtc: bool


def _host_options(options: tuple[flags.Option, ...]) -> list[flags.Option]:
    """The device pass runs the host's preprocessor, so `-Xcompiler -DX` defines X there too."""
    words = flags.forwarded(options, "--compiler-options")
    return [option for option in flags.parse(words) if option.words[0].startswith(("-D", "-U", "-I", "-i"))]


@functools.lru_cache(maxsize=1024)
def of_flags(words: tuple[str, ...], root: str, include_dirs: tuple[str, ...], nvrtc: bool = False) -> Settings:
    own = flags.parse(words)
    options = [*_host_options(own), *own]

    def values(name: str) -> list[str]:
        return [item for option in options if option.name == name for item in option.items]

    standard = re.sub(r"\D", "", flags.last_value(own, "--std") or "17")
    separate = flags.last_value(own, "--relocatable-device-code") == "true" or flags.has(own, "--device-c")
    debug = flags.has(own, "--device-debug")
    definitions = [f"__cplusplus {_STANDARDS.get(standard, _STANDARDS['17'])}L"]
    definitions += [f"{_MACRO_OF_OPTION[option.name]} 1" for option in own if option.name in _MACRO_OF_OPTION]
    definitions += ["__CUDACC_RDC__ 1"] * separate + ["__CUDACC_RTC__ 1"] * nvrtc
    for item in values("--define-macro"):
        name, equals, value = item.partition("=")
        definitions.append(f"{name} {value if equals else 1}")
    folders = (*values("--include-path"), *include_dirs, *values("--system-include"))
    return Settings(
        tuple(definitions),
        # nvcc passes every -U after every -D, whatever their order.
        (*values("--undefine-macro"), *(["__NVCC__", "__GNUC__"] if nvrtc else [])),
        tuple(os.path.normpath(os.path.join(root, folder.strip('"'))) for folder in folders),
        tuple(values("--pre-include")),
        separate or debug,
        not debug or flags.last_value(own, "--dopt") == "on",
        nvrtc,
    )
