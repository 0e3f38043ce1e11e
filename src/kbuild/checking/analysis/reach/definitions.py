"""What a unit declares at namespace and class scope."""

from __future__ import annotations

import enum
import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.project.sources.memo import Memo
from kbuild.project.sources.text import words

_TYPE_WORDS = words("int long short char float double bool unsigned signed void typename class const auto __int128")
_NOT_A_TYPE = words("const volatile struct enum __grid_constant__")
_POINTER_TO_FUNCTION = re.compile(r"\(\s*[*&]\s*([\w$]*)\s*\)")
# A range-based `for` and a structured binding call these without naming them.
_CALLED_BY_SYNTAX = ("begin", "end", "get")


class Kind(enum.Enum):
    NAMESPACE = enum.auto()  # or `extern "C" { }`
    RECORD = enum.auto()
    FORWARD = enum.auto()  # `struct X;`
    FUNCTION = enum.auto()
    PROTOTYPE = enum.auto()
    VARIABLE = enum.auto()
    ENUM = enum.auto()
    ENUMERATOR = enum.auto()
    ALIAS = enum.auto()  # of a type, or of a namespace
    USING = enum.auto()  # `using a::b;`
    DIRECTIVE = enum.auto()  # `using namespace a;`
    INSTANTIATION = enum.auto()  # `template struct X<1>;`
    OTHER = enum.auto()


SCOPES = (Kind.NAMESPACE, Kind.RECORD)
CALLABLE = (Kind.FUNCTION, Kind.PROTOTYPE)


class Parameter(NamedTuple):
    type: str
    name: str
    default: str

    @classmethod
    def parse(cls, text: str) -> Parameter:
        flat = syntax.flattened(text)
        equals = flat.find("=")
        declarator, default = (text, "") if equals < 0 else (text[:equals], text[equals + 1 :].strip())
        flat = flat[: len(declarator)]
        if "(" in flat and (pointer := _POINTER_TO_FUNCTION.match(declarator, flat.index("("))):
            return cls(declarator[: pointer.start(1)] + declarator[pointer.end(1) :], pointer[1], default)
        bracket = flat.find("[") if "[" in flat else len(declarator)
        name, start = syntax.name_before(declarator, bracket)
        kind = declarator[:start].strip()
        if words(kind) <= _NOT_A_TYPE or name in _TYPE_WORDS or name.startswith("__restrict") or kind.endswith("::"):
            return cls(declarator.strip(), "", default)
        return cls(kind + declarator[bracket:].strip(), name, default)


def parameters_of(text: str) -> list[Parameter]:
    return [Parameter.parse(part) for part in syntax.split_arguments(text) if part != "void"]


@dataclass(eq=False)
class Definition:
    kind: Kind
    name: str
    start: int
    end: int
    parent: Definition | None  # the namespace or the class in whose braces it stands
    name_at: int = -1
    head: str = ""  # what precedes the name: specifiers and the type
    qualifier: str = ""  # the `A::B` of `A::B::name`
    template: str | None = None  # the template's parameters; "" for an explicit specialisation
    specialises: str | None = None  # the arguments after the name of a specialisation
    signature: str = ""  # a function's parameters; a class's bases; the value of a variable or an alias
    tail: str = ""  # what follows a function's parameters; a variable's array bounds
    body: int = 0  # where the code or the members start
    of_type: Definition | None = None  # the class or the enum, if that is defined in the same declaration

    @functools.cached_property
    def memo(self) -> Memo:
        """What later stages learn from its own text, which holds in every unit that shares it."""
        return Memo()

    @functools.cached_property
    def specifiers(self) -> set[str]:
        return words(self.head)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return parameters_of(self.signature) if self.kind in CALLABLE else []

    @functools.cached_property
    def parameters_by_name(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in reversed(self.parameters)}

    @functools.cached_property
    def template_parameters(self) -> list[Parameter]:
        return parameters_of(self.template or "")

    @functools.cached_property
    def record(self) -> Definition | None:
        """The class in whose braces it stands."""
        return self.parent if self.parent and self.parent.kind is Kind.RECORD else None

    @functools.cached_property
    def is_transparent(self) -> bool:
        """Are its members found in the namespace around it too?"""
        return self.kind is Kind.NAMESPACE and (not self.name or "inline" in self.specifiers)

    @functools.cached_property
    def namespace(self) -> tuple[str, ...]:
        """The namespace that it stands in, less the transparent ones."""
        parent = self.parent
        if parent is None:
            return ()
        if parent.kind is Kind.RECORD or parent.is_transparent:
            return parent.namespace
        return (*parent.namespace, *parent.name.split("::"))

    @functools.cached_property
    def is_anonymous(self) -> bool:
        """Is it in an anonymous namespace?"""
        here = self.kind is Kind.NAMESPACE and not self.name and "extern" not in self.specifiers
        return here or bool(self.parent and self.parent.is_anonymous)

    @functools.cached_property
    def is_kernel(self) -> bool:
        return "__global__" in self.specifiers

    @functools.cached_property
    def is_generic(self) -> bool:
        """Is it compiled only when something instantiates it?"""
        abbreviated = self.kind in CALLABLE and "auto" in self.signature and "auto" in words(self.signature)
        return bool(self.template) or abbreviated or bool(self.parent and self.parent.is_generic)

    @functools.cached_property
    def class_name(self) -> str:
        """The last name of its qualifier, or else that of the class around it."""
        if self.qualifier:
            return syntax.last_name(self.qualifier)
        return self.record.name if self.record and "friend" not in self.specifiers else ""

    @functools.cached_property
    def is_implicit(self) -> bool:
        """Can it be called without its name being written?"""
        special = self.name.lstrip("~") == self.class_name or self.name in _CALLED_BY_SYNTAX
        return self.kind in CALLABLE and (special or self.name.startswith("operator "))

    def __str__(self) -> str:
        return f"{self.class_name}::{self.name}" if self.class_name else self.name
