"""Which sources are likely to use some changed lines of a header. It goes by names, and only orders work."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.project.sources import text
from kbuild.project.sources.reader import Reader

_MARK = re.compile(rf"^[ \t]*#.*|{text.STRING}|{text.CHARACTER}|[{{}};]", re.M)
_MACRO = re.compile(r"\s*#\s*define\s+(\w+)")
_CONDITIONAL = re.compile(r"\s*#\s*(if|el|endif)")
_OPENS_A_SCOPE = re.compile(r'\bnamespace\b|extern\s*"C\+*"\s*$')
_TEMPLATE_HEAD = r"\btemplate\s*<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>"
_DECORATION = re.compile(rf"{_TEMPLATE_HEAD}|\b(?:__\w+__|alignas|decltype)\s*\((?:[^()]|\([^()]*\))*\)")
_DECLARED = re.compile(r"\b(?:struct|class|union|enum(?: class)?)\s+(\w+)|(\w+)\s*(?:<[^(){};]*>\s*)?[(=\[]")


class _Declaration(NamedTuple):
    span: range
    name: str
    words: set[str]


def _depth_after(directive: str, depth: int, at_open_ifs: list[int]) -> int:
    """Each branch of an `#if` may open the same brace, so each starts from the depth at the `#if`."""
    kind = found[1] if (found := _CONDITIONAL.match(directive)) else ""
    if kind == "if":
        at_open_ifs.append(depth)
    elif kind == "endif":
        del at_open_ifs[-1:]
    return at_open_ifs[-1] if kind == "el" and at_open_ifs else depth


def _declarations(code: str) -> Iterator[_Declaration]:
    """The macros, and what stands outside of every function and class."""
    depth, start, head = 0, 0, ""
    at_open_ifs: list[int] = []
    for mark in _MARK.finditer(code):
        if macro := _MACRO.match(mark[0]):
            yield _Declaration(range(*mark.span()), macro[1], text.words(mark[0]))
        if mark[0].lstrip().startswith("#"):
            depth = _depth_after(mark[0], depth, at_open_ifs)
            start = start if depth or code[start : mark.start()].strip() else mark.end()
            continue
        head = head if depth else code[start : mark.start()]
        if mark[0] == "{" and not depth and _OPENS_A_SCOPE.search(head):
            start = mark.end()
        elif mark[0] == "{":
            depth += 1
        elif mark[0] in "};" and not (depth := max(depth - (mark[0] == "}"), 0)):
            if named := _DECLARED.search(_DECORATION.sub("", head)):
                yield _Declaration(range(start, mark.end()), named[1] or named[2], text.words(code[start : mark.end()]))
            start = mark.end()


class Users:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._declared: dict[str, list[_Declaration]] = {}
        self._mentions: dict[str, dict[str, set[str]]] = {}

    def _of(self, path: str) -> list[_Declaration]:
        if path not in self._declared:
            source = self._reader.text_of(path)
            self._declared[path] = list(_declarations(source.code)) if source else []
            self._mentions[path] = defaultdict(set)
            for one in self._declared[path]:
                for word in one.words:
                    self._mentions[path][word].add(one.name)
        return self._declared[path]

    def names_at(self, path: str, spans: Sequence[range]) -> set[str]:
        return {
            one.name
            for one in self._of(path)
            if any(span.start < one.span.stop and one.span.start < span.stop for span in spans)
        }

    def get_to(self, name: str, sources: Iterable[str], headers: Sequence[str]) -> bool:
        """Do the sources name it, or a declaration of the headers that leads to it?"""
        own = set[str]().union(*(source.words for path in sources if (source := self._reader.text_of(path))))
        tables = [self._mentions[path] for path in headers if self._of(path)]
        reached, newest = {name}, {name}
        while newest and own.isdisjoint(newest):
            newest = {user for table in tables for word in newest for user in table.get(word, ())} - reached
            reached |= newest
        return bool(newest)
