"""Stands in for a compiler during `kbuild init -- COMMAND`. It runs as a script, and imports nothing of kbuild's.

usage: stand_in.py SETTINGS TOOL ARGUMENT...

A question, such as --version or one of CMake's probes, goes to the real tool. A compile or a link only leaves a file.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import sys

_PROBE = re.compile(r"CompilerId|CMakeScratch|CMakeTmp|conftest|meson-private|^-$|^/dev/")
_QUESTIONS = (
    "--version",
    "-V",
    "--help",
    "-h",
    "--dryrun",
    "-dryrun",
    "-E",
    "-M",
    "-MM",
    "--list-gpu-arch",
    "--list-gpu-code",
)


def _value(arguments: list[str], *names: str) -> str | None:
    for word, following in zip(arguments, [*arguments[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if name in names:
            return value if equals else following
    return None


def _inlined(arguments: list[str]) -> list[str]:
    """A build may delete its files of options before anyone else reads them."""
    name = _value(arguments, "--options-file", "-optf")
    if name and os.path.isfile(name) and name in arguments:
        position = arguments.index(name)
        with contextlib.suppress(ValueError), open(name) as stream:
            return [*arguments[: position - 1], *shlex.split(stream.read()), *_inlined(arguments[position + 1 :])]
    return arguments


def _leave(path: str, text: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)  # it may be a link to one of the user's files
    with open(path, "w") as stream:
        stream.write(text)
    os.chmod(path, 0o755)


def main(settings_path: str, tool: str, *rest: str) -> int:
    with open(settings_path) as stream:
        settings = json.load(stream)
    arguments, real = list(rest), settings["tools"].get(tool)
    sources = [word for word in arguments if word.lower().endswith((".cu", ".c", ".cc", ".cpp", ".cxx"))]
    output = _value(arguments, "-o", "--output-file")
    if output is None and sources:
        output = os.path.splitext(os.path.basename(sources[0]))[0] + ".o" if "-c" in arguments else "a.out"
    is_question = not output or any(word in _QUESTIONS or _PROBE.search(word) for word in (*arguments, os.getcwd()))
    if is_question and real:
        os.execve(real, [real, *arguments], {**os.environ, "PATH": settings["path"]})
    if is_question or not output:
        print(settings["version"])
        return 0
    if tool == "nvcc":
        with open(os.path.join(settings["log"], f"{os.getpid()}-{os.urandom(4).hex()}"), "w") as stream:
            json.dump([os.getcwd(), _inlined(arguments)], stream)
    # A file outside the copy would outlive it, and a later build would take it for compiled code.
    for path, text in ((output, "#!/bin/sh\n"), (_value(arguments, "-MF", "--dependency-output"), f"{output}:\n")):
        if path and os.path.realpath(os.path.dirname(os.path.abspath(path))).startswith(settings["scratch"]):
            _leave(path, text)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
