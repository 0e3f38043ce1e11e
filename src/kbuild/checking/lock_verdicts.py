"""What a fresh proof makes of an entry's requirements, and what `check` says of the locks themselves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.results import EntryResult
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.lock import file
from kbuild.project.lock.file import Lock
from kbuild.project.lock.freshness import Freshness, Standing
from kbuild.project.lock.record import Fault, Recorded
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.location import Location
from kbuild.system import files

_RENEW = "run `kbuild verify --lock`"


def _needs_reading(entry: Entry, standing: Standing) -> bool:
    proof = standing.fresh
    return proof is None or proof.read or bool(proof.faults) or bool(proof.untried(entry.arch))


def to_read(standings: Mapping[Entry, Standing]) -> list[Entry]:
    """Returns the entries whose proof, if they have one, leaves something for reading to tell."""
    return [entry for entry, standing in standings.items() if _needs_reading(entry, standing)]


def _of_fault(entry: Entry, fault: Fault) -> Requirement:
    said = f"the compiler says: {fault.error}"
    place = fault.at and fault.at._replace(path=entry.locate(fault.at.path))
    return Requirement(Cause.PROOF, f"{fault.why} ({said})" if fault.why else said, "", fault.on, location=place)


def earlier_failures(entry: Entry, standing: Standing) -> Iterator[Requirement]:
    """Keeps a failure in view, as a doubt, until a compiler has built that release."""
    if recorded := standing.recorded:
        doubt = f"that was before the last change, and no compiler has cleared it; {_RENEW}"
        for fault in (*recorded.earlier, *(() if standing.fresh else recorded.faults)):
            yield _of_fault(entry, fault)._replace(doubt=doubt)


def _untried_beside(failed: ReleaseSet, proof: Recorded, arch: str) -> ReleaseSet:
    """Returns the untried releases whose nearest tried one, on either side, is among `failed`."""
    found = []
    for release in proof.untried(arch):
        nearest = [*proof.tried.before(release)][-1:] + [*proof.tried.after(release)][:1]
        if any(other in failed for other in nearest):
            found.append(release)
    return releases.set_of(found)


def _overruled(requirement: Requirement, proof: Recorded) -> Requirement:
    """Takes out the releases that were built. Reading was wrong about those, so it may be about the others."""
    if not (built := requirement.fails_on & proof.built):
        return requirement
    doubt = requirement.doubt or f"CUDA {built.oldest} builds it all the same"
    return requirement._replace(fails_on=requirement.fails_on - built, doubt=doubt)


def requirements(entry: Entry, proof: Recorded, by_reading: Sequence[Requirement]) -> Iterator[Requirement]:
    """Combines a fresh proof with reading. A compiler's verdict overrides reading in both directions."""
    left = [_overruled(one, proof) for one in by_reading]
    explained = releases.union(one.fails_on for one in left if not one.doubt)
    for fault in proof.faults:
        yield (failure := _of_fault(entry, fault))
        if beside := _untried_beside(fault.on - explained, proof, entry.arch):
            doubt = f"that was on CUDA {fault.on}, and no compiler has tried the releases next to that"
            yield failure._replace(kind=Cause.UNTRIED, fails_on=beside, doubt=doubt)
    yield from left


def worth_reporting(found: Sequence[Requirement], standing: Standing) -> list[Requirement]:
    """Keeps a doubt that the compilers have settled only for the untried releases whose nvcc could still settle it."""
    if not (recorded := standing.recorded):
        return list(found)
    open_releases = flags.with_nvcc() - recorded.tried
    return [
        one._replace(fails_on=one.fails_on & open_releases) if one.doubt and one.tag in recorded.settled else one
        for one in found
    ]


def damage(manifest: str, lock: Lock | None) -> Iterator[Diagnostic]:
    if lock and lock.damage:
        path = file.path_for(manifest)
        headline = f"{files.shown(path)} is not used: {lock.damage.what}"
        fix = "upgrade kbuild" if lock.damage.is_newer else f"{_RENEW}, which keeps what still holds"
        yield Diagnostic.of("damaged-lock", headline, manifest, None, Location(path, lock.damage.line, 1, 0), fix=fix)


def staleness(results: Sequence[EntryResult]) -> Iterator[Diagnostic]:
    """One line for the whole run."""
    if stale := [one for one in results if one.freshness in (Freshness.STALE, Freshness.ABSENT)]:
        count = f"{len(stale):,} proofs are" if len(stale) > 1 else "1 proof is"
        yield Diagnostic.of(
            "stale-proof", f"{count} stale or missing in {file.NAME}; {_RENEW}", stale[0].manifest, None, None
        )


def _why_not_locked(result: EntryResult) -> tuple[str, str]:
    """Returns the cause and the fix."""
    if result.freshness is Freshness.STALE:
        return "its inputs have changed", _RENEW
    if result.freshness is not Freshness.FRESH:
        return f"it is not in {file.NAME}", _RENEW
    declared = result.declared_range & targets.available(result.arch)
    if declared.oldest in flags.with_nvcc():
        return "its floor was not tried", _RENEW
    if with_nvcc := declared & flags.with_nvcc():
        return f"CUDA {with_nvcc.oldest}, the oldest release in its range that has an nvcc, was not tried", _RENEW
    return "no release in its range has an nvcc that kbuild can install", f"{_RENEW} with an nvcc of your own"


def unproved_floors(results: Sequence[EntryResult]) -> Iterator[Diagnostic]:
    """Reports, for `--locked`, each entry that has no fresh proof on its floor."""
    for one in results:
        if not one.is_floor_proved:
            headline = f"{one.name} has no fresh proof on its floor"
            yield Diagnostic.of("not-locked", headline, one.manifest, one.name, None, *_why_not_locked(one))
