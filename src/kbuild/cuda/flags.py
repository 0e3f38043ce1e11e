"""Reads nvcc and ptxas command lines, and knows which releases accept each option."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.cuda.tables import table

TARGET_OPTIONS = ("--generate-code", "--gpu-architecture", "--gpu-code")
# Every nvcc takes these, with a value, and none lists them in --help.
_UNLISTED = ("-Xfatbin", "-Xcudafe", "-Xcicc")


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


@functools.cache
def _long_names(tool: str) -> dict[str, str]:
    options = table("flags")[tool]["options"]
    return {**{record["short"]: name for name, record in options.items()}, **{name: name for name in options}}


def _record(tool: str, name: str) -> Any:
    return table("flags")[tool]["options"][name]


@functools.lru_cache(maxsize=4096)
def parse(flags: tuple[str, ...], tool: str = "nvcc") -> tuple[Option, ...]:
    names, options, words = _long_names(tool), [], iter(flags)
    for word in words:
        spelled, equals, value = word.partition("=")
        if spelled in names:
            name = names[spelled]
            if not equals and _record(tool, name).get("value") and (following := next(words, None)) is not None:
                options.append(Option(name, following, (word, following)))
            else:
                options.append(Option(name, value if equals else None, (word,)))
        elif spelled in _UNLISTED:
            rest = () if equals else tuple(itertools.islice(words, 1))
            options.append(Option(spelled, value or "".join(rest), (word, *rest)))
        elif word[:2] in names and _record(tool, names[word[:2]]).get("value") and _may_join(word):
            options.append(Option(names[word[:2]], word[2:], (word,)))
        else:
            options.append(Option(spelled, value if equals else None, (word,), known=False))
    return tuple(options)


def _may_join(word: str) -> bool:
    """`-DX` and `-O3` are an option and its value; `-march` and `-ftree` are no options of nvcc's."""
    return word[1] in "DUILl" or word[2:].isdigit()


def forwarded(options: Iterable[Option], name: str) -> tuple[str, ...]:
    """The words that `-Xptxas` or `-Xcompiler` pass on."""
    items = (item.strip('"') for option in options if option.name == name for item in option.items)
    return tuple(word for item in items for word in item.split())


def last_value(options: Iterable[Option], name: str) -> str | None:
    return next((option.value for option in reversed(list(options)) if option.name == name), None)


def has(options: Iterable[Option], *names: str) -> bool:
    return any(option.name in names for option in options)


def built_targets(options: Sequence[Option]) -> Iterator[tuple[str, str]]:
    """The (virtual, real) pairs that a command line builds cubins for, both spelled sm_N."""
    pairs = [
        match.groups()
        for option in options
        if option.name == "--generate-code"
        and (match := re.search(r"arch=(\w+).*code=(.*)", (option.value or "").lower()))
    ]
    if arch := last_value(options, "--gpu-architecture"):
        pairs.append((arch.lower(), (last_value(options, "--gpu-code") or arch).lower()))
    for virtual, code in pairs:
        for real in re.findall(r"sm_\w+", code):
            yield virtual.replace("compute_", "sm_"), real


def virtual_target(words: tuple[str, ...], arch: str) -> str | None:
    """The target whose PTX these flags assemble for `arch`; None if they do not build `arch`."""
    wanted = targets.parse(arch)
    for virtual, real in built_targets(parse(words)):
        written = targets.parse(virtual)
        if real == arch and written and wanted and targets.assembles_for(written, wanted):
            return virtual
    return None


class Support(NamedTuple):
    rejected: ReleaseSet
    inferred: ReleaseSet  # the part of `rejected` that lies between two measured releases which disagree


def is_rejected(option: Option) -> bool:
    """Is this a word that every nvcc was seen to refuse?"""
    word = "@file" if option.words[0].startswith("@") else option.words[0]
    return word in table("flags")["nvcc"]["rejected"].split()


def support(option: Option, tool: str = "nvcc") -> Support:
    """A release whose nvcc cannot be had gets the verdict of the measured ones around it."""
    if option.name in _UNLISTED:
        return Support(0, 0)
    record = _record(tool, option.name)
    measured = releases.decode(table("flags")[tool]["measured"])
    accepted = releases.decode(record.get("values", {}).get(option.value, record["releases"]))
    rejected = inferred = 0
    for release in releases.known():
        below = releases.members(measured & releases.between(releases.known()[0], release))[-1:]
        above = releases.members(measured & releases.between(release))[:1]
        verdicts = {bool(accepted & releases.only(neighbour)) for neighbour in (*below, *above)}
        rejected |= releases.only(release) if False in verdicts else 0
        inferred |= releases.only(release) if len(verdicts) == 2 else 0
    return Support(rejected, inferred)


def expanded(
    words: tuple[str, ...], read: Callable[[str], str | None], depth: int = 8, *, as_nvcc: bool = False
) -> tuple[str, ...]:
    """The command line with each `--options-file` or `@file` replaced by what it holds. nvcc has no `@file`."""
    if not any(word.startswith(("--options-file", "-optf", "@")) for word in words):
        return words
    import shlex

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
