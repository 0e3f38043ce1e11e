"""Checks a call of a toolkit function, or a use of a toolkit template, against the overloads that were measured.

In the tables, "?" stands for a parameter whose type is a template parameter or is not known.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

from kbuild.checking.analysis.detect import provenance
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach import calls, typeset
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.typeset import Argument, Fit, Type
from kbuild.checking.analysis.reach.values import Constant
from kbuild.cuda import types, wording
from kbuild.cuda.catalog import Overload
from kbuild.cuda.names import Names
from kbuild.cuda.releases import ReleaseSet, union

# How well each argument fits its parameter; None where that is not known.
Fits = tuple[Fit | None, ...]

_TYPE_CATEGORIES = ("enum", "struct", "class")
_MOST_TYPEDEFS = 8
_UNKNOWN_ARGUMENT = "the type of an argument could not be worked out"


def canonical_type(declared: Type | None, names: Names) -> Type | None:
    """Returns the type with the toolkit's typedefs resolved and with `const` removed."""
    if declared is None or declared.name == "?":
        return None
    name = declared.name
    stars = declared.plain.suffix.count("*")
    if declared.definition is None:
        for _ in range(_MOST_TYPEDEFS):
            aliased = names.meaning(name)
            if not aliased or aliased in _TYPE_CATEGORIES:
                break
            name = aliased.rstrip("*")
            stars += aliased.count("*")
        name = types.built_in(name) or name
    return declared._replace(name=name, suffix="*" * stars)


@functools.lru_cache(maxsize=1 << 14)
def parameter_types(overload: Overload, names: Names) -> tuple[Type | None, ...]:
    declared = (Type(spelling.rstrip("*"), "*" * spelling.count("*")) for spelling in overload.types)
    return tuple(canonical_type(parameter, names) for parameter in declared)


def usable_everywhere(overload: Overload) -> ReleaseSet:
    """Returns the releases on which the overload exists and may be called in both device and host code."""
    return overload.resolves & overload.on_device & overload.on_host


def _category(cpp_type: Type, names: Names) -> str:
    """Returns "built-in", "enum", "struct" or "class", or "" for a type that the tables do not know."""
    return "built-in" if cpp_type.is_built_in else names.meaning(cpp_type.name)


def _fit(argument: Type | None, is_null: bool, parameter: Type | None, names: Names) -> Fit | None:
    """Returns how well an argument fits a parameter, using what the tables know of the toolkit's types."""
    result = typeset.fit(argument, parameter, is_null=is_null)
    if result is not None or argument is None or parameter is None or argument.definition:
        return result
    if argument == parameter:
        return Fit.EXACT
    for side in (argument, parameter):
        category = _category(side, names)
        may_convert = category == "class" and not side.is_pointer
        if not category or may_convert:
            return None
    is_enum_value = _category(argument, names) == "enum" and not argument.is_pointer
    return Fit.CONVERTS if is_enum_value and parameter.is_arithmetic else Fit.NONE


def _beats(fits: Fits, rival_fits: Fits) -> bool:
    """Tells whether one overload is surely a better match than a rival."""
    is_better = False
    for fit, rival_fit in zip(fits, rival_fits, strict=True):
        if fit is not None and rival_fit is not None:
            if fit < rival_fit:
                return False
            if fit is Fit.EXACT and rival_fit < fit:
                is_better = True
        elif fit is not rival_fit and fit is not Fit.EXACT:
            return False  # one of the two is unknown, and only an exact fit is surely no worse than that
    return is_better


@functools.lru_cache(maxsize=1 << 12)
def _best_overloads(name: str, arguments: tuple[tuple[Type | None, bool], ...], names: Names) -> dict[Overload, Fits]:
    """Returns the viable overloads that no other beats. Each argument is its type, and whether it is a null pointer."""
    viable = {}
    for overload in names.forms(name):
        if len(overload.types) != len(arguments):
            continue
        pairs = zip(arguments, parameter_types(overload, names), strict=True)
        fits = tuple(_fit(argument, is_null, parameter, names) for (argument, is_null), parameter in pairs)
        if Fit.NONE not in fits:
            viable[overload] = fits
    distinct = set(viable.values())
    beaten = {fits for fits in distinct if any(_beats(rival_fits, fits) for rival_fits in distinct)}
    return {overload: fits for overload, fits in viable.items() if fits not in beaten}


def _deciding_arguments(
    overload: Overload, argument_types: Sequence[Type | None], fits: Fits, rivals: Sequence[Overload]
) -> list[int]:
    """Returns the index of each argument whose type is too little known to choose between an overload and a rival."""
    indexes = []
    for index, fit in enumerate(fits):
        if fit is not None:
            continue
        parameter = overload.types[index]
        if argument_types[index] and "?" in parameter:
            continue
        if any(rival.types[index] != parameter for rival in rivals):
            indexes.append(index)
    return indexes


def _may_have_type(type_name: str, argument: str, scope: Scope) -> bool:
    """Tells whether the declarations behind an argument mention a type. Only then may its overload be meant."""
    stem = type_name.rstrip("*").removeprefix("__").removeprefix("nv_").removeprefix("unsigned ").removesuffix(" int")
    return stem != "?" and provenance.may_involve(argument, re.compile(re.escape(stem)), scope)


