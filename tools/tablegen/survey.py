"""Reads what one part of a toolkit declares, for one target, out of its preprocessed headers.

These are only candidates: `probes` has the compiler judge them.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kbuild.checking import analysis
from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect import asm
from kbuild.checking.analysis.preprocess import conditions, macros
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, DefinitionKind
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.segment import Segment
from kbuild.cuda import types
from kbuild.cuda.catalog import Part
from kbuild.project.sources.text import clean, words
from kbuild.system import files
from tablegen import common, umbrella
from tablegen.frontend import FrontEnd
from tablegen.umbrella import Preprocessed

# A device function: its name, its number of parameters, and its `asm` blocks, each with its operands' widths.
Wrapper = tuple[str, int, Sequence[tuple[str, dict[str, str]]]]

_ROOTS = {
    Part.CORE: ("cooperative_groups", "nvcuda"),
    Part.CCCL: ("cub", "thrust", "cuda", "nvtx3"),  # CUB may hold a copy of NVTX's C++ header
    Part.LIBRARIES: ("nvtx3",),
}
_VERSIONED_NAMESPACE = re.compile(r"__v\d+")
_PRIVATE = ("_", "detail", "cuda_cub", "internal", "system")
_PRIVATE_GLOBAL = re.compile(
    r"__(?:nv_(?:tex|itex|surf|isurf|is|get|aligned)|internal|cuda(?!_)|assert)|_[A-Z]|.*_impl$"
)
_CCCL_MACRO = re.compile(r"(?:CUB|THRUST|CCCL|NVTX3)_(?!PP_)\w+|_LIBCUDACXX_CUDA_API_VERSION\w*|__cccl_ptx_isa")
_VERSION = re.compile(r"VERSION|__cccl_ptx_isa")
_SPACES = re.compile(r"__attribute__\(\((device|host|global)\)\)")
_TESTED = re.compile(r"^[ \t]*#[ \t]*(?:if|elif)(?:n?def)?\b(.*)", re.M)
_DEEPEST_MEMBER = 3
_DEEPEST_ALIAS = 4


def _public_name(definition: Definition, part: Part) -> str | None:
    """Returns the qualified name of a definition that belongs to the part's public interface; None for any other."""
    if (
        definition.kind in (DefinitionKind.NAMESPACE, DefinitionKind.OTHER)
        or definition.qualifier
        or not definition.name.isidentifier()
    ):
        return None
    if definition.specialises is not None or "friend" in definition.specifiers:
        return None
    scope = [name for name in definition.namespace if not _VERSIONED_NAMESPACE.fullmatch(name)]
    if record := definition.record:
        # CUB's device-wide algorithms are static members of classes that serve as namespaces.
        is_algorithm = scope == ["cub"] and record.name.startswith("Device") and definition.kind in CALLABLE
        if not is_algorithm or record.is_generic or record.record:
            return None
        scope.append(record.name)
    enum = definition.defined_type if definition.kind is DefinitionKind.ENUMERATOR else None
    if enum and enum.specifiers & {"class", "struct"}:
        return None
    if not scope:
        if part is Part.CCCL or _PRIVATE_GLOBAL.match(definition.name):
            return None
        return definition.name
    is_private = any(name.startswith(_PRIVATE) for name in (*scope, definition.name))
    return "::".join((*scope, definition.name)) if scope[0] in _ROOTS[part] and not is_private else None


def _asm_blocks(text: str, function: Definition) -> list[tuple[str, dict[str, str]]]:
    """Returns the template of each `asm` block in the function, with the widths of its operands."""
    blocks = (block for block in asm.find(text, function.body, function.end) if block.complete)
    return [(asm.template(block.literals), asm.widths(asm.operands(text, block))) for block in blocks]


def _parameter_types(function: Definition) -> list[str]:
    """Returns the parameters' types. An array is a pointer, and a type that uses a template parameter is "?"."""
    template_names = {parameter.name for parameter in function.template_parameters}
    spellings = []
    for parameter in function.parameters:
        spelling = types.without_qualifiers(re.sub(r"\[.*", "*", parameter.type))
        if words(spelling) & template_names:
            spelling = "?" + "*" * spelling.count("*")
        spellings.append(spelling)
    return spellings


