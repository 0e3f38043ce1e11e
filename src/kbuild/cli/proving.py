"""How `verify` and `scan --verify` end."""

from __future__ import annotations

from collections.abc import Sequence

import click

from kbuild.checking.results import Report
from kbuild.checking.rules.catalog import Severity
from kbuild.cli import output
from kbuild.cli.render import machine
from kbuild.cli.render import proofs as rendering
from kbuild.cli.render.style import Style
from kbuild.verifying.case import Case
from kbuild.verifying.trials import Verdict


def show(cases: Sequence[Case], report: Report, output_format: str, verbose: bool, find: bool = False) -> None:
    if output_format == "text":
        output.show(rendering.text(cases, report, Style.of_stdout(), verbose, find))
    elif output_format == "json":
        output.show(machine.dumps(rendering.fields(cases, report)))
    else:
        output.show_report(report, output_format, verbose)


def exit_for(
    cases: Sequence[Case], report: Report, strict: bool, allow_unproved: bool = False
) -> click.exceptions.Exit:
    if report.fails(strict) or (strict and any(case.left for case in cases)):
        return click.exceptions.Exit(1)
    unproved = any(found.code == "unproved" and found.severity is Severity.WARNING for found in report.diagnostics)
    verdicts = {trial.verdict for case in cases for trial in case.trials.values()}
    if cases and verdicts <= {Verdict.UNPROVED} and not (unproved or allow_unproved):
        output.log("error: nothing was compiled, so nothing is proved; check --cuda against the entries' ranges")
        unproved = True
    return click.exceptions.Exit(2 if unproved and not allow_unproved else 0)
