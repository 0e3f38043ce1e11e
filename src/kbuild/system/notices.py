"""Issues warnings that point at the user's own call, however deep in kbuild they arise."""

from __future__ import annotations

import inspect
import warnings


def warn(message: str) -> None:
    """Issues a RuntimeWarning that names the nearest caller outside kbuild."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("kbuild."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
