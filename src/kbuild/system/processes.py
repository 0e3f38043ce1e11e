"""Starts compilers, and makes sure that none outlives its timeout, an interrupt, or kbuild itself."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.system import debug

_QUICK_COMMAND_TIMEOUT = 60.0


class CancelledError(Exception):
    """A process was not started, because the run has been cancelled."""


class Finished(NamedTuple):
    """Holds the exit status and the output of a process that has ended."""

    status: int  # negative for a signal
    stdout: bytes = b""
    stderr: bytes = b""
    seconds: float = 0.0  # CPU time, including that of its children
    hit_timeout: bool = False  # it was stopped at the timeout
    peak_bytes: int = 0  # the most memory that it and its children had resident, if that was watched
    seconds_spared: float = 0.0  # the part of `seconds` that another process spent for it, and for others

    @property
    def is_silent(self) -> bool:
        return not (self.stdout or self.stderr)

    @property
    def log(self) -> str:
        return (self.stderr + self.stdout).decode(errors="replace")


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kills the process's whole group, because nvcc starts a tree of programs."""
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def _collect(process: subprocess.Popen[bytes]) -> Finished:
    """Reads the process's output and waits for its end. Unlike `communicate`, it reports the CPU time."""
    buffers = {stream.fileno(): bytearray() for stream in (process.stdout, process.stderr) if stream}
    with selectors.DefaultSelector() as selector:
        for descriptor in buffers:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                chunk = os.read(key.fd, 1 << 16)
                buffers[key.fd] += chunk
                if not chunk:
                    selector.unregister(key.fd)
    stdout, stderr = map(bytes, buffers.values())
    # There is nothing to wait for in a program that ignores SIGCHLD.
    with contextlib.suppress(ChildProcessError):
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        return Finished(process.returncode, stdout, stderr, usage.ru_utime + usage.ru_stime)
    return Finished(process.wait(), stdout, stderr)


class _Reaper:
    """Kills the process groups that are still running when kbuild dies.

    It is a shell that reads "+ GROUP" and "- GROUP" lines from a pipe, and kills the listed groups when the pipe
    closes.
    """

    _SCRIPT = """
        while read -r sign group; do
            case $sign in
                +) groups="$groups $group" ;;
                *) kept=; for id in $groups; do [ "$id" = "$group" ] || kept="$kept $id"; done; groups=$kept ;;
            esac
        done
        for id in $groups; do kill -s KILL -- "-$id"; done"""

    def __init__(self) -> None:
        self._shell: subprocess.Popen[bytes] | None = None

    def open(self) -> None:
        with contextlib.suppress(OSError):
            if self._shell is None:
                options: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": os.sep}
                self._shell = subprocess.Popen(
                    ["/bin/sh", "-c", self._SCRIPT], bufsize=0, stdin=subprocess.PIPE, start_new_session=True, **options
                )

    def tell(self, sign: str, group: int) -> None:
        """Adds a group to the shell's list if `sign` is "+", and removes it if `sign` is "-"."""
        with contextlib.suppress(OSError, ValueError):
            if self._shell and self._shell.stdin:
                self._shell.stdin.write(f"{sign} {group}\n".encode())

    def close(self) -> None:
        if shell := self._shell:
            self._shell = None
            # A forked child may hold the pipe open, so the shell is killed. Every group has already been ended.
            shell.kill()
            shell.communicate()


class Processes:
    """Runs processes under one timeout in seconds, and keeps track of them so that all can be cancelled."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.cancelled = False
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._reaper = _Reaper()

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Starts a process in a group of its own. The caller must pass it to `finish`."""
        with self._lock:
            if self.cancelled:
                raise CancelledError
            # The reaper starts first. Otherwise, killing kbuild while it starts would leave the compiler running.
            self._reaper.open()
            process = subprocess.Popen(command, start_new_session=True, **options)
            self._running.add(process)
            self._reaper.tell("+", process.pid)
        return process

    def finish(self, process: subprocess.Popen[bytes]) -> None:
        """Kills the process if it still runs, closes its pipes and waits for it."""
        _kill_group(process)
        with self._lock:
            self._running.discard(process)
            self._reaper.tell("-", process.pid)
        with contextlib.suppress(OSError), process:
            pass

    def close(self) -> None:
        with self._lock:
            for process in self._running:
                _kill_group(process)
            self._reaper.close()

    @contextlib.contextmanager
    def deadline(self, process: subprocess.Popen[bytes]) -> Iterator[threading.Event]:
        """Kills the process if the block outlasts the timeout. Yields an event that is set if that happens."""
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            _kill_group(process)

        timer = threading.Timer(self.timeout, expire)
        timer.daemon = True
        timer.start()
        try:
            yield expired
        finally:
            timer.cancel()

    def timeout_message(self) -> str:
        """Returns the error message for a process that was stopped at the timeout."""
        return f"error: the compiler was stopped after {self.timeout:g} s; --timeout allows more"

    def run(
        self,
        command: Sequence[str],
        cwd: str,
        environment: Mapping[str, str],
        on_start: Callable[[int], None] | None = None,
    ) -> Finished:
        """Runs a command to its end. A failure to start, a timeout or a signal gives a negative status.

        `on_start` hears the process's id.
        """
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        try:
            process = self.start(command, cwd=cwd, env=environment, **streams)
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            return Finished(-1, stderr=os.fsencode(f"error: {command[0]} could not be started: {reason}"))
        try:
            if on_start:
                on_start(process.pid)
            with self.deadline(process) as expired:
                finished = _collect(process)
        finally:
            self.finish(process)
        debug.log(f"status {finished.status} after {finished.seconds:.2f} s: {list(command)}")
        if expired.is_set():
            return finished._replace(
                status=-1, stderr=finished.stderr + self.timeout_message().encode(), hit_timeout=True
            )
        if finished.status < 0:
            message = f"error: {os.path.basename(command[0])} was ended by signal {-finished.status}"
            return finished._replace(stderr=finished.stderr + os.fsencode(message))
        return finished

    def cancel(self) -> None:
        """Kills the running processes, and makes `start` raise CancelledError from then on."""
        with self._lock:
            self.cancelled = True
            for process in list(self._running):
                _kill_group(process)


def run_quick_command(
    command: Sequence[str], cwd: str = os.curdir, environment: Mapping[str, str] | None = None
) -> Finished:
    """Runs a quick command, such as a dry run or `--version`, with its messages in English."""
    if environment is None:
        environment = os.environ
    with contextlib.closing(Processes(_QUICK_COMMAND_TIMEOUT)) as processes:
        return processes.run(command, cwd, {**environment, "LC_ALL": "C"})
