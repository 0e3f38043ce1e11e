"""The sites that toolkit names make: types, functions, macros and wrappers that some release lacks."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set

from kbuild.checking.analysis.detect import call_sites
from kbuild.checking.analysis.detect.call_sites import ToolkitCall
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, View, When, fixed
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach import calls, namespaces
from kbuild.checking.analysis.reach.calls import Use
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, Kind
from kbuild.checking.analysis.reach.grounds import Answers
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.sections import Section
from kbuild.checking.analysis.reach.statements import Construct
from kbuild.checking.analysis.settings import Deprecations
from kbuild.cuda import wording
from kbuild.cuda.names import Names, absence
from kbuild.cuda.releases import ReleaseSet, union
from kbuild.project.sources.text import words

_INLINE = {"inline", "__inline__", "__forceinline__", "static", "constexpr", "__host__"}
_QUALIFIED = re.compile(r"\s*::\s*([\w$]+)")
_DECLARES = re.compile(r"\s*[A-Za-z_$]")
_DECLARES_ANYTHING = re.compile(r"[\s*&]*[A-Za-z_$]")


class _Occurrence:
    """One place that names one of the toolkit's names."""

    def __init__(self, view: View, name: str, use: Use, scope: Scope, doubt: str) -> None:
        self._view, self._names = view, view.names
        self._name, self._use, self._scope = name, use, scope
        self._doubt = doubt
        self._position, self._holder = scope.position - 1, scope.definition
        self._is_code = self._holder.kind is Kind.FUNCTION and self._position >= self._holder.body

    def _claim(self, requirement: Requirement) -> Claim:
        return Claim(self._position, len(self._use.name), requirement._replace(doubt=requirement.doubt or self._doubt))

    def _lambdas(self) -> list[str]:
        around = self._view.program.statements.around(self._holder, self._position) if self._is_code else ()
        return [self._view.text[slice(*one.header)] for one in around if one.form is Construct.LAMBDA]

    def _when(self) -> When:
        """nvcc reads a template's body only to instantiate it, and its declaration at once, calls aside."""
        is_deferred = self._is_code or self._use.arguments is not None
        is_deferred = is_deferred or (self._holder.kind is Kind.VARIABLE and self._position > self._holder.body)
        if not is_deferred:
            return When.PARSED
        return self._when_called() if self._use.arguments is not None and not self._use.joint else When.DEFINED

    def _when_called(self) -> When:
        scope, named = self._scope, words(" ".join(self._use.arguments or ()))
        declared = (one.type for word in named if (one := scope.local(word) or scope.parameter(word)))
        is_dependent = self._holder.is_generic and any(map(scope.is_template_parameter, words(" ".join(declared))))
        return When.DEPENDENT if is_dependent else When.INSTANTIATED

    def _absence(self) -> Iterator[Requirement]:
        names, name = self._names, self._name
        declared, surely, maybe = names.presence(name)
        yield Requirement(Cause.NAME, name, absence(name, declared, names.target), names.available - declared)
        if unseen := declared - surely:
            reason = f"is not declared by these includes in CUDA {unseen}"
            home = names.home(name, unseen)
            reason += f"; include <{home}>" if "__" not in home and "detail" not in home else ""
            yield Requirement(Cause.NAME, name, reason, declared - maybe)
            yield Requirement(
                Cause.NAME, name, reason, maybe - surely, "it may be declared there in part, or under a condition"
            )

    def _deprecation(self) -> Requirement:
        """The device pass reports only what device functions declare and call; the rest is the host compiler's."""
        view, use = self._view, self._use
        where = self._names.deprecated(self._name) & self._names.presence(self._name).maybe
        declares = (
            _DECLARES_ANYTHING.match(view.text, use.end)
            and view.program.variables.open_parenthesis(self._position) is None
        )
        is_reported = self._is_code and view.runs_on_device(self._holder) and (declares or use.arguments is not None)
        is_fatal = view.run.settings.deprecations is Deprecations.FAIL and not view.run.tunes_diagnostics
        is_silenced = any("DEPRECAT" in name for name in view.run.environment.own)
        doubt = (
            "" if is_reported and is_fatal and not is_silenced else "the warning may not be given, or not be an error"
        )
        reason = f"is deprecated in CUDA {where}, and warnings are errors"
        return Requirement(Cause.NAME, self._name, reason, where, doubt)

    def _of_call(self, judge: Callable[[ToolkitCall], Iterable[Requirement]], arrival: Arrival) -> Iterator[Claim]:
        return map(self._claim, judge(ToolkitCall(self._name, self._use.arguments or (), arrival.scope, self._names)))

    def _of_template(self, arrival: Arrival) -> Iterator[Claim]:
        arguments = arrival.scope.arguments(self._use.template_arguments or "")
        makes_object = self._is_code and _DECLARES.match(self._view.text, self._use.end)
        for found in call_sites.of_specialisation(self._name, arguments, self._names):
            yield self._claim(
                found if makes_object else found._replace(doubt=found.doubt or "it may never be instantiated")
            )

    def _depending_on_types(self, when: When, claims: Callable[[Arrival], Iterable[Claim]]) -> Iterator[Site]:
        """What cannot fail whatever the template's arguments are needs no walk."""
        risk = union(claim.requirement.fails_on for claim in claims(Arrival(self._scope)))
        if risk:
            yield Site(self._position, when, risk, claims)

    def _call_sites(self) -> Iterator[Site]:
        def judged(judge: Callable[[ToolkitCall], Iterable[Requirement]]) -> Callable[[Arrival], Iterator[Claim]]:
            return functools.partial(self._of_call, judge)

        yield from self._depending_on_types(self._when_called(), judged(ToolkitCall.to_resolve))
        if not self._is_code:
            return
        specifiers = self._view.program.specifiers(self._holder, thoroughly=True)
        statements = self._view.program.statements
        if self._view.runs_on_device(self._holder) or statements.is_in_device_lambda(self._holder, self._position):
            # nvcc looks at the calls of every device function that is visible outside the unit.
            is_visible = not (
                specifiers & _INLINE or self._holder.record or self._holder.is_anonymous or self._lambdas()
            )
            yield from self._depending_on_types(
                When.INSTANTIATED if is_visible and not self._holder.is_generic else When.EMITTED,
                judged(ToolkitCall.on_device),
            )
        else:
            yield from self._depending_on_types(When.DEPENDENT, judged(ToolkitCall.on_host))

    def sites(self) -> Iterator[Site]:
        names, name, use = self._names, self._name, self._use
        if use.arguments is not None and any("auto" in header for header in self._lambdas()):
            self._doubt = self._doubt or "it is called in a generic lambda"
        requirements = list(self._absence())
        if self._view.run.settings.deprecations is not Deprecations.PASS:
            requirements.append(self._deprecation())
        for requirement in requirements:
            if requirement.fails_on:
                yield fixed(self._position, self._when(), self._claim(requirement), requirement)
        if use.template_arguments is not None and names.specialisations(name):
            yield from self._depending_on_types(When.INSTANTIATED, self._of_template)
        if use.arguments is None:
            return
        forms = [form for form in names.forms(name) if len(form.types) == len(use.arguments)]
        limits = (self._view.releases - (form.resolves & form.on_device & form.on_host) for form in forms)
        if use.template_arguments is None and any(limits):
            yield from self._call_sites()
        support = names.assembles(name, len(use.arguments))
        if failing := names.presence(name).maybe - support:
            requirement = Requirement(
                Cause.NAME, name, wording.of_name(support & names.presence(name).maybe, names.target), failing
            )
            yield fixed(self._position, When.EMITTED, self._claim(requirement), requirement)


