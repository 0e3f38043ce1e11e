"""Defines `kbuild cache`."""

from __future__ import annotations

import click

from kbuild.cache import archive, stats
from kbuild.cache.remote import url_without_credentials
from kbuild.cli import options, output
from kbuild.cli.render import machine, statistics
from kbuild.cli.render.style import plural
from kbuild.cli.render.usage import describe, size
from kbuild.compiling import cache_settings
from kbuild.nvcc.resume import shelf
from kbuild.project import config
from kbuild.system import locks, scratch
from kbuild.system.limits import parse_size

_SECONDS_PER_DAY = 86400


@click.group("cache")
def command() -> None:
    """Look after the cache of compiled results.

    \b
    Examples:
      kbuild cache info
      kbuild cache prune --max-size 2G
      kbuild cache export cubins.tar
    """


@command.command()
@options.output_format()
def info(output_format: str) -> None:
    """Show where the cache is, and how full."""
    settings = config.load()
    store = cache_settings.local(settings)
    usage = store.usage()
    url = cache_settings.remote_url(settings)
    remote = url_without_credentials(url) if url else None
    if output_format == "json":
        fields = {"dir": str(store.root), "entries": usage.entries, "bytes": usage.size, "max_bytes": store.max_bytes}
        output.show(machine.dumps({**fields, "remote": remote}))
        return
    if remote and cache_settings.is_read_only(settings):
        remote += ", read-only"
    if remote and cache_settings.secret():
        remote += ", signed"
    output.show(
        [
            f"folder  {store.root}",
            f"holds   {describe(usage)} of at most {size(store.max_bytes)}",
            f"remote  {remote or 'none'}",
        ]
    )


@command.command("stats")
@click.option("--zero", is_flag=True, help="Start counting anew, after showing the counts.")
@options.output_format()
def stats_command(zero: bool, output_format: str) -> None:
    """Count the hits and the misses, and show the net time saved and the sources that cost most."""
    root = cache_settings.local(config.load()).root
    counts = stats.read(root)
    if output_format == "json":
        output.show(machine.dumps(statistics.fields(counts)))
    else:
        output.show(statistics.text(counts))
    if zero:
        stats.zero(root)


@command.command()
@click.option("--max-size", metavar="SIZE", help="Such as 2G. Default: the configured limit.")
@click.option(
    "--older-than", type=click.FloatRange(0), metavar="DAYS", help="Also remove what has not been used for this long."
)
def prune(max_size: str | None, older_than: float | None) -> None:
    """Remove the least recently used entries, the paused compilers, and the temporary folders of killed runs."""
    scratch.clear_abandoned()
    if locks.ARE_AVAILABLE:
        shelf.clear()
    store = cache_settings.local(config.load())
    limit = store.max_bytes if max_size is None else parse_size(max_size)
    max_age = None if older_than is None else older_than * _SECONDS_PER_DAY
    output.show(f"Removed {describe(store.prune(limit, max_age=max_age))}.")


@command.command()
def clear() -> None:
    """Remove all that kbuild put in the cache, and nothing else."""
    output.show(f"Removed {describe(cache_settings.local(config.load()).clear())}.")


@command.command()
def verify() -> None:
    """Check every entry's checksums, and remove the damaged ones. Exits with 1 if there were any."""
    store = cache_settings.local(config.load())
    count = len(store.keys())
    damaged = store.remove_damaged()
    result = f"removed {len(damaged)} damaged" if damaged else "all are sound"
    output.show(f"Checked {plural(count, 'entry', 'entries')}: {result}.")
    raise click.exceptions.Exit(int(bool(damaged)))


@command.command()
@click.argument("archive_path", metavar="ARCHIVE", type=click.Path(dir_okay=False))
def export(archive_path: str) -> None:
    """Write every entry to one archive, signed if KBUILD_CACHE_SECRET is set."""
    store = cache_settings.local(config.load())
    count = archive.export(store, store.keys(), archive_path, cache_settings.secret())
    output.show(f"Exported {plural(count, 'entry', 'entries')}.")


@command.command("import")
@click.argument("archive_path", metavar="ARCHIVE", type=click.Path(dir_okay=False))
def import_command(archive_path: str) -> None:
    """Add an archive's entries. Exits with 1 if any is damaged or, given KBUILD_CACHE_SECRET, not signed with it."""
    taken, refused = archive.import_into(cache_settings.local(config.load()), archive_path, cache_settings.secret())
    line = f"Imported {plural(taken, 'entry', 'entries')}"
    output.show(f"{line}; refused {refused} damaged or wrongly signed." if refused else f"{line}.")
    raise click.exceptions.Exit(int(bool(refused)))
