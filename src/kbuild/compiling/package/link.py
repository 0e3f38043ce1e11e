"""Links objects into a shared library, also with toolkits that lack `libcudart.so` and the driver's stub."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.cache import evidence
from kbuild.cache.evidence import Evidence, Site
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.keys import search_paths
from kbuild.cuda import commandline, targets
from kbuild.project.dependencies import tvm_ffi
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.reader import Reader
from kbuild.system import files
from kbuild.system import scratch as scratches
from kbuild.system.processes import Processes

_DRIVER_FUNCTION = re.compile(rb"(?<=\0)cu[A-Z]\w+(?=\0)")
_OPENED = re.compile(r"[Aa]ttempt to open (.+) (?:succeeded|failed)$|^opened script file (.+)$", re.M)
# They change what the linker finds, or what it writes.
VARIABLES = ("LIBRARY_PATH", "LD_RUN_PATH", "LDEMULATION", "GNUTARGET")
# Nanoseconds by which a file's time may lag behind the clock.
_CLOCK_TICK = 20_000_000


def _library(compilers: Compilers, *patterns: str) -> Path | None:
    found = (
        path
        for pattern in patterns
        for folder in compilers.toolkit.library_dirs
        for path in sorted(folder.glob(pattern))
    )
    return next(found, None)


class Linked(NamedTuple):
    output: bytes | None  # None if it failed
    log: str
    evidence: Evidence | None = None  # None if the linker did not say what it read, or that changed meanwhile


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
    """Digests the files that the flags plainly name, for a library's recipe. `Linked.evidence` has them all."""
    folders = [word[2:] for word in words if word.startswith("-L")]
    names = [word for word in words if word.endswith((".a", ".o"))]
    names += [os.path.join(folder, f"lib{word[2:]}.a") for word in words if word.startswith("-l") for folder in folders]
    return {name: files.digest_of(entry.locate(name)) for name in names}


def _evidence(said: str, entry: Entry, scratch: str, environment: Mapping[str, str], started: int) -> Evidence | None:
    """A file that was missed counts too: if it appears, the linker takes it in the place of a later one."""
    names = {opened or script for opened, script in _OPENED.findall(said)}
    if not names:
        return None
    words = (*entry.link_flags, *(one for word in entry.link_flags for one in word.split(",")))
    names.update(search_paths.named_files(words, entry.root, Reader()))
    site = Site(entry.root)
    found = evidence.observe((name for name in sorted(names) if not name.startswith(scratch)), site)
    states = (files.state(site.locate(path)) for path in found.files)
    if any(state is None or state.changed >= started - _CLOCK_TICK for state in states):
        return None
    return found._replace(variables={name: environment.get(name) for name in VARIABLES})


def link(
    entry: Entry, objects: Sequence[bytes], embedded: bytes | None, compilers: Compilers, processes: Processes
) -> Linked:
    compiler = compilers.host("g++", entry.flags.on(compilers.toolkit.release)).program
    with scratches.folder() as scratch:
        environment: Mapping[str, str] = {**compilers.environment, "TMPDIR": scratch, "LC_ALL": "C"}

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
        last = [compiler, *inputs, *link_flags(entry, compilers), *extra, "-o", output]
        for command in commands:
            if (done := processes.run(command, entry.root, environment)).status:
                return Linked(None, done.log.replace(scratch + os.sep, ""))
        started = time.time_ns()
        verbose = processes.run([*last, "-Wl,--verbose"], entry.root, environment)
        if verbose.status and (done := processes.run(last, entry.root, environment)).status:
            return Linked(None, done.log.replace(scratch + os.sep, ""))
        return Linked(Path(output).read_bytes(), "", _evidence(verbose.log, entry, scratch, environment, started))
