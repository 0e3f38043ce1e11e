"""Defines `kbuild.binary` and `kbuild.load`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from kbuild.api import arguments
from kbuild.api.arguments import EngineName, Selector
from kbuild.cuda import gpus, targets
from kbuild.cuda.releases import Release
from kbuild.jit import driver, lookup
from kbuild.jit.lookup import Binary
from kbuild.jit.module import Module
from kbuild.jit.variants import Variant
from kbuild.nvcc.toolkits import engines


def _finder(
    selector: Selector, gpu: int, arch: str | None, engine: str, cuda: str | None, supported: Release | None
) -> Callable[[Variant], Binary]:
    """Returns a function that compiles a variant of the entry, or takes it from the cache."""
    wanted = engines.parse_engine(arguments.one_of(engine, *engines.CHOICES))
    release = arguments.release(cuda)
    return lambda variant: lookup.binary(os.fspath(selector), gpu, arch, wanted, release, supported, variant)


def binary(
    selector: Selector,
    *,
    target: str | None = None,
    engine: EngineName = "auto",
    cuda: str | None = None,
    defines: Mapping[str, object] | None = None,
    instantiate: str | Sequence[str] = (),
) -> Binary:
    """Returns the cubins of a kernel's entry for `target`, a target or a GPU's name. That needs no GPU."""
    gpu = gpus.capability(target) if target else driver.device(None).capability
    find = _finder(selector, gpu, targets.normalise(target) if target else None, engine, cuda, None)
    return find(Variant.create(defines or {}, arguments.listed(instantiate)))


def load(
    selector: Selector,
    *,
    device: int | None = None,
    engine: EngineName = "auto",
    cuda: str | None = None,
    defines: Mapping[str, object] | None = None,
    instantiate: str | Sequence[str] = (),
) -> Module:
    """Loads a kernel's entry on this thread's GPU, or on `device`, and compiles it first unless it is cached.

    `defines` are macros, and `instantiate` kernel templates such as "tile<7>". Each variant is cached.
    """
    gpu = driver.device(device)
    variant = Variant.create(defines or {}, arguments.listed(instantiate))
    find = _finder(selector, gpu.capability, None, engine, cuda, gpu.driver)
    return Module(
        find(variant), gpu, lambda more: find(Variant.create(dict(variant.defines), [*variant.instances, *more]))
    )
