"""Measures each entry's CPU time for a cold `check` and for a repeat, beside the time of one `nvcc -cubin`.

usage: bench_units.py NVCC MANIFEST...

NVCC must be able to find the headers of the libraries that the entries use. The figures are medians of three runs.
A `kbuild.lock` beside a manifest is used, as it would be by any `check`.
"""

from __future__ import annotations

import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from common import KBUILD, cpu_seconds, fresh, nvcc_command, timed

from kbuild.compiling import logs
from kbuild.project.manifest.load import load


def main(nvcc: str, manifests: Sequence[str]) -> None:
    for path in map(os.path.abspath, manifests):
        for entry in load(path).entries:
            root = Path(entry.root)
            selector = f"{path}#{entry.name}"
            nvcc_output = timed(nvcc_command(nvcc, entry), root, ok=(0, 1, 255)).output
            if header := logs.failure(nvcc_output).missing_header:
                sys.exit(f"nvcc does not find {header}, so its time would mean nothing; put that folder on CPATH")
            runs = []
            for _ in range(3):
                cache = fresh("check-cache")
                commands = (nvcc_command(nvcc, entry), [*KBUILD, "check", selector], [*KBUILD, "explain", selector])
                # An entry may fail to build. The time that the failure takes still counts.
                runs.append([cpu_seconds(command, root, cache, ok=(0, 1, 255)) for command in commands])
            nvcc_seconds, check_seconds, explain_seconds = map(statistics.median, zip(*runs, strict=True))
            print(f"{entry.sources[0].path} {entry.arch}: nvcc {nvcc_seconds:.1f} s", end=", ")
            print(f"cold {check_seconds:.2f} s, ratio {check_seconds / nvcc_seconds:.3f}", end="; ")
            print(f"explain after it {explain_seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
