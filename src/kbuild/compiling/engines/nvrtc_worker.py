"""Compiles with NVRTC, one pickled request after another. It runs as a script, and imports nothing of kbuild's."""

from __future__ import annotations

import os
import sys

# This folder's modules must not shadow the standard library's, or `cuda`.
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != os.path.dirname(os.path.abspath(__file__))]

import ctypes
import pickle
import tempfile
from typing import Any

# Makes the front end print the files that it opens to stderr. NVRTC has no depfile.
_LIST_INCLUDES = "-Xcudafe=-H"
_BUILT_IN = "__nv_"

# The output (None on failure), the log, the files read, whether a failure is transient, and the PTX of a cubin.
Reply = tuple[bytes | None, str, tuple[str, ...] | None, bool, bytes]


def _fetch(program: Any, size_of: Any, get: Any) -> bytes:
    """Reads one of a program's buffers, given NVRTC's functions for its size and its content."""
    buffer = bytearray(size_of(program)[1])
    get(program, buffer)
    return bytes(buffer)


def _compile(nvrtc: Any, root: str, source: str, appended_source: str, options: list[str], emit: str) -> Reply:
    os.chdir(root)
    with open(source, "rb") as stream:
        text = stream.read().removeprefix(b"\xef\xbb\xbf") + appended_source.encode()
    program = nvrtc.nvrtcCreateProgram(text, os.fsencode(source), 0, [], [])[1]
    encoded_options = [os.fsencode(option) for option in (*options, _LIST_INCLUDES)]
    with tempfile.TemporaryFile() as listing:
        os.dup2(listing.fileno(), 2)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded_options), encoded_options)
        listing.seek(0)
        lines = [line.lstrip(" ") for line in os.fsdecode(listing.read()).splitlines()]
    raw_log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
    log = raw_log.rstrip(b"\0").decode(errors="replace")
    output = ptx = b""
    if status == 0:
        ptx = _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
        output = ptx if emit == "ptx" else _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    nvrtc.nvrtcDestroyProgram(program)
    read = (source, *(line for line in lines if not line.startswith(_BUILT_IN)))
    is_list_complete = any(line.startswith(_BUILT_IN) for line in lines) and "cannot open source file" not in log
    if not output and not log:
        log = f"error: {status.name}"
    return (
        output or None,
        log,
        read if is_list_complete else None,
        "MEMORY" in status.name,
        b"" if emit == "ptx" else ptx,
    )


def main() -> None:
    """Loads the NVRTC libraries named in the arguments, and answers requests until stdin closes."""
    # Replies get a private copy of stdout, so that nothing NVRTC prints can corrupt them.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        # cuda.bindings uses whichever NVRTC the process already has.
        for library in sys.argv[1:]:
            ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
        from cuda.bindings import nvrtc

        problem = ""
    except (OSError, ImportError) as error:
        problem = f"error: NVRTC cannot be loaded: {error}"
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = (None, problem, None, True, b"") if problem else _compile(nvrtc, *request)
        except (OSError, RuntimeError) as error:
            reply = (None, f"error: {error}", None, True, b"")
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
