"""An entry's support set, and what is wrong with its declaration in the light of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.analysis.findings import Location, Requirement
from kbuild.cuda import flags, releases, targets, wording
from kbuild.cuda.releases import Release, ReleaseSet, union
from kbuild.manifest.model import Entry
from kbuild.rules.catalog import RULES
from kbuild.rules.diagnostic import Diagnostic


class Support(NamedTuple):
    builds_on: ReleaseSet  # all but those that are certain to fail
    doubtful: ReleaseSet  # those of them that may fail

    @classmethod
    def of(cls, requirements: Sequence[Requirement]) -> Support:
        builds_on = releases.everything() & ~union(r.fails_on for r in requirements if not r.doubt)
        return cls(builds_on, builds_on & union(r.fails_on for r in requirements if r.doubt))


@functools.cache
def of_target(arch: str) -> Requirement:
    available = targets.available(arch)
    return Requirement(
        "target", f"the target {arch}", wording.availability(available), releases.everything() & ~available
    )


@functools.lru_cache(maxsize=4096)
def of_flags(words: tuple[str, ...], live_on: ReleaseSet, arch: str) -> tuple[Requirement, ...]:
    options = flags.parse(words)
    forwards = flags.has(options, "--forward-unknown-to-host-compiler", "--forward-unknown-opts")
    passed_on = flags.parse(flags.forwarded(options, "--ptxas-options"), "ptxas")
    found = []
    for tool, option in (*(("nvcc", one) for one in options), *(("ptxas", one) for one in passed_on)):
        subject = f"the {'ptxas ' * (tool == 'ptxas')}flag {option}"
        if not option.known:
            if forwards and tool == "nvcc":
                continue
            if tool == "nvcc" and flags.is_rejected(option):
                hint = "--options-file" if option.name.startswith("@") else "-Xcompiler"
                found.append(Requirement("flag", subject, f"is rejected by nvcc; use {hint}", live_on))
            else:
                found.append(Requirement("flag", subject, "may be rejected", live_on, f"no {tool} lists it in --help"))
        elif (support := flags.support(option, tool)).rejected & live_on:
            reason = wording.availability(~support.rejected, targets.available(arch))
            found.append(Requirement("flag", subject, reason, support.rejected & live_on, inferred=support.inferred))
    return tuple(found)


def declared_range(entry: Entry) -> ReleaseSet:
    return releases.between(entry.floor or releases.known()[0], entry.ceiling)


def with_inferences_in_doubt(entry: Entry, requirements: Sequence[Requirement]) -> list[Requirement]:
    """A verdict on a release whose nvcc could not be measured is never grounds for an error."""
    result = []
    for requirement in requirements:
        weak = requirement.inferred & requirement.fails_on & declared_range(entry)
        if weak and not requirement.fails_on & declared_range(entry) & ~weak:
            doubt = f"nvcc {releases.describe(weak)} could not be measured"
            result.append(requirement._replace(fails_on=weak, doubt=doubt))
            requirement = requirement._replace(fails_on=requirement.fails_on & ~weak)
        result.append(requirement)
    return result


def _cause(requirements: Sequence[Requirement], failing: ReleaseSet) -> Requirement:
    """The requirement that accounts for most of `failing`; one in the source wins a tie."""
    return max(requirements, key=lambda r: ((r.fails_on & failing).bit_count(), r.location is not None))


def _plus_others(cause: Requirement, requirements: Sequence[Requirement], failing: ReleaseSet) -> str:
    left = failing & ~cause.fails_on
    return f"{cause}; and {_cause(requirements, left)}" if left else str(cause)


class Judgement(NamedTuple):
    diagnostic: Diagnostic
    cause: Requirement | None


def judge(entry: Entry, requirements: Sequence[Requirement]) -> Iterator[Judgement]:
    """The diagnostics lack `declared_at`: looking it up costs time, and most entries have none."""
    builds_on, doubtful = Support.of(requirements)
    declared = declared_range(entry) if entry.floor else targets.available(entry.arch)
    if not declared & ~builds_on and not doubtful and builds_on & -builds_on == declared & -declared:
        return
    certain = [r for r in requirements if not r.doubt]

    def say(
        code: str, headline: str, cause: Requirement | None, fix: str, why: str = "", needs: Release | None = None
    ) -> Judgement:
        why = why or str(cause or "")
        location: Location | None = cause.location if cause else None
        message = f"{entry.name} {headline}" + f": {why}" * bool(why)
        diagnostic = Diagnostic(code, RULES[code].severity, message, entry.manifest, entry.name, location, why, fix)
        return Judgement(diagnostic._replace(chain=cause.chain if cause else (), needs=str(needs or "")), cause)

    if not builds_on:
        on_target = targets.available(entry.arch)
        cause = _cause(certain, on_target)
        fix = f"guard the code, or stop building it for {entry.arch}"
        yield say("builds-nowhere", "builds on no CUDA release", cause, fix, _plus_others(cause, certain, on_target))
        return
    if entry.floor is None:
        declared &= releases.between(releases.members(builds_on)[0])
    lowest = declared & -declared
    usable = releases.members(builds_on & ~(lowest - 1)) if declared else ()
    below = releases.between(releases.known()[0], usable[0]) if usable else 0
    if usable and not builds_on & lowest:
        fixable = bool(releases.only(usable[0]) & declared)
        fix = f'set min_cuda to "{usable[0]}"' + (" (kbuild check --fix)" if fixable else ", and raise max_cuda")
        cause = _cause(certain, declared & below & ~builds_on)
        headline = f"declares CUDA {entry.floor} but needs {usable[0]}"
        yield say("floor-too-low", headline, cause, fix, needs=usable[0] if fixable else None)
    elif entry.floor and not doubtful & (lowest - 1) and builds_on & lowest >> 1:
        gap = ~builds_on & (lowest - 1)
        oldest = releases.members(builds_on >> gap.bit_length() << gap.bit_length())[0]
        yield say("floor-too-high", f"declares CUDA {entry.floor} but builds from {oldest}", None, "")
    beyond = declared & ~builds_on & ~below
    ceiling = beyond & ~((1 << builds_on.bit_length()) - 1)
    if holes := beyond & ~ceiling:
        headline = f"fails on CUDA {releases.describe(holes)}, inside its declared range"
        yield say("hole-in-range", headline, _cause(certain, holes), "make the code build there too")
    if ceiling:
        last, cause = releases.members(builds_on)[-1], _cause(certain, ceiling)
        fix = f'port the code, or set max_cuda to "{last}"' if entry.at[:1] == ("kernels",) else "port the code"
        diagnostic, _ = say("ceiling-in-range", f"does not build after CUDA {last}", cause, fix)
        if cause.kind == "target" and not entry.ceiling:
            diagnostic = diagnostic._replace(severity="warning", fix="build for a newer target, or ignore this rule")
        yield Judgement(diagnostic, cause)
    if at_risk := doubtful & declared:
        cause = _cause([r for r in requirements if r.doubt], at_risk)
        headline = f"may fail on CUDA {releases.describe(at_risk)}"
        yield say("possibly-fails", headline, cause, "", f"{cause}; {cause.doubt}")
