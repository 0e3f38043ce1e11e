"""Reads the commands of a `compile_commands.json`, as CMake, Meson, ninja and bear write it."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from kbuild.init import call
from kbuild.init.call import Call
from kbuild.project.manifest.document import Document

_OF_WINDOWS = re.compile(r'^"?[A-Za-z]:[\\/]|nvcc\.exe', re.I)
_WINDOWS_WORD = re.compile(r'(?:\\"|"(?:\\"|[^"])*"|[^\s"])+')
_WINDOWS_QUOTE = re.compile(r'(\\?)"')
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.S)
_MOST_WORDS_BEFORE_THE_TOOL = 8


def _words(item: Any) -> list[str]:
    """On Windows, a backslash escapes only a quote."""
    if "arguments" in item:
        return [word + "" for word in item["arguments"]]
    if not _OF_WINDOWS.search(item["command"]):
        return shlex.split(item["command"])
    return [
        _WINDOWS_QUOTE.sub(lambda quote: '"' if quote[1] else "", word)
        for word in _WINDOWS_WORD.findall(item["command"])
    ]


def _with_slashes(word: str) -> str:
    return word if word.startswith("-D") else word.replace("\\", "/")


def _call(folder: str, words: list[str], environment: Mapping[str, str]) -> Call | None:
    """The tool may follow `env`, variables, or a launcher of any name. A wrapper's name may start with nvcc's."""
    for start, word in enumerate(words[:_MOST_WORDS_BEFORE_THE_TOOL]):
        if assigned := _ASSIGNMENT.fullmatch(word):
            environment = {**environment, assigned[1]: assigned[2]}
        elif os.path.basename(word).lower().startswith("nvcc"):
            return call.of(folder, ["nvcc", *words[start + 1 :]], environment)
        elif call.tool_of([word]):
            return call.of(folder, words[start:], environment)
    return None


def read(path: str, environment: Mapping[str, str]) -> Iterator[Call]:
    """The file does not hold the variables that the build runs with, so `environment` stands for them."""
    document = Document.read(path)
    if not isinstance(document.data, list):
        raise document.error((), "not a compile_commands.json, which is a list of commands")
    for index, item in enumerate(document.data):
        try:
            words, directory, source = _words(item), item["directory"] + "", item["file"] + ""
            if "\0" in "".join((*words, directory, source)):
                raise ValueError
        except (KeyError, TypeError, ValueError, AttributeError):
            raise document.error(
                (index,), 'a command needs "directory", "file", and "command" or "arguments"'
            ) from None
        if any(map(_OF_WINDOWS.search, words[:2])):
            words, directory, source = list(map(_with_slashes, words)), _with_slashes(directory), _with_slashes(source)
        folder = os.path.normpath(os.path.join(os.path.dirname(path), directory))
        for _, command in itertools.groupby(words, lambda word: word in ("&&", ";")):
            if one := _call(folder, list(command), environment):
                lacks_its_source = not one.inputs and one.tool is not call.Tool.ARCHIVER
                one = dataclasses.replace(one, words=(*one.words, source)) if lacks_its_source else one
                if not one.is_question:
                    yield one
