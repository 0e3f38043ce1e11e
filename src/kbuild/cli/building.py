"""Defines the options of the commands that run compilers."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Sequence
from typing import Any

import click

from kbuild.checking import causes
from kbuild.cli import options, output
from kbuild.compiling.options import DEFAULT_TIMEOUT, Options
from kbuild.compiling.shard import select_shard
from kbuild.project.config import Config
from kbuild.project.manifest.model import Entry


def _shard(_context: click.Context, _parameter: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", value)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("write I/N with I from 1 to N, as in 2/8")
    return int(match[1]), int(match[2])


def common(function: options.F) -> options.F:
    """Adds the options that `compile` and `verify` share."""
    for option in (
        click.option("--shard", metavar="I/N", callback=_shard, help="Do only this part of N even parts."),
        click.option("--cluster", metavar="ADDRESS", help="Compile on this Dask scheduler's workers."),
        click.option(
            "--timeout",
            type=click.FloatRange(0, 1e6, min_open=True),
            default=DEFAULT_TIMEOUT,
            metavar="SECONDS",
            help="Stop a compiler that runs longer.",
        ),
        click.option(
            "-j",
            "--jobs",
            type=click.IntRange(1),
            metavar="N",
            help="Compilers at a time. Default: one for each core.",
        ),
        click.option("--nvcc", metavar="PATH", help="Use this compiler."),
    ):
        function = option(function)
    return function


def sharded(entries: Sequence[Entry], shard: tuple[int, int] | None) -> Sequence[Entry]:
    return select_shard(entries, *shard) if shard else entries


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt


def prepare(
    config: Config, jobs: int | None = None, timeout: float = DEFAULT_TIMEOUT, cluster: str | None = None
) -> Options:
    """Returns the options of a build, and makes a request to stop act like Ctrl-C."""
    # Compilers run in process groups of their own, so it falls to kbuild to end them.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):
                signal.signal(number, _interrupt)
    return Options(config, jobs, timeout, cluster, log=output.log, warn=output.warn, cause_of=causes.explain_failure)
