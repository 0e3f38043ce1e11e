"""Reads the commands of a `compile_commands.json`, as CMake, Meson, ninja and bear write it."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from kbuild.init.call import Call, Tool, parse_call, tool_of
from kbuild.project.manifest.document import Document

_WINDOWS_COMMAND = re.compile(r'^"?[A-Za-z]:[\\/]|nvcc\.exe', re.I)
_WINDOWS_WORD = re.compile(r'(?:\\"|"(?:\\"|[^"])*"|[^\s"])+')
_WINDOWS_QUOTE = re.compile(r'(\\?)"')
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.S)
_MOST_WORDS_BEFORE_THE_TOOL = 8


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _words(item: Any) -> list[str]:
    """Returns the words of an item's command. On Windows, a backslash escapes only a quote."""
    if "arguments" in item:
        return list(map(_string, item["arguments"]))
    if not _WINDOWS_COMMAND.search(item["command"]):
        return shlex.split(item["command"])
    return [
        _WINDOWS_QUOTE.sub(lambda quote: '"' if quote[1] else "", word)
        for word in _WINDOWS_WORD.findall(item["command"])
    ]


def _with_slashes(word: str) -> str:
    return word if word.startswith("-D") else word.replace("\\", "/")


def _find_call(folder: str, words: list[str], environment: Mapping[str, str]) -> Call | None:
    """Finds the tool among a command's first words, and parses its call.

    The tool may follow `env`, variables, or a launcher of any name. A name that starts with "nvcc" counts as nvcc,
    since wrappers are named so.
    """
    for start, word in enumerate(words[:_MOST_WORDS_BEFORE_THE_TOOL]):
        if assignment := _ASSIGNMENT.fullmatch(word):
            environment = {**environment, assignment[1]: assignment[2]}
        elif os.path.basename(word).lower().startswith("nvcc"):
            return parse_call(folder, ["nvcc", *words[start + 1 :]], environment)
        elif tool_of([word]):
            return parse_call(folder, words[start:], environment)
    return None


def read(path: str, environment: Mapping[str, str]) -> Iterator[Call]:
    """Yields the file's calls. It does not hold the build's variables, so `environment` stands for them."""
    document = Document.read(path)
    if not isinstance(document.data, list):
        raise document.error((), "not a compile_commands.json, which is a list of commands")
    for index, item in enumerate(document.data):
        try:
            words = _words(item)
            directory = _string(item["directory"])
            source = _string(item["file"])
            if "\0" in "".join((*words, directory, source)):
                raise ValueError
        except (KeyError, TypeError, ValueError, AttributeError):
            raise document.error(
                (index,), 'a command needs "directory", "file", and "command" or "arguments"'
            ) from None
        if any(map(_WINDOWS_COMMAND.search, words[:2])):
            words = list(map(_with_slashes, words))
            directory = _with_slashes(directory)
            source = _with_slashes(source)
        folder = os.path.normpath(os.path.join(os.path.dirname(path), directory))
        for _, command in itertools.groupby(words, lambda word: word in ("&&", ";")):
            call = _find_call(folder, list(command), environment)
            if call is None:
                continue
            lacks_its_source = not call.inputs and call.tool is not Tool.ARCHIVER
            if lacks_its_source:
                call = dataclasses.replace(call, words=(*call.words, source))
            if not call.is_query:
                yield call
