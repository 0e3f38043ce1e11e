"""Measures which headers each release ships, the macros that nvcc predefines and those that headers define."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.tablegen import bench
from kbuild.tablegen.frontend import FrontEnd
from kbuild.toolchain.toolkit import Toolkit

# Parts of other packages than the runtime and CCCL, which a toolkit may or may not be installed with.
_OPTIONAL = re.compile(r"nvvm|nvPTX|nvrtc|(?:crt/)?nvfunctional|fatbinary|__init__|CL/|crt/cuda_tile")
_PRIVATE = re.compile(r"(?:^|/)(?:__|details?/)|\.(?:inl|txt|cmake|in|md)$")
_IMPLICIT = "cuda_runtime.h"
_CORE = """cuda.h cudaTypedefs.h cuda_fp16.h cuda_bf16.h cuda_fp8.h cuda_fp6.h cuda_fp4.h cuda_pipeline.h mma.h
    cuda_pipeline_primitives.h cuda_awbarrier_primitives.h cooperative_groups.h math_constants.h cuComplex.h"""
_CCCL = """cub/cub.cuh cub/version.cuh thrust/version.h cuda/std/version cuda/ptx cuda/barrier cuda/pipeline
    cuda/atomic cuda/std/type_traits cuda/std/cstdint cuda/functional nv/target"""
_VERSION = re.compile(
    r"(?:CUDA|CUDART|CUB|THRUST|CCCL)(?:_(?:MAJOR|MINOR|SUBMINOR|PATCH))?_VERSION"
    r"|_LIBCUDACXX_CUDA_API_VERSION\w*|__CUDART_API_VERSION|__cccl_ptx_isa"
)
_PUBLIC = re.compile(r"_*(?:cu|CU|nv|NV)\w*")
_INTEGER = re.compile(r"\d+U?L*")


def shipped_by(toolkit: Toolkit) -> set[str]:
    found = (
        path.relative_to(folder) for folder in toolkit.include_dirs for path in folder.rglob("*") if path.is_file()
    )
    names = (name.as_posix() for name in found if name.parts[0] != "cccl")
    return {name for name in names if not _OPTIONAL.match(name) and not _PRIVATE.search(name)}


def has_whole_cccl(toolkit: Toolkit) -> bool:
    """One release's CCCL wheel lacks the headers that have no suffix. The next release stands in for it."""
    return any((folder / "cuda/std/type_traits").is_file() for folder in toolkit.include_dirs)


def _predefined(front: FrontEnd) -> dict[str, dict[str, str]]:
    def ask(target: str) -> dict[str, str]:
        steps = front.run("", target, "--dryrun", "-cubin").stderr
        line = next(line for line in steps.splitlines() if " -E " in line)
        macros = {name: value or "1" for name, value in re.findall(r" -D(\w+)(?:=(\S+))?", line)}
        macros.pop("__NV_NO_HOST_COMPILER_CHECK", None)
        for name in macros:
            if part := re.search(r"_VER_(MAJOR|MINOR|BUILD)__", name):
                macros[name] = front.toolkit.version.split(".")[("MAJOR", "MINOR", "BUILD").index(part[1])]
        return macros

    return {target: ask(target) for target in targets.known() if front.has_target(target)}


def _macros(front: FrontEnd, header: str) -> dict[str, str]:
    """The public macros after including `header`; only versions keep their value."""
    source = f"#include <{header}>\n"
    listing = front.run(source, "sm_90", "-E", "-Xcompiler=-dM").stdout
    defined = dict(re.findall(r"^#define (\w+)(?:\(.*?\))? ?(.*)", listing, re.M))
    macros = {name: "" for name in defined if _PUBLIC.fullmatch(name) and "/" not in header}
    versions = [name for name in defined if _VERSION.fullmatch(name)]
    # The preprocessor itself works out each value, a bit at a time.
    bits = "".join(
        f"#if ({name}) >> {bit} & 1\nvalue_of_{name} {1 << bit}\n#endif\n"
        for name in versions
        for bit in range(31)
        if re.fullmatch(r"[\w\s()*/%+-]+", defined[name])
    )
    simple = all(_INTEGER.fullmatch(defined[name]) for name in versions)
    values = "" if simple else front.run(source + bits, "sm_90", "-E").stdout
    for name in versions:
        parts = [defined[name].rstrip("UL")] if simple else re.findall(rf"value_of_{name} (\d+)", values)
        macros[name] = str(sum(map(int, parts)))
    return macros


def _measure(front: FrontEnd) -> dict[str, Any]:
    headers = [name for name in (_IMPLICIT, *_CORE.split(), *_CCCL.split()) if name in shipped_by(front.toolkit)]

    def ask() -> dict[str, Any]:
        return {"predefined": _predefined(front), "macros": {header: _macros(front, header) for header in headers}}

    return bench.saved(front.toolkit, ["macros", headers, _VERSION.pattern, _PUBLIC.pattern], ask)


def _grouped(found: dict[str, ReleaseSet]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, where in sorted(found.items()):
        groups[releases.encode(where)].append(name)
    return dict(sorted(groups.items()))


def generate(toolkits: Sequence[Toolkit]) -> None:
    answers = bench.in_parallel(_measure, [FrontEnd(toolkit, toolkits) for toolkit in toolkits])
    shipped: dict[str, ReleaseSet] = defaultdict(int)
    predefined: dict[str, dict[str, ReleaseSet]] = defaultdict(lambda: defaultdict(int))
    defined: dict[str, dict[str, ReleaseSet]] = defaultdict(lambda: defaultdict(int))
    for toolkit, answer in zip(toolkits, answers, strict=True):
        bit = releases.only(toolkit.release)
        for name in shipped_by(toolkit):
            shipped[name] |= bit
        for target, macros in answer["predefined"].items():
            for name, value in macros.items():
                predefined[f"{name}={value}"][target] |= bit
        implicit, builtin = answer["macros"][_IMPLICIT], answer["predefined"]["sm_90"]
        for header, macros in answer["macros"].items():
            own = defined[header]
            for name, value in macros.items():
                if name not in builtin and (header == _IMPLICIT or name not in implicit):
                    own[f"{name}={value}" if value else name] |= bit
    for toolkit, following in itertools.pairwise(toolkits):
        if not has_whole_cccl(toolkit):
            bit, next_bit = releases.only(toolkit.release), releases.only(following.release)
            for found in (shipped, *(macros for header, macros in defined.items() if "/" in header)):
                found.update(
                    {
                        name: where & ~bit | bit * bool(where & next_bit)
                        for name, where in found.items()
                        if found is not shipped or name.startswith(("cuda/", "nv/"))
                    }
                )
    measured = {target for by_target in predefined.values() for target in by_target}
    record = {
        "headers": _grouped(shipped),
        "predefined": {
            macro: bench.encode_support({target: by_target[target] for target in targets.known() if target in measured})
            for macro, by_target in sorted(predefined.items())
        },
        "macros": {header: _grouped(found) for header, found in sorted(defined.items())},
    }
    bench.write_table("headers", record)
