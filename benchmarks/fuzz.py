"""Coverage-guided fuzzing of the parsers, with atheris. Only a `KbuildError` is an acceptable way to stop.

usage: fuzz.py manifest|source|ptx SECONDS
"""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

import atheris
from common import WORK

with atheris.instrument_imports(include=["kbuild"]):
    from kbuild.analysis import settings, unit
    from kbuild.analysis.detect import ptx_needs
    from kbuild.cuda import commandline, releases, targets
    from kbuild.errors import KbuildError
    from kbuild.manifest import edit, load
    from kbuild.manifest.document import Document
    from kbuild.rules import structural
    from kbuild.sources.reader import Reader

REPOSITORY = Path(__file__).parent.parent
FOLDER = WORK / f"fuzz-{sys.argv[1]}"


def manifest(data: bytes) -> None:
    """The JSON and TOML locators, both formats, the flag parser and the editor."""
    with contextlib.suppress(KbuildError):
        loaded = load.parse(Document(str(FOLDER / ("m.json" if data.lstrip()[:1] in b"{/" else "m.toml")), data))
        list(structural.findings(loaded, loaded.entries, Reader()))
        for entry in loaded.entries:
            commandline.parse(entry.flags.on(releases.known()[-1]))
        edit.plan(loaded, {entry.name: releases.known()[-1] for entry in loaded.entries}).diff()


def source(data: bytes) -> None:
    """The preprocessor, the C++ reader and the asm reader."""
    (FOLDER / "k.cu").write_bytes(data)
    variants = [(settings.of_flags((), str(FOLDER), ()), targets.available("sm_100a"))]
    unit.analyse(Reader(), str(FOLDER / "k.cu"), str(FOLDER), "sm_100a", variants, thorough=True)


def ptx(data: bytes) -> None:
    list(ptx_needs.of_module(data.decode("latin-1"), "sm_100a"))
    ptx_needs.of_asm(data.decode("latin-1"), {"%0": "imm", "%1": "64"}, "sm_90a")


def seeds() -> list[bytes]:
    patterns = {
        "manifest": ("manifests/*.json", "docs/demo/*.toml"),
        "source": ("tests/**/*.cu", "kernels_src/*.cu"),
        "ptx": ("*/*.ptx",),
    }
    found = [path.read_bytes() for pattern in patterns[sys.argv[1]] for path in REPOSITORY.glob(pattern)]
    sys.path.append(str(REPOSITORY / "tests"))
    import samples

    return found + [text.encode() for text in samples.for_fuzzing(sys.argv[1])]


(FOLDER / "corpus").mkdir(parents=True, exist_ok=True)
for index, seed in enumerate(seeds()):
    (FOLDER / "corpus" / f"seed-{index}").write_bytes(seed)
options = [f"-max_total_time={sys.argv[2]}", "-timeout=20", "-max_len=3000", f"-artifact_prefix={FOLDER}/"]
atheris.Setup([sys.argv[0], str(FOLDER / "corpus"), *options], globals()[sys.argv[1]])
atheris.Fuzz()
