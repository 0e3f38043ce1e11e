"""Finds the sites that use a member of a toolkit struct. If the object's type is unknown, the claim is doubtful."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect import provenance
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, UnitView, When
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach import calls
from kbuild.checking.analysis.reach.calls import Use
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.typeset import Type
from kbuild.cuda.names import describe_absence
from kbuild.cuda.releases import union

_LAST_MEMBER = re.compile(r"(.*?)\s*(\.|->)\s*([\w$]+)", re.S)


def _declaring_type(object_type: Type | None, member: str, scope: Scope) -> Type | None:
    """Returns the type that declares a member, which one of the unit's classes may inherit from the toolkit's."""
    instance = scope.instance(object_type)
    if instance is None or not instance.record.signature or scope.members(instance, member).definitions:
        return object_type
    bases = syntax.split_arguments(instance.record.signature)
    inner = scope.inside(*instance)
    return _declaring_type(inner.type(bases[0], in_base_list=True), member, inner) if len(bases) == 1 else None


def _member_path(use: Use, scope: Scope, view: UnitView) -> tuple[bool, str]:
    """Returns whether the object's type is known, and as much of the member's path as is known.

    The path is `Type.a.b` if it starts at a built-in or toolkit type, and `.a.b` otherwise.
    """
    path = f".{use.name}"
    while True:
        owner = _declaring_type(calls.object_of(use, scope), use.name, scope)
        if owner and owner.definition:
            # Further along the path, one of the unit's classes may hold a toolkit struct that we could not follow.
            return path.count(".") == 1, path
        if owner and (owner.is_built_in or view.names.has(owner.name)):
            return True, owner.name + path
        outer = _LAST_MEMBER.fullmatch(use.holder) if use.joint == "." else None
        if outer is None:
            return False, path
        holder, joint, name = outer.groups()
        use = Use(name, joint, holder)
        path = f".{name}{path}"


def _guess_member(view: UnitView, use: Use, position: int, path: str, scope: Scope) -> str | None:
    """Returns a toolkit member that may be meant, where the type of the object is not known."""
    members = [
        member
        for member in view.names.members[use.name]
        if member.endswith(path) or path.endswith(member[member.index(".") :])
    ]
    if not members:
        return None
    structs = re.compile("|".join(sorted({rf"\b{member.partition('.')[0]}\b" for member in members})))
    statement = view.text[view.program.statements.start_of(view.outline.braces.open_at(position)) : position]
    return members[0] if provenance.may_involve(use.holder or statement, structs, scope) else None


def _claims(view: UnitView, use: Use, position: int, arrival: Arrival) -> Iterator[Claim]:
    names = view.names
    is_known, path = _member_path(use, arrival.scope, view)
    if is_known:
        member = path if path in names.members[use.name] else None
    else:
        member = _guess_member(view, use, position, path, arrival.scope)
    if member is None:
        return
    support = names.member(member)
    doubt = "" if is_known else "the type of the object could not be worked out"
    reason = describe_absence(member, support, names.target)
    yield Claim(position, len(use.name), Requirement(Cause.NAME, member, reason, names.available - support, doubt))


def find(view: UnitView, suspects: Iterable[str]) -> Iterator[Site]:
    """Yields a site for each use of a member that one of the view's releases lacks."""
    names = view.names
    for word in sorted({member.rpartition(".")[2] for member in suspects}):
        risk = union(names.available - names.member(member) for member in names.members[word])
        if not risk & view.releases:
            continue
        for position in view.outline.occurrences(word):
            if not view.text[max(position - 8, 0) : position].rstrip().endswith((".", "->")):
                continue
            use = calls.use_at(view.text, position, word)
            claims = functools.partial(_claims, view, use, position)
            # Most uses are plainly members of some other type, and need no walk to the templates that hold them.
            if use.arguments is None and any(claims(Arrival(view.scope_at(position)))):
                yield Site(position, When.INSTANTIATED, risk, claims)
