"""Edits the line markers in the launch stubs, which cicc writes and the host compiler includes.

The markers name the lines of the kernels, so they are out of date in a stub that comes from the cache.
"""

from __future__ import annotations

import re

OPTION = "--stub_file_name"
SUFFIX = ".stub.c"
# This replaces the file's name in a marker, so that a diagnostic which would name an outdated line can be recognised.
UNPLACED_FILE_NAME = b"kbuild-unplaced-stub"
_MARKER = re.compile(rb"^# *(?:line +)?\d+.*\n", re.M)


def has_lines(stub: bytes) -> bool:
    return bool(_MARKER.search(stub))


def without_lines(stub: bytes) -> bytes:
    """Returns the stub with every line marker pointing at `UNPLACED_FILE_NAME`."""
    return _MARKER.sub(b'# 1 "%s"\n' % UNPLACED_FILE_NAME, stub)
