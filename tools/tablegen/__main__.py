"""Runs the table generators from the command line."""

from __future__ import annotations

import click

from kbuild.cli.options import RELEASE
from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.nvcc.toolkits import install
from tablegen import (
    builtin_table,
    common,
    flag_table,
    macro_table,
    name_table,
    ptx_table,
    release_table,
    standard_table,
    successor_table,
    variable_table,
)

# The order matters: a generator may read the tables that are written before its own.
_GENERATORS = {
    "releases": release_table,
    "flags": flag_table,
    "macros": macro_table,
    "standard": standard_table,
    "ptx": ptx_table,
    "names": name_table,
    "builtins": builtin_table,
    "successors": successor_table,
    "variables": variable_table,
}


@click.command()
@click.argument("tables", nargs=-1, type=click.Choice(list(_GENERATORS)))
@click.option("--add", type=RELEASE, multiple=True, help="A release that the tables do not have yet.")
@click.option("--instruction", metavar="PREFIX", help="Measure only these instructions of the table `ptx`.")
def main(tables: tuple[str, ...], add: tuple[Release, ...], instruction: str | None) -> None:
    """Install every release, and measure the tables again: all of them, or those named. An interrupted run resumes."""
    toolkits = [install.install(release, common.log) for release in sorted({*releases.known(), *add})]
    if instruction:
        ptx_table.generate(toolkits, instruction)
        return
    for name, generator in _GENERATORS.items():
        if name in tables or not tables:
            generator.generate(toolkits)


if __name__ == "__main__":
    main()
