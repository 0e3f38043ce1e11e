"""What `check` costs on large projects, with no lock: cold, and as the hook of each of their last commits.

usage: bench_hook.py cold faiss|llama.cpp
       bench_hook.py replay faiss|ggml [COMMITS]

`cold` gives CPU time beside the last release, and exits 1 if an entry lost a verdict. `replay` reads the project once,
and then takes the commits that touch its CUDA files in order, each staged on its parent, with the hook's own command.
"""

from __future__ import annotations

import json
import re
import shutil
import statistics
import subprocess
import sys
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


def replay(history: History, count: int) -> None:
    of_cuda = [f":(glob){history.units}", f":(glob){history.units}h"]
    commits = history.git("rev-list", "--first-parent", f"-{count}", history.head, "--", *of_cuda).decode().split()
    tree, cache = fresh(f"hook-{history.name}-replay"), {"KBUILD_CACHE_DIR": fresh(f"hook-{history.name}-replay-cache")}
    hook = re.findall("entry: kbuild (.*)", _HOOKS.read_text())[0].split()

    def git(*words: object) -> list[str]:
        return subprocess.check_output(["git", *map(str, words)], cwd=tree, text=True).splitlines()

    def check_out(commit: str) -> list[str]:
        git("reset", "-q", "--hard", commit)
        history.generate(tree)
        return ["build.json"] * _write_manifest(history, tree)

    git("clone", "-q", "--shared", "--no-checkout", WORK / "histories" / history.name, ".")
    check_out(f"{commits[-1]}^")
    timed([*KBUILD, "check"], tree, cache, ok=(0, 1))
    times, whole = [], 0
    for commit in reversed(commits):
        named = check_out(commit)
        git("reset", "-q", "--soft", f"{commit}^")
        named += git("diff", "--cached", "--name-only", "--diff-filter=d")
        run = timed([*KBUILD, *hook, "--format=json", "--", *named], tree, cache, ok=(0, 1))
        entries = json.JSONDecoder().raw_decode(run.output, run.output.index("{\n"))[0]["entries"]  # amid stderr
        left = sum(not entry["read"] for entry in entries)
        print(f"{commit[:8]}: {run.seconds:.1f} s, {len(entries)} entries, {left} left", flush=True)
        times.append(run.seconds)
        whole += not left
    deciles = ", ".join(f"{one:.1f}" for one in statistics.quantiles(times, n=10))
    print(f"{whole} of {len(times)} read in full; {min(times):.1f} to {max(times):.1f} s; deciles {deciles}")


if __name__ == "__main__":
    if sys.argv[1] == "cold":
        sys.exit(not cold(sys.argv[2]))
    replay({"faiss": FAISS, "ggml": GGML}[sys.argv[2]], int(sys.argv[3]) if sys.argv[3:] else 100)
