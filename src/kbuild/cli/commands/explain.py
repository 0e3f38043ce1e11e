"""Defines `kbuild explain`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator

import click

from kbuild.checking import assess
from kbuild.checking.rules import structural
from kbuild.checking.rules.catalog import RULES
from kbuild.cli import options, output
from kbuild.cli.render import kernels, reference
from kbuild.cli.render.style import Style
from kbuild.cuda import instructions
from kbuild.errors import SelectionError, did_you_mean
from kbuild.project import config
from kbuild.project.lock.freshness import Locks
from kbuild.project.selection.arguments import is_manifest_name
from kbuild.project.selection.choose import pick
from kbuild.project.sources.includes import Scanner
from kbuild.project.sources.reader import Reader

_MOST_KERNELS = 12


def _kernels(selector: str, arches: tuple[str, ...], style: Style, verbose: bool) -> Iterator[str]:
    """Yields a page for each selected kernel."""
    picked = pick([selector], arches, config.load())
    reader = Reader()
    lock_status = Locks(Scanner(reader), picked.manifests.values()).status
    by_kernel = defaultdict(list)
    for entry in picked.entries:
        by_kernel[entry.manifest, entry.program].append(entry)
    if len(by_kernel) > _MOST_KERNELS and not verbose:
        example = f"{selector.partition('#')[0]}#{picked.entries[0].program}"
        raise SelectionError(f"{selector} has {len(by_kernel)} kernels; name one, as in {example}, or pass --verbose")
    for index, ((path, _), entries) in enumerate(by_kernel.items()):
        if index:
            yield ""
        names = {None, *(entry.name for entry in entries)}
        findings = structural.check_manifest(picked.manifests[path], entries, reader)
        assessments = assess.assess_all(entries, picked.documents, reader, lock_status, thorough=verbose)
        yield from kernels.page(
            assessments, [finding for finding in findings if finding.entry in names], style, verbose
        )


def _complete_rule(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return [code for code in RULES if code.startswith(typed)]


@click.command("explain", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("subject", nargs=-1, required=True, shell_complete=_complete_rule)
@options.arch()
@click.option("--verbose", is_flag=True, help="Also list the requirements that are met.")
def command(subject: tuple[str, ...], arches: tuple[str, ...], verbose: bool) -> None:
    """Explain an entry, a rule, an instruction, a target, a header, a name or a flag.

    \b
    Examples:
      kbuild explain pkg/build.json#051de8b4
      kbuild explain floor-too-low
      kbuild explain st.global.v8.b32
      kbuild explain 'max.f32 d, a, b, c'
      kbuild explain cub::Max
    """
    # click would find -h inside a flag such as -arch, so it is not one of the help options here.
    if "-h" in subject:
        output.show(click.get_current_context().get_help())
        return
    style = Style.of_stdout()
    for typed in filter(str.strip, subject):
        if typed in RULES:
            output.show(reference.rule(typed, style))
        elif "#" in typed or os.path.exists(typed) or is_manifest_name(typed):
            output.show(_kernels(typed, arches, style, verbose))
        elif lines := reference.toolkit_name(typed, style) or reference.instruction(typed.strip(), style):
            output.show(lines)
        else:
            hint = did_you_mean(typed, RULES) or did_you_mean(typed.partition(".")[0], instructions.names())
            raise SelectionError(f"{typed!r} is no file, rule, instruction or name of the toolkit{hint}")
