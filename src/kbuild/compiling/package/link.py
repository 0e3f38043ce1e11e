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
_OPENED_FILE = re.compile(r"[Aa]ttempt to open (.+) (?:succeeded|failed)$|^opened script file (.+)$", re.M)
# These variables change what the linker finds, or what it writes.
VARIABLES = ("LIBRARY_PATH", "LD_RUN_PATH", "LDEMULATION", "GNUTARGET")
# Nanoseconds by which a file's time may lag behind the clock.
_CLOCK_TICK = 20_000_000


def _toolkit_library(flag: str, compilers: Compilers) -> Path | None:
    """Returns the toolkit's shared library for a flag such as `-lcudart`, or None for any other flag."""
    if not re.fullmatch(r"-l(?:cu|nv)\w+", flag):
        return None
    name = flag.removeprefix("-l")
    for pattern in (f"lib{name}.so", f"lib{name}.so.*"):
        for folder in compilers.toolkit.library_dirs:
            if paths := sorted(folder.glob(pattern)):
                return paths[0]
    return None


class LinkResult(NamedTuple):
    """Holds a linked library and the evidence of its link, or the log of a failed link."""

    output: bytes | None  # None if it failed
    log: str
    evidence: Evidence | None = None  # None if the linker did not say what it read, or that changed meanwhile


def link_flags(entry: Entry, compilers: Compilers) -> list[str]:
    """Returns the manifest's link flags without `-lcuda`, and with the toolkit's libraries named by their paths."""
    words = ["-shared"]
    for flag in entry.link_flags:
        if flag in ("-shared", "-lcuda"):
            continue
        if library := _toolkit_library(flag, compilers):
            words += [str(library), f"-Wl,--enable-new-dtags,-rpath,{library.parent}"]
        else:
            words.append(flag)
    return [*words, *(f"-L{folder}" for folder in compilers.toolkit.library_dirs)]


def linked_files(entry: Entry, words: Sequence[str]) -> dict[str, str | None]:
    """Digests the files that the flags plainly name, for a library's recipe. `LinkResult.evidence` has them all."""
    folders = [word[2:] for word in words if word.startswith("-L")]
    names = [word for word in words if word.endswith((".a", ".o"))]
    for word in words:
        if word.startswith("-l"):
            names += (os.path.join(folder, f"lib{word[2:]}.a") for folder in folders)
    return {name: files.digest_of(entry.locate(name)) for name in names}


def _evidence(log: str, entry: Entry, scratch: str, environment: Mapping[str, str], started: int) -> Evidence | None:
    """Builds a link's evidence from the linker's verbose log. Returns None if that lists no files, or one changed.

    A file that was not found counts too: if it appears, the linker takes it instead of a later one.
    """
    names = {opened or script for opened, script in _OPENED_FILE.findall(log)}
    if not names:
        return None
    words = (*entry.link_flags, *(part for word in entry.link_flags for part in word.split(",")))
    names.update(search_paths.named_files(words, entry.root, Reader()))
    site = Site(entry.root)
    link_evidence = evidence.observe((name for name in sorted(names) if not name.startswith(scratch)), site)
    states = (files.state(site.locate(path)) for path in link_evidence.files)
    if any(state is None or state.changed >= started - _CLOCK_TICK for state in states):
        return None
    return link_evidence._replace(variables={name: environment.get(name) for name in VARIABLES})


def _write(folder: str, name: str, content: bytes) -> str:
    """Writes a file, and returns its path."""
    Path(folder, name).write_bytes(content)
    return os.path.join(folder, name)


def _driver_stub_command(compiler: str, functions: Sequence[str], scratch: str, output: str) -> list[str]:
    """Writes the source of a stand-in for `libcuda.so` with these functions, and returns the command that builds it."""
    assembly = "".join(f".globl {name}\n.type {name},%function\n{name}:\n" for name in functions)
    source = _write(scratch, "stub.s", assembly.encode())
    return [compiler, "-shared", "-nostdlib", "-Wl,-soname,libcuda.so.1,-z,noexecstack", source, "-o", output]


def link(
    entry: Entry, objects: Sequence[bytes], embedded: bytes | None, compilers: Compilers, processes: Processes
) -> LinkResult:
    """Links an entry's objects into a shared library. `embedded` is a cubin to include as data."""
    compile_flags = entry.flags.on(compilers.toolkit.release)
    compiler = compilers.host("g++", compile_flags).program
    with scratches.folder() as scratch:
        environment: Mapping[str, str] = {**compilers.environment, "TMPDIR": scratch, "LC_ALL": "C"}
        inputs = [_write(scratch, f"{index}.o", content) for index, content in enumerate(objects)]
        preparatory_commands = []
        extra_flags = []
        if commandline.parse(compile_flags).is_relocatable:
            device_object = os.path.join(scratch, "device.o")
            device_link = [str(compilers.toolkit.nvcc), "-dlink", targets.gencode(entry.arch), "-Xcompiler=-fPIC"]
            preparatory_commands.append([*device_link, *inputs, "-o", device_object])
            inputs.append(device_object)
            extra_flags.append("-lcudadevrt")
        if embedded is not None:
            assembly = tvm_ffi.embedding(entry.program, _write(scratch, "cubin", embedded))
            inputs.append(_write(scratch, "cubin.s", assembly.encode()))
        driver_functions = sorted({name.decode() for content in objects for name in _DRIVER_FUNCTION.findall(content)})
        if "-lcuda" in entry.link_flags and driver_functions:
            # Only a library that calls the driver depends on it, so the others load on machines that have none.
            stub = os.path.join(scratch, "libcuda.so")
            preparatory_commands.append(_driver_stub_command(compiler, driver_functions, scratch, stub))
            extra_flags += ["-Wl,--as-needed", stub]
        output = os.path.join(scratch, "library.so")
        link_command = [compiler, *inputs, *link_flags(entry, compilers), *extra_flags, "-o", output]
        for command in preparatory_commands:
            finished = processes.run(command, entry.root, environment)
            if finished.status:
                return LinkResult(None, finished.log.replace(scratch + os.sep, ""))
        started = time.time_ns()
        verbose_run = processes.run([*link_command, "-Wl,--verbose"], entry.root, environment)
        if verbose_run.status:
            # Link again without `--verbose`, whose output would bury the error.
            finished = processes.run(link_command, entry.root, environment)
            if finished.status:
                return LinkResult(None, finished.log.replace(scratch + os.sep, ""))
        content = Path(output).read_bytes()
        return LinkResult(content, "", _evidence(verbose_run.log, entry, scratch, environment, started))
