"""Locates and creates kbuild's cache and toolchain folders."""

from __future__ import annotations

import os
from contextvars import ContextVar
from pathlib import Path

from kbuild.errors import KbuildError
from kbuild.system.files import write_atomically

CACHE_TAG = (
    "Signature: 8a477f597d28d172789f06886806bc55\n# This folder is kbuild's cache. See https://bford.info/cachedir/\n"
)


# The cache folder that the project's configuration names.
configured_cache: ContextVar[str | None] = ContextVar("configured_cache", default=None)


def _locate_folder(variable: str, xdg_variable: str, fallback: str, *below: str) -> Path:
    """Returns the folder that `variable` names, or else kbuild's folder under the XDG base folder."""
    if setting := os.environ.get(variable):
        if (expanded := os.path.expanduser(setting)).startswith("~"):
            raise KbuildError(f"{variable} is {setting}, and there is no such user")
        return Path(expanded).absolute()
    # The XDG specification says that a relative path is to be ignored.
    base = os.environ.get(xdg_variable, "")
    return Path(base if os.path.isabs(base) else os.path.expanduser(fallback), "kbuild", *below).absolute()


def cache_dir() -> Path:
    """Returns the cache folder. KBUILD_CACHE_DIR wins over the project's configuration."""
    if (configured := configured_cache.get()) and not os.environ.get("KBUILD_CACHE_DIR"):
        return Path(configured)
    return _locate_folder("KBUILD_CACHE_DIR", "XDG_CACHE_HOME", "~/.cache")


def toolchain_dir() -> Path:
    return _locate_folder("KBUILD_TOOLCHAIN_DIR", "XDG_DATA_HOME", "~/.local/share", "toolchains")


def make_cache_folder(cache: Path, below: str) -> Path:
    """Makes a folder in the cache. A cache that kbuild itself created is tagged, so that backup tools skip it."""
    folder = cache / below
    if not folder.is_dir():
        is_new_cache = not cache.is_dir() or not any(cache.iterdir())
        folder.mkdir(parents=True, exist_ok=True)
        if is_new_cache:
            write_atomically(cache / "CACHEDIR.TAG", CACHE_TAG.encode(), sync=False)
    return folder
