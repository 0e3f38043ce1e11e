"""`kbuild-nvcc`: does what nvcc does, through the cache. It starts for every source, so a hit imports little."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import NoReturn

from kbuild.cache import stats
from kbuild.cache.store import keep_to_the_limit
from kbuild.launcher import known_command
from kbuild.launcher.call import Bypass, Call, of_process
from kbuild.system import debug
from kbuild.system.folders import cache_dir

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _Signalled(KeyboardInterrupt):
    pass


def _interrupt(number: int, _frame: object) -> None:
    for one in _ENDING:
        signal.signal(one, signal.SIG_IGN)
    raise _Signalled(number)


def _leave_to_nvcc(call: Call) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(call.nvcc, [call.nvcc, *call.arguments], call.environment)
    except OSError as error:
        print(f"kbuild-nvcc: {call.nvcc} cannot be run: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _build(call: Call) -> None:
    if not os.access(call.environment.get("TMPDIR") or "/tmp", os.W_OK | os.X_OK):
        raise Bypass("the temporary folder cannot be written")
    if not known_command.deliver(call):
        from kbuild.launcher import compiling

        compiling.deliver(call)


def main() -> None:
    if (call := of_process()) is None:
        print(
            "kbuild-nvcc: no nvcc was found; name it first, set CUDA_HOME, or run `kbuild toolchain install X.Y`",
            file=sys.stderr,
        )
        sys.exit(127)
    debug.log(f"kbuild-nvcc in {call.cwd}: {[call.nvcc, *call.arguments]}")
    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        _build(call)
        keep_to_the_limit()
    except _Signalled as signalled:
        signal.signal(number := signalled.args[0], signal.SIG_DFL)
        os.kill(os.getpid(), number)
    except Exception as error:
        # Whatever went wrong, the build gets nvcc's own result.
        debug.log(f"left to nvcc: {error!r}")
        with contextlib.suppress(Exception):
            reason = str(error) if isinstance(error, Bypass) else f"kbuild met a {type(error).__name__}"
            stats.add(cache_dir(), stats.Counts(not_cached={reason: 1}))
            keep_to_the_limit()
        _leave_to_nvcc(call)
    # All is written and flushed, and tidying up the interpreter would add a tenth to a hit.
    os._exit(0)
