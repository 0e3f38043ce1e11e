"""What a fresh proof makes of an entry's requirements, and what `check` says of the locks themselves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kbuild.analysis.findings import Cause, Location, Requirement
from kbuild.checker.results import EntryResult
from kbuild.lock import file
from kbuild.lock.file import Lock
from kbuild.lock.freshness import Freshness, Standing
from kbuild.lock.record import Recorded, tag
from kbuild.manifest.model import Entry
from kbuild.rules.diagnostic import Diagnostic
from kbuild.system import files

_RENEW = "run `kbuild verify --lock`"


def needs_reading(entry: Entry, standing: Standing) -> bool:
    proof = standing.fresh
    return proof is None or proof.read or bool(proof.unmentioned(entry.arch))


def requirements(entry: Entry, proof: Recorded, by_reading: Sequence[Requirement]) -> Iterator[Requirement]:
    """A compiler's verdict overrides reading in both directions."""
    for fault in proof.faults:
        said = f"the compiler says: {fault.error}" if fault.on else ""
        subject = f"{fault.why} ({said})" if fault.why and said else fault.why or said
        place = fault.at and fault.at._replace(path=entry.locate(fault.at.path))
        yield Requirement(Cause.PROOF, subject, "", fault.on | fault.inferred, location=place)
    if proof.unsure:
        doubt = "it could not be tried there, and the releases around do not tell"
        yield Requirement(Cause.PROOF, "the lock", "leaves this open", proof.unsure, doubt)
    left = proof.unmentioned(entry.arch)
    for requirement in by_reading:
        if requirement.fails_on & left or not requirement.fails_on:
            yield requirement._replace(fails_on=requirement.fails_on & left)


def worth_reporting(found: Sequence[Requirement], standing: Standing) -> list[Requirement]:
    """A stale proof does not bring back the doubts that it had settled."""
    settled = standing.recorded.settled if standing.recorded and standing.freshness is Freshness.STALE else ()
    return [one for one in found if not (settled and one.doubt and tag(one) in settled)]


def damage(manifest: str, lock: Lock | None) -> Iterator[Diagnostic]:
    if lock and lock.damage:
        path = file.path_for(manifest)
        headline = f"{files.shown(path)} is not used: {lock.damage.what}"
        fix = f"{_RENEW}, which keeps what still holds"
        yield Diagnostic.of("damaged-lock", headline, manifest, None, Location(path, lock.damage.line, 1, 0), fix=fix)


def staleness(results: Sequence[EntryResult]) -> Iterator[Diagnostic]:
    """One line for the whole run."""
    if stale := [one for one in results if one.freshness in (Freshness.STALE, Freshness.ABSENT)]:
        count = f"{len(stale):,} proofs are" if len(stale) > 1 else "1 proof is"
        yield Diagnostic.of(
            "stale-proof", f"{count} stale or missing in {file.NAME}; {_RENEW}", stale[0].manifest, None, None
        )


def unproved_floors(results: Sequence[EntryResult]) -> Iterator[Diagnostic]:
    """For `--locked`."""
    for one in results:
        if not one.is_floor_proved:
            cause = {Freshness.FRESH: "its floor was not tried", Freshness.STALE: "its inputs have changed"}
            why = cause.get(one.freshness, f"it is not in {file.NAME}")
            yield Diagnostic.of(
                "not-locked", f"{one.name} has no fresh proof on its floor", one.manifest, one.name, None, why, _RENEW
            )
