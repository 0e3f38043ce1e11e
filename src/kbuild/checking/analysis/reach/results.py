"""Tells whether a computed value is used. The compiler drops a non-volatile `asm` whose outputs are unused."""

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
_BASE_VARIABLE = re.compile(r"(?:[\s*(&]|\w+_cast\s*<[^()]*>|\([\w\s:]+\*+\s*\))*([A-Za-z_$][\w$]*)")

PathTo = Callable[[Scope, int, Visit], Path]


def is_surely_used(target: str, after: int, scope: Scope, visit: Visit, path_to: PathTo, depth: int = 0) -> bool:
    """Tells whether the value written to `target` certainly has an effect outside the kernel, on some run.

    `after` is the end of the statement that writes the value.
    """
    base = _BASE_VARIABLE.match(target)
    if base is None or depth > _DEEPEST:
        return False
    name = base[1]
    text = scope.program.text
    function = scope.definition
    scope_after = scope.at(after)
    base_type = scope_after.type_of(name)
    local = scope_after.local(name)
    is_local_array = local is not None and "[" in local.type
    is_pointer = base_type is not None and base_type.is_pointer and not is_local_array
    if is_pointer and target.strip() != name:
        pointer = scope_after.value(name)
        is_overwritten = re.compile(re.escape(target.strip()) + r"\s*=(?!=)").search(text, after, function.end)
        return isinstance(pointer, values.Term) and bool(pointer.inputs) and not is_overwritten
    if local is None or "&" in local.type:
        return False
    variables = scope.program.variables
    later_changes = [change for change in variables.changes(function, name, local) if change.position >= after]
    change_positions = {change.position for change in later_changes}
    overwritten_at = local.scope_end
    for change in later_changes:
        if change.effect is not Effect.STORES and not change.symbol:
            overwritten_at = change.position
            break
    reads = [
        use
        for use in variables.uses(function, name)
        if after <= use < overwritten_at and use not in change_positions and _reads_target(text, use, name, target)
    ]
    return any(_has_outside_effect(read, scope, visit, path_to, depth) for read in reads[:_MOST_USES])


def _reads_target(text: str, use: int, name: str, target: str) -> bool:
    """Tells whether this use of a variable reads the part that was written, or the whole. Any use of an array does."""
    compact_target = "".join(target.split())
    compact_use = "".join(text[use : use + 2 * len(target) + 8].split())  # long enough to allow for white space
    return compact_use.startswith(compact_target) or text[use + len(name)] in ";,)" or "[" in compact_target


def _is_passed_to_unit_function(start: int, position: int, scope: Scope) -> bool:
    """Tells whether the position is in an argument of one of the unit's functions or lambdas, which may ignore it."""
    program = scope.program
    for call in _CALLED.finditer(program.text, start, position):
        if syntax.closing(program.text, call.end() - 1) <= position:
            continue
        if program.outline.named(call[1]) or scope.at(position).is_local_name(call[1]):
            return True
    return False


def _has_outside_effect(position: int, scope: Scope, visit: Visit, path_to: PathTo, depth: int) -> bool:
    """Tells whether the value that is read at this position certainly has an effect outside the kernel."""
    program = scope.program
    innermost = program.statements.around(scope.definition, position)[-1]
    start = max(program.statements.start_of(position), innermost.start)
    end = program.statements.end_of(position)
    statement = program.text[start:end]
    if innermost.branches or _MAY_IGNORE.search(statement):
        return False
    if path_to(scope, position, visit).check_for_witness().answer is not Answer.YES:
        return False
    if _is_passed_to_unit_function(start, position, scope):
        return False
    if _HAS_EFFECT.match(statement):
        return True
    if statement.lstrip().startswith("return"):
        if visit.call is None:
            return bool(visit.chain) and visit.chain[0].startswith("exported")
        caller_scope, call_position, caller_visit = visit.call
        return _has_outside_effect(call_position, caller_scope, caller_visit, path_to, depth + 1)
    assignment = _ASSIGNMENT.search(syntax.flattened(statement), 0, position - start)
    if assignment is None:
        return False
    target = statement[: assignment.start()]
    name, name_start = syntax.name_before(target, len(target))
    local = scope.at(end).local(name) if name else None
    if local and local.position == start + name_start:
        target = name  # the statement is a declaration, so leave out the type
    return is_surely_used(target, end, scope, visit, path_to, depth + 1)
