"""What git knows of the project's files. Without git or a repository, it knows nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable

from kbuild.system import git


def _ask(project: str, *arguments: str, given: str = "") -> str:
    return os.fsdecode(git.run(project, *arguments, given=os.fsencode(given))[1])


def tracked(project: str) -> set[str]:
    """Lists the files that git tracks, relative to the project as all paths here are."""
    return set(_ask(project, "ls-files", "-z", "--recurse-submodules").split("\0")[:-1])


def ignored(project: str, paths: Iterable[str]) -> set[str]:
    """Returns the paths that git ignores. A folder's ends in a slash."""
    # With the slash, a folder's own .gitignore would count; only for one that is absent does git need it.
    asked = {path.rstrip("/") if os.path.isdir(os.path.join(project, path)) else path: path for path in paths}
    # git stops at the first path that lies in a submodule, unless it leaves the index out of it.
    said = _ask(project, "check-ignore", "--no-index", "-z", "--stdin", given="".join(f"{name}\0" for name in asked))
    return {asked[name] for name in said.split("\0") if name in asked}


def last_text(project: str, path: str) -> str:
    """What a file held when git last had it."""
    commit = _ask(project, "rev-list", "-1", "HEAD", "--", f":(literal){path}").strip()
    texts = (_ask(project, "show", f"{revision}:./{path}") for revision in ("", "HEAD", f"{commit or 'HEAD'}^"))
    return next(filter(None, texts), "")
