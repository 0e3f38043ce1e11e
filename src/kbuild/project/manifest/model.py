"""Defines the model that every manifest format loads into.

An entry is one kernel built for one target. Its floor and ceiling are the oldest and the newest CUDA release that the
manifest declares for it (`min_cuda` and `max_cuda`). Every field called `at` points to a value in the manifest.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.cuda import commandline, releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.project.dependencies.dependency import Dependency
from kbuild.project.manifest.document import Document, Number
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.system import files

# Loose sources get a manifest of this name in the working directory, which need not exist.
COMMAND_LINE = "(command line)"


class FlagGroup(NamedTuple):
    """Holds flags that apply to one release (`exact`, written `==`), or to that release and all later ones."""

    exact: bool
    release: Release
    flags: tuple[str, ...]

    def applies_to(self, release: Release) -> bool:
        return release == self.release if self.exact else release >= self.release


class Flags(NamedTuple):
    """Holds groups of flags in command-line order. An unconditional group applies from release 0.0."""

    groups: tuple[FlagGroup, ...] = ()

    def on(self, release: Release) -> tuple[str, ...]:
        """Returns the flags that apply to the release."""
        flags: list[str] = []
        for group in self.groups:
            if group.applies_to(release):
                flags += group.flags
        return tuple(flags)

    def plus(self, flags: Iterable[str], conditional: Iterable[Mapping[str, Any]] = ()) -> Flags:
        """Returns these flags, followed by `flags` and by the `conditional` items of a manifest's `flags_if`."""
        groups = [*self.groups, FlagGroup(False, Release(0, 0), tuple(map(files.from_utf8, flags)))]
        for item in conditional:
            constraint = item["cuda"].strip()
            groups.append(FlagGroup(constraint[0] == "=", releases.named(constraint[2:]), tuple(item["flags"])))
        return Flags(tuple(group for group in groups if group.flags))


class Bound(NamedTuple):
    """Holds a `min_cuda` or `max_cuda` value as the manifest spells it."""

    text: str
    at: Pointer

    @classmethod
    def from_value(cls, value: str | float, at: Pointer) -> Bound:
        """Makes a bound from a manifest's string or number. A bare major version, such as 13, means 13.0."""
        text = value.text if isinstance(value, Number) else str(value).strip()
        return cls(f"{text}.0" if text.isdigit() else text, at)

    @property
    def release(self) -> Release | None:
        """Returns the parsed release, or None if the text is not a release."""
        return releases.parse(self.text)


class Source(NamedTuple):
    """Describes one source file of an entry."""

    path: str  # relative to the manifest
    at: Pointer = ()
    sha256: str | None = None
    sha256_at: Pointer = ()
    nvrtc_options: tuple[str, ...] | None = None  # set if NVRTC builds it into a cubin that is embedded
    instances: tuple[str, ...] = ()  # kernel templates that the JIT was asked for

    @property
    def is_ptx(self) -> bool:
        return self.path.lower().endswith(".ptx")


