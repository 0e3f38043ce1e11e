"""Replays a project's commits through `kbuild-nvcc`, ccache and sccache: objects for three targets.

The pairs are the first of those that `bench_replay.py` takes. Each tool builds the unit cold before the commit, again
after it, and once more with nothing changed. The figures are CPU time, with that of sccache's server.
"""

from __future__ import annotations

import argparse
import collections
import os
import random
import subprocess
import time
from collections.abc import Iterator

from common import cpu_seconds, fresh, report
from servers import free_port
from user_project import Project, Unit

from kbuild.cuda import targets
from kbuild.nvcc.toolkits import libraries
from kbuild.nvcc.toolkits.discover import toolkit_from_nvcc_option

_TARGETS = ("sm_80", "sm_86", "sm_89")
_TOOLS = ("kbuild-nvcc", "ccache", "sccache")


def _pair(project: Project, nvcc: str, commit: str, unit: Unit) -> Iterator[tuple[str, str, float]]:
    tree = project.tree
    caches = {tool: fresh(f"launcher-{tool}") for tool in _TOOLS}
    os.environ.update(CCACHE_DIR=str(caches["ccache"]), SCCACHE_DIR=str(caches["sccache"]))
    os.environ["SCCACHE_SERVER_PORT"] = str(free_port())
    folders = [
        *(f"-I{tree / folder}" for folder in unit.include_dirs),
        "-isystem",
        libraries.include_dir(toolkit_from_nvcc_option(nvcc).release),
    ]
    words = [nvcc, *folders, *unit.flags, *map(targets.gencode, _TARGETS), "-MD", "-MT", "unit.o", "-MF", "unit.o.d"]
    words += ["-x", "cu", "-c", tree / unit.source, "-o", "unit.o"]
    in_front = {"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1", "SCCACHE_IDLE_TIMEOUT": "0"}
    with subprocess.Popen(["sccache"], env={**os.environ, **in_front}) as server:
        try:
            for stage, laid_out in (("cold", f"{commit}^"), ("after the commit", commit), ("a hit", "")):
                if laid_out:
                    project.move_to(laid_out)
                    # No cache trusts a file that was written a moment ago.
                    time.sleep(2)
                for tool in (*_TOOLS, "nvcc") if stage == "cold" else _TOOLS:
                    launcher = [] if tool == "nvcc" else [tool]
                    seconds = cpu_seconds([*launcher, *words], tree, caches["kbuild-nvcc"])
                    yield stage, tool, seconds
        finally:
            server.terminate()


def main(project: Project, nvcc: str, count: int) -> None:
    libraries.install(toolkit_from_nvcc_option(nvcc).release, ["cublas"], print)
    pairs = project.stale_pairs()
    totals = collections.Counter()
    random.Random(0).shuffle(pairs)
    for commit, unit in pairs[:count]:
        for stage, tool, seconds in _pair(project, nvcc, commit, unit):
            print(f"{commit[:8]} {unit.source}, {stage}, {tool}: {seconds:.2f} s", flush=True)
            totals[stage, tool] += seconds / count
    for (stage, tool), seconds in totals.items():
        if tool != "kbuild-nvcc":
            report(f"{stage}, on average", totals[stage, "kbuild-nvcc"], tool, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    Project.add_arguments(parser)
    parser.add_argument("nvcc")
    parser.add_argument("--pairs", type=int, default=30)
    arguments = parser.parse_args()
    main(Project(arguments.checkout, arguments.compile_commands), arguments.nvcc, arguments.pairs)
