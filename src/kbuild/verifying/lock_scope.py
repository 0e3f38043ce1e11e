"""Decides which releases `verify --lock` tries an entry on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import NONE, Release, ReleaseSet
from kbuild.project.manifest.model import Entry
from kbuild.verifying.search import SearchOptions
from kbuild.verifying.toolkits import Toolkits


def _known_among(candidates: Iterable[Release]) -> ReleaseSet:
    return releases.set_of(release for release in candidates if release in releases.known())


def oldest_and_newest(candidates: ReleaseSet) -> ReleaseSet:
    """Returns the oldest and the newest release of the set, which are the likeliest to fail."""
    return releases.set_of((candidates.oldest, candidates.newest)) if candidates else NONE


class LockScope:
    """Chooses each entry's releases from the options, the configuration and the toolkits at hand."""

    def __init__(self, search: SearchOptions, configured_releases: Sequence[Release], toolkits: Toolkits) -> None:
        """Takes the `releases` of `[tool.kbuild]` as `configured_releases`."""
        self._search = search
        self._configured_releases = configured_releases
        self._toolkits = toolkits
        self.requested = search.only or configured_releases  # the releases that the user named

    def wanted(self, entry: Entry, to_recheck: ReleaseSet = NONE) -> ReleaseSet:
        """Returns the releases to try. `to_recheck` are the releases whose recorded verdict needs checking."""
        if self._search.only:
            return _known_among(self._search.only) & (entry.declared_releases | to_recheck)
        return self._default_releases(entry) | to_recheck

    def at_hand(self, candidates: ReleaseSet) -> ReleaseSet:
        """Returns the candidates that the user named or, if they named none, whose nvcc is within reach."""
        if self.requested:
            return candidates & _known_among(self.requested)
        return candidates & self._toolkits.with_nvcc & self._toolkits.within_reach

    def _default_releases(self, entry: Entry) -> ReleaseSet:
        """Returns the releases to try when `--cuda` names none. They include the oldest declared one with an nvcc."""
        if self._search.all_releases:
            return targets.available(entry.arch)
        declared = entry.declared_releases
        with_nvcc = declared & self._toolkits.with_nvcc
        floor = releases.only(with_nvcc.oldest) if with_nvcc else NONE
        if self._configured_releases:
            return floor | (_known_among(self._configured_releases) & declared)
        return floor | (with_nvcc & self._toolkits.within_reach)

    def not_installed(self, entry: Entry) -> ReleaseSet:
        """Returns the releases that are left out only because their nvcc is not on this machine."""
        if self.requested or self._search.nvcc:
            return NONE
        return (entry.declared_releases & flags.with_nvcc()) - self.wanted(entry)
