"""Follows objects from the commands that compile them into the archives, libraries and programs that link them."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kbuild.init.call import Call, Tool
from kbuild.init.compilation import Compilation, Translator
from kbuild.system import files

# Versions and Python's tags differ from one machine or release to the next.
_VERSION_TAG = re.compile(r"\.(?:cpython|abi3|pypy)[^.]*(?=\.so$)|(?<=\.so)[.\d]+$")
_CMAKE_TARGET = re.compile(r"CMakeFiles/([^/]+)\.dir/")
_RELOCATABLE_DEVICE_CODE = b"__nv_relfatbin"
_TOOLKIT_DEVICE_RUNTIME = "libcudadevrt.a"
_BLOCK_SIZE = 16 << 20


@dataclass(eq=False)
class _Product:
    """Describes an archive, a shared library or a program that the build makes."""

    path: str
    is_archive: bool
    members: set[int] = field(default_factory=set)  # indexes of compilations
    libraries: list[_Product] = field(default_factory=list)  # the build's own libraries that it links
    external_files: list[str] = field(default_factory=list)  # other inputs that hold device code

    @property
    def has_members(self) -> bool:
        """Tells whether any compilation ends up in it, directly or through an archive."""
        return bool(self.members) or any(library.is_archive and library.members for library in self.libraries)


def _without_version(path: str) -> str:
    return _VERSION_TAG.sub("", path)


def _has_relocatable_device_code(path: str) -> bool:
    """Tells whether the file is an object or an archive with such code. The toolkit's runtime does not count."""
    if not path.endswith((".a", ".o")) or os.path.basename(path) == _TOOLKIT_DEVICE_RUNTIME:
        return False
    try:
        with open(path, "rb") as stream:
            while block := stream.read(_BLOCK_SIZE):
                if _RELOCATABLE_DEVICE_CODE in block:
                    return True
    except OSError:
        return False
    return False


class LinkTracker:
    """Works out what each compilation is linked into. Add the calls in the order in which they ran."""

    def __init__(self, translator: Translator, project: str) -> None:
        self._translator = translator
        self._project = project
        self._members_by_object: dict[str, set[int]] = {}
        self._latest_by_path: dict[str, _Product] = {}
        self._products: list[_Product] = []
        self._cmake_targets: dict[int, str] = {}

    def _find_library(self, name: str, folders: Sequence[str]) -> str | None:
        """Returns the file that the linker would take for `-l NAME`."""
        file_names = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        for folder in folders:
            for file_name in file_names:
                path = os.path.join(folder, file_name)
                if path in self._latest_by_path or os.path.isfile(path):
                    return path
        return None

    def _input_paths(self, call: Call) -> Iterator[str]:
        """Yields the files that the call names, and those that its `-l` options stand for."""
        for name in call.inputs:
            yield self._translator.real_path(call, name)
        folders = [self._translator.real_path(call, folder) for folder in call.line.items("--library-path")]
        for name in call.line.items("--library"):
            if path := self._find_library(name, folders):
                yield path

    def add(self, call: Call, sources: Sequence[tuple[str, int]]) -> None:
        """Notes the outputs of a call. `sources` are those that it compiles, each with its compilation's index."""
        if call.compiled_suffix:
            self._add_objects(call, sources)
        else:
            self._add_link(call, sources)

    def _add_objects(self, call: Call, sources: Sequence[tuple[str, int]]) -> None:
        for name, index in sources:
            output = self._translator.real_path(call, call.output_of(name))
            self._members_by_object[output] = {index}
            if target := _CMAKE_TARGET.search(output):
                self._cmake_targets[index] = target[1]

    def _add_link(self, call: Call, sources: Sequence[tuple[str, int]]) -> None:
        path = _without_version(self._translator.real_path(call, call.outputs[0]))
        is_archive = call.tool is Tool.ARCHIVER or call.line.has("--lib")
        product = _Product(path, is_archive, {index for _, index in sources})
        for input_path in self._input_paths(call):
            product.members |= self._members_by_object.get(input_path, set())
            if library := self._latest_by_path.get(_without_version(input_path)):
                product.libraries.append(library)
            elif input_path not in self._members_by_object and _has_relocatable_device_code(input_path):
                product.external_files.append(os.path.basename(input_path))
        if call.line.has("--device-link", "-r"):  # the output is an object again
            self._members_by_object[path] = product.members
        elif call.tool is Tool.ARCHIVER and path in self._latest_by_path:  # ar adds to an archive that exists
            self._latest_by_path[path].members |= product.members
        else:
            self._latest_by_path[path] = product
            self._products.append(product)

    def _unique_names(self, products: Sequence[_Product]) -> dict[_Product, str]:
        """Names each product by its file name, or by its path if two share that. A path linked twice gets a number."""
        paths_per_name = Counter(os.path.basename(path) for path in {product.path for product in products})
        names = {}
        uses = Counter[str]()
        for product in sorted(products, key=lambda product: product.path):
            name = os.path.basename(product.path)
            if paths_per_name[name] > 1:
                name = files.portable(files.relative(product.path, self._project))
            uses[name] += 1
            names[product] = name if uses[name] == 1 else f"{name} ({uses[name]})"
        return names

    def resolve(self, compilations: Sequence[Compilation | None]) -> tuple[list[Compilation], dict[str, list[str]]]:
        """Returns the compilations with `linked_into` set, and the other files that each link takes.

        None stands for a compilation that is left out.
        """
        for product in self._products:
            product.members = {index for index in product.members if compilations[index]}
        names = self._unique_names([product for product in self._products if product.has_members])
        linked_into: dict[int, list[str]] = {}
        links = {}
        for product, name in names.items():
            for index in product.members:
                linked_into.setdefault(index, []).append(name)
            if not product.is_archive:
                library_names = {names[library] for library in product.libraries if library in names}
                links[name] = sorted(library_names.union(product.external_files))
        if not self._products:
            # CMake's compile_commands.json has no links, but each of its targets has a folder for its objects.
            linked_into = {index: [target] for index, target in self._cmake_targets.items()}
        linked_compilations = [
            compilation._replace(linked_into=tuple(sorted(linked_into.get(index, ()))))
            for index, compilation in enumerate(compilations)
            if compilation
        ]
        return linked_compilations, dict(sorted(links.items()))
