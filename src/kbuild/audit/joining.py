"""Makes one module of the images that a program keeps apart, and picks among at run time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from kbuild.audit.model import Module

_TARGET_IN_A_NAME = re.compile(r"(?:sm|compute)_?\d{2,3}[af]?(?![a-zA-Z0-9])|\.(?:cubin|ptx)$")


def _join(modules: Sequence[Module], file: str) -> Module:
    if len(modules) == 1:
        return modules[0]
    joined = Module.from_images(file, [image for module in modules for image in module.images])
    return modules[0]._replace(file=file, images=joined.images, symbols=joined.symbols, is_joined=True)


def by_kernels(modules: Iterable[Module]) -> list[Module]:
    """Joins the modules of one file whose kernels have the same names, but for a target in them."""
    groups: dict[Hashable, list[Module]] = defaultdict(list)
    for module in modules:
        groups[frozenset(_TARGET_IN_A_NAME.sub("", symbol) for symbol in module.symbols)].append(module)
    return [_join(group, group[0].file) for group in groups.values()]


def by_file_names(modules: Iterable[Module]) -> list[Module]:
    """Joins the files whose names differ only in a target, such as k_sm_90a.cubin and k_sm_100a.cubin."""
    by_file: dict[str, list[Module]] = defaultdict(list)
    for module in modules:
        by_file[module.file].append(module)
    groups: dict[tuple[str, int | None], list[Module]] = defaultdict(list)
    for name, file_modules in by_file.items():
        pattern = _TARGET_IN_A_NAME.sub("*", name).replace("**", "*")
        # Only a file's sole module with kernels is joined. Every other module gets a group to itself.
        kernel_module_count = sum(1 for module in file_modules if module.symbols)
        for index, module in enumerate(file_modules):
            if module.symbols and kernel_module_count == 1:
                groups[pattern, None].append(module)
            else:
                groups[name, index].append(module)
    return [_join(group, name) for (name, _), group in groups.items()]
