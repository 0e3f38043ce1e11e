"""Works out which kernels are linked together, from a manifest's `links` and `linked_into`."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from kbuild.project.manifest.model import Entry, Manifest

_RUNTIME_LINK_FLAGS = ("-lcudart", "-lcudart_static", "-lcuda", "-lcudadevrt", "-shared")


class Link(NamedTuple):
    """Names the kernels of one program or library, which may supply one another's symbols."""

    name: str  # of the program or the library; empty where the manifest names none
    objects: frozenset[str]  # always linked in
    archived: frozenset[str]  # in static libraries, so linked in only when needed
    shared: frozenset[str] = frozenset()  # in shared libraries, which give only what they export
    is_open: bool = False  # something that the manifest does not list may supply symbols too

    @property
    def kernels(self) -> frozenset[str]:
        return self.objects | self.archived | self.shared


class Links:
    """Finds the links that each of a manifest's entries takes part in."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        self._members: dict[str, set[str]] = defaultdict(set)
        for entry in manifest.entries:
            self._entries[entry.program].append(entry)
            for name in entry.linked_into:
                self._members[name].add(entry.program)

    @functools.cached_property
    def _all_kernels(self) -> frozenset[str]:
        return frozenset(self._entries)

    @functools.cached_property
    def _declared_links(self) -> list[Link]:
        """Returns a link for each program or shared library in the manifest's `links`."""
        libraries_by_link = self._manifest.links
        links = []
        for name, libraries in libraries_by_link.items():
            archived: set[str] = set()
            shared: set[str] = set()
            is_open = False
            for library in libraries:
                if library in libraries_by_link:  # it is linked itself, so it is a shared library
                    for part in (library, *libraries_by_link[library]):
                        shared.update(self._members.get(part, ()))
                elif library in self._members:
                    archived.update(self._members[library])
                else:
                    is_open = True
            objects = frozenset(self._members.get(name, ()))
            links.append(Link(name, objects, frozenset(archived), frozenset(shared - archived), is_open))
        return links

    def kernels_by_library(self) -> dict[str, frozenset[str]]:
        """Returns the kernels that each link needs, and those of each static library that no link takes."""
        taken = {library for libraries in self._manifest.links.values() for library in libraries}
        kernels = {link.name: link.kernels for link in self._declared_links}
        for name, members in self._members.items():
            if name not in taken:
                kernels.setdefault(name, frozenset(members))
        return kernels

    def links_for(self, entry: Entry) -> list[Link]:
        """Lists the links that the entry is part of."""
        objects = frozenset([entry.program])
        if self._manifest.format.links_each_entry_alone:
            return [Link("", objects, frozenset())]
        if links := [link for link in self._declared_links if entry.program in link.objects | link.archived]:
            return links
        # The manifest does not say what the entry is linked with, so it may be any kernel.
        # A program that takes an archive may also bring objects that the manifest does not list.
        is_open = bool(entry.linked_into) or any(flag not in _RUNTIME_LINK_FLAGS for flag in entry.link_flags)
        return [Link("", objects, self._all_kernels, is_open=is_open)]

    def entry_of(self, kernel: str, arch: str) -> Entry | None:
        """Returns the kernel's entry for this target, or else its first entry, or None if it has none."""
        entries = self._entries.get(kernel, [])
        for entry in entries:
            if entry.arch == arch:
                return entry
        return entries[0] if entries else None
