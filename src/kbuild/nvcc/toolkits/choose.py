"""Picks the one toolkit, and the default engine, for a build."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits import discover, engines
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.nvcc.toolkits.toolkit import Toolkit

_INSTALL_HINT = "get one with `kbuild toolchain install X.Y`"


class NoCompilerError(ToolchainError):
    """No usable compiler was found, so results can only come from the caches."""


class Choice(NamedTuple):
    """Holds the toolkit that a build uses, and its default engine."""

    toolkit: Toolkit
    engine: Engine


def _explain_missing_engine(engine: Engine | None, toolkits: list[Toolkit]) -> str:
    if engine is not Engine.NVRTC and any(toolkit.nvcc for toolkit in toolkits):
        return "nvcc needs a host compiler; install g++, or NVRTC: `pip install cuda-python 'cuda-toolkit[nvrtc]'`"
    if engine is not Engine.NVCC and any(toolkit.nvrtc for toolkit in toolkits):
        return "NVRTC needs cuda-python; run `pip install cuda-python`"
    return f"no toolkit with {engine or 'nvcc or NVRTC'} was found; {_INSTALL_HINT}"


def _best_choice(toolkits: Iterable[Toolkit], engine: Engine | None, sources: Sequence[str]) -> Choice | None:
    """Returns the first complete toolkit with the preferred engine, else one without CCCL, else one for NVRTC."""
    is_ptx = [source.lower().endswith(".ptx") for source in sources]
    has_ptx = any(is_ptx)
    has_only_ptx = has_ptx and all(is_ptx)
    preferred_engine = engine or Engine.NVCC
    fallback_engine = engine or Engine.NVRTC
    without_cccl = None
    fallback = None
    for toolkit in toolkits:
        usable = engines.usable(toolkit)
        lacks_ptxas = has_ptx and Engine.PTXAS not in usable
        if preferred_engine in usable and not lacks_ptxas:
            if toolkit.has_cccl:
                return Choice(toolkit, preferred_engine)
            without_cccl = without_cccl or Choice(toolkit, preferred_engine)
        ptxas_is_enough = has_only_ptx and Engine.PTXAS in usable
        if fallback is None and (fallback_engine in usable or ptxas_is_enough):
            fallback = Choice(toolkit, Engine.NVRTC)
    return without_cccl or fallback


def choose(
    engine: Engine | None,
    nvcc: str | None,
    cuda: Release | None,
    *,
    sources: Sequence[str] = (),
    suits: Callable[[Release], bool] | None = None,
) -> Choice:
    """Returns the first complete toolkit that has the engine. Raises NoCompilerError if no toolkit will do.

    With `suits`, a toolkit whose release it accepts is preferred to any other.
    """
    considered: list[Toolkit] = []
    other_releases: set[Release] = set()

    def eligible_toolkits() -> Iterator[Toolkit]:
        # This is lazy, because discovering a toolkit can mean running its nvcc.
        toolkits = [discover.toolkit_from_nvcc_option(nvcc)] if nvcc else discover.discover()
        for toolkit in toolkits:
            if suits is not None and not suits(toolkit.release):
                continue
            if cuda and toolkit.release != cuda:
                other_releases.add(toolkit.release)
                continue
            considered.append(toolkit)
            yield toolkit

    if choice := _best_choice(eligible_toolkits(), engine, sources):
        return choice
    if suits:
        return choose(engine, nvcc, cuda, sources=sources)
    if cuda and not considered:
        found_note = f" (found: {', '.join(map(str, sorted(other_releases)))})" if other_releases else ""
        raise NoCompilerError(f"CUDA {cuda} was not found{found_note}; run `kbuild toolchain install {cuda}`")
    raise NoCompilerError(_explain_missing_engine(engine, considered))
