"""Coverage-guided fuzzing of the parsers, with atheris. Only a `KbuildError` is an acceptable way to stop.

usage: fuzz.py manifest|source|ptx|commands|depfile|cached|archive|lock|binary SECONDS
"""

from __future__ import annotations

import bz2
import contextlib
import gzip
import json
import lzma
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import atheris
from common import WORK

with atheris.instrument_imports(include=["kbuild"]):
    from kbuild.audit import result as audits
    from kbuild.cache import archive as archives
    from kbuild.cache import item as items
    from kbuild.cache.evidence import Observer, Site, StoredEvidence
    from kbuild.cache.store import Store
    from kbuild.checking import lock_verdicts
    from kbuild.checking.analysis import settings, unit
    from kbuild.checking.analysis.detect import ptx_needs
    from kbuild.checking.rules import structural
    from kbuild.cli.render import audit_fields
    from kbuild.cuda import commandline, releases, signatures, targets
    from kbuild.errors import KbuildError
    from kbuild.init import compile_commands
    from kbuild.nvcc.depfile import read as read_depfile
    from kbuild.project.lock import file as lock_file
    from kbuild.project.manifest import edit, load
    from kbuild.project.manifest.document import Document
    from kbuild.project.sources.reader import Reader
    from kbuild.system import checksummed, files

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


def _written(name: str, data: bytes) -> str:
    (FOLDER / name).write_bytes(data)
    return str(FOLDER / name)


def commands(data: bytes) -> None:
    with contextlib.suppress(KbuildError):
        list(compile_commands.read(_written("compile_commands.json", data), str(FOLDER)))


def depfile(data: bytes) -> None:
    reader = Reader()
    for path in read_depfile(_written("deps", data)) or ():
        reader.digest(files.joined(str(FOLDER), path))


def cached(data: bytes) -> None:
    """Both forms of an entry. The checksum and the compression are applied here, or few inputs would get past them."""
    for packed in (data, b"\n".join([items.FORMAT.encode(), b"unsigned", zlib.compress(data, 0)])):
        with contextlib.suppress(ValueError):
            signatures.parse(items.unpack(packed, None).record.signatures)
    record, _, rest = data.partition(b"\n")
    Observer({}).stored_stale_reason(StoredEvidence({}, rest.partition(b"\n")[0]), Site(str(FOLDER)))
    STORE.write(ITEM.record.key, ".json", files.digest(record).encode() + b"\n" + record, sync=False)
    STORE.get(ITEM.record.key)
    checksummed.read(_written("note", data))


def archive(data: bytes) -> None:
    """Each header's checksum is mended, for the same reason."""
    blocks = [bytearray(data[start : start + 512]) for start in range(0, len(data), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b"%06o\0 " % (sum(block[:148]) + sum(block[156:]) + 8 * ord(" "))
    with contextlib.suppress(KbuildError):
        archives.import_into(STORE, _written("archive.tar", b"".join(blocks)), None)


def lock(data: bytes) -> None:
    records = lock_file.parse(data).records | dict(lock_file.salvage(_written("kbuild.lock", data)))
    assert lock_file.parse(lock_file.spelled(records)).damage is None
    for proof in records.values():
        list(lock_verdicts.requirements(ENTRY, proof, []))
        proof.proves_floor_of(ENTRY)


def binary(data: bytes) -> None:
    path = _written("k.ptx" if b".version" in data[:300] and data[:2] == b"//" else "k.so", data)
    with contextlib.suppress(KbuildError):
        audit_fields.fields(audits.audit(audits.Question([path], [path], driver=570, with_kernels=True)))


def _binaries() -> list[bytes]:
    """It needs nvcc on PATH."""
    (FOLDER / "k.cu").write_text(
        "template <int> __global__ void k(int* p) { *p = 1; } template __global__ void k<1>(int*);"
        '\n#include <cstdio>\n__global__ void stub() { printf("no"); __trap(); }'
    )
    found = []
    kinds = ("-cubin", "-ptx", "-fatbin", "-fatbin --no-compress", "-fatbin --compress-mode=speed", "-c", "-lib")
    for flags in (*kinds, "-fatbin --concat -gencode=arch=compute_80,code=sm_80"):
        subprocess.run(["nvcc", "-arch=sm_90a", *flags.split(), "k.cu", "-o", "built"], cwd=FOLDER, check=True)
        found.append((FOLDER / "built").read_bytes())
        (FOLDER / "built").unlink()
    with zipfile.ZipFile(FOLDER / "k.whl", "w") as wheel:
        wheel.writestr("k.fatbin", found[2])
    # As data, in an ELF object and in one for Windows.
    (FOLDER / "data").write_bytes(b"\0".join(found[:3]))
    for kind in ("elf64-x86-64", "pe-x86-64"):
        subprocess.run(["objcopy", "-I", "binary", "-O", kind, "data", "data.o"], cwd=FOLDER, check=True)
        found.append((FOLDER / "data.o").read_bytes())
    found.append(b"!<arch>\n" + f"{'#1/4':<48}{4 + len(found[0]):<10}`\nk.o\0".encode() + found[0])
    return [*found, (FOLDER / "k.whl").read_bytes()]


def seeds() -> list[bytes]:
    import samples

    if sys.argv[1] == "binary":
        return _binaries()
    patterns = {
        "manifest": ("manifests/*.json", "docs/demo/*.toml"),
        "source": ("tests/**/*.cu", "kernels_src/*.cu"),
        "ptx": ("*/*.ptx",),
        "lock": ("manifests/*.lock",),
    }
    found = [path.read_bytes() for pattern in patterns.get(sys.argv[1], ()) for path in REPOSITORY.glob(pattern)]
    if sys.argv[1] == "cached":
        return [
            items.pack(ITEM, None),
            b"\n".join([json.dumps(ITEM.record.to_json()).encode(), ITEM.system, ITEM.output]),
        ]
    if sys.argv[1] == "archive":
        archives.export(STORE, [ITEM.record.key], str(FOLDER / "archive.tar"), None)
        whole = (FOLDER / "archive.tar").read_bytes()[:2560]
        return [whole, gzip.compress(whole), lzma.compress(whole), bz2.compress(whole)]
    return found + [text.encode() for text in samples.for_fuzzing(sys.argv[1])]


ENTRY = load.load(str(REPOSITORY / "docs/demo/kbuild.toml")).entries[0]
STORE, _SYSTEM = Store(FOLDER / "cache"), b'[{"<cuda0>/cuda.h": "0"}, ["cuda.h"]]'
_DIGESTS = {"key": "0" * 64, "recipe": "1" * 64, "output": files.digest(b"cubin"), "system": files.digest(_SYSTEM)}
_RECORD = items.Record(
    **_DIGESTS, suffix=".cubin", ok=True, log="", inputs={"k.cu": "2"}, visible="", signatures="k f32"
)
STORE.put(ITEM := items.Item(_RECORD, b"cubin", _SYSTEM))
(FOLDER / "corpus").mkdir(parents=True, exist_ok=True)
for index, seed in enumerate(seeds()):
    (FOLDER / "corpus" / f"seed-{index}").write_bytes(seed)
longest = 30_000 if sys.argv[1] == "binary" else 3000
options = [f"-max_total_time={sys.argv[2]}", "-timeout=20", f"-max_len={longest}", f"-artifact_prefix={FOLDER}/"]
atheris.Setup([sys.argv[0], str(FOLDER / "corpus"), *options], globals()[sys.argv[1]])
atheris.Fuzz()
