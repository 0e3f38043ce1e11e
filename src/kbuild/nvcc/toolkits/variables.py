"""Sorts the environment variables that the compilers read by what the cache has to do about each.

The names come from the measured table. A variable that is not sorted here is *unaccountable*: it may make a compiler
write or read a file, so a compile that has it set is never cached.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping

from kbuild.cuda.tables import table
from kbuild.system import files

# They reach no output: they place temporary files, describe a terminal, tune threads, or serve another platform.
_WITHOUT_EFFECT = """
    TMPDIR TMP TEMP TEMPDIR HOME XDG_CACHE_HOME XDG_CONFIG_HOME MAKEFLAGS TERM COLORTERM COLUMNS bar CUDA_CACHE_DISABLE
    GCC_NOAPPORT LLVM_DISABLE_SYMBOLIZATION LLVM_ENABLE_SYMBOLIZER_MARKUP LLVM_SYMBOLIZER_PATH LLVM_IGNORED_ENV_VAR
    LIBNVVM_DISABLE_CONCURRENT_API NVRTC_DISABLE_CONCURRENT_NVVM OPENSSL_ia32cap LIBRARIES NVLINK_FLAGS
"""
# They decide which programs run, with which libraries and options, and so count through what the tools then report.
_FOR_LOOKUPS = """
    PATH LD_LIBRARY_PATH LD_PRELOAD LD_HWCAP_MASK GLIBC_TUNABLES LIBRARY_PATH LPATH COMPILER_PATH GCC_EXEC_PREFIX
    GCC_ROOT G++_ROOT BINUTILS_ROOT DEB_BUILD_OPTIONS CCC_OVERRIDE_OPTIONS ROCM_PATH HIP_DEVICE_LIB_PATH SDKROOT
    SCE_ORBIS_SDK_DIR MACOSX_DEPLOYMENT_TARGET IPHONEOS_DEPLOYMENT_TARGET TVOS_DEPLOYMENT_TARGET
    WATCHOS_DEPLOYMENT_TARGET CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH OBJC_INCLUDE_PATH OBJCPLUS_INCLUDE_PATH
    NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS NVCC_CCBIN compiler-bindir TOP CICC_PATH NVVMIR_LIBRARY_DIR INCLUDES
    SYSTEM_INCLUDES CUDAFE_FLAGS NVVM_FLAGS NVOPENCC_FLAGS PTXAS_FLAGS OCG_FLAGS LLVMC_FLAGS LLVMDIS_FLAGS NVASM_FLAGS
    NVDISASM_FLAGS
"""
FOR_LOOKUPS = tuple(_FOR_LOOKUPS.split())
# They change what a step makes of the same command and the same input.
SHAPING = (
    "NV_NVVM_VERSION",
    "LLVM_OVERRIDE_PRODUCER",
    "NVVM_IR_VER_CHK",
    "GNUTARGET",
    "MALLOC_CONF",
    "GLIBCXX_TUNABLES",
)
# The C library reads the first five.
FOR_MESSAGES = (
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_MESSAGES"),
    *("GCC_COLORS", "GCC_URLS", "TERM_URLS", "GCC_EXTRA_DIAGNOSTIC_OUTPUT", "EDG_COLORS", "NOCOLOR"),
)
# The cache keys cover these two by other means.
_IN_KEYS = ("PWD", "SOURCE_DATE_EPOCH")
# The dynamic loader reads these, without `getenv`.
_LOADER_VARIABLES = ("LD_AUDIT", "LD_DEBUG", "LD_PROFILE", "LD_SHOW_AUXV")
# A shell or make changes these from one run of a build to the next.
_VOLATILE = ("_", "PWD", "OLDPWD", "SHLVL", "MAKEFLAGS", "MFLAGS", "MAKELEVEL")


@functools.cache
def _unaccountable_names() -> tuple[str, ...]:
    understood = {*_WITHOUT_EFFECT.split(), *FOR_LOOKUPS, *SHAPING, *FOR_MESSAGES, *_IN_KEYS}
    return tuple(name for name in (*table("variables"), *_LOADER_VARIABLES) if name not in understood)


def unaccountable_reason(environment: Mapping[str, str]) -> str:
    """Names an unaccountable variable that is set, as a reason not to cache. Returns "" if there is none."""
    return next((f"{name} is set" for name in _unaccountable_names() if name in environment), "")


def without_unaccountable(environment: Mapping[str, str]) -> dict[str, str]:
    """Drops the unaccountable variables, which could make a mere query of a compiler write files."""
    return {name: value for name, value in environment.items() if name not in _unaccountable_names()}


def relevant_values(environment: Mapping[str, str]) -> dict[str, str | None]:
    """Returns the value of each variable that could change what a compile writes or prints."""
    names = (*FOR_LOOKUPS, *SHAPING, *FOR_MESSAGES, *_IN_KEYS, *_unaccountable_names())
    return {name: environment.get(name) for name in names}


def values_of(names: tuple[str, ...], environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the value of each of the named variables that is set."""
    return {name: environment[name] for name in names if name in environment}


def digest_all(environment: Mapping[str, str]) -> str:
    """Digests a whole environment, for a wrapper that may read any of it."""
    stable_names = sorted(name for name in environment if name not in _VOLATILE and not name.startswith("KBUILD_"))
    return files.digest(json.dumps([(name, environment[name]) for name in stable_names]).encode())