class Entry(NamedTuple):
    """Describes one library: a list of sources, built for one target."""

    manifest: str  # absolute
    name: str
    arch: str
    sources: tuple[Source, ...]
    flags: Flags  # without the target and the include folders
    include_dirs: tuple[str, ...]
    min_cuda: Bound | None
    max_cuda: Bound | None = None
    at: Pointer = ()
    gencodes: tuple[tuple[tuple[str, ...], Pointer], ...] = ()  # the target's flags, wherever they are spelled out
    library: str = ""  # where `--emit so` writes it, relative to the manifest
    link_flags: tuple[str, ...] = ()
    include_functions: tuple[str, ...] = ()  # a cake loader calls them for include folders
    ignore: tuple[str, ...] = ()
    depends: tuple[tuple[str, Pointer], ...] = ()  # each name, and where it is declared
    shared_dependencies: tuple[
        str, ...
    ] = ()  # dependencies offered to every source; needed only if their headers are included
    dependencies: tuple[
        Dependency, ...
    ] = ()  # the known names of `depends` and `shared_dependencies`, and tvm-ffi, resolved
    by_host: bool = False  # the project's build gives its sources to the host compiler, and not to nvcc
    command: tuple[str, ...] = ()  # the target flags of the command that builds it, with the other targets'
    asks_for_ptx: bool = False  # its target is spelled like 8.0+PTX
    linked_into: tuple[str, ...] = ()
    generated: tuple[str, ...] = ()  # the files and folders that the build makes, relative to the manifest
    left_out_on: ReleaseSet = releases.NONE  # the build does without it there, as when `all` skips its target
    has_complete_flags: bool = False  # `flags` holds every flag of the project's build, so dependencies add none

    @property
    def root(self) -> str:
        """Returns the manifest's folder."""
        return os.path.dirname(self.manifest)

    @property
    def program(self) -> str:
        """Returns the kernel's name, which is the entry's name without the target suffix."""
        return self.name.removesuffix(f"_{self.arch}")

    @property
    def virtual_arch(self) -> str:
        """Returns the target whose PTX the entry is assembled from, and which sets `__CUDA_ARCH__`."""
        if not self.gencodes:
            return self.arch
        target_flags, _ = self.gencodes[0]
        return commandline.parse(target_flags).virtual_target(self.arch) or self.arch

    @property
    def dependency_names(self) -> tuple[str, ...]:
        return (*(name for name, _ in self.depends), *self.shared_dependencies)

    @property
    def command_targets(self) -> list[str]:
        return commandline.parse(self.command).targets

    @property
    def floor(self) -> Release | None:
        return self.min_cuda.release if self.min_cuda else None

    @property
    def ceiling(self) -> Release | None:
        return self.max_cuda.release if self.max_cuda else None

    @property
    def declared_range(self) -> ReleaseSet:
        return releases.between(self.floor or releases.known()[0], self.ceiling)

    @property
    def declared_releases(self) -> ReleaseSet:
        """Returns the releases of the declared range that support the entry's target."""
        return self.declared_range & targets.available(self.arch)

    @property
    def quotable_dirs(self) -> tuple[str, ...]:
        """Returns the folders of recognised device dependencies. Their text is public, so messages may quote it."""
        folders: list[str] = []
        for dependency in self.dependencies:
            if dependency.is_recognised and not dependency.is_host:
                folders += dependency.include_dirs
        return tuple(folders)

    def locate(self, path: str) -> str:
        """Returns the absolute form of a path that is relative to the manifest."""
        return files.joined(self.root, path)

    def is_yet_to_be_generated(self, path: str) -> bool:
        """Tells whether the project's build generates this file or folder, and has not done so yet."""
        located = self.locate(path)
        is_generated = any(files.is_within(located, self.locate(place)) for place in self.generated)
        return is_generated and not os.path.exists(located)

    @property
    def generation_pending_reason(self) -> str:
        """Returns why the entry cannot be compiled before the project's build has run, or "" if it can."""
        if not self.generated:
            return ""
        for source in self.sources:
            if self.is_yet_to_be_generated(source.path):
                return f"{source.path} is generated; configure the build first"
        return ""


class Incompatibility(NamedTuple):
    """Describes something in a manifest that kbuild accepts, but the tool that owns the format rejects."""

    code: str
    at: Pointer | Span
    message: str
    fix: str
    entry: str | None = None
    is_certain: bool = True


class Format(NamedTuple):
    """Describes what the rest of kbuild needs to know about a manifest's format."""

    has_a_floor_for_each_target: bool = True
    links_each_entry_alone: bool = False
    is_kept_by_hand: bool = True  # so a source beside the listed ones may have been forgotten
    find_incompatibilities: Callable[[Manifest], Iterable[Incompatibility]] = lambda _: ()


class Manifest(NamedTuple):
    """Holds a loaded manifest: its text, its entries and its top-level settings."""

    document: Document
    entries: tuple[Entry, ...]
    format: Format
    generated: bool = False
    toolkit_min: Bound | None = None
    searched: tuple[str, ...] = ()  # the folders whose contents its entries depend on, as through a glob
    links: Mapping[str, Sequence[str]] = {}  # for each program or shared library, the libraries that it takes
    generated_by: str = ""  # the command that makes its generated files, for messages only

    @property
    def path(self) -> str:
        return self.document.path


def as_path(path: str) -> str:
    """Converts a manifest's path to a file system path. Backslashes, as typed on Windows, become slashes."""
    return files.from_utf8(path.replace("\\", "/"))
