from __future__ import annotations

import os

import click

from kbuild.adopt import compile_commands, draft, loose
from kbuild.adopt.compile_commands import Compilation
from kbuild.cli import options, output
from kbuild.errors import ManifestError, SelectionError
from kbuild.report.style import plural
from kbuild.system import files

_USUAL_PLACES = ("compile_commands.json", "build/compile_commands.json")


@click.command("init")
@click.argument("sources", nargs=-1, type=click.Path())
@options.arch("A target to build for. Repeatable. It replaces those of a compile_commands.json.")
@options.compiler_flags
@click.option(
    "-o",
    "--output",
    "destination",
    default="kbuild.toml",
    show_default=True,
    type=click.Path(dir_okay=False),
    help="The manifest to write: TOML, or JSON if it ends in .json.",
)
@click.option("--force", is_flag=True, help="Replace the manifest if it exists.")
def command(
    sources: tuple[str, ...],
    arches: tuple[str, ...],
    include_dirs: tuple[str, ...],
    defines: tuple[str, ...],
    undefines: tuple[str, ...],
    flags: tuple[str, ...],
    destination: str,
    force: bool,
) -> None:
    """Write a manifest, with computed floors, from sources or from a compile_commands.json.

    \b
    Examples:
      kbuild init csrc --arch sm_90a --arch sm_100a -I include
      kbuild init build/compile_commands.json
    """
    path = os.path.abspath(destination)
    if not path.endswith((".toml", ".json")):
        raise click.BadParameter("a manifest's name ends in .toml or .json", param_hint="--output")
    if os.path.lexists(path) and not force:
        raise ManifestError(f"{destination} exists; pass --force to replace it")
    sources = sources or tuple(filter(os.path.isfile, _USUAL_PLACES))[:1] or (".",)
    wanted = tuple(loose.known_targets(arches))
    found = [
        kernel for name in sources if name.endswith(".json") for kernel in compile_commands.read(os.path.abspath(name))
    ]
    found += [
        Compilation(source, (), (), ())
        for source in loose.sources_in([name for name in sources if not name.endswith(".json")])
    ]
    if not found:
        raise SelectionError(f"no CUDA source or nvcc command is in {', '.join(sources)}")
    if lacking := next((kernel for kernel in found if not (wanted or kernel.targets)), None):
        raise SelectionError(
            f"nothing says which targets {files.shown(lacking.source)} is for; pass --arch, as in --arch sm_90a"
        )
    words, folders = options.command_line(defines, undefines, flags), tuple(map(os.path.abspath, include_dirs))
    kernels = [
        k._replace(targets=wanted or k.targets, flags=k.flags + words, include_dirs=k.include_dirs + folders)
        for k in found
    ]
    manifest = draft.draft(kernels, path, output.warn)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    files.write_atomically(path, draft.spelled(manifest, path.endswith(".toml")).encode(errors="surrogateescape"))
    output.show(f"Wrote {plural(len(manifest['kernels']), 'kernel')} to {destination}. Next: kbuild check")
