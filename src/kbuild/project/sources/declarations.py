"""Guesses which sources use the changed lines of a header. It goes by names alone, and is used only to order work."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.project.sources import text
from kbuild.project.sources.reader import Reader

_TOKEN = re.compile(rf"^[ \t]*#.*|{text.STRING}|{text.CHARACTER}|[{{}};]", re.M)
_MACRO = re.compile(r"\s*#\s*define\s+(\w+)")
_CONDITIONAL = re.compile(r"\s*#\s*(if|el|endif)")
_OPENS_A_SCOPE = re.compile(r'\bnamespace\b|extern\s*"C\+*"\s*$')
_TEMPLATE_HEAD = r"\btemplate\s*<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>"
_DECORATION = re.compile(rf"{_TEMPLATE_HEAD}|\b(?:__\w+__|alignas|decltype)\s*\((?:[^()]|\([^()]*\))*\)")
_DECLARED_NAME = re.compile(r"\b(?:struct|class|union|enum(?: class)?)\s+(\w+)|(\w+)\s*(?:<[^(){};]*>\s*)?[(=\[]")


class _Declaration(NamedTuple):
    """Holds a top-level declaration: its offsets, its name and the identifiers that it mentions."""

    span: range
    name: str
    words: set[str]


def _depth_after(directive: str, depth: int, open_if_depths: list[int]) -> int:
    """Returns the depth of braces after a directive, and updates the stack of depths at the open `#if`s.

    Each branch of an `#if` may open the same brace, so each starts from the depth at the `#if`.
    """
    match = _CONDITIONAL.match(directive)
    keyword = match[1] if match else ""
    if keyword == "if":
        open_if_depths.append(depth)
    elif keyword == "endif" and open_if_depths:
        open_if_depths.pop()
    elif keyword == "el" and open_if_depths:
        return open_if_depths[-1]
    return depth


def _declarations(code: str) -> Iterator[_Declaration]:
    """Yields the macros, and the declarations that are outside every function and class."""
    depth = 0  # of braces, not counting namespaces and `extern "C"`
    start = 0  # of the current declaration
    head = ""  # the current declaration's text before its body
    open_if_depths: list[int] = []
    for match in _TOKEN.finditer(code):
        token = match[0]
        if macro := _MACRO.match(token):
            yield _Declaration(range(*match.span()), macro[1], text.words(token))
        if token.lstrip().startswith("#"):
            depth = _depth_after(token, depth, open_if_depths)
            if not depth and not code[start : match.start()].strip():
                start = match.end()
            continue
        if not depth:
            head = code[start : match.start()]
        if token == "{":
            if not depth and _OPENS_A_SCOPE.search(head):
                start = match.end()
            else:
                depth += 1
        elif token in ("}", ";"):
            if token == "}" and depth:
                depth -= 1
            if depth:
                continue
            if name := _DECLARED_NAME.search(_DECORATION.sub("", head)):
                yield _Declaration(range(start, match.end()), name[1] or name[2], text.words(code[start : match.end()]))
            start = match.end()


class Users:
    """Indexes which declarations mention which names, to find the users of a changed declaration."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._declarations: dict[str, list[_Declaration]] = {}
        self._mentions: dict[str, dict[str, set[str]]] = {}  # by file and word, the declarations that mention the word

    def _declarations_in(self, path: str) -> list[_Declaration]:
        """Returns the file's declarations, and indexes the words that they mention."""
        if path not in self._declarations:
            source = self._reader.text_of(path)
            self._declarations[path] = list(_declarations(source.code)) if source else []
            self._mentions[path] = defaultdict(set)
            for declaration in self._declarations[path]:
                for word in declaration.words:
                    self._mentions[path][word].add(declaration.name)
        return self._declarations[path]

    def names_at(self, path: str, spans: Sequence[range]) -> set[str]:
        """Returns the names of the file's declarations that overlap any of the spans."""
        names = set()
        for declaration in self._declarations_in(path):
            if any(span.start < declaration.span.stop and declaration.span.start < span.stop for span in spans):
                names.add(declaration.name)
        return names

    def reaches(self, name: str, sources: Iterable[str], headers: Sequence[str]) -> bool:
        """Tells whether the sources mention the name, directly or through a chain of the headers' declarations."""
        source_words: set[str] = set()
        for path in sources:
            if source := self._reader.text_of(path):
                source_words |= source.words
        tables = [self._mentions[path] for path in headers if self._declarations_in(path)]
        visited = {name}
        frontier = {name}
        while frontier and source_words.isdisjoint(frontier):
            users: set[str] = set()
            for table in tables:
                for word in frontier:
                    if word in table:
                        users |= table[word]
            frontier = users - visited
            visited |= frontier
        return bool(frontier)
