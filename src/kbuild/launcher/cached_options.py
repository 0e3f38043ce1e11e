"""Says which of nvcc's options the launcher caches, and why it leaves the others to nvcc."""

from __future__ import annotations

from kbuild.cuda.commandline import CommandLine
from kbuild.cuda.options import LISTS_DEPENDENCIES, OUTPUT_SUFFIXES, Role, with_role
from kbuild.launcher.call import Bypass

# The options that choose what a cached command makes.
MODES = (*OUTPUT_SUFFIXES, *LISTS_DEPENDENCIES)
# The launcher carries these out itself, so nvcc's steps do not see them.
TAKEN_OVER = with_role(Role.DEPFILE, Role.PARALLEL) | {
    *("--output-file", "--output-directory", "--objdir-as-tempdir"),
    *("--keep", "--save-temps", "--keep-dir"),
}
_OTHERS_PASSED_ON = """
    archive-options archiver-binary augment-host-linker-script compile-as-tools-patch concat dont-use-profile
    enable-tile entries fdevice-sanitize fdevice-syntax-only fmax-errors force-cl-env-setup gen-opt-lto
    host-linker-script libdevice-directory lto no-align-double no-device-link nvprune-options options-file
    relocatable-link relocatable-ptx safety-compatibility simt-only skip-ptx-semantics-check source-in-ptx
    split-compile-extended stdlib target-directory tile-only tile-preview tileiras-options use-local-env utf-8"""
# These only shape the steps' commands, where `nvcc/step_options.py` judges them, or do nothing in a compile.
PASSED_ON = {
    *with_role(Role.LINK, Role.LANGUAGE, Role.TARGET, Role.PREPROCESSOR, Role.FORWARDED),
    *with_role(Role.DEVICE, Role.NVCC_ONLY, Role.HOST),
    *(f"--{name}" for name in _OTHERS_PASSED_ON.split()),
}
_NAMES_BY_REASON = {
    "links, and a link is quick": "device-link lib link prune",
    "runs the program": "run run-args",
    "deletes files": "clean-targets",
    "asks a question": "dryrun help list-gpu-arch list-gpu-code version",
    "stops at an early step, which leaves little to save": "cuda preprocess tilebc tilecubin tilefatbin",
    "reports on this very run": "fdevice-time-trace fdevice-time-trace-granularity time verbose verbose2",
    "has the steps read a file that no tool lists": "apply-controls",
    "is for Windows": "dependency-drive-prefix drive-prefix input-drive-prefix",
    "is for QNX": "qpp-config",
}
NOT_CACHED = {f"--{name}": reason for reason, names in _NAMES_BY_REASON.items() for name in names.split()}
_COMPRESSION = ("-compress", "--compress")


def refuse_what_is_not_cached(line: CommandLine) -> None:
    """Raises Bypass for an option that the launcher is known not to cache."""
    for option in line:
        if reason := NOT_CACHED.get(option.name):
            raise Bypass(f"{option.name} {reason}")


def refuse_if_unknown(flags: CommandLine) -> None:
    """Raises Bypass for an option whose effects are not known, or for a further input."""
    refuse_what_is_not_cached(flags)
    for option in flags:
        if option.name in TAKEN_OVER or option.name in MODES:
            raise Bypass(f"{option.name} is in an options file or a variable")
        if not option.name.startswith("-"):
            raise Bypass("an input that is not named directly")
        if option.name not in PASSED_ON and not flags.forwards(option):
            raise Bypass(f"the option {option.name} is not known")
        if option.name == "--options-file":
            raise Bypass("an options file cannot be read")
        if option.name == "-Xfatbin" and not all(word.startswith(_COMPRESSION) for word in option.forwarded):
            raise Bypass("-Xfatbin has an option that is not known")
