"""Measures how the launcher fits a build to the memory, to the cores and to a cluster.

memory: sixteen cold compiles at once with a budget that fits three, beside the best hand-picked -j. Memory is the
  summed proportional set size of every process, kbuild's own and the paused compilers included.
cores: one source for four targets, and then a full parallel build with and without --threads 1.
cluster: a CMake build through two workers that see none of its files. It needs `unshare` and the right to use it.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import bench_day
from common import fresh, report, seconds_of, timed, total_cpu_seconds
from servers import dask

from kbuild.system import procfs

_LIGHT = "#include <vector>\n__global__ void k{index}(float* p) {{ *p = {index}; }}\n"
_MEDIUM = "#include <cub/block/block_reduce.cuh>\n" + _LIGHT
# Each instantiation keeps some of the front end's memory.
_HEAVY = """template <int A, int B> struct Tree {{ enum {{ n = Tree<A - 1, 2 * B>::n + Tree<A - 1, 2 * B + 1>::n }}; }};
template <int B> struct Tree<0, B> {{ enum {{ n = 1 }}; }};
__global__ void k{index}(float* p) {{ *p = Tree<17, {index}>::n; }}
"""
_DEVICE_HEAVY = """__global__ void k{index}(float* p) {{ float x = *p;
#pragma unroll
for (int i = 0; i < 160; i++) x = sinf(x + i + {index}); *p = x; }}
"""
_FOUR_TARGETS = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (75, 80, 89, 90)]


def _proportional_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M):
            return int(match[1]) << 10
    return 0


@contextlib.contextmanager
def _watching_memory() -> Iterator[list[int]]:
    samples = [0]
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(0.25):
            samples.append(sum(map(_proportional_bytes, procfs.with_descendants([os.getpid()])[1:])))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        is_done.set()
        thread.join()


def _make(templates: Sequence[str], command: str, jobs: int, **environment: object) -> tuple[float, int]:
    """Builds a source from each template with an empty cache. Returns the wall time and the peak memory."""
    folder = fresh("schedule")
    for index, template in enumerate(templates):
        (folder / f"k{index}.cu").write_text(template.format(index=index))
    objects = " ".join(f"k{index}.o" for index in range(len(templates)))
    (folder / "Makefile").write_text(f"all: {objects}\n%.o: %.cu\n\t{command} -c $< -o $@\n")
    environment = {"KBUILD_CACHE_DIR": fresh("schedule-cache"), "KBUILD_RESUME_IDLE": 2, **environment}
    (folder / "empty.cu").write_text("")
    timed([*command.split(), "-c", "empty.cu"], folder, {**environment, "KBUILD_RESUME": 0})
    with _watching_memory() as samples:
        seconds = timed(["make", f"-j{jobs}"], folder, environment).seconds
    return seconds, max(samples)


def memory(nvcc: str) -> bool:
    is_within = True
    for title, templates in (("alike", [_MEDIUM] * 16), ("mixed", [_HEAVY, *[_LIGHT] * 3] * 4)):
        peaks = [_make([template], nvcc, 1)[1] for template in dict.fromkeys(templates)]
        budget = int(3.3 * max(peaks))
        seconds, peak = _make(templates, f"kbuild-nvcc {nvcc}", 16, KBUILD_MEMORY=budget)
        best = min(_make(templates, nvcc, jobs)[0] for jobs in (2, 3))
        print(f"{title}: peaks of {[peak >> 20 for peak in peaks]} MiB; at most {peak / budget:.2f} of the budget")
        report("  wall time", seconds, "the best -j of nvcc", best)
        is_within &= peak <= 1.15 * budget
    return is_within


def cores(nvcc: str) -> bool:
    command = " ".join([nvcc, *_FOUR_TARGETS])
    plain, launched = (_make([_DEVICE_HEAVY], prefix + command, 2)[0] for prefix in ("", "kbuild-nvcc "))
    report("one source for four targets", launched, "nvcc", plain)
    in_turn, as_it_likes = (_make([_DEVICE_HEAVY] * 4, f"kbuild-nvcc {command} {flag}", 2)[0] for flag in ("-t1", ""))
    report("a full parallel build", as_it_likes, "with --threads 1", in_turn)
    return True


def cluster(nvcc: str) -> bool:
    project = bench_day.generate()
    log = fresh("schedule-log") / "log"
    scratch = fresh("day-scratch")
    hidden = f"for folder in {fresh('day')} {project.tree} {scratch}; do mount -t tmpfs none $folder; done"
    apart = ["unshare", "--mount", "sh", "-c", f'{hidden}; exec "$@"', "sh"]
    settings = {"KBUILD_NVCC": nvcc, "CUDA_HOME": str(Path(nvcc).parents[1]), "KBUILD_CACHE_DIR": str(fresh("workers"))}
    objects = []
    with dask(log.parent, 2, settings, worker_prefix=apart) as servers:
        on_cluster = {"KBUILD_CLUSTER": servers.address, "KBUILD_LOG": log, "KBUILD_CACHE_DIR": fresh("schedule-cache")}
        for launcher, environment in (("", {}), ("kbuild-nvcc", {**on_cluster, "TMPDIR": scratch})):
            day = bench_day.Day(project, nvcc, launcher, environment)
            folder = day.configure("first")
            servers_before = sum(seconds_of(process.pid) for process in (servers.scheduler, *servers.workers))
            before = total_cpu_seconds()
            day.build("cold", folder)
            remote = sum(seconds_of(process.pid) for process in (servers.scheduler, *servers.workers)) - servers_before
            print(f"{launcher or 'nvcc'}: {total_cpu_seconds() - before - remote:.1f} s here, {remote:.1f} s remote")
            objects.append(day.objects)
    sizes = [
        tuple(map(int, pair)) for pair in re.findall(r"sent (\d+) bytes to the cluster, and got (\d+)", log.read_text())
    ]
    sent, received = (sum(column) // len(sizes) for column in zip(*sizes, strict=True))
    print(f"{len(sizes)} steps were sent, each with {sent:,} bytes out and {received:,} back")
    print("the objects are nvcc's:", objects[0] == objects[1])
    return objects[0] == objects[1]


if __name__ == "__main__":
    jobs = {"memory": memory, "cores": cores, "cluster": cluster}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("nvcc", type=os.path.abspath)
    arguments = parser.parse_args()
    sys.exit(not jobs[arguments.job](arguments.nvcc))
