"""Holds a call of a toolkit function, or a use of a toolkit template, against the forms that were measured."""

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

Fits = tuple[Fit | None, ...]

_KINDS = ("enum", "struct", "class")
_UNKNOWN_ARGUMENT = "the type of an argument could not be worked out"


def resolved(kind: Type | None, names: Names) -> Type | None:
    """Through the toolkit's typedefs, and without const."""
    if kind is None or kind.name == "?":
        return None
    name, stars = kind.name, kind.plain.suffix.count("*")
    for _ in range(8 if kind.definition is None else 0):
        if (meaning := names.meaning(name)) in ("", *_KINDS):
            break
        name, stars = meaning.rstrip("*"), stars + meaning.count("*")
    return kind._replace(name=types.built_in(name) or name if kind.definition is None else name, suffix="*" * stars)


@functools.lru_cache(maxsize=1 << 14)
def parameter_types(form: Overload, names: Names) -> tuple[Type | None, ...]:
    return tuple(resolved(Type(spelled.rstrip("*"), "*" * spelled.count("*")), names) for spelled in form.types)


def _fit(given: Type | None, is_null: bool, wanted: Type | None, names: Names) -> Fit | None:
    result = typeset.fit(given, wanted, is_null=is_null)
    if result is not None or given is None or wanted is None or given.definition:
        return result
    if given == wanted:
        return Fit.EXACT
    kinds = ["built-in" if one.is_built_in else names.meaning(one.name) for one in (given, wanted)]
    if "" in kinds or any(
        kind == "class" and not one.is_pointer for kind, one in zip(kinds, (given, wanted), strict=True)
    ):
        return None
    return Fit.CONVERTS if kinds[0] == "enum" and not given.is_pointer and wanted.is_arithmetic else Fit.NONE


def _beats(ours: Fits, theirs: Fits) -> bool:
    known = [(a, b) for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None]
    is_comparable = all((a is None) == (b is None) or a is Fit.EXACT for a, b in zip(ours, theirs, strict=True))
    return is_comparable and all(a >= b for a, b in known) and any(a is Fit.EXACT and b < a for a, b in known)


@functools.lru_cache(maxsize=1 << 12)
def _best(name: str, arguments: tuple[tuple[Type | None, bool], ...], names: Names) -> dict[Overload, Fits]:
    """Each argument is its type, and whether it is a null pointer."""
    ranked = {}
    for form in (form for form in names.forms(name) if len(form.types) == len(arguments)):
        pairs = zip(arguments, parameter_types(form, names), strict=True)
        if Fit.NONE not in (fits := tuple(_fit(*argument, wanted, names) for argument, wanted in pairs)):
            ranked[form] = fits
    distinct = set(ranked.values())
    beaten = {fits for fits in distinct if any(_beats(other, fits) for other in distinct)}
    return {form: fits for form, fits in ranked.items() if fits not in beaten}


def _deciding(
    form: Overload, given: Sequence[Type | None], fits: Sequence[Fit | None], rivals: Sequence[Overload]
) -> list[int]:
    """The arguments whose types are not known well enough to choose between this form and its rivals."""
    unclear = (n for n, fit in enumerate(fits) if fit is None and not (given[n] and "?" in form.types[n]))
    return [n for n in unclear if any(rival.types[n] != form.types[n] for rival in rivals)]


def _may_be(spelled: str, argument: str, scope: Scope) -> bool:
    """Among overloads, one for a special type is meant only by code that has that type about it."""
    stem = spelled.rstrip("*").removeprefix("__").removeprefix("nv_").removeprefix("unsigned ").removesuffix(" int")
    return stem != "?" and provenance.may_involve(argument, re.compile(re.escape(stem)), scope)


