"""Loads the measured tables, which `python -m tablegen` writes."""

from __future__ import annotations

import functools
import json
import os
from typing import Any

DATA_DIR = os.path.join(os.path.dirname(__file__), "data")


@functools.cache
def table(name: str) -> Any:
    with open(os.path.join(DATA_DIR, f"{name}.json"), "rb") as stream:
        return json.load(stream)
