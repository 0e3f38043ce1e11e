"""Defines `kbuild verify`."""

from __future__ import annotations

import time

import click

from kbuild.cli import building, fixing, options, output, proving
from kbuild.cuda.releases import Release
from kbuild.project import config, since
from kbuild.project.selection.choose import pick
from kbuild.system import files
from kbuild.verifying.run import LockMode, Outcome, Request, verify
from kbuild.verifying.search import SearchOptions


@click.command("verify")
@options.paths
@options.build_dir
@options.arch()
@click.option("--all-releases", is_flag=True, help="Try every release that has the target.")
@click.option("--cuda", type=options.RELEASE, multiple=True, help="Try just this release. Repeatable.")
@click.option("--find", is_flag=True, help="Search for the true floor.")
@click.option("--fix", is_flag=True, help="Search, and raise the floors that are too low.")
@click.option("--install", is_flag=True, help="Download the toolkits that are missing.")
@click.option("--device-only", is_flag=True, help="Leave out host-only units, which take most of the time.")
@click.option("--allow-unproved", is_flag=True, help="Do not exit with 2 for releases that could not be tried.")
@click.option(
    "--lock", is_flag=True, help="Try every declared release that has an nvcc, and record that in kbuild.lock."
)
@click.option("--locked", is_flag=True, help="Write nothing, and fail where the compilers disagree with kbuild.lock.")
@click.option(
    "--merge",
    multiple=True,
    type=click.Path(),
    help="With --lock, take fresh proofs from this other lock, or tree of them.",
)
@click.option("--since", "revision", metavar="REF", help="Prove only what differs from this git revision.")
@options.budget("Start no compile after this long, but for one of each edited file.")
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
    lock: bool,
    locked: bool,
    merge: tuple[str, ...],
    revision: str | None,
    deadline: float | None,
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
      kbuild verify --since origin/main --budget 600
      kbuild verify --lock --install
      kbuild verify pkg/build.json#walk --find
      kbuild verify --all-releases --shard 2/8
    """
    if locked and (lock or fix):
        raise click.UsageError("--locked writes nothing, so it does not go with --lock or --fix")
    if device_only and (lock or locked):
        raise click.UsageError("a lock holds whole proofs, so it does not go with --device-only")
    if merge and not lock:
        raise click.UsageError("--merge goes with --lock")
    started_at = time.monotonic()
    settings = config.load()
    search = SearchOptions(all_releases, find or fix, install, device_only, nvcc, cuda)
    lock_mode = LockMode.NONE
    if lock:
        lock_mode = LockMode.RENEW
    elif locked:
        lock_mode = LockMode.AUDIT

    def prove() -> Outcome:
        picked = pick(paths, arches, settings)
        entries = building.sharded(picked.entries, shard)
        changes = None
        if revision is not None:
            changes = since.affected(revision, entries, picked.manifests, settings, with_proofs=locked)
            output.log(f"{len(changes):,} of {len(entries):,} entries can be affected by the changes since {revision}")
            entries = list(changes)
        elif deadline is not None:
            changes = since.uncommitted(entries, picked.manifests, settings)
        request = Request(entries, picked.manifests, search, changes, lock_mode, merge)
        outcome = verify(request, building.prepare(settings, jobs, timeout, cluster)._replace(deadline=deadline))
        for path in outcome.written:
            output.log(f"wrote {files.display_path(path)}")
        return outcome

    outcome = prove()
    if fix and fixing.apply(outcome.report.diagnostics):
        outcome = prove()
    proving.show(outcome, output_format, verbose, time.monotonic() - started_at, find=search.find)
    raise click.exceptions.Exit(proving.exit_status(outcome, strict or settings.strict, allow_unproved))
