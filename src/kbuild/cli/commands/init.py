from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

import click

from kbuild import config
from kbuild.adopt import compile_commands, draft, loose, recording, update
from kbuild.adopt.compilation import Compilation
from kbuild.adopt.draft import Drafted, Drafter
from kbuild.cli import options, output
from kbuild.config import Config
from kbuild.cuda.releases import Release
from kbuild.errors import ManifestError, SelectionError
from kbuild.external.known import Resolver
from kbuild.manifest import load
from kbuild.manifest.document import Document
from kbuild.manifest.selection import excluded
from kbuild.report.style import plural, safe
from kbuild.system import files
from kbuild.system.locks import folder_locked
from kbuild.system.privacy import project_of

_USUAL_PLACES = ("compile_commands.json", "build/compile_commands.json")
_REASONS_SHOWN = 12


class _WithABuild(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """What follows `--` is a command, unless it starts with a source, a folder or a compile_commands.json."""
        if "--" in args[:-1]:
            first = args[(split := args.index("--")) + 1]
            if not os.path.isdir(first) and not first.lower().endswith((".cu", ".ptx", ".json")):
                args, ctx.meta["build"] = args[:split], args[split + 1 :]
        return super().parse_args(ctx, args)


def _found(sources: Sequence[str], project: str, settings: Config) -> list[Compilation]:
    lists = [name for name in sources if name.lower().endswith(".json")]
    found = [one for name in lists for one in compile_commands.read(os.path.abspath(name), project)]
    found += map(Compilation, loose.sources_in([name for name in sources if name not in lists]))
    return [one for one in found if not excluded(one.source, settings.exclude)]


def _reasons(kernels: Sequence[Drafted], lowest: Release | None) -> Iterator[str]:
    lines = [f"  {kernel.table['name']} on {reason}" for kernel in kernels for reason in kernel.reasons]
    yield from map(safe, lines[:_REASONS_SHOWN])
    if len(lines) > _REASONS_SHOWN:
        yield f"  and {len(lines) - _REASONS_SHOWN:,} more, which are comments in a TOML manifest"
    if kernels:
        which = "Every other floor" if lines else "Each floor"
        yield f"{which} is the first release that has the target" + (f", or {lowest}." if lowest else ".")


@click.command("init", cls=_WithABuild)
@click.argument("sources", nargs=-1, type=click.Path(), metavar="[SOURCES]... [-- COMMAND]")
@options.arch("A target to build for. Repeatable. It replaces those of a compile_commands.json.")
@options.compiler_flags
@click.option("--min-cuda", type=options.RELEASE, help="The oldest release that you support: no floor is set below it.")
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
@click.option(
    "--update", "is_update", is_flag=True, help="Add new sources to the manifest, and drop those that are gone."
)
@click.pass_context
def command(
    context: click.Context,
    sources: tuple[str, ...],
    arches: tuple[str, ...],
    include_dirs: tuple[str, ...],
    defines: tuple[str, ...],
    undefines: tuple[str, ...],
    depends: tuple[str, ...],
    flags: tuple[str, ...],
    min_cuda: Release | None,
    destination: str,
    force: bool,
    is_update: bool,
) -> None:
    """Write a manifest, with computed floors, from a build, from a compile_commands.json, or from sources.

    A COMMAND is run in a copy of the project, with stand-ins for the compilers. It needs no GPU.

    \b
    Examples:
      kbuild init --arch 8.9 --arch 9.0a -- pip install --no-build-isolation .
      kbuild init build/compile_commands.json
      kbuild init csrc --arch sm_90a --arch sm_100a -I include
      kbuild init --update
    """
    path, settings, build = os.path.abspath(destination), config.load(), context.meta.get("build")
    if not path.lower().endswith((".toml", ".json")):
        raise click.BadParameter("a manifest's name ends in .toml or .json", param_hint="--output")
    if os.path.lexists(path) and not (force or is_update):
        raise ManifestError(f"{destination} exists; pass --update to add to it, or --force to replace it")
    resolve, project = Resolver(settings.dependencies), project_of(os.path.join(os.getcwd(), "file"))
    loose.dependencies_of(depends, resolve)
    existing = load.load(path, resolve) if is_update else None
    wanted = tuple(loose.known_targets(arches))
    if build:
        found = [*recording.record(build, project, wanted, output.warn), *_found(sources, project, settings)]
        found = [one._replace(targets=one.targets or wanted) for one in found]
    else:
        sources = sources or tuple(filter(os.path.isfile, _USUAL_PLACES))[:1] or (".",)
        found = [one._replace(targets=wanted or one.targets) for one in _found(sources, project, settings)]
    if not found and not existing:
        raise SelectionError(f"no CUDA source or nvcc command is in {', '.join(sources)}")
    usual = (
        update.usual_targets(existing)
        if existing
        else tuple(loose.known_targets(os.environ.get("TORCH_CUDA_ARCH_LIST", "").split()))
    )
    if lacking := next((one for one in found if not (one.targets or usual)), None):
        raise SelectionError(
            f"nothing says which targets {files.shown(lacking.source)} is for; pass --arch, as in --arch sm_90a"
        )
    words, folders = options.command_line(defines, undefines, flags), tuple(map(os.path.abspath, include_dirs))
    found = [
        one._replace(
            targets=one.targets or usual,
            flags=one.flags + words,
            include_dirs=one.include_dirs + folders,
            depends=tuple(dict.fromkeys(one.depends + depends)),
        )
        for one in found
    ]
    drafter = Drafter(path, resolve, min_cuda, output.warn)
    if existing:
        planned = update.plan(existing, found, drafter, infer_depends=not build)
        content = existing.document.encode(planned.text)
        load.parse(Document(path, content), resolve)
        with folder_locked(os.path.dirname(os.path.realpath(path))):
            if files.read_file(path) != existing.document.content:
                raise ManifestError(f"{destination} changed while kbuild ran; run it again")
            files.rewrite(path, content)
        added, dropped = plural(len(planned.added), "kernel"), plural(len(planned.removed), "source")
        output.show([f"Added {added} to {destination}, and dropped {dropped}.", *_reasons(planned.added, min_cuda)])
        return
    tables = drafter.tables(found, infer_depends=not build)
    shared = draft.in_common(tables) if tables else {}
    kernels = drafter.floors(shared, [draft.without(table, shared) for table in tables])
    if not kernels:
        raise SelectionError(f"nothing builds, so {files.shown(path)} was not written")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    files.rewrite(path, draft.spelled(shared, kernels, path.lower().endswith(".toml")).encode(errors="surrogateescape"))
    output.show(
        [
            f"Wrote {plural(len(kernels), 'kernel')} to {destination}.",
            *_reasons(kernels, min_cuda),
            "Next: kbuild check",
        ]
    )