def _is_own(use: Use, scope: Scope) -> bool:
    """Does the name mean something that the unit declares?"""
    if not use.joint and scope.is_local_name(use.name):
        return True
    if not scope.program.outline.named(use.name):
        return False
    found = scope.find(use.holder if use.joint else None, use.name)
    others = [one for one in found.definitions if one.name_at != scope.position - 1]
    if others and use.arguments is not None and all(one.kind in CALLABLE for one in others):
        return bool(calls.callees(use, scope))
    return bool(others) and (
        found.is_sure or not use.joint or not set(namespaces.path_of(use.holder)) & set(namespaces.EXTERNAL)
    )


def _meaning(use: Use, scope: Scope, view: View) -> str | None:
    """The toolkit's name that this use means, if it means one."""
    if use.joint in (".", "->") or "<" in use.holder or "(" in use.holder:
        return None
    # A plain word that is neither called nor a template is more likely the name of some variable.
    is_applied = use.arguments is not None or use.template_arguments is not None or view.text.startswith("{", use.end)
    if not use.holder and view.names.has(use.name):
        return use.name if is_applied or not (use.name.isalpha() and use.name.islower()) else None
    spaces, path = view.program.namespaces, namespaces.path_of(use.holder)
    here = spaces.of(scope.definition)
    if path[:1] == ("std",) and here[:1] != ("cuda",):
        return None
    if use.joint:
        prefixes = spaces.meanings(path, here, scope.position) if path else []
    else:
        prefixes = spaces.opened(here, scope.position) if is_applied or use.name[0].isupper() else []
        prefixes = [] if ("std",) in prefixes and use.name.islower() else prefixes
    meanings = {name for prefix in prefixes if view.names.has(name := "::".join((*prefix, use.name)))}
    return meanings.pop() if len(meanings) == 1 else None


