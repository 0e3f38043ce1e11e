"""Prints the outcome of `verify` and `scan --verify`, and chooses their exit status."""

from __future__ import annotations

from kbuild.checking.rules.catalog import Severity
from kbuild.cli import output
from kbuild.cli.render import machine, proofs
from kbuild.cli.render.style import Style
from kbuild.verifying.run import Outcome
from kbuild.verifying.trials import Verdict


def show(outcome: Outcome, output_format: str, verbose: bool, seconds: float, *, find: bool = False) -> None:
    """Prints the trials and the findings. With `find`, the text also has each entry's true floor."""
    if output_format == "text":
        output.show(proofs.text(outcome, Style.of_stdout(), seconds, verbose=verbose, find=find))
    elif output_format == "json":
        output.show(machine.dumps(proofs.fields(outcome.cases, outcome.report)))
    else:
        output.show_report(outcome.report, output_format, verbose)


def exit_status(outcome: Outcome, strict: bool, allow_unproved: bool = False) -> int:
    """Returns 1 for a failure, 2 if something could not be proved, and 0 otherwise."""
    cases, report, _ = outcome
    if report.fails(strict):
        return 1
    if strict and any(case.over_budget for case in cases):
        return 1
    if allow_unproved:
        return 0
    if any(finding.code == "unproved" and finding.severity is Severity.WARNING for finding in report.diagnostics):
        return 2
    verdicts = {trial.verdict for case in cases for trial in case.trials.values()}
    if cases and verdicts <= {Verdict.UNPROVED}:
        output.log("error: nothing was compiled, so nothing is proved; check --cuda against the entries' ranges")
        return 2
    return 0
