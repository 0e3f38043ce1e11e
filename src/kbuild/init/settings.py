"""A kernel's settings as lists of items, and how a manifest divides them between its top level and its kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.cuda import commandline, targets
from kbuild.cuda.commandline import Option

Table = dict[str, Any]
# What a build says of each source, and of the project as a whole.
OF_A_KERNEL = ("depends", "include_dirs", "flags", "targets", "gencode", "linked_into")
OF_THE_PROJECT = ("generated", "links")
# The keys that the top level holds for its kernels, each with the kernels' name for it.
SHARED = {"depends": "depends", "include_dirs": "include_dirs", "flags": "flags", "host_flags": "flags"}
SHARED |= {"gencode": "gencode"}
_MACROS = ("--define-macro", "--undefine-macro")
# Each use of these adds to the others. Of any other option, the last use wins.
_CUMULATIVE = (
    *("--compiler-options", "--ptxas-options", "--system-include", "--pre-include", "--include-path", "--Werror"),
    *("--diag-suppress", "--diag-warn", "--diag-error", *commandline.UNLISTED),
)


class Item(NamedTuple):
    """One flag, folder, target or the like."""

    text: str  # the same however it is spelled
    subject: str  # two items of one subject contradict each other
    value: Any  # as the manifest has it

    def __str__(self) -> str:
        return " ".join(self.value) if isinstance(self.value, list) and isinstance(self.value[0], str) else self.text


def _ordering(option: Option) -> str:
    """The order of two options matters only if this is the same for both."""
    return (option.value or "").partition("=")[0] if option.name in _MACROS else option.name


def items(key: str, value: Any) -> list[Item]:
    if key in ("flags", "host_flags"):
        options = commandline.parse(tuple(value))
        return [Item(o.joined, o.joined if o.name in _CUMULATIVE else _ordering(o), list(o.words)) for o in options]
    if key == "gencode":
        return [Item("; ".join(map(" ".join, value)), key, value)] if value else []
    if key == "links":
        return [Item(" with ".join([name, *taken]), name, (name, taken)) for name, taken in dict(value).items()]
    listed = [arch for spelled in value for arch in targets.expand(spelled)] if key == "targets" else value
    return [Item(text, text, text) for text in listed]


def value_of(key: str, listed: Iterable[Item]) -> Any:
    """The reverse of `items`."""
    if key in ("flags", "host_flags", "gencode"):
        return [part for item in listed for part in item.value]
    return dict(item.value for item in listed) if key == "links" else [item.value for item in listed]


def meaning(key: str, listed: Sequence[Item]) -> list[str]:
    """It is the same for two lists that differ only in ways that no compiler could tell."""
    if key == "flags":
        return [option.joined for option in sorted(commandline.parse(tuple(value_of(key, listed))), key=_ordering)]
    texts = [item.text for item in listed]
    return texts if key == "include_dirs" else sorted(texts)


def _applies(shared_key: str, kernel: Mapping[str, Any]) -> bool:
    return shared_key not in (("flags", "gencode") if kernel.get("host") else ("host_flags",))


def in_effect(top: Mapping[str, Any], kernel: Mapping[str, Any]) -> Table:
    """The kernel with what the top level gives it."""
    whole = {**{key: [] for key in OF_A_KERNEL}, **kernel}
    for shared_key, key in SHARED.items():
        if _applies(shared_key, kernel) and not (key == "gencode" and kernel.get(key)):
            whole[key] = [*top.get(shared_key, ()), *whole[key]]
    return whole


def own_part(top: Mapping[str, Any], whole: Mapping[str, Any]) -> Table:
    """The reverse of `in_effect`."""
    own = dict(whole)
    for shared_key, key in SHARED.items():
        if _applies(shared_key, whole):
            given = {item.text for item in items(key, top.get(shared_key, ()))}
            own[key] = value_of(key, (item for item in items(key, whole[key]) if item.text not in given))
    return own


def _common_flags(lists: Sequence[list[Item]], wanted: Sequence[Item]) -> list[Item]:
    """Those that every list has once, and could have first without a change of meaning."""
    lines = [[option for item in listed for option in commandline.parse(tuple(item.value))] for listed in lists]
    texts = [[option.joined for option in line] for line in lines]
    common = [item for item in wanted if all(listed.count(item.text) == 1 for listed in texts)]
    ordering = {option.joined: _ordering(option) for option in lines[0]}
    unsafe = set()
    for subject in {ordering[item.text] for item in common}:
        first = [item.text for item in common if ordering[item.text] == subject]
        if any([one.joined for one in line if _ordering(one) == subject][: len(first)] != first for line in lines):
            unsafe.add(subject)
    return [item for item in common if ordering[item.text] not in unsafe]


def in_common(kernels: Sequence[Mapping[str, Any]], staying: Mapping[str, set[str]] = {}) -> Table:
    """The top level for these whole kernels. `staying` are items that some kernel has as its own, and keeps so."""
    top = {}
    for shared_key, key in SHARED.items():
        lists = [items(key, kernel[key]) for kernel in kernels if _applies(shared_key, kernel)]
        wanted = [item for listed in lists[:1] for item in listed if item.text not in staying.get(shared_key, ())]
        if key == "flags" and lists:
            wanted = _common_flags(lists, wanted)
        elif key == "include_dirs":
            columns = zip(wanted, *lists, strict=False)
            wanted = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
        else:
            wanted = [item for item in wanted if all(item in listed for listed in lists)]
        top[shared_key] = value_of(key, wanted)
    return top


def own_items(kernels: Iterable[Mapping[str, Any]]) -> dict[str, set[str]]:
    """What `in_common` takes as `staying`, of kernels as a manifest has them."""
    found: dict[str, set[str]] = {shared_key: set() for shared_key in SHARED}
    for kernel, (shared_key, key) in itertools.product(kernels, SHARED.items()):
        if _applies(shared_key, kernel) and key != "gencode":
            found[shared_key].update(item.text for item in items(key, kernel.get(key, ())))
    return found
