"""Opens what an earlier release stored, in archives, caches and packages.

Its records have weaker evidence: the files that were read, and a digest of which folders held files of their names. One
is taken over only if that evidence holds, and today's can be gathered in its place.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

from kbuild.cache.evidence import Evidence, StoredEvidence
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Job
from kbuild.compiling.keys.search_paths import Account
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.sources.includes import Closure
from kbuild.project.sources.reader import Reader
from kbuild.project.sources.shadowing import Search, Shadowing
from kbuild.system import files, memo

_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def can_be_trusted(account: Account, closure: Closure) -> bool:
    """Tells whether old evidence can cover a job. It missed the files behind computed includes and unusual flags."""
    return account.is_plain and not closure.computed


def _search(job: Job, account: Account, inputs: Collection[str], closure: Closure) -> Search:
    looks_in_root = job.engine is not Engine.NVRTC or bool(account.forced)
    return Search(job.root, account.dirs, inputs, closure.computed, looks_in_root)


def _has_its_inputs(job: Job, stored: StoredEvidence, reader: Reader) -> bool:
    return all(reader.digest(files.joined(job.root, name)) == digest for name, digest in stored.inputs.items())


def read_by(
    job: Job, stored: StoredEvidence, account: Account, closure: Closure, reader: Reader, compilers: Compilers
) -> Sequence[str] | None:
    """Returns the files that the compiler read, if the old evidence holds."""
    if not can_be_trusted(account, closure):
        return None
    try:
        digests, names = json.loads(stored.listing)
        outside = {compilers.places(job).local(name): digest for name, digest in digests.items()}
        if not _has_its_inputs(job, stored, reader) or any(memo.digest_of(path) != outside[path] for path in outside):
            return None
        search = _search(job, account, stored.inputs, closure)
        visible = Shadowing().digest(search, compilers.system_dirs(job), tuple(names))
    except _DAMAGE:
        return None
    return [*stored.inputs, *outside] if visible == stored.visible else None


def holds_for_the_project(job: Job, stored: StoredEvidence, account: Account, closure: Closure, reader: Reader) -> bool:
    """Checks as much of the old evidence as a machine with no compiler can."""
    try:
        _, names = json.loads(stored.listing)
        known = (*stored.inputs, *closure.files)
        rivals = Shadowing().rivals(_search(job, account, stored.inputs, closure), names, known)
        return can_be_trusted(account, closure) and _has_its_inputs(job, stored, reader) and not rivals
    except _DAMAGE:
        return False


def of_a_link(listing: str, names: Sequence[str]) -> StoredEvidence:
    """Converts a package's record of a link. `names` are all the variables that the linker reads."""
    variables, read = json.loads(listing)
    converted = Evidence(
        files={path: digest for path, digest in read.items() if digest},
        absent=[path for path, digest in read.items() if not digest],
        variables={name: variables.get(name) for name in names},
    )
    return StoredEvidence({}, converted.packed())
