"""Times cold and warm builds to cubins, beside ninja and nvcc alone, with ccache and with sccache.

usage: bench_compile.py X.Y [COLD_ENTRIES [WARM_ENTRIES]]
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import peers
from common import KBUILD, SMALL, WORK, Timing, fresh, median_seconds, report, sample, timed

from kbuild.cuda import releases
from kbuild.nvcc.toolkits.choose import choose
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system.limits import usable_cores

toolkit = choose(Engine.NVCC, None, releases.named(sys.argv[1])).toolkit
counts = [int(argument) for argument in sys.argv[2:]]
counts += [100, 500][len(counts) :]  # the defaults for the counts that are left out
cold_count, warm_count = counts
jobs = usable_cores()


def kbuild(root: Path, cache: Path, engine: str = "nvcc") -> Timing:
    command = [*KBUILD, "compile", "--cuda", toolkit.release, "--engine", engine, "-j", jobs, "--out", "out"]
    return timed(command, root, {"KBUILD_CACHE_DIR": cache})


def time_cold_builds() -> None:
    root = sample("cold", cold_count)
    ninja_seconds = peers.ninja(root, toolkit, jobs).seconds
    for engine in ("nvcc", "nvrtc"):
        timing = kbuild(root, fresh("cold-cache"), engine)
        report(f"cold, {engine} ({timing.output.splitlines()[-1]})", timing.seconds, "ninja + nvcc", ninja_seconds)
        if engine == "nvcc":
            ninja_cubins = {path.read_bytes() for path in (root / "ninja-out").glob("*.cubin")}
            identical_count = sum(path.read_bytes() in ninja_cubins for path in (root / "out").rglob("*.cubin"))
            print(f"  {identical_count} cubins are byte-identical")


def time_warm_builds() -> None:
    """Times builds of a second checkout from full caches.

    The caches are kept between runs of this script, because filling them takes most of its time.
    """
    first = sample("first", warm_count, SMALL)

    def second_checkout() -> Path:
        return Path(shutil.copytree(first / "flashinfer", fresh("second") / "flashinfer")).parent

    def with_ccache(root: Path) -> Timing:
        return peers.ninja(root, toolkit, jobs, "ccache", peers.ccache(root, WORK / "ccache"))

    def with_sccache(root: Path) -> Timing:
        with peers.sccache(root, {"SCCACHE_DIR": WORK / "sccache"}) as environment:
            return peers.ninja(root, toolkit, jobs, "sccache", environment)

    print(f"filling kbuild's cache: {kbuild(first, WORK / 'warm-cache').seconds:.1f} s", flush=True)
    print(f"filling ccache: {with_ccache(first).seconds:.1f} s", flush=True)
    kbuild_seconds = median_seconds(5, lambda: kbuild(second_checkout(), WORK / "warm-cache"))
    print(" ", kbuild(second_checkout(), WORK / "warm-cache").output.splitlines()[-1])
    report(
        f"warm, {warm_count} entries",
        kbuild_seconds,
        "ccache",
        median_seconds(3, lambda: with_ccache(second_checkout())),
    )
    if toolkit.release >= (13, 4):
        print("sccache 0.16 caches nothing with this nvcc; bench_fleet.py has it with 13.0")
        return
    shutil.rmtree(first / "ninja-out")
    print(f"filling sccache: {with_sccache(first).seconds:.1f} s", flush=True)
    report(f"warm, {warm_count} entries", kbuild_seconds, "sccache", with_sccache(second_checkout()).seconds)


if cold_count:
    time_cold_builds()
if warm_count:
    time_warm_builds()
