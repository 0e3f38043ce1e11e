"""Links a trial's objects with those of the kernels that the manifest links it with.

A host symbol may come from anywhere in the project, so the host link is checked from the objects' symbol tables, and
only for kernels. Relocatable device code goes through nvcc's own device link.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.compiling import logs
from kbuild.compiling.builder import Builder
from kbuild.compiling.proved import ProofOutput
from kbuild.cuda import targets
from kbuild.cuda.demangling import demangle
from kbuild.project.lock.record import EVERY_KERNEL
from kbuild.project.manifest.linking import Link, Links
from kbuild.project.manifest.model import Entry
from kbuild.system import files
from kbuild.system import scratch as scratches
from kbuild.system.checksummed import Notes
from kbuild.system.processes import Processes

# Compiles some entries, and returns each one's objects, or None if it did not build.
Compile = Callable[[Sequence[Entry]], Mapping[Entry, list[ProofOutput] | None]]
# For each kernel's name, its objects, or None if it did not build.
_KernelObjects = dict[str, list[ProofOutput] | None]


class LinkResult(NamedTuple):
    """Says whether an entry links."""

    error: str = ""
    needs: frozenset[str] = frozenset()  # the other kernels that this verdict depends on
    is_unproved: bool = False  # the error is not the entry's fault


def _provides(objects: Iterable[ProofOutput], symbol: str, *, is_shared: bool = False) -> bool:
    """Tells whether the objects define a kernel so that others can link to it. A shared library must export it."""
    visibilities = ("exported",) if is_shared else ("exported", "hidden")
    return any(obj.symbols.defined.get(symbol) in visibilities for obj in objects)


def _duplicate_symbol(objects: Iterable[ProofOutput]) -> str | None:
    """Returns a kernel that two of the objects define, though only one may."""
    seen: set[str] = set()
    for obj in objects:
        if duplicates := seen.intersection(obj.symbols.unique):
            return min(duplicates)
        seen.update(obj.symbols.unique)
    return None


def _undefined_on_host(objects: Sequence[ProofOutput]) -> list[str]:
    needed = {name for obj in objects for name in obj.symbols.needed}
    return sorted(name for name in needed if not _provides(objects, name))


def _undefined_on_device(objects: Sequence[ProofOutput]) -> set[str]:
    needed = {name for obj in objects for name in obj.symbols.needed_on_device}
    return needed.difference(*(obj.symbols.defined_on_device for obj in objects))


def _all_objects(entry_objects: Sequence[ProofOutput], kernels: _KernelObjects) -> list[ProofOutput]:
    objects = list(entry_objects)
    for kernel_objects in kernels.values():
        objects += kernel_objects or ()
    return objects


def _host_provider(symbol: str, kernels: _KernelObjects, link: Link) -> str | None:
    """Returns the name of the first kernel whose objects provide the host symbol."""
    for name, objects in kernels.items():
        if _provides(objects or (), symbol, is_shared=name in link.shared):
            return name
    return None


def _device_provider(symbols: set[str], kernels: _KernelObjects, skip: Container[str]) -> str | None:
    """Returns the name of the first kernel, other than those to skip, that defines one of the device symbols."""
    for name, objects in kernels.items():
        if name not in skip and any(symbols.intersection(obj.symbols.defined_on_device) for obj in objects or ()):
            return name
    return None


def _has_unknown_providers(link: Link, kernels: _KernelObjects) -> bool:
    """Tells whether a symbol could come from something that was not seen.

    That may be a library that the manifest does not list, or a kernel that did not compile and gets its own error.
    """
    return link.is_open or None in kernels.values()


class Linker:
    """Checks the links of entries on one release. It compiles other kernels only if an entry needs them to link."""

    def __init__(self, builder: Builder, objects: Mapping[Entry, list[ProofOutput] | None], compile_: Compile) -> None:
        self._builder = builder
        self._objects = dict(objects)
        self._compile = compile_
        self._notes = Notes(builder.caches.store.root, "links")
        self._device_links: dict[str, LinkResult] = {}

    def _compile_kernels(self, names: Iterable[str], entry: Entry, links: Links) -> _KernelObjects:
        """Returns the objects of the named kernels for the entry's target, and compiles the ones that have none yet."""
        kernel_entries = {}
        for name in sorted(names):
            if kernel_entry := links.entry_of(name, entry.arch):
                kernel_entries[name] = kernel_entry
        uncompiled = [kernel_entry for kernel_entry in kernel_entries.values() if kernel_entry not in self._objects]
        self._objects |= self._compile(uncompiled)
        return {name: self._objects[kernel_entry] for name, kernel_entry in kernel_entries.items()}

    def _check_duplicates(self, entry: Entry, objects: list[ProofOutput], link: Link, links: Links) -> LinkResult:
        """Looks for a kernel that is defined twice, in the entry and the kernels that this run compiled anyway."""
        if entry.program not in link.objects or not any(obj.symbols.unique for obj in objects):
            return LinkResult()
        for name in sorted(link.objects):
            if name == entry.program:
                if symbol := _duplicate_symbol(objects):
                    return LinkResult(f"link: {demangle(symbol)} is defined in two of its sources")
                continue
            kernel_entry = links.entry_of(name, entry.arch)
            kernel_objects = self._objects.get(kernel_entry) if kernel_entry else None
            if not kernel_objects:
                continue
            symbol = _duplicate_symbol([*objects, *kernel_objects])
            # A duplicate within the other kernel is that kernel's fault.
            if symbol and not _duplicate_symbol(kernel_objects):
                return LinkResult(f"link: {demangle(symbol)} is defined here and in {name}", frozenset([name]))
        return LinkResult()

    def _check_host_link(self, entry: Entry, objects: list[ProofOutput], link: Link, links: Links) -> LinkResult:
        """Checks that every kernel that the entry launches is defined, and that none of its own is defined twice."""
        duplicate_result = self._check_duplicates(entry, objects, link, links)
        if duplicate_result.error:
            return duplicate_result
        undefined_symbols = _undefined_on_host(objects)
        if not undefined_symbols:
            return LinkResult()
        kernels = self._compile_kernels(link.kernels - {entry.program}, entry, links)
        needs = set()
        for symbol in undefined_symbols:
            if provider := _host_provider(symbol, kernels, link):
                needs.add(provider)
                continue
            needs.add(EVERY_KERNEL)
            if any(symbol in obj.symbols.defined for obj in _all_objects(objects, kernels)):
                reason = "its definition is not visible from here"
            elif _has_unknown_providers(link, kernels):
                continue
            else:
                reason = "nothing that is linked defines it"
            return LinkResult(f"link: undefined reference to the kernel {demangle(symbol)}; {reason}", frozenset(needs))
        return LinkResult(needs=frozenset(needs))

    def _run_device_link(self, entry: Entry, objects: Sequence[bytes]) -> tuple[int, str]:
        """Runs `nvcc -dlink` on the objects, and returns its exit status and its log."""
        builder = self._builder
        processes = Processes(builder.options.timeout)
        host = builder.compilers.chosen_host(entry.flags.on(builder.release))
        command = [str(builder.toolkit.nvcc), "-dlink", "-cubin", "-allow-unsupported-compiler"]
        command += [targets.gencode(entry.arch), *(f"-L{folder}" for folder in builder.toolkit.library_dirs)]
        if host:
            command += ["-ccbin", host]
        with scratches.folder() as scratch:
            for index, content in enumerate(objects):
                path = os.path.join(scratch, f"{index}.o")
                Path(path).write_bytes(content)
                command.append(path)
            environment = {**builder.compilers.environment, "TMPDIR": scratch}
            try:
                result = processes.run([*command, "-o", f"{scratch}/linked"], entry.root, environment)
            finally:
                processes.close()
        return result.status, result.log.replace(scratch + os.sep, "")

    def _device_link(self, entry: Entry, objects: Iterable[ProofOutput]) -> LinkResult:
        """Links the relocatable objects. A success is cached on disk, and a failure only for this run."""
        contents = [obj.relocatable for obj in objects if obj.relocatable]
        key = " ".join([self._builder.toolkit.version, entry.arch, *sorted(map(files.digest, contents))])
        if key not in self._device_links:
            status, log = (0, "") if self._notes.recall(key, key) else self._run_device_link(entry, contents)
            if status:
                failure = logs.failure(log)
                self._device_links[key] = LinkResult(failure.line, is_unproved=not failure.is_diagnostic)
            else:
                self._notes.remember(key, True, key)
                self._device_links[key] = LinkResult()
        return self._device_links[key]

    def _check_device_link(self, entry: Entry, objects: list[ProofOutput], link: Link, links: Links) -> LinkResult:
        """Links the entry's device code with the link's other objects, and with the archived kernels that it needs."""
        is_only_object = link.objects <= {entry.program}
        if is_only_object:
            result = self._device_link(entry, objects)
            if not result.error or not _undefined_on_device(objects):
                return result
        kernels = self._compile_kernels((link.objects | link.archived) - {entry.program}, entry, links)
        linked_kernels = {name: kernels[name] for name in kernels if name in link.objects}
        # As a linker does, take a member of an archive only if it defines a symbol that is still undefined.
        while undefined_symbols := _undefined_on_device(_all_objects(objects, linked_kernels)):
            provider = _device_provider(undefined_symbols, kernels, skip=linked_kernels)
            if not provider:
                break
            linked_kernels[provider] = kernels[provider]
        result = self._device_link(entry, _all_objects(objects, linked_kernels))
        needs = frozenset(linked_kernels if is_only_object and not result.error else [EVERY_KERNEL])
        if _has_unknown_providers(link, kernels) and logs.lacks_a_symbol(result.error):
            return LinkResult(needs=needs)
        return result._replace(needs=needs)

    def link(self, entry: Entry, links: Links) -> LinkResult:
        """Checks every link that the entry is part of, and stops at the first error."""
        objects = self._objects[entry] or []
        checks = [self._check_host_link]
        if any(obj.relocatable for obj in objects):
            checks.append(self._check_device_link)
        needs: frozenset[str] = frozenset()
        for link in links.links_for(entry):
            for check in checks:
                result = check(entry, objects, link, links)
                if result.error:
                    return result
                needs |= result.needs
        return LinkResult(needs=needs)
