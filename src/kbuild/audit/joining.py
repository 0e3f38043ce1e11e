"""Makes one module of the images that a program keeps apart, and picks among at run time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from kbuild.audit.model import Module

_TARGET_IN_A_NAME = re.compile(r"(?:sm|compute)_?\d{2,3}[af]?(?![a-zA-Z0-9])|\.(?:cubin|ptx)$")


def _joined(modules: Sequence[Module], file: str) -> Module:
    if len(modules) == 1:
        return modules[0]
    whole = Module.of(file, [image for module in modules for image in module.images])
    return modules[0]._replace(file=file, images=whole.images, symbols=whole.symbols, is_joined=True)


def by_kernels(modules: Iterable[Module]) -> list[Module]:
    """Joins the modules of one file whose kernels have the same names, but for a target in them."""
    groups: dict[Hashable, list[Module]] = defaultdict(list)
    for module in modules:
        groups[frozenset(_TARGET_IN_A_NAME.sub("", symbol) for symbol in module.symbols)].append(module)
    return [_joined(group, group[0].file) for group in groups.values()]


def by_file_names(modules: Iterable[Module]) -> list[Module]:
    """Joins files such as k_sm_90a.cubin and k_sm_100a.cubin."""
    by_file: dict[str, list[Module]] = defaultdict(list)
    for module in modules:
        by_file[module.file].append(module)
    groups: dict[tuple[str, int | None], list[Module]] = defaultdict(list)
    for name, own in by_file.items():
        family = _TARGET_IN_A_NAME.sub("*", name).replace("**", "*")
        is_alone = sum(bool(module.symbols) for module in own) == 1
        for index, module in enumerate(own):
            groups[(family, None) if is_alone and module.symbols else (name, index)].append(module)
    return [_joined(group, name) for (name, _), group in groups.items()]
