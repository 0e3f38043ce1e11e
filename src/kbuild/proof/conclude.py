"""From trials to diagnostics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.manifest.dispatch import out_of_range
from kbuild.manifest.document import Document
from kbuild.proof.trials import Status
from kbuild.proof.verify import Proof
from kbuild.rules import support
from kbuild.rules.catalog import RULES
from kbuild.rules.diagnostic import Diagnostic, location_of

_PASSED = (Status.BUILDS, Status.PARTIAL)


def true_floor(proof: Proof, start: Release | None = None) -> Release | None:
    """The lowest release from `start` on that builds, if every one below it failed or is certain to."""
    possible = (proof.settled or proof.static).result.builds_on
    for release in releases.members(
        targets.available(proof.entry.arch) & releases.between(start or releases.known()[0])
    ):
        trial = proof.trials.get(release)
        if trial and trial.status in _PASSED:
            return release
        if not (trial and trial.status is Status.FAILS) and possible & releases.only(release):
            return None
    return None


class _Conclusions:
    def __init__(self, proof: Proof, document: Document | None) -> None:
        self._proof = proof
        self._entry = entry = proof.entry
        self._document = document
        self._in_range = {r: trial for r, trial in sorted(proof.trials.items()) if not out_of_range(entry, r)}

    def _say(self, code: str, headline: str, cause: str, fix: str = "") -> Diagnostic:
        entry = self._entry
        declared = location_of(self._document, entry.min_cuda.at) if self._document and entry.min_cuda else None
        message = f"{entry.name} {headline}: {cause}"
        return Diagnostic(
            code, RULES[code].severity, message, entry.manifest, entry.name, declared, cause, fix, declared
        )

    def _at_its_cause(self, diagnostic: Diagnostic, release: Release) -> Diagnostic:
        causes = (r for r in self._proof.static.requirements if r.location and r.fails_on & releases.only(release))
        cause = min(causes, key=lambda requirement: bool(requirement.doubt), default=None)
        return diagnostic._replace(location=cause.location, chain=cause.chain) if cause else diagnostic

    def failures(self) -> Iterator[Diagnostic]:
        entry, proof = self._entry, self._proof
        failed = [release for release, trial in self._in_range.items() if trial.status is Status.FAILS]
        later = proof.lowest_that_builds(entry.floor) if entry.floor in failed and entry.floor else None
        if later and entry.floor:
            exact = true_floor(proof, entry.floor)
            headline = f"declares CUDA {entry.floor} but " + (f"needs {exact}" if exact else "fails there")
            fix = (
                f'set min_cuda to "{exact}" (kbuild verify --fix)'
                if exact
                else f"it builds on {later}; `kbuild verify --find --install` finds the floor"
            )
            found = self._say("floor-too-low", headline, _general(proof.trials[entry.floor].reason), fix)
            yield self._at_its_cause(found._replace(needs=str(exact or "")), entry.floor)
            failed = [release for release in failed if release > later]
        if failed:
            headline = f"fails on CUDA {', '.join(map(str, failed))}"
            yield self._at_its_cause(
                self._say("fails-to-build", headline, _general(proof.trials[failed[0]].reason)), failed[0]
            )

    def gaps(self) -> Iterator[Diagnostic]:
        for release, trial in self._in_range.items():
            if trial.status is Status.UNPROVED:
                fix = "run `kbuild verify --install`" if trial.reason.endswith("is not installed") else ""
                yield self._say("unproved", f"is unproved on CUDA {release}", trial.reason, fix)
            elif trial.status is Status.PARTIAL:
                yield self._say("unproved", f"is only partly proved on CUDA {release}", trial.reason)._replace(
                    severity="note"
                )
        if not self._in_range and (self._proof.trials or not targets.is_known(self._entry.arch)):
            yield self._say("unproved", "is unproved", "no release in its declared range was tried")

    def from_the_tables(self) -> Iterator[Diagnostic]:
        """What reading the source says of the releases that no compiler could be asked about."""
        proof = self._proof
        untried = releases.set_of(r for r, trial in self._in_range.items() if trial.status is Status.UNPROVED)
        if not untried:
            return
        before = {diagnostic.code for diagnostic in proof.static.diagnostics}
        judged = [
            d
            for d, cause in support.judge(self._entry, (proof.settled or proof.static).requirements)
            if cause and cause.fails_on & untried
        ]
        for diagnostic in judged:
            if diagnostic.code in before or (proof.settled and "possibly-fails" in before):
                how = "the emitted PTX shows it" if diagnostic.code not in before else "by the tables"
                declared = self._say(diagnostic.code, "", "").declared_at
                message = diagnostic.message.replace(": ", f" ({how}): ", 1)
                yield diagnostic._replace(
                    message=message, declared_at=declared, location=diagnostic.location or declared
                )
        if proof.settled and "possibly-fails" in before and not judged:
            cause = "the emitted PTX does not hold the instruction that was in doubt"
            yield self._say("possibly-fails", "is cleared", cause)._replace(severity="note")

    def disagreements(self) -> Iterator[Diagnostic]:
        static = support.Support.of(self._proof.static.requirements)
        for release, trial in sorted(self._proof.trials.items()):
            bit = releases.only(release) if release in releases.known() else 0
            if trial.status is Status.BUILDS and bit & ~static.builds_on:
                yield self._say(
                    "static-disagreement", f"builds on CUDA {release}", "`check` is certain that it fails there"
                )
            elif trial.status is Status.FAILS and bit & static.builds_on & ~static.doubtful:
                yield self._say("static-disagreement", f"fails on CUDA {release}", "`check` sees nothing that would")
                return


def _general(error: str) -> str:
    """ptxas starts with a temporary file's name and a line in it, which mean nothing afterwards."""
    return f"ptxas: {error.partition(' : ')[2]}" if error.startswith("ptxas") and " : " in error else error


def diagnostics(proof: Proof, documents: Mapping[str, Document]) -> list[Diagnostic]:
    conclusions = _Conclusions(proof, documents.get(proof.entry.manifest))
    found = [*conclusions.failures(), *conclusions.from_the_tables(), *conclusions.disagreements(), *conclusions.gaps()]
    return [diagnostic for diagnostic in found if diagnostic.code not in proof.entry.ignore]
