"""Preprocesses an umbrella source, which includes as much of one part of a toolkit as can be included together."""

from __future__ import annotations

import functools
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
_ERROR = re.compile(r"^(/[^:\n]+):\d+:\d+: error: ", re.M)


class Preprocessed(NamedTuple):
    """Holds the preprocessor's output, taken apart by file."""

    pieces: list[tuple[str | None, str]]  # the text, each piece with its file; None is the host's
    includes: dict[str, set[str]]  # for each file that was read, those that it includes
    macros: dict[str, tuple[str, set[str]]]  # for each macro in force at the end, its definition and its files
    with_errors: set[str]  # the files with a live `#error`
    standard: dict[str, set[str]]  # for each file, the headers of the C++ library that it includes


def part_in(front: FrontEnd, name: str) -> Part:
    """Returns the part that a header belongs to in this release."""
    return Part.LIBRARIES if (front.libraries / name).exists() else part_of(name, ())


def _resolve_include(spelling: str, includer: str, known: Mapping[str, object]) -> str | None:
    """Returns the known file that an include names, given with its quotes or brackets; None if there is none."""
    name = spelling[1:-1]
    if spelling[0] == '"':
        beside_includer = posixpath.normpath(posixpath.join(posixpath.dirname(includer), name))
        if beside_includer in known:
            return beside_includer
    return name if name in known else None


def _resolve_includes(spellings: Iterable[str], includer: str, known: Mapping[str, object]) -> set[str]:
    return {file for spelling in spellings if (file := _resolve_include(spelling, includer, known))}


def written_includes(front: FrontEnd, name: str) -> set[str]:
    """Returns the toolkit's files that this file includes on any branch."""
    spellings = _INCLUDED.findall(front.shipped[name].read_bytes().decode("latin-1"))
    return _resolve_includes(spellings, name, front.shipped)


def closure(includes: Mapping[str, Iterable[str]], start: str) -> set[str]:
    """Returns `start` and every file that it includes, directly or not."""
    reached = {start}
    pending = [start]
    while pending:
        new_files = set(includes.get(pending.pop(), ())) - reached
        reached |= new_files
        pending += new_files
    return reached


def source(headers: Sequence[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in headers)


def preprocess(front: FrontEnd, headers: Sequence[str], target: str, dialect: str = "17") -> Preprocessed:
    """Preprocesses a source that includes the headers, and splits the output by file."""
    process = front.run(source(headers), target, "-E", "-Xcompiler=-dD,-dI", dialect=dialect)
    pieces: list[tuple[str | None, str]] = []
    spellings_by_file: dict[str, set[str]] = defaultdict(set)
    macros: dict[str, tuple[str, set[str]]] = {}
    name_of = functools.cache(front.name_of)
    file = None
    position = 0
    for mark in _MARK.finditer(process.stdout):
        if text := process.stdout[position : mark.start()].strip():
            pieces.append((file, text + "\n"))
        position = mark.end()
        path, directive, argument = mark.groups()
        if path is not None:
            file = name_of(path)
            spellings_by_file.setdefault(file or "", set())
        elif directive == "include":
            spellings_by_file[file or ""].add(argument.strip())
        elif directive:
            name = re.split(r"[ (]", argument, maxsplit=1)[0]
            _, homes = macros.pop(name, ("", set()))
            if directive == "define":
                macros[name] = (argument, homes | {file or ""})
    pieces.append((file, process.stdout[position:]))
    spellings_by_file.pop("", None)
    includes, standard = {}, {}
    for includer, spellings in spellings_by_file.items():
        includes[includer] = _resolve_includes(spellings, includer, spellings_by_file)
        standard[includer] = {spelling[1:-1] for spelling in spellings if re.fullmatch(r"<\w+>", spelling)}
    with_errors = {name for path in _ERROR.findall(process.stderr) if (name := front.name_of(path))}
    return Preprocessed(pieces, includes, macros, with_errors, standard)


def headers_of(front: FrontEnd, part: Part, target: str = "sm_90") -> list[str]:
    """Returns the part's public headers, without those that fail to preprocess on this target."""
    public = sorted(name for name in front.shipped if part_in(front, name) is part and not _LEFT_OUT.search(name))

    # From the instruction table's oldest target on, every target can include the same headers.
    target = target if targets.is_below_range(target) else "sm_90"

    def prune() -> list[str]:
        graph = {name: written_includes(front, name) for name in front.shipped}
        # The broad headers go first, since a narrow one may count on them.
        remaining = sorted(public, key=lambda name: -len(closure(graph, name)))
        while (process := front.run(source(remaining), target, "-E", "-o", "/dev/null")).returncode:
            blamed = re.findall(r"probe\.cu:(\d+)", process.stderr[: process.stderr.find("error")])
            del remaining[int(blamed[-1]) - 1]
        return remaining

    return common.saved(front.toolkit, ["broadest first", public, target], prune)
