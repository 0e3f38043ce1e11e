from __future__ import annotations

from pathlib import Path

import click

from kbuild.cli.options import RELEASE
from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.tablegen import bench, flag_table, header_table, name_table, ptx_table, release_table
from kbuild.toolchain import install

_TABLES = ("releases", "flags", "headers", "ptx", "names")


@click.command()
@click.argument("tables", nargs=-1, type=click.Choice(_TABLES))
@click.option("--add", type=RELEASE, multiple=True, help="A release that the tables do not have yet.")
@click.option(
    "--real-code",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    help="A folder of kernels whose inline asm joins the candidates.",
)
def main(tables: tuple[str, ...], add: tuple[Release, ...], real_code: tuple[Path, ...]) -> None:
    """Install every release, and measure the tables again: all of them, or those named. An interrupted run resumes."""
    toolkits = [install.install(release, bench.log) for release in sorted({*releases.known(), *add})]
    for name in _TABLES:
        if name == "ptx" and (name in tables or not tables):
            ptx_table.generate(toolkits, real_code)
        elif name in tables or not tables:
            generators = {"releases": release_table, "flags": flag_table, "headers": header_table, "names": name_table}
            generators[name].generate(toolkits)


if __name__ == "__main__":
    main()
