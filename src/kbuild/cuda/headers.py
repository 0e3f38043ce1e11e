"""Recognises the host compiler's headers, and gives the measured macros of nvcc, the host compiler and the system."""

from __future__ import annotations

import functools
import os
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
    """Describes what a flag does to the predefined macros."""

    defines: tuple[str, ...]  # as after `#define`
    undefines: tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def is_system(name: str) -> bool:
    """Tells whether the header belongs to C, C++, POSIX, Linux or the host compiler."""
    return name in _SYSTEM or _SYSTEM_FAMILIES.fullmatch(name) is not None


@functools.cache
def is_toolkit_folder(folder: str) -> bool:
    """Tells whether an include folder on this machine holds the headers of a CUDA toolkit."""
    base = os.path.dirname(folder) if os.path.basename(folder) == "cccl" else folder
    # A project's own stand-in for cuda_runtime.h does not make a toolkit.
    if all(os.path.isfile(os.path.join(base, name)) for name in ("cuda_runtime.h", "driver_types.h")):
        return True
    # conda keeps only CCCL beside bin/, and the runtime's headers under targets/.
    return os.path.basename(base) == "include" and os.path.isfile(f"{os.path.dirname(base)}/bin/nvcc")


def c_name(header: str) -> str:
    """Returns the C name of a header: `limits.h` for `climits`. Any other header keeps its name."""
    return _C_IN_CPP.get(header, header)


def nvcc_definitions(target: str) -> Iterator[tuple[str, ReleaseSet]]:
    """Yields the macro definitions that identify the release and the target, each with the releases that make it."""
    for definition, support in table("macros")["nvcc"].items():
        if defined_on := targets.decode_support(support, target):
            yield definition, defined_on


@functools.cache
def nvcc_macro_names() -> list[str]:
    """Lists every macro that nvcc defines on some release and target."""
    return sorted({re.split(r"[ (]", definition)[0] for definition in table("macros")["nvcc"]})


@functools.cache
def host_macros() -> dict[str, str]:
    """Maps the macros that the host compiler and its headers define in every unit to their values; "" is unknown."""
    values = {}
    for macro in table("macros")["host"].split():
        name, _, value = macro.partition("=")
        values[name] = value
    return values


@functools.cache
def system_header_macros() -> dict[str, tuple[str, list[str]]]:
    """Maps each system macro that `host_macros` lacks to its value and the headers that define it."""
    defining_headers: dict[str, list[str]] = defaultdict(list)
    for header, macros in table("macros")["system"].items():
        for macro in macros.split():
            defining_headers[macro].append(header)
    by_name = {}
    for macro, headers in defining_headers.items():
        name, _, value = macro.partition("=")
        by_name[name] = (value, headers)
    return by_name


@functools.cache
def _standard_words() -> dict[str, str]:
    """Maps each word of the C++ library to a hexadecimal mask, with a bit for each header that holds it."""
    return {word: bits for bits, words in table("standard")["words"].items() for word in words.split()}


@functools.lru_cache(maxsize=4096)
def declaring(word: str) -> frozenset[str]:
    """Returns the headers of the C++ library that may declare `std::word`, by their C names."""
    bits = int(_standard_words().get(word, "0"), 16)
    measured = table("standard")["headers"].split()
    return frozenset(c_name(header) for index, header in enumerate(measured) if bits >> index & 1)


@functools.cache
def effect_of_flag(flag: str, *, of_host_compiler: bool = False) -> MacroEffect | None:
    """Returns what a flag does to the predefined macros; None if it was not measured."""
    record = table("macros")["host_flags" if of_host_compiler else "nvcc_flags"].get(flag)
    if record is None:
        return None
    defines = (item.replace("=", " ", 1) for item in record.get("define", "").split())
    return MacroEffect(tuple(defines), tuple(record.get("undefine", "").split()))
