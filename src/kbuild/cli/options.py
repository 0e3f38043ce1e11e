"""Defines the options that several commands share."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import click

from kbuild.cuda import drivers, releases, targets
from kbuild.cuda.releases import Release
from kbuild.project.manifest import build_folder

F = TypeVar("F", bound=Callable[..., Any])


class ReleaseType(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "X.Y"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Release:
        release = value if isinstance(value, Release) else releases.parse(value)
        if release is None:
            self.fail(f"{value!r} is not a CUDA release; write one such as 12.9", param, ctx)
        if not releases.exists(release):
            self.fail(f"there is no CUDA {release}; the next is {releases.nearest_known(release)}", param, ctx)
        return release


RELEASE = ReleaseType()


def _complete_target(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return [name for name in targets.known() if name.startswith(typed)]


def _note_format(context: click.Context, _parameter: click.Parameter, value: str) -> str:
    """Records the format, so that an error can be printed in it too."""
    context.meta["format"] = value
    return value


def output_format(*choices: str) -> Callable[[F], F]:
    kind = click.Choice(choices or ("text", "json"))
    return click.option(
        "--format", "output_format", type=kind, default="text", callback=_note_format, help="How to print the result."
    )


def budget(text: str) -> Callable[[F], F]:
    """Adds `--budget`. The command receives it as `deadline`, by `time.monotonic`."""

    def to_deadline(_context: click.Context, _parameter: click.Parameter, seconds: float | None) -> float | None:
        if seconds is not None and math.isnan(seconds):
            raise click.BadParameter("write a number of seconds")
        return None if seconds is None else time.monotonic() + seconds

    kind = click.FloatRange(0, 1e9)
    return click.option("--budget", "deadline", type=kind, metavar="SECONDS", callback=to_deadline, help=text)


def arch(text: str = "Only the entries for this target. Repeatable.", *, required: bool = False) -> Callable[[F], F]:
    return click.option(
        "--arch",
        "arches",
        multiple=True,
        required=required,
        envvar="TORCH_CUDA_ARCH_LIST" if required else None,
        metavar="SM",
        shell_complete=_complete_target,
        help=text,
    )


def _set_build_dir(_context: click.Context, _parameter: click.Parameter, folder: str | None) -> None:
    """Passes the folder on through the environment, where every manifest that is loaded looks for it."""
    if folder:
        os.environ[build_folder.VARIABLE] = folder


build_dir = click.option(
    "--build-dir",
    type=click.Path(exists=True, file_okay=False),
    expose_value=False,
    callback=_set_build_dir,
    help="Your build folder, if it is not the one that the manifest names first under `generated`.",
)
paths = click.argument("paths", nargs=-1, type=click.Path(), metavar="[PATH[#ENTRY]]...")
verbose = click.option("-v", "--verbose", is_flag=True, help="Show everything that is otherwise summarised.")
driver = click.option(
    "--driver",
    metavar="VERSION",
    callback=lambda _context, _parameter, typed: None if typed is None else drivers.parse(typed),
    help="The NVIDIA driver, such as 570.86, or the CUDA release that nvidia-smi shows.",
)
reading_jobs = click.option(
    "-j", "--jobs", type=click.IntRange(1), help="How many sources to read at once. By default, one for each core."
)
strict = click.option("--strict", is_flag=True, help="Fail on warnings too.")


def compiler_flags(function: F) -> F:
    """Adds the options that stand in for a manifest's flags."""
    for option in (
        click.option(
            "--flag", "flags", multiple=True, metavar="FLAG", help="Any other nvcc flag, as in --flag=-rdc=true."
        ),
        click.option("--depends", multiple=True, metavar="NAME", help="A dependency, such as torch or cutlass."),
        click.option("-U", "undefines", multiple=True, metavar="NAME", help="Undefine a macro."),
        click.option("-D", "defines", multiple=True, metavar="NAME[=VALUE]", help="Define a macro."),
        click.option("-I", "include_dirs", multiple=True, type=click.Path(), help="An include folder."),
    ):
        function = option(function)
    return function


def command_line(defines: tuple[str, ...], undefines: tuple[str, ...], flags: tuple[str, ...]) -> tuple[str, ...]:
    """Returns those options as nvcc's arguments."""
    return (*(f"-D{name}" for name in defines), *(f"-U{name}" for name in undefines), *flags)
