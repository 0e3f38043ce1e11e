"""Asks git about the project's files. Without git or a repository, every answer is empty.

All paths here are relative to the project.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from kbuild.system import git


def _output(project: str, *arguments: str, stdin: str = "") -> str:
    return os.fsdecode(git.run(project, *arguments, given=os.fsencode(stdin))[1])


def tracked(project: str) -> set[str]:
    """Lists the files that git tracks."""
    return set(_output(project, "ls-files", "-z", "--recurse-submodules").split("\0")[:-1])


def ignored(project: str, paths: Iterable[str]) -> set[str]:
    """Returns the paths that git ignores. A folder's path ends in a slash."""
    path_by_query = {}
    for path in paths:
        # With the slash, a folder's own .gitignore would count. Git needs the slash only for a folder that is absent.
        query = path.rstrip("/") if os.path.isdir(os.path.join(project, path)) else path
        path_by_query[query] = path
    queries = "".join(f"{query}\0" for query in path_by_query)
    # Without --no-index, git stops at the first path that lies in a submodule.
    output = _output(project, "check-ignore", "--no-index", "-z", "--stdin", stdin=queries)
    return {path_by_query[name] for name in output.split("\0") if name in path_by_query}


def last_text(project: str, path: str) -> str:
    """Returns a file's last text in git: from the index, from HEAD, or from before the commit that removed it."""
    last_commit = _output(project, "rev-list", "-1", "HEAD", "--", f":(literal){path}").strip() or "HEAD"
    for revision in ("", "HEAD", f"{last_commit}^"):
        if text := _output(project, "show", f"{revision}:./{path}"):
            return text
    return ""
