"""Handles the module id, which the front end puts in the names of a unit's internal symbols.

The id is made of the source's path and its first external definition. For a unit with no such definition, it ends in
a process id, and is called random here.
"""

from __future__ import annotations

import os
import re
import zlib

from kbuild.system import files

GENERATE = "--gen_module_id_file"
FILE = "--module_id_file_name"
PLACEHOLDER = b"_00000000_1_k_00000000"
_START = re.compile(rb"_[0-9a-f]{8}_(\d+)_")
_RANDOM_END = re.compile(rb"_[0-9a-f]{8}_\d+")
# An anonymous namespace, the namespace of internal names, and the prefix of a static kernel under -rdc.
_MARKS = (re.compile(rb"_GLOBAL__N_"), re.compile(rb"_INTERNAL_[0-9a-f]"), re.compile(rb"__nv_static_"))
_STATIC_PREFIX = re.compile(r"__nv_static_(\d{1,4})_")
_INTERNAL_NAMESPACE = re.compile(r"\b_INTERNAL_\w+::")


def fixed_part(module_id: bytes) -> bytes:
    """Returns the id without its random end, if it has one. nvcc could give a unit any id with the same fixed part."""
    start = _START.match(module_id)
    if not start:
        return module_id
    end = start.end() + int(start[1])
    return module_id[:end] if _RANDOM_END.fullmatch(module_id, end) else module_id


def is_random(module_id: bytes) -> bool:
    return fixed_part(module_id) != module_id


def path_hash(source_path: str) -> bytes:
    """Returns the start of the id of the source with this real path."""
    return b"_%08x_" % zlib.crc32(os.fsencode(source_path))


def random_end(seed: bytes) -> bytes:
    """Derives an end for a random id from a seed. All have the same length, so one can replace another."""
    return b"_%08x_%d" % (zlib.crc32(seed), 10000 + zlib.adler32(seed) % 90000)


def without_prefix(symbol: str) -> str:
    """Removes the id that stands before a static kernel's symbol."""
    prefix = _STATIC_PREFIX.match(symbol)
    if not prefix:
        return symbol
    name_start = prefix.end() + int(prefix[1]) + 1
    return symbol[name_start:] or symbol


def without_namespace(declaration: str) -> str:
    """Removes the namespace that holds the id from a demangled name."""
    return _INTERNAL_NAMESPACE.sub("", declaration)


def is_in(output: bytes, module_id: bytes = b"") -> bool:
    """Tells whether a compiler's output, or a symbol, holds a module id."""
    if any(mark.search(output) for mark in _MARKS):
        return True
    return bool(module_id) and fixed_part(module_id) in output


def read(path: str) -> bytes:
    """Returns the id in the file; empty if there is no file. For PTX alone, cicc writes one only if it needs it."""
    return files.read_file(path) if os.path.exists(path) else b""
