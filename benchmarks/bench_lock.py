"""Locks a project, and then checks the lock in another checkout with an empty cache.

It gives the CPU time of both, and exits 1 unless every entry then has the compilers' verdicts.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from common import KBUILD, cpu_seconds, fresh
from user_project import Project


def _run(words: list[str], tree: Path) -> list[dict[str, Any]]:
    """Runs kbuild with an empty cache, prints its CPU time, and returns its entries."""
    command = ["sh", "-c", '"$@" > result.json', "sh", *KBUILD, *words, "build.json", "--format=json"]
    print(f"{words[0]}: {cpu_seconds(command, tree, fresh('lock-cache'), ok=(0, 1)):.1f} s", flush=True)
    return list(json.loads((tree / "result.json").read_bytes())["entries"])


def _agrees(proved: dict[str, Any], checked: dict[str, Any]) -> bool:
    built = {trial["cuda"] for trial in proved["trials"] if trial["status"] == "builds"}
    failed = {trial["cuda"] for trial in proved["trials"] if trial["status"] == "fails"}
    builds_on = set(checked["builds_on"])
    return built <= builds_on and not failed & builds_on and built | failed == set(checked["proved"])


def main(project: Project, target: str, min_cuda: str, unit_count: int | None) -> bool:
    project.write_manifest(project.units()[:unit_count], [target], min_cuda)
    proved = _run(["verify", "--lock", "--install"], project.tree)
    elsewhere = fresh("elsewhere") / project.name
    shutil.copytree(project.tree, elsewhere, symlinks=True)
    checked = _run(["check"], elsewhere)
    agreeing = sum(_agrees(*pair) for pair in zip(proved, checked, strict=True))
    compiles = sum(len(entry["trials"]) for entry in proved)
    print(f"{agreeing} of {len(proved)} entries have the compilers' verdicts, from {compiles} compiles")
    return agreeing == len(proved)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    Project.add_arguments(parser)
    parser.add_argument("--target", default="sm_80")
    parser.add_argument("--min-cuda", default="12.4")
    parser.add_argument("--units", type=int, help="take only the first so many")
    arguments = parser.parse_args()
    given = Project(arguments.checkout, arguments.compile_commands)
    sys.exit(not main(given, arguments.target, arguments.min_cuda, arguments.units))
