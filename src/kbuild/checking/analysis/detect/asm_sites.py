"""The sites that inline `asm` makes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect import asm, ptx_needs
from kbuild.checking.analysis.detect.asm import InlineAsm
from kbuild.checking.analysis.detect.ptx_needs import Need
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, View, When, fixed
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.reach import results
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.values import Constant
from kbuild.checking.analysis.segment import Segment
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import NONE, ReleaseSet, union

_HOLE_IN_NAME = re.compile(r"(?<=[\w.:])%(\d{1,4})")


@functools.lru_cache(maxsize=1 << 14)
def risk(literals: str, target: str) -> tuple[ReleaseSet, bool]:
    """Whatever its operands are: where this template could fail, and whether only `a` and `f` targets have it."""
    needs = ptx_needs.of_asm(asm.template(literals), {}, target)
    return union(need.fails_on for need in needs), any(n.chip_specific for n in needs)


def may_fail(text: str, block: InlineAsm, run: Pass) -> bool:
    """Tells whether the block could fail on the pass's releases, given the widths of its operands."""
    needs = ptx_needs.of_asm(asm.template(block.literals), asm.widths(asm.operands(text, block)), run.target)
    return any(need.fails_on & run.releases for need in needs)


def requirement(need: Need) -> Requirement:
    return Requirement(
        Cause.PTX, need.subject, need.reason, need.fails_on, need.doubt, isa=need.isa, mnemonic=need.mnemonic
    )


def _outputs(view: View, block: InlineAsm) -> tuple[list[str], int]:
    """The outputs on whose use it depends whether the `asm` is kept, and where it ends."""
    text = view.expansion.text
    if "volatile" in text[block.start : block.literals_at] or not view.run.settings.folds_constants:
        return [], 0
    end = syntax.closing(view.text, text.find("(", block.start))
    if '"memory"' in text[block.literals_at + len(block.literals) : end]:
        return [], 0
    return [operand.expression.strip() for operand in asm.operands(text, block) if operand.is_output], end


def _is_never_read(name: str, block: InlineAsm, end: int, scope: Scope) -> bool:
    local = scope.local(name) if syntax.NAME.fullmatch(name) else None
    if local is None or not local.type or re.search(r"[&*]|static|__shared__|volatile", local.type):
        return False
    uses = scope.program.variables.uses(scope.definition, name)
    return all(use == local.position or block.start < use < end for use in uses)


def _is_result_used(outputs: list[str], end: int, arrival: Arrival) -> bool:
    scope, visit, walk = arrival
    if visit is None or walk is None:
        return True
    path_to = functools.partial(walk.path_to, emitted=True)
    return any(results.is_surely_used(output, end, scope, visit, path_to) for output in outputs)


def _claims(view: View, block: InlineAsm, thorough: bool, arrival: Arrival) -> Iterator[Claim]:
    target, text, scope = view.run.target, view.expansion.text, arrival.scope
    doubt = view.expansion.doubtful_macro(block.literals_at, block.literals_at + len(block.literals))
    if doubt or not block.complete:
        doubt = doubt or "its text is not a string literal, or comes from a macro that was not found"
        yield Claim(
            block.start, 3, Requirement(Cause.PTX, "this asm", "may not assemble", targets.available(target), doubt)
        )
        return
    outputs, end = _outputs(view, block)
    if outputs and all(_is_never_read(output, block, end, scope) for output in outputs):
        return
    operands = asm.operands(text, block)

    def filled(hole: re.Match[str]) -> str:
        value = scope.value(operands[int(hole[1])].expression) if int(hole[1]) < len(operands) else None
        return str(value.number) if isinstance(value, Constant) else hole[0]

    template = _HOLE_IN_NAME.sub(filled, asm.template(block.literals))
    widths = asm.widths(operands)
    needs = ptx_needs.of_asm(template, widths, target)
    if any(need.doubt for need in needs):
        # An immediate's value may be what decides.
        immediate = re.compile(r"%(\d{1,4})")
        template = immediate.sub(lambda hole: filled(hole) if widths.get(hole[0]) == "imm" else hole[0], template)
        needs = ptx_needs.of_asm(template, widths, target)
    for need in needs:
        if need.fails_on or (thorough and need.isa):
            found = requirement(need)
            if need.fails_on and not need.doubt and outputs and not _is_result_used(outputs, end, arrival):
                found = found._replace(doubt="the asm is not volatile, and its result was not seen to be used")
            yield Claim(block.literals_at + asm.written_at(block.literals, need.offset), need.length, found)


def _loosely_guarded(block: InlineAsm, target: str) -> Site:
    need = next(need for need in ptx_needs.of_asm(asm.template(block.literals), {}, target) if need.chip_specific)
    found = requirement(need)._replace(kind=Cause.CHIP_SPECIFIC, fails_on=NONE)
    return fixed(block.start, When.CALLED, Claim(block.start, 3, found), (Cause.CHIP_SPECIFIC, block.literals))


def _blocks_in(part: Segment) -> list[InlineAsm]:
    return [block for block in asm.find(part.text) if not part.masked[block.start].isspace()]


def _blocks(view: View) -> Iterator[InlineAsm]:
    for part, start in view.expansion.placed_blocks():
        for block in part.memo.once(_blocks_in, part):
            yield InlineAsm(start + block.start, start + block.literals_at, *block[2:]) if start else block


def find(view: View, thorough: bool) -> Iterator[Site]:
    run, text = view.run, view.expansion.text
    has_guards = any(chunk.context.open_guard and not chunk.context.fenced for chunk in run.chunks)
    for block in _blocks(view):
        fails_on, chip_specific = risk(block.literals, run.target) if block.complete else (NONE, False)
        context = view.expansion.origin(block.start, 1)[1] if chip_specific and has_guards else None
        if context and context.open_guard and not context.fenced:
            yield _loosely_guarded(block, run.target)
        end = block.literals_at + len(block.literals)
        if not block.complete or view.expansion.doubtful_macro(block.literals_at, end):
            fails_on, varies, is_risky = releases.everything(), True, True
        else:
            varies = bool(fails_on) and depends_on_operands(block.literals, run.target)
            is_risky = bool(fails_on & view.releases) and (not varies or may_fail(text, block, run))
        if thorough or is_risky:
            claims = functools.partial(_claims, view, block, thorough)
            yield Site(block.start, When.EMITTED, fails_on, claims, None if varies else block.literals)


@functools.lru_cache(maxsize=1 << 14)
def depends_on_operands(literals: str, target: str) -> bool:
    """Does the verdict on this template depend on its operands?"""
    template = asm.template(literals)
    return bool(_HOLE_IN_NAME.search(template)) or any(need.doubt for need in ptx_needs.of_asm(template, {}, target))
