"""Describes the declarations that a unit has at namespace and class scope."""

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


class DefinitionKind(enum.Enum):
    """Tells what sort of entity a `Definition` declares."""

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


SCOPES = (DefinitionKind.NAMESPACE, DefinitionKind.RECORD)
CALLABLE = (DefinitionKind.FUNCTION, DefinitionKind.PROTOTYPE)


class Parameter(NamedTuple):
    """Describes a parameter of a function or a template. A missing name or default is empty."""

    type: str
    name: str
    default: str

    @classmethod
    def parse(cls, text: str) -> Parameter:
        """Splits a declaration such as `const int* p = nullptr` into its type, name and default."""
        flat = syntax.flattened(text)
        equals = flat.find("=")
        declarator = text if equals < 0 else text[:equals]
        default = "" if equals < 0 else text[equals + 1 :].strip()
        flat = flat[: len(declarator)]
        if "(" in flat and (pointer := _POINTER_TO_FUNCTION.match(declarator, flat.index("("))):
            return cls(declarator[: pointer.start(1)] + declarator[pointer.end(1) :], pointer[1], default)
        bracket = flat.find("[") if "[" in flat else len(declarator)
        name, name_start = syntax.name_before(declarator, bracket)
        type_text = declarator[:name_start].strip()
        last_word_is_part_of_type = (
            words(type_text) <= _NOT_A_TYPE
            or name in _TYPE_WORDS
            or name.startswith("__restrict")
            or type_text.endswith("::")
        )
        if last_word_is_part_of_type:
            return cls(declarator.strip(), "", default)
        return cls(type_text + declarator[bracket:].strip(), name, default)


def _parse_parameters(text: str) -> list[Parameter]:
    return [Parameter.parse(part) for part in syntax.split_arguments(text) if part != "void"]


@dataclass(eq=False)
class Definition:
    """Describes one declared entity by its offsets in the unit's text and the pieces of its declaration."""

    kind: DefinitionKind
    name: str
    start: int
    end: int
    parent: Definition | None  # the namespace or the class that directly contains the declaration
    name_at: int = -1
    head: str = ""  # what precedes the name: specifiers and the type
    qualifier: str = ""  # the `A::B` of `A::B::name`
    template: str | None = None  # the template's parameters; "" for an explicit specialisation
    specialises: str | None = None  # the arguments after the name of a specialisation
    signature: str = ""  # a function's parameters; a class's bases; the value of a variable or an alias
    tail: str = ""  # what follows a function's parameters; a variable's array bounds
    body: int = 0  # where the code or the members start
    defined_type: Definition | None = None  # the class or the enum, if that is defined in the same declaration

    @functools.cached_property
    def memo(self) -> Memo:
        """Caches what later stages learn from this definition's text alone, for every unit that shares the text."""
        return Memo()

    @functools.cached_property
    def specifiers(self) -> set[str]:
        """Returns the words before the name, including those of the type."""
        return words(self.head)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return _parse_parameters(self.signature) if self.kind in CALLABLE else []

    @functools.cached_property
    def parameters_by_name(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in reversed(self.parameters)}

    @functools.cached_property
    def template_parameters(self) -> list[Parameter]:
        return _parse_parameters(self.template or "")

    @functools.cached_property
    def record(self) -> Definition | None:
        """Returns the class whose body directly contains this declaration, if any."""
        return self.parent if self.parent and self.parent.kind is DefinitionKind.RECORD else None

    @functools.cached_property
    def is_transparent(self) -> bool:
        """Tells whether this is a namespace whose members are also visible in the enclosing namespace."""
        return self.kind is DefinitionKind.NAMESPACE and (not self.name or "inline" in self.specifiers)

    @functools.cached_property
    def namespace(self) -> tuple[str, ...]:
        """Returns the path of the enclosing namespace, without inline and anonymous namespaces."""
        parent = self.parent
        if parent is None:
            return ()
        if parent.kind is DefinitionKind.RECORD or parent.is_transparent:
            return parent.namespace
        return (*parent.namespace, *parent.name.split("::"))

    @functools.cached_property
    def is_anonymous(self) -> bool:
        """Tells whether this is an anonymous namespace, or is inside one."""
        if self.kind is DefinitionKind.NAMESPACE and not self.name and "extern" not in self.specifiers:
            return True
        return self.parent is not None and self.parent.is_anonymous

    @functools.cached_property
    def is_kernel(self) -> bool:
        return "__global__" in self.specifiers

    @functools.cached_property
    def is_generic(self) -> bool:
        """Tells whether this is a template or part of one, and so is compiled only when instantiated."""
        has_auto_parameter = self.kind in CALLABLE and "auto" in self.signature and "auto" in words(self.signature)
        if self.template or has_auto_parameter:
            return True
        return self.parent is not None and self.parent.is_generic

    @functools.cached_property
    def class_name(self) -> str:
        """Returns the last name in the qualifier, or else the name of the enclosing class, or else an empty string."""
        if self.qualifier:
            return syntax.last_name(self.qualifier)
        return self.record.name if self.record and "friend" not in self.specifiers else ""

    @functools.cached_property
    def is_implicit(self) -> bool:
        """Tells whether this is a function that can be called without its name being written."""
        if self.kind not in CALLABLE:
            return False
        is_constructor_or_destructor = self.name.lstrip("~") == self.class_name
        return is_constructor_or_destructor or self.name in _CALLED_BY_SYNTAX or self.name.startswith("operator ")

    def __str__(self) -> str:
        return f"{self.class_name}::{self.name}" if self.class_name else self.name
