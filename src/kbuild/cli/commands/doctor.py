from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

import click

from kbuild.cache.remote import printable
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
    topic: str
    state: str
    advice: str = ""


def _compilers() -> Iterator[Fact]:
    chosen: Toolkit | None = None
    try:
        chosen, engine = choose(None, None, None)
        yield Fact("compile uses", f"{engine} from {chosen}")
    except ToolchainError as error:
        yield Fact("compile uses", "nothing", f"{error}. `kbuild check` needs no toolkit")
    for toolkit in discover.discover():
        is_new = toolkit.release > releases.known()[-1]
        yield Fact(
            "toolkit",
            f"{toolkit}: {', '.join(toolkit.tools)}",
            "it is newer than kbuild's tables; upgrade kbuild" if is_new else toolkit.mismatch,
        )
    host = discover.host_compiler()
    yield Fact("host compiler", host or "none", "" if host else "install g++ to use nvcc; NVRTC needs none")
    conda = installers.conda_program()
    yield Fact(
        "conda", conda or "none", "" if conda else "install micromamba if `kbuild toolchain install` is to get nvcc 12"
    )
    found = driver.probe()
    if found is None:
        yield Fact("driver", "none", "only running kernels needs a driver and a GPU")
        return
    is_old = bool(chosen and chosen.release.major > found.release.major)
    yield Fact(
        "driver",
        f"CUDA {found.release}",
        f"it is too old for that toolkit's cubins; update it, or use CUDA {found.release.major}" if is_old else "",
    )
    yield from (Fact("GPU", f"{gpu.name}, compute capability {gpus.spelled(gpu.capability)}") for gpu in found.gpus)
    if not found.gpus:
        yield Fact("GPU", "none", "the driver sees none; check nvidia-smi and CUDA_VISIBLE_DEVICES")


def _facts() -> Iterator[Fact]:
    yield from _compilers()
    advice = "NVRTC and the JIT need it: pip install cuda-python"
    yield Fact("cuda-python", "installed") if has_bindings() else Fact("cuda-python", "none", advice)
    for module, use, package in _FEATURES:
        is_there = importlib.util.find_spec(module) is not None
        yield (
            Fact(module, "installed") if is_there else Fact(module, "none", f"{use} needs it: pip install {package}")
        )
    chosen = config.load()
    store = cache_settings.local(chosen)
    nearest = next(folder for folder in (store.root, *store.root.parents) if folder.exists())
    advice = "" if os.access(nearest, os.W_OK) and nearest.is_dir() else "it cannot be written; set KBUILD_CACHE_DIR"
    yield Fact("cache", f"{store.root}: {usage.spelled(store.usage())}", advice)
    if url := cache_settings.remote_url(chosen):
        yield Fact(
            "remote cache",
            printable(url),
            "" if cache_settings.secret() else "it is not signed; set KBUILD_CACHE_SECRET",
        )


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
        output.show(
            style.wrap(
                f"{topic:<15}", f"{state} -> {advice}" if advice else state, "warning" if advice else "good", indent=15
            )
        )
