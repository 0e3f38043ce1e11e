"""Reads the nvcc commands of a `compile_commands.json`, as CMake and ninja write it."""

from __future__ import annotations

import ntpath
import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

from kbuild.adopt.compilation import Compilation, of_command
from kbuild.manifest.document import Document

_OF_WINDOWS = re.compile(r'^"?[A-Za-z]:[\\/]|nvcc\.exe', re.I)
_WINDOWS_WORD = re.compile(r'(?:\\"|"(?:\\"|[^"])*"|[^\s"])+')
_WINDOWS_QUOTE = re.compile(r'(\\?)"')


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


def read(path: str, project: str) -> Iterator[Compilation]:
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
        start = next((n for n, word in enumerate(words[:4]) if ntpath.basename(word).lower().startswith("nvcc")), None)
        if start is None:
            continue
        if _OF_WINDOWS.search(words[start]):
            words, directory, source = list(map(_with_slashes, words)), _with_slashes(directory), _with_slashes(source)
        end = next((n for n, word in enumerate(words) if word in ("&&", ";")), len(words))
        folder = os.path.join(os.path.dirname(path), directory)
        wanted = os.path.normpath(os.path.join(folder, source))
        found = of_command(folder, [*words[start + 1 : end], source], project)
        yield from {one.source: one for one in found if one.source == wanted}.values()
