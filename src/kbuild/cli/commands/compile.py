"""Defines `kbuild compile`."""

from __future__ import annotations

import os
import time

import click

from kbuild.cli import building, options, output
from kbuild.cli.render import builds, machine
from kbuild.cli.render.style import Style
from kbuild.compiling.fields import build_fields
from kbuild.compiling.results import Status
from kbuild.compiling.run import EMITS, Request, build
from kbuild.cuda.releases import Release
from kbuild.nvcc.toolkits import engines
from kbuild.project import config
from kbuild.project.selection.choose import pick


@click.command("compile")
@options.paths
@options.build_dir
@options.arch()
@click.option(
    "--engine",
    type=click.Choice(engines.CHOICES),
    default="auto",
    help="auto: what the manifest implies, and NVRTC where nvcc cannot run.",
)
@click.option("--emit", type=click.Choice(list(EMITS)), default="cubin", help="What to build.")
@click.option("--out", type=click.Path(file_okay=False), help="Write the results here, and not only to the cache.")
@click.option("--overwrite", is_flag=True, help="With --emit so, replace or remove libraries that kbuild did not make.")
@click.option("--cuda", type=options.RELEASE, help="Use this release, among those found or installed.")
@building.common
@click.option("--why", is_flag=True, help="Say what changed since each entry was last built.")
@click.option("--resources", is_flag=True, help="Report registers, spills and shared memory for each kernel.")
@options.output_format()
@options.verbose
def command(
    paths: tuple[str, ...],
    arches: tuple[str, ...],
    engine: str,
    emit: str,
    out: str | None,
    overwrite: bool,
    cuda: Release | None,
    nvcc: str | None,
    jobs: int | None,
    timeout: float,
    cluster: str | None,
    shard: tuple[int, int] | None,
    why: bool,
    resources: bool,
    output_format: str,
    verbose: bool,
) -> None:
    """Compile entries with nvcc or NVRTC, through the cache.

    This runs a compiler with the manifest's flags, so use it only on manifests that you trust.

    \b
    Examples:
      kbuild compile --arch sm_100a --out build/cubins
      kbuild compile pkg/build.json#walk --engine nvrtc --resources
      kbuild compile pkg --emit so --cuda 13.0
    """
    started_at = time.monotonic()
    settings = config.load()
    picked = pick(paths, arches, settings)
    entries = building.sharded(picked.entries, shard)
    folder = os.path.abspath(out) if out else None
    request = Request(EMITS[emit], engines.parse_engine(engine), folder, nvcc, cuda, resources, overwrite)
    results = build(entries, picked.by_name, request, building.prepare(settings, jobs, timeout, cluster))
    if output_format == "json":
        output.show(machine.dumps(build_fields(results, why)))
    else:
        # A path in the cache is long, and says little.
        detail = builds.Detail(verbose, why, paths=verbose or out is not None or emit == "so")
        output.show(builds.text(results, Style.of_stdout(), detail, time.monotonic() - started_at))
    statuses = {built.status for built in results}
    may_be_empty = shard and picked.entries
    if statuses <= {Status.SKIPPED} and not may_be_empty:
        example = f": the first entry {results[0].reason}" if results else ""
        output.log(f"error: nothing is left to build{example}")
        raise click.exceptions.Exit(2)
    raise click.exceptions.Exit(int(Status.FAILED in statuses))
