"""Parses nvcc's command line. Any code that needs to know what a flag means asks this module."""

from __future__ import annotations

import functools
import itertools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kbuild.cuda import targets
from kbuild.cuda.tables import table

TARGET_OPTIONS = ("--generate-code", "--gpu-architecture", "--gpu-code")
# With these, nvcc leaves making the device code to the linker.
LTO_OPTIONS = ("--dlink-time-opt", "--lto", "--gen-opt-lto")
# Every nvcc takes these, with a value, and none lists them in --help.
UNLISTED = ("-Xfatbin", "-Xcudafe", "-Xcicc")
HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
_IMAGE = re.compile(r"(?:sm|compute|lto)_\w+")
_DEFAULT_DIALECT = "c++17"
_MAX_OPTIONS_FILES = 64
_MAX_WORDS = 50_000
_FILE_IN_FLAG = re.compile(r"[^=,@\s\"']*[./][^=,@\s\"']+")


class Option(NamedTuple):
    """Holds one option of a command line, with its value."""

    name: str  # the long name; for an option that no release has, as written
    value: str | None
    words: tuple[str, ...]  # as written
    known: bool = True

    def __str__(self) -> str:
        return " ".join(self.words)

    @property
    def items(self) -> list[str]:
        """Splits the value as nvcc splits a list: at commas that are not escaped or quoted."""
        parts = re.findall(r'(?:\\.|"[^"]*"|[^,])+', self.value or "")
        return [part.replace("\\,", ",") for part in parts]

    @property
    def forwarded(self) -> tuple[str, ...]:
        """Returns the words that an option such as `-Xcompiler` passes on."""
        return tuple(word for item in self.items for word in item.strip("\"'").split())

    @property
    def joined(self) -> str:
        """Returns the option as one word: its long name, and `=value` if it has a value."""
        return self.name if self.value is None else f"{self.name}={self.value}"


class MacroOption(NamedTuple):
    """Holds one macro of a `-D` or a `-U`."""

    name: str
    definition: str | None  # as after `#define`; None for -U


@functools.cache
def _long_names(tool: str) -> dict[str, str]:
    """Maps the short and the long name of each of the tool's options to the long name."""
    options = table("flags")[tool]["options"]
    return {**{record["short"]: name for name, record in options.items()}, **{name: name for name in options}}


def record_of(tool: str, name: str) -> Any:
    """Returns the flag table's record of an option, given by its long name."""
    return table("flags")[tool]["options"][name]


def _parse_options(flags: tuple[str, ...], tool: str) -> tuple[Option, ...]:
    names = _long_names(tool)
    options = []
    words = iter(flags)
    for word in words:
        spelled, equals, value = word.partition("=")
        if spelled in names:
            name = names[spelled]
            takes_next_word = not equals and record_of(tool, name).get("value")
            following = next(words, None) if takes_next_word else None
            if following is not None:
                options.append(Option(name, following, (word, following)))
            else:
                options.append(Option(name, value if equals else None, (word,)))
        elif spelled in UNLISTED:
            rest = () if equals else tuple(itertools.islice(words, 1))
            options.append(Option(spelled, value or "".join(rest), (word, *rest)))
        elif word[:2] in names and record_of(tool, names[word[:2]]).get("value") and _may_join(word):
            options.append(Option(names[word[:2]], word[2:], (word,)))
        else:
            options.append(Option(spelled, value if equals else None, (word,), known=False))
    return tuple(options)


def _may_join(word: str) -> bool:
    """Tells whether the word can be an option joined to its value, as `-DX` and `-O3` are and `-march` is not."""
    return word[1] in "DUILl" or word[2:].isdigit()


def _as_real(name: str) -> str:
    """Returns the sm_N spelling of compute_N or lto_N."""
    return re.sub("compute_|lto_", "sm_", name)


def as_built(virtual: str, code: str) -> str:
    """Returns the target of an image. `arch=compute_100f,code=sm_100` builds for the family, sm_100f."""
    return _as_real(code) + ("f" if virtual.endswith("f") and code[-1].isdigit() else "")


