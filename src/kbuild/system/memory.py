"""Shares one memory budget among all of a user's compiles on a machine.

Each step that runs or waits has a locked file in one folder, so a process that dies holds no share. Steps start in the
order of their commands, each when its claim fits, and one can always run. A step that outgrows its claim raises it,
and kills the youngest step if the claims then do not fit. Whoever is killed, by this or by the kernel, tries again.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kbuild.system import debug, limits, locks, procfs
from kbuild.system.processes import CancelledError, Finished

_WAITING = ".waiting"
_RUNNING = ".running"
_COMMAND = ".command"
_POLL_SECONDS = 0.03
_SAMPLE_SECONDS = 0.05
_RECORD_BYTES = 256
# A step that outgrows its claim takes this much more than it has, and claims may then pass the budget by a little.
_GROWTH = 1.15
_TOLERANCE = 1.08
_ATTEMPTS = 6
# About what a light compile takes, together with the launcher that runs it.
_BYTES_FOR_A_COMMAND = 400 << 20
# A process that uses kbuild as a library is counted only for about what kbuild adds to it.
_MOST_FOR_AN_OWNER = 150 << 20
# A compiler driver does not end by a signal when its subprogram does. These words only cause another attempt.
_SUBPROGRAM_KILLED = re.compile(rb"Killed signal terminated program|unable to execute command: Killed|signal 9\b")

# It frees what can be spared until that takes at most so many bytes, and returns how many it still takes.
Reclaim = Callable[[int], int]


class _Record(NamedTuple):
    owner: int
    claim: int
    resident: int = 0
    pids: tuple[int, ...] = ()


def _folder() -> Path:
    """Returns the folder of the shares. It does not follow TMPDIR, which differs between one user's builds."""
    return procfs.private_folder("/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp", "steps")


def _read_if_alive(path: Path) -> _Record | None:
    """Returns another step's record. It removes the file if the step's owner has died."""
    with contextlib.suppress(OSError, ValueError, TypeError), open(path, "rb") as stream:
        if locks.is_held(stream):
            return _Record(*json.loads(stream.read()))
        path.unlink()
    return None


def running_steps() -> int:
    """Counts the steps that this user is running."""
    with contextlib.suppress(OSError):
        return sum(_read_if_alive(path) is not None for path in _folder().glob(f"*{_RUNNING}"))
    return 0


class Share:
    """Holds one step's claim on the budget."""

    def __init__(self, folder: Path, ticket: int, claim: int, reclaim: Reclaim) -> None:
        self._folder = folder
        self._reclaim = reclaim
        self._record = _Record(os.getpid(), claim)
        self._path = folder / f"{ticket:020}-{time.time_ns()}-{os.urandom(4).hex()}.new"
        self._stream: BinaryIO | None = None
        self._pids: list[int] = []
        self.peak = 0

    def watch(self, pid: int) -> None:
        """Counts a process and its descendants as the step's."""
        self._pids.append(pid)

    def _publish(self, **changes: object) -> None:
        self._record = self._record._replace(**changes)  # type: ignore[arg-type]
        assert self._stream
        os.pwrite(self._stream.fileno(), json.dumps(self._record).encode().ljust(_RECORD_BYTES), 0)

    def _become(self, suffix: str) -> None:
        self._path = self._path.rename(self._path.with_suffix(suffix))

    def enter(self, stack: contextlib.ExitStack, queue: str = _WAITING) -> None:
        """Joins the queue until the stack is closed."""
        self._stream = stack.enter_context(self._path.open("xb"))
        stack.callback(lambda: self._path.unlink(missing_ok=True))
        locks.take(self._stream)
        self._publish()
        self._become(queue)

    def _names(self, suffix: str) -> list[str]:
        return sorted(name for name in os.listdir(self._folder) if name.endswith(suffix))

    def _records(self, suffix: str) -> dict[str, _Record]:
        records = {name: _read_if_alive(self._folder / name) for name in self._names(suffix)}
        return {name: record for name, record in records.items() if record}

    def _older_names(self, suffix: str) -> list[str]:
        return [name for name in self._names(suffix) if name < self._path.name]

    def _is_active(self, name: str) -> bool:
        """Tells whether a share's owner is alive and not stopped."""
        record = _read_if_alive(self._folder / name)
        return record is not None and not procfs.is_stopped(record.owner)

    def _steps_ahead(self) -> int:
        """Returns about how many steps wait before this one. Those of a stopped or dead process do not count."""
        ahead = self._older_names(_WAITING)
        while ahead and not self._is_active(ahead[-1]):
            ahead.pop()
        return len(ahead)

    def _room(self, running: dict[str, _Record], extra_claim: int = 0) -> int:
        """Returns the bytes for the steps' claims, once what can be spared has given way to them."""
        records = (*running.values(), *self._records(_WAITING).values(), *self._records(_COMMAND).values())
        owners = {record.owner for record in records}
        budget = limits.memory_budget() - sum(min(procfs.private_bytes(pid), _MOST_FOR_AN_OWNER) for pid in owners)
        claims = sum(record.claim for record in running.values()) + extra_claim
        # Other programs may have taken some of the budget.
        obtainable = limits.free_memory() + sum(record.resident for record in running.values())
        if claims > obtainable:
            self._reclaim(0)
        return min(budget - self._reclaim(max(budget - claims, 0)), obtainable)

    def _try_to_start(self) -> bool:
        with locks.briefly_locked(self._folder):
            running = self._records(_RUNNING)
            # A stopped owner's step has usually ended.
            running = {name: record for name, record in running.items() if not procfs.is_stopped(record.owner)}
            claims = sum(record.claim for record in running.values())
            room = self._room(running, self._record.claim)
            if running and claims + self._record.claim > room:
                return False
            self._become(_RUNNING)
        return True

    def wait(self, is_cancelled: Callable[[], bool]) -> None:
        """Returns when the step may start."""
        while (ahead := self._steps_ahead()) or not self._try_to_start():
            if is_cancelled():
                raise CancelledError
            time.sleep(_POLL_SECONDS * (1 + min(ahead, 10)))

    def wait_for_older_commands(self, most: int) -> None:
        """Returns when fewer than `most` older commands are under way. Those of a stopped process do not count."""
        while True:
            older = self._older_names(_COMMAND)
            active = filter(self._is_active, older)
            if len(list(itertools.islice(active, most))) < most:
                return
            time.sleep(_POLL_SECONDS * (1 + min(len(older) - most, 30)))

    def _raise_claim(self, resident: int) -> None:
        with locks.briefly_locked(self._folder):
            self._publish(claim=int(resident * _GROWTH))
            running = self._records(_RUNNING)
            room = self._room(running) * _TOLERANCE
            while len(running) > 1 and sum(record.claim for record in running.values()) > room:
                _, youngest = running.popitem()
                for pid in procfs.with_descendants(youngest.pids):
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)

    def sample(self) -> None:
        resident = sum(map(procfs.resident_bytes, procfs.with_descendants(self._pids)))
        self.peak = max(self.peak, resident)
        self._publish(resident=resident, pids=tuple(self._pids))
        if resident > self._record.claim:
            self._raise_claim(resident)