class ToolkitCall:
    """Finds the overloads that one call may select, and yields the requirements that follow from them."""

    def __init__(self, name: str, arguments: Sequence[str], scope: Scope, names: Names) -> None:
        self._name = name
        self._names = names
        self._declared_on = names.presence(name).maybe
        same_arity = [overload for overload in names.forms(name) if len(overload.types) == len(arguments)]
        argument_types: list[Type | None] = []
        best: dict[Overload, Fits] = {}
        if same_arity and not any("..." in text for text in arguments):
            argument_types = [canonical_type(scope.type_of(text), names) for text in arguments]
            are_null = (text in calls.NULLS for text in arguments)
            best = _best_overloads(name, tuple(zip(argument_types, are_null, strict=True)), names)
        self._candidates = list(best)
        # If one candidate exists on every release, the others are true overloads. Otherwise the function changed.
        has_overloads = any(not self._declared_on - overload.resolves for overload in self._candidates)
        self._plausible = []  # the limited overloads that an argument of unknown type may select
        for overload in filter(self._is_limited, best):
            deciding = _deciding_arguments(overload, argument_types, best[overload], self._candidates)
            if not deciding:
                continue
            if not has_overloads or all(_may_have_type(overload.types[n], arguments[n], scope) for n in deciding):
                self._plausible.append(overload)
        if len(arguments) > 3 and len(self._candidates) == len(same_arity):
            self._subject = f"{name} with {len(arguments)} arguments"
        else:
            self._subject = f"{name}({', '.join(str(argument or '...') for argument in argument_types)})"

    def _is_limited(self, overload: Overload) -> bool:
        return bool(self._declared_on - usable_everywhere(overload))

    def _later_signature(self, support: ReleaseSet) -> str:
        """Returns a clause that gives the function's parameters after these releases, or "" if it was removed."""
        if not support:
            return ""
        later = self._declared_on.after(support.newest)
        if not later:
            return ""
        overloads = [overload for overload in self._names.forms(self._name) if later.oldest in overload.resolves]
        added = [overload for overload in overloads if support.newest not in overload.resolves]
        if not overloads:
            return ""
        simplest = min(added or overloads, key=lambda overload: ("?" in overload.types, len(overload.types)))
        return f"; it then takes ({', '.join(simplest.types).replace('?', 'T')})"

    def _requirements(
        self, suffix: str, supports: dict[Overload, ReleaseSet], within: ReleaseSet
    ) -> Iterator[Requirement]:
        """Yields a certain requirement where no candidate works, and a doubtful one for each plausible overload."""
        support = union(supports.values())
        target = self._names.target
        if supports and within - support:
            reason = wording.name_availability(support, target) + self._later_signature(support)
            yield Requirement(Cause.NAME, self._subject + suffix, reason, within - support)
        for overload in self._plausible:
            if failing := (within & support) - supports[overload]:
                subject = f"{self._name}({', '.join(overload.types)}){suffix}"
                reason = wording.name_availability(supports[overload], target)
                yield Requirement(Cause.NAME, subject, reason, failing, _UNKNOWN_ARGUMENT)

    def resolution_requirements(self) -> Iterator[Requirement]:
        """Yields the requirements for a matching overload to exist."""
        return self._requirements("", {overload: overload.resolves for overload in self._candidates}, self._declared_on)

    def device_requirements(self) -> Iterator[Requirement]:
        """Yields the requirements for the call to be allowed in device code."""
        supports = {overload: overload.on_device for overload in self._candidates}
        return self._space_requirements(" in device code", supports)

    def host_requirements(self) -> Iterator[Requirement]:
        """Yields the requirements for the call to be allowed in host code. They are all doubtful."""
        doubt = "only the host pass rejects that, and a cubin is built without it"
        supports = {overload: overload.on_host for overload in self._candidates}
        for requirement in self._space_requirements(" in host code", supports):
            yield requirement._replace(doubt=requirement.doubt or doubt)

    def _space_requirements(self, suffix: str, supports: dict[Overload, ReleaseSet]) -> Iterator[Requirement]:
        if any(supports[overload] != overload.resolves for overload in self._candidates):
            yield from self._requirements(suffix, supports, union(overload.resolves for overload in self._candidates))


def _may_match(argument: Argument, spelling: str) -> bool:
    """Tells whether a template argument may be the one that the tables spell. An unknown argument may be any."""
    if spelling.isdigit():
        return not isinstance(argument, Constant) or argument.number == int(spelling)
    if not isinstance(argument, Type):
        return True
    return argument.name.rpartition("::")[2] == (types.built_in(spelling) or spelling.rpartition("::")[2])


def specialisation_requirements(name: str, arguments: Sequence[Argument], names: Names) -> Iterator[Requirement]:
    """Yields a requirement for the first specialisation that the arguments may select and that some release lacks."""
    arguments = [argument for argument in arguments if argument != Type("void")]
    matching = {
        spellings: support
        for spellings, support in names.specialisations(name).items()
        if len(spellings) == len(arguments) and all(map(_may_match, arguments, spellings))
    }
    any_support = union(matching.values())
    declared_on = names.presence(name).maybe
    for spellings, support in matching.items():
        if declared_on - support:
            doubt = "" if support == any_support else "its template arguments could not be worked out"
            subject = f"{name}<{', '.join(spellings)}>"
            yield Requirement(
                Cause.NAME, subject, wording.name_availability(support, names.target), declared_on - support, doubt
            )
            return
