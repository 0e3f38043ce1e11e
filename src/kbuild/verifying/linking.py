"""Links a trial's objects with those that the manifest says go with them.

A host symbol may come from anywhere in the project, so the host's side is settled from the objects' symbol tables, and
only kernels count. Relocatable device code goes through nvcc's own device link.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.compiling import logs
from kbuild.compiling.builder import Builder
from kbuild.compiling.proved import Proved
from kbuild.cuda import targets
from kbuild.cuda.demangling import demangle
from kbuild.project.lock.record import EVERY_KERNEL
from kbuild.project.manifest.linking import Link, Links
from kbuild.project.manifest.model import Entry
from kbuild.system import files
from kbuild.system import scratch as scratches
from kbuild.system.checksummed import Notes
from kbuild.system.processes import Processes

# For each of some entries, its objects; None if they could not be compiled.
Compile = Callable[[Sequence[Entry]], Mapping[Entry, list[Proved] | None]]


class Linked(NamedTuple):
    error: str = ""
    needs: frozenset[str] = frozenset()  # the other kernels that this verdict rests on
    is_unproved: bool = False  # the error is not the entry's


def _gives(objects: Iterable[Proved], symbol: str, *, is_shared: bool = False) -> bool:
    allowed = ("exported",) if is_shared else ("exported", "hidden")
    return any(one.symbols.defined.get(symbol) in allowed for one in objects)


def _twice(objects: Iterable[Proved]) -> str | None:
    seen: set[str] = set()
    for one in objects:
        if again := seen.intersection(one.symbols.unique):
            return min(again)
        seen.update(one.symbols.unique)
    return None


def _device_needs(objects: Iterable[Proved]) -> set[str]:
    listed = [one.symbols for one in objects]
    return {name for one in listed for name in one.needed_on_device}.difference(*(o.defined_on_device for o in listed))


class Linker:
    """For one release. Other kernels are compiled only if an entry cannot be linked without them."""

    def __init__(self, builder: Builder, at_hand: Mapping[Entry, list[Proved] | None], compile_: Compile) -> None:
        self._builder = builder
        self._objects = dict(at_hand)
        self._compile = compile_
        self._notes = Notes(builder.caches.store.root, "links")
        self._device_links: dict[str, Linked] = {}

    def _of_kernels(self, kernels: Iterable[str], entry: Entry, links: Links) -> dict[str, list[Proved] | None]:
        entries = {name: one for name in sorted(kernels) if (one := links.entry_of(name, entry.arch))}
        self._objects |= self._compile([one for one in entries.values() if one not in self._objects])
        return {name: self._objects[one] for name, one in entries.items()}

    def _duplicate(self, entry: Entry, own: list[Proved], link: Link, links: Links) -> Linked:
        """Among the kernels that this run has compiled anyway."""
        mates = {name: links.entry_of(name, entry.arch) for name in link.objects if entry.program in link.objects}
        for name, mate in sorted(mates.items()) if any(one.symbols.unique for one in own) else ():
            theirs = [] if name == entry.program else (mate and self._objects.get(mate)) or []
            if (symbol := _twice([*own, *theirs])) and (theirs or name == entry.program) and not _twice(theirs):
                where = f"here and in {name}" if theirs else "in two of its sources"
                return Linked(f"link: {demangle(symbol)} is defined {where}", frozenset([name]) - {entry.program})
        return Linked()

    def _on_the_host(self, entry: Entry, own: list[Proved], link: Link, links: Links) -> Linked:
        if (duplicate := self._duplicate(entry, own, link, links)).error:
            return duplicate
        if not (missing := sorted({name for one in own for name in one.symbols.needed if not _gives(own, name)})):
            return Linked()
        others, needs = self._of_kernels(link.kernels - {entry.program}, entry, links), set()
        for symbol in missing:
            giving = (name for name, o in others.items() if _gives(o or (), symbol, is_shared=name in link.shared))
            if giver := next(giving, None):
                needs.add(giver)
                continue
            needs.add(EVERY_KERNEL)
            is_kept = any(symbol in one.symbols.defined for listed in (own, *others.values()) for one in listed or ())
            # A kernel that does not compile may be the one that has it, and that failure is reported by itself.
            if is_kept or not (link.is_open or None in others.values()):
                why = "its definition is not visible from here" if is_kept else "nothing that is linked defines it"
                return Linked(f"link: undefined reference to the kernel {demangle(symbol)}; {why}", frozenset(needs))
        return Linked(needs=frozenset(needs))

    def _run_device_link(self, entry: Entry, objects: Sequence[bytes]) -> tuple[int, str]:
        builder, processes = self._builder, Processes(self._builder.options.timeout)
        host = builder.compilers.chosen_host(entry.flags.on(builder.release))
        command = [str(builder.toolkit.nvcc), "-dlink", "-cubin", "-allow-unsupported-compiler"]
        command += [targets.gencode(entry.arch), *(f"-L{folder}" for folder in builder.toolkit.library_dirs)]
        command += ["-ccbin", host] if host else []
        with scratches.folder() as scratch:
            for index, content in enumerate(objects):
                command.append(path := os.path.join(scratch, f"{index}.o"))
                Path(path).write_bytes(content)
            environment = {**builder.compilers.environment, "TMPDIR": scratch}
            try:
                done = processes.run([*command, "-o", f"{scratch}/linked"], entry.root, environment)
            finally:
                processes.close()
        return done.status, done.log.replace(scratch + os.sep, "")

    def _device_link(self, entry: Entry, objects: Iterable[Proved]) -> Linked:
        contents = [one.relocatable for one in objects if one.relocatable]
        key = " ".join([self._builder.toolkit.version, entry.arch, *sorted(map(files.digest, contents))])
        if key not in self._device_links:
            status, log = (0, "") if self._notes.recall(key, key) else self._run_device_link(entry, contents)
            failure = logs.failure(log)
            if not status:
                self._notes.remember(key, True, key)
            self._device_links[key] = (
                Linked(failure.line, is_unproved=not failure.is_diagnostic) if status else Linked()
            )
        return self._device_links[key]

    def _on_the_device(self, entry: Entry, own: list[Proved], link: Link, links: Links) -> Linked:
        is_alone = link.objects <= {entry.program}
        if is_alone and (not (alone := self._device_link(entry, own)).error or not _device_needs(own)):
            return alone
        others = self._of_kernels((link.objects | link.archived) - {entry.program}, entry, links)
        taken = {name: objects for name, objects in others.items() if name in link.objects}

        def whole() -> list[Proved]:
            return [*own, *(one for objects in taken.values() for one in objects or ())]

        def gives_one_of(name: str, needed: set[str]) -> bool:
            return any(needed.intersection(one.symbols.defined_on_device) for one in others[name] or ())

        while (needed := _device_needs(whole())) and (
            giver := next((name for name in others if name not in taken and gives_one_of(name, needed)), None)
        ):
            taken[giver] = others[giver]
        linked = self._device_link(entry, whole())
        needs = frozenset(taken if is_alone and not linked.error else [EVERY_KERNEL])
        may_come_from_elsewhere = link.is_open or None in others.values()
        return (
            Linked(needs=needs)
            if may_come_from_elsewhere and logs.lacks_a_symbol(linked.error)
            else linked._replace(needs=needs)
        )

    def link(self, entry: Entry, links: Links) -> Linked:
        own, needs = self._objects[entry] or [], frozenset[str]()
        sides = [self._on_the_host, *[self._on_the_device] * any(one.relocatable for one in own)]
        for link, side in itertools.product(links.of(entry), sides):
            if (linked := side(entry, own, link, links)).error:
                return linked
            needs |= linked.needs
        return Linked(needs=needs)
