from __future__ import annotations

import click

from kbuild import config
from kbuild.adopt import loose
from kbuild.checker.assess import assess_many
from kbuild.checker.results import Report
from kbuild.checker.run import with_severities
from kbuild.cli import options, output
from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.report import explain
from kbuild.report.style import Style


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
    entries = loose.entries(sources, arches, words, include_dirs, min_cuda and str(min_cuda))
    if prove:
        from kbuild.cli import building, verify
        from kbuild.compiler.session import DEFAULT_TIMEOUT
        from kbuild.proof.verify import Request
        from kbuild.proof.verify import verify as run_verify

        with building.session_options(settings, "verifying", None, DEFAULT_TIMEOUT, None) as session:
            proofs = run_verify(entries, {}, Request(), session, output.log)
        verify.finish(proofs, verify.report_of(proofs, {}, settings), output_format, verbose, False, strict, False)
    assessments = assess_many(entries, {})
    found = with_severities([diagnostic for one in assessments for diagnostic in one.diagnostics], settings.rules)
    report = Report([assessment.result for assessment in assessments], found)
    for assessment in assessments if output_format == "text" else ():
        style, result = Style.of_stdout(), assessment.result
        verdict = releases.describe(result.builds_on) + ("" if result.certain else ", at most")
        output.show(
            style.wrap(
                "", f"{result.name} builds on CUDA {verdict}" if result.builds_on else f"{result.name} builds nowhere"
            )
        )
        output.show(explain.causes(assessment, style, verbose))
    output.show_report(report, output_format, verbose)
    raise click.exceptions.Exit(int(report.fails(strict or settings.strict)))
