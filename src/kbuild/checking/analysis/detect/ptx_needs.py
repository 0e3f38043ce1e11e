"""What a piece of PTX asks of the release: the inside of an `asm`, or a whole `.ptx` file."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kbuild.cuda import instructions, ptx, releases, targets, wording
from kbuild.cuda.ptx import Form, PtxStatement
from kbuild.cuda.releases import Release, ReleaseSet

_SPECIAL_REGISTER = re.compile(r"%[a-z]\w+")
_DIRECTIVE_WORD = re.compile(r'\.pragma\s+"\w+|\.\w+')


class Need(NamedTuple):
    offset: int
    length: int
    subject: str
    fails_on: ReleaseSet
    reason: str
    doubt: str = ""
    isa: str = ""
    chip_specific: bool = False  # only `a` or `f` targets have it
    mnemonic: str = ""


def _of_form(form: Form, subject: str, offset: int, target: str, version: Release | None) -> Iterator[Need]:
    available = targets.available(target)
    limits = instructions.limits(form, target)
    if limits and limits[0].unknown:
        doubt = f"the tables do not know {limits[0].unknown}"
        yield Need(offset, len(subject), subject, available, "may not assemble", doubt)
        return
    sure = [limit for limit in limits if limit.certain and limit.rule]
    support = available & releases.intersection(limit.releases for limit in sure)
    rules = [limit.rule for limit in sure if limit.rule]
    isa = max((releases.named(rule.isa) for rule in rules if rule.isa), default=None)
    having = instructions.targets_with(form)
    if version and isa and version < isa and support:
        reason = f"needs PTX ISA {isa}, and the file says .version {version}"
        yield Need(offset, len(subject), subject, available, reason, isa=str(isa))
        return
    narrowest = min(sure, key=lambda limit: (len(limit.releases), not (limit.rule and limit.rule.isa)), default=None)
    feature = narrowest.rule.feature if narrowest and narrowest.rule else ""
    reason = wording.instruction(support, target, having, isa, feature if feature not in subject else "")
    specific = all(name[-1] in "af" for name in having)
    yield Need(offset, len(subject), subject, available - support, reason, "", str(isa or ""), specific)
    for limit in limits:
        if not limit.certain and limit.rule and support - limit.releases:
            doubt = f"that holds only with {' and '.join(map(instructions.spell, limit.rule.when))}"
            reason = wording.instruction(limit.releases, target, having, None, "")
            yield Need(offset, len(subject), subject, support - limit.releases, reason, doubt)


def _spellings(mnemonic: str) -> list[str]:
    """What a mnemonic such as `tcgen05.ld.32x32b.x%1` can become once its operands are filled in."""
    name, modifiers = ptx.split_mnemonic(mnemonic, instructions.names())
    instruction = instructions.lookup(name)
    known = (
        {feature[1:].partition("#")[0] for feature in instruction.features if feature[0] == "."} if instruction else ()
    )
    choices = [
        sorted(filter(re.compile(r"\d+".join(map(re.escape, re.split(r"%\d+", word)))).fullmatch, known))
        if "%" in word
        else [word]
        for word in modifiers
    ]
    return [".".join((name, *chosen)) for chosen in itertools.islice(itertools.product(*choices), 512)]


def _of_instruction(
    statement: PtxStatement, widths: Mapping[str, str], target: str, version: Release | None
) -> list[Need]:
    def needs(mnemonic: str) -> list[Need]:
        form = ptx.form_of(statement._replace(mnemonic=mnemonic), instructions.names(), widths)
        return list(_of_form(form, statement.mnemonic, statement.offset, target, version))

    if "%" not in statement.mnemonic:
        return needs(statement.mnemonic)
    known = [found for found in map(needs, _spellings(statement.mnemonic)) if not found[0].doubt]
    if len({tuple(need.fails_on for need in found) for found in known}) == 1:
        return known[0]
    doubt = "part of the instruction's name comes from an operand that could not be evaluated"
    length, available = len(statement.mnemonic), targets.available(target)
    return [Need(statement.offset, length, statement.mnemonic, available, "may not assemble", doubt)]


def _of_statements(text: str, widths: Mapping[str, str], target: str, version: Release | None) -> Iterator[Need]:
    widths, table, seen = dict(widths), instructions.names(), set()
    for statement in ptx.statements(text):
        if statement.is_directive:
            widths.update(ptx.declared_registers(statement.mnemonic))
            words = [re.sub(r'\s+"(\w+)', r' "\1"', word) for word in _DIRECTIVE_WORD.findall(statement.mnemonic)]
        else:
            words = _SPECIAL_REGISTER.findall(" ".join(statement.operands))
            key = (statement.mnemonic, *(re.sub(r"(?<=[a-z])\d+", "", operand) for operand in statement.operands))
            if key not in seen or version is None:
                seen.add(key)
                needs = _of_instruction(statement, widths, target, version)
                yield from (need._replace(mnemonic=statement.mnemonic) for need in needs)
        for word in words:
            if word in table and word not in widths:
                offset = max(text.find(word.partition(" ")[0], statement.offset), statement.offset)
                yield from _of_form(instructions.bare(word), word, offset, target, version)


def of_asm(template: str, widths: Mapping[str, str], target: str) -> tuple[Need, ...]:
    return _of_asm(template, tuple(widths.items()), target)


@functools.lru_cache(maxsize=8192)
def _of_asm(template: str, widths: tuple[tuple[str, str], ...], target: str) -> tuple[Need, ...]:
    # `%%r` and `%r` are the same name; keep the length so that offsets hold.
    text = re.sub(r"%%(?=\w)", " %", template).replace("%=", "_0")
    return tuple(_of_statements(text, dict(widths), target, None))


def _of_header(statement: PtxStatement, version: Release | None, target: str) -> Iterator[Need]:
    available = targets.available(target)
    place = (statement.offset, len(statement.mnemonic))
    if version and statement.mnemonic.startswith(".version"):
        support = releases.set_of(release for release in releases.known() if releases.ptx_isa(release) >= version)
        reason = wording.instruction(support & available, target, (), version, "")
        if support:
            yield Need(*place, f".version {version}", available - support, reason, isa=str(version))
        else:
            yield Need(*place, f".version {version}", available, "may not assemble", "it is newer than the tables")
    elif named := re.match(r"\.target\s+(sm_\d{2,3}[af]?)\b", statement.mnemonic):
        written, wanted = targets.parse(named[1]), targets.parse(target)
        if written and wanted and not targets.assembles_for(written, wanted):
            yield Need(*place, named[0], available, f"cannot be assembled for {target}")
        elif version and targets.is_known(named[1]) and version < (oldest := targets.oldest_isa(named[1])):
            yield Need(*place, named[0], available, f"needs .version {oldest} or newer, and the file says {version}")
        elif targets.is_known(named[1]):
            first = releases.between(targets.available(named[1]).oldest)
            yield Need(*place, named[0], available - first, wording.availability(first))


def of_module(text: str, target: str) -> Iterator[Need]:
    """The file's own `.target`, and not the one it is assembled for, decides what it may use."""
    header = [s for s in itertools.islice(ptx.statements(text), 8) if s.mnemonic.startswith((".version", ".target"))]
    version = next((releases.parse(s.mnemonic[len(".version") :]) for s in header if s.mnemonic[1] == "v"), None)
    written = next((found[0] for s in header if (found := re.search(r"sm_\d+[af]?", s.mnemonic))), target)
    for statement in header:
        yield from _of_header(statement, version, target)
    parsed = targets.parse(written)
    judged = written if parsed and parsed.number >= targets.OLDEST_MEASURED and targets.is_known(written) else target
    available, had_it = targets.available(target), targets.available(judged)
    for need in _of_statements(text, {}, judged, version or releases.ptx_isa(releases.known()[-1])):
        # A release that has dropped the file's own target judges as the last one that had it did.
        fails_on = need.fails_on | (available - had_it) if had_it.newest in need.fails_on else need.fails_on
        yield need._replace(fails_on=fails_on & available)
