"""The `[tool.kbuild]` table of the nearest `pyproject.toml`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.errors import did_you_mean
from kbuild.project.dependencies.known import Mapped
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.validate import validate
from kbuild.system import files
from kbuild.system.folders import configured_cache
from kbuild.system.privacy import Boundary

DEFAULT_BASELINE = "kbuild-baseline.json"
AT = ("tool", "kbuild")
Cell = tuple[str, Release]


class Config(NamedTuple):
    """Paths and patterns are absolute."""

    document: Document | None = None
    paths: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    baseline: str | None = None
    strict: bool = False
    rules: Mapping[str, str] = {}
    ignore: Mapping[str, list[str]] = {}  # keyed by PATH or PATH#ENTRY as written
    matrix: tuple[Cell, ...] = ()
    cache: Mapping[str, Any] = {}
    dependencies: Mapping[str, Mapped] = {}
    audit: Mapping[str, Any] = {}
    releases: tuple[Release, ...] = ()  # for the lock; none means all

    @property
    def root(self) -> str:
        return os.path.dirname(self.document.path) if self.document else os.getcwd()

    def absolute(self, path: str) -> str:
        return files.joined(self.root, os.path.expanduser(files.from_utf8(path)))


def _release(document: Document, text: str, *at: str | int) -> Release:
    release = releases.parse(text)
    if release is None or not releases.exists(release):
        raise document.error((*AT, *at), f'{text!r} is not a CUDA release; write one such as "12.9"')
    return release


def _matrix(document: Document, table: Mapping[str, list[str]]) -> tuple[Cell, ...]:
    cells = []
    for text, names in table.items():
        release = _release(document, text, "matrix", text)
        for name in (one for spelled in names for one in targets.expand(spelled)):
            if not targets.is_known(name):
                raise document.error(
                    (*AT, "matrix", text), f"unknown target {name!r}{did_you_mean(name, targets.known())}"
                )
            cells.append((name, release))
    return tuple(cells)


def _mapped(config: Config, value: Any) -> Mapped:
    if isinstance(value, str):
        value = [value]
    table: dict[str, Any] = value if isinstance(value, dict) else {"include_dirs": value}
    folders = tuple(map(config.absolute, table.get("include_dirs", ())))
    return Mapped(folders, table.get("host", False), tuple(table.get("headers", ())))


def _read(document: Document) -> Config:
    validate(document, "config", AT)
    table = document.data["tool"]["kbuild"]
    config, boundary = Config(document), Boundary.around(document.path)

    def inside(path: str, *at: str | int) -> str:
        if not boundary.contains(absolute := config.absolute(path)):
            raise document.error((*AT, *at), "this leads outside the project; name it on the command line instead")
        return absolute

    return config._replace(
        paths=tuple(inside(path, "paths", n) for n, path in enumerate(table.get("paths", ()))),
        exclude=tuple(map(config.absolute, table.get("exclude", ()))),
        baseline=inside(table["baseline"], "baseline") if "baseline" in table else None,
        strict=table.get("strict", False),
        rules=table.get("rules", {}),
        ignore=table.get("ignore", {}),
        matrix=_matrix(document, table.get("matrix", {})),
        releases=tuple(_release(document, text, "releases", n) for n, text in enumerate(table.get("releases", ()))),
        cache=table.get("cache", {}),
        audit=table.get("audit", {}),
        dependencies={name: _mapped(config, value) for name, value in table.get("dependencies", {}).items()},
    )


def _nearest() -> Config:
    """Search from the working directory up to the top of the repository."""
    folder = os.getcwd()
    while True:
        if os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
            document = Document.read(path)
            tools = document.data.get("tool") if "kbuild" in document.text else None
            if isinstance(tools, dict) and "kbuild" in tools:
                return _read(document)
        if os.path.exists(os.path.join(folder, ".git")) or folder == os.path.dirname(folder):
            return Config()
        folder = os.path.dirname(folder)


def load() -> Config:
    config = _nearest()
    configured_cache.set(config.absolute(config.cache["dir"]) if config.cache.get("dir") else None)
    default = config.absolute(DEFAULT_BASELINE)
    return config._replace(baseline=default) if not config.baseline and os.path.isfile(default) else config
