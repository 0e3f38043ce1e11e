"""What the measured table says of the names in toolkit headers. It lists only those that come or go."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping

from kbuild.cuda import targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.cuda.tables import table


def _support(record: Mapping[str, str], target: str) -> ReleaseSet:
    parsed = targets.parse(target)
    if parsed is None or parsed.number < targets.OLDEST_MEASURED:
        return targets.available(target)
    return targets.decode_support(record, target)


@functools.cache
def declared(target: str) -> dict[str, ReleaseSet]:
    """Names that some release of this target lacks: "double4_32a", "cub::Max", "cudaDeviceProp.clockRate"."""
    result = {}
    for group in table("names")["declared"]:
        if (where := _support(group["on"], target)) != targets.available(target):
            result.update(dict.fromkeys(group["names"], where))
    return result


@functools.cache
def overloads(name: str, target: str) -> dict[tuple[str, ...], ReleaseSet]:
    """For a device function whose overloads differ, the releases that have each list of parameter types."""
    found = table("names")["overloads"].get(name, {})
    return {tuple(filter(None, kinds.split(","))): _support(record, target) for kinds, record in found.items()}


@functools.cache
def emitted(name: str, target: str) -> dict[int, ReleaseSet]:
    """For a function that wraps PTX, by its number of arguments, the releases that assemble some overload."""
    found = table("names")["wrappers"].get(name, {})
    return {int(count): _support(record, target) for count, record in found.items()}


@functools.cache
def _words(key: str) -> frozenset[str]:
    return frozenset(table("names")[key].split())


def is_device_function(name: str) -> bool:
    return name in _words("device_functions")


def is_implicit(name: str) -> bool:
    """Is it declared without any `#include`, on the releases that have it?"""
    return name in _words("implicit")


@functools.cache
def suspects(target: str) -> dict[str, list[tuple[str, ReleaseSet]]]:
    """For each word, the entries that end in it, each with the releases on which it could fail."""
    available, names = targets.available(target), table("names")
    risks = [(name, available & ~where) for name, where in declared(target).items()]
    risks += [(name, available & ~where) for name in names["overloads"] for where in overloads(name, target).values()]
    risks += [(name, available & ~where) for name in names["wrappers"] for where in emitted(name, target).values()]
    by_name: dict[str, ReleaseSet] = defaultdict(int)
    for name, fails in risks:
        by_name[name] |= fails
    result = defaultdict(list)
    for name, fails in by_name.items():
        if fails:
            result[name.replace(".", ":").rpartition(":")[2]].append((name, fails))
    return dict(result)


@functools.cache
def all_words() -> frozenset[str]:
    """The last word of every entry, and the first of every qualified one."""
    names = table("names")
    listed = [
        *(name for group in names["declared"] for name in group["names"]),
        *names["overloads"],
        *names["wrappers"],
    ]
    return frozenset(part for name in listed for part in name.replace(".", "::").split("::") if part)
