"""Finds the releases that a piece of PTX needs. The PTX is the template of an `asm`, or a whole `.ptx` file."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kbuild.cuda import instructions, ptx, releases, targets, wording
from kbuild.cuda.instructions import Limit
from kbuild.cuda.ptx import Form, PtxStatement
from kbuild.cuda.releases import Release, ReleaseSet

_SPECIAL_REGISTER = re.compile(r"%[a-z]\w+")
_DIRECTIVE_WORD = re.compile(r'\.pragma\s+"\w+|\.\w+')
_MOST_SPELLINGS = 512


class Need(NamedTuple):
    """Says on which releases one instruction, directive or special register fails to assemble, and why."""

    offset: int
    length: int
    subject: str
    fails_on: ReleaseSet
    reason: str
    doubt: str = ""
    isa: str = ""
    chip_specific: bool = False  # only `a` or `f` targets have it
    mnemonic: str = ""


def _narrowness(limit: Limit) -> tuple[int, bool]:
    """Returns a key that sorts first the limit with the fewest releases, and among equals one with a PTX version."""
    has_isa = limit.rule and limit.rule.isa
    return len(limit.releases), not has_isa


def _form_needs(form: Form, subject: str, offset: int, target: str, version: Release | None) -> Iterator[Need]:
    """Yields the certain need of an instruction form, and then a doubtful need for each rule that may apply.

    `version` is the `.version` of the file, or None in an `asm`.
    """
    available = targets.available(target)
    limits = instructions.limits(form, target)
    if limits and limits[0].unknown:
        doubt = f"the tables do not know {limits[0].unknown}"
        yield Need(offset, len(subject), subject, available, "may not assemble", doubt)
        return
    certain_limits = [limit for limit in limits if limit.certain and limit.rule]
    support = available & releases.intersection(limit.releases for limit in certain_limits)
    rules = [limit.rule for limit in certain_limits if limit.rule]
    isa = max((releases.named(rule.isa) for rule in rules if rule.isa), default=None)
    form_targets = instructions.targets_with(form)
    if version and isa and version < isa and support:
        reason = f"needs PTX ISA {isa}, and the file says .version {version}"
        yield Need(offset, len(subject), subject, available, reason, isa=str(isa))
        return
    narrowest = min(certain_limits, key=_narrowness, default=None)
    feature = narrowest.rule.feature if narrowest and narrowest.rule else ""
    reason = wording.instruction(support, target, form_targets, isa, feature if feature not in subject else "")
    chip_specific = all(name[-1] in "af" for name in form_targets)
    yield Need(offset, len(subject), subject, available - support, reason, "", str(isa or ""), chip_specific)
    for limit in limits:
        if not limit.certain and limit.rule and support - limit.releases:
            doubt = f"that holds only with {' and '.join(map(instructions.spell, limit.rule.when))}"
            reason = wording.instruction(limit.releases, target, form_targets, None, "")
            yield Need(offset, len(subject), subject, support - limit.releases, reason, doubt)


def _spellings(mnemonic: str) -> list[str]:
    """Returns what a mnemonic such as `tcgen05.ld.32x32b.x%1` can become once its operands are filled in."""
    name, modifiers = ptx.split_mnemonic(mnemonic, instructions.names())
    instruction = instructions.lookup(name)
    features = instruction.features if instruction else ()
    known_modifiers = {feature[1:].partition("#")[0] for feature in features if feature[0] == "."}
    choices = []
    for modifier in modifiers:
        if "%" in modifier:
            pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"%\d+", modifier))))
            choices.append(sorted(filter(pattern.fullmatch, known_modifiers)))
        else:
            choices.append([modifier])
    return [".".join((name, *chosen)) for chosen in itertools.islice(itertools.product(*choices), _MOST_SPELLINGS)]


def _instruction_needs(
    statement: PtxStatement, widths: Mapping[str, str], target: str, version: Release | None
) -> list[Need]:
    """Returns an instruction's needs. With a placeholder in its name, they are certain only if all spellings agree."""

    def needs_as(mnemonic: str) -> list[Need]:
        form = ptx.form_of(statement._replace(mnemonic=mnemonic), instructions.names(), widths)
        return list(_form_needs(form, statement.mnemonic, statement.offset, target, version))

    if "%" not in statement.mnemonic:
        return needs_as(statement.mnemonic)
    alternatives = [needs for needs in map(needs_as, _spellings(statement.mnemonic)) if not needs[0].doubt]
    verdicts = {tuple(need.fails_on for need in needs) for needs in alternatives}
    if len(verdicts) == 1:
        return alternatives[0]
    doubt = "part of the instruction's name comes from an operand that could not be evaluated"
    available = targets.available(target)
    return [Need(statement.offset, len(statement.mnemonic), statement.mnemonic, available, "may not assemble", doubt)]


