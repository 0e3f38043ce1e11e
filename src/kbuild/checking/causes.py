"""Says why a compile failed, where reading knows."""

from __future__ import annotations

from kbuild.checking.assess import assess_all
from kbuild.cuda.releases import Release
from kbuild.project.manifest.model import Entry
from kbuild.system import files


def of_failure(entry: Entry, release: Release) -> str:
    """Returns the cause as reading knows it; empty if it does not."""
    (assessment,) = assess_all([entry], {})
    failing = [one for one in assessment.requirements if release in one.fails_on and not one.doubt]
    if not failing:
        return ""
    cause = max(failing, key=lambda one: one.fails_on.lateness)
    place = f", at {files.shown(cause.location.path)}:{cause.location.line}" if cause.location else ""
    later = assessment.result.builds_on.since(release)
    return f"needs CUDA {later.oldest}: {cause}{place}" if later else f"{cause}{place}"
