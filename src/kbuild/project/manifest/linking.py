"""What a manifest says is linked together."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from kbuild.project.manifest.model import Entry, Manifest

_OF_THE_RUNTIME = ("-lcudart", "-lcudart_static", "-lcuda", "-lcudadevrt", "-shared")


class Link(NamedTuple):
    """The kernels, by name, that may supply one another's symbols."""

    name: str  # of the program or the library; empty where the manifest names none
    objects: frozenset[str]  # they are surely part of it
    archived: frozenset[str]  # they are part of it if it needs them
    shared: frozenset[str] = frozenset()  # in shared libraries, which give only what they export
    is_open: bool = False  # something that the manifest does not list may supply symbols too

    @property
    def kernels(self) -> frozenset[str]:
        return self.objects | self.archived | self.shared


class Links:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        self._members: dict[str, set[str]] = defaultdict(set)
        for entry in manifest.entries:
            self._entries[entry.program].append(entry)
            for name in entry.linked_into:
                self._members[name].add(entry.program)

    @functools.cached_property
    def _everything(self) -> frozenset[str]:
        return frozenset(self._entries)

    @functools.cached_property
    def _listed(self) -> list[Link]:
        found, links = [], self._manifest.links
        for name, taken in links.items():
            archived = frozenset(kernel for one in taken if one not in links for kernel in self._members.get(one, ()))
            inside_shared = (inner for one in taken if one in links for inner in (one, *links[one]))
            shared = frozenset(kernel for one in inside_shared for kernel in self._members.get(one, ()))
            is_open = any(one not in links and one not in self._members for one in taken)
            found.append(Link(name, frozenset(self._members.get(name, ())), archived, shared - archived, is_open))
        return found

    def of(self, entry: Entry) -> list[Link]:
        """Lists the links that the entry is part of."""
        own = frozenset([entry.program])
        if self._manifest.format.links_each_entry_alone:
            return [Link("", own, frozenset())]
        if listed := [link for link in self._listed if entry.program in link.objects | link.archived]:
            return listed
        # Nothing says what it is linked with, so any kernel may be. Whoever takes an archive may bring more.
        is_open = bool(entry.linked_into) or any(flag not in _OF_THE_RUNTIME for flag in entry.link_flags)
        return [Link("", own, self._everything, is_open=is_open)]

    def entry_of(self, kernel: str, arch: str) -> Entry | None:
        """The kernel's entry for this target, or else its first."""
        listed = self._entries.get(kernel, [])
        return next((entry for entry in listed if entry.arch == arch), listed[0] if listed else None)
