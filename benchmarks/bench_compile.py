"""Cold and warm builds to cubins, beside ninja + nvcc + ccache and sccache.

usage: bench_compile.py X.Y [COLD_ENTRIES [WARM_ENTRIES]]
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import peers
from common import KBUILD, SMALL, WORK, Timing, fresh, median, report, sample, timed

from kbuild.cuda import releases
from kbuild.nvcc.toolkits.choose import choose
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system.limits import usable_cores

toolkit = choose(Engine.NVCC, None, releases.named(sys.argv[1])).toolkit
cold_count, warm_count = [*map(int, sys.argv[2:]), *(100, 500)[len(sys.argv) - 2 :]]
jobs = usable_cores()


def kbuild(root: Path, cache: Path, engine: str = "nvcc") -> Timing:
    command = [*KBUILD, "compile", "--cuda", toolkit.release, "--engine", engine, "-j", jobs, "--out", "out"]
    return timed(command, root, {"KBUILD_CACHE_DIR": cache})


def cold() -> None:
    root = sample("cold", cold_count)
    plain = peers.ninja(root, toolkit, jobs).seconds
    for engine in ("nvcc", "nvrtc"):
        ours = kbuild(root, fresh("cold-cache"), engine)
        report(f"cold, {engine} ({ours.output.splitlines()[-1]})", ours.seconds, "ninja + nvcc", plain)
        if engine == "nvcc":
            theirs = {path.read_bytes() for path in (root / "ninja-out").glob("*.cubin")}
            same = sum(path.read_bytes() in theirs for path in (root / "out").rglob("*.cubin"))
            print(f"  {same} cubins are byte-identical")


def warm() -> None:
    """The caches are kept between runs of this script, because filling them takes most of its time."""
    first = sample("first", warm_count, SMALL)

    def elsewhere() -> Path:
        return Path(shutil.copytree(first / "flashinfer", fresh("second") / "flashinfer")).parent

    def with_ccache(root: Path) -> Timing:
        return peers.ninja(root, toolkit, jobs, "ccache", peers.ccache(root, WORK / "ccache"))

    def with_sccache(root: Path) -> Timing:
        with peers.sccache(root, {"SCCACHE_DIR": WORK / "sccache"}) as environment:
            return peers.ninja(root, toolkit, jobs, "sccache", environment)

    print(f"filling kbuild's cache: {kbuild(first, WORK / 'warm-cache').seconds:.1f} s", flush=True)
    print(f"filling ccache: {with_ccache(first).seconds:.1f} s", flush=True)
    ours = median(5, lambda: kbuild(elsewhere(), WORK / "warm-cache"))
    print(" ", kbuild(elsewhere(), WORK / "warm-cache").output.splitlines()[-1])
    report(f"warm, {warm_count} entries", ours, "ccache", median(3, lambda: with_ccache(elsewhere())))
    if toolkit.release >= (13, 4):
        print("sccache 0.16 caches nothing with this nvcc; bench_fleet.py has it with 13.0")
        return
    shutil.rmtree(first / "ninja-out")
    print(f"filling sccache: {with_sccache(first).seconds:.1f} s", flush=True)
    report(f"warm, {warm_count} entries", ours, "sccache", with_sccache(elsewhere()).seconds)


if cold_count:
    cold()
if warm_count:
    warm()
