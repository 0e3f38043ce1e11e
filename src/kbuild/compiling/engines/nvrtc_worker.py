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

# The front end's own list of the files that it opens: NVRTC's equal of a depfile.
_LIST_INCLUDES = "-Xcudafe=-H"
_BUILT_IN = "__nv_"

Reply = tuple[bytes | None, str, tuple[str, ...] | None, bool, bytes]


def _fetched(program: Any, size_of: Any, get: Any) -> bytes:
    buffer = bytearray(size_of(program)[1])
    get(program, buffer)
    return bytes(buffer)


def _compile(nvrtc: Any, root: str, source: str, ending: str, options: list[str], emit: str) -> Reply:
    os.chdir(root)
    with open(source, "rb") as stream:
        text = stream.read().removeprefix(b"\xef\xbb\xbf") + ending.encode()
    program = nvrtc.nvrtcCreateProgram(text, os.fsencode(source), 0, [], [])[1]
    encoded = [os.fsencode(option) for option in (*options, _LIST_INCLUDES)]
    with tempfile.TemporaryFile() as listing:
        os.dup2(listing.fileno(), 2)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        listing.seek(0)
        lines = [line.lstrip(" ") for line in os.fsdecode(listing.read()).splitlines()]
    log = (
        _fetched(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
    )
    output = ptx = b""
    if status == 0:
        ptx = _fetched(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
        output = ptx if emit == "ptx" else _fetched(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    nvrtc.nvrtcDestroyProgram(program)
    read = (source, *(line for line in lines if not line.startswith(_BUILT_IN)))
    is_listed = any(line.startswith(_BUILT_IN) for line in lines) and "cannot open source file" not in log
    return (
        output or None,
        log if output or log else f"error: {status.name}",
        read if is_listed else None,
        "MEMORY" in status.name,
        b"" if emit == "ptx" else ptx,
    )


def main() -> None:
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
