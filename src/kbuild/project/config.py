"""Reads the `[tool.kbuild]` table of the nearest `pyproject.toml`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.errors import did_you_mean
from kbuild.project.dependencies.known import DependencyMapping
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.validate import validate
from kbuild.system import files
from kbuild.system.folders import configured_cache
from kbuild.system.privacy import Boundary

DEFAULT_BASELINE = "kbuild-baseline.json"
AT = ("tool", "kbuild")
Cell = tuple[str, Release]


class Config(NamedTuple):
    """Holds the project's settings. `paths`, `exclude` and `baseline` are absolute."""

    document: Document | None = None
    paths: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    baseline: str | None = None
    strict: bool = False
    rules: Mapping[str, str] = {}
    ignore: Mapping[str, list[str]] = {}  # keyed by PATH or PATH#ENTRY as written
    matrix: tuple[Cell, ...] = ()
    cache: Mapping[str, Any] = {}
    dependencies: Mapping[str, DependencyMapping] = {}
    audit: Mapping[str, Any] = {}
    releases: tuple[Release, ...] = ()  # for the lock; none means all

    @property
    def root(self) -> str:
        """Returns the folder of `pyproject.toml`, or the working directory if there is no configuration."""
        return os.path.dirname(self.document.path) if self.document else os.getcwd()

    def absolute(self, path: str) -> str:
        """Returns the absolute form of a configured path, with `~` expanded."""
        return files.joined(self.root, os.path.expanduser(files.from_utf8(path)))


def _parse_release(document: Document, text: str, *at: str | int) -> Release:
    release = releases.parse(text)
    if release is None or not releases.exists(release):
        raise document.error((*AT, *at), f'{text!r} is not a CUDA release; write one such as "12.9"')
    return release


def _parse_matrix(document: Document, table: Mapping[str, list[str]]) -> tuple[Cell, ...]:
    cells = []
    for text, names in table.items():
        release = _parse_release(document, text, "matrix", text)
        for spelling in names:
            for arch in targets.expand(spelling):
                if not targets.is_known(arch):
                    hint = did_you_mean(arch, targets.known())
                    raise document.error((*AT, "matrix", text), f"unknown target {arch!r}{hint}")
                cells.append((arch, release))
    return tuple(cells)


def _parse_dependency(config: Config, value: Any) -> DependencyMapping:
    """Reads an item of `[tool.kbuild.dependencies]`, which is a folder, a list of folders or a table."""
    if isinstance(value, str):
        value = [value]
    table: dict[str, Any] = value if isinstance(value, dict) else {"include_dirs": value}
    folders = tuple(map(config.absolute, table.get("include_dirs", ())))
    return DependencyMapping(folders, table.get("host", False), tuple(table.get("headers", ())))


def _read(document: Document) -> Config:
    validate(document, "config", AT)
    table = document.data["tool"]["kbuild"]
    config = Config(document)
    boundary = Boundary.around(document.path)

    def path_in_project(path: str, *at: str | int) -> str:
        absolute = config.absolute(path)
        if not boundary.contains(absolute):
            raise document.error((*AT, *at), "this leads outside the project; name it on the command line instead")
        return absolute

    return config._replace(
        paths=tuple(path_in_project(path, "paths", n) for n, path in enumerate(table.get("paths", ()))),
        exclude=tuple(map(config.absolute, table.get("exclude", ()))),
        baseline=path_in_project(table["baseline"], "baseline") if "baseline" in table else None,
        strict=table.get("strict", False),
        rules=table.get("rules", {}),
        ignore=table.get("ignore", {}),
        matrix=_parse_matrix(document, table.get("matrix", {})),
        releases=tuple(
            _parse_release(document, text, "releases", n) for n, text in enumerate(table.get("releases", ()))
        ),
        cache=table.get("cache", {}),
        audit=table.get("audit", {}),
        dependencies={name: _parse_dependency(config, value) for name, value in table.get("dependencies", {}).items()},
    )


def _read_nearest() -> Config:
    """Reads the first `[tool.kbuild]` between the working directory and the top of the repository."""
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
    """Loads the configuration, applies its cache folder to this process, and picks up the default baseline file."""
    config = _read_nearest()
    configured_cache.set(config.absolute(config.cache["dir"]) if config.cache.get("dir") else None)
    default = config.absolute(DEFAULT_BASELINE)
    return config._replace(baseline=default) if not config.baseline and os.path.isfile(default) else config
