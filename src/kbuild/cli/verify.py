from __future__ import annotations

from collections.abc import Mapping, Sequence

import click

from kbuild import config
from kbuild.checker.pick import pick
from kbuild.checker.results import Report
from kbuild.checker.run import with_severities
from kbuild.cli import building, options, output
from kbuild.cli.check import apply_fixes
from kbuild.config import Config
from kbuild.cuda.releases import Release
from kbuild.manifest.document import Document
from kbuild.proof import conclude
from kbuild.proof.verify import Proof, Request, verify
from kbuild.report import machine
from kbuild.report import proofs as rendering
from kbuild.report.style import Style
from kbuild.rules import suppress


def report_of(proofs: Sequence[Proof], documents: Mapping[str, Document], settings: Config) -> Report:
    found = [diagnostic for proof in proofs for diagnostic in conclude.diagnostics(proof, documents)]
    found = with_severities(suppress.apply_config_ignores(settings, found, ()), settings.rules)
    return Report([(proof.settled or proof.static).result for proof in proofs], found)


def finish(
    proofs: Sequence[Proof],
    report: Report,
    output_format: str,
    verbose: bool,
    find: bool,
    strict: bool,
    allow_unproved: bool,
) -> None:
    if output_format == "text":
        output.show(rendering.text(proofs, report, Style.of_stdout(), verbose, find))
    elif output_format == "json":
        output.show(machine.dumps(rendering.fields(proofs, report)))
    else:
        output.show_report(report, output_format, verbose)
    unproved = any(found.code == "unproved" and found.severity == "warning" for found in report.diagnostics)
    raise click.exceptions.Exit(1 if report.fails(strict) else 2 if unproved and not allow_unproved else 0)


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
    request = Request(all_releases, find or fix, install, device_only, nvcc, cuda)

    def proved() -> tuple[list[Proof], Report]:
        picked = pick(paths, arches, settings)
        documents = {path: manifest.document for path, manifest in picked.manifests.items()}
        with building.session_options(settings, "verifying", jobs, timeout, cluster) as session:
            proofs = verify(building.sharded(picked.entries, shard), documents, request, session, output.log)
        return proofs, report_of(proofs, documents, settings)

    proofs, report = proved()
    if fix and apply_fixes(report.diagnostics):
        proofs, report = proved()
    finish(proofs, report, output_format, verbose, request.find, strict or settings.strict, allow_unproved)