class ToolkitCall:
    """One call, and the forms that its arguments may select."""

    def __init__(self, name: str, arguments: Sequence[str], scope: Scope, names: Names) -> None:
        self._name = name
        self._names = names
        self._declared = names.presence(name).maybe
        forms = [form for form in names.forms(name) if len(form.types) == len(arguments)]
        is_plain = bool(forms) and not any("..." in text for text in arguments)
        given = [resolved(scope.type_of(text), names) for text in arguments] if is_plain else []
        are_null = (text in calls.NULLS for text in arguments)
        ranked = _best(name, tuple(zip(given, are_null, strict=True)), names) if is_plain else {}
        self._forms = list(ranked)
        # Where one form serves on every release, the others are overloads; where none does, the function changed.
        has_overloads = any(not self._declared - form.resolves for form in self._forms)
        self._plausible = []
        for form in filter(self._is_limited, ranked):
            deciding = _deciding(form, given, ranked[form], self._forms)
            if deciding and (not has_overloads or all(_may_be(form.types[n], arguments[n], scope) for n in deciding)):
                self._plausible.append(form)
        self._subject = f"{name}({', '.join(str(kind or '...') for kind in given)})"
        if len(arguments) > 3 and len(self._forms) == len(forms):
            self._subject = f"{name} with {len(arguments)} arguments"

    def _is_limited(self, form: Overload) -> bool:
        return bool(self._declared - (form.resolves & form.on_device & form.on_host))

    def _later_form(self, support: ReleaseSet) -> str:
        """How the function is called once these releases are over, if it was changed and not removed."""
        if not support or not (later := self._declared.after(support.newest)):
            return ""
        forms = [form for form in self._names.forms(self._name) if later.oldest in form.resolves]
        forms = [form for form in forms if support.newest not in form.resolves] or forms
        closest = min(forms, key=lambda form: ("?" in form.types, len(form.types)), default=None)
        return f"; it then takes ({', '.join(closest.types).replace('?', 'T')})" if closest else ""

    def _requirements(
        self, where: str, supports: dict[Overload, ReleaseSet], within: ReleaseSet
    ) -> Iterator[Requirement]:
        support = union(supports.values())
        subject, target = self._subject + where, self._names.target
        if supports and within - support:
            reason = wording.of_name(support, target) + self._later_form(support)
            yield Requirement(Cause.NAME, subject, reason, within - support)
        for form in self._plausible:
            spelled = f"{self._name}({', '.join(form.types)}){where}"
            if failing := within & support - supports[form]:
                yield Requirement(
                    Cause.NAME, spelled, wording.of_name(supports[form], target), failing, _UNKNOWN_ARGUMENT
                )

    def to_resolve(self) -> Iterator[Requirement]:
        return self._requirements("", {form: form.resolves for form in self._forms}, self._declared)

    def on_device(self) -> Iterator[Requirement]:
        return self._in_space(" in device code", {form: form.on_device for form in self._forms})

    def on_host(self) -> Iterator[Requirement]:
        doubt = "only the host pass rejects that, and a cubin is built without it"
        found = self._in_space(" in host code", {form: form.on_host for form in self._forms})
        return (one._replace(doubt=one.doubt or doubt) for one in found)

    def _in_space(self, where: str, supports: dict[Overload, ReleaseSet]) -> Iterator[Requirement]:
        if any(supports[form] != form.resolves for form in self._forms):
            yield from self._requirements(where, supports, union(form.resolves for form in self._forms))


def _matches(argument: Argument, spelled: str) -> bool | None:
    if spelled.isdigit():
        return argument.number == int(spelled) if isinstance(argument, Constant) else None
    if not isinstance(argument, Type):
        return None
    return argument.name.rpartition("::")[2] == (types.built_in(spelled) or spelled.rpartition("::")[2])


def of_specialisation(name: str, arguments: Sequence[Argument], names: Names) -> Iterator[Requirement]:
    arguments = [argument for argument in arguments if argument != Type("void")]
    fitting = {
        spelled: where
        for spelled, where in names.specialisations(name).items()
        if len(spelled) == len(arguments) and False not in map(_matches, arguments, spelled)
    }
    support, declared = union(fitting.values()), names.presence(name).maybe
    for spelled, where in fitting.items():
        if declared - where:
            doubt = "" if where == support else "its template arguments could not be worked out"
            subject = f"{name}<{', '.join(spelled)}>"
            yield Requirement(Cause.NAME, subject, wording.of_name(where, names.target), declared - where, doubt)
            return
