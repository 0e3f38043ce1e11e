"""Defines `kbuild matrix`."""

from __future__ import annotations

import re

import click

from kbuild.checking import run
from kbuild.checking.matrix import coverage, usable_releases
from kbuild.cli import options, output
from kbuild.cli.render import machine, matrix
from kbuild.cli.render.style import Style, plural
from kbuild.init import loose
from kbuild.project import config
from kbuild.project.config import Cell


def _parse_cells(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[Cell]:
    cells = []
    for value in " ".join(values).replace(",", " ").split():
        if not (match := re.fullmatch(r"([\w.+-]+)[:@=](.+)", value)):
            raise click.BadParameter(f"{value!r} is not TARGET:RELEASE, as in sm_100a:12.9")
        cells.append((loose.known_targets([match[1]])[0], options.RELEASE.convert(match[2], parameter, context)))
    return cells


@click.command("matrix")
@options.paths
@options.build_dir
@options.arch()
@click.option(
    "--cell",
    "cells",
    multiple=True,
    callback=_parse_cells,
    metavar="SM:X.Y",
    help="A cell that CI runs. Repeatable. Default: [tool.kbuild.matrix].",
)
@click.option(
    "--all-cells",
    is_flag=True,
    help="With --format github, also list the cells that CI already runs, and the newest release.",
)
@click.option("--strict", is_flag=True, help="Fail if there is a gap.")
@options.output_format("text", "json", "github")
@options.verbose
def command(
    paths: tuple[str, ...],
    arches: tuple[str, ...],
    cells: list[Cell],
    all_cells: bool,
    strict: bool,
    output_format: str,
    verbose: bool,
) -> None:
    """Draw targets against releases, and find what CI leaves untested.

    --format github prints the proposed cells as a GitHub Actions matrix.

    \b
    Examples:
      kbuild matrix
      kbuild matrix --cell sm_100a:13.0 --cell sm_90a:12.8 --strict
    """
    settings = config.load()
    report = run.check(paths, arches, settings)
    result = coverage(report.entries, cells or settings.matrix, report.libraries)
    if count := sum(not usable_releases(entry) for entry in result.unbuilt):
        output.warn(f"no cell can build {plural(count, 'entry', 'entries')}; `kbuild explain .` says why")
    if output_format == "text":
        output.show(matrix.text(result, Style.of_stdout(), verbose))
    elif output_format == "github":
        output.show(matrix.github(result, all_cells))
    else:
        output.show(machine.dumps(matrix.fields(result)))
    has_gaps = result.unbuilt or result.untested_floors
    raise click.exceptions.Exit(1 if strict and has_gaps else 0)
