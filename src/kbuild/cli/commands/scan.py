"""Defines `kbuild scan`."""

from __future__ import annotations

import time

import click

from kbuild.checking.assess import assess_all
from kbuild.checking.results import Report
from kbuild.checking.rules.suppress import with_severities
from kbuild.cli import options, output
from kbuild.cli.render import kernels, text
from kbuild.cli.render.style import Style
from kbuild.cuda.releases import Release
from kbuild.init import loose
from kbuild.project import config
from kbuild.project.config import Config
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest.model import Entry


def _prove(entries: list[Entry], settings: Config, output_format: str, verbose: bool, strict: bool) -> int:
    """Compiles the entries as `verify` does, and returns the exit status."""
    # Without --verify, a scan starts as quickly as a check does.
    from kbuild.cli import building, proving
    from kbuild.verifying.run import Request, verify
    from kbuild.verifying.search import SearchOptions

    started_at = time.monotonic()
    outcome = verify(Request(entries, {}, SearchOptions()), building.prepare(settings))
    proving.show(outcome, output_format, verbose, time.monotonic() - started_at)
    return proving.exit_status(outcome, strict)


@click.command("scan")
@click.argument("sources", nargs=-1, required=True, type=click.Path())
@options.arch("A target to build for. Repeatable.", required=True)
@options.compiler_flags
@click.option("--min-cuda", type=options.RELEASE, help="A floor to hold the sources to.")
@click.option(
    "--verify", "prove", is_flag=True, help="Also compile them, on their floor and on the newest release at hand."
)
@options.strict
@options.output_format(*output.REPORT_FORMATS)
@options.verbose
def command(
    sources: tuple[str, ...],
    arches: tuple[str, ...],
    include_dirs: tuple[str, ...],
    defines: tuple[str, ...],
    undefines: tuple[str, ...],
    flags: tuple[str, ...],
    depends: tuple[str, ...],
    min_cuda: Release | None,
    prove: bool,
    strict: bool,
    output_format: str,
    verbose: bool,
) -> None:
    """Give the verdicts of `check` for sources that have no manifest.

    \b
    Examples:
      kbuild scan kernel.cu --arch sm_100a
      kbuild scan csrc --arch sm_90a -I include -DWIDE --min-cuda 12.4
    """
    settings = config.load()
    words = options.command_line(defines, undefines, flags)
    dependencies = loose.resolve_dependencies(depends, Resolver(settings.dependencies))
    floor = str(min_cuda) if min_cuda else None
    entries = loose.entries(sources, arches, words, include_dirs, floor, dependencies)
    if prove:
        raise click.exceptions.Exit(_prove(entries, settings, output_format, verbose, strict or settings.strict))
    assessments = assess_all(entries, {})
    unrated = (diagnostic for assessment in assessments for diagnostic in assessment.diagnostics)
    findings = with_severities(unrated, settings.rules)
    report = Report([assessment.result for assessment in assessments], findings)
    if output_format == "text":
        style = Style.of_stdout()
        verdicts = (line for assessment in assessments for line in kernels.scanned(assessment, style, verbose))
        output.show(
            [*text.diagnostics(findings, style, verbose), *verdicts, *style.wrap("", text.closing_line(report))]
        )
    else:
        output.show_report(report, output_format, verbose)
    raise click.exceptions.Exit(int(report.fails(strict or settings.strict)))
