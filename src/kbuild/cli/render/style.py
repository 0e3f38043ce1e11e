"""Colours, wraps and tabulates text, and makes sure that text from users' files stays text."""

from __future__ import annotations

import os
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

# Control characters, bidirectional overrides, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLE_OF_ROLE = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "good": "bold green",
    "bold": "bold",
    "frame": "blue",
    "dim": "dim",
}
_KEPT_BLANK = "\u2800"
_NARROWEST = 30
_UNLIMITED_WIDTH = 1_000_000


def safe(text: str) -> str:
    """Returns the text as one line that neither a terminal nor a CI runner takes for a command."""
    text = _UNSAFE.sub("\ufffd", text).replace("##[", "## [").replace("##vso[", "## vso[")
    return re.sub(r"^(\s*)::", r"\1: :", text)


def plural(count: int, singular: str, irregular: str = "") -> str:
    """Returns a count with its noun, such as "1 entry" or "2,000 entries"."""
    if count == 1:
        return f"1 {singular}"
    return f"{count:,} {irregular or singular + 's'}"


def duration(seconds: float) -> str:
    """Returns a time such as "0.4 s", "42 s", "3 min 5 s" or "2 h 10 min"."""
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _width_of_stdout(is_terminal: bool) -> int | None:
    columns = os.environ.get("COLUMNS", "")
    if columns.isdigit():
        width = int(columns)
    elif is_terminal:
        width = os.get_terminal_size(1).columns
    else:
        return None
    return max(width, _NARROWEST) if width else None


class Style(NamedTuple):
    """Says how text is drawn: with or without colour, and how wide."""

    colour: bool = False
    width: int | None = None  # None in a pipe, where lines stay whole for grep

    @classmethod
    def of_stdout(cls) -> Style:
        is_terminal = sys.stdout is not None and sys.stdout.isatty()
        can_colour = is_terminal and os.environ.get("TERM") != "dumb"
        wants_colour = can_colour or bool(os.environ.get("FORCE_COLOR"))
        return cls(wants_colour and not os.environ.get("NO_COLOR"), _width_of_stdout(is_terminal))

    def paint(self, text: str, role: str) -> str:
        """Returns the text in the colour of a role, such as "error"."""
        if not self.colour:
            return text
        import rich.style

        return rich.style.Style.parse(_STYLE_OF_ROLE[role]).render(text)

    def wrap(self, lead: str, text: str, role: str = "bold", indent: int | None = None) -> list[str]:
        """Returns the lines of a paragraph. `lead` is kbuild's own and is painted; `text` may be anyone's."""
        if self.width is None:
            return [self.paint(lead, role) + safe(text)]
        if indent is None:
            indent = min(len(lead), 5)
        lines = textwrap.wrap(
            safe(text), self.width, initial_indent=lead, subsequent_indent=" " * indent, break_on_hyphens=False
        )
        first_line = lines[0][len(lead) :] if lines else ""
        return [self.paint(lead, role) + first_line, *map(safe, lines[1:])]

    def table(self, rows: Sequence[Sequence[str]], right: frozenset[int] = frozenset()) -> list[str]:
        """Returns the lines of a table. The first row is the heading, and the columns in `right` are aligned right."""
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        def cell(text: str) -> Text:
            # rich would drop a blank at the end of a cell that is aligned right.
            return Text(re.sub(" $", _KEPT_BLANK, safe(text)))

        heading, *body = rows
        table = Table(box=None, pad_edge=False)
        for index, title in enumerate(heading):
            table.add_column(cell(title), justify="right" if index in right else "left", overflow="fold")
        for row in body:
            table.add_row(*map(cell, row))
        console = Console(width=self.width or _UNLIMITED_WIDTH, color_system=None)
        drawn = console.render_lines(table, pad=False)
        lines = [safe("".join(segment.text for segment in line).replace(_KEPT_BLANK, " ").rstrip()) for line in drawn]
        return [self.paint(lines[0], "bold"), *lines[1:]]
