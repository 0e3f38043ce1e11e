"""Colour, wrapping, and the rule that text from users' files stays text."""

from __future__ import annotations

import os
import re
import sys
import textwrap
from typing import NamedTuple

# Control characters, bidirectional overrides, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CODES = {"error": "1;31", "warning": "1;33", "note": "1;36", "good": "1;32", "bold": "1", "frame": "34", "dim": "2"}


def safe(text: str) -> str:
    """One line that neither a terminal nor a CI runner takes for a command."""
    text = _UNSAFE.sub("\ufffd", text).replace("##[", "## [").replace("##vso[", "## vso[")
    return re.sub(r"^(\s*)::", r"\1: :", text)


def plural(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


class Style(NamedTuple):
    colour: bool = False
    width: int | None = None  # None in a pipe, where lines stay whole for grep

    @classmethod
    def of_stdout(cls) -> Style:
        terminal = sys.stdout is not None and sys.stdout.isatty()
        wanted = bool(os.environ.get("FORCE_COLOR")) or (terminal and os.environ.get("TERM") != "dumb")
        columns = os.environ.get("COLUMNS", "")
        width = int(columns) if columns.isdigit() else os.get_terminal_size(1).columns if terminal else 0
        return cls(wanted and not os.environ.get("NO_COLOR"), max(width, 30) if width else None)

    def paint(self, text: str, role: str) -> str:
        return f"\x1b[{_CODES[role]}m{text}\x1b[0m" if self.colour and text else text

    def wrap(self, lead: str, text: str, role: str = "bold", indent: int | None = None) -> list[str]:
        """`lead` is ours and is painted; `text` may be anyone's."""
        if self.width is None:
            return [self.paint(lead, role) + safe(text)]
        hanging = " " * (min(len(lead), 5) if indent is None else indent)
        lines = textwrap.wrap(
            safe(text), self.width, initial_indent=lead, subsequent_indent=hanging, break_on_hyphens=False
        )
        return [self.paint(lead, role) + "".join(lines[:1])[len(lead) :], *map(safe, lines[1:])]

    def table(self, rows: list[list[str]], right: frozenset[int] = frozenset()) -> list[str]:
        """The first row is the heading."""
        rows = [list(map(safe, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row)
            ).rstrip()
            for row in rows
        ]
        return [self.paint(lines[0], "bold"), *lines[1:]]
