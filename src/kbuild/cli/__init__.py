"""The command line: one module for each command, imported only when it is run."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from kbuild.checking.reading.progress import watcher
from kbuild.cli import output, progress
from kbuild.errors import KbuildError
from kbuild.system import debug, tally
from kbuild.version import VERSION

COMMANDS = (
    "check",
    "explain",
    "scan",
    "verify",
    "compile",
    "audit",
    "matrix",
    "select",
    "init",
    "doctor",
    "toolchain",
    "cache",
)


@contextlib.contextmanager
def _trimming(ctx: click.Context) -> Iterator[None]:
    """Keeps the cache to its limit after a command that wrote to it."""
    try:
        yield
    finally:
        # `compile` has done so, and spared the results that it points to.
        if tally.has_grown() and ctx.invoked_subcommand != "compile":
            from kbuild.cache.store import keep_to_the_limit
            from kbuild.project import config

            with contextlib.suppress(KbuildError, OSError):
                keep_to_the_limit(config.load().cache.get("max-size"))


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"kbuild.cli.commands.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """The one place where errors become messages and exit codes."""
        debug.log(f"kbuild {VERSION} in {os.getcwd()}: {sys.argv[1:]}")
        watcher.set(progress.of_analysis)
        # Most of what a command makes lives until it ends, so collecting, and above all at exit, is wasted.
        gc.set_threshold(200_000, 20, 20)
        atexit.register(gc.freeze)
        try:
            with _trimming(ctx):
                return super().invoke(ctx)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except KeyboardInterrupt:
            output.log("interrupted")
            ctx.exit(130)
        except MemoryError:
            output.failure("there is not enough memory", as_json=ctx.meta.get("format") == "json")
            ctx.exit(2)
        except (KbuildError, OSError) as error:
            place = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
            message = place + ((isinstance(error, OSError) and error.strerror) or str(error))
            output.failure(message, as_json=ctx.meta.get("format") == "json")
            ctx.exit(2)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="kbuild")
def main() -> None:
    """Check which CUDA releases your kernels build on, prove it, and compile them.

    \b
    Examples:
      kbuild check                         every manifest below this folder; needs no toolkit
      kbuild explain build.json#walk       why one entry needs the release it does
      kbuild verify --install              ask the real compilers
      kbuild compile --arch sm_100a        build and cache the cubins
      kbuild audit dist/*.whl              on which GPUs and drivers a build runs

    Exit status: 0 if there are no errors, 1 for error findings or failed compiles, 2 if kbuild could not do the job.
    """
