"""What `explain` shows of a rule, an instruction or any other name in the tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from kbuild.checking.rules.catalog import RULES, Severity
from kbuild.cli.render.style import Style
from kbuild.cuda import catalog, commandline, flags, instructions, names, ptx, releases, targets
from kbuild.cuda.releases import ReleaseSet


def rule(code: str, style: Style) -> Iterator[str]:
    found = RULES[code]
    yield from style.wrap(f"{code} ", f"({'off by default' if found.severity is Severity.OFF else found.severity})")
    yield from style._replace(width=style.width or 100).wrap("  ", f"{found.summary} {found.details}")


def _by_target(support: dict[str, ReleaseSet], style: Style) -> Iterator[str]:
    groups = defaultdict(list)
    for target, where in support.items():
        if where == targets.available(target):
            groups["every release that has the target"].append(target)
        else:
            groups[f"CUDA {where}" if where else "no release"].append(target)
    for spelled, listed in groups.items():
        yield from style.wrap(f"  {spelled}: ", " ".join(listed), indent=6)


def instruction(typed: str, style: Style) -> list[str] | None:
    statement = next(ptx.statements(typed), None)
    if statement is None:
        return None
    form = instructions.bare(typed) if typed[0] in ".%" else ptx.form_of(statement, instructions.names(), {})
    found = instructions.lookup(form.name)
    if found is None:
        return None
    if not statement.operands:
        form = form._replace(features=frozenset(feature for feature in form.features if feature[0] == "."))
    if unknown := found.unknown(form):
        return style.wrap("", f"{typed}: no release was seen to accept {unknown}")
    sure, conditional = [], []
    for one in found.rules:
        on_operands = [c for c in one.when if not statement.operands and not c.lstrip("!").startswith(".")]
        met = instructions.applies(tuple(c for c in one.when if c not in on_operands), form)
        if met and not on_operands:
            sure.append(one)
        elif met is not False and found.may_meet(one.when, form):
            conditional.append(one)
    support = {target: targets.available(target) for target in targets.measured()}
    for one in sure:
        support = {target: where & one.releases_on(target) for target, where in support.items()}
    lines = style.wrap("", typed)
    for one in sorted((one for one in sure if one.isa), key=lambda one: releases.named(one.isa))[-1:]:
        first = next(release for release in releases.known() if releases.ptx_isa(release) >= releases.named(one.isa))
        lines += style.wrap("  ", f"ptxas: {one.feature!r} needs PTX ISA {one.isa}, which CUDA {first} brings")
    lines += _by_target(support, style)
    for one in conditional:
        narrowed = {target: where & one.releases_on(target) for target, where in support.items()}
        if narrowed != support:
            lines += style.wrap("", f"with {' and '.join(map(instructions.spell, one.when))}")
            lines += _by_target(narrowed, style)
    return lines


def other(typed: str, style: Style) -> list[str] | None:
    """A target, a header, a flag or a toolkit name."""
    if targets.is_known(target := targets.normalise(typed)):
        return style.wrap("", f"the target {target} is in CUDA {targets.available(target)}")
    if shipped := catalog.shipped(header := typed.strip("<>")):
        return style.wrap("", f"<{header}> is in CUDA {shipped}")
    if typed.startswith("-") and (option := commandline.parse(tuple(typed.split())).options[0]).known:
        accepted = releases.everything() - flags.rejection(option).rejected
        return style.wrap("", f"nvcc accepts {option} in CUDA {accepted}")
    if names.declared(typed, targets.measured()[0]) is not None:
        support = {target: names.declared(typed, target) or releases.NONE for target in targets.measured()}
        title = f"{typed}, which {other} replaces" if (other := names.successor(typed)) else typed
        return [*style.wrap("", title), *_by_target(support, style)]
    return None