class CommandLine:
    """Answers questions about a parsed command line. Get one from `parse`. Paths are as written."""

    def __init__(self, options: Iterable[Option]) -> None:
        self.options = tuple(options)

    def __iter__(self) -> Iterator[Option]:
        return iter(self.options)

    def __add__(self, other: CommandLine) -> CommandLine:
        return parse(self.words + other.words)

    @functools.cached_property
    def words(self) -> tuple[str, ...]:
        return tuple(word for option in self for word in option.words)

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self)

    def last(self, name: str) -> str | None:
        """Returns the value of the option's last occurrence; None if there is none."""
        return next((option.value for option in reversed(self.options) if option.name == name), None)

    def items(self, *names: str) -> list[str]:
        """Returns the list items of every occurrence of these options, in order."""
        return [item for option in self if option.name in names for item in option.items]

    def without(self, *names: str) -> CommandLine:
        return parse(tuple(word for option in self if option.name not in names for word in option.words))

    def forwards(self, option: Option) -> bool:
        """Tells whether nvcc hands an option that it does not know to the host compiler.

        CMake asks for that, and then passes a bare -Wall.
        """
        return not option.known and self.has("--forward-unknown-to-host-compiler", "--forward-unknown-opts")

    def _forwarded(self, name: str) -> tuple[str, ...]:
        return tuple(word for option in self if option.name == name for word in option.forwarded)

    @functools.cached_property
    def host_options(self) -> CommandLine:
        """Returns the host compiler's options. The device pass runs the host's preprocessor, so it sees them too."""
        words = list(self._forwarded("--compiler-options"))
        for option in self:
            if self.forwards(option):
                words += option.words
        return parse(tuple(words))

    @functools.cached_property
    def ptxas_options(self) -> CommandLine:
        """Returns the options that `-Xptxas` passes on."""
        return parse(self._forwarded("--ptxas-options"), "ptxas")

    def _direct_macros(self) -> Iterator[MacroOption]:
        """Yields the macros of the `-D` and `-U` options, without those that are forwarded to the host compiler."""
        for option in self:
            if option.name == "--undefine-macro":
                yield from (MacroOption(item, None) for item in option.items)
            elif option.name == "--define-macro":
                for name, equals, value in (item.partition("=") for item in option.items):
                    yield MacroOption(name.partition("(")[0], f"{name} {value if equals else 1}")

    @property
    def macros(self) -> list[MacroOption]:
        """Lists the macros in the preprocessor's order: the host's, then nvcc's -D options, then its -U options."""
        nvcc_macros = sorted(self._direct_macros(), key=lambda macro: macro.definition is None)
        return [*self.host_options._direct_macros(), *nvcc_macros]

    @property
    def include_dirs(self) -> list[str]:
        return [*self.host_options.items("--include-path"), *self.items("--include-path")]

    @property
    def system_include_dirs(self) -> list[str]:
        return [*self.host_options.items("--system-include"), *self.items("--system-include")]

    @property
    def searched_dirs(self) -> list[str]:
        """Lists the ordinary and the system include folders, once each, and not in the compiler's search order."""
        names = ("--include-path", "--system-include")
        return list(dict.fromkeys((*self.items(*names), *self.host_options.items(*names))))

    @property
    def forced_includes(self) -> list[str]:
        return [*self.host_options.items("--pre-include"), *self.items("--pre-include")]

    @property
    def named_files(self) -> list[str]:
        """Lists every part of the command line that looks like a file's name."""
        return _FILE_IN_FLAG.findall(" ".join(self.words))

    @property
    def dialect(self) -> str:
        return self.last("--std") or _DEFAULT_DIALECT

    @property
    def host_compiler(self) -> str | None:
        return self.last("--compiler-bindir")

    @property
    def forces_cuda(self) -> bool:
        """Tells whether the source is compiled as CUDA, whatever its suffix."""
        return self.last("--x") == "cu"

    def is_host_code(self, source: str) -> bool:
        """Tells whether nvcc hands this source to the host compiler unchanged."""
        return source.lower().endswith(HOST_SUFFIXES) and not self.forces_cuda

    @property
    def is_relocatable(self) -> bool:
        return self.last("--relocatable-device-code") == "true" or self.has("--device-c")

    @property
    def is_debug(self) -> bool:
        return self.has("--device-debug")

    @property
    def keeps_visible_functions(self) -> bool:
        """Tells whether device functions are emitted even if no kernel calls them."""
        return self.is_relocatable or self.is_debug

    @property
    def records_paths(self) -> bool:
        """Tells whether the output holds the paths of its sources."""
        return self.has("--device-debug", "--generate-line-info")

    @functools.cached_property
    def images(self) -> list[tuple[str, str]]:
        """Lists the images in the binary as (the PTX that it is made from, the image): ("compute_75", "sm_86")."""
        requests = []
        for option in self:
            if option.name == "--generate-code":
                value = (option.value or "").lower()
                if arch_match := re.search(r"arch=\W*(\w+)", value):
                    requests.append((arch_match[1], value.replace(arch_match[0], "", 1)))
        if arch := (self.last("--gpu-architecture") or "").lower():
            virtual = re.sub("sm_|lto_", "compute_", arch)
            codes = " ".join(self.items("--gpu-code")).lower()
            requests.append((virtual, codes or f"{arch} {virtual}"))
        images = [(virtual, code) for virtual, codes in requests for code in _IMAGE.findall(codes)]
        return list(dict.fromkeys(images))

    @functools.cached_property
    def built_targets(self) -> list[tuple[str, str]]:
        """Lists the (virtual, real) pairs that the command builds cubins for, both spelled sm_N."""
        return [(_as_real(virtual), _as_real(code)) for virtual, code in self.images if not code.startswith("compute_")]

    @property
    def targets(self) -> list[str]:
        """Lists the targets that the source has to build for, including those for which only PTX is embedded."""
        assembled = {name for name, _ in self.built_targets}
        real = [as_built(*pair) for pair in self.built_targets]
        if (arch := self.last("--gpu-architecture")) in targets.ALL:
            real += targets.meant_by(arch)
        virtual = (_as_real(name) for name, _ in self.images)
        return list(dict.fromkeys([*real, *(name for name in virtual if name not in assembled)]))

    def virtual_target(self, arch: str) -> str | None:
        """Returns the target whose PTX the command assembles for `arch`; None if it does not build `arch`."""
        real_target = targets.parse(arch)
        for virtual, real in self.built_targets:
            if arch not in (real, as_built(virtual, real)):
                continue
            ptx_target = targets.parse(virtual)
            if ptx_target and real_target and targets.assembles_for(ptx_target, real_target):
                return virtual
        return None


