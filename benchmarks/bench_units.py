"""For each entry of a manifest, the CPU time of a cold `check` and of a repeat, beside that of one `nvcc -cubin`.

usage: bench_units.py NVCC MANIFEST...

NVCC must be able to find the headers of the libraries that the entries use. The figures are medians of three runs.
"""

from __future__ import annotations

import os
import resource
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from common import KBUILD, WORK, fresh, timed

from kbuild.cuda import releases, targets
from kbuild.manifest.load import load


def _cpu(command: Sequence[object], root: Path, cache: Path) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    # An entry may be one that does not build, and that takes time too.
    timed(command, root, {"KBUILD_CACHE_DIR": cache}, ok=(0, 1, 255))
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main(nvcc: str, manifests: Sequence[str]) -> None:
    for path in map(os.path.abspath, manifests):
        for entry in load(path).entries:
            root, selector, runs = Path(entry.root), f"{path}#{entry.name}", []
            words = [*entry.flags.on(releases.known()[-1]), *(f"-I{folder}" for folder in entry.include_dirs)]
            compile_it = [
                nvcc,
                "-cubin",
                targets.gencode(entry.arch),
                *words,
                entry.sources[0].path,
                "-o",
                WORK / "k.cubin",
            ]
            for _ in range(3):
                cache = fresh("check-cache")
                commands = (compile_it, [*KBUILD, "check", selector], [*KBUILD, "explain", selector])
                runs.append([_cpu(command, root, cache) for command in commands])
            peer, cold, again = map(statistics.median, zip(*runs, strict=True))
            print(f"{entry.sources[0].path} {entry.arch}: nvcc {peer:.1f} s", end=", ")
            print(f"cold {cold:.2f} s, ratio {cold / peer:.2f}; explain after it {again:.2f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
