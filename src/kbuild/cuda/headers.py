"""Which headers are the host compiler's, and what is measured of the macros that no project defines itself."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kbuild.cuda import targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.cuda.tables import table

_C = """assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign
    stdarg stdatomic stdbool stddef stdint stdio stdlib string tgmath time uchar wchar wctype"""
_POSIX = """aio alloca byteswap cpuid cxxabi dirent dlfcn elf endian err error execinfo fcntl features fnmatch ftw
    getopt glob grp iconv ifaddrs langinfo libgen link malloc memory mm_malloc netdb omp poll pthread pwd regex sched
    semaphore spawn strings syscall syslog termios ucontext unistd unwind utime wordexp arpa/inet netinet/in
    netinet/tcp sys/file sys/ioctl sys/mman sys/param sys/resource sys/socket sys/stat sys/syscall sys/time
    sys/types sys/wait"""
_CPP = """algorithm any array atomic barrier bit bitset charconv chrono codecvt compare complex concepts
    condition_variable coroutine deque exception execution expected filesystem flat_map flat_set format forward_list
    fstream functional future generator initializer_list iomanip ios iosfwd iostream istream iterator latch limits list
    locale map mdspan memory memory_resource mutex new numbers numeric optional ostream print queue random ranges ratio
    regex scoped_allocator semaphore set shared_mutex source_location span spanstream sstream stack stacktrace
    stdexcept stdfloat stop_token streambuf string string_view strstream syncstream system_error thread tuple
    type_traits typeindex typeinfo unordered_map unordered_set utility valarray variant vector version"""
MEASURED = tuple(f"{stem}.h" for stem in (*_C.split(), *_POSIX.split()))
_C_IN_CPP = {f"c{stem}": f"{stem}.h" for stem in _C.split()}
STANDARD = (*_CPP.split(), *_C_IN_CPP)
_SYSTEM = frozenset((*MEASURED, *STANDARD))
_SYSTEM_FAMILIES = re.compile(r"(?:sys|bits|linux|asm|net|netinet|ext|tr1|experimental)/[\w.]+|\w+intrin\.h")


class MacroEffect(NamedTuple):
    """What a flag does to the predefined macros."""

    defines: tuple[str, ...]  # as after `#define`
    undefines: tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def is_system(name: str) -> bool:
    """A header of C, C++, POSIX, Linux or the host compiler."""
    return name in _SYSTEM or _SYSTEM_FAMILIES.fullmatch(name) is not None


def c_name(header: str) -> str:
    """`limits.h` for `climits`."""
    return _C_IN_CPP.get(header, header)


def of_nvcc(target: str) -> Iterator[tuple[str, ReleaseSet]]:
    """The definitions that tell of the release and the target, each with the releases that make it."""
    for definition, support in table("macros")["nvcc"].items():
        if where := targets.decode_support(support, target):
            yield definition, where


@functools.cache
def names_of_nvcc() -> list[str]:
    """Every macro that nvcc defines on some release and target."""
    return sorted({re.split(r"[ (]", definition)[0] for definition in table("macros")["nvcc"]})


@functools.cache
def of_host() -> dict[str, str]:
    """What the host compiler predefines, and what its headers define in every unit. A value of "" is not known."""
    return {name: value for name, _, value in (item.partition("=") for item in table("macros")["host"].split())}


@functools.cache
def of_system_headers() -> dict[str, tuple[str, list[str]]]:
    """Maps each of the other macros of the system's headers to its value and the headers that define it."""
    homes: dict[str, list[str]] = defaultdict(list)
    for header, listed in table("macros")["system"].items():
        for item in listed.split():
            homes[item].append(header)
    return {item.partition("=")[0]: (item.partition("=")[2], found) for item, found in homes.items()}


@functools.cache
def _standard_words() -> dict[str, str]:
    return {word: bits for bits, listed in table("standard")["words"].items() for word in listed.split()}


@functools.lru_cache(maxsize=4096)
def declaring(word: str) -> frozenset[str]:
    """The headers of the C++ library that may declare `std::word`, by their C names."""
    bits, measured = int(_standard_words().get(word, "0"), 16), table("standard")["headers"].split()
    return frozenset(c_name(header) for index, header in enumerate(measured) if bits >> index & 1)


@functools.cache
def change_by(flag: str, *, of_host_compiler: bool = False) -> MacroEffect | None:
    """Returns what a flag does to the predefined macros; None if it was not measured."""
    record = table("macros")["host_flags" if of_host_compiler else "nvcc_flags"].get(flag)
    if record is None:
        return None
    defines = (item.replace("=", " ", 1) for item in record.get("define", "").split())
    return MacroEffect(tuple(defines), tuple(record.get("undefine", "").split()))
