"""The one model that every manifest format loads into."""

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


class Conditional(NamedTuple):
    """Flags for one release (`==`), or for it and all later ones."""

    exact: bool
    release: Release
    flags: tuple[str, ...]

    def holds(self, release: Release) -> bool:
        return release == self.release if self.exact else release >= self.release


class Flags(NamedTuple):
    """Groups of flags in command-line order. An unconditional group holds from release 0.0."""

    groups: tuple[Conditional, ...] = ()

    def on(self, release: Release) -> tuple[str, ...]:
        return tuple(flag for group in self.groups if group.holds(release) for flag in group.flags)

    def plus(self, flags: Iterable[str], conditional: Iterable[Mapping[str, Any]] = ()) -> Flags:
        groups = [*self.groups, Conditional(False, Release(0, 0), tuple(map(files.from_utf8, flags)))]
        for item in conditional:
            constraint = item["cuda"].strip()
            groups.append(Conditional(constraint[0] == "=", releases.named(constraint[2:]), tuple(item["flags"])))
        return Flags(tuple(group for group in groups if group.flags))


class Bound(NamedTuple):
    """A `min_cuda` or `max_cuda` value."""

    text: str
    at: Pointer

    @classmethod
    def of(cls, value: str | float, at: Pointer) -> Bound:
        text = value.text if isinstance(value, Number) else str(value).strip()
        return cls(f"{text}.0" if text.isdigit() else text, at)

    @property
    def release(self) -> Release | None:
        return releases.parse(self.text)


class Source(NamedTuple):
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
    """One library: sources, built for one target."""

    manifest: str  # absolute
    name: str
    arch: str
    sources: tuple[Source, ...]
    flags: Flags  # without the target and the include folders
    include_dirs: tuple[str, ...]
    min_cuda: Bound | None
    max_cuda: Bound | None = None
    at: Pointer = ()
    gencodes: tuple[tuple[tuple[str, ...], Pointer], ...] = ()  # each place that spells out the target's flags
    library: str = ""  # where `--emit so` writes it, relative to the manifest
    link_flags: tuple[str, ...] = ()
    include_functions: tuple[str, ...] = ()  # a cake loader calls them for include folders
    ignore: tuple[str, ...] = ()
    depends: tuple[tuple[str, Pointer], ...] = ()  # each name, and where it is declared
    shares: tuple[str, ...] = ()  # what its build offers every source; it needs one only if it includes its headers
    dependencies: tuple[Dependency, ...] = ()  # those of both that are known, and the implicit one, as found here
    by_host: bool = False  # the project's build gives its sources to the host compiler, and not to nvcc
    command: tuple[str, ...] = ()  # the target flags of the command that builds it, with the other targets'
    asks_for_ptx: bool = False  # its target is spelled like 8.0+PTX
    linked_into: tuple[str, ...] = ()
    generated: tuple[str, ...] = ()  # the files and folders that the build makes, relative to the manifest
    has_its_builds_flags: bool = False  # all of them, so its dependencies add none

    @property
    def root(self) -> str:
        return os.path.dirname(self.manifest)

    @property
    def program(self) -> str:
        """The name less the target."""
        return self.name.removesuffix(f"_{self.arch}")

    @property
    def virtual_arch(self) -> str:
        """The target whose PTX it is assembled from, and which sets `__CUDA_ARCH__`."""
        return (self.gencodes and commandline.parse(self.gencodes[0][0]).virtual_target(self.arch)) or self.arch

    @property
    def dependency_names(self) -> tuple[str, ...]:
        return (*(name for name, _ in self.depends), *self.shares)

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
        """The releases of its declared range that have its target."""
        return self.declared_range & targets.available(self.arch)

    @property
    def quotable_dirs(self) -> tuple[str, ...]:
        """The folders of its dependencies, whose text is no secret."""
        return tuple(
            folder for one in self.dependencies if one.is_recognised and not one.is_host for folder in one.include_dirs
        )

    def locate(self, path: str) -> str:
        return files.joined(self.root, path)

    def is_yet_to_be_generated(self, path: str) -> bool:
        """Is this one of the build's own files or folders, which a fresh clone lacks?"""
        located = self.locate(path)
        return any(files.is_within(located, self.locate(one)) for one in self.generated) and not os.path.exists(located)

    @property
    def awaited(self) -> str:
        """Why it cannot be compiled before the project's build has run; empty if it can."""
        absent = (source.path for source in self.sources if self.is_yet_to_be_generated(source.path))
        return (
            next((f"{path} is generated; configure the build first" for path in absent), "") if self.generated else ""
        )


class Objection(NamedTuple):
    """Something that kbuild can read, and the tool that owns the format cannot."""

    code: str
    at: Pointer | Span
    message: str
    fix: str
    entry: str | None = None
    is_certain: bool = True


class Format(NamedTuple):
    """What the rest of kbuild needs to know of a manifest's format."""

    has_a_floor_for_each_target: bool = True
    links_each_entry_alone: bool = False
    is_kept_by_hand: bool = True  # so a source beside the listed ones may have been forgotten
    objections: Callable[[Manifest], Iterable[Objection]] = lambda _: ()


class Manifest(NamedTuple):
    document: Document
    entries: tuple[Entry, ...]
    format: Format
    generated: bool = False
    toolkit_min: Bound | None = None
    searched: tuple[str, ...] = ()  # the folders whose contents its entries depend on, as through a glob
    links: Mapping[str, Sequence[str]] = {}  # for each program or shared library, the libraries that it takes

    @property
    def path(self) -> str:
        return self.document.path


def as_path(path: str) -> str:
    """A path typed on Windows names the same file."""
    return files.from_utf8(path.replace("\\", "/"))
