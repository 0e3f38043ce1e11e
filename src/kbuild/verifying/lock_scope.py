"""Decides which releases `verify --lock` tries an entry on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import NONE, Release, ReleaseSet
from kbuild.project.manifest.model import Entry
from kbuild.verifying.search import Search
from kbuild.verifying.toolkits import Toolkits


def _known(listed: Iterable[Release]) -> ReleaseSet:
    return releases.set_of(release for release in listed if release in releases.known())


def _oldest(where: ReleaseSet) -> ReleaseSet:
    return releases.only(where.oldest) if where else NONE


def ends(where: ReleaseSet) -> ReleaseSet:
    """Returns the oldest and the newest, which are the likeliest to fail."""
    return releases.set_of((where.oldest, where.newest)) if where else NONE


class Scope:
    def __init__(self, search: Search, configured: Sequence[Release], toolkits: Toolkits) -> None:
        """`configured` are the `releases` of `[tool.kbuild]`."""
        self._search = search
        self._configured = configured
        self._toolkits = toolkits
        self.named = search.only or configured  # by the user

    def wanted(self, entry: Entry, claimed: ReleaseSet = NONE) -> ReleaseSet:
        """Returns the releases to try. `claimed` are those whose recorded verdict needs checking."""
        if self._search.only:
            return _known(self._search.only) & (entry.declared_releases | claimed)
        return self._by_default(entry) | claimed

    def _by_default(self, entry: Entry) -> ReleaseSet:
        declared, toolkits = entry.declared_releases, self._toolkits
        if self._search.all_releases:
            return targets.available(entry.arch)
        with_nvcc = declared & toolkits.with_nvcc
        if self._configured:
            return _oldest(with_nvcc) | (_known(self._configured) & declared)
        return _oldest(with_nvcc) | (with_nvcc & toolkits.within_reach)

    def not_installed(self, entry: Entry) -> ReleaseSet:
        """Returns the releases that are left out only because their nvcc is not on this machine."""
        if self.named or self._search.nvcc:
            return NONE
        return (entry.declared_releases & flags.with_nvcc()) - self.wanted(entry)
