"""Implements `kbuild-nvcc`, which does what nvcc does, through the cache.

The launcher starts once for every source, so a cache hit imports as few modules as it can.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from typing import NoReturn

from kbuild.cache import stats
from kbuild.cache.store import keep_to_the_limit
from kbuild.launcher import known_command
from kbuild.launcher.call import Bypass, Call, parse_call
from kbuild.system import debug
from kbuild.system.folders import cache_dir

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _SignalReceived(KeyboardInterrupt):
    """A signal asked the launcher to end. The argument is the signal's number."""


def _interrupt(number: int, _frame: object) -> None:
    """Turns a signal into an exception, and ignores further signals so that the cleanup can finish."""
    for ending_signal in _ENDING_SIGNALS:
        signal.signal(ending_signal, signal.SIG_IGN)
    raise _SignalReceived(number)


def _exec_nvcc(call: Call) -> NoReturn:
    """Replaces this process with nvcc, or exits with the shell's status for a program that cannot be run."""
    # Python ignores these signals, and nvcc would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(call.nvcc, [call.nvcc, *call.arguments], call.environment)
    except OSError as error:
        print(f"kbuild-nvcc: {call.nvcc} cannot be run: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _build_through_cache(call: Call) -> int:
    """Writes the command's outputs, compiling them first on a miss, and returns its status. Raises Bypass."""
    if not os.access(call.environment.get("TMPDIR") or "/tmp", os.W_OK | os.X_OK):
        raise Bypass("the temporary folder cannot be written")
    if known_command.deliver(call):
        return 0
    from kbuild.system import memory

    with memory.room_for_a_command():
        from kbuild.launcher import compiling

        return compiling.deliver(call)


def main() -> None:
    gc.disable()  # the process is short-lived, and collecting would add a tenth to its own time
    if (call := parse_call()) is None:
        print(
            "kbuild-nvcc: no nvcc was found; name it first, set CUDA_HOME, or run `kbuild toolchain install X.Y`",
            file=sys.stderr,
        )
        sys.exit(127)
    debug.log(f"kbuild-nvcc in {call.cwd}: {[call.nvcc, *call.arguments]}")
    for number in _ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        status = _build_through_cache(call)
        keep_to_the_limit()
    except _SignalReceived as received:
        number = received.args[0]
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        raise
    except Exception as error:
        # Whatever went wrong, the build gets nvcc's own result.
        debug.log(f"left to nvcc: {error!r}")
        with contextlib.suppress(Exception):
            reason = str(error) if isinstance(error, Bypass) else f"kbuild met a {type(error).__name__}"
            stats.add(cache_dir(), stats.Counts(not_cached={reason: 1}, seconds_saved=-sum(os.times()[:4])))
            keep_to_the_limit()
        _exec_nvcc(call)
    # Everything is written and flushed, and shutting the interpreter down would add a tenth to the time of a hit.
    os._exit(status)
