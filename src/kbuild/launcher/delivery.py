"""Hands a command's result to the build."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import NamedTuple

from kbuild.cache.evidence import CWD_PLACE, Site
from kbuild.cache.item import MultipartOutput
from kbuild.launcher import depfile
from kbuild.launcher.call import Bypass
from kbuild.system import files

STDOUT = "-"


class Destination(NamedTuple):
    """Says where a command wants its files. None of this is part of the cached result."""

    output: str  # empty if the command only lists dependencies
    depfile: str  # empty if none is wanted
    depfile_target: str
    has_phony_targets: bool
    keep_prefix: str | None  # for --keep, what stands before the name of each intermediate file


def _is_link_or_special(path: str) -> bool:
    if os.path.islink(path):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def _depfile(prerequisites: list[str], destination: Destination, site: Site) -> bytes:
    site = site._replace(places=(*site.places, (CWD_PLACE, site.root)))
    paths = [os.fsencode(site.locate(path) if path.startswith("<") else path) for path in prerequisites]
    return depfile.render(os.fsencode(destination.depfile_target), paths, phony=destination.has_phony_targets)


def deliver(packed: bytes, destination: Destination, site: Site) -> int:
    """Writes a result's files, prints its messages, and returns its status. Raises Bypass, before anything is printed.

    `compiling/engines/launched.py` describes the result.
    """
    facts, (stdout, stderr, output, *kept_files) = MultipartOutput.unpacked(packed)
    contents = dict(zip(facts["kept"], kept_files, strict=True))
    # Whoever wrote a shared cache must not get to choose where a file goes.
    if any(os.path.basename(name) != name for name in contents) or (contents and destination.keep_prefix is None):
        raise Bypass("its cache entry is damaged")
    contents = {f"{destination.keep_prefix}{name}": content for name, content in contents.items()}
    if facts["prerequisites"] and destination.depfile == STDOUT:
        stdout += _depfile(facts["prerequisites"], destination, site)
    elif facts["prerequisites"]:
        contents[destination.depfile] = _depfile(facts["prerequisites"], destination, site)
    if output:
        contents[destination.output] = output
    if any(map(_is_link_or_special, [*contents, destination.output])):
        raise Bypass("an output is not a plain file")
    try:
        for path, content in contents.items():
            files.write_atomically(path, content, sync=False)
        if facts["removes_output"] and os.path.exists(destination.output):
            os.unlink(destination.output)
    except OSError:
        raise Bypass("an output cannot be written") from None
    for stream, messages in ((sys.stdout, stdout), (sys.stderr, stderr)):
        with contextlib.suppress(OSError, AttributeError):
            stream.buffer.write(messages)
            stream.flush()
    return int(facts["status"])
