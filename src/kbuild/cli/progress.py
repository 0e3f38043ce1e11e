"""Shows on stderr what slow work is running, and how long is left."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from kbuild.cli import output
from kbuild.cli.render.style import duration, safe
from kbuild.system.progress import Tracker

_SECONDS_BEFORE_DRAWING = 1.5
_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BETWEEN_LOG_LINES = 10.0
_NAMES_SHOWN = 3
_STDERR = 2


class _Display(Tracker):
    """Draws a bar on a terminal, and writes a line now and then anywhere else."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._running: list[str] = []
        self._started_at = time.monotonic()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, name: str) -> None:
        with self._lock:
            self._running.append(name)
            self._ensure_thread()

    def finish(self, name: str) -> None:
        with self._lock:
            self._done += 1
            if name in self._running:
                self._running.remove(name)
            self._ensure_thread()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()

    def _ensure_thread(self) -> None:
        """Starts drawing at the first report and no sooner, since workers can be forked only from a lone thread."""
        if self._thread is None:
            is_terminal = os.isatty(_STDERR) and os.environ.get("TERM") != "dumb"
            self._thread = threading.Thread(target=self._draw if is_terminal else self._log, daemon=True)
            self._thread.start()

    def _status(self) -> str:
        with self._lock:
            done = self._done
            running = list(self._running)
        status = f"{done:,} of {self._total:,} done"
        if 0 < done < self._total:
            seconds_per_task = (time.monotonic() - self._started_at) / done
            status += f", about {duration(max(round(seconds_per_task * (self._total - done)), 1))} left"
        if running:
            status += f"; running {', '.join(running[:_NAMES_SHOWN])}"
        if len(running) > _NAMES_SHOWN:
            status += f" and {len(running) - _NAMES_SHOWN} more"
        return safe(status)

    def _log(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_LOG_LINES):
            output.log(f"{self._title}: {self._status()}")

    def _draw(self) -> None:
        if self._closed.wait(_SECONDS_BEFORE_DRAWING):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        status_column = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        bar = Progress(
            TextColumn(self._title, markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False, table_column=status_column),
            console=Console(stderr=True, highlight=False),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            expand=True,
        )
        task = bar.add_task(self._status(), total=self._total, completed=self._done)
        with bar:
            while not self._closed.wait(_SECONDS_BETWEEN_FRAMES):
                bar.update(task, description=self._status(), completed=self._done, refresh=True)


@contextlib.contextmanager
def display(title: str, total: int) -> Iterator[Tracker]:
    """Shows the progress of `total` tasks for as long as the context lasts. Quick work shows nothing."""
    with contextlib.closing(_Display(title, total)) as tracker:
        yield tracker