@functools.lru_cache(maxsize=4096)
def parse(words: tuple[str, ...], tool: str = "nvcc") -> CommandLine:
    return CommandLine(_parse_options(words, tool))


def split(text: str) -> tuple[str, ...] | None:
    """Splits the text as a shell would; None if a quote is left open."""
    if not any(mark in text for mark in "\"'\\"):
        return tuple(text.split())
    try:
        return tuple(shlex.split(text)) if len(text) < _MAX_WORDS else None
    except ValueError:
        return None


@functools.lru_cache(maxsize=4096)
def _may_name_options_file(words: tuple[str, ...]) -> bool:
    return any(word.startswith(("--options-file", "-optf", "@")) for word in words)


def _read_options_files(paths: list[str], read: Callable[[str], str | None]) -> tuple[str, ...] | None:
    """Returns the words of all the files; None if any of them cannot be read or split."""
    words: list[str] = []
    is_complete = True
    # Every file is read even after a failure, because `read` may record what it was asked for.
    for path in paths:
        text = read(path)
        file_words = None if text is None else split(text)
        if file_words is None:
            is_complete = False
        else:
            words += file_words
    return tuple(words) if is_complete else None


def expanded(words: tuple[str, ...], read: Callable[[str], str | None], *, as_nvcc: bool = False) -> tuple[str, ...]:
    """Returns the command line with each `--options-file` or `@file` replaced by the file's words.

    With `as_nvcc`, `@file` is left alone, since nvcc does not support it. An option also stays as it is if its file
    cannot be read, or once the limits on files and words are reached. The limits stop a file that names itself.
    """
    if not _may_name_options_file(words):
        return words
    result: list[str] = []
    pending = list(reversed(parse(words).options))
    files_left = _MAX_OPTIONS_FILES
    while pending:
        option = pending.pop()
        paths = option.items if option.name == "--options-file" else []
        if option.name.startswith("@") and not as_nvcc:
            paths = [str(option)[1:]]
        files_left -= len(paths)
        is_within_limits = files_left >= 0 and len(result) + len(pending) < _MAX_WORDS
        file_words = _read_options_files(paths, read) if paths and is_within_limits else None
        if file_words is None:
            result += option.words
        else:
            pending += reversed(parse(file_words).options)
    return tuple(result)
