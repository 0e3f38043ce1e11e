"""Replays ggml's commits through `kbuild-nvcc`, ccache and sccache: objects for three targets, as CMake asks for them.

usage: bench_launcher.py NVCC [PAIRS]

The pairs are the first of those that `bench_replay.py` takes. Each tool builds the unit cold before the commit, again
after it, and once more with nothing changed. The figures are CPU time, with that of sccache's server.
"""

from __future__ import annotations

import collections
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from common import WORK, cpu_seconds, fresh, report
from histories import GGML
from servers import free_port

from kbuild.cuda import targets
from kbuild.nvcc.toolkits import libraries
from kbuild.nvcc.toolkits.discover import given_nvcc

_TARGETS = ("sm_80", "sm_86", "sm_89")
_TOOLS = ("kbuild-nvcc", "ccache", "sccache")


def _seconds_of(process: subprocess.Popen[bytes]) -> float:
    """Its own, and that of the children that it has waited for."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def _pair(nvcc: str, commit: str, unit: str) -> Iterator[tuple[str, str, float]]:
    tree, caches = WORK / "launcher", {tool: fresh(f"launcher-{tool}") for tool in _TOOLS}
    os.environ.update(CCACHE_DIR=str(caches["ccache"]), SCCACHE_DIR=str(caches["sccache"]))
    os.environ["SCCACHE_SERVER_PORT"] = str(free_port())
    folders = [
        *(f"-I{tree / one}" for one in GGML.include_dirs),
        "-isystem",
        libraries.include_dir(given_nvcc(nvcc).release),
    ]
    words = [nvcc, *folders, *GGML.flags, *map(targets.gencode, _TARGETS), "-MD", "-MT", "unit.o", "-MF", "unit.o.d"]
    words += ["-x", "cu", "-c", tree / unit, "-o", "unit.o"]
    in_front = {"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1", "SCCACHE_IDLE_TIMEOUT": "0"}
    with subprocess.Popen(["sccache"], env={**os.environ, **in_front}) as server:
        try:
            for stage, laid_out in (("cold", f"{commit}^"), ("after the commit", commit), ("a hit", "")):
                if laid_out:
                    GGML.lay_out(laid_out, tree)
                    # No cache trusts a file that was written a moment ago.
                    time.sleep(2)
                for tool in (*_TOOLS, *["nvcc"] * (stage == "cold")):
                    before, launcher = _seconds_of(server), [tool] * (tool != "nvcc")
                    seconds = cpu_seconds([*launcher, *words], tree, caches["kbuild-nvcc"])
                    yield stage, tool, seconds + _seconds_of(server) - before
        finally:
            server.terminate()


def main(nvcc: str, count: int) -> None:
    libraries.install(given_nvcc(nvcc).release, ["cublas"], print)
    pairs, totals = GGML.stale_pairs(), collections.Counter()
    random.Random(0).shuffle(pairs)
    for commit, unit in pairs[:count]:
        for stage, tool, seconds in _pair(nvcc, commit, unit):
            print(f"{commit[:8]} {unit}, {stage}, {tool}: {seconds:.2f} s", flush=True)
            totals[stage, tool] += seconds / count
    for (stage, tool), seconds in totals.items():
        if tool != "kbuild-nvcc":
            report(f"{stage}, on average", totals[stage, "kbuild-nvcc"], tool, seconds)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 30)
