"""Real projects' commits, and the units that each makes stale. The repositories are cloned on first use."""

from __future__ import annotations

import itertools
import json
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from common import WORK

from kbuild.project.sources.includes import Scanner

_COMMITS = 200


class History(NamedTuple):
    name: str
    repository: str
    head: str
    paths: tuple[str, ...]  # that hold the CUDA sources and their headers
    units: str  # a glob
    include_dirs: tuple[str, ...]
    flags: tuple[str, ...]
    generate: Callable[[Path], object] = lambda _: None  # writes the sources that its build makes

    def git(self, *words: str) -> bytes:
        if not (clone := WORK / "histories" / self.name).exists():
            subprocess.run(["git", "clone", "-q", "--bare", f"https://github.com/{self.repository}", clone], check=True)
        return subprocess.check_output(["git", "-C", clone, *words])

    def lay_out(self, commit: str, tree: Path) -> None:
        shutil.rmtree(tree, ignore_errors=True)
        tree.mkdir(parents=True)
        subprocess.run(["tar", "x", "-C", tree], input=self.git("archive", commit, "--", *self.paths), check=True)
        self.generate(tree)

    def manifest(self, units: list[str], targets: list[str], min_cuda: str) -> str:
        shared = {"targets": targets, "min_cuda": min_cuda, "flags": self.flags, "include_dirs": self.include_dirs}
        names = (Path(unit).with_suffix("").as_posix().replace("/", "_").replace("-", "_") for unit in units)
        kernels = [{"name": name, "sources": [unit], **shared} for name, unit in zip(names, units, strict=True)]
        return json.dumps({"schema": "kbuild/1", "kernels": kernels}, indent=1)

    def stale_pairs(self) -> list[list[str]]:
        """Each (commit, unit) of the last commits to touch these paths, where a file that the unit includes changed."""
        if not (kept := WORK / "histories" / f"{self.name}.json").exists():
            pairs, tree = [], WORK / "histories" / f"{self.name}-tree"
            log = self.git("rev-list", "--first-parent", f"-{_COMMITS}", self.head, "--", *self.paths)
            for commit in log.decode().split():
                self.lay_out(commit, tree)
                diff = self.git("diff", "--name-status", "--no-renames", f"{commit}^", commit).decode().splitlines()
                changed = {str(tree / name): status for status, name in (line.split("\t") for line in diff)}
                scanner, folders = Scanner(), [str(tree / folder) for folder in self.include_dirs]
                for unit in sorted(tree.glob(self.units)):
                    is_stale = changed.keys() & scanner.closure([str(unit)], folders).files
                    if is_stale and changed.get(str(unit)) != "A":
                        pairs.append([commit, str(unit.relative_to(tree))])
            kept.write_text(json.dumps(pairs))
        return list(json.loads(kept.read_bytes()))


def _instances_of_faiss(tree: Path) -> None:
    """Its CMake fills in one template for each codec, metric and shape."""
    template, script = (
        tree / "faiss/gpu/impl/scan/IVFInterleavedScanKernelTemplate.cu",
        tree / "faiss/gpu/CMakeLists.txt",
    )
    if not template.exists():
        return
    lists = re.findall(r"set\((?:SUB_CODEC_TYPE|SUB_METRIC_TYPE|THREADS_AND_WARPS)([^)]*)", script.read_text())
    names = ("SUB_CODEC_TYPE", "SUB_METRIC_TYPE", "SUB_THREADS", "SUB_NUM_WARP_Q", "SUB_NUM_THREAD_Q")
    (folder := tree / "faiss/gpu/impl/generated").mkdir(exist_ok=True)
    for codec, metric, shape in itertools.product(*(re.findall('"(.*)"', listed) for listed in lists)):
        text, path = (
            template.read_text(),
            folder / (re.sub(r"\W", "", f"{codec}_{metric}_{shape.replace('|', '_')}") + ".cu"),
        )
        for name, value in zip(names, (codec, metric, *shape.split("|")), strict=True):
            text = text.replace(name, value)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)


GGML = History(
    "ggml",
    "ggml-org/ggml",
    "d99724f2",
    ("src/ggml-cuda", "include", ":(glob)src/*.h"),
    "src/ggml-cuda/**/*.cu",
    ("include", "src"),
    ("-std=c++17", "-O3", "-use_fast_math", "-extended-lambda", "-DNDEBUG", "-DGGML_SCHED_MAX_COPIES=4"),
)
GPUMD = History("GPUMD", "brucefan1983/GPUMD", "d98135de", ("src",), "src/**/*.cu", ("src",), ("-std=c++17", "-O3"))
FAISS = History(
    "faiss",
    "facebookresearch/faiss",
    "02dbb4e4",
    ("faiss",),
    "faiss/gpu/**/*.cu",
    (".",),
    ("-std=c++17", "-O3", "-DNDEBUG", "--expt-extended-lambda", "--expt-relaxed-constexpr"),
    _instances_of_faiss,
)
HISTORIES = {one.name: one for one in (GGML, GPUMD, FAISS)}
