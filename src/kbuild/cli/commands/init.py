"""Defines `kbuild init`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence

import click

from kbuild.checking.entry_result import EntryResult
from kbuild.checking.libraries import Library, members
from kbuild.cli import options, output
from kbuild.cli.render import libraries
from kbuild.cli.render.style import plural, safe
from kbuild.cuda.releases import Release
from kbuild.errors import KbuildError, ManifestError, SelectionError
from kbuild.init import draft, loose, merge, update
from kbuild.init.compilation import Compilation
from kbuild.init.draft import Drafter, DraftKernel
from kbuild.init.floors import BoundsCalculator
from kbuild.init.gather import Gatherer, Request
from kbuild.init.settings import Table
from kbuild.init.update import Update
from kbuild.project import config
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest import load
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.model import Manifest
from kbuild.system import files
from kbuild.system.locks import folder_locked
from kbuild.system.privacy import project_of

_REASONS_SHOWN = 12
_NAMES_SHOWN = 3


def _names_sources(word: str) -> bool:
    """Tells sources from a program. Many projects have a folder `cmake`, and then the word means the program."""
    if word.lower().endswith((".cu", ".ptx", ".json")):
        return True
    return os.path.isdir(word) and not shutil.which(word)


class _CommandWithBuild(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Takes what follows `--` as a build command, unless it starts with a source, a folder or a JSON file."""
        if "--" in args[:-1]:
            split = args.index("--")
            if not _names_sources(args[split + 1]):
                ctx.meta["build"] = args[split + 1 :]
                args = args[:split]
        return super().parse_args(ctx, args)


