"""Defines `kbuild toolchain`."""

from __future__ import annotations

import click

from kbuild.cli import options, output
from kbuild.cli.render import machine
from kbuild.cli.render.style import Style
from kbuild.cuda.releases import Release
from kbuild.nvcc.toolkits import discover, install, installers
from kbuild.nvcc.toolkits.toolkit import Toolkit

_WITHOUT_NVCC = (
    "Without nvcc, a release proves .ptx units and entries with an nvrtc record. For the others NVRTC stands in: "
    "that proves their PTX, and not their nvcc flags or host code."
)


def _fields(toolkit: Toolkit) -> dict[str, object]:
    return {
        "cuda": str(toolkit.release),
        "version": toolkit.version,
        "tools": toolkit.tools,
        "origin": toolkit.origin,
        "root": str(toolkit.root),
    }


def _table(toolkits: list[Toolkit]) -> list[str]:
    rows = [[toolkit.version, " ".join(toolkit.tools), toolkit.origin, str(toolkit.root)] for toolkit in toolkits]
    return Style.of_stdout().table([["CUDA", "tools", "found in", "at"], *rows])


@click.group("toolchain")
def command() -> None:
    """List, install and remove toolkits. It needs no root, and downloads only when asked.

    \b
    Examples:
      kbuild toolchain install 12.8 12.9
      kbuild toolchain list
    """


@command.command("list")
@options.output_format()
def list_command(output_format: str) -> None:
    """Show the toolkits on this machine, the one that `compile` prefers first."""
    toolkits = list(discover.discover())
    if output_format == "json":
        output.show(machine.dumps({"toolkits": list(map(_fields, toolkits))}))
    elif toolkits:
        output.show(_table(toolkits))
        if not all(toolkit.nvcc for toolkit in toolkits):
            output.show(Style.of_stdout().wrap("", _WITHOUT_NVCC))
    else:
        output.show("No toolkit was found; `kbuild toolchain install X.Y` gets one.")


@command.command("install")
@click.argument("wanted", nargs=-1, required=True, type=options.RELEASE, metavar="X.Y...")
def install_command(wanted: tuple[Release, ...]) -> None:
    """Install releases into kbuild's own folder, through your pip and conda settings."""
    for release in wanted:
        toolkit = install.install(release, output.log)
        output.show(f"{toolkit}: {', '.join(toolkit.tools)}")
        if not toolkit.nvcc:
            output.log(_WITHOUT_NVCC)
            if release.major == 12 and not installers.conda_program():
                output.log("nvcc 12 comes from conda-forge: install micromamba, and run this again.")


@command.command("remove")
@click.argument("unwanted", nargs=-1, required=True, type=options.RELEASE, metavar="X.Y...")
def remove_command(unwanted: tuple[Release, ...]) -> None:
    """Remove releases that kbuild installed."""
    for release in unwanted:
        install.remove(release)
        output.show(f"Removed CUDA {release}.")
