"""Finds the requirements that follow from a pass's directives: unavailable or missing headers, and `#error`."""

from __future__ import annotations

from collections.abc import Iterator

from kbuild.checking.analysis.detect import asm, asm_sites, ptx_needs
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.trace import Chunk, Event, Place
from kbuild.cuda import catalog, targets, wording
from kbuild.project.dependencies import known
from kbuild.project.dependencies.dependency import owner_of

_OLDEST_TARGET = f"sm_{targets.OLDEST_NAMED}"


def _toolkit_header_requirements(header: Event, run: Pass) -> Iterator[Requirement]:
    """Yields a requirement if a release lacks the header, or if the header rejects the dialect or the target."""
    name, place, doubt = header
    subject = f"<{name}>"
    available = targets.available(run.target)
    shipped = catalog.shipped(name)
    if available - shipped:
        reason = wording.availability(shipped, available)
        yield Requirement(Cause.HEADER, subject, reason, available - shipped, doubt, place.location)
    header_catalog = catalog.for_header(name.removeprefix("cccl/"))
    if not header_catalog:
        return
    if refusing := available & header_catalog.refusing(name.removeprefix("cccl/"), run.settings.dialect):
        reason = f"needs a newer dialect than {run.settings.dialect} in CUDA {refusing}"
        if excuse := next((macro for macro in run.environment.unit_macros if "IGNORE_DEPRECATED" in macro), None):
            doubt = doubt or f"{excuse} may excuse that"
        yield Requirement(Cause.HEADER, subject, reason, refusing, doubt, place.location)
    if targets.is_below_range(run.target) and (refusing := available & header_catalog.refusing(name, _OLDEST_TARGET)):
        doubt = f"{run.target} is below the tables' range"
        yield Requirement(Cause.HEADER, subject, "may need a newer target", refusing, doubt, place.location)


def _missing_header_advice(name: str, run: Pass) -> str:
    if declared := owner_of(name, run.settings.dependencies):
        return declared.how_to_get
    if undeclared := owner_of(name, known.DESCRIPTIONS):
        return f'it may hold anything; add "{undeclared.name}" to depends'
    return "it may hold anything; add its folder to the include folders"


def _skipped_asm_requirements(branch: Chunk, target: str) -> Iterator[Requirement]:
    """Yields doubtful requirements for the `asm` in a branch that the compiler may take though the pass did not."""
    for statement in asm.find(branch.file.code, branch.start, branch.end):
        if not statement.complete:
            continue
        for need in ptx_needs.asm_needs(asm.template(statement.literals), {}, target):
            if need.fails_on:
                location = Place(branch.file, statement.start, statement.start + len("asm")).location
                yield asm_sites.to_requirement(need)._replace(doubt=branch.context.doubt, location=location)


def requirements(run: Pass) -> Iterator[Requirement]:
    available = targets.available(run.target)
    for header in run.toolkit_headers:
        yield from _toolkit_header_requirements(header, run)
    for message, place, doubt in run.errors:
        yield Requirement(Cause.ERROR, f"#error {message[:200]}", "stops the build", available, doubt, place.location)
    for (name, place, doubt), undefined_on in run.undefined_calls:
        reason = wording.availability(available - undefined_on, available)
        yield Requirement(Cause.NAME, name, reason, undefined_on, doubt, place.location)
    for name, place, _ in run.missing_headers:
        doubt = _missing_header_advice(name[1:-1], run)
        yield Requirement(Cause.MISSING_HEADER, name, "was not found", available, doubt, place.location)
    for _, place, doubt in run.skipped_headers:
        reason = "may be included, and holds device code"
        yield Requirement(Cause.HEADER, "this header", reason, available, doubt, place.location)
    for branch in run.skipped_branches:
        yield from _skipped_asm_requirements(branch, run.target)
