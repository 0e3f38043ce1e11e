"""What the measured tables say of toolkit headers and their macros, and which headers are the system's."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.cuda.tables import table

IMPLICIT = "cuda_runtime.h"
_C_HEADERS = """assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign
    stdarg stdatomic stdbool stddef stdint stdio stdlib string tgmath time uchar wchar wctype"""
_POSIX_HEADERS = """alloca cxxabi dirent dlfcn execinfo fcntl immintrin malloc memory omp poll pthread sched
    semaphore strings unistd"""

# A macro's name, its value ("" if it is of no interest) and the releases that define it so.
Definition = tuple[str, str, ReleaseSet]


def _ungrouped(groups: Mapping[str, list[str]]) -> Iterator[tuple[str, ReleaseSet]]:
    return ((name, releases.decode(spelled)) for spelled, names in groups.items() for name in names)


@functools.cache
def shipped() -> dict[str, ReleaseSet]:
    """The toolkit's public headers, each with the releases that have it."""
    return dict(_ungrouped(table("headers")["headers"]))


@functools.lru_cache(maxsize=1024)
def is_system(name: str) -> bool:
    """A header of C, C++ or POSIX. The C++ library's are the ones with neither a folder nor a suffix."""
    stem, dot, suffix = name.partition(".")
    if not dot:
        return "/" not in name
    return suffix == "h" and (stem in (_C_HEADERS + " " + _POSIX_HEADERS).split() or stem.startswith("sys/"))


def predefined(target: str) -> Iterator[Definition]:
    for macro, support in table("headers")["predefined"].items():
        if where := targets.decode_support(support, target):
            name, _, value = macro.partition("=")
            yield name, value, where


def has_measured_macros(header: str) -> bool:
    return header in table("headers")["macros"]


def defined_by(header: str) -> Iterator[Definition]:
    for macro, where in _ungrouped(table("headers")["macros"].get(header, {})):
        name, _, value = macro.partition("=")
        yield name, value, where


@functools.cache
def macro_homes() -> dict[str, str]:
    """For each macro of a toolkit header, the plainest header that defines it."""
    homes: dict[str, str] = {}
    for header in sorted(
        table("headers")["macros"], key=lambda name: ("version" not in name or "/" not in name, len(name))
    ):
        for name, _, _ in defined_by(header):
            homes.setdefault(name, header)
    return homes
