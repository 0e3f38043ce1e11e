"""Finds what a unit defines at namespace and class scope: functions, classes, variables and aliases."""

from __future__ import annotations

import bisect
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from kbuild.analysis import syntax
from kbuild.analysis.source import words
from kbuild.errors import SourceError

MAX_SCOPE_DEPTH = 100

# Two searches for a literal are quicker than one for a class.
_BRACES = (re.compile(r"\{"), re.compile(r"\}"))
_STOP = re.compile(r"[;{}]")
_LEAD = re.compile(r'(?:\s+|(?:public|private|protected)\s*:(?!:)|extern\s*"[^"]*"(?=\s*\w))*')
_NAMESPACE = re.compile(r'(?:[A-Z_]{4,}\s+)*(?:inline\s+)?namespace\b([\w\s:]*)|extern\s*"[^"]*"\s*')
_TEMPLATE = re.compile(r"template\s*<")
_RECORD = re.compile(
    r"(?:typedef\s+)?(?:struct|class|union)\b([\w\s$]*(?:::[\w\s$]*)*)(<\s*>)?\s*(?:final\s*)?(:.*)?", re.S
)
_ENUM = re.compile(r"(?:typedef\s+)?enum\b(?:\s+(?:class|struct)\b)?\s*(\w*)")
_OPERATOR = re.compile(r"\boperator\b\s*(\(\s*\)|[^(]*)")
_CALLED = re.compile(r"((?:~ *)?(?<![\w$])[A-Za-z_$][\w$]*)\s*(?:(<\s*>)\s*)?\(")
_DECLARED = re.compile(r"(?<![\w$])([A-Za-z_$][\w$]*)\s*(?:<\s*>\s*)?(?:\[\s*\]\s*)*(=|\{|$)")
_POINTER_TO_FUNCTION = re.compile(r"\(\s*\*\s*(?:const\s+)?([\w$]+)[^()]*\)\s*\(")
_NOT_FUNCTIONS = {"decltype", "noexcept", "requires", "sizeof", "void", "explicit", "static_assert", "asm"}
_TYPE_WORDS = {"int", "long", "short", "char", "float", "double", "bool", "unsigned", "void", "typename", "class"}


class Parameter(NamedTuple):
    type: str
    name: str
    default: str

    @classmethod
    def parse(cls, text: str) -> Parameter:
        equals = syntax.flattened(text).find("=")
        declarator, default = (text, "") if equals < 0 else (text[:equals], text[equals + 1 :].strip())
        declarator, bracket, _ = declarator.partition("[")
        name, start = syntax.name_before(declarator, len(declarator))
        kind = declarator[:start].strip()
        if kind in ("", "const") or name in _TYPE_WORDS or kind.endswith("::"):
            return cls(declarator.strip(), "", default)
        return cls(kind + "*" * len(bracket), name, default)


def parameters_of(text: str) -> list[Parameter]:
    return [Parameter.parse(part) for part in syntax.split_arguments(text) if part != "void"]


@dataclass(eq=False)
class Definition:
    kind: str  # "function", "prototype", "record", "variable", "alias" or "statement"
    name: str
    start: int
    end: int
    scope: tuple[str, ...]  # namespaces and classes; "" is an anonymous namespace
    owner: Definition | None  # the class that it is a member of
    head: str = ""  # what precedes the name: specifiers and the type
    template: str | None = None  # the template's parameters; "" for an explicit specialisation
    specialises: str | None = None  # the arguments after the name of a specialisation
    signature: str = ""  # a function's parameters; a class's bases; a variable's or an alias's value
    body: int = 0  # where the code starts
    in_class: bool = False
    members: list[Definition] = field(default_factory=list)

    @functools.cached_property
    def specifiers(self) -> set[str]:
        return words(self.head)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return parameters_of(self.signature) if self.kind in ("function", "prototype") else []

    @functools.cached_property
    def template_parameters(self) -> list[Parameter]:
        return parameters_of(self.template or "")

    @functools.cached_property
    def is_kernel(self) -> bool:
        return "__global__" in self.specifiers

    @functools.cached_property
    def is_generic(self) -> bool:
        """Is it compiled only when something instantiates it?"""
        abbreviated = self.kind == "function" and "auto" in self.signature and "auto" in words(self.signature)
        return bool(self.template) or abbreviated or bool(self.owner and self.owner.is_generic)

    @functools.cached_property
    def is_implicit(self) -> bool:
        """Can it be called without its name being written?"""
        special = self.owner is not None and self.name.lstrip("~") == self.owner.name
        return self.kind == "function" and (
            special or self.name.startswith("operator ") or "virtual" in self.specifiers
        )

    def __str__(self) -> str:
        return f"{self.owner.name}::{self.name}" if self.owner else self.name


