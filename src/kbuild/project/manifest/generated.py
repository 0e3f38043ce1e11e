"""Tells whether a header that was not found is one that the project's build could generate."""

from __future__ import annotations

import os
from collections.abc import Iterable

from kbuild.cuda import commandline
from kbuild.cuda.releases import Release
from kbuild.project.manifest.model import Entry
from kbuild.system import files


def generated_place_for(entry: Entry, header: str, release: Release, including_dirs: Iterable[str]) -> str:
    """Returns the item of the entry's `generated` in which a compiler would look for the header, or ""."""
    line = commandline.parse(entry.flags.on(release))
    for folder in (*including_dirs, "", *entry.include_dirs, *line.searched_dirs):
        path = entry.locate(os.path.join(folder, header))
        for place in entry.generated:
            if files.is_within(path, entry.locate(place)):
                return place
    return ""
