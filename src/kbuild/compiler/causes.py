"""Says why a compile failed, where the tables know."""

from __future__ import annotations

import re

from kbuild import files
from kbuild.compiler.results import first_error
from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.manifest.model import Entry

_HOST_TOO_NEW = re.compile(r"unsupported (?:GNU|clang) version|^/usr/(?:include|lib/gcc)/[^\n(]*\(\d+\): error", re.M)
_KNOWN_MESSAGES = (
    (
        re.compile("Illegal vector size: 8|Vector type too large"),
        "a 256-bit access needs CUDA 12.9 and sm_100 or newer",
    ),
    (re.compile(r"(?:tvm|dlpack)/\S+: No such file"), "it needs tvm-ffi's headers: pip install apache-tvm-ffi"),
    (
        re.compile("host functions are not allowed|cannot open source file"),
        "NVRTC has no host code and few host headers; try --engine nvcc",
    ),
)


def blames_the_host(log: str) -> bool:
    """An old nvcc that cannot read a new host compiler's headers says nothing of the entry."""
    return bool(_HOST_TOO_NEW.search(first_error(log)))


def explain(entry: Entry, release: Release, log: str) -> str:
    from kbuild.checker.assess import assess_one

    error = first_error(log)
    if blames_the_host(log):
        return f"{error} (the host compiler is too new for CUDA {release}; set NVCC_CCBIN to an older g++)"
    assessment = assess_one(entry, None)
    failing = [one for one in assessment.requirements if one.fails_on & releases.only(release) and not one.doubt]
    if failing:
        cause = max(failing, key=lambda one: one.fails_on)
        place = f", at {files.shown(cause.location.path)}:{cause.location.line}" if cause.location else ""
        later = releases.members(assessment.result.builds_on & releases.between(release))
        return f"{error} ({f'needs CUDA {later[0]}: ' if later else ''}{cause}{place})"
    return next((f"{error} ({hint})" for pattern, hint in _KNOWN_MESSAGES if pattern.search(log)), error)
