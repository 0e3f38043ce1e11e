"""Parses the arguments that several of the functions take."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal

from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.errors import SelectionError

Selector = str | os.PathLike[str]
EngineName = Literal["auto", "nvcc", "nvrtc"]


def listed(values: str | Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def release(text: str | None) -> Release | None:
    if text is None:
        return None
    parsed = releases.parse(text)
    if parsed is None:
        raise SelectionError(f'{text!r} is not a CUDA release; write one such as "12.9"')
    return parsed


def one_of(value: str, *choices: str) -> str:
    if value not in choices:
        raise SelectionError(f"{value!r} is not one of {', '.join(choices)}")
    return value
