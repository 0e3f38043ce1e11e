"""Reads the legacy records that earlier releases of kbuild stored in archives, caches and packages.

A legacy record has weaker evidence: the files that were read, and a digest of which folders held files with their
names. It is reused only if that evidence still holds, and current evidence can be gathered to replace it.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

from kbuild.cache.evidence import Evidence, StoredEvidence
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Job
from kbuild.compiling.keys.search_paths import SearchPaths
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.sources.includes import Closure
from kbuild.project.sources.reader import Reader
from kbuild.project.sources.shadowing import Search, Shadowing
from kbuild.system import files, memo

_DAMAGED_RECORD_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def can_be_trusted(paths: SearchPaths, closure: Closure) -> bool:
    """Tells whether old evidence can cover a job. It missed the files behind computed includes and unusual flags."""
    return paths.is_plain and not closure.computed


def _search(job: Job, paths: SearchPaths, inputs: Collection[str], closure: Closure) -> Search:
    looks_in_root = job.engine is not Engine.NVRTC or bool(paths.forced)
    return Search(job.root, paths.dirs, inputs, closure.computed, looks_in_root)


def _has_its_inputs(job: Job, stored: StoredEvidence, reader: Reader) -> bool:
    """Tells whether the project's files still have the digests in the record."""
    return all(reader.digest(files.joined(job.root, name)) == digest for name, digest in stored.inputs.items())


def files_read(
    job: Job, stored: StoredEvidence, paths: SearchPaths, closure: Closure, reader: Reader, compilers: Compilers
) -> Sequence[str] | None:
    """Returns the files that the compiler read, if the old evidence holds."""
    if not can_be_trusted(paths, closure):
        return None
    try:
        digests, names = json.loads(stored.listing)
        outside = {compilers.places(job).local(name): digest for name, digest in digests.items()}
        if not _has_its_inputs(job, stored, reader) or any(memo.digest_of(path) != outside[path] for path in outside):
            return None
        search = _search(job, paths, stored.inputs, closure)
        visible = Shadowing().digest(search, compilers.system_dirs(job), tuple(names))
    except _DAMAGED_RECORD_ERRORS:
        return None
    return [*stored.inputs, *outside] if visible == stored.visible else None


def holds_for_the_project(
    job: Job, stored: StoredEvidence, paths: SearchPaths, closure: Closure, reader: Reader
) -> bool:
    """Checks as much of the old evidence as a machine with no compiler can."""
    try:
        _, names = json.loads(stored.listing)
        known = (*stored.inputs, *closure.files)
        rivals = Shadowing().shadowing_files(_search(job, paths, stored.inputs, closure), names, known)
        return can_be_trusted(paths, closure) and _has_its_inputs(job, stored, reader) and not rivals
    except _DAMAGED_RECORD_ERRORS:
        return False


def link_evidence(listing: str, names: Sequence[str]) -> StoredEvidence:
    """Converts a package's legacy record of a link to evidence. `names` are all the variables that the linker reads."""
    variables, digests = json.loads(listing)
    converted = Evidence(
        files={path: digest for path, digest in digests.items() if digest},
        absent=[path for path, digest in digests.items() if not digest],
        variables={name: variables.get(name) for name in names},
    )
    return StoredEvidence({}, converted.packed())
