"""Defines the model of a third-party library that kernels include."""

from __future__ import annotations

from typing import NamedTuple


class Dependency(NamedTuple):
    """Describes a library whose headers are not the project's, the toolkit's or the host compiler's."""

    name: str
    is_host: bool  # `check` trusts a host library, and reads a device library
    headers: tuple[str, ...]  # the prefixes of its headers' names
    macros: tuple[str, ...] = ()  # the prefixes of its macros' names
    source: str = ""  # how to get it, as advice
    models: tuple[str, ...] = ()  # stand-ins for the macros of a host library that shape the code around them
    brings: tuple[tuple[str, str], ...] = ()  # pairs of its header, and a toolkit header that it always includes
    flags: tuple[str, ...] = ()  # the compiler flags that its headers need
    # The remaining fields describe its installation on this machine.
    include_dirs: tuple[str, ...] = ()  # empty if it was not found
    version: str | None = None
    dialect: str = ""  # the oldest C++ standard that its headers accept
    usual_dialect: str = ""  # the C++ standard that its own build tools ask for, unless the flags name one
    is_mapped: bool = False  # its folders come from `[tool.kbuild.dependencies]`
    is_recognised: bool = True  # false if its folders could hold anything, so messages must not quote them

    def without_installation(self) -> Dependency:
        """Returns a copy without the fields that describe this machine."""
        return self._replace(
            include_dirs=(), version=None, dialect="", usual_dialect="", is_mapped=False, is_recognised=True
        )

    @property
    def how_to_get(self) -> str:
        """Returns advice for a user who lacks the library."""
        mapping = "name its folders under [tool.kbuild.dependencies]"
        return f"it needs the headers of {self.name}: " + (f"{self.source}, or {mapping}" if self.source else mapping)


def owner_of(header: str, dependencies: tuple[Dependency, ...]) -> Dependency | None:
    """Returns the dependency that a header's name belongs to, or None."""
    return next((dependency for dependency in dependencies if header.startswith(dependency.headers)), None)
