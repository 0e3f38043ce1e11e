from __future__ import annotations

import os

from kbuild.api import arguments
from kbuild.api.arguments import EngineName, Selector
from kbuild.cuda import gpus, targets
from kbuild.jit import lookup, runtime
from kbuild.jit.lookup import Binary
from kbuild.jit.runtime import Module
from kbuild.toolchain import engines


def binary(
    selector: Selector, *, target: str | None = None, engine: EngineName = "auto", cuda: str | None = None
) -> Binary:
    """The cubins of a kernel's entry for `target`: a target, or a GPU's name. With one, no GPU is needed."""
    gpu = gpus.capability(target) if target else runtime.device(None).capability
    arch = targets.normalise(target) if target else None
    return lookup.binary(
        os.fspath(selector),
        gpu,
        arch,
        engines.wanted(arguments.one_of(engine, *engines.CHOICES)),
        arguments.release(cuda),
        None,
    )


def load(
    selector: Selector, *, device: int | None = None, engine: EngineName = "auto", cuda: str | None = None
) -> Module:
    """A kernel's entry for this thread's GPU, or for `device`: compiled or taken from the cache, and loaded."""
    gpu = runtime.device(device)
    found = lookup.binary(
        os.fspath(selector),
        gpu.capability,
        None,
        engines.wanted(arguments.one_of(engine, *engines.CHOICES)),
        arguments.release(cuda),
        gpu.driver,
    )
    return runtime.Module(found, gpu)
