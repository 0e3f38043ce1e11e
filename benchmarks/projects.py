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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from common import KBUILD, WORK, fresh, timed

TREES = WORK / "projects"
_WHEELS = {"cutlass": "nvidia-cutlass==4.2.0.0", "torch": "torch==2.14.1"}
_GRADES = ("exact", "false error", "silent miss", "uncertain")


def _from_pypi(requirement: str, folder: Path, inside: str = "") -> None:
    """A wheel or, with `inside`, that folder of a source release."""
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        options = [f"--no-binary={requirement.partition('=')[0]}"] if inside else []
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", *options, "-d", scratch, requirement],
            check=True,
        )
        (archive,) = Path(scratch).iterdir()
        shutil.unpack_archive(archive, unpacked := Path(scratch, "unpacked"), "gztar" if inside else "zip")
        (next(unpacked.iterdir()) / inside if inside else unpacked).rename(folder)


def _from_github(repository: str, commit: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        url, tree = f"https://github.com/{repository}", Path(scratch, "tree")
        subprocess.run(["git", "init", "-q", tree], check=True)
        for words in (["fetch", "-q", "--depth=1", url, commit], ["checkout", "-q", "FETCH_HEAD"]):
            subprocess.run(["git", *words], cwd=tree, check=True)
        tree.rename(folder)


def laid_out(labels: dict[str, Any]) -> Path:
    (TREES / "deps").mkdir(parents=True, exist_ok=True)
    tree = TREES / labels["tree"]
    if not tree.exists():
        kind, _, place = labels["origin"].partition(":")
        if kind == "github":
            _from_github(*place.split("@"), tree)
        else:
            requirement, inside = place.split(", ")
            _from_pypi(requirement, tree, inside)
    needed = {folder.split("/")[2] for unit in labels["units"] for folder in unit["include_dirs"] if "/deps/" in folder}
    for name in (name for name in needed if not (TREES / "deps" / name).exists()):
        if name == "python":
            shutil.copytree(sysconfig.get_paths()["include"], TREES / "deps/python")
        else:
            _from_pypi(_WHEELS[name], TREES / "deps" / name)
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


def _grade(entry: dict[str, Any], unit: dict[str, Any]) -> str:
    if set(unit["builds_on"]) - set(entry["builds_on"]):
        return "false error"
    if not entry["certain"]:
        return "uncertain"
    return "silent miss" if set(entry["builds_on"]) & set(unit["fails_on"]) else "exact"


def tally(counts: Counter[str]) -> str:
    return f"{counts.total()} units: " + ", ".join(f"{counts[grade]} {grade}" for grade in _GRADES)


def graded(labels: dict[str, Any], tree: Path, selection: Sequence[str] = ("labelled.json",)) -> Counter[str]:
    """Of a cold `check` in that tree."""
    command = [*KBUILD, "check", *selection, "--format=json"]
    output = timed(command, tree, {"KBUILD_CACHE_DIR": fresh("check-cache")}, ok=(0, 1)).output
    entries = {entry["name"]: entry for entry in json.loads(output[output.index("{\n") :])["entries"]}
    return Counter(_grade(entries[f"u{n}_{unit['arch']}"], unit) for n, unit in enumerate(labels["units"]))


def labelled(wanted: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in sorted(Path(__file__).with_name("labels").glob("*.json")):
        if path.stem in wanted or not wanted:
            yield path.stem, json.loads(path.read_bytes())


def main(wanted: list[str]) -> bool:
    total: Counter[str] = Counter()
    for name, labels in labelled(wanted):
        counts = graded(labels, laid_out(labels))
        print(f"{name}: {tally(counts)}", flush=True)
        total += counts
    print(tally(total))
    return not total["false error"] and not total["silent miss"] and total["uncertain"] <= total.total() / 10


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
