"""Reads the settings of the local and the shared cache. The environment overrides `[tool.kbuild.cache]`."""

from __future__ import annotations

import os
from collections.abc import Callable

from kbuild.cache.remote import Remote
from kbuild.cache.store import Store, limit
from kbuild.project.config import Config
from kbuild.system.folders import cache_dir


def local(config: Config) -> Store:
    """Opens the local cache."""
    return Store(cache_dir(), limit(config.cache.get("max-size")))


def secret() -> bytes | None:
    """Returns the secret that signs the shared cache's items, or None if none is set."""
    return os.fsencode(os.environ.get("KBUILD_CACHE_SECRET", "")) or None


def remote_url(config: Config) -> str:
    return os.environ.get("KBUILD_REMOTE_CACHE", config.cache.get("remote", "")) or ""


def is_read_only(config: Config) -> bool:
    """Tells whether uploads to the shared cache are turned off."""
    if setting := os.environ.get("KBUILD_REMOTE_CACHE_READ_ONLY"):
        return setting.lower() not in ("0", "false", "no")
    return bool(config.cache.get("read-only"))


def remote(config: Config, warn: Callable[[str], object]) -> Remote | None:
    """Opens the shared cache. Returns None if none is configured."""
    if not (url := remote_url(config)):
        return None
    return Remote(url, read_only=is_read_only(config), secret=secret(), warn=warn)
