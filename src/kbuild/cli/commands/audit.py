"""Defines `kbuild audit`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import click

from kbuild.cli import options, output
from kbuild.cli.render import machine
from kbuild.cli.render.style import Style
from kbuild.cuda import drivers, gpus
from kbuild.errors import DriverError, KbuildError
from kbuild.nvcc.toolkits import driver as this_machine
from kbuild.project import config
from kbuild.system import files

_HERE = "here"


def _gpus_and_driver(names: Sequence[str], driver: int | None) -> tuple[list[int], int | None]:
    """Returns the compute capabilities and the driver to judge by. A bare `--gpu` means this machine's."""
    capabilities = [gpus.capability(name) for name in names if name != _HERE]
    if _HERE in names:
        installed = this_machine.probe()
        if not installed or not installed.gpus:
            raise DriverError("this machine has no NVIDIA GPU or driver; name the GPU, as in --gpu H100")
        capabilities += (gpu.capability for gpu in installed.gpus)
        driver = driver or drivers.first_for_release(installed.release)
    return list(dict.fromkeys(capabilities)), driver


@click.command("audit")
@click.argument("paths", nargs=-1, type=click.Path(), metavar="PATH...")
@click.option(
    "--gpu",
    "names",
    multiple=True,
    is_flag=False,
    flag_value=_HERE,
    metavar="[NAME]",
    help="Exit 1 unless it all runs on this GPU. With no name, this machine's GPUs and driver. Repeatable.",
)
@options.driver
@click.option("--accept", multiple=True, metavar="GLOB", help="A file or a kernel that is meant for other GPUs.")
@click.option("--write-accept", is_flag=True, help="Accept, in pyproject.toml, the kernels that do not run today.")
@click.option("--against", multiple=True, type=click.Path(), metavar="OLD", help="An earlier build. Repeatable.")
@click.option("--strict", is_flag=True, help="With --against, exit 1 on a regression.")
@click.option(
    "--kernels", "with_kernels", is_flag=True, help="Show the largest kernels; in JSON, each one's resources."
)
@options.output_format("text", "json", "markdown")
@options.verbose
def command(
    paths: tuple[str, ...],
    names: tuple[str, ...],
    driver: int | None,
    accept: tuple[str, ...],
    write_accept: bool,
    against: tuple[str, ...],
    strict: bool,
    with_kernels: bool,
    output_format: str,
    verbose: bool,
) -> None:
    """Say on which GPUs and drivers built binaries run, or what got worse since an earlier build.

    PATH is a wheel, a folder, a library, an object, a fatbin, a cubin or PTX. No toolkit and no GPU are needed.

    \b
    Examples:
      kbuild audit dist/*.whl
      kbuild audit dist/*.whl --gpu H100 --gpu B300 --driver 570
      kbuild audit out --against old-out --strict
    """
    # In `--gpu dist/k.whl`, the value is the path.
    if names and os.path.exists(names[-1]) and (not paths or os.path.isfile(names[-1])):
        paths = (names[-1], *paths)
        names = (*names[:-1], _HERE)
    if not paths:
        raise click.UsageError("name a wheel, a folder or a binary")
    if strict and not against:
        raise click.UsageError("--strict needs --against")
    try:
        from kbuild.audit import acceptance, result
        from kbuild.cli.render import audit_fields, audits
    except ModuleNotFoundError as error:
        packages = "cpp-demangle lz4 pyelftools tomlkit zstandard"
        raise KbuildError(
            f"audit needs {error.name}; install kbuild's extra `audit`, or run `pip install {packages}`"
        ) from None
    settings = config.load()
    capabilities, driver = _gpus_and_driver(names, driver)
    accepted = acceptance.Accepted.from_config([*accept, *settings.audit.get("accept", ())])
    question = result.AuditRequest(
        paths, against, capabilities, driver, accepted, settings.audit.get("max-growth", {}), with_kernels
    )
    if write_accept:
        today = result.audit(result.AuditRequest(paths, gpus=capabilities, accepted=accepted._replace(counts={})))
        path = os.path.join(settings.root, "pyproject.toml")
        acceptance.write(path, *today.counts_to_accept())
        output.log(f"wrote {files.display_path(path)}")
        question = question._replace(
            accepted=acceptance.Accepted.from_config([*accept, *config.load().audit["accept"]])
        )
    audit = result.audit(question)
    if output_format == "json":
        output.show(machine.dumps(audit_fields.fields(audit)))
    elif output_format == "markdown":
        output.show(audits.markdown(audit, verbose))
    else:
        output.show(audits.text(audit, Style.of_stdout(), verbose))
    if audit.failures or (strict and audit.comparison and audit.comparison.regressions):
        sys.exit(1)
    if audit.unreadable:
        raise KbuildError(f"{audit.unreadable[0]}; build or download it again")
