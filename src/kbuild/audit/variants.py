"""Splits a package into its *variants*.

Some packages hold one library for each CUDA release, and load only one of them. A variant is the libraries for one
release, together with those that all the variants share.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.audit.model import Module
from kbuild.cuda import drivers, targets
from kbuild.cuda.releases import Release
from kbuild.cuda.running import ImageKind

_RELEASE_IN_A_NAME = re.compile(r"(?<![a-zA-Z+])cu(?:da)?[_-]?1\d(?:[._]?\d)?(?!\d)")


class Variant(NamedTuple):
    """Holds the modules that a package would load together."""

    name: str  # such as cuda128; empty if the package has no variants
    modules: list[Module]  # its own, and those that all share
    release: Release | None = None  # the one that built its own modules

    def could_serve(self, gpu: int, driver: int | None) -> bool:
        """Tells whether the variant could be loaded on a machine: its release knows the GPU, and suits the driver."""
        if self.release is None:
            return True
        is_too_new = driver is not None and driver < drivers.first_for_major(self.release.major)
        return self.release in targets.available(f"sm_{gpu}") and not is_too_new


def _newest_cubin_release(modules: Sequence[Module]) -> Release | None:
    codes = (code for module in modules for code in module.codes)
    return max((code.version for code in codes if code.kind is ImageKind.CUBIN and code.version), default=None)


def _release_tags(modules: Sequence[Module]) -> dict[str, str]:
    """Returns the release in each file's name, for the files whose names differ from another's only in that."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for file in {module.file for module in modules}:
        if tags := _RELEASE_IN_A_NAME.findall(file):
            families[_RELEASE_IN_A_NAME.sub("", file)][file] = tags[-1]
    tag_by_file = {}
    for family in families.values():
        if len(family) > 1:
            tag_by_file.update(family)
    return tag_by_file


def split(modules: list[Module]) -> list[Variant]:
    """Makes a variant for each release in file names such as libops_cuda126.so and libops_cuda130.so.

    A package without such files is one variant, with no name.
    """
    tag_by_file = _release_tags(modules)
    shared_modules = [module for module in modules if module.file not in tag_by_file]
    variants = []
    for tag in sorted(set(tag_by_file.values())):
        tagged_modules = [module for module in modules if tag_by_file.get(module.file) == tag]
        variant_modules = tagged_modules + shared_modules
        if any(module.has_kernels for module in variant_modules):
            variants.append(Variant(tag, variant_modules, _newest_cubin_release(tagged_modules)))
    return variants or [Variant("", modules)]
