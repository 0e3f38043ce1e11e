"""Asks the host compiler's driver what it would run for some options, and where it would look for headers."""

from __future__ import annotations

import itertools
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

# With `-###`, the driver prints its plan, in which each command that it would run is on an indented line.
_PLANNED_COMMAND = re.compile(r'^ ("?[\w./].*)$', re.M)
_FORCED_INCLUDE = re.compile(r" -(?:include|imacros) (\S+)")
_OPTIONS_WITH_A_VALUE = ("-o", "-x", "-D", "-U", "-I", "-isystem", "-include", "-MF")
_PREPROCESSOR_OPTIONS = ("-D", "-U", "-I", "-isystem")
_PHASE_OPTIONS = ("-E", "-c", "-MD")


class Tool(NamedTuple):
    """Describes the program that a step runs."""

    program: Program  # for a host compiler, this covers every program that its driver runs
    has_gnu_assembler: bool


class SearchPath(NamedTuple):
    """Lists where a preprocessor looks for headers, with each folder spelled as the compiler spells it."""

    folders: list[str]  # the folders that it searches, in order, and then the ones that it ignores
    forced: list[str]  # the headers that it includes before the source


def tool_selecting_options(words: Sequence[str], source: str) -> list[str]:
    """Keeps those of a command's arguments that could choose another program, or another way to run it."""
    dropped_words = (*_OPTIONS_WITH_A_VALUE, *_PHASE_OPTIONS, source)
    options = []
    for before, word in zip(("", *words), words, strict=False):
        if before in _OPTIONS_WITH_A_VALUE or word in dropped_words or word.startswith(_PREPROCESSOR_OPTIONS):
            continue
        options.append(word)
    return options


def _gcc_lookup_paths(command: Sequence[str], compiler: str, cwd: str, environment: Mapping[str, str]) -> list[str]:
    """Lists the places where gcc looks for its compiler, its assembler and its specs."""
    report = evidence.ask([*command, "-print-search-dirs"], cwd, environment)
    folders = {kind: listed.split(os.pathsep) for kind, listed in re.findall(r"^(\w+): =?(.*)$", report, re.M)}
    machine = evidence.ask([*command, "-dumpmachine"], cwd, environment).strip()
    names = (os.path.basename(compiler), "as", f"{machine}-as")
    paths = []
    for folder in folders.get("programs", ()):
        paths += [folder + name for name in names]
    install_parents = [os.path.dirname(folder.rstrip("/")) + "/" for folder in folders.get("install", ())]
    paths += [f"{folder}specs" for folder in (*folders.get("libraries", ()), *install_parents)]
    return paths


def _examine(
    command: Sequence[str], language: str, cwd: str, environment: Mapping[str, str]
) -> tuple[tuple[str, bool, bool], Evidence]:
    """Returns the compiler's identity, whether it is a wrapper and whether it is gcc, with the evidence for them."""
    driver = programs.identify(command[0], cwd, environment)
    if driver.is_wrapper:
        return (driver.identity, True, False), driver.evidence
    safe_environment = variables.without_unaccountable(environment)
    words = [*command, "-###", "-S", "-x", language, os.devnull, "-o", os.devnull]
    plan = evidence.ask(words, cwd, safe_environment)
    planned_commands = [commandline.split(line) or (line,) for line in _PLANNED_COMMAND.findall(plan)]
    parts = [driver, *(programs.identify(step[0], cwd, environment) for step in planned_commands)]
    is_gcc = "\nCOLLECT_GCC=" in plan
    lookups = Evidence()
    if is_gcc and planned_commands:
        assembler = evidence.ask([*command, "-print-prog-name=as"], cwd, safe_environment).strip()
        parts.append(programs.identify(assembler, cwd, environment))
        lookups = evidence.observe(_gcc_lookup_paths(command, planned_commands[0][0], cwd, safe_environment), Site(cwd))
    elif "-fno-integrated-as" in command or "-no-integrated-as" in command:
        parts.append(programs.identify("as", cwd, environment))
    # Nothing lists what clang's driver looks at, what "native" means here, or what an options file names.
    # In those cases, checking the evidence asks the driver for its plan again.
    if not is_gcc or any("native" in word or word.startswith("@") for word in command):
        lookup_variables = variables.values_of(("PATH", "LD_LIBRARY_PATH"), environment)
        lookups = lookups._replace(questions=[Question(words, lookup_variables, evidence.digest_answer(plan))])
    # The folders in the plan differ between machines, and count through the headers that are found in them.
    options = [word for word in itertools.chain.from_iterable(planned_commands) if os.sep not in word]
    specs = [digest for path, digest in lookups.files.items() if path.endswith("specs")]
    identity = files.digest(json.dumps([[part.identity for part in parts], options, specs]).encode())
    is_wrapper = not planned_commands or any(part.is_wrapper for part in parts)
    return (identity, is_wrapper, is_gcc), evidence.merged([lookups, *(part.evidence for part in parts)])


def identify(command: Sequence[str], language: str, cwd: str, environment: Mapping[str, str]) -> Tool:
    """Identifies a host compiler and its subprograms. `command` is its name and its `tool_selecting_options`."""
    (identity, is_wrapper, is_gcc), driver_evidence = programs.cached_facts(
        ["driver", command, language], cwd, environment, lambda: _examine(command, language, cwd, environment)
    )
    return Tool(Program(identity, driver_evidence or Evidence(), is_wrapper), is_gcc)


def search_path(command: Sequence[str], language: str, cwd: str, environment: Mapping[str, str]) -> SearchPath | None:
    """Asks the preprocessor for its search path, and returns None if it lists none.

    `command` must have neither a source nor an output.
    """
    words = [*command, "-E", "-v", "-x", language, os.devnull, "-o", os.devnull]
    report = evidence.ask(words, cwd, variables.without_unaccountable(environment))
    before, _, rest = report.partition("search starts here")
    listed, end, _ = rest.partition("End of search list")
    if not end:
        return None
    folders = re.findall(r"^ (.+)$", listed, re.M)
    folders += re.findall(r'^ignoring (?:nonexistent|duplicate) directory "(.+)"$', before, re.M)
    folders += re.findall(r"^\S+: warning: (.+): not a directory$", before, re.M)
    return SearchPath(list(dict.fromkeys(folders)), list(dict.fromkeys(_FORCED_INCLUDE.findall(before))))
