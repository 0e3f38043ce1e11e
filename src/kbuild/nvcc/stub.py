"""The launch stubs, which cicc writes and the host compiler includes. They name the lines of their kernels."""

from __future__ import annotations

import re

OPTION = "--stub_file_name"
SUFFIX = ".stub.c"
# In the place of a file's name, so that a diagnostic which would name a line of the past shows itself.
UNPLACED = b"kbuild-unplaced-stub"
_MARKER = re.compile(rb"^# *(?:line +)?\d+.*\n", re.M)


def has_lines(stub: bytes) -> bool:
    return bool(_MARKER.search(stub))


def without_lines(stub: bytes) -> bytes:
    return _MARKER.sub(b'# 1 "%s"\n' % UNPLACED, stub)
