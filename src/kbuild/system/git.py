"""Runs git commands."""

from __future__ import annotations


def run(folder: str, *arguments: str, given: bytes = b"") -> tuple[bool, bytes]:
    """Runs git with `given` as its standard input. Returns whether it is installed and succeeded, and its output."""
    import subprocess

    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", *arguments]
    try:
        process = subprocess.run(command, cwd=folder, input=given, capture_output=True)
    except OSError:
        return False, b""
    return not process.returncode, process.stdout


def output(folder: str, *arguments: str) -> bytes | None:
    """Returns git's standard output, or None if git fails or is not installed."""
    has_succeeded, stdout = run(folder, *arguments)
    return stdout if has_succeeded else None
