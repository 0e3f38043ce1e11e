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
from kbuild.cuda.running import Kind
from kbuild.project import config
from kbuild.project.manifest.dispatch import Decision, as_shipped
from kbuild.project.manifest.model import Entry
from kbuild.project.selection.choose import pick
from kbuild.system import files


def _text(decisions: Sequence[Decision], where: str, verbose: bool) -> Iterator[str]:
    style, groups = Style.of_stdout(), defaultdict(list)
    for entry, code, reason in decisions:
        is_ptx = code and code.kind is Kind.PTX and not reason
        groups[reason].append(f"{entry.name}, once the driver has compiled its PTX" if is_ptx else entry.name)
    for reason, names in sorted(groups.items()):
        most = len(names) if verbose else 40 if not reason else 6
        who = names if len(names) <= most else [f"{names[0]} and {len(names) - 1:,} others"]
        for line in [f"{', '.join(who)}: {reason}"] if reason else who:
            yield from style.wrap("not used " if reason else "    used ", line, "dim" if reason else "good", indent=9)
    programs = {(entry.manifest, entry.program) for entry, _, _ in decisions}
    used = len(groups[""])
    yield f"On {where}, {used:,} of {plural(len(programs), 'kernel')} {'has' if used == 1 else 'have'} an entry."


@click.command("select")
@options.paths
@click.option(
    "--gpu",
    required=True,
    metavar="NAME",
    shell_complete=lambda _c, _p, typed: [n for n in gpus.NAMES if n.startswith(typed)],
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
    settings, number, release = config.load(), gpus.capability(gpu), cuda or releases.known()[-1]
    builds_on = {(result.manifest, result.name): result.builds_on for result in run.check(paths, (), settings).entries}

    def objection(entry: Entry) -> str:
        where = builds_on.get((entry.manifest, entry.name), releases.NONE)
        return (
            "" if release in where else f"does not build on CUDA {release}, whatever it declares; it builds on {where}"
        )

    decisions = as_shipped(pick(paths, (), settings).entries, number, release, driver, objection)
    if output_format == "text":
        where = f"{gpu} (compute capability {gpus.spelled(number)}) with CUDA {release}"
        output.show(_text(decisions, f"{where} and driver {driver}" if driver else where, verbose))
        return
    entries = [
        {
            "manifest": files.shown(entry.manifest),
            "name": entry.name,
            "arch": entry.arch,
            "selected": not reason,
            "reason": reason or None,
            "image": code and str(code),
            "oldest_driver": code and running.need_on([code], number).driver,
        }
        for entry, code, reason in decisions
    ]
    output.show(machine.dumps({"compute_capability": gpus.spelled(number), "cuda": str(release), "entries": entries}))
