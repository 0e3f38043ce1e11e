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
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, Kind
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.segment import Segment
from kbuild.cuda import types
from kbuild.cuda.catalog import Part
from kbuild.project.sources.text import clean, words
from kbuild.system import files
from tablegen import common, umbrella
from tablegen.frontend import FrontEnd
from tablegen.umbrella import Preprocessed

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


def _public_name(definition: Definition, part: Part) -> str | None:
    if definition.kind in (Kind.NAMESPACE, Kind.OTHER) or definition.qualifier or not definition.name.isidentifier():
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
    enum = definition.of_type if definition.kind is Kind.ENUMERATOR else None
    if enum and enum.specifiers & {"class", "struct"}:
        return None
    if not scope:
        return None if part is Part.CCCL or _PRIVATE_GLOBAL.match(definition.name) else definition.name
    is_private = any(name.startswith(_PRIVATE) for name in (*scope, definition.name))
    return "::".join((*scope, definition.name)) if scope[0] in _ROOTS[part] and not is_private else None


def _statements(text: str, function: Definition) -> list[tuple[str, dict[str, str]]]:
    blocks = (block for block in asm.find(text, function.body, function.end) if block.complete)
    return [(asm.template(block.literals), asm.widths(asm.operands(text, block))) for block in blocks]


