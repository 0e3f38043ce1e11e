"""Is a computed value used? The compiler drops an `asm` that is not volatile when its outputs are not."""

from __future__ import annotations

import re
from collections.abc import Callable

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import values
from kbuild.checking.analysis.reach.flow import Answer, Path
from kbuild.checking.analysis.reach.relevance import Visit
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.variables import Effect

_DEEPEST = 8
_MOST_USES = 12
_ASSIGNMENT = re.compile(r"(?<![=!<>])(?:[-+|^]|<<|>>)?=(?!=)")
_HAS_EFFECT = re.compile(
    r"\s*(?:(?:asm|__asm__)\s+(?:__)?volatile|atomic[A-Z]\w*\s*\(|printf\s*\(|__st(?:wb|c[gs]|wt)\s*\()"
)
# Operators and operands with which the rest of an expression may not matter.
_MAY_IGNORE = re.compile(r"\?|&&|\|\||sizeof|[*&]\s*0\b(?![.x])|\b0\s*[*&]|[<>]=?\s*0\b")
_CALLED = re.compile(r"([\w$]+)\s*(?:<[^;()]*>\s*)?\(")
_ROOT = re.compile(r"(?:[\s*(&]|\w+_cast\s*<[^()]*>|\([\w\s:]+\*+\s*\))*([A-Za-z_$][\w$]*)")

PathTo = Callable[[Scope, int, Visit], Path]


def is_surely_used(target: str, after: int, scope: Scope, visit: Visit, path_to: PathTo, depth: int = 0) -> bool:
    """Does what is written to `target`, by a statement that ends at `after`, get out of the kernel on some run?"""
    root = _ROOT.match(target)
    if root is None or depth > _DEEPEST:
        return False
    name, text, function = root[1], scope.program.text, scope.definition
    here = scope.at(after)
    kind, local = here.type_of(name), here.local(name)
    is_indirect = target.strip() != name and kind is not None and kind.is_pointer and not (local and "[" in local.type)
    if is_indirect:
        pointer = here.value(name)
        is_overwritten = re.compile(re.escape(target.strip()) + r"\s*=(?!=)").search(text, after, function.end)
        return isinstance(pointer, values.Term) and bool(pointer.inputs) and not is_overwritten
    if local is None or "&" in local.type:
        return False
    variables = scope.program.variables
    later = [one for one in variables.changes(function, name, local) if one.position >= after]
    end = next((one.position for one in later if one.effect is not Effect.STORES and not one.symbol), local.scope_end)
    written = "".join(target.split())
    uses = [
        use
        for use in variables.uses(function, name)
        if after <= use < end and all(use != one.position for one in later)
    ]
    # Of an aggregate, the very part that was written must be read, or else the whole.
    uses = [
        use
        for use in uses
        if "".join(text[use : use + 2 * len(target) + 8].split()).startswith(written)
        or text[use + len(name)] in ";,)"
        or "[" in written
    ]
    return any(_gets_out(use, scope, visit, path_to, depth) for use in uses[:_MOST_USES])


def _gets_out(position: int, scope: Scope, visit: Visit, path_to: PathTo, depth: int) -> bool:
    program = scope.program
    innermost = program.statements.around(scope.definition, position)[-1]
    start = max(program.statements.start_of(position), innermost.start)
    end = program.statements.end_of(position)
    statement = program.text[start:end]
    if (
        innermost.branches
        or _MAY_IGNORE.search(statement)
        or path_to(scope, position, visit).settled().answer is not Answer.YES
    ):
        return False
    calls_around = (
        call
        for call in _CALLED.finditer(program.text, start, position)
        if syntax.closing(program.text, call.end() - 1) > position
    )
    if any(program.outline.named(call[1]) or scope.at(position).is_local_name(call[1]) for call in calls_around):
        return False
    if _HAS_EFFECT.match(statement):
        return True
    if statement.lstrip().startswith("return"):
        if visit.call is None:
            return visit.chain[0].startswith("exported") if visit.chain else False
        return _gets_out(visit.call[1], visit.call[0], visit.call[2], path_to, depth + 1)
    assignment = _ASSIGNMENT.search(syntax.flattened(statement), 0, position - start)
    if assignment is None:
        return False
    target = statement[: assignment.start()]
    name, name_start = syntax.name_before(target, len(target))
    declared = scope.at(end).local(name) if name else None
    return is_surely_used(
        name if declared and declared.position == start + name_start else target, end, scope, visit, path_to, depth + 1
    )
