"""What a library was made from, and whether all of that is still the same."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

from kbuild.build.builder import Builder
from kbuild.build.job import Step
from kbuild.build.keys.evidence import Evidence
from kbuild.build.package import link
from kbuild.build.package.folder import Package
from kbuild.build.package.link import Linked
from kbuild.build.results import Made
from kbuild.manifest.model import Entry
from kbuild.system import files


class Provenance:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._links: dict[tuple[str, str], bool] = {}

    def _recipe(self, entry: Entry, steps: Sequence[Step]) -> str:
        words = link.link_flags(entry, self._builder.compilers)
        keys = [self._builder.inputs.describe(job).key for step in steps for job in (step.job, step.fallback) if job]
        return files.digest(
            json.dumps([entry.program, entry.link_flags, words, link.linked_files(entry, words), keys]).encode()
        )

    def _variables(self) -> dict[str, str]:
        return {name: value for name in link.VARIABLES if (value := self._builder.compilers.environment.get(name))}

    def record(
        self, package: Package, entry: Entry, steps: Sequence[Step], made: Made, linked: Linked
    ) -> dict[str, Any]:
        """Records how a library was made.

        If something cannot be accounted for, it gets no recipe and is never current.
        """
        found = [product.evidence for product in made.products if product.evidence]
        is_whole = all(
            one.evidence and one.description == self._builder.inputs.describe(one.job) for one in made.products
        )
        return {
            "arch": entry.arch,
            "manifest": files.portable(files.relative(entry.manifest, package.folder)),
            "recipe": self._recipe(entry, steps) if is_whole and linked.read is not None else "",
            "inputs": {name: digest for one in found for name, digest in one.inputs.items()},
            "systems": sorted({files.digest(one.system) for one in found}),
            "steps": [
                [product.job != step.job, list(one.inputs), package.share(one.system.decode()), one.visible]
                for step, product in zip(steps, made.products, strict=True)
                if (one := product.evidence)
            ],
            "linked": package.share(json.dumps([self._variables(), linked.read])),
        }

    def _links_alike(self, entry: Entry, listing: str) -> bool:
        if (entry.root, listing) not in self._links:
            variables, read = json.loads(listing)
            same = (link.digest_of(os.path.join(entry.root, name)) == digest for name, digest in read.items())
            self._links[entry.root, listing] = variables == self._variables() and all(same)
        return self._links[entry.root, listing]

    def holds(
        self, package: Package, entry: Entry, steps: Sequence[Step], record: dict[str, Any], *, is_selected: bool
    ) -> bool:
        """Each object is held to the same test as a cubin in the cache."""
        inputs = self._builder.inputs
        try:
            if record["recipe"] != self._recipe(entry, steps):
                return False
            if "steps" not in record:
                # A record without evidence is enough to leave a library alone, and not enough to call it built.
                same = (inputs.reader.digest(entry.locate(name)) == digest for name, digest in record["inputs"].items())
                return not is_selected and all(same)
            for step, (fell_back, names, system, visible) in zip(steps, record["steps"], strict=True):
                evidence = Evidence(
                    {name: record["inputs"][name] for name in names}, package.shared(system).encode(), visible
                )
                if inputs.objection(step.fallback if fell_back and step.fallback else step.job, evidence):
                    return False
            return self._links_alike(entry, package.shared(record["linked"]))
        except (ValueError, TypeError, LookupError, AttributeError):
            return False
