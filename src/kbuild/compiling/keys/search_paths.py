"""Works out, before a job runs, where it looks for headers and which files its flags name.

A command line is *plain* if kbuild knows the effect of every flag on the search, so that parsing it is enough. For any
other, the compiler's own list is used. If neither works, the job is never cached and never leaves this machine.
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
# Flags that bring in programs or data which no dependency list shows.
_UNTRACKABLE_FLAG = re.compile(
    r"(?:^|[\s,=])(-B|--?specs|-wrapper|-fplugin|-fpass-plugin|-fprofile-use|-fauto-profile|-fmodules|--config)"
)
_OPTIONS_FILE_FLAG = re.compile(r"@|-optf|--options-file")
_MAX_NAMED_FILES = 256


class SearchPaths(NamedTuple):
    """Describes where a job looks for headers, and which files its flags name."""

    dirs: tuple[str, ...]  # the folders that its flags and variables add to the search; absolute
    forced: tuple[str, ...]  # the names that are included before the source
    named: tuple[str, ...] = ()  # the files that its flags name, as they spell them
    is_plain: bool = True
    gap: str = ""  # why the job's inputs cannot all be tracked


def from_command_line(job: Job, environment: Mapping[str, str]) -> SearchPaths:
    """Reads the folders and the forced includes off the command line. That is complete only if the line is plain."""
    dirs = (files.joined(job.root, folder) for folder in variables.include_dirs(job, environment))
    return SearchPaths(tuple(dirs), tuple(variables.effective_line(job, environment).forced_includes))


def _is_plain(job: Job, line: CommandLine, environment: Mapping[str, str]) -> bool:
    """Tells whether parsing the command line reveals every search folder and forced include."""
    if any(environment.get(name) for name in variables.PROFILE_VARIABLES):
        return False
    if any(map(_OPTIONS_FILE_FLAG.search, line.without("--define-macro", "--include-path").words)):
        return False
    if job.engine is Engine.NVCC and not all(option.known or line.forwards(option) for option in line):
        return False
    host_options = line if job.engine is Engine.HOST else line.host_options
    return all(_PLAIN_ON_THE_HOST.match(option.words[0]) for option in host_options)


def _possible_file_names(words: Iterable[str]) -> Iterator[str]:
    """Yields every part of the words that could be a file name, however a later tool splits them."""
    for word in words:
        for part in (word, *re.split("[,=]", word), *word.split("=", 1)[1:]):
            for piece in (part, *part.split()):
                yield piece.strip("\"'").lstrip("@")


def named_files(words: Iterable[str], root: str, reader: Reader) -> dict[str, str]:
    """Finds the files that the words name, following options files. Including too many is harmless.

    Each name maps to the file's text if it may be an options file, and otherwise to an empty string.
    """
    texts: dict[str, str] = {}
    pending = [list(words)]
    for word_list in pending:
        for name in _possible_file_names(word_list):
            if name in texts or len(texts) > _MAX_NAMED_FILES:
                continue
            path = os.path.join(root, name)
            if not os.path.isfile(path):
                continue
            text = ""
            if any(map(_OPTIONS_FILE_FLAG.search, word_list)):
                text = reader.options(path, None) or ""
            texts[name] = text
            pending.append(list(commandline.split(text) or text.split()))
    return texts


def _profile_words(environment: Mapping[str, str]) -> list[str]:
    """Returns the flags in the environment variables that nvcc.profile extends."""
    values = (environment.get(name, "") for name in variables.PROFILE_VARIABLES)
    return [word for value in values for word in commandline.split(value) or ()]


def files_named_by(job: Job, environment: Mapping[str, str], reader: Reader) -> dict[str, str]:
    """Finds the files that a job's flags and variables name, as `named_files` does."""
    environment = variables.key_variables(job.engine, environment)
    line = variables.effective_line(job, environment).without("--define-macro", "--undefine-macro", "--include-path")
    return named_files((*line.words, *_profile_words(environment)), job.root, reader)


def from_compiler(
    job: Job, folders: Sequence[str] | None, forced: Sequence[str], system_dirs: Sequence[str]
) -> SearchPaths | None:
    """Converts the search list that the compiler reported, leaving out system folders. Returns None if it gave none."""
    if folders is None:
        return None
    system = set(map(os.path.realpath, system_dirs))
    dirs = dict.fromkeys(files.joined(job.root, folder) for folder in folders)
    return SearchPaths(tuple(folder for folder in dirs if os.path.realpath(folder) not in system), tuple(forced))


def for_job(job: Job, environment: Mapping[str, str], reader: Reader, reported: SearchPaths | None) -> SearchPaths:
    """Returns the job's search paths, with a gap if its inputs cannot all be tracked.

    `reported` is the result of `from_compiler`. Without it, only a plain command line can be tracked.
    """
    environment = variables.key_variables(job.engine, environment)
    line = variables.effective_line(job, environment)
    named_texts = files_named_by(job, environment, reader)
    parsed_names = [name for name in line.named_files if os.path.isfile(os.path.join(job.root, name))]
    is_plain = _is_plain(job, line, environment)
    uses_host_preprocessor = job.engine in (Engine.NVCC, Engine.HOST) and not job.source.endswith(".ptx")
    needs_report = uses_host_preprocessor and not is_plain
    paths = reported if needs_report and reported else from_command_line(job, environment)
    all_flags = " ".join((*line.words, *_profile_words(environment), *named_texts.values()))
    gap = ""
    if needs_report and reported is None:
        gap = "the compiler did not say where its flags make it look for headers"
    elif flag := _UNTRACKABLE_FLAG.search(all_flags):
        gap = f"{flag[1]} brings in files that no compiler lists"
    elif CLOCK.search(all_flags):
        gap = "its flags use the time of day"
    elif len(named_texts) > _MAX_NAMED_FILES:
        gap = "its flags name too many files"
    return paths._replace(named=tuple(dict.fromkeys((*parsed_names, *named_texts))), is_plain=is_plain, gap=gap)
