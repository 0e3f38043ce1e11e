"""What a library was made from, and whether all of that is still the same."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from kbuild.cache.evidence import Site, StoredEvidence
from kbuild.compiling.builder import Builder
from kbuild.compiling.job import Job, Step
from kbuild.compiling.keys import migration
from kbuild.compiling.package import link
from kbuild.compiling.package.folder import Package
from kbuild.compiling.package.link import Linked
from kbuild.compiling.results import Made
from kbuild.project.manifest.model import Entry
from kbuild.system import files


def _jobs(steps: Sequence[Step]) -> list[Job]:
    return [job for step in steps for job in (step.job, step.fallback) if job]


class Provenance:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._inputs = builder.inputs

    def _recipe(self, entry: Entry, keys: Sequence[str]) -> str:
        words = link.link_flags(entry, self._builder.compilers)
        return files.digest(
            json.dumps([entry.program, entry.link_flags, words, link.linked_files(entry, words), keys]).encode()
        )

    def record(
        self, package: Package, entry: Entry, steps: Sequence[Step], made: Made, linked: Linked
    ) -> dict[str, Any]:
        """Records how a library was made.

        If something cannot be accounted for, it gets no recipe and is never current.
        """
        found = [product.evidence for product in made.products if product.evidence]
        is_whole = all(one.evidence and one.description == self._inputs.describe(one.job) for one in made.products)
        keys = [self._inputs.describe(job).key for job in _jobs(steps)]
        return {
            "arch": entry.arch,
            "manifest": files.portable(files.relative(entry.manifest, package.folder)),
            "recipe": self._recipe(entry, keys) if is_whole and linked.evidence is not None else "",
            "inputs": {name: digest for one in found for name, digest in one.inputs.items()},
            "systems": sorted({files.digest(one.listing) for one in found}),
            "steps": [
                [product.job != step.job, list(one.inputs), package.share(one.listing.decode()), one.visible]
                for step, product in zip(steps, made.products, strict=True)
                if (one := product.evidence)
            ],
            "linked": package.share(linked.evidence.packed().decode() if linked.evidence else ""),
        }

    def _evidence(self, package: Package, steps: Sequence[Step], record: dict[str, Any]) -> dict[Job, StoredEvidence]:
        found = {}
        for step, (fell_back, names, listing, visible) in zip(steps, record["steps"], strict=True):
            inputs = {name: record["inputs"][name] for name in names}
            job = step.fallback if fell_back and step.fallback else step.job
            found[job] = StoredEvidence(inputs, package.shared(listing).encode(), visible)
        return found

    def _holds_as_first_stored(
        self, package: Package, entry: Entry, steps: Sequence[Step], record: dict[str, Any]
    ) -> bool:
        """Judges the record of an earlier release, by as much evidence as it has."""
        if record["recipe"] != self._recipe(entry, [self._inputs.describe(job).first_key for job in _jobs(steps)]):
            return False
        objects = self._evidence(package, steps, record)
        linked = migration.of_a_link(package.shared(record["linked"]), link.VARIABLES)
        holds = all(self._inputs.first_read(job, stored) is not None for job, stored in objects.items())
        return holds and not self._inputs.stale_reason_at(linked, Site(entry.root))

    def holds(
        self, package: Package, entry: Entry, steps: Sequence[Step], record: dict[str, Any], *, is_selected: bool
    ) -> bool:
        """Holds each object, and the link, to the same test as a cubin in the cache.

        Evidence with a gap is enough to leave a library alone, and not enough to call it built.
        """
        inputs = self._inputs
        try:
            if record["recipe"] != self._recipe(entry, [inputs.describe(job).key for job in _jobs(steps)]):
                return not is_selected and self._holds_as_first_stored(package, entry, steps, record)
            objects = self._evidence(package, steps, record)
            if any(
                inputs.stale_reason(job, stored) or (is_selected and inputs.gap(job)) for job, stored in objects.items()
            ):
                return False
            linked = StoredEvidence({}, package.shared(record["linked"]).encode())
            return not inputs.stale_reason_at(linked, Site(entry.root))
        except (ValueError, TypeError, LookupError, AttributeError):
            return False
