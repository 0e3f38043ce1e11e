"""Links objects into a shared library, also with toolkits that lack `libcudart.so` and the driver's stub."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kbuild.build.compilers import Compilers
from kbuild.build.engines.process import Processes
from kbuild.build.job import Outcome
from kbuild.cuda import commandline, targets
from kbuild.external import tvm_ffi
from kbuild.manifest.model import Entry
from kbuild.system import files

_DRIVER_FUNCTION = re.compile(rb"(?<=\0)cu[A-Z]\w+(?=\0)")


def _library(compilers: Compilers, *patterns: str) -> Path | None:
    found = (
        path
        for pattern in patterns
        for folder in compilers.toolkit.library_dirs
        for path in sorted(folder.glob(pattern))
    )
    return next(found, None)


def link_flags(entry: Entry, compilers: Compilers) -> list[str]:
    """The manifest's flags, less `-lcuda`, with the toolkit's libraries named by their paths."""
    words = ["-shared"]
    for flag in entry.link_flags:
        found = (
            _library(compilers, f"lib{flag[2:]}.so", f"lib{flag[2:]}.so.*")
            if re.fullmatch(r"-l(?:cu|nv)\w+", flag)
            else None
        )
        if found and flag != "-lcuda":
            words += [str(found), f"-Wl,--enable-new-dtags,-rpath,{found.parent}"]
        elif flag not in ("-shared", "-lcuda"):
            words.append(flag)
    return [*words, *(f"-L{folder}" for folder in compilers.toolkit.library_dirs)]


def linked_files(entry: Entry, words: Sequence[str]) -> dict[str, str | None]:
    """The archives and objects that the flags bring in, whose contents end up in the library."""
    folders = [word[2:] for word in words if word.startswith("-L")]
    names = [word for word in words if word.endswith((".a", ".o"))]
    names += [os.path.join(folder, f"lib{word[2:]}.a") for word in words if word.startswith("-l") for folder in folders]
    return {name: files.digest_of(entry.locate(name)) for name in names}


def link(
    entry: Entry, objects: Sequence[bytes], embedded: bytes | None, compilers: Compilers, processes: Processes
) -> Outcome:
    compiler = compilers.host("g++", entry.flags.on(compilers.toolkit.release)).program
    with tempfile.TemporaryDirectory(prefix="kbuild-") as scratch:
        environment: Mapping[str, str] = {**compilers.environment, "TMPDIR": scratch}

        def written(name: str, content: bytes) -> str:
            Path(scratch, name).write_bytes(content)
            return os.path.join(scratch, name)

        inputs = [written(f"{index}.o", content) for index, content in enumerate(objects)]
        commands, extra = [], []
        if commandline.parse(entry.flags.on(compilers.toolkit.release)).is_relocatable:
            device = os.path.join(scratch, "device.o")
            commands.append(
                [
                    str(compilers.toolkit.nvcc),
                    "-dlink",
                    targets.gencode(entry.arch),
                    "-Xcompiler=-fPIC",
                    *inputs,
                    "-o",
                    device,
                ]
            )
            inputs, extra = [*inputs, device], ["-lcudadevrt"]
        if embedded is not None:
            inputs.append(written("cubin.s", tvm_ffi.embedding(entry.program, written("cubin", embedded)).encode()))
        called = sorted({name.decode() for content in objects for name in _DRIVER_FUNCTION.findall(content)})
        if "-lcuda" in entry.link_flags and called:
            # Only a library that calls the driver depends on it, so the others load on machines that have none.
            stub = written(
                "stub.s", "".join(f".globl {name}\n.type {name},%function\n{name}:\n" for name in called).encode()
            )
            extra += ["-Wl,--as-needed", os.path.join(scratch, "libcuda.so")]
            commands.append(
                [compiler, "-shared", "-nostdlib", "-Wl,-soname,libcuda.so.1,-z,noexecstack", stub, "-o", extra[-1]]
            )
        output = os.path.join(scratch, "library.so")
        commands.append([compiler, *inputs, *link_flags(entry, compilers), *extra, "-o", output])
        for command in commands:
            status, log = processes.run(command, entry.root, environment)
            if status:
                return Outcome(None, log.replace(scratch + os.sep, ""), None)
        return Outcome(Path(output).read_bytes(), "", None)