def _doubt_about(name: str, use: Use, view: View) -> str:
    environment = view.run.environment
    if switch := next((one for one in sorted(view.names.switches(name)) if environment.own.get(one)), None):
        return f"{switch} changes what its header declares"
    if "::" not in name and environment.missing:
        return f"{environment.missing[0]} was not found, and may declare it"
    if use.name in environment.tainted or ("::" not in name and use.name in view.hidden_words):
        return "a branch of an `#if` that could not be evaluated may declare it"
    return "it may be another namespace's function" if "::" in name and not use.joint and use.name.islower() else ""


def _redefinition(definition: Definition, view: View) -> Iterator[Site]:
    """A stand-in for something that newer toolkits define themselves."""
    name, names = definition.name, view.names
    if (
        definition.namespace
        or definition.record
        or definition.is_anonymous
        or definition.qualifier
        or definition.template is not None
    ):
        return
    clash, doubt = (
        names.presence(name).surely & view.names.seen_headers.of_homes(names.seen_headers.homes(name)).surely,
        "",
    )
    if definition.kind is Kind.FUNCTION and "__device__" in definition.specifiers:
        scope = view.scope_at(definition.name_at)
        kinds = tuple(call_sites.resolved(scope.type(parameter.type), names) for parameter in definition.parameters)
        forms = [
            form for form in names.forms(name) if call_sites.parameter_types(form, names) == kinds and None not in kinds
        ]
        if names.forms(name):
            clash &= union(form.resolves for form in forms)
        if not names.forms(name):
            doubt = "it may be another overload"
    elif definition.kind is not Kind.RECORD or names.meaning(name) not in ("struct", "class"):
        return
    if clash:
        reason = f"is defined here, and by the toolkit too in CUDA {clash}"
        claim = Claim(definition.name_at, len(name), Requirement(Cause.NAME, name, reason, clash, doubt))
        yield fixed(definition.name_at, When.PARSED, claim)


def _positions(view: View, section: Section, suspects: Set[str]) -> Iterator[tuple[int, str]]:
    """Words such as `size` are everywhere, so a qualified name is looked for behind the toolkit's namespaces."""
    plain = {name for name in suspects if "::" not in name}
    qualified = {name.rpartition("::")[2] for name in suspects - plain}
    is_opened = bool(qualified) and view.program.namespaces.opens_toolkit
    for word in plain | qualified if is_opened else plain:
        yield from ((position, word) for position in view.outline.occurrences_in(section, word))
    if qualified and not is_opened:
        for root in section.words.intersection((*namespaces.EXTERNAL[1:], *view.program.namespaces.aliases)):
            for position in view.outline.occurrences_in(section, root):
                position += len(root)
                while step := _QUALIFIED.match(view.text, position):
                    if step[1] in qualified:
                        yield (step.start(1), step[1])
                    position = step.end()


def _at(view: View, position: int, word: str, suspects: Set[str]) -> Iterator[Site]:
    if view.text[position - 1] == ".":
        return
    use, scope = calls.use_at(view.text, position, word), view.scope_at(position + 1)
    name = _meaning(use, scope, view)
    if name is None or name not in suspects:
        return
    if scope.definition.name_at == position and scope.definition.kind is not Kind.USING:
        yield from _redefinition(scope.definition, view)
    elif not _is_own(use, scope):
        yield from _Occurrence(view, name, use, scope, _doubt_about(name, use, view)).sites()


def _with_sites(view: View, section: Section, suspects: Set[str]) -> list[tuple[str, int]]:
    found = sorted((word, position) for position, word in _positions(view, section, suspects))
    return [(word, position) for word, position in found if any(_at(view, position, word, suspects))]


class _UsesWithSites(dict[tuple[Names, ReleaseSet, frozenset[str]], Answers[list[tuple[str, int]]]]):
    """Where the suspects that stand in a section give rise to a site."""


def find(view: View, suspects: Set[str]) -> Iterator[Site]:
    """Nearly every use of a suspect is harmless, and for a header that is found out once."""
    by_word = defaultdict(list)
    for name in suspects:
        by_word[name.rpartition("::")[2]].append(name)
    wanted, places = by_word.keys() - view.run.environment.own.keys(), []
    for section in view.outline.sections:
        if here := frozenset(name for word in wanted & section.words for name in by_word[word]):
            answers = section.memo.part(_UsesWithSites).setdefault((view.names, view.releases, here), Answers())
            places += view.once(answers, functools.partial(_with_sites, view, section, here), section)
    for word, position in sorted(places):
        yield from _at(view, position, word, suspects)
