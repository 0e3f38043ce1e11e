"""Asks git."""

from __future__ import annotations


def output(folder: str, *arguments: str) -> bytes | None:
    """None if it fails, or is not installed."""
    import subprocess

    try:
        done = subprocess.run(
            ["git", "-c", "core.fsmonitor=", *arguments], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL
        )
    except OSError:
        return None
    return None if done.returncode else done.stdout
