"""nvcc's command line, parsed. Whatever needs to know what a flag means asks here."""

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
# Every nvcc takes these, with a value, and none lists them in --help.
UNLISTED = ("-Xfatbin", "-Xcudafe", "-Xcicc")
_DEFAULT_DIALECT = "c++17"
_MOST_NESTED_FILES = 8
_FILE_IN_FLAG = re.compile(r"[^=,@\s\"']*[./][^=,@\s\"']+")


class Option(NamedTuple):
    name: str  # the long name; for an option that no release has, as written
    value: str | None
    words: tuple[str, ...]  # as written
    known: bool = True

    def __str__(self) -> str:
        return " ".join(self.words)

    @property
    def items(self) -> list[str]:
        """The value as nvcc splits a list: at commas that are not escaped or quoted."""
        parts = re.findall(r'(?:\\.|"[^"]*"|[^,])+', self.value or "")
        return [part.replace("\\,", ",") for part in parts]

    @property
    def forwarded(self) -> tuple[str, ...]:
        """The words that an option such as `-Xcompiler` passes on."""
        return tuple(word for item in self.items for word in item.strip('"').split())

    @property
    def joined(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


class MacroOption(NamedTuple):
    name: str
    definition: str | None  # as after `#define`; None for -U


@functools.cache
def _long_names(tool: str) -> dict[str, str]:
    options = table("flags")[tool]["options"]
    return {**{record["short"]: name for name, record in options.items()}, **{name: name for name in options}}


def record_of(tool: str, name: str) -> Any:
    return table("flags")[tool]["options"][name]


def _options(flags: tuple[str, ...], tool: str) -> tuple[Option, ...]:
    names, options, words = _long_names(tool), [], iter(flags)
    for word in words:
        spelled, equals, value = word.partition("=")
        if spelled in names:
            name = names[spelled]
            if not equals and record_of(tool, name).get("value") and (following := next(words, None)) is not None:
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
    """`-DX` and `-O3` are an option and its value; `-march` and `-ftree` are no options of nvcc's."""
    return word[1] in "DUILl" or word[2:].isdigit()


class CommandLine:
    """Get one from `parse`. Paths are as written."""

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
        return next((option.value for option in reversed(self.options) if option.name == name), None)

    def items(self, *names: str) -> list[str]:
        return [item for option in self if option.name in names for item in option.items]

    def without(self, *names: str) -> CommandLine:
        return parse(tuple(word for option in self if option.name not in names for word in option.words))

    def _forwarded(self, name: str) -> tuple[str, ...]:
        return tuple(word for option in self if option.name == name for word in option.forwarded)

    @functools.cached_property
    def of_host(self) -> CommandLine:
        """What `-Xcompiler` passes on. The device pass runs the host's preprocessor, so these count there too."""
        return parse(self._forwarded("--compiler-options"))

    @functools.cached_property
    def of_ptxas(self) -> CommandLine:
        return parse(self._forwarded("--ptxas-options"), "ptxas")

    def _own_macros(self) -> Iterator[MacroOption]:
        for option in self:
            if option.name == "--undefine-macro":
                yield from (MacroOption(item, None) for item in option.items)
            elif option.name == "--define-macro":
                for name, equals, value in (item.partition("=") for item in option.items):
                    yield MacroOption(name.partition("(")[0], f"{name} {value if equals else 1}")

    @property
    def macros(self) -> list[MacroOption]:
        """In the preprocessor's order: the host's first, and then every -D of nvcc's own before every -U."""
        return [*self.of_host._own_macros(), *sorted(self._own_macros(), key=lambda macro: macro.definition is None)]

    @property
    def include_dirs(self) -> list[str]:
        return [*self.of_host.items("--include-path"), *self.items("--include-path")]

    @property
    def system_include_dirs(self) -> list[str]:
        return [*self.of_host.items("--system-include"), *self.items("--system-include")]

    @property
    def searched_dirs(self) -> list[str]:
        """Those of both kinds, once each, in no order that a compiler keeps."""
        names = ("--include-path", "--system-include")
        return list(dict.fromkeys((*self.items(*names), *self.of_host.items(*names))))

    @property
    def forced_includes(self) -> list[str]:
        return [*self.of_host.items("--pre-include"), *self.items("--pre-include")]

    @property
    def named_files(self) -> list[str]:
        """Whatever in it looks like a file's name."""
        return _FILE_IN_FLAG.findall(" ".join(self.words))

    @property
    def dialect(self) -> str:
        return self.last("--std") or _DEFAULT_DIALECT

    @property
    def host_compiler(self) -> str | None:
        return self.last("--compiler-bindir")

    @property
    def forces_cuda(self) -> bool:
        """Is the source CUDA, whatever its suffix?"""
        return self.last("--x") == "cu"

    @property
    def is_relocatable(self) -> bool:
        return self.last("--relocatable-device-code") == "true" or self.has("--device-c")

    @property
    def is_debug(self) -> bool:
        return self.has("--device-debug")

    @property
    def keeps_visible_functions(self) -> bool:
        """Are device functions emitted that no kernel calls?"""
        return self.is_relocatable or self.is_debug

    @property
    def records_paths(self) -> bool:
        return self.has("--device-debug", "--generate-line-info")

    @functools.cached_property
    def built_targets(self) -> list[tuple[str, str]]:
        """The (virtual, real) pairs that it builds cubins for, both spelled sm_N."""
        values = ((option.value or "").lower() for option in self if option.name == "--generate-code")
        pairs = [match.groups() for value in values if (match := re.search(r"arch=(\w+).*code=(.*)", value))]
        if arch := self.last("--gpu-architecture"):
            pairs.append((arch.lower(), (self.last("--gpu-code") or arch).lower()))
        return [
            (virtual.replace("compute_", "sm_"), real)
            for virtual, code in pairs
            for real in re.findall(r"sm_\w+", code)
        ]

    @property
    def targets(self) -> list[str]:
        """A target for which only PTX is embedded counts too: the source has to build for it."""
        spelled = " ".join(option.value or "" for option in self if option.name in TARGET_OPTIONS)
        virtual = [f"sm_{number}" for number in re.findall(r"compute_(\d+[af]?)", spelled)]
        assembled = {name for name, _ in self.built_targets}
        real = [name for _, name in self.built_targets]
        return list(dict.fromkeys([*real, *(name for name in virtual if name not in assembled)]))

    def virtual_target(self, arch: str) -> str | None:
        """The target whose PTX it assembles for `arch`; None if it does not build `arch`."""
        wanted = targets.parse(arch)
        for virtual, real in self.built_targets:
            written = targets.parse(virtual)
            if real == arch and written and wanted and targets.assembles_for(written, wanted):
                return virtual
        return None


@functools.lru_cache(maxsize=4096)
def parse(words: tuple[str, ...], tool: str = "nvcc") -> CommandLine:
    return CommandLine(_options(words, tool))


def expanded(
    words: tuple[str, ...], read: Callable[[str], str | None], depth: int = _MOST_NESTED_FILES, *, as_nvcc: bool = False
) -> tuple[str, ...]:
    """The command line with each `--options-file` or `@file` replaced by what it holds. nvcc has no `@file`."""
    if not any(word.startswith(("--options-file", "-optf", "@")) for word in words):
        return words

    result: list[str] = []
    for option in parse(words):
        paths = option.items if option.name == "--options-file" else []
        if option.name.startswith("@") and not as_nvcc:
            paths = [str(option)[1:]]
        texts = [read(path) for path in paths] if depth else []
        try:
            inner = tuple(word for text in texts for word in shlex.split(text or ""))
        except ValueError:
            texts = []
        result += expanded(inner, read, depth - 1, as_nvcc=as_nvcc) if texts and None not in texts else option.words
    return tuple(result)
