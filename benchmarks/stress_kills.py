"""Kills paused compilers, steps, launchers and Dask workers at random, while builds run two at a time.

usage: stress_kills.py BUILDS SEED NVCC

Each build compiles a source afresh. Unless its launcher was killed, it must give nvcc's bytes and messages, in time.
Afterwards nothing may be left running.
"""

from __future__ import annotations

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from common import fresh
from servers import Dask, dask

from kbuild.nvcc.resume import shelf
from kbuild.system import procfs

_SOURCE = """#include <vector>
inline __device__ void warns() {{ int idle; }}
namespace {{ __global__ void k(float* p) {{ *p = sinf(*p + {index}); }} }}
void go_{index}(float* p) {{ k<<<1, 1>>>(p); }}
"""
_SOURCES = 6
_IDLE_SECONDS = 15
_BUILDS_PER_CLUSTER = 20


def _kill(pids: list[int], chance: random.Random) -> bool:
    with contextlib.suppress(IndexError, ProcessLookupError):
        os.kill(chance.choice(pids), signal.SIGKILL)
        return True
    return False


def _result(process: subprocess.Popen[bytes], output: Path) -> tuple[int, bytes, bytes]:
    _, messages = process.communicate(timeout=120)
    if process.returncode:
        return process.returncode, messages, b""
    subprocess.run(["objcopy", "--strip-unneeded", output], check=True)
    return 0, messages, output.read_bytes()


class Stress:
    def __init__(self, nvcc: str, seed: int) -> None:
        self._nvcc = nvcc
        self._chance = random.Random(seed)
        self._folder = fresh("kills")
        self._cache = fresh("kills-cache")
        self._scratch = fresh("kills-scratch")
        self.kills: Counter[str] = Counter()
        self._expected = []
        for index in range(_SOURCES):
            (self._folder / f"k{index}.cu").write_text(_SOURCE.format(index=index))
            self._expected.append(_result(self._start(index, [], {}), self._folder / f"k{index}.o"))

    def _start(self, index: int, launcher: list[str], settings: dict[str, str]) -> subprocess.Popen[bytes]:
        (self._folder / f"k{index}.o").unlink(missing_ok=True)
        environment = {**os.environ, "KBUILD_CACHE_DIR": str(self._cache), "TMPDIR": str(self._scratch), **settings}
        environment["KBUILD_RESUME_IDLE"] = str(_IDLE_SECONDS)
        environment["KBUILD_LOG"] = f"k{index}.log"
        (self._folder / f"k{index}.log").write_text("")
        command = [*launcher, self._nvcc, "-c", f"k{index}.cu"]
        return subprocess.Popen(command, cwd=self._folder, env=environment, stderr=subprocess.PIPE)

    def _paused(self) -> list[int]:
        compilers = filter(None, map(shelf.process_of, self._scratch.glob("kbuild-shelf-*/*")))
        return procfs.with_descendants(compilers)

    def build_two(self, cluster: Dask | None) -> None:
        shutil.rmtree(self._cache / "objects", ignore_errors=True)
        # Without its record of costs, the launcher sends even these light steps.
        settings = {"KBUILD_CLUSTER": cluster.address} if cluster else {}
        for name in ("history", "tools") if cluster else ():
            shutil.rmtree(self._cache / name, ignore_errors=True)
        builds = {
            index: self._start(index, ["kbuild-nvcc"], settings) for index in self._chance.sample(range(_SOURCES), 2)
        }
        launchers = [process.pid for process in builds.values()]
        for _ in range(3):
            time.sleep(self._chance.uniform(0.1, 0.6))
            victims = {"paused compiler": self._paused(), "step": procfs.with_descendants(launchers)[2:]}
            if cluster:
                victims["step on a worker"] = procfs.with_descendants(worker.pid for worker in cluster.workers)[2:]
            if self._chance.random() < 0.1:
                victims["launcher"] = launchers
            if cluster and self._chance.random() < 0.1:
                victims["worker"] = [worker.pid for worker in cluster.workers if worker.poll() is None]
            for kind, pids in victims.items():
                self.kills[kind] += _kill(pids, self._chance)
        for index, process in builds.items():
            result = _result(process, self._folder / f"k{index}.o")
            was_left_to_nvcc = "left to nvcc" in (self._folder / f"k{index}.log").read_text()
            if result[0] and was_left_to_nvcc:
                # After one kill the launcher became nvcc, which does not survive another.
                self.kills["plain nvcc"] += 1
            elif result != self._expected[index] and result[0] != -signal.SIGKILL:
                sys.exit(f"k{index}.cu is not as nvcc builds it: {result[:2]}")

    def leftovers(self) -> list[str]:
        """Returns the commands of the processes that still run after the idle time."""
        time.sleep(_IDLE_SECONDS + 10)
        commands = (Path(f"/proc/{pid}/cmdline").read_text() for pid in procfs.with_descendants([os.getpid()])[1:])
        return list(filter(None, commands))


def main(builds: int, seed: int, nvcc: str) -> bool:
    stress = Stress(nvcc, seed)
    for batch in range(builds // _BUILDS_PER_CLUSTER):
        with contextlib.ExitStack() as stack:
            cluster = None
            if batch % 5 == 4:
                cluster = stack.enter_context(dask(fresh("kills-dask"), 2, {"CUDA_HOME": str(Path(nvcc).parents[1])}))
            for _ in range(_BUILDS_PER_CLUSTER // 2):
                stress.build_two(cluster)
    leftovers = stress.leftovers()
    print(f"{builds} builds are right, after killing {dict(stress.kills)}; left running: {leftovers}")
    return not leftovers


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]), int(sys.argv[2]), os.path.abspath(sys.argv[3])))
