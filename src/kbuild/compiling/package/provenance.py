"""Records what a library was made from, and checks whether all of that is still the same."""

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
from kbuild.compiling.package.link import LinkResult
from kbuild.compiling.results import EntryProducts
from kbuild.project.manifest.model import Entry
from kbuild.system import files


def _jobs(steps: Sequence[Step]) -> list[Job]:
    """Lists each step's job, followed by its fallback if it has one."""
    jobs = []
    for step in steps:
        jobs.append(step.job)
        if step.fallback:
            jobs.append(step.fallback)
    return jobs


class Provenance:
    """Makes and checks the record that a package keeps for each library."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._inputs = builder.inputs

    def _recipe(self, entry: Entry, keys: Sequence[str]) -> str:
        """Returns a digest of the objects' cache keys and of the link's flags and files."""
        words = link.link_flags(entry, self._builder.compilers)
        return files.digest(
            json.dumps([entry.program, entry.link_flags, words, link.linked_files(entry, words), keys]).encode()
        )

    def record(
        self, package: Package, entry: Entry, steps: Sequence[Step], made: EntryProducts, linked: LinkResult
    ) -> dict[str, Any]:
        """Returns the record of how a library was made.

        If some input cannot be tracked, the record gets no recipe, and the library is never current.
        """
        all_evidence = [product.evidence for product in made.products if product.evidence]
        are_objects_tracked = all(
            product.evidence and product.description == self._inputs.describe(product.job) for product in made.products
        )
        keys = [self._inputs.describe(job).key for job in _jobs(steps)]
        step_records = []
        for step, product in zip(steps, made.products, strict=True):
            if stored := product.evidence:
                fell_back = product.job != step.job
                listing_digest = package.share(stored.listing.decode())
                step_records.append([fell_back, list(stored.inputs), listing_digest, stored.visible])
        return {
            "arch": entry.arch,
            "manifest": files.portable(files.relative(entry.manifest, package.folder)),
            "recipe": self._recipe(entry, keys) if are_objects_tracked and linked.evidence is not None else "",
            "inputs": {name: digest for stored in all_evidence for name, digest in stored.inputs.items()},
            "systems": sorted({files.digest(stored.listing) for stored in all_evidence}),
            "steps": step_records,
            "linked": package.share(linked.evidence.packed().decode() if linked.evidence else ""),
        }

    def _evidence(self, package: Package, steps: Sequence[Step], record: dict[str, Any]) -> dict[Job, StoredEvidence]:
        """Returns the evidence that a record holds for each job that ran."""
        evidence_by_job = {}
        for step, (fell_back, names, listing_digest, visible) in zip(steps, record["steps"], strict=True):
            inputs = {name: record["inputs"][name] for name in names}
            job = step.fallback if fell_back and step.fallback else step.job
            evidence_by_job[job] = StoredEvidence(inputs, package.shared_text(listing_digest).encode(), visible)
        return evidence_by_job

    def _is_legacy_record_current(
        self, package: Package, entry: Entry, steps: Sequence[Step], record: dict[str, Any]
    ) -> bool:
        """Checks a record that an earlier kbuild wrote, by as much evidence as it has."""
        if record["recipe"] != self._recipe(entry, [self._inputs.describe(job).legacy_key for job in _jobs(steps)]):
            return False
        if "steps" not in record:
            digests = record["inputs"].items()
            return all(self._inputs.reader.digest(entry.locate(name)) == digest for name, digest in digests)
        evidence_by_job = self._evidence(package, steps, record)
        link_evidence = migration.link_evidence(package.shared_text(record["linked"]), link.VARIABLES)
        if any(self._inputs.legacy_files_read(job, stored) is None for job, stored in evidence_by_job.items()):
            return False
        return not self._inputs.stale_reason_at(link_evidence, Site(entry.root))

    def is_current(
        self, package: Package, entry: Entry, steps: Sequence[Step], record: dict[str, Any], *, is_selected: bool
    ) -> bool:
        """Tells whether a library is up to date, by checking each object and the link as a cached cubin is checked.

        A job with a gap, or a legacy record, is good enough to leave an unselected library alone. It is not good
        enough to report a selected one as built.
        """
        inputs = self._inputs
        try:
            if record["recipe"] != self._recipe(entry, [inputs.describe(job).key for job in _jobs(steps)]):
                return not is_selected and self._is_legacy_record_current(package, entry, steps, record)
            for job, stored in self._evidence(package, steps, record).items():
                if inputs.stale_reason(job, stored):
                    return False
                if is_selected and inputs.gap(job):
                    return False
            link_evidence = StoredEvidence({}, package.shared_text(record["linked"]).encode())
            return not inputs.stale_reason_at(link_evidence, Site(entry.root))
        except (ValueError, TypeError, LookupError, AttributeError):
            return False
