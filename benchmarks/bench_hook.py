"""Measures what `check` costs on a large project with no lock: cold, and as the hook of each of its last commits.

`cold` gives CPU time beside an earlier kbuild, and exits 1 if an entry lost a verdict. `replay` reads the project once,
and then takes the commits that touch its CUDA files in order, each staged on its parent, with the hook's own command.
`plant` puts a fault into one function after another of the header with the most users, and exits 1 if the hook
says nothing of one that a whole `check` reports.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import KBUILD, cpu_seconds, fresh, released, report, timed
from user_project import Project

_HOOKS = Path(__file__).parent.parent / ".pre-commit-hooks.yaml"
_HOOK = re.findall("entry: kbuild (.*)", _HOOKS.read_text())[0].split()
_FAULT = ' asm volatile("st.global.v8.b32 [%0], {0,0,0,0,0,0,0,0};" ::"l"(0ul));'
_DEVICE_FUNCTION = re.compile(r"^(?!.*(?:constexpr|__host__)).*__device__.*\) \{$", re.M)
_FLOOR = "12.9"


def _is_lost(now: dict[str, Any], before: dict[str, Any]) -> bool:
    if before["certain"]:
        return not now["certain"] or now["builds_on"] != before["builds_on"]
    return not set(now["builds_on"]) <= set(before["builds_on"])


def cold(project: Project, targets: Sequence[str], earlier_commit: str) -> bool:
    project.write_manifest(project.units(), targets, _FLOOR)
    seconds, entries = [], []
    for kbuild in (KBUILD, released(earlier_commit)):
        command = ["sh", "-c", '"$@" > result.json', "sh", *kbuild, "check", "build.json", "--format=json"]
        seconds.append(cpu_seconds(command, project.tree, fresh("hook-cache"), ok=(0, 1)))
        entries.append(json.loads((project.tree / "result.json").read_bytes())["entries"])
    report(f"cold, {len(entries[0])} entries", seconds[0], earlier_commit, seconds[1])
    lost = [now["name"] for now, before in zip(*entries, strict=True) if _is_lost(now, before)]
    certain_now, certain_before = (sum(entry["certain"] for entry in side) for side in entries)
    print(f"certain: {certain_now}, from {certain_before}; {len(lost)} verdicts lost", *lost[:5])
    return not lost


class WarmCheckout:
    """Holds a project with a manifest and a cache of its own, read once at `commit`."""

    def __init__(self, project: Project, targets: Sequence[str], commit: str) -> None:
        self._project = project
        self._targets = targets
        self._environment = {"KBUILD_CACHE_DIR": fresh("hook-cache")}
        self.move_to(commit)
        self.run("check")

    def move_to(self, commit: str) -> list[str]:
        """Checks out a commit, and returns the manifest's name if the manifest changed."""
        self._project.move_to(commit)
        has_changed = self._project.write_manifest(self._project.units(), self._targets, _FLOOR)
        return ["build.json"] if has_changed else []

    def run(self, *words: str, named: Sequence[str] = ()) -> tuple[float, dict[str, Any]]:
        run = timed([*KBUILD, *words, "--format=json", "--", *named], self._project.tree, self._environment, ok=(0, 1))
        return run.seconds, json.JSONDecoder().raw_decode(run.output, run.output.index("{\n"))[0]  # amid stderr


def replay(project: Project, targets: Sequence[str], count: int) -> None:
    commits = project.commits(count, ("*.cu", "*.cuh"))
    checkout = WarmCheckout(project, targets, f"{commits[-1]}^")
    times = []
    read_in_full = 0
    for commit in reversed(commits):
        named = checkout.move_to(commit)
        project.git("reset", "-q", "--soft", f"{commit}^")
        named += project.git("diff", "--cached", "--name-only", "--diff-filter=d")
        seconds, result = checkout.run(*_HOOK, named=named)
        left = sum(not entry["read"] for entry in result["entries"])
        print(f"{commit[:8]}: {seconds:.1f} s, {len(result['entries'])} entries, {left} left", flush=True)
        times.append(seconds)
        read_in_full += not left
    deciles = ", ".join(f"{decile:.1f}" for decile in statistics.quantiles(times, n=10))
    print(f"{read_in_full} of {len(times)} read in full; {min(times):.1f} to {max(times):.1f} s; deciles {deciles}")


def plant(project: Project, targets: Sequence[str], count: int) -> bool:
    checkout = WarmCheckout(project, targets, project.head)
    users = Counter(path for paths in project.files_of(project.units()).values() for path in sorted(paths))
    functions = {path: list(_DEVICE_FUNCTION.finditer((project.tree / path).read_text())) for path in users}
    header = max(users, key=lambda path: users[path] * len(functions[path]))
    text = (project.tree / header).read_text()

    def severity_at(line: int, result: dict[str, Any]) -> str:
        findings = [
            finding for finding in result["diagnostics"] if (finding["path"], finding["line"]) == (header, line)
        ]
        return min((finding["severity"] for finding in findings), default="nothing")

    missed = 0
    for function in random.Random(0).sample(functions[header], min(count, len(functions[header]))):
        (project.tree / header).write_text(text[: function.end()] + _FAULT + text[function.end() :])
        line = text.count("\n", 0, function.end()) + 1
        seconds, result = checkout.run(*_HOOK, named=[header])
        print(f"{header}:{line}: {severity_at(line, result)} in {seconds:.1f} s", flush=True)
        if severity_at(line, result) == "nothing":
            by_whole_check = severity_at(line, checkout.run("check")[1])
            print(f"  a whole check gives {by_whole_check}", flush=True)
            missed += by_whole_check != "nothing"
    return not missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("cold", "replay", "plant"))
    Project.add_arguments(parser)
    parser.add_argument("--targets", type=str.split, default="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120")
    parser.add_argument("--count", type=int, default=100, help="of commits to replay, or of faults to plant")
    parser.add_argument("--against", default="HEAD", help="the commit of kbuild that `cold` runs beside this one")
    arguments = parser.parse_args()
    given = Project(arguments.checkout, arguments.compile_commands)
    if arguments.job == "cold":
        sys.exit(not cold(given, arguments.targets, arguments.against))
    if arguments.job == "plant":
        sys.exit(not plant(given, arguments.targets, arguments.count))
    replay(given, arguments.targets, arguments.count)
