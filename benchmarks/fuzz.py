"""Fuzzes the parsers with atheris, guided by coverage. Any exception other than a `KbuildError` is a failure.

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
PARSER = sys.argv[1]  # the name of the function below that atheris calls
FOLDER = WORK / f"fuzz-{PARSER}"


def manifest(data: bytes) -> None:
    """Fuzzes the JSON and TOML locators, both manifest formats, the flag parser and the editor."""
    name = "m.json" if data.lstrip()[:1] in b"{/" else "m.toml"
    with contextlib.suppress(KbuildError):
        loaded = load.parse(Document(str(FOLDER / name), data))
        list(structural.check_manifest(loaded, loaded.entries, Reader()))
        for entry in loaded.entries:
            commandline.parse(entry.flags.on(releases.known()[-1]))
        edit.plan(loaded, {entry.name: releases.known()[-1] for entry in loaded.entries}).diff()


def source(data: bytes) -> None:
    """Fuzzes the preprocessor, the C++ reader and the asm reader."""
    (FOLDER / "k.cu").write_bytes(data)
    variants = [(settings.from_flags((), str(FOLDER), ()), targets.available("sm_100a"))]
    unit.analyse(Reader(), str(FOLDER / "k.cu"), str(FOLDER), "sm_100a", variants, thorough=True)


def ptx(data: bytes) -> None:
    """Fuzzes the PTX reader, with the input as a module and as an inline `asm` statement."""
    list(ptx_needs.module_needs(data.decode("latin-1"), "sm_100a"))
    ptx_needs.asm_needs(data.decode("latin-1"), {"%0": "imm", "%1": "64"}, "sm_90a")


def _write(name: str, data: bytes) -> str:
    (FOLDER / name).write_bytes(data)
    return str(FOLDER / name)


def commands(data: bytes) -> None:
    """Fuzzes the reader of compile_commands.json."""
    with contextlib.suppress(KbuildError):
        list(compile_commands.read(_write("compile_commands.json", data), {}))


def depfile(data: bytes) -> None:
    """Fuzzes the reader of depfiles, and the lookup of the paths that they list."""
    reader = Reader()
    for path in read_depfile(_write("deps", data)) or ():
        reader.digest(files.joined(str(FOLDER), path))


def cached(data: bytes) -> None:
    """Fuzzes both forms of a cache entry: packed, and as files in the store.

    The checksum and the compression are applied here, because few random inputs would get past them.
    """
    for packed in (data, b"\n".join([items.FORMAT.encode(), b"unsigned", zlib.compress(data, 0)])):
        with contextlib.suppress(ValueError):
            signatures.parse(items.unpack(packed, None).record.signatures)
    record, _, rest = data.partition(b"\n")
    Observer({}).stored_stale_reason(StoredEvidence({}, rest.partition(b"\n")[0]), Site(str(FOLDER)))
    STORE.write(ITEM.record.key, ".json", files.digest(record).encode() + b"\n" + record, sync=False)
    STORE.get(ITEM.record.key)
    checksummed.read(_write("note", data))


def archive(data: bytes) -> None:
    """Fuzzes the import of a cache archive. Each tar header's checksum is corrected, or few inputs would pass it."""
    blocks = [bytearray(data[start : start + 512]) for start in range(0, len(data), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b"%06o\0 " % (sum(block[:148]) + sum(block[156:]) + 8 * ord(" "))
    with contextlib.suppress(KbuildError):
        archives.import_into(STORE, _write("archive.tar", b"".join(blocks)), None)


def lock(data: bytes) -> None:
    """Fuzzes the lock file's reader, its writer, and the use of its records."""
    records = lock_file.parse(data).records | dict(lock_file.salvage(_write("kbuild.lock", data)))
    assert lock_file.parse(lock_file.format_lock(records)).damage is None
    for proof in records.values():
        list(lock_verdicts.apply_proof(ENTRY, proof, []))
        proof.proves_floor_of(ENTRY)


def binary(data: bytes) -> None:
    """Fuzzes `audit`."""
    is_ptx = data.startswith(b"//") and b".version" in data[:300]
    path = _write("k.ptx" if is_ptx else "k.so", data)
    with contextlib.suppress(KbuildError):
        audit_fields.fields(audits.audit(audits.AuditRequest([path], [path], driver=570, with_kernels=True)))


def _build_binaries() -> list[bytes]:
    """Builds one binary of each kind that `audit` reads. It needs nvcc on PATH."""
    (FOLDER / "k.cu").write_text(
        "template <int> __global__ void k(int* p) { *p = 1; } template __global__ void k<1>(int*);"
        '\n#include <cstdio>\n__global__ void stub() { printf("no"); __trap(); }'
    )
    binaries = []
    kinds = ("-cubin", "-ptx", "-fatbin", "-fatbin --no-compress", "-fatbin --compress-mode=speed", "-c", "-lib")
    for flags in (*kinds, "-fatbin --concat -gencode=arch=compute_80,code=sm_80"):
        subprocess.run(["nvcc", "-arch=sm_90a", *flags.split(), "k.cu", "-o", "built"], cwd=FOLDER, check=True)
        binaries.append((FOLDER / "built").read_bytes())
        (FOLDER / "built").unlink()
    cubin, ptx_text, fatbin = binaries[:3]
    with zipfile.ZipFile(FOLDER / "k.whl", "w") as wheel:
        wheel.writestr("k.fatbin", fatbin)
    # Embed the images as plain data, in an ELF object and in a Windows object.
    (FOLDER / "data").write_bytes(b"\0".join([cubin, ptx_text, fatbin]))
    for kind in ("elf64-x86-64", "pe-x86-64"):
        subprocess.run(["objcopy", "-I", "binary", "-O", kind, "data", "data.o"], cwd=FOLDER, check=True)
        binaries.append((FOLDER / "data.o").read_bytes())
    # A BSD archive, which stores a member's name in front of its content.
    binaries.append(b"!<arch>\n" + f"{'#1/4':<48}{4 + len(cubin):<10}`\nk.o\0".encode() + cubin)
    return [*binaries, (FOLDER / "k.whl").read_bytes()]


def seeds() -> list[bytes]:
    """Returns the inputs that the fuzzer starts from."""
    import samples

    if PARSER == "binary":
        return _build_binaries()
    patterns = {
        "manifest": ("manifests/*.json", "docs/demo/*.toml"),
        "source": ("tests/**/*.cu", "kernels_src/*.cu"),
        "ptx": ("*/*.ptx",),
        "lock": ("manifests/*.lock",),
    }
    if PARSER == "cached":
        return [
            items.pack(ITEM, None),
            b"\n".join([json.dumps(ITEM.record.to_json()).encode(), ITEM.system, ITEM.output]),
        ]
    if PARSER == "archive":
        archives.export(STORE, [ITEM.record.key], str(FOLDER / "archive.tar"), None)
        tar = (FOLDER / "archive.tar").read_bytes()[:2560]
        return [tar, gzip.compress(tar), lzma.compress(tar), bz2.compress(tar)]
    inputs = []
    for pattern in patterns.get(PARSER, ()):
        inputs += [path.read_bytes() for path in REPOSITORY.glob(pattern)]
    return inputs + [text.encode() for text in samples.for_fuzzing(PARSER)]


ENTRY = load.load(str(REPOSITORY / "docs/demo/kbuild.toml")).entries[0]
STORE = Store(FOLDER / "cache")
_SYSTEM = b'[{"<cuda0>/cuda.h": "0"}, ["cuda.h"]]'
_DIGESTS = {"key": "0" * 64, "recipe": "1" * 64, "output": files.digest(b"cubin"), "system": files.digest(_SYSTEM)}
_RECORD = items.Record(
    **_DIGESTS, suffix=".cubin", ok=True, log="", inputs={"k.cu": "2"}, visible="", signatures="k f32"
)
ITEM = items.Item(_RECORD, b"cubin", _SYSTEM)
STORE.put(ITEM)
(FOLDER / "corpus").mkdir(parents=True, exist_ok=True)
for index, seed in enumerate(seeds()):
    (FOLDER / "corpus" / f"seed-{index}").write_bytes(seed)
max_length = 30_000 if PARSER == "binary" else 3000
options = [f"-max_total_time={sys.argv[2]}", "-timeout=20", f"-max_len={max_length}", f"-artifact_prefix={FOLDER}/"]
atheris.Setup([sys.argv[0], str(FOLDER / "corpus"), *options], globals()[PARSER])
atheris.Fuzz()
