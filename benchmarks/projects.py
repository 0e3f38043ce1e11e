"""Grades a cold `check` of real projects against the compiler's verdicts in `labels/`. It compiles nothing.

usage: projects.py [PROJECT...]

The sources are downloaded on first use, with git and pip. It exits 1 on a false error, a silent miss, or more than a
tenth uncertain.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import KBUILD, WORK, fresh, timed

TREES = WORK / "projects"
_WHEELS = {"cutlass": "nvidia-cutlass==4.2.0.0", "torch": "torch==2.14.1"}
_GRADES = ("exact", "false error", "silent miss", "uncertain")


def _from_pypi(requirement: str, folder: Path, subfolder: str = "") -> None:
    """Unpacks a wheel as `folder`. With `subfolder`, it takes that folder of the source release instead."""
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        options = [f"--no-binary={requirement.partition('=')[0]}"] if subfolder else []
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", *options, "-d", scratch, requirement],
            check=True,
        )
        (archive,) = Path(scratch).iterdir()
        unpacked = Path(scratch, "unpacked")
        if subfolder:
            shutil.unpack_archive(archive, unpacked, "gztar")
            (next(unpacked.iterdir()) / subfolder).rename(folder)
        else:
            shutil.unpack_archive(archive, unpacked, "zip")
            unpacked.rename(folder)


def _from_github(repository: str, commit: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        url = f"https://github.com/{repository}"
        tree = Path(scratch, "tree")
        subprocess.run(["git", "init", "-q", tree], check=True)
        for words in (["fetch", "-q", "--depth=1", url, commit], ["checkout", "-q", "FETCH_HEAD"]):
            subprocess.run(["git", *words], cwd=tree, check=True)
        tree.rename(folder)


def _fetch_dependencies(units: list[dict[str, Any]]) -> None:
    """Fills the folders under `deps/` that the units' include paths name, unless they exist."""
    names = set()
    for unit in units:
        names.update(folder.split("/")[2] for folder in unit["include_dirs"] if "/deps/" in folder)
    for name in names:
        folder = TREES / "deps" / name
        if folder.exists():
            continue
        if name == "python":
            shutil.copytree(sysconfig.get_paths()["include"], folder)
        else:
            _from_pypi(_WHEELS[name], folder)


def prepare_tree(labels: dict[str, Any]) -> Path:
    """Downloads a project and its dependencies, writes a manifest of its labelled units, and returns its folder."""
    (TREES / "deps").mkdir(parents=True, exist_ok=True)
    tree = TREES / labels["tree"]
    if not tree.exists():
        kind, _, place = labels["origin"].partition(":")
        if kind == "github":
            _from_github(*place.split("@"), tree)
        else:
            requirement, subfolder = place.split(", ")
            _from_pypi(requirement, tree, subfolder)
    _fetch_dependencies(labels["units"])
    for name, text in labels["written"].items():
        (tree / name).write_text(text)
    kernels = [
        {
            "name": f"u{number}",
            "sources": [unit["source"]],
            "targets": [unit["arch"]],
            "flags": unit["flags"],
            "include_dirs": unit["include_dirs"],
            "min_cuda": "12.8" if int(unit["arch"][3:].rstrip("af")) >= 100 else "12.4",
        }
        for number, unit in enumerate(labels["units"])
    ]
    (tree / "labelled.json").write_text(json.dumps({"schema": "kbuild/1", "kernels": kernels}, indent=1))
    return tree


def _grade_unit(entry: dict[str, Any], unit: dict[str, Any]) -> str:
    """Grades the verdict of `check` on an entry against the compiler's verdict on the same unit."""
    if set(unit["builds_on"]) - set(entry["builds_on"]):
        return "false error"
    if not entry["certain"]:
        return "uncertain"
    return "silent miss" if set(entry["builds_on"]) & set(unit["fails_on"]) else "exact"


def format_tally(counts: Counter[str]) -> str:
    return f"{counts.total()} units: " + ", ".join(f"{counts[grade]} {grade}" for grade in _GRADES)


def grade_project(labels: dict[str, Any], tree: Path) -> Counter[str]:
    """Runs a cold `check` in the tree, and counts the units of each grade."""
    command = [*KBUILD, "check", "labelled.json", "--format=json"]
    output = timed(command, tree, {"KBUILD_CACHE_DIR": fresh("check-cache")}, ok=(0, 1)).output
    entries = {entry["name"]: entry for entry in json.loads(output[output.index("{\n") :])["entries"]}
    return Counter(_grade_unit(entries[f"u{n}_{unit['arch']}"], unit) for n, unit in enumerate(labels["units"]))


def load_labels(project_names: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the name and the labels of each named project, or of every project if none is named."""
    for path in sorted(Path(__file__).with_name("labels").glob("*.json")):
        if path.stem in project_names or not project_names:
            yield path.stem, json.loads(path.read_bytes())


def main(project_names: list[str]) -> bool:
    total: Counter[str] = Counter()
    for name, labels in load_labels(project_names):
        counts = grade_project(labels, prepare_tree(labels))
        print(f"{name}: {format_tally(counts)}", flush=True)
        total += counts
    print(format_tally(total))
    return not total["false error"] and not total["silent miss"] and total["uncertain"] <= total.total() / 10


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
