"""The functions that `kbuild` exports. Their results have the fields of the commands' JSON."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kbuild import config, files
from kbuild.cuda import gpus, releases, targets
from kbuild.cuda.releases import Release
from kbuild.errors import SelectionError

if TYPE_CHECKING:
    from kbuild.jit.lookup import Binary
    from kbuild.jit.runtime import Module

Selector = str | os.PathLike[str]
Engine = Literal["auto", "nvcc", "nvrtc"]


@dataclass(frozen=True)
class CheckedEntry:
    manifest: str
    name: str
    arch: str
    declared: str
    floor: str | None
    builds_on: tuple[str, ...]
    certain: bool


@dataclass(frozen=True)
class Diagnostic:
    code: str
    severity: str
    message: str
    manifest: str
    entry: str | None
    path: str
    line: int
    column: int
    fix: str | None


@dataclass(frozen=True)
class CheckResult:
    entries: tuple[CheckedEntry, ...]
    diagnostics: tuple[Diagnostic, ...]

    @property
    def ok(self) -> bool:
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)


@dataclass(frozen=True)
class CompiledEntry:
    manifest: str
    name: str
    arch: str
    status: str
    engine: str
    cuda: str
    outputs: tuple[str, ...]
    reason: str | None


def _listed(values: str | Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _release(text: str | None) -> Release | None:
    release = releases.parse(text or "")
    if text is not None and release is None:
        raise SelectionError(f'{text!r} is not a CUDA release; write one such as "12.9"')
    return release


def _one_of(value: str, *choices: str) -> str:
    if value not in choices:
        raise SelectionError(f"{value!r} is not one of {', '.join(choices)}")
    return value


def check(*selectors: Selector, arch: str | Sequence[str] = ()) -> CheckResult:
    """As `kbuild check`. Findings are results; `KbuildError` means that the job could not be done."""
    from kbuild.checker import baseline, run
    from kbuild.report import machine

    settings = config.load()
    report = run.check([os.fspath(selector) for selector in selectors], _listed(arch), settings)
    found = machine.fields(baseline.apply(report, settings.baseline) if settings.baseline else report)
    entries = (CheckedEntry(**{**entry, "builds_on": tuple(entry["builds_on"])}) for entry in found["entries"])
    return CheckResult(tuple(entries), tuple(Diagnostic(**diagnostic) for diagnostic in found["diagnostics"]))


def compile(
    *selectors: Selector,
    arch: str | Sequence[str] = (),
    engine: Engine = "auto",
    emit: Literal["cubin", "ptx", "so"] = "cubin",
    out: Selector | None = None,
    cuda: str | None = None,
    jobs: int | None = None,
) -> list[CompiledEntry]:
    """As `kbuild compile`. A failed compile is a result with the status "failed"."""
    from kbuild.checker.pick import pick
    from kbuild.compiler.build import Request, build
    from kbuild.compiler.session import Options

    settings = config.load()
    picked = pick([os.fspath(selector) for selector in selectors], _listed(arch), settings)
    folder = None if out is None else os.path.abspath(out)
    request = Request(
        _one_of(emit, "cubin", "ptx", "so"), _one_of(engine, "auto", "nvcc", "nvrtc"), folder, cuda=_release(cuda)
    )
    options = Options(settings, jobs, warn=lambda message: warnings.warn(message, RuntimeWarning, stacklevel=2))
    return [
        CompiledEntry(
            files.shown(entry.manifest),
            entry.name,
            entry.arch,
            status,
            used,
            release,
            tuple(map(files.shown, paths)),
            reason or None,
        )
        for entry, status, used, release, paths, reason, *_ in build(picked.entries, picked.by_name, request, options)
    ]


def binary(
    selector: Selector, *, target: str | None = None, engine: Engine = "auto", cuda: str | None = None
) -> Binary:
    """The cubins of a kernel's entry for `target`: a target, or a GPU's name. With one, no GPU is needed."""
    from kbuild.jit import lookup

    if target:
        gpu = gpus.capability(target)
    else:
        from kbuild.jit import runtime

        gpu = runtime.device(None).capability
    arch = targets.normalise(target) if target else None
    return lookup.binary(os.fspath(selector), gpu, arch, _one_of(engine, "auto", "nvcc", "nvrtc"), _release(cuda), None)


def load(selector: Selector, *, device: int | None = None, engine: Engine = "auto", cuda: str | None = None) -> Module:
    """A kernel's entry for this thread's GPU, or for `device`: compiled or taken from the cache, and loaded."""
    from kbuild.jit import lookup, runtime

    gpu = runtime.device(device)
    found = lookup.binary(
        os.fspath(selector), gpu.capability, None, _one_of(engine, "auto", "nvcc", "nvrtc"), _release(cuda), gpu.driver
    )
    return runtime.Module(found, gpu)
