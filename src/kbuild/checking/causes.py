"""Explains a failed compile with the findings of the static analysis."""

from __future__ import annotations

from kbuild.checking.assess import assess_all
from kbuild.cuda.releases import Release
from kbuild.project.manifest.model import Entry
from kbuild.system import files


def explain_failure(entry: Entry, release: Release) -> str:
    """Returns why the entry fails on the release, or an empty string if the analysis knows no certain cause."""
    (assessment,) = assess_all([entry], {})
    causes = [
        requirement
        for requirement in assessment.requirements
        if release in requirement.fails_on and not requirement.doubt
    ]
    if not causes:
        return ""
    cause = max(causes, key=lambda requirement: requirement.fails_on.lateness)
    place = f", at {files.display_path(cause.location.path)}:{cause.location.line}" if cause.location else ""
    later_releases = assessment.result.builds_on.since(release)
    return f"needs CUDA {later_releases.oldest}: {cause}{place}" if later_releases else f"{cause}{place}"
