"""What a fresh proof makes of an entry's requirements, and what `check` says of the locks themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from kbuild.analysis.findings import Cause, Location, Requirement
from kbuild.checker.classes import Classes
from kbuild.checker.results import EntryResult
from kbuild.cuda import flags, releases, targets
from kbuild.lock import file
from kbuild.lock.file import Lock
from kbuild.lock.freshness import Freshness, Locks, Standing
from kbuild.lock.record import Fault, Recorded, tag
from kbuild.manifest.model import Entry
from kbuild.rules.diagnostic import Diagnostic
from kbuild.sources.reader import Reader
from kbuild.system import files

_RENEW = "run `kbuild verify --lock`"


def needs_reading(entry: Entry, standing: Standing) -> bool:
    proof = standing.fresh
    return proof is None or proof.read or bool(proof.unmentioned(entry.arch))


def standings(locks: Locks, reader: Reader) -> Callable[[Entry], Standing]:
    """Returns the function that gives an entry's standing."""
    classes = Classes(reader)

    def standing(entry: Entry) -> Standing:
        found = locks.standing(entry)
        return (
            found._replace(recorded=with_sound_inferences(entry, found.fresh, locks, classes)) if found.fresh else found
        )

    return standing


def with_sound_inferences(entry: Entry, proof: Recorded, locks: Locks, classes: Classes) -> Recorded:
    """The first method inferred across version tests that it did not see."""
    guessed = proof.inferred | proof.partly
    if not (proof.is_of_the_first_method and guessed and locks.first_method.may_test_the_version(entry, proof)):
        return proof
    if not (unseen := guessed - releases.union(where for where in classes.of(entry) if where & proof.built)):
        return proof
    return proof._replace(
        inferred=proof.inferred - unseen, partly=proof.partly - unseen, unsure=proof.unsure | unseen, written={}
    )


def _of_fault(entry: Entry, fault: Fault) -> Requirement:
    said = f"the compiler says: {fault.error}" if fault.on else ""
    subject = f"{fault.why} ({said})" if fault.why and said else fault.why or said
    place = fault.at and fault.at._replace(path=entry.locate(fault.at.path))
    return Requirement(Cause.PROOF, subject, "", fault.on | fault.inferred, location=place)


def earlier_failures(entry: Entry, standing: Standing) -> Iterator[Requirement]:
    """A failure stays in view, as a doubt, until a compiler has built that release."""
    if recorded := standing.recorded:
        doubt = f"that was before the last change, and no compiler has cleared it; {_RENEW}"
        for fault in (*recorded.earlier, *(() if standing.fresh else recorded.faults)):
            if fault.on:
                yield _of_fault(entry, fault)._replace(fails_on=fault.on, doubt=doubt)


def requirements(entry: Entry, proof: Recorded, by_reading: Sequence[Requirement]) -> Iterator[Requirement]:
    """A compiler's verdict overrides reading in both directions."""
    yield from (_of_fault(entry, fault) for fault in proof.faults)
    if proof.unsure:
        doubt = "no nvcc could try it, and the releases around see other code or do not tell"
        yield Requirement(Cause.PROOF, "the lock", "leaves this open", proof.unsure, doubt)
    left = proof.unmentioned(entry.arch)
    for requirement in by_reading:
        if requirement.fails_on & left or not requirement.fails_on:
            yield requirement._replace(fails_on=requirement.fails_on & left)


def worth_reporting(found: Sequence[Requirement], standing: Standing) -> list[Requirement]:
    """A stale proof does not bring back the doubts that it had settled."""
    settled = standing.recorded.settled if standing.recorded and standing.freshness is Freshness.STALE else ()
    return [one for one in found if not (settled and one.doubt and one.kind is not Cause.PROOF and tag(one) in settled)]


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


def unproved_floors(results: Sequence[EntryResult]) -> Iterator[Diagnostic]:
    """Reports, for `--locked`, each entry that has no fresh proof on its floor."""
    for one in results:
        if not one.is_floor_proved:
            cause = {Freshness.FRESH: "its floor was not tried", Freshness.STALE: "its inputs have changed"}
            why = cause.get(one.freshness, f"it is not in {file.NAME}")
            fix, floor = _RENEW, one.declared_range & targets.available(one.arch)
            if one.freshness is Freshness.FRESH and floor and floor.oldest not in flags.with_nvcc():
                why = f"no nvcc has built the code that CUDA {floor.oldest} sees"
                fix = f"{_RENEW} with --install or with your own nvcc {floor.oldest}, or raise min_cuda"
            yield Diagnostic.of(
                "not-locked", f"{one.name} has no fresh proof on its floor", one.manifest, one.name, None, why, fix
            )
