"""Finds the sites that inline `asm` statements make."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect import asm, ptx_needs
from kbuild.checking.analysis.detect.asm import InlineAsm
from kbuild.checking.analysis.detect.ptx_needs import Need
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, UnitView, When, fixed_site
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.reach import results
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.values import Constant
from kbuild.checking.analysis.segment import Segment
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import NONE, ReleaseSet, union

_PLACEHOLDER = re.compile(r"%(\d{1,4})")
_PLACEHOLDER_IN_MNEMONIC = re.compile(r"(?<=[\w.:])%(\d{1,4})")


class TemplateRisk(NamedTuple):
    """Says how a template could fail, whatever its operands are."""

    fails_on: ReleaseSet
    chip_specific: bool  # only `a` and `f` targets have one of its instructions


_NO_RISK = TemplateRisk(NONE, False)


@functools.lru_cache(maxsize=1 << 14)
def template_risk(literals: str, target: str) -> TemplateRisk:
    needs = ptx_needs.asm_needs(asm.template(literals), {}, target)
    return TemplateRisk(union(need.fails_on for need in needs), any(need.chip_specific for need in needs))


@functools.lru_cache(maxsize=1 << 14)
def depends_on_operands(literals: str, target: str) -> bool:
    """Tells whether the verdict on a template depends on its operands."""
    template = asm.template(literals)
    if _PLACEHOLDER_IN_MNEMONIC.search(template):
        return True
    return any(need.doubt for need in ptx_needs.asm_needs(template, {}, target))


def may_fail(text: str, statement: InlineAsm, run: Pass) -> bool:
    """Tells whether the statement could fail on the pass's releases, given the widths of its operands."""
    widths = asm.widths(asm.operands(text, statement))
    needs = ptx_needs.asm_needs(asm.template(statement.literals), widths, run.target)
    return any(need.fails_on & run.releases for need in needs)


def is_reported(need: Need, thorough: bool) -> bool:
    """Tells whether a need becomes a requirement. A thorough analysis also reports a PTX version that is met."""
    if need.fails_on:
        return True
    return thorough and bool(need.isa)


def to_requirement(need: Need) -> Requirement:
    return Requirement(
        Cause.PTX, need.subject, need.reason, need.fails_on, need.doubt, isa=need.isa, mnemonic=need.mnemonic
    )


def _deciding_outputs(view: UnitView, statement: InlineAsm) -> tuple[list[str], int]:
    """Returns the outputs whose use decides whether the optimiser keeps the statement, and the statement's end.

    There are no such outputs if the statement is always kept.
    """
    text = view.expansion.text
    if "volatile" in text[statement.start : statement.literals_at] or not view.run.settings.folds_constants:
        return [], 0
    end = syntax.closing(view.text, text.find("(", statement.start))
    if '"memory"' in text[statement.literals_end : end]:
        return [], 0
    return [operand.expression.strip() for operand in asm.operands(text, statement) if operand.is_output], end


def _is_never_read(name: str, statement: InlineAsm, end: int, scope: Scope) -> bool:
    """Tells whether an output is a plain local variable that only its declaration and the statement mention."""
    local = scope.local(name) if syntax.NAME.fullmatch(name) else None
    if local is None or not local.type or re.search(r"[&*]|static|__shared__|volatile", local.type):
        return False
    uses = scope.program.variables.uses(scope.definition, name)
    return all(use == local.position or statement.start < use < end for use in uses)


def _is_result_used(outputs: list[str], end: int, arrival: Arrival) -> bool:
    scope, visit, walk = arrival
    if visit is None or walk is None:
        return True
    path_to = functools.partial(walk.path_to, emitted=True)
    return any(results.is_surely_used(output, end, scope, visit, path_to) for output in outputs)


