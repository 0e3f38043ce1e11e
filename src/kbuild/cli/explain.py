from __future__ import annotations

import os
from collections.abc import Iterator

import click

from kbuild import config
from kbuild.analysis.library import Library
from kbuild.checker import assess
from kbuild.checker.pick import pick
from kbuild.cli import options, output
from kbuild.cuda import instructions
from kbuild.errors import SelectionError, did_you_mean
from kbuild.manifest.selection import is_manifest_name
from kbuild.report import explain
from kbuild.report.style import Style
from kbuild.rules import structural
from kbuild.rules.catalog import RULES

_MOST_ENTRIES = 24
_SMALL_BYTES = 400_000


def _is_small(assessment: assess.Assessment) -> bool:
    """Only for such an entry is it worth reading the sources again, to show the requirements that are met."""
    paths = {path for findings in assessment.findings for path in findings.dependencies}
    return sum(os.path.getsize(path) for path in paths if os.path.isfile(path)) < _SMALL_BYTES


def _entries(selector: str, arches: tuple[str, ...], style: Style, verbose: bool) -> Iterator[str]:
    picked = pick([selector], arches, config.load())
    if len(picked.entries) > _MOST_ENTRIES and not verbose:
        example = f"{selector.partition('#')[0]}#{picked.entries[0].name}"
        raise SelectionError(
            f"{selector} has {len(picked.entries)} entries; name one, as in {example}, or pass --verbose"
        )
    for index, entry in enumerate(picked.entries):
        manifest = picked.manifests[entry.manifest]
        assessment = assess.assess_one(entry, manifest.document)
        if verbose or _is_small(assessment):
            assessment = assess.assess_one(entry, manifest.document, thorough=True)
        own = (
            found for found in structural.findings(manifest, [entry], Library()) if found.entry in (entry.name, None)
        )
        yield from [""] * bool(index)
        yield from explain.entry(assessment._replace(diagnostics=[*own, *assessment.diagnostics]), style, verbose)


@click.command("explain", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument(
    "subject", nargs=-1, required=True, shell_complete=lambda _c, _p, typed: [c for c in RULES if c.startswith(typed)]
)
@options.arch()
@click.option("--verbose", is_flag=True, help="Show everything that is otherwise summarised.")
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
    style = Style.of_stdout()
    for typed in filter(str.strip, subject):
        if typed in RULES:
            output.show(explain.rule(typed, style))
        elif "#" in typed or os.path.exists(typed) or is_manifest_name(typed):
            output.show(_entries(typed, arches, style, verbose))
        elif lines := explain.other(typed, style) or explain.instruction(typed.strip(), style):
            output.show(lines)
        else:
            hint = did_you_mean(typed, RULES) or did_you_mean(typed.partition(".")[0], instructions.names())
            raise SelectionError(f"{typed!r} is no file, rule, instruction or name of the toolkit{hint}")
