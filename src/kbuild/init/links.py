"""Follows objects from the commands that compile them into the archives, libraries and programs that take them."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kbuild.init.call import Call, Tool
from kbuild.init.compilation import Compilation, Translator
from kbuild.system import files

# Versions and Python's tags differ from one machine or release to the next.
_VARYING = re.compile(r"\.(?:cpython|abi3|pypy)[^.]*(?=\.so$)|(?<=\.so)[.\d]+$")
_CMAKE_TARGET = re.compile(r"CMakeFiles/([^/]+)\.dir/")
_RELOCATABLE_DEVICE_CODE = b"__nv_relfatbin"
_OF_THE_TOOLKIT = "libcudadevrt.a"


@dataclass(eq=False)
class _Product:
    path: str
    is_archive: bool
    members: set[int] = field(default_factory=set)  # indexes of compilations
    takes: list[_Product] = field(default_factory=list)  # the build's own libraries
    foreign: list[str] = field(default_factory=list)  # other files that bring device code

    @property
    def has_members(self) -> bool:
        return bool(self.members) or any(one.is_archive and one.members for one in self.takes)


def _plain(path: str) -> str:
    return _VARYING.sub("", path)


def _brings_device_code(path: str) -> bool:
    with contextlib.suppress(OSError):
        is_static = path.endswith((".a", ".o")) and os.path.basename(path) != _OF_THE_TOOLKIT
        with open(path if is_static else os.devnull, "rb") as stream:
            return any(_RELOCATABLE_DEVICE_CODE in block for block in iter(lambda: stream.read(16 << 20), b""))
    return False


class Links:
    """Give it the calls in the order in which they ran."""

    def __init__(self, translator: Translator, project: str) -> None:
        self._translator = translator
        self._project = project
        self._objects: dict[str, set[int]] = {}
        self._latest: dict[str, _Product] = {}
        self._products: list[_Product] = []
        self._cmake_targets: dict[int, str] = {}

    def _inputs(self, call: Call) -> Iterator[str]:
        yield from (self._translator.place(call, name) for name in call.inputs)
        folders = [self._translator.place(call, folder) for folder in call.line.items("--library-path")]
        for name in call.line.items("--library"):
            names = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
            places = (os.path.join(folder, one) for folder in folders for one in names)
            yield from [path for path in places if path in self._latest or os.path.isfile(path)][:1]

    def add(self, call: Call, compiled: Sequence[tuple[str, int]]) -> None:
        """`compiled` are the call's own sources, each with its compilation's index."""
        if call.stage:
            for name, index in compiled:
                self._objects[output := self._translator.place(call, call.output_of(name))] = {index}
                if target := _CMAKE_TARGET.search(output):
                    self._cmake_targets[index] = target[1]
            return
        path = _plain(self._translator.place(call, call.outputs[0]))
        product = _Product(path, call.tool is Tool.ARCHIVER or call.line.has("--lib"), {n for _, n in compiled})
        for taken in self._inputs(call):
            product.members |= self._objects.get(taken, set())
            if library := self._latest.get(_plain(taken)):
                product.takes.append(library)
            elif taken not in self._objects and _brings_device_code(taken):
                product.foreign.append(os.path.basename(taken))
        if call.line.has("--device-link", "-r"):
            self._objects[path] = product.members
        elif call.tool is Tool.ARCHIVER and path in self._latest:
            self._latest[path].members |= product.members
        else:
            self._latest[path] = product
            self._products.append(product)

    def _names(self, products: Sequence[_Product]) -> dict[_Product, str]:
        """A file's name; its path, if two have one name; and a number, if one path was linked twice."""
        alike = Counter(os.path.basename(path) for path in {one.path for one in products})
        names, used = {}, Counter[str]()
        for one in sorted(products, key=lambda product: product.path):
            name = os.path.basename(one.path)
            name = files.portable(files.relative(one.path, self._project)) if alike[name] > 1 else name
            used[name] += 1
            names[one] = name if used[name] == 1 else f"{name} ({used[name]})"
        return names

    def applied(self, found: Sequence[Compilation | None]) -> tuple[list[Compilation], dict[str, list[str]]]:
        """The compilations with where each goes, and for each link what else it takes. None is one that is left out."""
        for product in self._products:
            product.members = {index for index in product.members if found[index]}
        names = self._names([one for one in self._products if one.has_members])
        homes: dict[int, list[str]] = {}
        for product, name in names.items():
            for index in product.members:
                homes.setdefault(index, []).append(name)
        if not self._products:
            # CMake's compile_commands.json has no links, but each of its targets has a folder for its objects.
            homes = {index: [target] for index, target in self._cmake_targets.items()}
        links = {
            name: sorted({*(names[one] for one in product.takes if one in names), *product.foreign})
            for product, name in names.items()
            if not product.is_archive
        }
        placed = [one._replace(linked_into=tuple(sorted(homes.get(n, ())))) for n, one in enumerate(found) if one]
        return placed, dict(sorted(links.items()))
