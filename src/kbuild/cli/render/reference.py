"""Renders what `explain` shows of a rule, an instruction or any other name in the tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from kbuild.checking.rules.catalog import RULES, Severity
from kbuild.cli.render.style import Style
from kbuild.cuda import catalog, commandline, flags, instructions, names, ptx, releases, targets
from kbuild.cuda.instructions import Instruction, Restriction
from kbuild.cuda.ptx import Form
from kbuild.cuda.releases import ReleaseSet


def rule(code: str, style: Style) -> Iterator[str]:
    record = RULES[code]
    yield from style.wrap(f"{code} ", f"({'off by default' if record.severity is Severity.OFF else record.severity})")
    yield from style._replace(width=style.width or 100).wrap("  ", f"{record.summary} {record.details}")


def _by_target(support: dict[str, ReleaseSet], style: Style) -> Iterator[str]:
    groups = defaultdict(list)
    for target, where in support.items():
        if where == targets.available(target):
            groups["every release that has the target"].append(target)
        else:
            groups[f"CUDA {where}" if where else "no release"].append(target)
    for label, listed in groups.items():
        yield from style.wrap(f"  {label}: ", " ".join(listed), indent=6)


def _split_restrictions(
    record: Instruction, form: Form, *, has_operands: bool
) -> tuple[list[Restriction], list[Restriction]]:
    """Returns the restrictions that surely apply to a form, and those that depend on what the user left out."""
    sure, conditional = [], []
    for restriction in record.rules:
        on_modifiers = tuple(condition for condition in restriction.when if condition.lstrip("!").startswith("."))
        decidable = tuple(restriction.when) if has_operands else on_modifiers
        applies = instructions.applies(decidable, form)
        if applies and len(decidable) == len(restriction.when):
            sure.append(restriction)
        elif applies is not False and record.may_meet(restriction.when, form):
            conditional.append(restriction)
    return sure, conditional


def instruction(typed: str, style: Style) -> list[str] | None:
    """Returns the page of a PTX instruction, or None if `typed` is not one."""
    statement = next(ptx.statements(typed), None)
    if statement is None:
        return None
    form = (
        instructions.form_without_features(typed)
        if typed[0] in ".%"
        else ptx.form_of(statement, instructions.names(), {})
    )
    record = instructions.lookup(form.name)
    if record is None:
        return None
    if not statement.operands:
        form = form._replace(features=frozenset(feature for feature in form.features if feature[0] == "."))
    if unknown := record.unknown(form):
        return style.wrap("", f"{typed}: no release was seen to accept {unknown}")
    sure, conditional = _split_restrictions(record, form, has_operands=bool(statement.operands))
    support = {target: targets.available(target) for target in targets.measured()}
    for restriction in sure:
        support = {target: where & restriction.releases_on(target) for target, where in support.items()}
    lines = style.wrap("", typed)
    if by_isa := sorted(
        (restriction for restriction in sure if restriction.isa),
        key=lambda restriction: releases.named(restriction.isa),
    ):
        newest = by_isa[-1]
        first = next(release for release in releases.known() if releases.ptx_isa(release) >= releases.named(newest.isa))
        lines += style.wrap("  ", f"ptxas: {newest.feature!r} needs PTX ISA {newest.isa}, which CUDA {first} brings")
    lines += _by_target(support, style)
    for restriction in conditional:
        narrowed = {target: where & restriction.releases_on(target) for target, where in support.items()}
        if narrowed != support:
            lines += style.wrap("", f"with {' and '.join(map(instructions.spell, restriction.when))}")
            lines += _by_target(narrowed, style)
    return lines


def toolkit_name(typed: str, style: Style) -> list[str] | None:
    """Returns the page of a target, a header, a flag or a declared name, or None if `typed` is none of them."""
    if targets.is_known(target := targets.normalise(typed)):
        return style.wrap("", f"the target {target} is in CUDA {targets.available(target)}")
    if shipped := catalog.shipped(header := typed.strip("<>")):
        return style.wrap("", f"<{header}> is in CUDA {shipped}")
    if typed.startswith("-") and (option := commandline.parse(tuple(typed.split())).options[0]).known:
        accepted = releases.everything() - flags.rejection(option).rejected
        return style.wrap("", f"nvcc accepts {option} in CUDA {accepted}")
    if names.declared(typed, targets.measured()[0]) is not None:
        support = {target: names.declared(typed, target) or releases.NONE for target in targets.measured()}
        successor = names.successor(typed)
        title = f"{typed}, which {successor} replaces" if successor else typed
        return [*style.wrap("", title), *_by_target(support, style)]
    return None
