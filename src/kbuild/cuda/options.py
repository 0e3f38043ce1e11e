"""Says what each of nvcc's options is for. The launcher, `init` and the other engines all decide by this table."""

from __future__ import annotations

import enum


class Role(enum.Enum):
    """Classifies an option by its effect."""

    STAGE = "chooses what nvcc makes"
    QUESTION = "asks nvcc something, and makes nothing"
    DEPFILE = "shapes the depfile"
    FILES = "says where the output and the temporary files go"
    PARALLEL = "runs the steps side by side"
    LINK = "matters only to the link"
    LANGUAGE = "says what language the source is in"
    TARGET = "chooses the targets"
    PREPROCESSOR = "goes to the preprocessor"
    FORWARDED = "passes its value on to one tool"
    DEVICE = "shapes device code, and NVRTC has it too"
    NVCC_ONLY = "may shape device code, and NVRTC lacks it"
    HOST = "leaves the cubin alone, or allows what NVRTC allows anyway"
    OTHER = "has effects that kbuild does not follow"


# The suffix of what a compile makes, by the option that asks for it.
OUTPUT_SUFFIXES = {
    "--cubin": ".cubin",
    "--ptx": ".ptx",
    "--fatbin": ".fatbin",
    "--optix-ir": ".optixir",
    "--ltoir": ".ltoir",
    **dict.fromkeys(("--compile", "--device-c", "--device-w"), ".o"),
}
# The options that write a depfile during a compile, each with the one that only lists the same files.
WRITES_A_DEPFILE = {
    "--generate-dependencies-with-compile": "-M",
    "--generate-nonsystem-dependencies-with-compile": "-MM",
}
LISTS_DEPENDENCIES = ("--generate-dependencies", "--generate-nonsystem-dependencies")

_NAMES = {
    Role.STAGE: """
        compile cubin cuda device-c device-link device-w fatbin generate-dependencies generate-nonsystem-dependencies
        lib link ltoir optix-ir preprocess ptx run run-args tilebc tilecubin tilefatbin clean-targets""",
    Role.QUESTION: "dryrun help list-gpu-arch list-gpu-code version",
    Role.DEPFILE: """
        dependency-output dependency-target-name generate-dependencies-with-compile generate-dependency-targets
        generate-nonsystem-dependencies-with-compile""",
    Role.FILES: "keep keep-dir output-directory output-file use-local-env",
    Role.PARALLEL: "jobserver threads",
    Role.LINK: "cudart library library-path linker-options shared",
    Role.LANGUAGE: "x",
    Role.TARGET: "generate-code gpu-architecture gpu-code",
    Role.PREPROCESSOR: "define-macro include-path pre-include system-include undefine-macro",
    Role.FORWARDED: "compiler-options ptxas-options -Xcicc -Xcudafe",
    Role.DEVICE: """
        Ofast-compile device-debug device-stack-protector diag-error diag-suppress diag-warn disable-warnings
        display-error-number dopt extensible-whole-program extra-device-vectorization fmad frandom-seed ftz
        generate-line-info jump-table-density maxrregcount no-display-error-number optimization-info prec-div prec-sqrt
        relocatable-device-code restrict split-compile std use_fast_math""",
    Role.NVCC_ONLY: """
        Wconversion dlink-time-opt ftemplate-depth keep-device-functions no-exceptions no-host-device-initializer-list
        no-host-device-move-forward""",
    Role.HOST: """
        Wdefault-stream-launch Werror Wext-lambda-captures-this Wmissing-launch-bounds Wno-deprecated-declarations
        Wno-deprecated-gpu-targets Wreorder allow-unsupported-compiler brief-diagnostics compiler-bindir compress-mode
        cudadevrt debug default-stream device-entity-has-hidden-visibility expt-extended-lambda expt-relaxed-constexpr
        extended-lambda forward-unknown-opts forward-unknown-to-host-compiler forward-unknown-to-host-linker
        ftemplate-backtrace-limit m64 machine no-compress nvlink-options optimize profile resource-usage
        static-global-template-stub -Xfatbin""",
}
_ROLES = {
    name if name.startswith("-") else f"--{name}": role for role, names in _NAMES.items() for name in names.split()
}


def role_of(name: str) -> Role:
    """Returns the role of an option, given by its long name."""
    return _ROLES.get(name, Role.OTHER)


def with_role(*roles: Role) -> frozenset[str]:
    """Returns the long names of the options that have any of these roles."""
    return frozenset(name for name, role in _ROLES.items() if role in roles)
