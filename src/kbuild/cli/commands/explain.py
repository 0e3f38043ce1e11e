"""Defines `kbuild explain`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator

import click

from kbuild.checking import assess, run
from kbuild.checking.rules import structural
from kbuild.checking.rules.catalog import RULES, Severity
from kbuild.cli import options, output
from kbuild.cli.render import kernels, libraries, reference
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


def _libraries(path: str, arches: tuple[str, ...], style: Style, output_format: str, verbose: bool) -> Iterator[str]:
    """Yields the verdict on each library of a manifest, or of the manifests in a folder."""
    report = run.check([path], arches, config.load(), run.Question(with_obstacles=True))
    if output_format == "markdown":
        return libraries.markdown(report._replace(diagnostics=[]))
    # The row shows what the findings about declared ranges would repeat.
    findings = [finding for finding in report.diagnostics if not finding.declared_at]
    declared_wrongly = len(
        {finding.entry for finding in report.diagnostics if finding.declared_at and finding.severity is Severity.ERROR}
    )
    return libraries.page(report._replace(diagnostics=findings), declared_wrongly, style, verbose)


def _complete_rule(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return [code for code in RULES if code.startswith(typed)]


@click.command("explain", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("subject", nargs=-1, required=True, shell_complete=_complete_rule)
@options.arch()
@options.build_dir
@options.output_format("text", "markdown")
@click.option("--verbose", is_flag=True, help="List every place, or for an entry the requirements that are met too.")
def command(subject: tuple[str, ...], arches: tuple[str, ...], output_format: str, verbose: bool) -> None:
    """Show which releases a library builds on, and what blocks the rest.

    It also explains an entry, a rule, an instruction, a target, a header, a name or a flag.

    \b
    Examples:
      kbuild explain kbuild.toml
      kbuild explain kbuild.toml --format markdown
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
        if typed not in RULES and "#" not in typed and (os.path.isdir(typed) or is_manifest_name(typed)):
            output.show(_libraries(typed, arches, style, output_format, verbose))
        elif output_format != "text":
            raise click.UsageError(f"--format {output_format} goes with a whole manifest, or a folder")
        elif typed in RULES:
            output.show(reference.rule(typed, style))
        elif "#" in typed or os.path.exists(typed):
            output.show(_kernels(typed, arches, style, verbose))
        elif lines := reference.toolkit_name(typed, style) or reference.instruction(typed.strip(), style):
            output.show(lines)
        else:
            hint = did_you_mean(typed, RULES) or did_you_mean(typed.partition(".")[0], instructions.names())
            raise SelectionError(f"{typed!r} is no file, rule, instruction or name of the toolkit{hint}")
