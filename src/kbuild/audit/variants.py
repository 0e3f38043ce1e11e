"""Splits a package that has one library for each CUDA release, and loads one of them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.audit.model import Module
from kbuild.cuda import drivers, targets
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Kind

_RELEASE_IN_A_NAME = re.compile(r"(?<![a-zA-Z+])cu(?:da)?[_-]?1\d(?:[._]?\d)?(?!\d)")


class Variant(NamedTuple):
    name: str  # such as cuda128; empty if the package has no variants
    modules: list[Module]  # its own, and those that all share
    release: Release | None = None  # that built its own

    def could_serve(self, gpu: int, driver: int | None) -> bool:
        """Tells whether anybody would load it there: its release knows the GPU, and suits the driver."""
        if self.release is None:
            return True
        is_too_new = driver is not None and driver < drivers.of_major(self.release.major)
        return self.release in targets.available(f"sm_{gpu}") and not is_too_new


def _release_of(modules: Sequence[Module]) -> Release | None:
    codes = (code for module in modules for code in module.codes)
    return max((code.version for code in codes if code.kind is Kind.CUBIN and code.version), default=None)


def split(modules: list[Module]) -> list[Variant]:
    """Finds the files whose names differ only in a release, as libops_cuda126.so and libops_cuda130.so do."""
    siblings: dict[str, dict[str, str]] = defaultdict(dict)
    for file in {module.file for module in modules}:
        if tags := _RELEASE_IN_A_NAME.findall(file):
            siblings[_RELEASE_IN_A_NAME.sub("", file)][file] = tags[-1]
    tag_of = {file: tag for family in siblings.values() if len(family) > 1 for file, tag in family.items()}
    shared = [module for module in modules if module.file not in tag_of]
    variants = []
    for tag in sorted(set(tag_of.values())):
        own = [module for module in modules if tag_of.get(module.file) == tag]
        if any(module.has_kernels for module in (*own, *shared)):
            variants.append(Variant(tag, own + shared, _release_of(own)))
    return variants or [Variant("", modules)]