class Structure:
    def __init__(self, text: str) -> None:
        self.text = syntax.masked(text)
        self.definitions: list[Definition] = []
        self.named: dict[str, list[Definition]] = defaultdict(list)
        self._by_kind: dict[object, list[Definition]] = {}
        self.namespaces: set[str] = set()
        self.closer: dict[int, int] = {}
        # Each brace, and the innermost one that is open just after it.
        self._braces, self._open_after, opened = [-1], [-1], [-1]
        self._braces += sorted(match.start() for brace in _BRACES for match in brace.finditer(self.text))
        for position in self._braces[1:]:
            if self.text[position] == "{":
                opened.append(position)
            elif len(opened) > 1:
                self.closer[opened.pop()] = position
            self._open_after.append(opened[-1])
        self.closer.update(dict.fromkeys(opened, len(self.text)))
        self._scan(0, len(self.text), (), None)
        self._leaves = sorted((d for d in self.definitions if d.kind != "record"), key=lambda d: d.start)
        self._starts = [definition.start for definition in self._leaves]

    def at(self, offset: int) -> Definition | None:
        index = bisect.bisect_right(self._starts, offset) - 1
        return self._leaves[index] if index >= 0 and offset < self._leaves[index].end else None

    def end_of_block(self, offset: int) -> int:
        return self.closer[self._open_after[bisect.bisect_left(self._braces, offset) - 1]]

    def of_kind(self, name: str, *kinds: str) -> list[Definition]:
        """The caller must not change the list."""
        named = self.named.get(name, ())
        key = (name, kinds, len(named))
        if key not in self._by_kind:
            self._by_kind[key] = [definition for definition in named if definition.kind in kinds]
        return self._by_kind[key]

    def _add(self, definition: Definition) -> Definition:
        self.definitions.append(definition)
        self.named[definition.name].append(definition)
        if definition.owner:
            definition.owner.members.append(definition)
        return definition

    def _scan(self, start: int, end: int, scope: tuple[str, ...], owner: Definition | None) -> None:
        if len(scope) > MAX_SCOPE_DEPTH:
            raise SourceError(f"namespaces and classes nest deeper than the limit of {MAX_SCOPE_DEPTH}")
        text, position, braces = self.text, start, 0
        while stop := _STOP.search(text, position, end):
            position = self.closer[stop.start()] + 1 if stop[0] == "{" else stop.end()
            lead = _LEAD.match(text, start, stop.start())
            start = lead.end() if lead else start
            blank = Definition("statement", "", start, position, scope, owner, body=start, in_class=bool(owner))
            if stop[0] == "{":
                braces += 1
                if braces > 64 or not self._block(blank, stop.start()):
                    continue
            elif start < stop.start():
                self._declaration(blank, stop.start())
            start, braces = position, 0

    def _after_templates(self, definition: Definition, end: int) -> int:
        position = definition.start
        while match := _TEMPLATE.match(self.text, position, end):
            closer = syntax.closing_angle(self.text, match.end() - 1)
            if closer is None or closer >= end:
                break
            own = self.text[match.end() : closer].strip()
            definition.template = ", ".join(filter(None, (definition.template, own)))
            position = syntax.skip_space(self.text, closer + 1)
        return position

    def _block(self, definition: Definition, brace: int) -> bool:
        """Take in what this brace opens. False if it is only a part of a declaration that goes on."""
        start = self._after_templates(definition, brace)
        header, closer = self.text[start:brace], self.closer[brace]
        if header.count("(") != header.count(")") or header.startswith("template"):
            return False
        if namespace := _NAMESPACE.fullmatch(header):
            names = ["extern"] if namespace[1] is None else [name.strip() for name in namespace[1].split("::")]
            self.namespaces.update(names)
            self._scan(brace + 1, closer, (*definition.scope, *names), None)
            return True
        if enum := _ENUM.match(header):
            self._enumerators(definition, enum[1], brace, closer)
            return True
        flat = syntax.flattened(header)
        if record := _RECORD.fullmatch(flat):
            names = [name for name in syntax.NAME.findall(record[1]) if name != "final"]
            trailing = syntax.NAME.match(self.text, syntax.skip_space(self.text, closer + 1))
            definition.kind, definition.name = "record", names[-1] if names else trailing[0] if trailing else ""
            definition.specialises = header[record.start(2) + 1 : record.end(2) - 1] if record[2] else None
            definition.signature, definition.body = header[record.start(3) + 1 :] if record[3] else "", brace
            self._scan(brace + 1, closer, (*definition.scope, definition.name), self._add(definition))
            return True
        after = self._function(definition, header, flat)
        if after is None:
            return False
        initialisers = re.search(r"(?<!:):(?!:)", flat[after:])
        if initialisers and flat.rstrip()[-1] not in ")}.":
            return False
        definition.kind, definition.body = "function", start + after + initialisers.end() if initialisers else brace
        self._add(definition)
        return True

    def _function(self, definition: Definition, header: str, flat: str) -> int | None:
        """Fill in the name and the parameters, and return where these end; None if it is no function."""
        if operator := "operator" in header and _OPERATOR.search(header):
            name, name_start, paren = f"operator {''.join(operator[1].split())}", operator.start(), operator.end()
            paren = syntax.skip_space(header, paren)
        else:
            calls = [call for call in _CALLED.finditer(flat) if call[1].strip() not in _NOT_FUNCTIONS]
            # A name in capitals is more likely a macro from a header that we cannot see.
            call = next((call for call in calls if not call[1].isupper()), calls[-1] if calls else None)
            if call is None or "=" in flat[: call.start()]:
                return None
            name, name_start, paren = "".join(call[1].split()), call.start(), call.end() - 1
            definition.specialises = header[call.start(2) + 1 : call.end(2) - 1] if call[2] else None
        end = syntax.closing(header, paren)
        definition.name, definition.head, definition.signature = name, header[:name_start], header[paren + 1 : end]
        if definition.head.rstrip().endswith("::"):
            self._qualify(definition)
        return end + 1

    def _qualify(self, definition: Definition) -> None:
        """Attach `Class::member`, defined outside its class, to the class."""
        head = definition.head.rstrip()[:-2].rstrip()
        arguments = syntax.opening(head, len(head) - 1) if head.endswith(">") else len(head)
        name = syntax.name_before(head, arguments)[0]
        records = self.of_kind(name, "record")
        spelled = "".join(head[arguments + 1 : -1].split())
        exact = [record for record in records if "".join((record.specialises or "?").split()) == spelled]
        definition.owner = next(iter(exact or records), None)
        definition.scope = (*definition.scope, name)
        for member in definition.owner.members if definition.owner else ():
            if member.kind == "prototype" and member.name == definition.name:
                definition.head += " " + " ".join(member.specifiers & {"__device__", "virtual"})

    def _enumerators(self, blank: Definition, name: str, brace: int, closer: int) -> None:
        self._add(Definition("alias", name, blank.start, blank.start, blank.scope, blank.owner, signature="int"))
        base, distance = "0", 0
        for item in syntax.split_arguments(self.text[brace + 1 : closer]):
            member, equals, value = item.partition("=")
            base, distance = (value, 0) if equals else (base, distance)
            constant = Definition("variable", member.strip(), brace, brace, (*blank.scope, name), blank.owner)
            constant.head, constant.signature = "static constexpr int", f"({base}) + {distance}"
            self._add(constant)
            distance += 1

    def _declaration(self, definition: Definition, end: int) -> None:
        start = self._after_templates(definition, end)
        text = self.text[start:end]
        flat = syntax.flattened(text)
        pointer = _POINTER_TO_FUNCTION.search(text, 0, equals if (equals := flat.find("=")) >= 0 else len(text))
        if alias := re.match(r"(?:using|namespace)\s+([\w$]+)\s*=", text):
            definition.kind, definition.name, definition.signature = "alias", alias[1], text[alias.end() :].strip()
        elif text.startswith("typedef"):
            declared = Parameter.parse(text[len("typedef") :])
            definition.kind, definition.signature = "alias", declared.type
            definition.name = pointer[1] if pointer else declared.name
        elif re.match(r"(?:extern\s+template|template|using|friend|static_assert|asm|__asm__)\b", text):
            definition.head = text
        elif forward := re.fullmatch(r"(?:struct|class|union)\s+([\w$]+)\s*", text):
            definition.name = forward[1]
        elif pointer and "operator" not in text and not flat[: pointer.start()].count("("):
            definition.kind, definition.name, definition.head = "variable", pointer[1], text[: pointer.start()]
        elif self._function(definition, text, flat) is not None:
            definition.kind = "prototype"
        elif variable := _DECLARED.search(flat):
            definition.kind, definition.name, definition.head = "variable", variable[1], text[: variable.start()]
            value = text[variable.end() :].strip()
            definition.signature = value.removesuffix("}") if variable[2] == "{" else value
            definition.body = start + variable.end()
        self._add(definition)
