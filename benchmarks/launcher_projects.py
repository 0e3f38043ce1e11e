"""Runs a project's own build through `kbuild-nvcc`, and again after its CUDA objects are deleted.

usage: launcher_projects.py FOLDER COMMAND...

COMMAND runs in FOLDER, which is configured and not yet built, and must have the launcher set. It exits 1 unless the
second build is all hits with the same bytes. Where FOLDER is CMake's for Ninja, with a compile_commands.json, each
dependency list that Ninja recorded must be that of `nvcc -M`, so that touching a header rebuilds what it would without
the launcher.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from common import KBUILD, timed


def build(folder: Path, command: list[str]) -> tuple[dict[Path, bytes], int]:
    """Runs the build. Returns the CUDA objects, and the number of compiles that were not cache hits."""
    # Configuring leaves objects that the build does not make, such as those that identify CMake's compilers.
    earlier_objects = set(folder.rglob("*.o"))
    stats = [*KBUILD, "cache", "stats", "--zero", "--format=json"]
    subprocess.check_output(stats)
    seconds = timed(command, folder).seconds
    counts = json.loads(subprocess.check_output(stats))
    print(f"{seconds:.0f} s: {counts}", flush=True)
    left_to_nvcc = sum(count for reason, count in counts["not_cached"].items() if "link" not in reason)
    objects = {path: path.read_bytes() for path in set(folder.rglob("*.o")) - earlier_objects}
    # The other objects are not the launcher's, and may hold the time of day.
    cuda_objects = {path: content for path, content in objects.items() if b".nv_fatbin" in content}
    return cuda_objects, counts["misses"] + left_to_nvcc


def count_differing_lists(folder: Path) -> int:
    """Counts the objects for which the dependency list that Ninja recorded differs from that of `nvcc -M`."""

    def resolve(path: str) -> str:
        return os.path.realpath(folder / path.strip())

    ninja_lists = {}
    for block in subprocess.check_output(["ninja", "-t", "deps"], cwd=folder, text=True).strip().split("\n\n"):
        heading, *dependencies = block.splitlines()
        ninja_lists[resolve(heading.partition(":")[0])] = set(map(resolve, dependencies))
    records = json.loads((folder / "compile_commands.json").read_bytes())
    cuda_records = [record for record in records if record["file"].endswith(".cu")]
    differing_count = 0
    for record in cuda_records:
        words = ["-M" if word == "-c" else word for word in shlex.split(record["command"])]
        position = words.index("-o")
        output = words[position + 1]
        del words[position : position + 2]
        rule = subprocess.check_output(words, cwd=folder, text=True).replace("\\\n", " ")
        nvcc_list = set(map(resolve, rule.partition(":")[2].split()))
        if nvcc_list != ninja_lists[resolve(output)]:
            differing_count += 1
    print(f"{differing_count} of {len(cuda_records)} dependency lists differ from nvcc's")
    return differing_count


def main(folder: Path, command: list[str]) -> bool:
    first_objects, _ = build(folder, command)
    for path in first_objects:
        path.unlink()
    second_objects, miss_count = build(folder, command)
    is_identical = first_objects == second_objects
    print(f"{len(second_objects)} objects, {miss_count} compiled again, the same bytes: {is_identical}", flush=True)
    differing_count = count_differing_lists(folder) if (folder / "build.ninja").exists() else 0
    return bool(first_objects) and is_identical and miss_count == 0 and differing_count == 0


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
