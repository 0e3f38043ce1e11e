"""The toolkit's names as one unit has them: on its target, and through the headers that it includes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kbuild.cuda import catalog, releases, tables, targets, wording
from kbuild.cuda.catalog import Catalog, Overload, Part
from kbuild.cuda.releases import NONE, ReleaseSet, union
from kbuild.cuda.seen_headers import SeenHeaders
from kbuild.cuda.tables import table


class Presence(NamedTuple):
    declared: ReleaseSet  # in some header, for this target
    surely: ReleaseSet  # and in sight
    maybe: ReleaseSet


def _last_word(name: str) -> str:
    return name.replace(".", ":").rpartition(":")[2]


def declared(name: str, target: str) -> ReleaseSet | None:
    """Whatever is included. None if no part has such a name or member."""
    for one in map(catalog.of, Part):
        if record := one.members.get(name) or one.by_target.get(name):
            return catalog.support(record, target)
        if name in one.by_target:
            return NONE
        if homes := one.homes.get(name):
            return union(home.releases for home in homes) & targets.available(target)
    return None


def declared_anywhere(name: str) -> ReleaseSet:
    """Returns the releases that have a name in some header, for some target."""
    return union(home.releases for part in Part for home in catalog.of(part).homes.get(name, ()))


def successor(name: str) -> str | None:
    """Returns what to use in the place of a name or a member that was removed, if that is known."""
    record, _, member = name.partition(".")
    if record == "cudaDeviceProp":
        # A property that a device has lost lives on as the attribute of the same name.
        attribute, newest = f"cudaDevAttr{member[:1].upper()}{member[1:]}", releases.everything().newest
        is_replaced = newest in declared_anywhere(attribute) and newest not in (declared(name, "sm_90") or NONE)
        return f"cudaDeviceGetAttribute with {attribute}" if is_replaced else None
    advised: str | None = table("successors").get(name)
    return advised


def absence(name: str, support: ReleaseSet, target: str) -> str:
    """Says where a name or a member exists, and what replaces it. The words read on from the name."""
    reason, available = wording.of_name(support, target), targets.available(target)
    if not (support and available.after(support.newest) and (other := successor(name))):
        return reason
    return f"{reason}; {'after that, ' if available.before(support.oldest) else ''}use {other}"


@functools.cache
def _risky_on(one: Catalog, target: str) -> frozenset[str]:
    """The names that may fail on this target for another reason than not being in sight."""
    available = targets.available(target)
    found = {name for name, record in one.by_target.items() if catalog.support(record, target) != available}
    for name in one.functions:
        forms = one.forms(name, target)
        if any(form.resolves & form.on_device & form.on_host != available for form in forms):
            found.add(name)
    records = [(name, record) for name, by_count in one.wrappers.items() for record in by_count.values()]
    records += [
        (name, record) for name, by_arguments in one.specialisations.items() for record in by_arguments.values()
    ]
    found.update(name for name, record in records if catalog.support(record, target) != available)
    return frozenset(found)


@functools.cache
def _members_at_risk(one: Catalog, target: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name, record in one.members.items():
        if catalog.support(record, target) != targets.available(target):
            found[_last_word(name)].append(name)
    return dict(found)


class Names:
    def __init__(self, seen_headers: SeenHeaders, target: str, with_deprecated: bool) -> None:
        self.seen_headers = seen_headers
        self.target = target
        self.available = targets.available(target)
        self._with_deprecated = with_deprecated
        self._risks: dict[str, ReleaseSet] = {}

    @functools.cached_property
    def suspects(self) -> dict[str, list[str]]:
        """The names that may fail somewhere, by their last word."""
        seen_headers, risky, safe = self.seen_headers, set(), set()
        for one in seen_headers.catalogs:
            for home, names in one.groups:
                seen = home.releases & (seen_headers.files.get(home.file, NONE) | seen_headers.unread)
                if not self.available - seen:
                    safe.update(names)
                elif seen or home.file in seen_headers.files:
                    risky.update(names)
        in_sight, risky = risky | safe, risky - safe
        for one in seen_headers.catalogs:
            risky |= in_sight & _risky_on(one, self.target)
            risky |= in_sight & one.deprecated.keys() if self._with_deprecated else set()
        found = defaultdict(list)
        for name in risky:
            found[_last_word(name)].append(name)
        return dict(found)

    @functools.cached_property
    def members(self) -> dict[str, list[str]]:
        """The members that come or go, such as "cudaDeviceProp.clockRate", by their last word."""
        found: dict[str, list[str]] = defaultdict(list)
        for one in self.seen_headers.catalogs:
            for word, names in _members_at_risk(one, self.target).items():
                found[word] += names
        return dict(found)

    def _holding(self, name: str) -> Iterator[Catalog]:
        return (one for one in self.seen_headers.catalogs if name in one.homes)

    def has(self, name: str) -> bool:
        return any(self._holding(name))

    def presence(self, name: str) -> Presence:
        homes = self.seen_headers.homes(name)
        where = union(home.releases for home in homes) & self.available
        for one in self._holding(name):
            if name in one.by_target:
                where &= catalog.support(one.by_target[name], self.target)
        surely, maybe = self.seen_headers.of_homes(homes)
        maybe |= self.seen_headers.of_homes(
            home for one in self.seen_headers.catalogs for home in one.forwards.get(name, ())
        ).maybe
        # What only a header that was not read can bring in is taken to be brought in.
        return Presence(where, where & (surely if surely and not self.seen_headers.unread else maybe), where & maybe)

    def risk(self, name: str) -> ReleaseSet:
        """The releases on which some use of the name could fail."""
        if name not in self._risks:
            supports = [self.presence(name).surely, *self.specialisations(name).values()]
            supports += [form.resolves & form.on_device & form.on_host for form in self.forms(name)]
            counts = (count for one in self._holding(name) for count in one.wrappers.get(name, ()))
            supports += [self.assembles(name, int(count)) for count in counts]
            if self._with_deprecated:
                supports.append(self.available - self.deprecated(name))
            self._risks[name] = self.available - releases.intersection(supports)
        return self._risks[name]

    def home(self, name: str, where: ReleaseSet) -> str:
        """A file that declares the name on some of these releases."""
        homes = (home.file for home in self.seen_headers.homes(name) if home.releases & where)
        return min(homes, key=lambda file: ("__" in file or "detail" in file, len(file)), default="")

    def switches(self, name: str) -> set[str]:
        """The macros with which a user may make its headers declare more than was measured."""
        files = {home.file for home in self.seen_headers.homes(name)}
        return {switch for file in files for switch, _ in catalog.includes(file, "switches")}

    def deprecated(self, name: str) -> ReleaseSet:
        return union(one.deprecated.get(name, NONE) for one in self._holding(name))

    def forms(self, name: str) -> list[Overload]:
        return [form for one in self._holding(name) for form in one.forms(name, self.target)]

    def assembles(self, name: str, count: int) -> ReleaseSet:
        """Returns where some overload of a PTX wrapper with this many arguments assembles."""
        records = (one.wrappers.get(name, {}).get(str(count)) for one in self._holding(name))
        return next((catalog.support(one, self.target) for one in records if one is not None), releases.everything())

    def specialisations(self, name: str) -> Mapping[tuple[str, ...], ReleaseSet]:
        records = (item for one in self._holding(name) for item in one.specialisations.get(name, {}).items())
        return {arguments: catalog.support(record, self.target) for arguments, record in records}

    def member(self, name: str) -> ReleaseSet:
        records = (one.members[name] for one in self.seen_headers.catalogs if name in one.members)
        return next((catalog.support(record, self.target) for record in records), self.available)

    def meaning(self, type_name: str) -> str:
        """What a typedef stands for; else "enum", "struct" or "class"; "" if it is none of the toolkit's types."""
        return next((one.types[type_name] for one in self.seen_headers.catalogs if type_name in one.types), "")


@functools.lru_cache(maxsize=512)
def of(seen_headers: SeenHeaders, target: str, with_deprecated: bool) -> Names:
    return Names(seen_headers, target, with_deprecated)


@functools.cache
def features(target: str) -> dict[str, ReleaseSet]:
    """The attributes, `asm` constraints, built-in types, calls and operators that some release lacks on this target."""
    supports = {name: catalog.support(record, target) for name, record in catalog.of(Part.CORE).features.items()}
    known = {name for name, record in catalog.of(Part.CORE).features.items() if record}
    found = {name: where for name, where in supports.items() if name in known}
    found |= {call: releases.decode(where) & targets.available(target) for call, where in built_in_calls().items()}
    return {name: where for name, where in found.items() if where != targets.available(target)}


def built_in_calls() -> dict[str, str]:
    """Returns the calls, as NAME/ARGUMENTS, that only some of the releases with that built-in function take."""
    calls: dict[str, str] = tables.table("builtins")
    return calls
