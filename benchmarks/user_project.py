"""Reads a project from its checkout and its compile_commands.json, so that a benchmark can replay its history."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common import WORK, fresh

from kbuild.cuda import commandline
from kbuild.cuda.options import Role, role_of
from kbuild.project.sources.includes import Scanner

_CUDA_FILES = ("*.cu", "*.cuh", "*.h", "*.hpp")
# A benchmark chooses these itself.
_DROPPED_ROLES = (Role.STAGE, Role.DEPFILE, Role.FILES, Role.TARGET, Role.LANGUAGE, Role.PARALLEL)
_FOLDER_OPTIONS = {"--include-path": "-I", "--system-include": "-isystem=", "--pre-include": "-include="}


class Unit(NamedTuple):
    """Holds one nvcc command of the project, without its targets and outputs."""

    source: str  # relative to the checkout
    flags: tuple[str, ...]
    include_dirs: tuple[str, ...]


def _read_if_there(path: Path) -> str | None:
    return path.read_text() if path.is_file() else None


class Project:
    """Works in a clone, so the user's checkout is never changed. Generated files are read from their build folder."""

    def __init__(self, checkout: Path, compile_commands: Path) -> None:
        self._checkout = checkout.resolve()
        self._build_dir = compile_commands.resolve().parent
        self.name = self._checkout.name
        self.tree = fresh(f"clone-{self.name}")
        self.git("clone", "-q", "--shared", self._checkout, ".")
        self.head = self.git("rev-parse", "HEAD")[0]
        records = [record for record in json.loads(compile_commands.read_bytes()) if record["file"].endswith(".cu")]
        units = {unit.source: unit for unit in map(self._unit, records)}
        self._units = list(units.values())

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("checkout", type=Path, help="a git checkout, which is left as it is")
        parser.add_argument("compile_commands", type=Path, help="the compile_commands.json of its build")

    def _in_the_clone(self, path: Path) -> str:
        """Returns a path relative to the checkout if the clone has it too, and an absolute one if not."""
        path = path.resolve()
        is_generated = self._build_dir != self._checkout and path.is_relative_to(self._build_dir)
        if path.is_relative_to(self._checkout) and not is_generated:
            return os.path.relpath(path, self._checkout)
        return str(path)

    def _unit(self, record: dict[str, Any]) -> Unit:
        folder = Path(record["directory"])
        words = record.get("arguments") or shlex.split(record["command"])
        words = commandline.expanded(tuple(words[1:]), lambda name: _read_if_there(folder / name))
        flags, include_dirs = [], []
        for option in commandline.parse(words).options:
            if option.name in _FOLDER_OPTIONS:
                paths = [self._in_the_clone(folder / value) for value in option.items]
                if option.name == "--include-path":
                    include_dirs += paths
                else:
                    flags += (_FOLDER_OPTIONS[option.name] + path for path in paths)
            elif option.name.startswith("-") and role_of(option.name) not in _DROPPED_ROLES:
                flags += option.words
        return Unit(self._in_the_clone(folder / record["file"]), tuple(flags), tuple(include_dirs))

    def git(self, *words: object) -> list[str]:
        return subprocess.check_output(["git", *map(str, words)], cwd=self.tree, text=True).splitlines()

    def move_to(self, commit: str) -> None:
        self.git("reset", "-q", "--hard", commit)

    def units(self) -> list[Unit]:
        """Returns the units whose source exists at the clone's commit."""
        return [unit for unit in self._units if (self.tree / unit.source).exists()]

    def write_manifest(self, units: Sequence[Unit], targets: Sequence[str], min_cuda: str) -> bool:
        """Writes build.json in the clone, and returns whether that changed it."""
        kernels = [
            {
                "name": re.sub(r"\W", "_", os.path.splitext(unit.source)[0]).strip("_"),
                "sources": [unit.source],
                "targets": targets,
                "min_cuda": min_cuda,
                "flags": unit.flags,
                "include_dirs": unit.include_dirs,
            }
            for unit in units
        ]
        text = json.dumps({"schema": "kbuild/1", "kernels": kernels}, indent=1)
        path = self.tree / "build.json"
        if _read_if_there(path) == text:
            return False
        path.write_text(text)
        return True

    def files_of(self, units: Sequence[Unit]) -> dict[Unit, set[str]]:
        """Returns the files of the clone that each unit could include, relative to the clone."""
        scanner = Scanner()
        included = {}
        for unit in units:
            folders = [str(self.tree / folder) for folder in unit.include_dirs]
            paths = map(Path, scanner.closure([str(self.tree / unit.source)], folders).files)
            included[unit] = {os.path.relpath(path, self.tree) for path in paths if path.is_relative_to(self.tree)}
        return included

    def commits(self, count: int, patterns: Sequence[str] = _CUDA_FILES) -> list[str]:
        """Returns the last commits that touch such files, the newest first."""
        return self.git("rev-list", "--first-parent", "--min-parents=1", f"-{count}", self.head, "--", *patterns)

    def stale_pairs(self, commit_count: int = 200) -> list[tuple[str, Unit]]:
        """Returns each recent commit with each unit that includes a file which that commit changed."""
        saved = WORK / f"stale-{self.name}-{self.head}-{commit_count}.json"
        if not saved.exists():
            pairs = []
            for commit in self.commits(commit_count):
                self.move_to(commit)
                lines = self.git("diff", "--name-status", "--no-renames", f"{commit}^", commit)
                statuses = {name: status for status, name in (line.split("\t") for line in lines)}
                for unit, included in self.files_of(self.units()).items():
                    if included & statuses.keys() and statuses.get(unit.source) != "A":
                        pairs.append((commit, unit.source))
            saved.write_text(json.dumps(pairs))
        by_source = {unit.source: unit for unit in self._units}
        return [(commit, by_source[source]) for commit, source in json.loads(saved.read_bytes())]