class _Declarations:
    """Indexes the public declarations in the preprocessed text of one part's files."""

    def __init__(self, front: FrontEnd, part: Part, preprocessed: Preprocessed) -> None:
        is_in_part = functools.cache(lambda file: umbrella.part_in(front, file) is part)
        pieces = [(file, text) for file, text in preprocessed.pieces if file and is_in_part(file)]
        texts = [clean(_SPACES.sub(r"__\1__", text).encode().decode("latin-1")) for _, text in pieces]
        self._files = [file for file, _ in pieces]
        self._starts = list(itertools.accumulate(map(len, texts), initial=0))
        self._text = "".join(texts)
        self._outline = Outline([Segment(self._text)])
        self.named: dict[str, list[Definition]] = defaultdict(list)
        self.specialised: list[Definition] = []
        self.forwards: dict[str, list[str]] = defaultdict(list)  # for each file, the classes that it only names
        for definition in self._outline.all_definitions():
            if definition.kind is DefinitionKind.FORWARD:
                foreign = {_public_name(definition, any_part) for any_part in Part} - {_public_name(definition, part)}
                self.forwards[self._file_of(definition)] += filter(None, foreign)
            if name := _public_name(definition, part):
                self.named[name].append(definition)
            elif definition.kind is DefinitionKind.RECORD and definition.template == "" and definition.specialises:
                self.specialised.append(definition)
        # A class that is only declared may be visible and still be unusable.
        for name, definitions in self.named.items():
            for definition in definitions:
                if definition not in self._defining(name):
                    self.forwards[self._file_of(definition)].append(name)

    def _defining(self, name: str) -> list[Definition]:
        """Returns the name's definitions, or its forward declarations if it has nothing else."""
        return [
            definition for definition in self.named[name] if definition.kind is not DefinitionKind.FORWARD
        ] or self.named[name]

    def _file_of(self, definition: Definition) -> str:
        return self._files[bisect.bisect_right(self._starts, definition.start) - 1]

    def homes(self) -> dict[str, list[str]]:
        """Maps each name to the files that define it."""
        return {name: sorted(set(map(self._file_of, self._defining(name)))) for name in self.named}

    def deprecated(self) -> list[str]:
        """Lists the names whose every overload has a declaration that is marked as deprecated."""

        def is_marked(definition: Definition) -> bool:
            start = syntax.skip_space_back(self._outline.text, definition.start)
            end = (
                definition.body
                if definition.kind in (DefinitionKind.FUNCTION, DefinitionKind.RECORD, DefinitionKind.ENUM)
                else definition.end
            )
            if definition.kind is DefinitionKind.ENUMERATOR:
                start = definition.name_at
                end = syntax.skip_space(self._outline.text, start + len(definition.name))
            return re.search(r"(?:\[\[|\(\()\s*(?:__)?deprecated", self._text[start:end]) is not None

        def is_deprecated(definitions: list[Definition]) -> bool:
            overloads = defaultdict(list)
            for definition in definitions:
                signature = tuple(types.without_qualifiers(parameter.type) for parameter in definition.parameters)
                overloads[signature].append(definition)
            return all(any(map(is_marked, declarations)) for declarations in overloads.values())

        return sorted(name for name, definitions in self.named.items() if is_deprecated(definitions))

    def _globals(self) -> Iterator[tuple[str, Definition]]:
        """Yields each definition in the global namespace, with its name."""
        for name, definitions in self.named.items():
            if "::" not in name:
                for definition in definitions:
                    yield name, definition

    def calls(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Lists each way to call each global function: the argument types, and whether host and device code may."""
        calls: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        for name, function in self._globals():
            if function.kind not in CALLABLE:
                continue
            parameter_types = _parameter_types(function)
            required = sum(not parameter.default for parameter in function.parameters)
            for count in range(required, len(parameter_types) + 1):
                record = calls[name].setdefault(",".join(parameter_types[:count]), {"host": False, "device": False})
                record["device"] |= "__device__" in function.specifiers
                record["host"] |= "__host__" in function.specifiers or "__device__" not in function.specifiers
        return calls

    def type_names(self) -> dict[str, str]:
        """Maps each global type to another type's spelling, or to "enum", "struct" or, with functions, "class"."""
        meanings: dict[str, str] = {}
        for name, definition in self._globals():
            underlying = definition.defined_type or definition
            if underlying.kind is DefinitionKind.ALIAS:
                spelling = types.without_qualifiers(definition.signature)
                if spelling != name:
                    meanings.setdefault(name, spelling if re.fullmatch(r"[\w ]+\**", spelling) else "class")
                    continue
            is_typedef = definition.kind is DefinitionKind.ALIAS and underlying is not definition
            if is_typedef and (underlying.name not in ("", name) or "*" in definition.head):
                meanings[name] = (underlying.name or "void") + "*" * definition.head.count("*")
            elif underlying.kind is DefinitionKind.ENUM and definition.kind is not DefinitionKind.ENUMERATOR:
                meanings[name] = "enum"
            elif underlying.kind is DefinitionKind.RECORD:
                has_functions = any(member.kind in CALLABLE for member in self._outline.members(underlying))
                meanings[name] = "class" if has_functions else "struct"
        return meanings

    def _record_of(self, definition: Definition, depth: int = 0) -> Definition | None:
        """Returns the non-template struct or class that is the definition's type, following a few aliases."""
        if definition.defined_type or definition.kind is DefinitionKind.RECORD:
            underlying = definition.defined_type or definition
            return underlying if underlying.kind is DefinitionKind.RECORD and not underlying.is_generic else None
        if depth >= _DEEPEST_ALIAS:
            return None
        spelling = definition.signature if definition.kind is DefinitionKind.ALIAS else definition.head
        for candidate in self.named.get(types.without_qualifiers(spelling), ()):
            if candidate is definition or candidate.kind not in (DefinitionKind.RECORD, DefinitionKind.ALIAS):
                continue
            if record := self._record_of(candidate, depth + 1):
                return record
        return None

    def _member_paths(self, record: Definition, depth: int) -> Iterator[str]:
        """Yields the path of each data member, such as "a" and "a.b"."""
        members = self._outline.members(record)
        for member in members:
            if member.kind is DefinitionKind.VARIABLE and "static" not in member.specifiers:
                yield member.name
                inner = self._record_of(member) if depth < _DEEPEST_MEMBER and not member.tail else None
                if inner:
                    yield from (f"{member.name}.{path}" for path in self._member_paths(inner, depth + 1))
            elif member.kind is DefinitionKind.RECORD and not member.name:
                # The members of an anonymous struct or union belong to the record around it.
                is_anonymous = all(sibling.defined_type is not member for sibling in members)
                if is_anonymous:
                    yield from self._member_paths(member, depth)

    def members(self) -> list[str]:
        """Lists the data members of the global types, such as "cudaDeviceProp.clockRate"."""
        members: set[str] = set()
        for name, definition in self._globals():
            if definition.kind in (DefinitionKind.RECORD, DefinitionKind.ALIAS) and (
                record := self._record_of(definition)
            ):
                members.update(f"{name}.{path}" for path in self._member_paths(record, 1))
        return sorted(members)

    def specialisations(self) -> list[str]:
        """Lists the explicit specialisations of the templates that have no other definition."""
        spellings = []
        for specialisation in self.specialised:
            name = "::".join((*specialisation.namespace, specialisation.name))
            if name in self.named and all(definition.kind is DefinitionKind.FORWARD for definition in self.named[name]):
                arguments = map(types.without_qualifiers, syntax.split_arguments(specialisation.specialises or ""))
                spellings.append(f"{name}<{','.join(arguments)}>")
        return spellings

    def wrappers(self) -> list[Wrapper]:
        """Lists every device function with the `asm` blocks in its body."""
        wrappers: list[Wrapper] = []
        for name, definitions in self.named.items():
            for function in definitions:
                if function.kind is DefinitionKind.FUNCTION and "__device__" in function.specifiers:
                    wrappers.append((name, len(function.parameters), _asm_blocks(self._text, function)))
        return wrappers


def _macros(front: FrontEnd, part: Part, preprocessed: Preprocessed) -> dict[str, dict[str, Any]]:
    """Maps each of the part's public macros to its files, its integer value, and the name that it stands for."""
    defined = {name: macros.define(re.sub(r"\(int\)", "", text)) for name, (text, _) in preprocessed.macros.items()}
    records = {}
    for name, (text, homes) in preprocessed.macros.items():
        # Include guards count: projects test them to learn what has been included.
        is_public = part is not Part.CCCL or _CCCL_MACRO.fullmatch(name)
        if is_public and all(home and umbrella.part_in(front, home) is part for home in homes):
            has_value = part is not Part.CCCL or _VERSION.search(name)
            alias = re.fullmatch(r"\w+ (?:__CUDA(?:RT)?_API_PT\w+\()?([A-Za-z]\w*)\)?\s*", text)
            records[name] = {
                "homes": sorted(homes),
                "value": conditions.constant(name, defined.get) if has_value else None,
                "alias": alias[1] if alias else None,
            }
    return records


def _on_any_branch(
    front: FrontEnd, part: Part, preprocessed: Preprocessed
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Returns two things for each file, from all the branches of its text.

    They are the includes that would bring in more files, and the macros that a user may set to get more declarations.
    """
    may_include, switches = {}, {}
    for name in preprocessed.includes:
        if name in front.shipped and umbrella.part_in(front, name) is part:
            code = clean(front.shipped[name].read_bytes().decode("latin-1"))
            if not_taken := umbrella.written_includes(front, name) - preprocessed.includes[name]:
                may_include[name] = sorted(not_taken - umbrella.closure(preprocessed.includes, name))
            tested = words(" ".join(_TESTED.findall(code))) - preprocessed.macros.keys()
            switches[name] = sorted(word for word in tested if re.search("ENABLE|FORCE|EXPERIMENTAL|N_INTERNAL", word))
    return may_include, switches


@functools.cache
def _code_digest() -> str:
    """Returns a digest of the code that makes a survey. A saved survey is valid only while that code is the same."""
    reach = Path(analysis.__file__).with_name("reach")
    paths = [Path(__file__), Path(umbrella.__file__), reach / "declarators.py", reach / "outline.py"]
    return files.digest(b"".join(path.read_bytes() for path in paths))


def survey(front: FrontEnd, part: Part, target: str, dialect: str) -> dict[str, Any]:
    """Returns the includes, names, macros, calls and types in the part's headers, as a record that JSON can hold."""
    headers = umbrella.headers_of(front, part, target)

    def within_part(by_file: dict[str, set[str]]) -> dict[str, list[str]]:
        return {file: sorted(names) for file, names in by_file.items() if umbrella.part_in(front, file) is part}

    def ask() -> dict[str, Any]:
        preprocessed = umbrella.preprocess(front, headers, target, dialect)
        declarations = _Declarations(front, part, preprocessed)
        homes = declarations.homes()
        may_include, switches = _on_any_branch(front, part, preprocessed)
        host_text = "".join(text for file, text in preprocessed.pieces if not file)
        host_words = words(host_text.encode().decode("latin-1"))
        for name in homes:
            # A name that the host's headers may declare too is visible whatever is included.
            if name in host_words and name[0] != "_":
                homes[name] = []
        record: dict[str, Any] = {
            "includes": within_part(preprocessed.includes),
            "standard": within_part(preprocessed.standard),
            "may_include": may_include,
            "switches": switches,
            "forwards": declarations.forwards,
            "names": homes,
            "macros": _macros(front, part, preprocessed),
            "deprecated": declarations.deprecated(),
        }
        if part is not Part.CCCL:
            record["calls"] = declarations.calls()
            record["types"] = declarations.type_names()
            record["members"] = declarations.members()
            record["specialisations"] = declarations.specialisations()
        record["wrappers"] = declarations.wrappers() if part is Part.CORE else []
        return record

    return common.saved(front.toolkit, ["survey", _code_digest(), headers, target, dialect], ask)


def refusing(front: FrontEnd, part: Part, target: str, dialect: str) -> list[str]:
    """Returns the headers that hit an `#error` in this dialect, or on this target."""
    headers = umbrella.headers_of(front, part)

    def ask() -> list[str]:
        preprocessed = umbrella.preprocess(front, headers, target, dialect)
        included_by = defaultdict(set)
        for file, includes in preprocessed.includes.items():
            for included in includes:
                included_by[included].add(file)
        failing = {name for file in preprocessed.with_errors for name in umbrella.closure(included_by, file)}
        return sorted(failing.intersection(headers))

    return common.saved(front.toolkit, ["refusing", headers, target, dialect], ask)


def ptx_wrappers(front: FrontEnd) -> list[Wrapper]:
    """Returns the overloads of `cuda::ptx`, read with every target's branch left in."""
    wrappers: list[Wrapper] = []
    for name, path in front.shipped.items():
        if name.startswith("cuda/") and name.endswith(".h") and "ptx" in name:
            text = clean(path.read_bytes().decode("latin-1"))
            for function in Outline([Segment(text)]).all_definitions():
                if (
                    function.kind is DefinitionKind.FUNCTION
                    and not function.name.startswith("_")
                    and not function.record
                ):
                    # The branches of one overload are alternatives, so each counts as an overload of its own.
                    branches = [[block] for block in _asm_blocks(text, function)] or [[]]
                    for blocks in branches:
                        wrappers.append((f"cuda::ptx::{function.name}", len(function.parameters), blocks))
    return wrappers