@contextlib.contextmanager
def room_for_a_command() -> Iterator[None]:
    """Holds a launcher back, while it is still small, until the budget has room for one more.

    A launcher grows as it works. Under `make -j`, those that wait for their next step would fill the budget.
    """
    most = max(limits.memory_budget() // _BYTES_FOR_A_COMMAND, 2)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            share = Share(_folder(), time.time_ns(), 0, lambda _: 0)
            share.enter(stack, _COMMAND)
            share.wait_for_older_commands(most)
        yield


@contextlib.contextmanager
def _sampling(share: Share) -> Iterator[None]:
    is_done = threading.Event()

    def sample() -> None:
        while not is_done.wait(_SAMPLE_SECONDS):
            with contextlib.suppress(OSError):
                share.sample()

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def was_killed(finished: Finished) -> bool:
    """Tells whether a process seems to have been killed, as the kernel kills one for want of memory."""
    if finished.hit_timeout or finished.status == 0:
        return False
    return finished.status in (-signal.SIGKILL, 128 + signal.SIGKILL) or bool(
        _SUBPROGRAM_KILLED.search(finished.stderr)
    )


def run_within_budget(
    attempt: Callable[[Callable[[int], None]], Finished],
    expected_bytes: int,
    is_cancelled: Callable[[], bool],
    *,
    ticket: int = 0,
    reclaim: Reclaim = lambda _: 0,
) -> Finished:
    """Runs a step when it fits, and again with more room if it is killed.

    `attempt` runs the step, and calls its argument with the id of each process that it starts. A lower `ticket` goes
    first; the default is the time in nanoseconds.
    """
    ticket = ticket or time.time_ns()
    budget = limits.memory_budget()
    claim = expected_bytes
    for attempts_left in reversed(range(_ATTEMPTS)):
        with contextlib.ExitStack() as stack:
            try:
                share = Share(_folder(), ticket, claim, reclaim)
                share.enter(stack)
                share.wait(is_cancelled)
            except OSError as error:
                debug.log(f"memory is not budgeted: {error}")
                return attempt(lambda _: None)
            stack.enter_context(_sampling(share))
            finished = attempt(share.watch)
        if not was_killed(finished) or is_cancelled():
            return finished._replace(peak_bytes=max(finished.peak_bytes, share.peak))
        debug.log(f"a step was killed with {share.peak >> 20} MiB")
        # The last attempts have the whole budget, and so run alone.
        claim = max(claim, int(share.peak * 1.5)) if attempts_left > 2 else budget
    message = b"\nerror: the compiler was killed each time, perhaps for want of memory"
    return finished._replace(status=-signal.SIGKILL, stderr=finished.stderr + message)
