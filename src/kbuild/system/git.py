"""Asks git."""

from __future__ import annotations


def run(folder: str, *arguments: str, given: bytes = b"") -> tuple[bool, bytes]:
    """Returns whether git is installed and succeeded, and what it printed."""
    import subprocess

    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, input=given, capture_output=True)
    except OSError:
        return False, b""
    return not done.returncode, done.stdout


def output(folder: str, *arguments: str) -> bytes | None:
    """Returns None if git fails, or is not installed."""
    has_succeeded, printed = run(folder, *arguments)
    return printed if has_succeeded else None