def _abridged(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {plural(len(names) - _NAMES_SHOWN, 'other')}" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _reasons(kernels: Sequence[DraftKernel], lowest: Release | None) -> Iterator[str]:
    """Yields the reasons for the kernels' floors and ceilings, each with the kernels that share it."""
    names: dict[str, list[str]] = {}
    for kernel in kernels:
        for reason in kernel.reasons:
            names.setdefault(reason, []).append(kernel.table["name"])
    # A ceiling must not be among those that are cut.
    reasons = sorted(names, key=lambda reason: "max_cuda" not in reason)
    lines = [f"  {_abridged(names[reason])} on {reason}" for reason in reasons]
    yield from map(safe, lines[:_REASONS_SHOWN])
    if len(lines) > _REASONS_SHOWN:
        yield f"  and {len(lines) - _REASONS_SHOWN:,} more, which are comments in a TOML manifest"
    if kernels:
        which = "Every other floor" if lines else "Each floor"
        yield f"{which} is the first release that has the target" + (f", or {lowest}." if lowest else ".")


def _differences(planned: Update, *, are_changes: bool) -> list[str]:
    lines = []
    for difference, names in planned.differences.items():
        if difference.is_change == are_changes:
            kernels = f"{_abridged(names)}: " if names else ""
            lines.append(safe(f"  {kernels}{difference.text}"))
    return lines


def _write_new(path: str, kernels: Sequence[DraftKernel], top_level: Table, lowest: Release | None) -> None:
    if not kernels:
        raise SelectionError(f"nothing builds, so {files.display_path(path)} was not written")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    text = draft.manifest_text(top_level, kernels, as_toml=path.lower().endswith(".toml"))
    files.rewrite(path, text.encode(errors="surrogateescape"))
    output.show([f"Wrote {plural(len(kernels), 'kernel')} to {files.display_path(path)}.", *_reasons(kernels, lowest)])
    if generated := top_level.get("generated"):
        output.show(
            safe(f"A fresh clone lacks {_abridged(generated)}: `check` reads what is generated there once it exists.")
        )


def _show_answer(manifest: Manifest, results: Mapping[str, EntryResult]) -> None:
    """Says which releases the new manifest's libraries build on, given the verdict on each entry."""
    name = files.display_path(manifest.path)
    output.show(safe(f"Next: `kbuild explain {name}` says what blocks the other releases; `kbuild check` keeps watch."))
    verdicts = []
    for link_name, indexes in members(manifest, manifest.entries).items():
        if entries := [results[manifest.entries[index].name] for index in indexes]:
            verdicts.append(Library(manifest.path, link_name, entries, (), is_loose=False))
    output.show(libraries.answers(verdicts))


def _write_update(manifest: Manifest, text: str, resolve: Resolver) -> None:
    """Replaces the manifest, once the new text is known to load and nobody else has changed the file."""
    content = manifest.document.encode(text)
    load.parse(Document(manifest.path, content), resolve)
    with folder_locked(os.path.dirname(os.path.realpath(manifest.path))):
        if files.read_file(manifest.path) != manifest.document.content:
            raise ManifestError(f"{files.display_path(manifest.path)} changed while kbuild ran; run it again")
        if content != manifest.document.content:
            files.rewrite(manifest.path, content)


def _report(planned: Update, name: str, *, only_check: bool) -> bool:
    """Shows what differs, and returns whether that is a change."""
    changes = _differences(planned, are_changes=True)
    kept = _differences(planned, are_changes=False)
    if changes:
        title = f"{name} is out of date; `kbuild init --update` would do this:" if only_check else f"Updated {name}:"
        output.show([title, *changes])
    if kept:
        output.show(["These differences stay:", *kept])
    if planned.unseen:
        problem = f"this run of the build did not compile {_abridged(planned.unseen)}"
        if only_check and not changes:
            raise KbuildError(f"{problem}, so {name} could not be checked; it needs a clean build that succeeds")
        output.warn(f"{problem}; a clean build that succeeds would show whether they are still built")
    elif not changes:
        output.show(f"{name} is up to date.")
    return bool(changes)


@click.command("init", cls=_CommandWithBuild)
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
@click.option("--update", "is_update", is_flag=True, help="Take over what has changed. Comments and hand edits stay.")
@click.option("--check", "only_check", is_flag=True, help="Write nothing, and exit 1 if --update has changes to make.")
@click.option("--real", is_flag=True, help="Run COMMAND in place, with the real compilers, and only listen.")
@click.option("--unconfined", is_flag=True, help="Run COMMAND with stand-ins even where nothing can confine it.")
@options.reading_jobs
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
    only_check: bool,
    real: bool,
    unconfined: bool,
    jobs: int | None,
) -> None:
    """Write a manifest, with computed floors, from a build, from a compile_commands.json, or from sources.

    A COMMAND is run with stand-ins for the compilers, and the kernel keeps it from changing any file.
    It needs no GPU.

    \b
    Examples:
      kbuild init --arch 8.9 --arch 9.0a -- pip install --no-build-isolation .
      kbuild init build/compile_commands.json
      kbuild init csrc --arch sm_90a --arch sm_100a -I include
      kbuild init --update -- make
    """
    path = os.path.abspath(destination)
    settings = config.load()
    build = context.meta.get("build", ())
    if not path.lower().endswith((".toml", ".json")):
        raise click.BadParameter("a manifest's name ends in .toml or .json", param_hint="--output")
    if (real or unconfined) and not build:
        raise click.UsageError(f"{'--real' if real else '--unconfined'} needs a build to run: add -- COMMAND")
    if os.path.lexists(path) and not (force or is_update or only_check):
        raise ManifestError(f"{destination} exists; pass --update to bring it up to date, or --force to replace it")
    resolve = Resolver(settings.dependencies)
    project = project_of(os.path.join(os.getcwd(), "file"))
    loose.resolve_dependencies(depends, resolve)
    existing = update.load(path, resolve) if is_update or only_check else None
    words = options.command_line(defines, undefines, flags)
    folders = tuple(map(os.path.abspath, include_dirs))
    added = Compilation("", flags=words, include_dirs=folders, depends=depends)
    request = Request(build, sources, tuple(loose.known_targets(arches)), added, real, unconfined)
    if existing:
        default_targets = update.most_common_targets(existing)
        lowest = min_cuda or update.oldest_supported(existing)
    else:
        default_targets = tuple(loose.known_targets(os.environ.get("TORCH_CUDA_ARCH_LIST", "").split()))
        lowest = min_cuda
    with Gatherer(request, project, settings.exclude, output.warn).gather(default_targets) as gathered:
        floors = BoundsCalculator(path, resolve, lowest, output.warn, jobs)
        drafter = Drafter(
            path, resolve, gathered.generated, floors, output.warn, update.declared_build_folder(existing)
        )
        kernels = drafter.kernels(gathered.build.compilations, is_built=gathered.is_built, infer_depends=not build)
        top_level = drafter.project_settings(gathered.build, build) if gathered.is_built else {}
        if existing is None:
            if not gathered.build.compilations:
                raise SelectionError(f"no CUDA source or nvcc command is in {', '.join(sources) or '.'}")
            _write_new(path, drafter.with_bounds(kernels), top_level, lowest)
            _show_answer(load.load(path, resolve), floors.results)
            return
        planned = Update(existing, drafter)
        planned.follow_sources(kernels)
        if gathered.is_built:
            planned.follow_build(kernels, top_level, is_partial=gathered.build.is_partial)
        else:
            is_from_a_build = any(merge.KEY in kernel for kernel in existing.document.data["kernels"])
            planned.add_loose(kernels, only_beside_others=is_from_a_build and not sources)
    if not only_check:
        _write_update(existing, planned.text, resolve)
    has_changes = _report(planned, destination, only_check=only_check)
    output.show(_reasons(planned.added, lowest))
    context.exit(1 if has_changes and only_check else 0)
