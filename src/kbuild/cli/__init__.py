"""Defines the command line. Each command has a module, which is imported only when it is run."""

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

from kbuild.cli import output, progress
from kbuild.errors import KbuildError, did_you_mean
from kbuild.system import debug, tally
from kbuild.system.progress import watcher
from kbuild.version import VERSION

_SECTIONS = {
    "Read sources (needs no toolkit)": ("check", "explain", "scan", "matrix", "select"),
    "Run the compilers": ("verify", "compile", "profile"),
    "Read binaries": ("audit",),
    "Set up": ("init", "doctor", "toolchain", "cache"),
}
COMMANDS = tuple(name for names in _SECTIONS.values() for name in names)


@contextlib.contextmanager
def _trim_cache_afterwards(ctx: click.Context) -> Iterator[None]:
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


def _load_command(name: str) -> click.Command:
    command: click.Command = importlib.import_module(f"kbuild.cli.commands.{name}").command
    return command


def _message_of(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    if not isinstance(error, OSError):
        return str(error)
    cause = error.strerror or str(error)
    return f"{error.filename}: {cause}" if error.filename else cause


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load_command(cmd_name) if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Suggests the nearest commands for a mistyped one."""
        suggestion = "" if args[0] in COMMANDS else did_you_mean(args[0], COMMANDS)
        if suggestion and not ctx.resilient_parsing:
            ctx.fail(f"there is no command {args[0]!r}{suggestion}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Lists the commands in sections."""
        name_width = max(map(len, COMMANDS))
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(name_width), _load_command(name).get_short_help_str(limit=200)) for name in names]
                )

    def invoke(self, ctx: click.Context) -> Any:
        """Runs the command. This is the one place where errors become messages and exit codes."""
        debug.log(f"kbuild {VERSION} in {os.getcwd()}: {sys.argv[1:]}")
        watcher.set(progress.display)
        # Most of what a command makes lives until it ends, so collecting, and above all at exit, is wasted.
        gc.set_threshold(200_000, 20, 20)
        atexit.register(gc.freeze)
        try:
            with _trim_cache_afterwards(ctx):
                return super().invoke(ctx)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except KeyboardInterrupt:
            output.log("interrupted")
            ctx.exit(130)
        except (KbuildError, MemoryError, OSError) as error:
            output.failure(_message_of(error), as_json=ctx.meta.get("format") == "json")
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

    \b
    To cache an existing build, put the launcher kbuild-nvcc in front of nvcc:
      cmake -DCMAKE_CUDA_COMPILER_LAUNCHER=kbuild-nvcc ...

    Exit status: 0 if there are no errors, 1 for error findings or failed compiles, 2 if kbuild could not do the job.
    """
