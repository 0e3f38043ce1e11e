"""Accounts for a job's inputs before it runs: where it looks for headers, and which files its flags name.

A plain command line is understood by parsing it. For any other, the compiler's own list is used. A job that cannot be
accounted for either way is never cached, and never leaves this machine.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.compiling import environment as variables
from kbuild.compiling.job import Job
from kbuild.compiling.keys.lookups import CLOCK
from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.sources.reader import Reader
from kbuild.system import files

# Host flags that neither add a folder to the search nor read a file.
_PLAIN_ON_THE_HOST = re.compile(r"-(?:[DUI]|W(?![ap],)|[Ogmw]|f|std=|pthread$|pipe$|pedantic|l)")
# And those that bring in programs or data which no list of ours would show.
_UNACCOUNTABLE = re.compile(
    r"(?:^|[\s,=])(-B|--?specs|-wrapper|-fplugin|-fpass-plugin|-fprofile-use|-fauto-profile|-fmodules|--config)"
)
_NAMES_OPTIONS = re.compile(r"@|-optf|--options-file")
_MOST_NAMED_FILES = 256


class Account(NamedTuple):
    dirs: tuple[str, ...]  # the folders that its flags and variables add to the search; absolute
    forced: tuple[str, ...]  # the names that are included before the source
    named: tuple[str, ...] = ()  # the files that its flags name, as they spell them
    is_plain: bool = True
    gap: str = ""  # what cannot be accounted for


def by_parsing(job: Job, environment: Mapping[str, str]) -> Account:
    """Reads the folders and the forced includes off the command line. That is complete only if the line is plain."""
    dirs = (files.joined(job.root, folder) for folder in variables.include_dirs(job, environment))
    return Account(tuple(dirs), tuple(variables.whole_line(job, environment).forced_includes))


def _is_plain(job: Job, line: CommandLine, environment: Mapping[str, str]) -> bool:
    if any(environment.get(name) for name in variables.PROFILE_VARIABLES) or any(
        map(_NAMES_OPTIONS.search, line.without("--define-macro", "--include-path").words)
    ):
        return False
    if job.engine is Engine.NVCC and not all(option.known or line.forwards(option) for option in line):
        return False
    of_host = line if job.engine is Engine.HOST else line.of_host
    return all(_PLAIN_ON_THE_HOST.match(option.words[0]) for option in of_host)


def _candidates(words: Iterable[str]) -> Iterator[str]:
    """Whatever in them could be a file's name, however a tool further on splits them."""
    for word in words:
        for part in (word, *re.split("[,=]", word), *word.split("=", 1)[1:]):
            yield from (part.strip("\"'").lstrip("@"), *(piece.strip("\"'").lstrip("@") for piece in part.split()))


def named_files(words: Iterable[str], root: str, reader: Reader) -> dict[str, str]:
    """The files that the words name, and those that these name, each with its text. Too many is harmless."""
    found: dict[str, str] = {}
    pending = [list(words)]
    for listed in pending:
        for name in _candidates(listed):
            if (
                name not in found
                and len(found) <= _MOST_NAMED_FILES
                and os.path.isfile(path := os.path.join(root, name))
            ):
                is_options = any(map(_NAMES_OPTIONS.search, listed))
                found[name] = (reader.options(path, None) or "") if is_options else ""
                pending.append(list(commandline.split(found[name]) or found[name].split()))
    return found


def _of_the_profile(environment: Mapping[str, str]) -> list[str]:
    values = (environment.get(name, "") for name in variables.PROFILE_VARIABLES)
    return [word for value in values for word in commandline.split(value) or ()]


def named_by(job: Job, environment: Mapping[str, str], reader: Reader) -> dict[str, str]:
    """Finds the files that a job's flags and variables name, as `named_files` does."""
    environment = variables.seen_by(job.engine, environment)
    line = variables.whole_line(job, environment).without("--define-macro", "--undefine-macro", "--include-path")
    return named_files((*line.words, *_of_the_profile(environment)), job.root, reader)


def asked(job: Job, folders: Sequence[str] | None, forced: Sequence[str], system_dirs: Sequence[str]) -> Account | None:
    """Makes an account of what the compiler said of its search, if it said anything."""
    if folders is None:
        return None
    system = set(map(os.path.realpath, system_dirs))
    dirs = dict.fromkeys(files.joined(job.root, folder) for folder in folders)
    return Account(tuple(folder for folder in dirs if os.path.realpath(folder) not in system), tuple(forced))


def of(job: Job, environment: Mapping[str, str], reader: Reader, by_asking: Account | None) -> Account:
    """Accounts for a job's inputs. Without the compiler's answer, only a plain command line can be accounted for."""
    environment = variables.seen_by(job.engine, environment)
    line, of_profile = variables.whole_line(job, environment), _of_the_profile(environment)
    named = named_by(job, environment, reader)
    spelled = [name for name in line.named_files if os.path.isfile(os.path.join(job.root, name))]
    is_plain = _is_plain(job, line, environment)
    found: Account | None = by_parsing(job, environment)
    if not is_plain and job.engine in (Engine.NVCC, Engine.HOST) and not job.source.endswith(".ptx"):
        found = by_asking
    everything = " ".join((*line.words, *of_profile, *named.values()))
    gap = ""
    if found is None:
        gap = "the compiler did not say where its flags make it look for headers"
    elif flag := _UNACCOUNTABLE.search(everything):
        gap = f"{flag[1]} brings in files that no compiler lists"
    elif CLOCK.search(everything):
        gap = "its flags use the time of day"
    elif len(named) > _MOST_NAMED_FILES:
        gap = "its flags name too many files"
    return (found or by_parsing(job, environment))._replace(
        named=tuple(dict.fromkeys((*spelled, *named))), is_plain=is_plain, gap=gap
    )
