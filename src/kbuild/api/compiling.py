"""Defines `kbuild.compile`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kbuild.api import arguments
from kbuild.api.arguments import EngineName, Selector
from kbuild.checking import causes
from kbuild.compiling.fields import build_fields
from kbuild.compiling.options import Options
from kbuild.compiling.run import EMITS, Request, build
from kbuild.nvcc.toolkits import engines
from kbuild.project import config
from kbuild.project.selection.choose import pick
from kbuild.system import notices


@dataclass(frozen=True)
class CompiledEntry:
    """Says what became of one entry, and where its outputs are."""

    manifest: str
    name: str
    arch: str
    status: str
    engine: str
    cuda: str
    outputs: tuple[str, ...]
    reason: str | None


def compile(
    *selectors: Selector,
    arch: str | Sequence[str] = (),
    engine: EngineName = "auto",
    emit: Literal["cubin", "ptx", "so"] = "cubin",
    out: Selector | None = None,
    cuda: str | None = None,
    jobs: int | None = None,
    overwrite: bool = False,
) -> list[CompiledEntry]:
    """Does what `kbuild compile` does. A failed compile is a result with the status "failed"."""
    settings = config.load()
    picked = pick([os.fspath(selector) for selector in selectors], arguments.listed(arch), settings)
    folder = None if out is None else os.path.abspath(out)
    request = Request(
        EMITS[arguments.one_of(emit, *EMITS)],
        engines.parse_engine(arguments.one_of(engine, *engines.CHOICES)),
        folder,
        cuda=arguments.release(cuda),
        overwrite=overwrite,
    )
    options = Options(settings, jobs, warn=notices.warn, cause_of=causes.explain_failure)
    entries = build_fields(build(picked.entries, picked.by_name, request, options), why=False)["entries"]
    return [
        CompiledEntry(
            fields["manifest"],
            fields["name"],
            fields["arch"],
            fields["status"],
            fields["engine"],
            fields["cuda"],
            tuple(fields["outputs"]),
            fields.get("reason"),
        )
        for fields in entries
    ]
