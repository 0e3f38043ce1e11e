"""Defines `kbuild select`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import click

from kbuild.checking import run
from kbuild.cli import options, output
from kbuild.cli.render import machine
from kbuild.cli.render.style import Style, plural
from kbuild.cuda import gpus, releases, running
from kbuild.cuda.releases import Release
from kbuild.cuda.running import ImageKind
from kbuild.project import config
from kbuild.project.manifest.dispatch import Decision, decide_as_shipped
from kbuild.project.manifest.model import Entry
from kbuild.project.selection.choose import pick
from kbuild.system import files

_MOST_USED_NAMED = 40
_MOST_UNUSED_NAMED = 6


def _text(decisions: Sequence[Decision], where: str, verbose: bool) -> Iterator[str]:
    """Yields the entries that are used, and then the others, grouped by the reason."""
    style = Style.of_stdout()
    names_by_reason = defaultdict(list)
    for entry, code, reason in decisions:
        is_ptx = code and code.kind is ImageKind.PTX and not reason
        names_by_reason[reason].append(f"{entry.name}, once the driver has compiled its PTX" if is_ptx else entry.name)
    for reason, names in sorted(names_by_reason.items()):
        limit = _MOST_UNUSED_NAMED if reason else _MOST_USED_NAMED
        if len(names) > limit and not verbose:
            names = [f"{names[0]} and {len(names) - 1:,} others"]
        if reason:
            yield from style.wrap("not used ", f"{', '.join(names)}: {reason}", "dim", indent=9)
        else:
            for name in names:
                yield from style.wrap("    used ", name, "good", indent=9)
    programs = {(entry.manifest, entry.program) for entry, _, _ in decisions}
    used = len(names_by_reason[""])
    yield f"On {where}, {used:,} of {plural(len(programs), 'kernel')} {'has' if used == 1 else 'have'} an entry."


@click.command("select")
@options.paths
@click.option(
    "--gpu",
    required=True,
    metavar="NAME",
    shell_complete=lambda _context, _parameter, typed: [name for name in gpus.NAMES if name.startswith(typed)],
    help="A product such as H100, or a compute capability such as 10.3.",
)
@click.option("--cuda", type=options.RELEASE, help="The toolkit's release. Default: the newest known.")
@options.driver
@options.output_format()
@options.verbose
def command(
    paths: tuple[str, ...], gpu: str, cuda: Release | None, driver: int | None, output_format: str, verbose: bool
) -> None:
    """Say which entries a GPU and a toolkit would use, and why not the others.

    \b
    Examples:
      kbuild select --gpu B300 --cuda 12.9
      kbuild select --gpu H200 --cuda 12.9 --driver 570
      kbuild select pkg --gpu 12.1 --format json
    """
    settings = config.load()
    capability = gpus.capability(gpu)
    release = cuda or releases.known()[-1]
    builds_on = {(result.manifest, result.name): result.builds_on for result in run.check(paths, (), settings).entries}

    def reason_to_reject(entry: Entry) -> str:
        where = builds_on.get((entry.manifest, entry.name), releases.NONE)
        if release in where:
            return ""
        return f"does not build on CUDA {release}, whatever it declares; it builds on {where}"

    decisions = decide_as_shipped(pick(paths, (), settings).entries, capability, release, driver, reason_to_reject)
    if output_format == "text":
        where = f"{gpu} (compute capability {gpus.format_capability(capability)}) with CUDA {release}"
        output.show(_text(decisions, f"{where} and driver {driver}" if driver else where, verbose))
        return
    entries = [
        {
            "manifest": files.display_path(entry.manifest),
            "name": entry.name,
            "arch": entry.arch,
            "selected": not reason,
            "reason": reason or None,
            "image": str(code) if code else None,
            "oldest_driver": running.need_on([code], capability).driver if code else None,
        }
        for entry, code, reason in decisions
    ]
    output.show(
        machine.dumps(
            {"compute_capability": gpus.format_capability(capability), "cuda": str(release), "entries": entries}
        )
    )
