from __future__ import annotations

import click

from kbuild import config
from kbuild.checker.results import Report
from kbuild.checker.selecting import pick
from kbuild.cli import building, fixing, options, output, proving
from kbuild.cuda.releases import Release
from kbuild.proof import conclude
from kbuild.proof.verify import Proof, Search, verify


@click.command("verify")
@options.paths
@options.arch()
@click.option("--all-releases", is_flag=True, help="Try every release that has the target.")
@click.option("--cuda", type=options.RELEASE, multiple=True, help="Try just this release. Repeatable.")
@click.option("--find", is_flag=True, help="Search for the true floor.")
@click.option("--fix", is_flag=True, help="Search, and raise the floors that are too low.")
@click.option("--install", is_flag=True, help="Download the toolkits that are missing.")
@click.option("--device-only", is_flag=True, help="Leave out host-only units, which take most of the time.")
@click.option("--allow-unproved", is_flag=True, help="Do not exit with 2 for releases that could not be tried.")
@building.common
@options.strict
@options.output_format(*output.REPORT_FORMATS)
@options.verbose
def command(
    paths: tuple[str, ...],
    arches: tuple[str, ...],
    all_releases: bool,
    cuda: tuple[Release, ...],
    find: bool,
    fix: bool,
    install: bool,
    device_only: bool,
    allow_unproved: bool,
    nvcc: str | None,
    jobs: int | None,
    timeout: float,
    cluster: str | None,
    shard: tuple[int, int] | None,
    strict: bool,
    output_format: str,
    verbose: bool,
) -> None:
    """Prove declarations with the real compilers.

    Each entry is compiled on its declared floor and on the newest release at hand. Results are cached.

    \b
    Examples:
      kbuild verify --install
      kbuild verify pkg/build.json#walk --find
      kbuild verify --all-releases --shard 2/8
    """
    settings = config.load()
    request = Search(all_releases, find or fix, install, device_only, nvcc, cuda)

    def proved() -> tuple[list[Proof], Report]:
        picked = pick(paths, arches, settings)
        with building.running(settings, "verifying", jobs, timeout, cluster) as how:
            proofs = verify(building.sharded(picked.entries, shard), picked.documents, request, how)
        return proofs, conclude.report(proofs, picked.documents, settings)

    proofs, report = proved()
    if fix and fixing.apply(report.diagnostics):
        proofs, report = proved()
    proving.show(proofs, report, output_format, verbose, request.find)
    raise proving.exit_for(report, strict or settings.strict, allow_unproved)
