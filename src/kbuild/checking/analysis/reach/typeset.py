"""Models C++ types, as far as overloads and specialisations need them. None stands for an unknown type."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from typing import NamedTuple, Union

from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
from kbuild.checking.analysis.reach.values import AGGREGATE, POINTER, Constant, Term, Value, convert
from kbuild.cuda import types

Argument = Union["Type", Constant, None]  # of a template
# Maps the names of template and function parameters to their arguments.
Bindings = Mapping[str, Union["Type", Constant, Term, None]]

_ARRAY_BOUND = re.compile(r"\[(\d*)\]")
_HALF_TYPES = ("__half", "__nv_bfloat16")


class Type(NamedTuple):
    """Describes a type by its base name and its modifiers. References are not represented."""

    name: str
    suffix: str = ""  # from the inside out: "c" for const, "v" for volatile, "*" and "[8]"
    definition: Definition | None = None  # the class, the primary template or the enum, if the unit declares it
    arguments: tuple[Argument, ...] = ()  # of the template
    outer: tuple[tuple[str, Argument], ...] = ()  # the bindings of the templates that it is a member of

    @property
    def is_built_in(self) -> bool:
        return self.definition is None and types.built_in(self.name) is not None

    @property
    def is_exact(self) -> bool:
        """Tells whether the type is fully resolved, so that any unequal exact type is a different C++ type."""
        if self.definition is None:
            return self.is_built_in and "[]" not in self.suffix
        parts = (*self.arguments, *(argument for _, argument in self.outer))
        return all(part.is_exact if isinstance(part, Type) else part is not None for part in parts)

    @property
    def plain(self) -> Type:
        """Returns the type as it is passed by value: without top-level qualifiers, and an array as a pointer."""
        if not self.suffix.endswith(("]", "c", "v")):
            return self
        if self.suffix.endswith("]"):
            return self._replace(suffix=self.suffix[: self.suffix.rindex("[")] + "*")
        return self._replace(suffix=self.suffix.rstrip("cv"))

    @property
    def is_pointer(self) -> bool:
        return self.plain.suffix.endswith("*")

    @property
    def is_arithmetic(self) -> bool:
        return not self.plain.suffix and self.definition is None and types.is_arithmetic(self.name)

    @property
    def pointee(self) -> Type | None:
        return self._replace(suffix=self.plain.suffix[:-1]) if self.is_pointer else None

    @property
    def kind(self) -> str:
        """Returns the kind that a value of this type has in `values`."""
        if self.is_pointer:
            return POINTER
        if self.is_arithmetic:
            return self.name
        if self.definition and self.definition.kind is DefinitionKind.ENUM:
            return types.built_in(self.definition.signature or "int") or AGGREGATE
        return AGGREGATE

    @property
    def size(self) -> int | None:
        """Returns the size in bytes, or None if it is unknown."""
        _, star, bounds = self.suffix.rpartition("*")
        size: int | None = None
        if star:
            size = 8
        elif self.definition is None:
            size = types.size(self.name)
        for bound in _ARRAY_BOUND.findall(bounds):
            size = size * int(bound) if size and bound else None
        return size or None

    def with_suffix(self, suffix: str) -> Type:
        """Returns the type with more modifiers. A repeated const is dropped, and const is put before volatile."""
        if not suffix:
            return self
        return self._replace(suffix=re.sub("c+", "c", self.suffix + suffix).replace("vc", "cv"))

    def __str__(self) -> str:
        return self.name + "*" * self.plain.suffix.count("*")


def convert_value(value: Value, target: Type | None) -> Value:
    """Converts a value to a type. The result is unknown if the value or the type is."""
    return convert(value, target.kind) if target else None


def same(left: Argument, right: Argument) -> bool | None:
    """Tells whether two types or constants are the same. Returns None if that is unknown."""
    if isinstance(left, Constant) and isinstance(right, Constant):
        return left.number == right.number
    if not (isinstance(left, Type) and isinstance(right, Type)):
        return None
    if left.is_exact and right.is_exact:
        return left == right
    left_base = _resolved_base(left)
    right_base = _resolved_base(right)
    if left_base and right_base and left_base != right_base:
        return False
    return None


def _resolved_base(type_: Type) -> Definition | str | None:
    """Returns the class, the enum or the built-in name that a type is made from, or None if it is none of these."""
    if type_.definition:
        return type_.definition
    return type_.name if type_.is_built_in else None


class Fit(enum.IntEnum):
    """Ranks how well an argument fits a parameter. Higher is better."""

    NONE = 0
    BY_CONSTRUCTOR = 1
    CONVERTS = 2
    EXACT = 3


def _without_qualifiers(type_: Type) -> Type:
    return type_._replace(suffix=re.sub("[cv]", "", type_.suffix))


def _pointer_fit(given: Type, wanted: Type) -> Fit | None:
    """Ranks a pointer to `given` against a pointer to `wanted`, where the two are not known to be the same."""
    if given.suffix.endswith("c") and not wanted.suffix.endswith(("c", "cv")):
        return Fit.NONE
    if wanted.plain == Type("void"):
        return Fit.CONVERTS
    is_same = same(_without_qualifiers(given), _without_qualifiers(wanted))
    if is_same is None:
        return None
    if is_same:
        return Fit.CONVERTS
    if given.definition and given.definition.signature:
        return None  # it may be a pointer to a derived class
    return Fit.NONE


def _is_half(type_: Type) -> bool:
    return type_.name in _HALF_TYPES and not type_.is_pointer


def fit(given: Type | None, wanted: Type | None, *, is_null: bool = False) -> Fit | None:
    """Ranks an argument's type against a parameter's. Returns None if the rank is unknown.

    `is_null` says that the argument is a null pointer constant. The caller must rule out conversions that the
    unit's own classes define.
    """
    if is_null and wanted and wanted.is_pointer:
        return Fit.CONVERTS
    if given is None or wanted is None:
        return None
    given = given.plain
    wanted = wanted.plain
    if same(given, wanted):
        return Fit.EXACT
    if given.pointee and wanted.pointee:
        return _pointer_fit(given.pointee, wanted.pointee)
    if not all(type_.is_built_in or type_.is_pointer for type_ in (given, wanted)):
        return None
    if given.is_arithmetic and wanted.is_arithmetic:
        return Fit.CONVERTS
    if given.is_pointer and wanted == Type("bool"):
        return Fit.CONVERTS
    if _is_half(given) and wanted.is_arithmetic:
        return Fit.BY_CONSTRUCTOR
    if _is_half(wanted) and given.is_arithmetic:
        return Fit.BY_CONSTRUCTOR
    return Fit.NONE
