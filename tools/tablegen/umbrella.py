"""Includes as much of one part of a toolkit as can be included together, and takes the result apart."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda import targets
from kbuild.cuda.catalog import Part, part_of
from tablegen import common
from tablegen.frontend import FrontEnd

# Private headers come in through the public ones. The others need another product, or clash with a commoner one.
_LEFT_OUT = re.compile(
    r"(?:^|/)_|[dD]etails?/|\.inl$|^crt/|^[^/]*\.hpp$|/(?:tbb|omp)/|GL|gl_|VDPAU|vdpau|OpenCL|cuda_tile"
    r"|^(?:cublas|nvblas|nvToolsExt\w*)\.h$|^cuda/experimental/"
)
_MARK = re.compile(r'^#(?: \d+ "([^"]*)".*|(include|define|undef)(?:_next)? (.*)|.*)\n', re.M)
_INCLUDED = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(<[^>]*>|"[^"]*")', re.M)
_COMPLAINT = re.compile(r"^(/[^:\n]+):\d+:\d+: error: ", re.M)


class Preprocessed(NamedTuple):
    pieces: list[tuple[str | None, str]]  # the text, each piece with its file; None is the host's
    includes: dict[str, set[str]]  # for each file that was read, those that it includes
    macros: dict[str, tuple[str, set[str]]]  # for each macro in force at the end, its definition and its files
    complaining: set[str]  # the files with a live `#error`
    standard: dict[str, set[str]]  # for each file, the headers of the C++ library that it includes


def part_in(front: FrontEnd, name: str) -> Part:
    return Part.LIBRARIES if (front.libraries / name).exists() else part_of(name, ())


def resolved(spelled: str, includer: str, known: Mapping[str, object]) -> str | None:
    name = spelled[1:-1]
    places = [posixpath.normpath(posixpath.join(posixpath.dirname(includer), name))] if spelled[0] == '"' else []
    return next((place for place in (*places, name) if place in known), None)


def written_includes(front: FrontEnd, name: str) -> set[str]:
    """The toolkit's files that this one includes on any branch."""
    spellings = _INCLUDED.findall(front.shipped[name].read_bytes().decode("latin-1"))
    return {found for spelled in spellings if (found := resolved(spelled, name, front.shipped))}


def closure(includes: Mapping[str, Iterable[str]], start: str) -> set[str]:
    found, pending = {start}, [start]
    for name in pending:
        fresh = set(includes.get(name, ())) - found
        found |= fresh
        pending += fresh
    return found


def source(headers: Sequence[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in headers)


def preprocess(front: FrontEnd, headers: Sequence[str], target: str, dialect: str = "17") -> Preprocessed:
    done = front.run(source(headers), target, "-E", "-Xcompiler=-dD,-dI", dialect=dialect)
    pieces: list[tuple[str | None, str]] = []
    written: dict[str, set[str]] = defaultdict(set)
    macros: dict[str, tuple[str, set[str]]] = {}
    names: dict[str, str | None] = {}
    file, position = None, 0
    for mark in _MARK.finditer(done.stdout):
        if text := done.stdout[position : mark.start()].strip():
            pieces.append((file, text + "\n"))
        position = mark.end()
        if (path := mark[1]) is not None:
            file = names[path] if path in names else names.setdefault(path, front.name_of(path))
            written[file or ""] |= set()
        elif mark[2] == "include":
            written[file or ""].add(mark[3].strip())
        elif mark[2]:
            name = re.split(r"[ (]", mark[3], maxsplit=1)[0]
            homes = macros.pop(name, ("", set()))[1]
            if mark[2] == "define":
                macros[name] = (mark[3], homes | {file or ""})
    pieces.append((file, done.stdout[position:]))
    written.pop("", None)
    includes = {
        file: {found for spelled in listed if (found := resolved(spelled, file, written))}
        for file, listed in written.items()
    }
    complaining = {name for path in _COMPLAINT.findall(done.stderr) if (name := front.name_of(path))}
    standard = {
        file: {spelled[1:-1] for spelled in listed if re.fullmatch(r"<\w+>", spelled)}
        for file, listed in written.items()
    }
    return Preprocessed(pieces, includes, macros, complaining, standard)


def headers_of(front: FrontEnd, part: Part, target: str = "sm_90") -> list[str]:
    """The part's public headers, less those that cannot be included here."""
    wanted = sorted(name for name in front.shipped if part_in(front, name) is part and not _LEFT_OUT.search(name))

    # From the tables' oldest target on, all targets can include the same.
    target = target if targets.is_below_range(target) else "sm_90"

    def prune() -> list[str]:
        graph = {name: written_includes(front, name) for name in front.shipped}
        # The broad headers go first, since a narrow one may count on them.
        left = sorted(wanted, key=lambda name: -len(closure(graph, name)))
        while (said := front.run(source(left), target, "-E", "-o", "/dev/null")).returncode:
            blamed = re.findall(r"probe\.cu:(\d+)", said.stderr[: said.stderr.find("error")])
            del left[int(blamed[-1]) - 1]
        return left

    return common.saved(front.toolkit, ["broadest first", wanted, target], prune)
