"""Carries out `--fix` and `--diff`."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.checking import fix
from kbuild.checking.results import Report
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cli import output
from kbuild.cli.render.style import plural, safe
from kbuild.system import files


def apply(diagnostics: Sequence[Diagnostic], *, digests: bool = False) -> bool:
    """Writes the fixes into the manifests, and returns whether there were any."""
    edits = fix.plan(diagnostics, digests=digests, write=True)
    for edit in edits:
        output.log(f"fixed {plural(edit.changes, 'value')} in {files.display_path(edit.manifest.path)}")
    if any(edit.manifest.generated for edit in edits):
        output.log(
            "note: this manifest is generated; the next export undoes the fix unless the generator's input changes too"
        )
    return bool(edits)


def show_diff(report: Report, digests: bool) -> None:
    """Prints the fixes as a patch."""
    edits = fix.plan(report.diagnostics, digests=digests)
    lines = "".join(edit.diff() for edit in edits).split("\n")[:-1]
    # The carriage return of a CRLF line is kept, so that the patch applies.
    output.show(safe(line[:-1]) + "\r" if line.endswith("\r") else safe(line) for line in lines)
    output.log(f"--fix would change {plural(sum(edit.changes for edit in edits), 'value')}")