def _needs_in_scope(view: UnitView, statement: InlineAsm, scope: Scope) -> tuple[Need, ...]:
    """Returns the statement's needs, after filling in the constant operands that may affect them."""
    operands = asm.operands(view.expansion.text, statement)
    widths = asm.widths(operands)

    def fill(placeholder: re.Match[str]) -> str:
        index = int(placeholder[1])
        value = scope.value(operands[index].expression) if index < len(operands) else None
        return str(value.number) if isinstance(value, Constant) else placeholder[0]

    def fill_if_immediate(placeholder: re.Match[str]) -> str:
        return fill(placeholder) if widths.get(placeholder[0]) == "imm" else placeholder[0]

    template = _PLACEHOLDER_IN_MNEMONIC.sub(fill, asm.template(statement.literals))
    needs = ptx_needs.asm_needs(template, widths, view.run.target)
    if any(need.doubt for need in needs):
        # The value of an immediate operand may settle the doubt.
        needs = ptx_needs.asm_needs(_PLACEHOLDER.sub(fill_if_immediate, template), widths, view.run.target)
    return needs


def _claims(view: UnitView, statement: InlineAsm, thorough: bool, arrival: Arrival) -> Iterator[Claim]:
    doubt = view.expansion.macro_doubt(statement.literals_at, statement.literals_end)
    if doubt or not statement.complete:
        doubt = doubt or "its text is not a string literal, or comes from a macro that was not found"
        requirement = Requirement(Cause.PTX, "this asm", "may not assemble", targets.available(view.run.target), doubt)
        yield Claim(statement.start, len("asm"), requirement)
        return
    outputs, end = _deciding_outputs(view, statement)
    if outputs and all(_is_never_read(output, statement, end, arrival.scope) for output in outputs):
        return
    for need in _needs_in_scope(view, statement, arrival.scope):
        if not is_reported(need, thorough):
            continue
        requirement = to_requirement(need)
        is_certain_failure = need.fails_on and not need.doubt
        if is_certain_failure and outputs and not _is_result_used(outputs, end, arrival):
            requirement = requirement._replace(doubt="the asm is not volatile, and its result was not seen to be used")
        offset = statement.literals_at + asm.offset_in_literals(statement.literals, need.offset)
        yield Claim(offset, need.length, requirement)


def _loose_guard_site(statement: InlineAsm, target: str) -> Site:
    """Returns the site of a chip-specific instruction under a guard that lets every later target through."""
    needs = ptx_needs.asm_needs(asm.template(statement.literals), {}, target)
    need = next(need for need in needs if need.chip_specific)
    requirement = to_requirement(need)._replace(kind=Cause.CHIP_SPECIFIC, fails_on=NONE)
    claim = Claim(statement.start, len("asm"), requirement)
    return fixed_site(statement.start, When.CALLED, claim, (Cause.CHIP_SPECIFIC, statement.literals))


def _statements_in(segment: Segment) -> list[InlineAsm]:
    """Returns the `asm` statements of a segment that are not inside a literal or an attribute."""
    return [statement for statement in asm.find(segment.text) if not segment.masked[statement.start].isspace()]


def _statements(view: UnitView) -> Iterator[InlineAsm]:
    for block, offset in view.expansion.blocks_with_offsets():
        for start, literals_at, literals, complete in block.memo.once(_statements_in, block):
            yield InlineAsm(offset + start, offset + literals_at, literals, complete)


def find(view: UnitView, thorough: bool) -> Iterator[Site]:
    """Yields a site for each `asm` statement that could fail, or for every statement if `thorough`."""
    run = view.run
    text = view.expansion.text
    has_loose_guards = any(chunk.context.is_loosely_guarded for chunk in run.chunks)
    for statement in _statements(view):
        fails_on, chip_specific = template_risk(statement.literals, run.target) if statement.complete else _NO_RISK
        if chip_specific and has_loose_guards and view.expansion.context_at(statement.start).is_loosely_guarded:
            yield _loose_guard_site(statement, run.target)
        if not statement.complete or view.expansion.macro_doubt(statement.literals_at, statement.literals_end):
            fails_on = releases.everything()
            verdict_varies = is_risky = True
        else:
            verdict_varies = bool(fails_on) and depends_on_operands(statement.literals, run.target)
            is_risky = bool(fails_on & view.releases)
            if is_risky and verdict_varies:
                is_risky = may_fail(text, statement, run)
        if thorough or is_risky:
            claims = functools.partial(_claims, view, statement, thorough)
            key = None if verdict_varies else statement.literals
            yield Site(statement.start, When.EMITTED, fails_on, claims, key)
