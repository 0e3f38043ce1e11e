"""Lists every rule: its code, its default severity, and the text that `explain` and the docs show."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.system.enums import StrEnum


class Severity(StrEnum):
    """Says how a diagnostic is shown, and whether it fails the run."""

    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"
    OFF = "off"


class Rule(NamedTuple):
    """Holds the default severity of a rule, and its documentation."""

    severity: Severity
    summary: str
    details: str


RULES = {
    "floor-too-low": Rule(
        Severity.ERROR,
        "The entry does not build on the release that min_cuda names.",
        "Its target, an instruction, a header, a name or a flag needs a later release. Raise min_cuda "
        "(`kbuild check --fix`), or put the newer code behind a version guard with a fallback.",
    ),
    "builds-nowhere": Rule(
        Severity.ERROR,
        "No release builds the entry for its target.",
        "Usually an instruction that the target lacks, such as wgmma on sm_100a. No min_cuda can fix it: "
        "guard the code, or drop the target.",
    ),
    "ceiling-in-range": Rule(
        Severity.ERROR,
        "The entry stops building at a release inside its declared range.",
        "Something that it uses was removed, such as cub::Max in 13.0. Port the code, or set max_cuda. It is "
        "a warning when the target itself was retired and no max_cuda says otherwise.",
    ),
    "hole-in-range": Rule(
        Severity.ERROR,
        "The entry fails on some releases in the middle of its declared range.",
        "It builds before and after them. A version guard that forgets a major release is the usual cause.",
    ),
    "possibly-fails": Rule(
        Severity.WARNING,
        "The entry may fail inside its declared range, and reading the source cannot settle it.",
        "The message names the doubt: a branch that could not be evaluated, a header that was not found, an "
        "instruction that the tables do not know. `kbuild verify` settles it with the real compiler.",
    ),
    "floor-too-high": Rule(
        Severity.OFF,
        "The entry builds on releases older than min_cuda.",
        "That may be deliberate, to avoid a compiler bug for instance, so it is shown only with "
        "`--high-floors`, and `--fix` never lowers a floor.",
    ),
    "unneeded-ceiling": Rule(
        Severity.NOTE,
        "Nothing in the entry calls for its max_cuda any more.",
        "`kbuild verify --lock` then tries the later releases too, and once one of them has built it, `kbuild check "
        "--fix` lifts the ceiling. If you keep it for a reason that no compiler sees, add this code to `ignore`.",
    ),
    "blocked": Rule(
        Severity.ERROR,
        "The entry does not build on the release that `check --cuda` names.",
        "Each cause is listed with all its places, whatever min_cuda and max_cuda say.",
    ),
    "missing-target": Rule(
        Severity.NOTE,
        "The release that `check --cuda` names lacks some entries' targets.",
        "Those entries are not checked. It is a warning if no entry is left.",
    ),
    "fails-to-build": Rule(
        Severity.ERROR,
        "A real compiler rejected the entry on a release inside its declared range.",
        "Only `verify` reports it. If that release is the floor, and a later one builds, the code is floor-too-low.",
    ),
    "unproved": Rule(
        Severity.WARNING,
        "`verify` could not try the entry on a release that it should have.",
        "The toolkit is missing, has no nvcc or does not work on this machine, or a source was saved meanwhile. "
        "That is never a pass: "
        "`verify` exits with 2 unless it is given `--allow-unproved`.",
    ),
    "compiler-warning": Rule(
        Severity.WARNING,
        "nvcc warns that a kernel template will not link in a later release.",
        "Only `verify` reports it. From CUDA 13.0 on, a `__global__` template has to be defined in each file that "
        "launches it, unless the flags have -rdc=true or -static-global-template-stub=false.",
    ),
    "static-disagreement": Rule(
        Severity.WARNING,
        "A real compiler contradicts what `check` was certain of.",
        "The compiler is right. If the entry has an ordinary compile error, fix that; otherwise it is a fault in "
        "kbuild, and worth a report.",
    ),
    "over-budget": Rule(
        Severity.NOTE,
        "`--budget` ran out before some of the work was started.",
        "What was left is not proved. It fails the run only under `--strict`.",
    ),
    "untried": Rule(
        Severity.WARNING,
        "`verify --lock` left out declared releases, because their toolkits are not installed.",
        "They have no proof, so reading judges them. Pass `--install`, or list the ones that you want as `releases` "
        "in `[tool.kbuild]`. It is a note for a floor that has no nvcc.",
    ),
    "outdated-baseline": Rule(
        Severity.NOTE,
        "The baseline lists codes without causes, so it also hides a new finding that has an old one's code.",
        "`kbuild check --write-baseline` adds the causes.",
    ),
    "stale-proof": Rule(
        Severity.NOTE,
        "Some entries have changed since kbuild.lock was written, or are not in it.",
        "`check` reads their sources instead. It leaves out the doubts that their last proofs had cleared, and "
        "warns of the failures that those recorded. "
        "`kbuild verify --lock` renews them.",
    ),
    "damaged-lock": Rule(
        Severity.WARNING,
        "kbuild.lock cannot be read, or holds a merge conflict.",
        "`check` does without it. `kbuild verify --lock` writes it again, and keeps each line that still holds.",
    ),
    "not-locked": Rule(
        Severity.ERROR,
        "The entry has no fresh proof on its floor.",
        "Only `check --locked` and `verify --locked` report it.",
    ),
    "lock-disagreement": Rule(
        Severity.ERROR,
        "The compilers contradict kbuild.lock.",
        "Only `verify --locked` reports it. The file was edited, or a toolkit or the host compiler is not the one "
        "that wrote it. Delete the entry's line, and run `kbuild verify --lock`.",
    ),
    "guard-major-minor": Rule(
        Severity.WARNING,
        "A guard tests the major and the minor version apart.",
        "`MAJOR >= 12 && MINOR >= 3` is false on 13.0, 13.1 and 13.2, where the guarded code silently "
        "disappears. Compare `MAJOR * 100 + MINOR`.",
    ),
    "guard-undefined-macro": Rule(
        Severity.WARNING,
        "A guard compares a version macro that is not defined.",
        "The preprocessor takes it for 0. CUDA_VERSION needs <cuda.h>; nvcc defines CUDART_VERSION and "
        "__CUDACC_VER_MAJOR__ without any include.",
    ),
    "guard-impossible-version": Rule(
        Severity.WARNING,
        "A guard compares a version macro with a number that no release has.",
        "CUDART_VERSION is 12040 on CUDA 12.4, so `CUDART_VERSION >= 12400` is false until 13.0, and the guarded "
        "code silently disappears on the releases between.",
    ),
    "guard-empties-kernel": Rule(
        Severity.WARNING,
        "A guard on another chip's feature macro leaves a kernel empty.",
        "__CUDA_ARCH_FEAT_SM100_ALL is set for sm_100a alone. On sm_103a the kernel builds, launches and does nothing.",
    ),
    "guard-arch-too-wide": Rule(
        Severity.WARNING,
        "`__CUDA_ARCH__ >= N` guards an instruction that only `a` or `f` targets have.",
        "Such instructions do not carry over to later chips, so the source breaks when a target is added. "
        "Test the feature macro, or bound __CUDA_ARCH__ from above too.",
    ),
    "duplicate-name": Rule(Severity.ERROR, "Two entries of a manifest have one name.", "Rename or remove one."),
    "duplicate-key": Rule(
        Severity.ERROR, "A JSON object has a key twice.", "The later value silently wins. Remove one of them."
    ),
    "missing-source": Rule(
        Severity.ERROR,
        "A source that the manifest lists does not exist.",
        "Paths are relative to the manifest. A manifest with none of its sources, as in a wheel, gets one "
        "finding in all.",
    ),
    "not-generated": Rule(
        Severity.NOTE,
        "Some sources or headers are made by the project's build, and are not there yet.",
        "The manifest lists them, or their folder, under `generated`. Their entries are uncertain until the build has "
        "been configured. Make the rule an error in a CI job that does configure it.",
    ),
    "unreadable-source": Rule(
        Severity.ERROR,
        "A source or a header cannot be analysed.",
        "It is not text, its conditionals do not balance, or it is past one of the limits on size and nesting.",
    ),
    "digest-mismatch": Rule(
        Severity.ERROR,
        "A source does not have the SHA-256 digest that the manifest records.",
        "The package's loader refuses to compile it. Export the package again or, if the edit is meant, run "
        "`kbuild check --fix --update-digests`.",
    ),
    "gencode-mismatch": Rule(
        Severity.ERROR,
        "The gencode flags do not build the entry's arch.",
        "The library would be named for one GPU and built for another.",
    ),
    "loader-rejects": Rule(
        Severity.WARNING,
        "kbuild can read this cake-build/1 manifest, and the package's own loader cannot.",
        "It takes only plain JSON without a byte-order mark, targets in lower case, and a digest for each source.",
    ),
    "builder-rejects": Rule(
        Severity.ERROR,
        "kbuild can read this build.toml, and kernel-builder stops on it.",
        "Usually a release in the kernel's range offers none of its capabilities. A key or a dependency that the "
        "builder does not know is a warning, since a newer builder may.",
    ),
    "unlisted-source": Rule(
        Severity.NOTE,
        "A .cu file lies among a manifest's sources, and no entry lists or includes it.",
        "Nothing checks it. `kbuild init --update` adds it, and `exclude` in the configuration passes over it.",
    ),
    "unknown-dependency": Rule(
        Severity.ERROR,
        "A name in depends is neither built in nor mapped to folders.",
        "torch, python, pybind11, tvm-ffi and cutlass are built in. Others go under [tool.kbuild.dependencies].",
    ),
    "unknown-target": Rule(
        Severity.ERROR,
        "No known release has this target.",
        "It is a warning if min_cuda is newer than the tables, since the target may be too.",
    ),
    "unknown-release": Rule(
        Severity.ERROR,
        "min_cuda or max_cuda is not a CUDA release, or they are in the wrong order.",
        'Write releases as "12.9". There is no 12.7, and 12.10 is not 12.1.',
    ),
    "release-beyond-tables": Rule(
        Severity.NOTE,
        "A declared release is outside the range that the tables were measured on.",
        "It is treated as the nearest known release.",
    ),
    "toolkit-min-mismatch": Rule(
        Severity.ERROR,
        "requires.cuda_toolkit.min is not the lowest min_cuda of the manifest.",
        "`--fix` raises a value that is too low. One that is too high is a warning, and is left alone.",
    ),
    "unused-suppression": Rule(
        Severity.WARNING, "A suppression hides nothing.", "Remove it, so that it cannot hide a later fault."
    ),
    "foreign-file": Rule(
        Severity.NOTE, "A file has a manifest's name and belongs to some other tool.", "It is passed over."
    ),
}
