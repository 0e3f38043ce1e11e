from __future__ import annotations

import click

from kbuild import config
from kbuild.checker.results import Report
from kbuild.cli import building, fixing, options, output, proving
from kbuild.cuda.releases import Release
from kbuild.proof import affected, change, conclude, lock_report
from kbuild.proof.case import Case
from kbuild.proof.locking import Locking
from kbuild.proof.verify import Search, verify
from kbuild.selection.choose import pick
from kbuild.system import files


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
@click.option("--since", metavar="REF", help="Prove only what differs from this git revision.")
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
    since: str | None,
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
    settings = config.load()
    search = Search(all_releases, find or fix, install, device_only, nvcc, cuda)

    def proved() -> tuple[list[Case], Report]:
        picked = pick(paths, arches, settings)
        entries, documents = building.sharded(picked.entries, shard), picked.documents
        if since is not None:
            changes = affected.since(since, entries, picked.manifests, settings, with_proofs=locked)
            output.log(f"{len(changes):,} of {len(entries):,} entries can be affected by the changes since {since}")
            entries = list(changes)
        elif deadline is not None:
            changes = affected.uncommitted(entries, picked.manifests, settings)
        else:
            changes = {}
        with building.running(settings, "verifying", jobs, timeout, cluster) as how:
            how = how._replace(deadline=deadline)
            if not lock and not locked:
                if since is None and deadline is None:
                    cases = verify(entries, picked.manifests, search, how)
                else:
                    cases = change.verify(changes, picked.manifests, search, how)
                return cases, conclude.report(cases, documents, settings)
            locking = Locking(entries, picked.manifests, search, how, changes)
            if locked:
                locking.audit()
            else:
                for path in locking.renew(merge):
                    output.log(f"wrote {files.shown(path)}")
        return lock_report.report(entries, documents, locking, settings, audited=locked)

    cases, report = proved()
    if fix and fixing.apply(report.diagnostics):
        cases, report = proved()
    proving.show(cases, report, output_format, verbose, search.find)
    raise proving.exit_for(cases, report, strict or settings.strict, allow_unproved)
