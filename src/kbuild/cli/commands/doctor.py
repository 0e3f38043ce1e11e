"""Defines `kbuild doctor`."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

import click

from kbuild.cache.remote import url_without_credentials
from kbuild.cli import options, output
from kbuild.cli.render import machine, usage
from kbuild.cli.render.style import Style
from kbuild.compiling import cache_settings
from kbuild.cuda import gpus, releases
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits import discover, driver, installers
from kbuild.nvcc.toolkits.choose import choose
from kbuild.nvcc.toolkits.engines import has_bindings
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.project import config

_FEATURES = (
    ("tvm_ffi", "--emit so", "apache-tvm-ffi"),
    ("obstore", "a remote cache", "obstore"),
    ("boto3", "a remote cache on S3", "boto3"),
    ("distributed", "--cluster", "'dask[distributed]'"),
)


class Fact(NamedTuple):
    """Describes one part of the machine, with advice if it needs attention."""

    topic: str
    state: str
    advice: str = ""


def _presence(topic: str, state: str | None, advice_if_absent: str) -> Fact:
    return Fact(topic, state) if state else Fact(topic, "none", advice_if_absent)


def _compilers() -> Iterator[Fact]:
    chosen: Toolkit | None = None
    try:
        chosen, engine = choose(None, None, None)
        yield Fact("compile uses", f"{engine} from {chosen}")
    except ToolchainError as error:
        yield Fact("compile uses", "nothing", f"{error}. `kbuild check` needs no toolkit")
    for toolkit in discover.discover():
        is_new = toolkit.release > releases.known()[-1]
        advice = "it is newer than kbuild's tables; upgrade kbuild" if is_new else toolkit.mismatch
        yield Fact("toolkit", f"{toolkit}: {', '.join(toolkit.tools)}", advice)
    yield _presence("host compiler", discover.host_compiler(), "install g++ to use nvcc; NVRTC needs none")
    yield _presence(
        "conda", installers.conda_program(), "install micromamba if `kbuild toolchain install` is to get nvcc 12"
    )
    yield from _driver_and_gpus(chosen)


def _driver_and_gpus(toolkit: Toolkit | None) -> Iterator[Fact]:
    installed = driver.probe()
    if installed is None:
        yield Fact("driver", "none", "only running kernels needs a driver and a GPU")
        return
    advice = ""
    if toolkit and toolkit.release.major > installed.release.major:
        advice = f"it is too old for that toolkit's cubins; update it, or use CUDA {installed.release.major}"
    yield Fact("driver", f"CUDA {installed.release}", advice)
    for gpu in installed.gpus:
        yield Fact("GPU", f"{gpu.name}, compute capability {gpus.format_capability(gpu.capability)}")
    if not installed.gpus:
        yield Fact("GPU", "none", "the driver sees none; check nvidia-smi and CUDA_VISIBLE_DEVICES")


def _packages() -> Iterator[Fact]:
    state = "installed" if has_bindings() else None
    yield _presence("cuda-python", state, "NVRTC and the JIT need it: pip install cuda-python")
    for module, use, package in _FEATURES:
        state = "installed" if importlib.util.find_spec(module) else None
        yield _presence(module, state, f"{use} needs it: pip install {package}")


def _caches() -> Iterator[Fact]:
    settings = config.load()
    store = cache_settings.local(settings)
    nearest = next(folder for folder in (store.root, *store.root.parents) if folder.exists())
    advice = "" if os.access(nearest, os.W_OK) and nearest.is_dir() else "it cannot be written; set KBUILD_CACHE_DIR"
    yield Fact("cache", f"{store.root}: {usage.describe(store.usage())}", advice)
    if url := cache_settings.remote_url(settings):
        advice = "" if cache_settings.secret() else "it is not signed; set KBUILD_CACHE_SECRET"
        yield Fact("remote cache", url_without_credentials(url), advice)


def _facts() -> Iterator[Fact]:
    yield from _compilers()
    yield from _packages()
    yield from _caches()


@click.command("doctor")
@options.output_format()
def command(output_format: str) -> None:
    """Show the toolkits, host compiler, driver, GPU and cache, and what to do about anything missing.

    \b
    Example:
      kbuild doctor
    """
    if output_format == "json":
        output.show(machine.dumps({"findings": [fact._asdict() for fact in _facts()]}))
        return
    style = Style.of_stdout()
    for topic, state, advice in _facts():
        if advice:
            output.show(style.wrap(f"{topic:<15}", f"{state} -> {advice}", "warning", indent=15))
        else:
            output.show(style.wrap(f"{topic:<15}", state, "good", indent=15))
