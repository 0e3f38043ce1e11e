"""Finds the sites that use a toolkit name that some release lacks: a type, a function, a macro or a PTX wrapper."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set

from kbuild.checking.analysis.detect import call_sites
from kbuild.checking.analysis.detect.call_sites import ToolkitCall
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, UnitView, When, fixed_site
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach import calls, namespaces
from kbuild.checking.analysis.reach.calls import Use
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, DefinitionKind
from kbuild.checking.analysis.reach.grounds import AnswerCache
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.sections import Section
from kbuild.checking.analysis.reach.statements import Construct
from kbuild.checking.analysis.settings import Deprecations
from kbuild.cuda import wording
from kbuild.cuda.names import Names, describe_absence
from kbuild.cuda.releases import ReleaseSet, union
from kbuild.project.sources.text import words

_INLINE = {"inline", "__inline__", "__forceinline__", "static", "constexpr", "__host__"}
_QUALIFIED = re.compile(r"\s*::\s*([\w$]+)")
_DECLARES = re.compile(r"\s*[A-Za-z_$]")
_DECLARES_ANYTHING = re.compile(r"[\s*&]*[A-Za-z_$]")

_CallCheck = Callable[[ToolkitCall], Iterable[Requirement]]


class _Occurrence:
    """Makes the sites for one use of a toolkit name."""

    def __init__(self, view: UnitView, name: str, use: Use, scope: Scope, doubt: str) -> None:
        """`scope` is at the second character of the name."""
        self._view = view
        self._names = view.names
        self._name = name
        self._use = use
        self._scope = scope
        self._doubt = doubt
        self._position = scope.position - 1
        self._holder = scope.definition
        self._is_in_body = self._holder.kind is DefinitionKind.FUNCTION and self._position >= self._holder.body

    def _claim(self, requirement: Requirement) -> Claim:
        return Claim(self._position, len(self._use.name), requirement._replace(doubt=requirement.doubt or self._doubt))

    def _lambda_headers(self) -> list[str]:
        """Returns the header of each lambda around the use."""
        if not self._is_in_body:
            return []
        enclosing = self._view.program.statements.around(self._holder, self._position)
        return [self._view.text[slice(*outer.header)] for outer in enclosing if outer.form is Construct.LAMBDA]

    def _when(self) -> When:
        """Returns when a missing name counts.

        nvcc checks a template's declaration at once, except for calls. It checks the body only to instantiate it.
        """
        if self._use.arguments is not None:
            return When.DEFINED if self._use.joint else self._when_called()
        is_in_initialiser = self._holder.kind is DefinitionKind.VARIABLE and self._position > self._holder.body
        return When.DEFINED if self._is_in_body or is_in_initialiser else When.PARSED

    def _when_called(self) -> When:
        """Returns when a call counts, which depends on whether its arguments have dependent types."""
        scope = self._scope
        if not self._holder.is_generic:
            return When.INSTANTIATED
        declared_types = []
        for word in words(" ".join(self._use.arguments or ())):
            if variable := scope.local(word) or scope.parameter(word):
                declared_types.append(variable.type)
        is_dependent = any(map(scope.is_template_parameter, words(" ".join(declared_types))))
        return When.DEPENDENT if is_dependent else When.INSTANTIATED

    def _absence_requirements(self) -> Iterator[Requirement]:
        """Yields the requirements for the name to exist, and for the included headers to declare it."""
        names = self._names
        name = self._name
        declared, surely_visible, maybe_visible = names.presence(name)
        yield Requirement(Cause.NAME, name, describe_absence(name, declared, names.target), names.available - declared)
        if unseen := declared - surely_visible:
            reason = f"is not declared by these includes in CUDA {unseen}"
            header = names.home(name, unseen)
            if "__" not in header and "detail" not in header:
                reason += f"; include <{header}>"
            yield Requirement(Cause.NAME, name, reason, declared - maybe_visible)
            doubt = "it may be declared there in part, or under a condition"
            yield Requirement(Cause.NAME, name, reason, maybe_visible - surely_visible, doubt)

    def _deprecation_requirement(self) -> Requirement:
        """Returns the requirement that the name is not deprecated, for a build in which warnings may be errors.

        The device pass warns only of what device functions declare and call. The rest is up to the host compiler.
        """
        view = self._view
        use = self._use
        deprecated_on = self._names.deprecated(self._name) & self._names.presence(self._name).maybe
        is_declaration = (
            _DECLARES_ANYTHING.match(view.text, use.end)
            and view.program.variables.open_parenthesis(self._position) is None
        )
        is_declaration_or_call = is_declaration or use.arguments is not None
        is_reported = self._is_in_body and view.runs_on_device(self._holder) and is_declaration_or_call
        is_fatal = view.run.settings.deprecations is Deprecations.FAIL and not view.run.tunes_diagnostics
        is_silenced = any("DEPRECAT" in name for name in view.run.environment.unit_macros)
        is_certain = is_reported and is_fatal and not is_silenced
        doubt = "" if is_certain else "the warning may not be given, or not be an error"
        reason = f"is deprecated in CUDA {deprecated_on}, and warnings are errors"
        return Requirement(Cause.NAME, self._name, reason, deprecated_on, doubt)

    def _call_claims(self, check: _CallCheck, arrival: Arrival) -> Iterator[Claim]:
        return map(self._claim, check(ToolkitCall(self._name, self._use.arguments or (), arrival.scope, self._names)))

    def _template_claims(self, arrival: Arrival) -> Iterator[Claim]:
        arguments = arrival.scope.arguments(self._use.template_arguments or "")
        declares_object = self._is_in_body and _DECLARES.match(self._view.text, self._use.end)
        for requirement in call_sites.specialisation_requirements(self._name, arguments, self._names):
            if not declares_object and not requirement.doubt:
                requirement = requirement._replace(doubt="it may never be instantiated")
            yield self._claim(requirement)

    def _type_dependent_sites(self, when: When, claims: Callable[[Arrival], Iterable[Claim]]) -> Iterator[Site]:
        """Yields a site unless the use cannot fail whatever the template arguments are, and so needs no walk."""
        risk = union(claim.requirement.fails_on for claim in claims(Arrival(self._scope)))
        if risk:
            yield Site(self._position, when, risk, claims)

    def _call_sites(self) -> Iterator[Site]:
        """Yields the sites for choosing an overload, and for calling it from device or host code."""

        def sites(when: When, check: _CallCheck) -> Iterator[Site]:
            return self._type_dependent_sites(when, functools.partial(self._call_claims, check))

        yield from sites(self._when_called(), ToolkitCall.resolution_requirements)
        if not self._is_in_body:
            return
        holder = self._holder
        specifiers = self._view.program.specifiers(holder, thoroughly=True)
        statements = self._view.program.statements
        if self._view.runs_on_device(holder) or statements.is_in_device_lambda(holder, self._position):
            # nvcc checks the calls of every device function that is visible outside the unit, even if none is called.
            is_internal = specifiers & _INLINE or holder.record or holder.is_anonymous or self._lambda_headers()
            when = When.EMITTED if is_internal or holder.is_generic else When.INSTANTIATED
            yield from sites(when, ToolkitCall.device_requirements)
        else:
            yield from sites(When.DEPENDENT, ToolkitCall.host_requirements)

    def sites(self) -> Iterator[Site]:
        names = self._names
        name = self._name
        use = self._use
        if use.arguments is not None and any("auto" in header for header in self._lambda_headers()):
            self._doubt = self._doubt or "it is called in a generic lambda"
        requirements = list(self._absence_requirements())
        if self._view.run.settings.deprecations is not Deprecations.PASS:
            requirements.append(self._deprecation_requirement())
        for requirement in requirements:
            if requirement.fails_on:
                yield fixed_site(self._position, self._when(), self._claim(requirement), requirement)
        if use.template_arguments is not None and names.specialisations(name):
            yield from self._type_dependent_sites(When.INSTANTIATED, self._template_claims)
        if use.arguments is None:
            return
        overloads = [overload for overload in names.forms(name) if len(overload.types) == len(use.arguments)]
        if use.template_arguments is None and any(
            self._view.releases - call_sites.usable_everywhere(overload) for overload in overloads
        ):
            yield from self._call_sites()
        assembles_on = names.assembles(name, len(use.arguments))
        visible_on = names.presence(name).maybe
        if failing := visible_on - assembles_on:
            reason = wording.name_availability(assembles_on & visible_on, names.target)
            requirement = Requirement(Cause.NAME, name, reason, failing)
            yield fixed_site(self._position, When.EMITTED, self._claim(requirement), requirement)


def _is_declared_by_unit(use: Use, scope: Scope) -> bool:
    """Tells whether the name refers to something that the unit declares."""
    if not use.joint and scope.is_local_name(use.name):
        return True
    if not scope.program.outline.named(use.name):
        return False
    lookup = scope.find(use.holder if use.joint else None, use.name)
    definitions = [definition for definition in lookup.definitions if definition.name_at != scope.position - 1]
    if not definitions:
        return False
    if use.arguments is not None and all(definition.kind in CALLABLE for definition in definitions):
        return bool(calls.callees(use, scope))
    if lookup.is_sure or not use.joint:
        return True
    return set(namespaces.path_of(use.holder)).isdisjoint(namespaces.EXTERNAL)


def _toolkit_name(use: Use, scope: Scope, view: UnitView) -> str | None:
    """Returns the qualified toolkit name that a use refers to, or None if it refers to none or is ambiguous."""
    if use.joint in (".", "->") or "<" in use.holder or "(" in use.holder:
        return None
    is_applied = use.arguments is not None or use.template_arguments is not None or view.text.startswith("{", use.end)
    if not use.holder and view.names.has(use.name):
        # A plain word that is neither called nor a template is more likely the name of some variable.
        is_plain_word = use.name.isalpha() and use.name.islower()
        return use.name if is_applied or not is_plain_word else None
    unit_namespaces = view.program.namespaces
    qualifier = namespaces.path_of(use.holder)
    current = unit_namespaces.namespace_of(scope.definition)
    if qualifier[:1] == ("std",) and current[:1] != ("cuda",):
        return None
    if use.joint:
        if not qualifier:
            return None
        prefixes = unit_namespaces.meanings(qualifier, current, scope.position)
    else:
        if not is_applied and not use.name[0].isupper():
            return None
        prefixes = unit_namespaces.opened(current, scope.position)
        if ("std",) in prefixes and use.name.islower():
            return None
    qualified_names = {"::".join((*prefix, use.name)) for prefix in prefixes}
    matches = list(filter(view.names.has, qualified_names))
    return matches[0] if len(matches) == 1 else None


def _doubt_about(name: str, use: Use, view: UnitView) -> str:
    """Returns why the compiler may find another declaration of the name than the tables have, or ""."""
    environment = view.run.environment
    for switch in sorted(view.names.switches(name)):
        if environment.unit_macros.get(switch):
            return f"{switch} changes what its header declares"
    is_global = "::" not in name
    if is_global and environment.missing_headers:
        return f"{environment.missing_headers[0]} was not found, and may declare it"
    is_doubtful_macro = use.name in environment.macro_doubts
    if is_doubtful_macro or (is_global and use.name in view.skipped_words):
        return "a branch of an `#if` that could not be evaluated may declare it"
    if not is_global and not use.joint and use.name.islower():
        return "it may be another namespace's function"
    return ""


def _redefinition_sites(definition: Definition, view: UnitView) -> Iterator[Site]:
    """Yields a site if the unit defines a global function or struct that some releases define too."""
    is_scoped = definition.namespace or definition.record or definition.is_anonymous or definition.qualifier
    if is_scoped or definition.template is not None:
        return
    name = definition.name
    names = view.names
    clashes_on = names.presence(name).surely & names.seen_headers.visibility(names.seen_headers.homes(name)).surely
    doubt = ""
    if definition.kind is DefinitionKind.FUNCTION and "__device__" in definition.specifiers:
        scope = view.scope_at(definition.name_at)
        signature = tuple(
            call_sites.canonical_type(scope.type(parameter.type), names) for parameter in definition.parameters
        )
        overloads = names.forms(name)
        if not overloads:
            doubt = "it may be another overload"
        elif None in signature:
            return
        else:
            matching = (overload for overload in overloads if call_sites.parameter_types(overload, names) == signature)
            clashes_on &= union(overload.resolves for overload in matching)
    elif definition.kind is not DefinitionKind.RECORD or names.meaning(name) not in ("struct", "class"):
        return
    if clashes_on:
        reason = f"is defined here, and by the toolkit too in CUDA {clashes_on}"
        claim = Claim(definition.name_at, len(name), Requirement(Cause.NAME, name, reason, clashes_on, doubt))
        yield fixed_site(definition.name_at, When.PARSED, claim)


def _candidate_uses(view: UnitView, section: Section, suspects: Set[str]) -> Iterator[tuple[str, int]]:
    """Yields the last word of a suspect and its position, wherever the section may use one.

    Words such as `size` are everywhere. So unless the unit opens a namespace of the toolkit, a qualified name is looked
    for only after the name of such a namespace.
    """
    global_names = {name for name in suspects if "::" not in name}
    last_words = {name.rpartition("::")[2] for name in suspects - global_names}
    may_be_unqualified = bool(last_words) and view.program.namespaces.opens_toolkit
    bare_words = (global_names | last_words) if may_be_unqualified else global_names
    for word in bare_words:
        yield from ((word, position) for position in view.outline.occurrences_in(section, word))
    if not last_words or may_be_unqualified:
        return
    for root in section.words.intersection((*namespaces.EXTERNAL[1:], *view.program.namespaces.aliases)):
        for position in view.outline.occurrences_in(section, root):
            position += len(root)
            while step := _QUALIFIED.match(view.text, position):
                if step[1] in last_words:
                    yield step[1], step.start(1)
                position = step.end()


def _sites_at(view: UnitView, position: int, word: str, suspects: Set[str]) -> Iterator[Site]:
    if view.text[position - 1] == ".":
        return
    use = calls.use_at(view.text, position, word)
    scope = view.scope_at(position + 1)
    name = _toolkit_name(use, scope, view)
    if name is None or name not in suspects:
        return
    if scope.definition.name_at == position and scope.definition.kind is not DefinitionKind.USING:
        yield from _redefinition_sites(scope.definition, view)
    elif not _is_declared_by_unit(use, scope):
        yield from _Occurrence(view, name, use, scope, _doubt_about(name, use, view)).sites()


def _uses_with_sites(view: UnitView, section: Section, suspects: Set[str]) -> list[tuple[str, int]]:
    candidates = sorted(_candidate_uses(view, section, suspects))
    return [(word, position) for word, position in candidates if any(_sites_at(view, position, word, suspects))]


class _UseCache(dict[tuple[Names, ReleaseSet, frozenset[str]], AnswerCache[list[tuple[str, int]]]]):
    """Remembers which uses of the suspects in one section give rise to a site."""


def find(view: UnitView, suspects: Set[str]) -> Iterator[Site]:
    """Yields the sites of the suspect names.

    Nearly every use of a suspect is harmless, so the uses in a header are sorted out once for all the units.
    """
    suspects_by_word = defaultdict(list)
    for name in suspects:
        suspects_by_word[name.rpartition("::")[2]].append(name)
    wanted_words = suspects_by_word.keys() - view.run.environment.unit_macros.keys()
    uses: list[tuple[str, int]] = []
    for section in view.outline.sections:
        present = frozenset(name for word in wanted_words & section.words for name in suspects_by_word[word])
        if present:
            answers = section.memo.part(_UseCache).setdefault((view.names, view.releases, present), AnswerCache())
            uses += view.cached_answer(answers, functools.partial(_uses_with_sites, view, section, present), section)
    for word, position in sorted(uses):
        yield from _sites_at(view, position, word, suspects)
