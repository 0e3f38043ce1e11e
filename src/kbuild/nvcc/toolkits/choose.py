"""Picks the one toolkit, and the default engine, for a build."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits import discover, engines
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.nvcc.toolkits.toolkit import Toolkit

_GET_ONE = "get one with `kbuild toolchain install X.Y`"


class NoCompilerError(ToolchainError):
    """There is none at all, so the caches are all that is left."""


class Choice(NamedTuple):
    toolkit: Toolkit
    engine: Engine


def _lack(engine: Engine | None, toolkits: list[Toolkit]) -> str:
    if engine is not Engine.NVRTC and any(toolkit.nvcc for toolkit in toolkits):
        return "nvcc needs a host compiler; install g++, or NVRTC: `pip install cuda-python 'cuda-toolkit[nvrtc]'`"
    if engine is not Engine.NVCC and any(toolkit.nvrtc for toolkit in toolkits):
        return "NVRTC needs cuda-python; run `pip install cuda-python`"
    return f"no toolkit with {engine or 'nvcc or NVRTC'} was found; {_GET_ONE}"


def choose(
    engine: Engine | None,
    nvcc: str | None,
    cuda: Release | None,
    *,
    sources: Sequence[str] = (),
    suits: Callable[[Release], bool] | None = None,
) -> Choice:
    """The first whole toolkit that has the engine; with `suits`, the first of a suitable release if there is one."""
    candidates: Iterable[Toolkit] = [discover.given_nvcc(nvcc)] if nvcc else discover.discover()
    candidates = (toolkit for toolkit in candidates if suits is None or suits(toolkit.release))
    is_ptx = [source.lower().endswith(".ptx") for source in sources]
    has_ptx, only_ptx = any(is_ptx), any(is_ptx) and all(is_ptx)
    seen, others, partial, fallback = [], set(), None, None
    wanted = (engine,) if engine else (Engine.NVCC, Engine.NVRTC)
    for toolkit in candidates:
        if cuda and toolkit.release != cuda:
            others.add(toolkit.release)
            continue
        seen.append(toolkit)
        usable = engines.usable(toolkit)
        if wanted[0] in usable and (Engine.PTXAS in usable or not has_ptx):
            if toolkit.has_cccl:
                return Choice(toolkit, wanted[0])
            partial = partial or Choice(toolkit, wanted[0])
        if fallback is None and (wanted[-1] in usable or (only_ptx and Engine.PTXAS in usable)):
            fallback = Choice(toolkit, Engine.NVRTC)
    if found := partial or fallback:
        return found
    if suits:
        return choose(engine, nvcc, cuda, sources=sources)
    if cuda and not seen:
        listed = f" (found: {', '.join(map(str, sorted(others)))})" if others else ""
        raise NoCompilerError(f"CUDA {cuda} was not found{listed}; run `kbuild toolchain install {cuda}`")
    raise NoCompilerError(_lack(engine, seen))
