"""Says which of the toolkit's names a unit can use, given its target and the headers that it includes."""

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
    """Holds the releases on which a name exists, and on which the unit can see it."""

    declared: ReleaseSet  # in some header, for this target
    surely: ReleaseSet  # declared, and certainly visible
    maybe: ReleaseSet  # declared, and possibly visible


def _last_word(name: str) -> str:
    return name.replace(".", ":").rpartition(":")[2]


def declared(name: str, target: str) -> ReleaseSet | None:
    """Returns the releases that have a name or member on the target, in any header; None if no catalog lists it."""
    for part_catalog in map(catalog.for_part, Part):
        if record := part_catalog.members.get(name) or part_catalog.by_target.get(name):
            return catalog.support(record, target)
        if name in part_catalog.by_target:
            return NONE
        if homes := part_catalog.homes.get(name):
            return union(home.releases for home in homes) & targets.available(target)
    return None


def declared_anywhere(name: str) -> ReleaseSet:
    """Returns the releases that have a name in some header, for some target."""
    return union(home.releases for part in Part for home in catalog.for_part(part).homes.get(name, ()))


def successor(name: str) -> str | None:
    """Returns what to use in the place of a name or a member that was removed, if that is known."""
    record, _, member = name.partition(".")
    if record == "cudaDeviceProp":
        # A property that was removed from the struct remains as the device attribute of the same name.
        attribute = f"cudaDevAttr{member[:1].upper()}{member[1:]}"
        newest = releases.everything().newest
        is_replaced = newest in declared_anywhere(attribute) and newest not in (declared(name, "sm_90") or NONE)
        return f"cudaDeviceGetAttribute with {attribute}" if is_replaced else None
    replacement: str | None = table("successors").get(name)
    return replacement


def describe_absence(name: str, support: ReleaseSet, target: str) -> str:
    """Says where a name or a member exists, and what replaces it, in words that follow the name in a sentence."""
    reason = wording.name_availability(support, target)
    available = targets.available(target)
    was_removed = support and available.after(support.newest)
    replacement = successor(name) if was_removed else None
    if not replacement:
        return reason
    if available.before(support.oldest):
        return f"{reason}; after that, use {replacement}"
    return f"{reason}; use {replacement}"


@functools.cache
def _risky_on(part_catalog: Catalog, target: str) -> frozenset[str]:
    """Returns the names whose use may fail on this target even where they are visible."""
    available = targets.available(target)
    risky = {name for name, record in part_catalog.by_target.items() if catalog.support(record, target) != available}
    for name in part_catalog.functions:
        forms = part_catalog.forms(name, target)
        if any(form.resolves & form.on_device & form.on_host != available for form in forms):
            risky.add(name)
    for name, by_count in part_catalog.wrappers.items():
        if any(catalog.support(record, target) != available for record in by_count.values()):
            risky.add(name)
    for name, by_arguments in part_catalog.specialisations.items():
        if any(catalog.support(record, target) != available for record in by_arguments.values()):
            risky.add(name)
    return frozenset(risky)


@functools.cache
def _members_at_risk(part_catalog: Catalog, target: str) -> dict[str, list[str]]:
    """Returns the members that some release lacks on this target, by their last word."""
    by_word = defaultdict(list)
    for name, record in part_catalog.members.items():
        if catalog.support(record, target) != targets.available(target):
            by_word[_last_word(name)].append(name)
    return dict(by_word)


