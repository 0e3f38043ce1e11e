"""Asks the host compiler's driver what it would run for some options, and where it would look for headers."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.cache import evidence
from kbuild.cache.evidence import Evidence, Question, Site
from kbuild.cuda import commandline
from kbuild.nvcc.toolkits import programs, variables
from kbuild.nvcc.toolkits.programs import Program
from kbuild.system import files

_PLANNED = re.compile(r'^ ("?[\w./].*)$', re.M)
_FORCED = re.compile(r" -(?:include|imacros) (\S+)")
_WITH_A_VALUE = ("-o", "-x", "-D", "-U", "-I", "-isystem", "-include", "-MF")
_FOR_ONE_SOURCE = ("-D", "-U", "-I", "-isystem")
_PHASES = ("-E", "-c", "-MD")


class Driver(NamedTuple):
    program: Program  # with all that it runs
    has_gnu_assembler: bool


class SearchPath(NamedTuple):
    folders: list[
        str
    ]  # as the compiler spells them: those that it searches, in order, and then those that it passes over
    forced: list[str]  # the names that it includes before the source


def choosing_options(words: Sequence[str], source: str) -> list[str]:
    """Keeps those of a command's arguments that could choose another program, or another way to run it."""
    pairs = zip(("", *words), words, strict=False)
    return [
        word
        for before, word in pairs
        if before not in _WITH_A_VALUE
        and word not in (*_WITH_A_VALUE, *_PHASES, source)
        and not word.startswith(_FOR_ONE_SOURCE)
    ]


def _gcc_looks_at(command: Sequence[str], compiler: str, cwd: str, environment: Mapping[str, str]) -> list[str]:
    """Lists the places where gcc looks for its compiler, its assembler and its specs."""
    report = evidence.ask([*command, "-print-search-dirs"], cwd, environment)
    folders = {kind: listed.split(os.pathsep) for kind, listed in re.findall(r"^(\w+): =?(.*)$", report, re.M)}
    machine = evidence.ask([*command, "-dumpmachine"], cwd, environment).strip()
    names = (os.path.basename(compiler), "as", f"{machine}-as")
    paths = [folder + name for folder in folders.get("programs", ()) for name in names]
    above = [os.path.dirname(folder.rstrip("/")) + "/" for folder in folders.get("install", ())]
    return [*paths, *(f"{folder}specs" for folder in (*folders.get("libraries", ()), *above))]


def _examine(
    command: Sequence[str], language: str, cwd: str, environment: Mapping[str, str]
) -> tuple[tuple[str, bool, bool], Evidence]:
    driver = programs.identify(command[0], cwd, environment)
    if driver.is_wrapper:
        return (driver.identity, True, False), driver.evidence
    quiet = variables.accountable(environment)
    words = [*command, "-###", "-S", "-x", language, os.devnull, "-o", os.devnull]
    plan = evidence.ask(words, cwd, quiet)
    planned = [commandline.split(line) or (line,) for line in _PLANNED.findall(plan)]
    parts = [driver, *(programs.identify(step[0], cwd, environment) for step in planned)]
    is_gcc, looked_at = "\nCOLLECT_GCC=" in plan, Evidence()
    if is_gcc and planned:
        assembler = evidence.ask([*command, "-print-prog-name=as"], cwd, quiet).strip()
        parts.append(programs.identify(assembler, cwd, environment))
        looked_at = evidence.observe(_gcc_looks_at(command, planned[0][0], cwd, quiet), Site(cwd))
    elif {"-fno-integrated-as", "-no-integrated-as"} & set(command):
        parts.append(programs.identify("as", cwd, environment))
    # Nothing lists what clang's driver looks at, what "native" means here, or what a file of options names.
    if not is_gcc or any("native" in word or word.startswith("@") for word in command):
        setting = variables.among(("PATH", "LD_LIBRARY_PATH"), environment)
        looked_at = looked_at._replace(questions=[Question(words, setting, evidence.digest_answer(plan))])
    # The folders in the plan differ between machines, and count through the headers that are found in them.
    options = [word for step in planned for word in step if os.sep not in word]
    specs = [digest for path, digest in looked_at.files.items() if path.endswith("specs")]
    identity = files.digest(json.dumps([[part.identity for part in parts], options, specs]).encode())
    is_wrapper = not planned or any(part.is_wrapper for part in parts)
    return (identity, is_wrapper, is_gcc), evidence.merged([looked_at, *(part.evidence for part in parts)])


def identify(command: Sequence[str], language: str, cwd: str, environment: Mapping[str, str]) -> Driver:
    """`command` is the compiler's name and its `choosing_options`."""
    (identity, is_wrapper, is_gcc), found = programs.recalled(
        ["driver", command, language], cwd, environment, lambda: _examine(command, language, cwd, environment)
    )
    return Driver(Program(identity, found or Evidence(), is_wrapper), is_gcc)


def search_path(command: Sequence[str], language: str, cwd: str, environment: Mapping[str, str]) -> SearchPath | None:
    """Has the preprocessor list its folders. `command` has neither a source nor an output. None if it lists none."""
    words = [*command, "-E", "-v", "-x", language, os.devnull, "-o", os.devnull]
    before, _, rest = evidence.ask(words, cwd, variables.accountable(environment)).partition("search starts here")
    listed, end, _ = rest.partition("End of search list")
    if not end:
        return None
    folders = re.findall(r"^ (.+)$", listed, re.M)
    folders += re.findall(r'^ignoring (?:nonexistent|duplicate) directory "(.+)"$', before, re.M)
    folders += re.findall(r"^\S+: warning: (.+): not a directory$", before, re.M)
    return SearchPath(list(dict.fromkeys(folders)), list(dict.fromkeys(_FORCED.findall(before))))
