"""The pages that `explain` shows: of an entry, a rule, an instruction or any other name in the tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from kbuild import files
from kbuild.analysis.findings import Requirement
from kbuild.checker.assess import Assessment
from kbuild.cuda import catalog, flags, instructions, names, ptx, releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.report import text
from kbuild.report.style import Style
from kbuild.rules.catalog import RULES
from kbuild.rules.support import Support, declared_range

_MET_SHOWN = 6


def strip(support: Support, declared: ReleaseSet, style: Style) -> Iterator[str]:
    """The releases side by side, in as many bands as the terminal needs."""
    known = releases.known()
    per_band = max(((style.width or 200) - 10) // 5, 1)
    for start in range(0, len(known), per_band):
        bits = [releases.only(release) for release in known[start : start + per_band]]
        verdicts = [
            ("?", "warning")
            if bit & support.doubtful
            else ("ok", "good")
            if bit & support.builds_on
            else ("x", "error")
            for bit in bits
        ]
        yield "  CUDA    " + "".join(f"{release!s:>5}" for release in known[start : start + per_band])
        yield "  builds  " + "".join(style.paint(f"{mark:>5}", role) for mark, role in verdicts)
        if declared & sum(bits):
            yield ("  declared" + "".join(" ====" if bit & declared else "     " for bit in bits)).rstrip()


def _requirement(requirement: Requirement, manifest: str, style: Style) -> Iterator[str]:
    role = "warning" if requirement.doubt else "error" if requirement.fails_on else "good"
    verb = "may rule out" if requirement.doubt else "rules out"
    lead = f"{verb} {releases.describe(requirement.fails_on)}: " if requirement.fails_on else "met: "
    yield from style.wrap(lead, str(requirement) + f"; {requirement.doubt}" * bool(requirement.doubt), role, indent=2)
    if requirement.location:
        yield from text.snippet(requirement.location, manifest, style, role, text.reached(requirement.chain))


def entry(assessment: Assessment, style: Style, everything: bool) -> Iterator[str]:
    subject, result = assessment.entry, assessment.result
    declared = f"declares CUDA {result.declared}" + f" to {result.ceiling}" * bool(result.ceiling)
    yield from style.wrap("", f"{files.shown(subject.manifest)}#{subject.name}")
    yield from style.wrap("  ", f"{subject.arch}; {declared}; builds on {releases.describe(result.builds_on)}")
    yield ""
    yield from strip(Support.of(assessment.requirements), declared_range(subject), style)
    yield ""
    binding = sorted((r for r in assessment.requirements if r.fails_on), key=lambda r: -r.fails_on)
    met = sorted((r for r in assessment.requirements if not r.fails_on and r.isa), key=lambda r: releases.named(r.isa))
    for requirement in (*binding, *met[::-1][: None if everything else _MET_SHOWN]):
        yield from _requirement(requirement, subject.manifest, style)
    if len(met) > _MET_SHOWN and not everything:
        yield f"... and {len(met) - _MET_SHOWN} more that are met (--verbose lists them)"
    yield ""
    for diagnostic in assessment.diagnostics:
        shown = diagnostic._replace(severity="note") if diagnostic.severity == "off" else diagnostic
        if shown.declared_at:
            shown = shown._replace(location=None, message=shown.message.removesuffix(f": {shown.cause}"), cause="")
        yield from text.one(shown, style)
    if not any(diagnostic.severity in ("error", "warning") for diagnostic in assessment.diagnostics):
        yield style.paint(f"min_cuda {result.declared} holds.", "good")


def causes(assessment: Assessment, style: Style, everything: bool) -> Iterator[str]:
    """A line for each of the main things that rule out releases."""
    binding = sorted((r for r in assessment.requirements if r.fails_on), key=lambda r: (bool(r.doubt), -r.fails_on))
    for one in binding[: None if everything else 3]:
        place = f" ({text.where(one.location)})" if one.location else ""
        yield from style.wrap("  possibly: " if one.doubt else "  ", f"{one}{place}", "warning")


def rule(code: str, style: Style) -> Iterator[str]:
    found = RULES[code]
    yield from style.wrap(f"{code} ", f"({'off by default' if found.severity == 'off' else found.severity})")
    yield from style._replace(width=style.width or 100).wrap("  ", f"{found.summary} {found.details}")


def _by_target(support: dict[str, ReleaseSet], style: Style) -> Iterator[str]:
    groups = defaultdict(list)
    for target, where in support.items():
        everywhere = where == targets.available(target)
        groups["every release that has the target" if everywhere else releases.describe(where)].append(target)
    for spelled, listed in groups.items():
        lead = f"  {'CUDA ' * spelled[0].isdigit()}{spelled}: "
        yield from style.wrap(lead, " ".join(listed), indent=6)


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
        return style.wrap("", f"the target {target} is in CUDA {releases.describe(targets.available(target))}")
    if shipped := catalog.shipped(header := typed.strip("<>")):
        return style.wrap("", f"<{header}> is in CUDA {releases.describe(shipped)}")
    if typed.startswith("-") and (option := flags.parse(tuple(typed.split()))[0]).known:
        accepted = releases.everything() & ~flags.support(option).rejected
        return style.wrap("", f"nvcc accepts {option} in CUDA {releases.describe(accepted)}")
    if names.declared(typed, targets.measured()[0]) is not None:
        support = {target: names.declared(typed, target) or 0 for target in targets.measured()}
        return [*style.wrap("", typed), *_by_target(support, style)]
    return None
