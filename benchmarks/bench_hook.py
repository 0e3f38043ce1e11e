"""What `check` costs on large projects, with no lock: cold, and as the hook of each of their last commits.

usage: bench_hook.py cold faiss|llama.cpp
       bench_hook.py replay faiss|ggml [COMMITS]
       bench_hook.py plant ggml [FUNCTIONS]

`cold` gives CPU time beside the last release, and exits 1 if an entry lost a verdict. `replay` reads the project once,
and then takes the commits that touch its CUDA files in order, each staged on its parent, with the hook's own command.
`plant` puts a fault into one function after another of the header that every unit includes, and exits 1 if the hook
says nothing of one that a whole `check` reports.
"""

from __future__ import annotations

import json
import random
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import projects
from common import KBUILD, WORK, cpu_seconds, fresh, released, report, timed
from histories import FAISS, GGML, History

_PEER = "db32b77"
_OF_GGML = ["sm_50", "sm_61", "sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_103", "sm_120a", "sm_121a"]
_TARGETS = {"faiss": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"], "ggml": _OF_GGML}
_NOT_BUILT = re.compile("/test/|/perf/|Cuvs|Cagra|KernelTemplate")  # by faiss's default configuration
_HOOKS = Path(__file__).parent.parent / ".pre-commit-hooks.yaml"
_HOOK = re.findall("entry: kbuild (.*)", _HOOKS.read_text())[0].split()
_FAULT = ' asm volatile("st.global.v8.b32 [%0], {0,0,0,0,0,0,0,0};" ::"l"(0ul));'
_DEVICE_FUNCTION = re.compile(r"^(?!.*(?:constexpr|__host__)).*__device__.*\) \{$", re.M)


def _write_manifest(history: History, tree: Path) -> bool:
    """Returns whether it changed."""
    units = sorted(str(path.relative_to(tree)) for path in tree.glob(history.units))
    text = history.manifest([one for one in units if not _NOT_BUILT.search(one)], _TARGETS[history.name], "12.9")
    if is_new := not (path := tree / "build.json").exists() or path.read_text() != text:
        path.write_text(text)
    return is_new


def laid_out(name: str) -> Path:
    tree = fresh(f"hook-{name}")
    if name == "faiss":
        FAISS.lay_out(FAISS.head, tree)
    else:
        ((_, labels),) = projects.labelled([name])
        shutil.copytree(projects.laid_out(labels) / "ggml", tree, dirs_exist_ok=True)
    _write_manifest(FAISS if name == "faiss" else GGML, tree)
    return tree


def _is_lost(now: dict[str, Any], before: dict[str, Any]) -> bool:
    if before["certain"]:
        return not now["certain"] or now["builds_on"] != before["builds_on"]
    return not set(now["builds_on"]) <= set(before["builds_on"])


def cold(name: str) -> bool:
    tree, seconds, entries = laid_out(name), [], []
    for kbuild in (KBUILD, released(_PEER)):
        command = ["sh", "-c", '"$@" > result.json', "sh", *kbuild, "check", "--format=json"]
        seconds.append(cpu_seconds(command, tree, fresh(f"hook-{name}-cache"), ok=(0, 1)))
        entries.append(json.loads((tree / "result.json").read_bytes())["entries"])
    report(f"cold, {len(entries[0])} entries", seconds[0], _PEER, seconds[1])
    lost = [now["name"] for now, before in zip(*entries, strict=True) if _is_lost(now, before)]
    print(
        "certain:", *(sum(one["certain"] for one in side) for side in entries), f"{len(lost)} verdicts lost", *lost[:5]
    )
    return not lost


class Checkout:
    """A clone with a manifest and a cache of its own, read once at `commit`."""

    def __init__(self, history: History, commit: str) -> None:
        self._history = history
        self.tree = fresh(f"hook-{history.name}-checkout")
        self._cache = {"KBUILD_CACHE_DIR": fresh(f"hook-{history.name}-checkout-cache")}
        self.git("clone", "-q", "--shared", "--no-checkout", WORK / "histories" / history.name, ".")
        self.move_to(commit)
        self.run("check")

    def git(self, *words: object) -> list[str]:
        return subprocess.check_output(["git", *map(str, words)], cwd=self.tree, text=True).splitlines()

    def move_to(self, commit: str) -> list[str]:
        """Returns the manifest's name, if it changed."""
        self.git("reset", "-q", "--hard", commit)
        self._history.generate(self.tree)
        return ["build.json"] * _write_manifest(self._history, self.tree)

    def run(self, *words: str, named: Sequence[str] = ()) -> tuple[float, dict[str, Any]]:
        run = timed([*KBUILD, *words, "--format=json", "--", *named], self.tree, self._cache, ok=(0, 1))
        return run.seconds, json.JSONDecoder().raw_decode(run.output, run.output.index("{\n"))[0]  # amid stderr


def replay(history: History, count: int) -> None:
    of_cuda = [f":(glob){history.units}", f":(glob){history.units}h"]
    commits = history.git("rev-list", "--first-parent", f"-{count}", history.head, "--", *of_cuda).decode().split()
    checkout, times, whole = Checkout(history, f"{commits[-1]}^"), [], 0
    for commit in reversed(commits):
        named = checkout.move_to(commit)
        checkout.git("reset", "-q", "--soft", f"{commit}^")
        named += checkout.git("diff", "--cached", "--name-only", "--diff-filter=d")
        seconds, result = checkout.run(*_HOOK, named=named)
        left = sum(not entry["read"] for entry in result["entries"])
        print(f"{commit[:8]}: {seconds:.1f} s, {len(result['entries'])} entries, {left} left", flush=True)
        times.append(seconds)
        whole += not left
    deciles = ", ".join(f"{one:.1f}" for one in statistics.quantiles(times, n=10))
    print(f"{whole} of {len(times)} read in full; {min(times):.1f} to {max(times):.1f} s; deciles {deciles}")


def plant(history: History, header: str, count: int) -> bool:
    checkout, missed = Checkout(history, history.head), 0
    text = (checkout.tree / header).read_text()

    def said_of(line: int, result: dict[str, Any]) -> str:
        found = {one["severity"] for one in result["diagnostics"] if (one["path"], one["line"]) == (header, line)}
        return min(found, default="nothing")

    for function in random.Random(0).sample(list(_DEVICE_FUNCTION.finditer(text)), count):
        (checkout.tree / header).write_text(text[: function.end()] + _FAULT + text[function.end() :])
        line = text.count("\n", 0, function.end()) + 1
        seconds, result = checkout.run(*_HOOK, named=[header])
        print(f"line {line}: {said_of(line, result)} in {seconds:.1f} s", flush=True)
        if said_of(line, result) == "nothing":
            print(f"  a whole check gives {(by_all := said_of(line, checkout.run('check')[1]))}", flush=True)
            missed += by_all != "nothing"
    return not missed


if __name__ == "__main__":
    job, name, *number = sys.argv[1:]
    if job == "cold":
        sys.exit(not cold(name))
    if job == "plant":
        sys.exit(not plant(GGML, "src/ggml-cuda/common.cuh", int(number[0]) if number else 10))
    replay({"faiss": FAISS, "ggml": GGML}[name], int(number[0]) if number else 100)
