"""C++ types, as far as overloads and specialisations need them. None is a type that is not known."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from typing import NamedTuple, Union

from kbuild.checking.analysis.reach.definitions import Definition, Kind
from kbuild.checking.analysis.reach.values import AGGREGATE, POINTER, Constant, Term
from kbuild.cuda import types

Argument = Union["Type", Constant, None]
# The arguments of templates and of a call, by their parameters' names.
Bindings = Mapping[str, Union["Type", Constant, Term, None]]

_BOUND = re.compile(r"\[(\d*)\]")
_HALVES = ("__half", "__nv_bfloat16")


class Type(NamedTuple):
    name: str
    suffix: str = ""  # from the inside out: "c" for const, "v" for volatile, "*" and "[8]"
    definition: Definition | None = None  # the class, the primary template or the enum, if it is the unit's own
    arguments: tuple[Argument, ...] = ()
    outer: tuple[tuple[str, Argument], ...] = ()  # the bindings of the templates that it is a member of

    @property
    def is_built_in(self) -> bool:
        return self.definition is None and types.built_in(self.name) is not None

    @property
    def is_exact(self) -> bool:
        """Is every type that is spelled otherwise another type?"""
        if self.definition is None:
            return self.is_built_in and "[]" not in self.suffix
        parts = (*self.arguments, *(bound for _, bound in self.outer))
        return all(part.is_exact if isinstance(part, Type) else part is not None for part in parts)

    @property
    def plain(self) -> Type:
        """The type as a function takes it by value: without its own const, and an array as a pointer."""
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
        """What a value of this type is to the evaluator."""
        if self.is_pointer or self.is_arithmetic:
            return POINTER if self.is_pointer else self.name
        if self.definition and self.definition.kind is Kind.ENUM:
            return types.built_in(self.definition.signature or "int") or AGGREGATE
        return AGGREGATE

    @property
    def size(self) -> int | None:
        _, star, bounds = self.suffix.rpartition("*")
        size = 8 if star else types.size(self.name) if self.definition is None else None
        for bound in _BOUND.findall(bounds):
            size = size * int(bound) if size and bound else None
        return size or None

    def with_suffix(self, suffix: str) -> Type:
        return self._replace(suffix=re.sub("c+", "c", self.suffix + suffix).replace("vc", "cv")) if suffix else self

    def __str__(self) -> str:
        return self.name + "*" * self.plain.suffix.count("*")


def same(left: Argument, right: Argument) -> bool | None:
    if isinstance(left, Constant) and isinstance(right, Constant):
        return left.number == right.number
    if not (isinstance(left, Type) and isinstance(right, Type)):
        return None
    if left.is_exact and right.is_exact:
        return left == right
    known = [one.definition or one.name for one in (left, right) if one.definition or one.is_built_in]
    return False if len(known) == 2 and known[0] != known[1] else None


class Fit(enum.IntEnum):
    """How well an argument fits a parameter."""

    NONE = 0
    BY_CONSTRUCTOR = 1
    CONVERTS = 2
    EXACT = 3


def _pointer_fit(given: Type, wanted: Type) -> Fit | None:
    if given.suffix.endswith("c") and not wanted.suffix.endswith(("c", "cv")):
        return Fit.NONE
    if wanted.plain == Type("void"):
        return Fit.CONVERTS
    alike = same(*(one._replace(suffix=re.sub("[cv]", "", one.suffix)) for one in (given, wanted)))
    if alike is False and given.definition and given.definition.signature:
        return None  # it may be a pointer to a derived class
    return None if alike is None else Fit.CONVERTS if alike else Fit.NONE


def fit(given: Type | None, wanted: Type | None, *, is_null: bool = False) -> Fit | None:
    """Ranks an argument against a parameter; None if that cannot be told.

    The caller must rule out conversions that the unit's own classes define.
    """
    if is_null and wanted and wanted.is_pointer:
        return Fit.CONVERTS
    if given is None or wanted is None:
        return None
    given, wanted = given.plain, wanted.plain
    if same(given, wanted):
        return Fit.EXACT
    if given.pointee and wanted.pointee:
        return _pointer_fit(given.pointee, wanted.pointee)
    if not all(one.is_built_in or one.is_pointer for one in (given, wanted)):
        return None
    if (given.is_arithmetic and wanted.is_arithmetic) or (given.is_pointer and wanted == Type("bool")):
        return Fit.CONVERTS
    for half, other in ((given, wanted), (wanted, given)):
        if half.name in _HALVES and not half.is_pointer and other.is_arithmetic:
            return Fit.BY_CONSTRUCTOR
    return Fit.NONE