class Names:
    """Answers questions about the toolkit's names, for one target and one set of included headers."""

    def __init__(self, seen_headers: SeenHeaders, target: str, with_deprecated: bool) -> None:
        self.seen_headers = seen_headers
        self.target = target
        self.available = targets.available(target)
        self._with_deprecated = with_deprecated
        self._risks: dict[str, ReleaseSet] = {}

    @functools.cached_property
    def suspects(self) -> dict[str, list[str]]:
        """Returns the names that may fail on some release, by their last word."""
        seen_headers = self.seen_headers
        risky, safe = set(), set()
        for part_catalog in seen_headers.catalogs:
            for home, names in part_catalog.groups:
                visible_on = home.releases & (seen_headers.files.get(home.file, NONE) | seen_headers.unread)
                if not self.available - visible_on:
                    safe.update(names)
                elif visible_on or home.file in seen_headers.files:
                    risky.update(names)
        visible = risky | safe
        risky = risky - safe
        for part_catalog in seen_headers.catalogs:
            risky |= visible & _risky_on(part_catalog, self.target)
            if self._with_deprecated:
                risky |= visible & part_catalog.deprecated.keys()
        by_word = defaultdict(list)
        for name in risky:
            by_word[_last_word(name)].append(name)
        return dict(by_word)

    @functools.cached_property
    def members(self) -> dict[str, list[str]]:
        """Returns the members that some release lacks, such as "cudaDeviceProp.clockRate", by their last word."""
        by_word: dict[str, list[str]] = defaultdict(list)
        for part_catalog in self.seen_headers.catalogs:
            for word, names in _members_at_risk(part_catalog, self.target).items():
                by_word[word] += names
        return dict(by_word)

    def _catalogs_with(self, name: str) -> Iterator[Catalog]:
        return (part_catalog for part_catalog in self.seen_headers.catalogs if name in part_catalog.homes)

    def has(self, name: str) -> bool:
        return any(self._catalogs_with(name))

    def presence(self, name: str) -> Presence:
        seen_headers = self.seen_headers
        homes = seen_headers.homes(name)
        declared_on = union(home.releases for home in homes) & self.available
        for part_catalog in self._catalogs_with(name):
            if name in part_catalog.by_target:
                declared_on &= catalog.support(part_catalog.by_target[name], self.target)
        surely, maybe = seen_headers.visibility(homes)
        forwards = (home for part_catalog in seen_headers.catalogs for home in part_catalog.forwards.get(name, ()))
        maybe |= seen_headers.visibility(forwards).maybe
        if not surely or seen_headers.unread:
            # A name that only an unread header can bring in is assumed to be brought in.
            surely = maybe
        return Presence(declared_on, declared_on & surely, declared_on & maybe)

    def risk(self, name: str) -> ReleaseSet:
        """Returns the releases on which some use of the name could fail."""
        if name not in self._risks:
            supports = [self.presence(name).surely, *self.specialisations(name).values()]
            supports += [form.resolves & form.on_device & form.on_host for form in self.forms(name)]
            for part_catalog in self._catalogs_with(name):
                supports += [self.assembles(name, int(count)) for count in part_catalog.wrappers.get(name, ())]
            if self._with_deprecated:
                supports.append(self.available - self.deprecated(name))
            self._risks[name] = self.available - releases.intersection(supports)
        return self._risks[name]

    def home(self, name: str, where: ReleaseSet) -> str:
        """Returns a file that declares the name on some of these releases, preferring a short, public one."""
        homes = (home.file for home in self.seen_headers.homes(name) if home.releases & where)
        return min(homes, key=lambda file: ("__" in file or "detail" in file, len(file)), default="")

    def switches(self, name: str) -> set[str]:
        """Returns the macros with which a user may make the name's headers declare more than was measured."""
        files = {home.file for home in self.seen_headers.homes(name)}
        return {switch for file in files for switch, _ in catalog.includes(file, "switches")}

    def deprecated(self, name: str) -> ReleaseSet:
        return union(part_catalog.deprecated.get(name, NONE) for part_catalog in self._catalogs_with(name))

    def forms(self, name: str) -> list[Overload]:
        """Returns the overloads of a function; none if its calls do not differ between releases or targets."""
        return [form for part_catalog in self._catalogs_with(name) for form in part_catalog.forms(name, self.target)]

    def assembles(self, name: str, count: int) -> ReleaseSet:
        """Returns the releases on which some overload of a PTX wrapper with this many arguments assembles."""
        for part_catalog in self._catalogs_with(name):
            record = part_catalog.wrappers.get(name, {}).get(str(count))
            if record is not None:
                return catalog.support(record, self.target)
        return releases.everything()

    def specialisations(self, name: str) -> Mapping[tuple[str, ...], ReleaseSet]:
        """Maps the arguments of each of a template's specialisations to the releases that have it."""
        supports = {}
        for part_catalog in self._catalogs_with(name):
            for arguments, record in part_catalog.specialisations.get(name, {}).items():
                supports[arguments] = catalog.support(record, self.target)
        return supports

    def member(self, name: str) -> ReleaseSet:
        """Returns the releases that have a member. One that no catalog lists is taken to be on all of them."""
        for part_catalog in self.seen_headers.catalogs:
            if name in part_catalog.members:
                return catalog.support(part_catalog.members[name], self.target)
        return self.available

    def meaning(self, type_name: str) -> str:
        """Returns the type that a typedef stands for, or "enum", "struct" or "class"; "" if it is no toolkit type."""
        for part_catalog in self.seen_headers.catalogs:
            if type_name in part_catalog.types:
                return part_catalog.types[type_name]
        return ""


@functools.lru_cache(maxsize=512)
def for_headers(seen_headers: SeenHeaders, target: str, with_deprecated: bool) -> Names:
    """Returns a shared `Names`, so that what it works out is reused."""
    return Names(seen_headers, target, with_deprecated)


@functools.cache
def features(target: str) -> dict[str, ReleaseSet]:
    """Returns the releases that have each compiler feature which some release lacks on this target.

    The features are attributes, `asm` constraints, and built-in types, calls and operators.
    """
    available = targets.available(target)
    records = catalog.for_part(Part.CORE).features
    supports = {name: catalog.support(record, target) for name, record in records.items() if record}
    for call, encoded in built_in_calls().items():
        supports[call] = releases.decode(encoded) & available
    return {name: support for name, support in supports.items() if support != available}


def built_in_calls() -> dict[str, str]:
    """Returns the calls, as NAME/ARGUMENTS, that only some of the releases with that built-in function take."""
    calls: dict[str, str] = tables.table("builtins")
    return calls
