"""The sites that members of the toolkit's structs make. A member of an object of unknown type is never an error."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect import provenance
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, View, When
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach import calls
from kbuild.checking.analysis.reach.calls import Use
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.typeset import Type
from kbuild.cuda.names import absence
from kbuild.cuda.releases import union

_LAST_MEMBER = re.compile(r"(.*?)\s*(\.|->)\s*([\w$]+)", re.S)


def _declaring(kind: Type | None, member: str, scope: Scope) -> Type | None:
    """One of the unit's classes may inherit the member from one of the toolkit's."""
    instance = scope.instance(kind)
    if instance is None or not instance.record.signature or scope.members(instance, member).definitions:
        return kind
    bases = syntax.split_arguments(instance.record.signature)
    inner = scope.inside(*instance)
    return _declaring(inner.type(bases[0], in_base_list=True), member, inner) if len(bases) == 1 else None


def _entry(use: Use, scope: Scope, view: View) -> tuple[bool, str]:
    """Whether the object's type is known, and the member with as much of the way to it as is known."""
    path = f".{use.name}"
    while True:
        kind = _declaring(calls.object_of(use, scope), use.name, scope)
        if kind and (kind.definition or kind.is_built_in or view.names.has(kind.name)):
            # One of the unit's classes may hold one of the toolkit's where we could not follow.
            is_known = not kind.definition or path.count(".") == 1
            return is_known, path if kind.definition else kind.name + path
        outer = _LAST_MEMBER.fullmatch(use.holder) if use.joint == "." else None
        if outer is None:
            return False, path
        use, path = Use(outer[3], outer[2], outer[1]), f".{outer[3]}{path}"


def _claims(view: View, use: Use, position: int, arrival: Arrival) -> Iterator[Claim]:
    names, scope = view.names, arrival.scope
    is_known, path = _entry(use, scope, view)
    entries = [
        name
        for name in names.members[use.name]
        if (name == path if is_known else name.endswith(path) or path.endswith(name[name.index(".") :]))
    ]
    if entries and not is_known:
        records = re.compile("|".join(sorted({rf"\b{name.partition('.')[0]}\b" for name in entries})))
        statement = view.text[view.program.statements.start_of(view.outline.braces.open_at(position)) : position]
        entries = entries if provenance.may_involve(use.holder or statement, records, scope) else []
    for entry in entries[:1]:
        support = names.member(entry)
        doubt = "" if is_known else "the type of the object could not be worked out"
        reason = absence(entry, support, names.target)
        requirement = Requirement(Cause.NAME, entry, reason, names.available - support, doubt)
        yield Claim(position, len(use.name), requirement)


def find(view: View, suspects: Iterable[str]) -> Iterator[Site]:
    names = view.names
    for word in sorted({name.rpartition(".")[2] for name in suspects}):
        risk = union(names.available - names.member(name) for name in names.members[word])
        if risk & view.releases:
            for position in view.outline.occurrences(word):
                if view.text[max(position - 8, 0) : position].rstrip().endswith((".", "->")):
                    use = calls.use_at(view.text, position, word)
                    claims = functools.partial(_claims, view, use, position)
                    # Most are plainly some other type's, and need no walk to the templates that they stand in.
                    if use.arguments is None and any(claims(Arrival(view.scope_at(position)))):
                        yield Site(position, When.INSTANTIATED, risk, claims)
