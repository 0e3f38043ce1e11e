from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

import click

from kbuild import config
from kbuild.cache import settings
from kbuild.cache.remote import printable
from kbuild.cli import cache, options, output
from kbuild.compiler.choose import choose
from kbuild.compiler.nvrtc import has_bindings
from kbuild.cuda import gpus, releases
from kbuild.errors import ToolchainError
from kbuild.report import machine
from kbuild.report.style import Style
from kbuild.toolchain import discover, driver, install
from kbuild.toolchain.toolkit import Toolkit

_FEATURES = (
    ("tvm_ffi", "--emit so", "so"),
    ("obstore", "a remote cache", "remote"),
    ("distributed", "--cluster", "dask"),
)


class Finding(NamedTuple):
    topic: str
    state: str
    advice: str = ""


def _compilers() -> Iterator[Finding]:
    chosen: Toolkit | None = None
    try:
        chosen, engine = choose("auto", None, None)
        yield Finding("compile uses", f"{engine} from {chosen}")
    except ToolchainError as error:
        yield Finding("compile uses", "nothing", f"{error}. `kbuild check` needs no toolkit")
    for toolkit in discover.discover():
        is_new = toolkit.release > releases.known()[-1]
        yield Finding(
            "toolkit",
            f"{toolkit}: {', '.join(toolkit.tools)}",
            "it is newer than kbuild's tables; upgrade kbuild" * is_new,
        )
    host = discover.host_compiler()
    yield Finding("host compiler", host or "none", "" if host else "install g++ to use nvcc; NVRTC needs none")
    conda = install.conda_program()
    yield Finding(
        "conda", conda or "none", "" if conda else "install micromamba if `kbuild toolchain install` is to get nvcc 12"
    )
    found = driver.probe()
    if found is None:
        yield Finding("driver", "none", "only running kernels needs a driver and a GPU")
        return
    is_old = bool(chosen and chosen.release.major > found.release.major)
    yield Finding(
        "driver",
        f"CUDA {found.release}",
        f"it is too old for that toolkit's cubins; update it, or use CUDA {found.release.major}" * is_old,
    )
    yield from (Finding("GPU", f"{gpu.name}, compute capability {gpus.spelled(gpu.capability)}") for gpu in found.gpus)
    yield from (
        []
        if found.gpus
        else [Finding("GPU", "none", "the driver sees none; check nvidia-smi and CUDA_VISIBLE_DEVICES")]
    )


def _findings() -> Iterator[Finding]:
    yield from _compilers()
    advice = "NVRTC and the JIT need it: pip install cuda-python"
    yield Finding("cuda-python", "installed") if has_bindings() else Finding("cuda-python", "none", advice)
    for module, use, extra in _FEATURES:
        is_there = importlib.util.find_spec(module) is not None
        yield (
            Finding(module, "installed")
            if is_there
            else Finding(module, "none", f"{use} needs it: pip install 'kbuild[{extra}]'")
        )
    chosen = config.load()
    store = settings.local(chosen)
    nearest = next(folder for folder in (store.root, *store.root.parents) if folder.exists())
    advice = "" if os.access(nearest, os.W_OK) and nearest.is_dir() else "it cannot be written; set KBUILD_CACHE_DIR"
    yield Finding("cache", f"{store.root}: {cache.spelled(store.usage())}", advice)
    if url := settings.remote_url(chosen):
        yield Finding(
            "remote cache", printable(url), "" if settings.secret() else "it is not signed; set KBUILD_CACHE_SECRET"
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
        output.show(machine.dumps({"findings": [finding._asdict() for finding in _findings()]}))
        return
    style = Style.of_stdout()
    for topic, state, advice in _findings():
        output.show(
            style.wrap(
                f"{topic:<15}", state + f" -> {advice}" * bool(advice), "warning" if advice else "good", indent=15
            )
        )
