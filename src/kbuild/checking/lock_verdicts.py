"""Applies the proofs in a lock file to an entry's requirements, and reports problems with the lock files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.entry_result import EntryResult
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.lock import file
from kbuild.project.lock.file import Lock
from kbuild.project.lock.freshness import Freshness, LockStatus
from kbuild.project.lock.record import Fault, LockRecord
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.location import Location
from kbuild.system import files

_RENEW = "run `kbuild verify --lock`"


def _needs_reading(entry: Entry, lock_status: LockStatus) -> bool:
    proof = lock_status.fresh
    return proof is None or proof.read or bool(proof.faults) or bool(proof.untried(entry.arch))


def entries_to_read(lock_statuses: Mapping[Entry, LockStatus]) -> list[Entry]:
    """Returns the entries that have no fresh proof, or whose proof leaves something for the analysis to find."""
    return [entry for entry, lock_status in lock_statuses.items() if _needs_reading(entry, lock_status)]


def fault_location(entry: Entry, fault: Fault) -> Location | None:
    """Returns the location of a recorded failure, with its path resolved against the manifest's folder."""
    return fault.at._replace(path=entry.locate(fault.at.path)) if fault.at else None


def _fault_requirement(entry: Entry, fault: Fault) -> Requirement:
    quote = f"the compiler says: {fault.error}"
    subject = f"{fault.why} ({quote})" if fault.why else quote
    return Requirement(Cause.PROOF, subject, "", fault.on, location=fault_location(entry, fault))


def earlier_failures(entry: Entry, lock_status: LockStatus) -> Iterator[Requirement]:
    """Yields a doubt for each failure that was recorded for older inputs, until a compiler has built that release."""
    recorded = lock_status.recorded
    if not recorded:
        return
    faults = list(recorded.earlier)
    if not lock_status.fresh:
        faults += recorded.faults
    doubt = f"that was before the last change, and no compiler has cleared it; {_RENEW}"
    for fault in faults:
        yield _fault_requirement(entry, fault)._replace(doubt=doubt)


def _untried_neighbours(failed: ReleaseSet, proof: LockRecord, arch: str) -> ReleaseSet:
    """Returns the untried releases whose nearest tried release, on either side, is among `failed`."""
    neighbours = []
    for release in proof.untried(arch):
        tried_before = proof.tried.before(release)
        tried_after = proof.tried.after(release)
        follows_failure = bool(tried_before) and tried_before.newest in failed
        precedes_failure = bool(tried_after) and tried_after.oldest in failed
        if follows_failure or precedes_failure:
            neighbours.append(release)
    return releases.set_of(neighbours)


def _without_built_releases(requirement: Requirement, proof: LockRecord) -> Requirement:
    """Removes the releases that a compiler built from those that the requirement rules out.

    The analysis was wrong about those releases, so its verdict on the others becomes a doubt.
    """
    built = requirement.fails_on & proof.built
    if not built:
        return requirement
    doubt = requirement.doubt or f"CUDA {built.oldest} builds it all the same"
    return requirement._replace(fails_on=requirement.fails_on - built, doubt=doubt)


def apply_proof(entry: Entry, proof: LockRecord, from_analysis: Sequence[Requirement]) -> Iterator[Requirement]:
    """Combines a fresh proof with the analysis. A compiler's verdict overrides the analysis in both directions."""
    remaining = [_without_built_releases(requirement, proof) for requirement in from_analysis]
    explained = releases.union(requirement.fails_on for requirement in remaining if not requirement.doubt)
    for fault in proof.faults:
        failure = _fault_requirement(entry, fault)
        yield failure
        if neighbours := _untried_neighbours(fault.on - explained, proof, entry.arch):
            doubt = f"that was on CUDA {fault.on}, and no compiler has tried the releases next to that"
            yield failure._replace(kind=Cause.UNTRIED, fails_on=neighbours, doubt=doubt)
    yield from remaining


def worth_reporting(all_requirements: Sequence[Requirement], lock_status: LockStatus) -> list[Requirement]:
    """Narrows each doubt that the compilers have settled to the untried releases that have an nvcc.

    On any other release, the user could do nothing more to settle it.
    """
    recorded = lock_status.recorded
    if not recorded:
        return list(all_requirements)
    open_releases = flags.with_nvcc() - recorded.tried
    result = []
    for requirement in all_requirements:
        if requirement.doubt and requirement.tag in recorded.settled:
            requirement = requirement._replace(fails_on=requirement.fails_on & open_releases)
        result.append(requirement)
    return result


def report_damage(manifest: str, lock: Lock | None) -> Iterator[Diagnostic]:
    """Reports the manifest's lock file if it cannot be used."""
    if lock and lock.damage:
        path = file.path_for(manifest)
        headline = f"{files.display_path(path)} is not used: {lock.damage.reason}"
        fix = "upgrade kbuild" if lock.damage.is_newer else f"{_RENEW}, which keeps what still holds"
        yield Diagnostic.create(
            "damaged-lock", headline, manifest, None, Location(path, lock.damage.line, 1, 0), fix=fix
        )


def report_stale_proofs(results: Sequence[EntryResult]) -> Iterator[Diagnostic]:
    """Reports the stale and the missing proofs, in one diagnostic for the whole run."""
    judged = (result for result in results if not result.awaits_generation)
    stale = [result for result in judged if result.freshness in (Freshness.STALE, Freshness.ABSENT)]
    if stale:
        count = f"{len(stale):,} proofs are" if len(stale) > 1 else "1 proof is"
        headline = f"{count} stale or missing in {file.NAME}; {_RENEW}"
        yield Diagnostic.create("stale-proof", headline, stale[0].manifest, None, None)


def _why_not_locked(result: EntryResult) -> tuple[str, str]:
    """Returns the reason why the entry has no fresh proof on its floor, and the fix."""
    if result.awaits_generation:
        return "the build has yet to generate files that it needs", "configure the build"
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


def report_unproved_floors(results: Sequence[EntryResult]) -> Iterator[Diagnostic]:
    """Reports, for `--locked`, each entry that has no fresh proof on its floor."""
    for result in results:
        if not result.is_floor_proved:
            headline = f"{result.name} has no fresh proof on its floor"
            cause, fix = _why_not_locked(result)
            yield Diagnostic.create("not-locked", headline, result.manifest, result.name, None, cause, fix)
