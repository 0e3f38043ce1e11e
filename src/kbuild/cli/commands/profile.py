"""Defines `kbuild profile`."""

from __future__ import annotations

import json

import click

from kbuild.cache import timeline
from kbuild.cli import options, output
from kbuild.cli.render import machine, profiles
from kbuild.cli.render.style import Style
from kbuild.compiling import cache_settings
from kbuild.errors import KbuildError
from kbuild.project import config
from kbuild.system import files


@click.command("profile")
@click.option("--trace", type=click.Path(dir_okay=False), help="Also write a trace, which ui.perfetto.dev opens.")
@click.option(
    "--pause",
    type=click.FloatRange(0),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="The build began after the last pause of this length.",
)
@options.output_format()
@options.verbose
def command(trace: str | None, pause: float, output_format: str, verbose: bool) -> None:
    """List the sources and steps of the last build that took the most time and memory.

    It covers what kbuild-nvcc, compile, verify and the JIT ran with nvcc. A cache hit runs no step.

    \b
    Examples:
      kbuild profile
      kbuild profile --trace build-trace.json
    """
    records = timeline.last_build(timeline.read(cache_settings.local(config.load()).root), pause)
    if not records:
        raise KbuildError("no compile is recorded in this cache; build with kbuild-nvcc or `kbuild compile` first")
    if trace:
        files.rewrite(trace, json.dumps(profiles.trace(records)).encode())
        output.log(f"wrote {trace}")
    if output_format == "json":
        output.show(machine.dumps({"steps": [record._asdict() for record in records]}))
    else:
        output.show(profiles.text(records, Style.of_stdout(), verbose))
