"""Defines every exception that kbuild raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable


class KbuildError(Exception):
    """kbuild could not do the job. The message says why and what to do."""


class ManifestError(KbuildError):
    """A manifest cannot be read, or cannot be rewritten."""


class SelectionError(KbuildError):
    """A selection matches nothing, or is ambiguous."""


class ToolchainError(KbuildError):
    """No suitable compiler is available."""


class SourceError(KbuildError):
    """A source file is not text, or is past one of the analysis limits."""


class CompileError(KbuildError):
    """An entry that was asked for by name could not be built."""


class DriverError(KbuildError):
    """There is no GPU, or the driver refused a cubin or a launch."""


def near_misses(word: str, choices: Iterable[str]) -> list[str]:
    import difflib

    return difflib.get_close_matches(word, sorted(set(choices)), n=3, cutoff=0.6)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a suffix for a message that names the choices nearest to `word`, or "" if none is near."""
    near = near_misses(word, choices)
    return f"; did you mean {' or '.join(near)}?" if near else ""
