"""A library whose headers are not the project's, the toolkit's or the host compiler's."""

from __future__ import annotations

from typing import NamedTuple


class Dependency(NamedTuple):
    name: str
    is_host: bool  # `check` trusts a host library, and reads a device library
    headers: tuple[str, ...]  # what its headers' names start with
    macros: tuple[str, ...] = ()  # and its macros'
    source: str = ""  # how to get it, as advice
    models: tuple[str, ...] = ()  # stand-ins for the macros of a host library that shape the code around them
    brings: tuple[tuple[str, str], ...] = ()  # its headers that surely include one of the toolkit's
    flags: tuple[str, ...] = ()  # that its headers need
    # The rest is of this machine.
    include_dirs: tuple[str, ...] = ()  # empty if it was not found
    version: str | None = None
    dialect: str = ""  # the oldest that its headers accept
    usual_dialect: str = ""  # what its own build tools ask for, unless the flags name one
    is_mapped: bool = False  # by the project's configuration
    is_recognised: bool = True  # false if its folders could be any at all, and so are not to be quoted

    def wherever(self) -> Dependency:
        """Drops whatever is of this machine."""
        return self._replace(
            include_dirs=(), version=None, dialect="", usual_dialect="", is_mapped=False, is_recognised=True
        )

    @property
    def how_to_get(self) -> str:
        mapping = "name its folders under [tool.kbuild.dependencies]"
        return f"it needs the headers of {self.name}: " + (f"{self.source}, or {mapping}" if self.source else mapping)


def owner_of(header: str, among: tuple[Dependency, ...]) -> Dependency | None:
    return next((one for one in among if header.startswith(one.headers)), None)
