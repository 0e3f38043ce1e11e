"""Runs a project's own build through `kbuild-nvcc`, and again after its objects are deleted.

usage: launcher_projects.py FOLDER COMMAND...

COMMAND runs in FOLDER, and must have the launcher set. It exits 1 unless the second build is all hits with the same
bytes. Where FOLDER is CMake's for Ninja, with a compile_commands.json, each dependency list that Ninja recorded must be
that of `nvcc -M`, so that touching a header rebuilds what it would without the launcher.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from common import KBUILD, timed


def build(folder: Path, command: list[str]) -> tuple[dict[Path, bytes], int]:
    """Returns the objects, and the number of compiles that were no hit."""
    stats = [*KBUILD, "cache", "stats", "--zero", "--format=json"]
    subprocess.check_output(stats)
    seconds = timed(command, folder).seconds
    counts = json.loads(subprocess.check_output(stats))
    print(f"{seconds:.0f} s: {counts}", flush=True)
    left_to_nvcc = sum(count for reason, count in counts["not_cached"].items() if "link" not in reason)
    return {path: path.read_bytes() for path in folder.rglob("*.o")}, counts["misses"] + left_to_nvcc


def differing_lists(folder: Path) -> int:
    def real(path: str) -> str:
        return os.path.realpath(folder / path.strip())

    blocks = subprocess.check_output(["ninja", "-t", "deps"], cwd=folder, text=True).strip().split("\n\n")
    recorded = {real(head.partition(":")[0]): set(map(real, rest)) for head, *rest in map(str.splitlines, blocks)}
    commands = [
        record for record in json.loads((folder / "compile_commands.json").read_bytes()) if record["file"][-3:] == ".cu"
    ]
    differing = 0
    for record in commands:
        words = ["-M" if word == "-c" else word for word in shlex.split(record["command"])]
        output = words.pop(place := words.index("-o") + 1)
        del words[place - 1]
        listed = subprocess.check_output(words, cwd=folder, text=True).replace("\\\n", " ").partition(":")[2]
        differing += set(map(real, listed.split())) != recorded[real(output)]
    print(f"{differing} of {len(commands)} dependency lists differ from nvcc's")
    return differing


def main(folder: Path, command: list[str]) -> bool:
    first, _ = build(folder, command)
    for path in first:
        path.unlink()
    second, compiled = build(folder, command)
    print(f"{len(second)} objects, {compiled} compiled again, the same bytes: {first == second}", flush=True)
    differing = differing_lists(folder) if (folder / "build.ninja").exists() else 0
    return bool(first) and first == second and not compiled and not differing


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
