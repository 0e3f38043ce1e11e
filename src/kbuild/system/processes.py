"""Starts compilers, and makes sure that none outlives its timeout, an interrupt, or kbuild itself."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.system import debug

_QUESTION_TIMEOUT = 60.0


class CancelledError(Exception):
    pass


class Finished(NamedTuple):
    status: int  # negative for a signal
    stdout: bytes = b""
    stderr: bytes = b""
    seconds: float = 0.0  # of CPU time, with its children's
    is_late: bool = False  # it was stopped at the timeout

    @property
    def is_silent(self) -> bool:
        return not (self.stdout or self.stderr)

    @property
    def log(self) -> str:
        return (self.stderr + self.stdout).decode(errors="replace")


def end(process: subprocess.Popen[bytes]) -> None:
    """nvcc starts a tree of programs, so the whole group goes."""
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def _collect(process: subprocess.Popen[bytes]) -> Finished:
    """As `communicate`, which does not tell the CPU time."""
    printed = {stream.fileno(): bytearray() for stream in (process.stdout, process.stderr) if stream}
    with selectors.DefaultSelector() as selector:
        for descriptor in printed:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                printed[key.fd] += (chunk := os.read(key.fd, 1 << 16))
                if not chunk:
                    selector.unregister(key.fd)
    stdout, stderr = map(bytes, printed.values())
    # There is nothing to wait for in a program that ignores SIGCHLD.
    with contextlib.suppress(ChildProcessError):
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        return Finished(process.returncode, stdout, stderr, usage.ru_utime + usage.ru_stime)
    return Finished(process.wait(), stdout, stderr)


class _Reaper:
    """A shell that is told of each group, and ends those that are left when our end of its pipe closes."""

    _SCRIPT = """
        while read -r sign group; do
            case $sign in
                +) groups="$groups $group" ;;
                *) kept=; for one in $groups; do [ "$one" = "$group" ] || kept="$kept $one"; done; groups=$kept ;;
            esac
        done
        for one in $groups; do kill -s KILL -- "-$one"; done"""

    def __init__(self) -> None:
        self._shell: subprocess.Popen[bytes] | None = None

    def open(self) -> None:
        with contextlib.suppress(OSError):
            if self._shell is None:
                quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": os.sep}
                self._shell = subprocess.Popen(
                    ["/bin/sh", "-c", self._SCRIPT], bufsize=0, stdin=subprocess.PIPE, start_new_session=True, **quiet
                )

    def tell(self, sign: str, group: int) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._shell and self._shell.stdin:
                self._shell.stdin.write(f"{sign} {group}\n".encode())

    def close(self) -> None:
        if shell := self._shell:
            self._shell = None
            # A forked child may hold the pipe open, and every group has been seen to.
            shell.kill()
            shell.communicate()


class Processes:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.cancelled = False
        self._running: set[subprocess.Popen[bytes]] = set()
        self._guard = threading.Lock()
        self._reaper = _Reaper()

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        with self._guard:
            if self.cancelled:
                raise CancelledError
            # First, or a kill while the shell starts would leave the compiler running.
            self._reaper.open()
            process = subprocess.Popen(command, start_new_session=True, **options)
            self._running.add(process)
            self._reaper.tell("+", process.pid)
        return process

    def finish(self, process: subprocess.Popen[bytes]) -> None:
        end(process)
        with self._guard:
            self._running.discard(process)
            self._reaper.tell("-", process.pid)
        with contextlib.suppress(OSError), process:
            pass

    def close(self) -> None:
        with self._guard:
            for process in self._running:
                end(process)
            self._reaper.close()

    @contextlib.contextmanager
    def deadline(self, process: subprocess.Popen[bytes]) -> Iterator[threading.Event]:
        """Yields an event that is set if the process had to be ended."""
        late = threading.Event()

        def expire() -> None:
            late.set()
            end(process)

        timer = threading.Timer(self.timeout, expire)
        timer.daemon = True
        timer.start()
        try:
            yield late
        finally:
            timer.cancel()

    def timed_out(self) -> str:
        return f"error: the compiler was stopped after {self.timeout:g} s; --timeout allows more"

    def run(self, command: Sequence[str], cwd: str, environment: Mapping[str, str]) -> Finished:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        try:
            process = self.start(command, cwd=cwd, env=environment, **streams)
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            return Finished(-1, stderr=os.fsencode(f"error: {command[0]} could not be started: {reason}"))
        try:
            with self.deadline(process) as late:
                done = _collect(process)
        finally:
            self.finish(process)
        debug.log(f"status {done.status} after {done.seconds:.2f} s: {list(command)}")
        if late.is_set():
            return done._replace(status=-1, stderr=done.stderr + self.timed_out().encode(), is_late=True)
        if done.status < 0:
            said = f"error: {os.path.basename(command[0])} was ended by signal {-done.status}"
            return done._replace(stderr=done.stderr + os.fsencode(said))
        return done

    def cancel(self) -> None:
        with self._guard:
            self.cancelled = True
            for process in list(self._running):
                end(process)


def ask(command: Sequence[str], cwd: str = os.curdir, environment: Mapping[str, str] | None = None) -> Finished:
    """Runs a quick command, such as a dry run or `--version`, with its messages in English."""
    with contextlib.closing(Processes(_QUESTION_TIMEOUT)) as processes:
        return processes.run(command, cwd, {**(os.environ if environment is None else environment), "LC_ALL": "C"})
