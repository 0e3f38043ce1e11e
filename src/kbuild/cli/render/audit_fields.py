"""Renders an audit as the fields of its JSON."""

from __future__ import annotations

from typing import Any

from kbuild.audit.changes import Comparison, GpuChange, KernelChange
from kbuild.audit.coverage import Gap, Verdict
from kbuild.audit.model import Image, Module, bytes_by_target
from kbuild.audit.names import demangled
from kbuild.audit.result import Audit
from kbuild.cuda import gpus


def _image(image: Image, with_kernels: bool) -> dict[str, Any]:
    code = image.code
    fields: dict[str, Any] = {
        "target": str(code),
        "kind": code.kind,
        "version": str(code.version) if code.version else None,
        "bytes": image.size,
    }
    if with_kernels:
        fields["kernels"] = [{"name": demangled(kernel.symbol), **kernel._asdict()} for kernel in image.kernels]
    return fields


def _module(module: Module, with_kernels: bool) -> dict[str, Any]:
    return {"file": module.file, "images": [_image(image, with_kernels) for image in module.images]}


def _lacking(gap: Gap, status: str) -> dict[str, Any]:
    """Returns the fields of a gap. They list its kernels unless nothing runs at all."""
    named = {} if status == "none" else {"kernels": list(map(demangled, gap.symbols))}
    return {"file": gap.module.file, "cause": gap.cause, "reason": gap.reason, **named}


def _verdict(verdict: Verdict) -> dict[str, Any]:
    return {
        "compute_capability": gpus.format_capability(verdict.gpu),
        "status": verdict.status,
        "oldest_driver": verdict.driver,
        "reason": verdict.reason,
        "fix": verdict.fix or None,
        "lacking": [_lacking(gap, verdict.status) for gap in verdict.lacking],
        "accepted": [_lacking(gap, verdict.status) for gap in verdict.accepted],
        "variants": {variant.name: _verdict(variant_verdict) for variant, variant_verdict in verdict.variants},
    }


def _gpu_change(change: GpuChange) -> dict[str, Any]:
    old, new = ({"status": side.status, "oldest_driver": side.driver} for side in (change.old, change.new))
    fields = {"old": old, "new": new, "lost_kernels": change.lost, "regression": change.is_regression}
    return {"compute_capability": gpus.format_capability(change.new.gpu), **fields}


def _kernel_change(change: KernelChange) -> dict[str, Any]:
    return {
        "name": change.name,
        "target": str(change.target),
        "old": change.old._asdict() if change.old else None,
        "new": change.new._asdict() if change.new else None,
        "resident_blocks": change.blocks._asdict() if change.blocks else None,
        "regressions": change.regressions,
    }


def _comparison(comparison: Comparison) -> dict[str, Any]:
    return {
        "regressions": comparison.regressions,
        "bytes_change": {
            "old": comparison.old_size,
            "new": comparison.new_size,
            "regression": bool(comparison.size_regression),
        },
        "gpu_changes": list(map(_gpu_change, comparison.gpus)),
        "kernel_changes": list(map(_kernel_change, comparison.kernels)),
    }


def fields(audit: Audit) -> dict[str, Any]:
    return {
        "driver": audit.request.driver,
        "gpus": list(map(_verdict, audit.verdicts)),
        "missing_libraries": [missing._asdict() for missing in audit.missing_libraries],
        "unreadable": [file._asdict() for file in audit.unreadable],
        "bytes": bytes_by_target(audit.modules),
        "modules": [_module(module, audit.request.with_kernels) for module in audit.modules],
        **(_comparison(audit.comparison) if audit.comparison else {}),
    }
