"""Defines `kbuild check`."""

from __future__ import annotations

import os

import click

from kbuild.checking import baseline as baselines
from kbuild.checking import run
from kbuild.checking.reading.budget import Budget
from kbuild.checking.results import Report
from kbuild.cli import fixing, options, output
from kbuild.cli.render.style import plural
from kbuild.cuda.releases import Release
from kbuild.project import config
from kbuild.system import files


@click.command("check")
@options.paths
@options.build_dir
@options.arch()
@click.option("--cuda", type=options.RELEASE, help="List all that blocks this release, whatever the entries declare.")
@click.option("--fix", is_flag=True, help="Raise the floors that are too low, and lift the ceilings that can go.")
@click.option("--diff", is_flag=True, help="Show what --fix would change, and change nothing.")
@click.option("--update-digests", is_flag=True, help="With --fix or --diff, also record the sources' new digests.")
@click.option("--high-floors", is_flag=True, help="Also note floors that are higher than needed.")
@click.option(
    "--changed", is_flag=True, help="Check only the entries that these files, or what git sees changed, affect."
)
@click.option("--baseline", type=click.Path(dir_okay=False), help="Pass over the findings listed in this file.")
@click.option("--write-baseline", is_flag=True, help="List today's findings in the baseline file.")
@click.option("--locked", is_flag=True, help="Fail unless each entry has a fresh proof on its floor in kbuild.lock.")
@options.budget("Stop reading after this long. The entries that a change most likely breaks come first.")
@options.reading_jobs
@options.strict
@options.output_format(*output.REPORT_FORMATS, "markdown")
@options.verbose
def command(
    paths: tuple[str, ...],
    arches: tuple[str, ...],
    cuda: Release | None,
    fix: bool,
    diff: bool,
    update_digests: bool,
    high_floors: bool,
    changed: bool,
    baseline: str | None,
    write_baseline: bool,
    locked: bool,
    deadline: float | None,
    jobs: int | None,
    strict: bool,
    output_format: str,
    verbose: bool,
) -> None:
    """Compare each min_cuda with what the sources need.

    It needs no toolkit, GPU or network. A PATH is a manifest, a folder to search, or a source or header (for the
    entries that use it). An ENTRY is a name, a glob or a unique fragment of a name.

    \b
    Examples:
      kbuild check
      kbuild check --cuda 13.0
      kbuild check pkg/build.json#051de8b4
      kbuild check pkg --arch sm_100a --diff
      kbuild check --format sarif > kbuild.sarif
    """
    if update_digests and not (fix or diff):
        raise click.UsageError("--update-digests goes with --fix or --diff")
    if diff and output_format != "text":
        raise click.UsageError("--diff prints a patch, so it takes no --format")
    if write_baseline and deadline is not None:
        raise click.UsageError("a baseline needs every entry read, so --write-baseline takes no --budget")
    if cuda and (fix or diff or write_baseline):
        raise click.UsageError(
            "--cuda asks about one release, so it goes with none of --fix, --diff and --write-baseline"
        )
    settings = config.load()
    if high_floors:
        settings = settings._replace(rules={**settings.rules, "floor-too-high": "note"})
    baseline_path = os.path.abspath(baseline) if baseline else settings.baseline
    if cuda and not baseline:
        baseline_path = None
    if write_baseline and not baseline_path:
        baseline_path = settings.absolute(config.DEFAULT_BASELINE)

    def make_report(*, final: bool) -> Report:
        check = run.check_commit if changed else run.check
        question = run.Question(locked, with_obstacles=output_format == "json", release=cuda)
        report = check(paths, arches, settings, question, Budget(jobs, deadline))
        # What is about to be fixed belongs in no baseline, not even in the old one.
        if baseline_path is None or (write_baseline and not final):
            return report
        if write_baseline:
            count = baselines.write(baselines.with_every_cause(report, settings), baseline_path)
            output.log(f"wrote {plural(count, 'finding')} to {files.display_path(baseline_path)}")
        return baselines.apply(report, baseline_path)

    report = make_report(final=not (fix or diff))
    if diff:
        fixing.show_diff(report, update_digests)
    else:
        if fix:
            has_fixed = fixing.apply(report.diagnostics, digests=update_digests)
            if has_fixed or write_baseline:
                report = make_report(final=True)
        # A hook says nothing about a commit that affects no entry.
        is_quiet = changed and output_format == "text" and not report.entries and not report.diagnostics
        if not is_quiet:
            output.show_report(report, output_format, verbose)
    raise click.exceptions.Exit(int(report.fails(strict or settings.strict)))
