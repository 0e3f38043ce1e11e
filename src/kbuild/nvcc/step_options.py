"""Lists each step's options that are known to read no file, to write none, and not to depend on the machine.

A step with any other option still runs. Its result is not stored.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from kbuild.nvcc.dryrun import Step, StepKind

_FRONT_END = r"""
    --c\+\+\d\d | --(gnu|clang)_version=\d+ | --clang | --unicode_source_kind=[\w-]+
    | --display_error_number | --allow_managed | --?m64 | -w
    | --parse_templates | --(orig_src_(file|path)|(gen_c|stub|module_id|include|gen_device)_file)_name
    | --gen_module_id_file | --debug_mode | --promote_warnings | --extended-lambda | --relaxed_constexpr
    | --diag_(suppress|warn|warning|error)(=[\w,]+)? | --(context_limit|pending_instantiations)=\d+ | --device-c
    | --brief_diagnostics | --partial-link | --host-stub-linkage-explicit | --static-host-stub | --simt-only
    | --device-hidden-visibility | --frandom-seed | --(un)?signed_chars | --no_exceptions | --arm
    | --no_host_device_(initializer_list|move_forward) | --error_limit | --keep-device-functions
    | --lossy_conversion_warning | --enable-tile | --tile-only
"""
_DEVICE = r"""
    -arch | -o | -olto | -lto | --no-version-ident | -(ftz|prec_div|prec_sqrt|fmad)=\d | -tused | -generate-line-info
    | -O\d | -extra-device-vectorization | -kernel-params-are-restrict | -fast-math | --gen_div_approx_ftz | -maxreg
    | -jump-table-density=\d+ | -split-compile | --Ofast-compile=\w+ | -Werror | -keep-device-functions | -g
    | -inline-info | -show-src | --device-syntax-only | --(tile_bc|include_alt)_file_name
"""
_ASSEMBLE = r"""
    -o | -m64 | -[gwvc] | -O\d? | -ewp | -Werror | --?(arch|gpu-name|opt-level|maxrregcount|split-compile)(=\w+)?
    | --?(Ofast-compile|Ofc|fmad|minnctapersm|register-usage-level|regUsageLevel|allow-expensive-optimizations)(=\w+)?
    | --?([df][ls]cm|(def|force)-(load|store)-cache|maxntid)(=[\w,]+)? | --?(warn|suppress)-[a-z-]+ | -lineinfo
    | --(generate-line-info|dont-merge-basicblocks|return-at-end|warning-as-error|compile-only|verbose)
    | --(disable-warnings|disable-optimizer-constants|preserve-relocs|extensible-whole-program)
    | --device-stack-protector=\w+ | -sanitize=\w+ | -pic=\w+ | --compile-as-tools-patch | -astoolspatch
"""
_ASSEMBLE_TILE = r"-o | -O\d | -g | --?(host-arch|host-os|arch|opt-level|lineinfo|device-debug|sanitize)(=\w+)?"
# With these, the object holds no line numbers.
_HOST = r"""
    -[cxow] | -[DUI].* | -isystem.* | -W(?![ap],).* | -O\w* | -std=.* | -pthread | -pipe | -pedantic(-errors)? | -g0
    | -m(?!.*native).* | -f(no-)?(pic|PIC|pie|PIE|exceptions|rtti|strict-aliasing|omit-frame-pointer|fast-math|plt)
    | -f(no-)?((function|data)-sections|math-errno|unroll-loops|stack-protector(-strong|-all)?|wrapv|permissive|openmp)
    | -f(no-)?(stack-clash-protection|asynchronous-unwind-tables|semantic-interposition|tree-vectorize|strict-overflow)
    | -f(no-)?((un)?signed-char|openmp-simd|gnu-unique|merge-constants|aligned-new|common|trapping-math|inline)
    | -f(no-)?(concepts|coroutines|char8_t|sized-deallocation|threadsafe-statics|(finite|unsafe)-math-\w+|tree-\w+)
    | -f(concepts-diagnostics-depth|constexpr-[a-z-]+|abi-version|tls-model|excess-precision|input-charset)=[\w-]+
    | -f(visibility|random-seed|template-|fp-contract|max-errors|cf-protection|message-length|(macro|file)-prefix-map).*
    | -fdiagnostics-(color|show-).* | -rdynamic | -shared | -pg | --sysroot(=.*)? | -stdlib=.* | --gcc-toolchain=.*
    | --target=.* | -fno-canonical-system-headers | -no-canonical-prefixes | -fcolor-diagnostics
"""
_DEBUGGING = r"-g[123]? | -ggdb | -gdwarf(-\d)? | -fdebug-prefix-map=.*"
_KNOWN = {
    StepKind.PREPROCESS: (_HOST, _DEBUGGING, "-E | -include"),
    StepKind.PACK: (".*",),
    StepKind.ASSEMBLE_TILE: (_ASSEMBLE_TILE,),
    StepKind.SPLIT: (_FRONT_END,),
    StepKind.DEVICE: (_FRONT_END, _DEVICE),
    StepKind.ASSEMBLE: (_ASSEMBLE,),
    StepKind.HOST: (_HOST, _DEBUGGING, "-include"),
}


def _options_not_matching(step: Step, *patterns: str) -> Iterator[str]:
    options = (word for word in step.words[1:] if word.startswith(("-", "@")))
    return (word for word in options if not any(re.fullmatch(pattern, word, re.X) for pattern in patterns))


def unknown_option_reason(step: Step) -> str:
    """Names the step's first unknown option as a reason not to store its result. Returns "" if there is none."""
    option = next(_options_not_matching(step, *_KNOWN[step.kind]), None)
    return f"{step.kind.value} is given {option.partition('=')[0]}" if option else ""


def is_opaque(step: Step) -> bool:
    """Tells whether a front end's result is never cached by itself, and is valid only in the folder that made it.

    Under -G no two runs of cicc are alike. With --source-in-ptx it reads the sources again. Tile IR cannot be searched.
    """
    return step.kind is StepKind.DEVICE and any(word in ("-g", "-show-src", "--enable-tile") for word in step.words)


def is_lto(step: Step) -> bool:
    """Tells whether cicc writes IR for the linker, which holds lines and folders whatever the flags."""
    return "-lto" in step.words or "-olto" in step.words


def is_relocatable(step: Step) -> bool:
    """Tells whether the step's code goes through a device link, where its module id must differ from the others'."""
    return "--device-c" in step.words or "--partial-link" in step.words or is_lto(step)


def records_lines(step: Step) -> bool:
    """Tells whether the step's output may hold line numbers."""
    if step.kind is StepKind.HOST:
        return any(_options_not_matching(step, _HOST))
    return "-generate-line-info" in step.words or is_lto(step)