def _statement_needs(text: str, widths: Mapping[str, str], target: str, version: Release | None) -> Iterator[Need]:
    """Yields the needs of the instructions, directives and special registers in some PTX."""
    widths = dict(widths)
    known_names = instructions.names()
    seen = set()
    for statement in ptx.statements(text):
        if statement.is_directive:
            widths.update(ptx.declared_registers(statement.mnemonic))
            words = [re.sub(r'\s+"(\w+)', r' "\1"', word) for word in _DIRECTIVE_WORD.findall(statement.mnemonic)]
        else:
            words = _SPECIAL_REGISTER.findall(" ".join(statement.operands))
            # In a whole file, instructions that differ only in the numbers of their registers are judged once.
            key = (statement.mnemonic, *(re.sub(r"(?<=[a-z])\d+", "", operand) for operand in statement.operands))
            if key not in seen or version is None:
                seen.add(key)
                needs = _instruction_needs(statement, widths, target, version)
                yield from (need._replace(mnemonic=statement.mnemonic) for need in needs)
        for word in words:
            if word in known_names and word not in widths:
                offset = max(text.find(word.partition(" ")[0], statement.offset), statement.offset)
                yield from _form_needs(instructions.form_without_features(word), word, offset, target, version)


def asm_needs(template: str, widths: Mapping[str, str], target: str) -> tuple[Need, ...]:
    """Returns the needs of an `asm` template. `widths` gives the width of each operand that is known."""
    return _asm_needs(template, tuple(widths.items()), target)


@functools.lru_cache(maxsize=8192)
def _asm_needs(template: str, widths: tuple[tuple[str, str], ...], target: str) -> tuple[Need, ...]:
    # `%%r` and `%r` are the same name; keep the length so that offsets hold.
    text = re.sub(r"%%(?=\w)", " %", template).replace("%=", "_0")
    return tuple(_statement_needs(text, dict(widths), target, None))


def _version_need(statement: PtxStatement, version: Release, target: str) -> Need:
    available = targets.available(target)
    span = (statement.offset, len(statement.mnemonic))
    subject = f".version {version}"
    support = releases.set_of(release for release in releases.known() if releases.ptx_isa(release) >= version)
    if not support:
        return Need(*span, subject, available, "may not assemble", "it is newer than the tables")
    reason = wording.instruction(support & available, target, (), version, "")
    return Need(*span, subject, available - support, reason, isa=str(version))


def _target_needs(statement: PtxStatement, version: Release | None, target: str) -> Iterator[Need]:
    match = re.match(r"\.target\s+(sm_\d{2,3}[af]?)\b", statement.mnemonic)
    if match is None:
        return
    subject = match[0]
    file_target = match[1]
    available = targets.available(target)
    span = (statement.offset, len(statement.mnemonic))
    written = targets.parse(file_target)
    wanted = targets.parse(target)
    if written and wanted and not targets.assembles_for(written, wanted):
        yield Need(*span, subject, available, f"cannot be assembled for {target}")
    elif targets.is_known(file_target):
        if version and version < (oldest := targets.oldest_isa(file_target)):
            yield Need(*span, subject, available, f"needs .version {oldest} or newer, and the file says {version}")
        else:
            support = releases.between(targets.available(file_target).oldest)
            yield Need(*span, subject, available - support, wording.availability(support))


def _declared_version(header: Iterable[PtxStatement]) -> Release | None:
    for statement in header:
        if statement.mnemonic.startswith(".version"):
            return releases.parse(statement.mnemonic.removeprefix(".version"))
    return None


def _target_to_judge(header: Iterable[PtxStatement], default: str) -> str:
    """Returns the file's own target if the tables have measured it, and otherwise the default."""
    for statement in header:
        if match := re.search(r"sm_\d+[af]?", statement.mnemonic):
            parsed = targets.parse(match[0])
            is_measured = parsed and parsed.number >= targets.OLDEST_MEASURED and targets.is_known(match[0])
            return match[0] if is_measured else default
    return default


def module_needs(text: str, target: str) -> Iterator[Need]:
    """Yields the needs of a `.ptx` file. Its own `.target`, not the one it is assembled for, limits what it may use."""
    first_statements = itertools.islice(ptx.statements(text), 8)
    header = [statement for statement in first_statements if statement.mnemonic.startswith((".version", ".target"))]
    version = _declared_version(header)
    for statement in header:
        if version and statement.mnemonic.startswith(".version"):
            yield _version_need(statement, version, target)
        else:
            yield from _target_needs(statement, version, target)
    judged_target = _target_to_judge(header, target)
    available = targets.available(target)
    with_judged_target = targets.available(judged_target)
    for need in _statement_needs(text, {}, judged_target, version or releases.ptx_isa(releases.known()[-1])):
        fails_on = need.fails_on
        # A release that has dropped the file's own target gives the verdict of the last release that had it.
        if with_judged_target.newest in fails_on:
            fails_on |= available - with_judged_target
        yield need._replace(fails_on=fails_on & available)
