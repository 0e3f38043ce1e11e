"""Where the caches are: the environment wins over `[tool.kbuild.cache]`."""

from __future__ import annotations

import os
from collections.abc import Callable

from kbuild.cache.remote import Remote
from kbuild.cache.store import Store, limit
from kbuild.project.config import Config
from kbuild.system.folders import cache_dir


def local(config: Config) -> Store:
    return Store(cache_dir(), limit(config.cache.get("max-size")))


def secret() -> bytes | None:
    return os.fsencode(os.environ.get("KBUILD_CACHE_SECRET", "")) or None


def remote_url(config: Config) -> str:
    return os.environ.get("KBUILD_REMOTE_CACHE", config.cache.get("remote", "")) or ""


def is_read_only(config: Config) -> bool:
    chosen = os.environ.get("KBUILD_REMOTE_CACHE_READ_ONLY")
    return chosen.lower() not in ("0", "false", "no") if chosen else bool(config.cache.get("read-only"))


def remote(config: Config, warn: Callable[[str], object]) -> Remote | None:
    if not (url := remote_url(config)):
        return None
    return Remote(url, read_only=is_read_only(config), secret=secret(), warn=warn)
