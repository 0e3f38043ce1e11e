"""What a pass's directives alone say: headers that a release lacks or that refuse to build, and `#error`."""

from __future__ import annotations

from collections.abc import Iterator

from kbuild.checking.analysis.detect import asm, asm_sites, ptx_needs
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.trace import Event, Place
from kbuild.cuda import catalog, targets, wording
from kbuild.project.dependencies import known
from kbuild.project.dependencies.dependency import owner_of

_BELOW = f"sm_{targets.OLDEST_NAMED}"


def _of_header(header: Event, run: Pass) -> Iterator[Requirement]:
    name, place, doubt = header
    available, shipped = targets.available(run.target), catalog.shipped(name)
    subject, holder = f"<{name}>", catalog.holding(name.removeprefix("cccl/"))
    if available - shipped:
        reason = wording.availability(shipped, available)
        yield Requirement(Cause.HEADER, subject, reason, available - shipped, doubt, place.location)
    if holder and (refusing := available & holder.refusing(name.removeprefix("cccl/"), run.settings.dialect)):
        reason = f"needs a newer dialect than {run.settings.dialect} in CUDA {refusing}"
        if excuse := next((macro for macro in run.environment.own if "IGNORE_DEPRECATED" in macro), None):
            doubt = doubt or f"{excuse} may excuse that"
        yield Requirement(Cause.HEADER, subject, reason, refusing, doubt, place.location)
    if holder and targets.is_below_range(run.target) and (refusing := available & holder.refusing(name, _BELOW)):
        doubt = f"{run.target} is below the tables' range"
        yield Requirement(Cause.HEADER, subject, "may need a newer target", refusing, doubt, place.location)


def requirements(run: Pass) -> Iterator[Requirement]:
    available = targets.available(run.target)
    for header in run.toolkit_headers:
        yield from _of_header(header, run)
    for message, place, doubt in run.errors:
        yield Requirement(Cause.ERROR, f"#error {message[:200]}", "stops the build", available, doubt, place.location)
    for (name, place, doubt), where in run.bad_calls:
        yield Requirement(
            Cause.NAME, name, wording.availability(available - where, available), where, doubt, place.location
        )
    for name, place, _ in run.missing_headers:
        owner = owner_of(name[1:-1], run.settings.dependencies)
        undeclared = owner_of(name[1:-1], known.PLAIN)
        if owner:
            doubt = owner.how_to_get
        elif undeclared:
            doubt = f'it may hold anything; add "{undeclared.name}" to depends'
        else:
            doubt = "it may hold anything; add its folder to the include folders"
        yield Requirement(Cause.MISSING_HEADER, name, "was not found", available, doubt, place.location)
    for _, place, doubt in run.skipped_headers:
        yield Requirement(
            Cause.HEADER, "this header", "may be included, and holds device code", available, doubt, place.location
        )
    for file, start, end, context in run.passed_over:
        for block in asm.find(file.code, start, end):
            if block.complete:
                for need in ptx_needs.of_asm(asm.template(block.literals), {}, run.target):
                    if need.fails_on:
                        location = Place(file, block.start, block.start + 3).location
                        yield asm_sites.requirement(need)._replace(doubt=context.doubt, location=location)