class _Declarations:
    def __init__(self, front: FrontEnd, part: Part, read: Preprocessed) -> None:
        is_own = functools.cache(lambda file: umbrella.part_in(front, file) is part)
        own = [(file, _SPACES.sub(r"__\1__", text)) for file, text in read.pieces if file and is_own(file)]
        texts = [clean(text.encode().decode("latin-1")) for _, text in own]
        self._files = [file for file, _ in own]
        self._starts = list(itertools.accumulate(map(len, texts), initial=0))
        self._text = "".join(texts)
        self._outline = Outline([Segment(self._text)])
        self.named: dict[str, list[Definition]] = defaultdict(list)
        self.specialised: list[Definition] = []
        self.forwards: dict[str, list[str]] = defaultdict(list)  # for each file, the classes that it only names
        for definition in self._outline.everything():
            if definition.kind is Kind.FORWARD:
                foreign = {_public_name(definition, other) for other in Part} - {_public_name(definition, part)}
                self.forwards[self._file_of(definition)] += filter(None, foreign)
            if name := _public_name(definition, part):
                self.named[name].append(definition)
            elif definition.kind is Kind.RECORD and definition.template == "" and definition.specialises:
                self.specialised.append(definition)
        # A class that is only declared may be in sight, and still be of no use.
        for name, definitions in self.named.items():
            for one in definitions:
                if one not in self._defining(name):
                    self.forwards[self._file_of(one)].append(name)

    def _defining(self, name: str) -> list[Definition]:
        return [one for one in self.named[name] if one.kind is not Kind.FORWARD] or self.named[name]

    def _file_of(self, definition: Definition) -> str:
        return self._files[bisect.bisect_right(self._starts, definition.start) - 1]

    def homes(self) -> dict[str, list[str]]:
        return {name: sorted(set(map(self._file_of, self._defining(name)))) for name in self.named}

    def deprecated(self) -> list[str]:
        def is_marked(definition: Definition) -> bool:
            start = syntax.skip_space_back(self._outline.text, definition.start)
            end = definition.body if definition.kind in (Kind.FUNCTION, Kind.RECORD, Kind.ENUM) else definition.end
            if definition.kind is Kind.ENUMERATOR:
                start = definition.name_at
                end = syntax.skip_space(self._outline.text, start + len(definition.name))
            return re.search(r"(?:\[\[|\(\()\s*(?:__)?deprecated", self._text[start:end]) is not None

        def is_deprecated(definitions: list[Definition]) -> bool:
            overloads = defaultdict(list)
            for one in definitions:
                overloads[tuple(types.without_qualifiers(p.type) for p in one.parameters)].append(one)
            return all(any(map(is_marked, declarations)) for declarations in overloads.values())

        return sorted(name for name, definitions in self.named.items() if is_deprecated(definitions))

    def calls(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Lists each way to call each global function: the arguments' types as written, and who may."""
        found: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        for name, definitions in self.named.items():
            for function in (one for one in definitions if one.kind in CALLABLE and "::" not in name):
                generic = {parameter.name for parameter in function.template_parameters}
                spelled = [types.without_qualifiers(re.sub(r"\[.*", "*", p.type)) for p in function.parameters]
                spelled = ["?" + "*" * kind.count("*") if words(kind) & generic else kind for kind in spelled]
                for count in range(sum(not parameter.default for parameter in function.parameters), len(spelled) + 1):
                    record = found[name].setdefault(",".join(spelled[:count]), {"host": False, "device": False})
                    record["device"] |= "__device__" in function.specifiers
                    record["host"] |= "__host__" in function.specifiers or "__device__" not in function.specifiers
        return found

    def type_names(self) -> dict[str, str]:
        """What each global type is: another type's spelling, or "enum", "struct" or, with constructors, "class"."""
        found: dict[str, str] = {}
        for name, definitions in self.named.items():
            if "::" not in name:
                for one in definitions:
                    meant = one.of_type or one
                    if meant.kind is Kind.ALIAS and (spelled := types.without_qualifiers(one.signature)) != name:
                        found.setdefault(name, spelled if re.fullmatch(r"[\w ]+\**", spelled) else "class")
                    elif (
                        meant is not one
                        and one.kind is Kind.ALIAS
                        and (meant.name not in ("", name) or "*" in one.head)
                    ):
                        found[name] = (meant.name or "void") + "*" * one.head.count("*")
                    elif meant.kind is Kind.ENUM and one.kind is not Kind.ENUMERATOR:
                        found[name] = "enum"
                    elif meant.kind is Kind.RECORD:
                        has_functions = any(member.kind in CALLABLE for member in self._outline.members(meant))
                        found[name] = "class" if has_functions else "struct"
        return found

    def _record_of(self, definition: Definition, depth: int = 0) -> Definition | None:
        if definition.of_type or definition.kind is Kind.RECORD:
            meant = definition.of_type or definition
            return meant if meant.kind is Kind.RECORD and not meant.is_generic else None
        spelled = definition.signature if definition.kind is Kind.ALIAS else definition.head
        meanings = self.named.get(types.without_qualifiers(spelled), ()) if depth < 4 else ()
        others = (other for other in meanings if other is not definition and other.kind in (Kind.RECORD, Kind.ALIAS))
        return next(filter(None, (self._record_of(other, depth + 1) for other in others)), None)

    def _paths(self, record: Definition, depth: int) -> Iterator[str]:
        members = self._outline.members(record)
        for member in members:
            if member.kind is Kind.VARIABLE and "static" not in member.specifiers:
                yield member.name
                inner = self._record_of(member) if depth < _DEEPEST_MEMBER and not member.tail else None
                if inner:
                    yield from (f"{member.name}.{path}" for path in self._paths(inner, depth + 1))
            elif member.kind is Kind.RECORD and not member.name and all(one.of_type is not member for one in members):
                yield from self._paths(member, depth)

    def members(self) -> list[str]:
        found: set[str] = set()
        for name, definitions in self.named.items():
            if "::" not in name:
                for one in definitions:
                    record = self._record_of(one) if one.kind in (Kind.RECORD, Kind.ALIAS) else None
                    if record:
                        found.update(f"{name}.{path}" for path in self._paths(record, 1))
        return sorted(found)

    def specialisations(self) -> list[str]:
        """The explicit ones, of templates that have no other definition."""
        found = []
        for special in self.specialised:
            name = "::".join((*special.namespace, special.name))
            if name in self.named and all(one.kind is Kind.FORWARD for one in self.named[name]):
                arguments = map(types.without_qualifiers, syntax.split_arguments(special.specialises or ""))
                found.append(f"{name}<{','.join(arguments)}>")
        return found

    def wrappers(self) -> list[Wrapper]:
        return [
            (name, len(one.parameters), _statements(self._text, one))
            for name, definitions in self.named.items()
            for one in definitions
            if one.kind is Kind.FUNCTION and "__device__" in one.specifiers
        ]


def _macros(front: FrontEnd, part: Part, read: Preprocessed) -> dict[str, dict[str, Any]]:
    defined = {name: macros.define(re.sub(r"\(int\)", "", text)) for name, (text, _) in read.macros.items()}
    found = {}
    for name, (text, homes) in read.macros.items():
        # Include guards count: projects test them to learn what has been included.
        is_public = part is not Part.CCCL or _CCCL_MACRO.fullmatch(name)
        if is_public and all(home and umbrella.part_in(front, home) is part for home in homes):
            has_value = part is not Part.CCCL or _VERSION.search(name)
            alias = re.fullmatch(r"\w+ (?:__CUDA(?:RT)?_API_PT\w+\()?([A-Za-z]\w*)\)?\s*", text)
            found[name] = {
                "homes": sorted(homes),
                "value": conditions.constant(name, defined.get) if has_value else None,
                "alias": alias and alias[1],
            }
    return found


def _written(front: FrontEnd, part: Part, read: Preprocessed) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """What the files' text holds on any branch: includes that would bring in more, and macros that a user may set."""
    may_include, switches = {}, {}
    for name in read.includes:
        if name in front.shipped and umbrella.part_in(front, name) is part:
            code = clean(front.shipped[name].read_bytes().decode("latin-1"))
            if others := umbrella.written_includes(front, name) - read.includes[name]:
                may_include[name] = sorted(others - umbrella.closure(read.includes, name))
            tested = words(" ".join(_TESTED.findall(code))) - read.macros.keys()
            switches[name] = sorted(word for word in tested if re.search("ENABLE|FORCE|EXPERIMENTAL|N_INTERNAL", word))
    return may_include, switches


@functools.cache
def _code_digest() -> str:
    """A saved survey holds only while the code that read it is the same."""
    reach = Path(analysis.__file__).with_name("reach")
    paths = [Path(__file__), Path(umbrella.__file__), reach / "declarators.py", reach / "outline.py"]
    return files.digest(b"".join(path.read_bytes() for path in paths))


def survey(front: FrontEnd, part: Part, target: str, dialect: str) -> dict[str, Any]:
    headers = umbrella.headers_of(front, part, target)

    def ask() -> dict[str, Any]:
        read = umbrella.preprocess(front, headers, target, dialect)
        declarations = _Declarations(front, part, read)
        homes, (may_include, switches) = declarations.homes(), _written(front, part, read)
        of_the_host = words("".join(text for file, text in read.pieces if not file).encode().decode("latin-1"))
        found = {
            "includes": {
                file: sorted(listed) for file, listed in read.includes.items() if umbrella.part_in(front, file) is part
            },
            "standard": {
                file: sorted(listed) for file, listed in read.standard.items() if umbrella.part_in(front, file) is part
            },
            "may_include": may_include,
            "switches": switches,
            "forwards": declarations.forwards,
            # What the host's headers may declare too is in sight whatever is included.
            "names": {name: [] if name in of_the_host and name[0] != "_" else listed for name, listed in homes.items()},
            "macros": _macros(front, part, read),
            "deprecated": declarations.deprecated(),
        }
        if part is not Part.CCCL:
            found |= {"calls": declarations.calls(), "types": declarations.type_names()}
            found |= {"members": declarations.members(), "specialisations": declarations.specialisations()}
        return found | {"wrappers": declarations.wrappers() if part is Part.CORE else []}

    return common.saved(front.toolkit, ["survey", _code_digest(), headers, target, dialect], ask)


def refusing(front: FrontEnd, part: Part, target: str, dialect: str) -> list[str]:
    """The headers that come to an `#error` in this dialect, or on this target."""
    headers = umbrella.headers_of(front, part)

    def ask() -> list[str]:
        read = umbrella.preprocess(front, headers, target, dialect)
        included_by = defaultdict(set)
        for file, listed in read.includes.items():
            for other in listed:
                included_by[other].add(file)
        found = {name for file in read.complaining for name in umbrella.closure(included_by, file)}
        return sorted(found.intersection(headers))

    return common.saved(front.toolkit, ["refusing", headers, target, dialect], ask)


def ptx_wrappers(front: FrontEnd) -> list[Wrapper]:
    """The overloads of `cuda::ptx`, read with every target's branch left in."""
    found: list[Wrapper] = []
    for name, path in front.shipped.items():
        if name.startswith("cuda/") and name.endswith(".h") and "ptx" in name:
            text = clean(path.read_bytes().decode("latin-1"))
            for function in Outline([Segment(text)]).everything():
                if function.kind is Kind.FUNCTION and not function.name.startswith("_") and not function.record:
                    # The branches of one overload are alternatives, so each counts as an overload of its own.
                    blocks = [[block] for block in _statements(text, function)] or [[]]
                    found += [(f"cuda::ptx::{function.name}", len(function.parameters), one) for one in blocks]
    return found
