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
# With these, nvcc leaves making the device code to the linker.
LTO_OPTIONS = ("--dlink-time-opt", "--lto", "--gen-opt-lto")
# Every nvcc takes these, with a value, and none lists them in --help.
UNLISTED = ("-Xfatbin", "-Xcudafe", "-Xcicc")
HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
_IMAGE = re.compile(r"(?:sm|compute|lto)_\w+")
_DEFAULT_DIALECT = "c++17"
_MOST_OPTIONS_FILES = 64
_MOST_WORDS = 50_000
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
        return tuple(word for item in self.items for word in item.strip("\"'").split())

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


def _as_real(name: str) -> str:
    return re.sub("compute_|lto_", "sm_", name)


def as_built(virtual: str, code: str) -> str:
    """The target of an image. `arch=compute_100f,code=sm_100` is the family's."""
    return _as_real(code) + ("f" if virtual.endswith("f") and code[-1].isdigit() else "")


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

    def forwards(self, option: Option) -> bool:
        """Is it none of nvcc's, and handed to the host compiler? CMake asks for that, and then passes a bare -Wall."""
        return not option.known and self.has("--forward-unknown-to-host-compiler", "--forward-unknown-opts")

    def _forwarded(self, name: str) -> tuple[str, ...]:
        return tuple(word for option in self if option.name == name for word in option.forwarded)

    @functools.cached_property
    def of_host(self) -> CommandLine:
        """What `-Xcompiler` passes on. The device pass runs the host's preprocessor, so these count there too."""
        unknown = (word for option in self if self.forwards(option) for word in option.words)
        return parse((*self._forwarded("--compiler-options"), *unknown))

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
        """The macros in the preprocessor's order: the host's first, and then every -D of nvcc's own before every -U."""
        return [*self.of_host._own_macros(), *sorted(self._own_macros(), key=lambda macro: macro.definition is None)]

    @property
    def include_dirs(self) -> list[str]:
        return [*self.of_host.items("--include-path"), *self.items("--include-path")]

    @property
    def system_include_dirs(self) -> list[str]:
        return [*self.of_host.items("--system-include"), *self.items("--system-include")]

    @property
    def searched_dirs(self) -> list[str]:
        """The include folders of both kinds, once each, in no order that a compiler keeps."""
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

    def is_host_code(self, source: str) -> bool:
        """Does nvcc hand this source to the host compiler as it is?"""
        return source.lower().endswith(HOST_SUFFIXES) and not self.forces_cuda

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
    def images(self) -> list[tuple[str, str]]:
        """What it puts in the binary, each after the PTX that it is made from: ("compute_75", "sm_86")."""
        pairs = []
        for value in ((option.value or "").lower() for option in self if option.name == "--generate-code"):
            if virtual := re.search(r"arch=\W*(\w+)", value):
                pairs.append((virtual[1], value.replace(virtual[0], "", 1)))
        if arch := (self.last("--gpu-architecture") or "").lower():
            virtual_name = re.sub("sm_|lto_", "compute_", arch)
            codes = " ".join(self.items("--gpu-code")).lower()
            pairs.append((virtual_name, codes or f"{arch} {virtual_name}"))
        return list(dict.fromkeys((one, code) for one, codes in pairs for code in _IMAGE.findall(codes)))

    @functools.cached_property
    def built_targets(self) -> list[tuple[str, str]]:
        """The (virtual, real) pairs that it builds cubins for, both spelled sm_N."""
        return [(_as_real(virtual), _as_real(code)) for virtual, code in self.images if not code.startswith("compute_")]

    @property
    def targets(self) -> list[str]:
        """A target for which only PTX is embedded counts too: the source has to build for it."""
        assembled = {name for name, _ in self.built_targets}
        real = [as_built(*pair) for pair in self.built_targets]
        if (arch := self.last("--gpu-architecture")) in targets.ALL:
            real += targets.meant_by(arch)
        virtual = (_as_real(name) for name, _ in self.images)
        return list(dict.fromkeys([*real, *(name for name in virtual if name not in assembled)]))

    def virtual_target(self, arch: str) -> str | None:
        """The target whose PTX it assembles for `arch`; None if it does not build `arch`."""
        wanted = targets.parse(arch)
        for virtual, real in self.built_targets:
            written = targets.parse(virtual)
            if (
                arch in (real, as_built(virtual, real))
                and written
                and wanted
                and targets.assembles_for(written, wanted)
            ):
                return virtual
        return None


@functools.lru_cache(maxsize=4096)
def parse(words: tuple[str, ...], tool: str = "nvcc") -> CommandLine:
    return CommandLine(_options(words, tool))


def split(text: str) -> tuple[str, ...] | None:
    """Splits the text as a shell would; None if a quote is left open."""
    if not any(mark in text for mark in "\"'\\"):
        return tuple(text.split())
    try:
        return tuple(shlex.split(text)) if len(text) < _MOST_WORDS else None
    except ValueError:
        return None


@functools.lru_cache(maxsize=4096)
def _may_name_options(words: tuple[str, ...]) -> bool:
    return any(word.startswith(("--options-file", "-optf", "@")) for word in words)


def expanded(words: tuple[str, ...], read: Callable[[str], str | None], *, as_nvcc: bool = False) -> tuple[str, ...]:
    """The command line with each `--options-file` or `@file` replaced by what it holds. nvcc has no `@file`.

    One that cannot be read stays as it is, as do those past the limits, which a file that names itself soon is.
    """
    if not _may_name_options(words):
        return words
    result: list[str] = []
    pending, files_left = list(reversed(parse(words).options)), _MOST_OPTIONS_FILES
    while pending:
        option = pending.pop()
        paths = option.items if option.name == "--options-file" else []
        if option.name.startswith("@") and not as_nvcc:
            paths = [str(option)[1:]]
        files_left -= len(paths)
        is_within_limits = files_left >= 0 and len(result) + len(pending) < _MOST_WORDS
        inner = [None if (text := read(path)) is None else split(text) for path in paths] if is_within_limits else []
        if inner and None not in inner:
            pending += reversed(parse(tuple(word for listed in inner for word in listed or ())).options)
        else:
            result += option.words
    return tuple(result)
