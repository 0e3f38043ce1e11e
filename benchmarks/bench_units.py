"""For each entry of a manifest, the CPU time of a cold `check` and of a repeat, beside that of one `nvcc -cubin`.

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
            root, selector, runs = Path(entry.root), f"{path}#{entry.name}", []
            said = timed(nvcc_command(nvcc, entry), root, ok=(0, 1, 255)).output
            if header := logs.failure(said).missing_header:
                sys.exit(f"nvcc does not find {header}, so its time would mean nothing; put that folder on CPATH")
            for _ in range(3):
                cache = fresh("check-cache")
                commands = (nvcc_command(nvcc, entry), [*KBUILD, "check", selector], [*KBUILD, "explain", selector])
                # An entry may be one that does not build, and that takes time too.
                runs.append([cpu_seconds(command, root, cache, ok=(0, 1, 255)) for command in commands])
            peer, cold, again = map(statistics.median, zip(*runs, strict=True))
            print(f"{entry.sources[0].path} {entry.arch}: nvcc {peer:.1f} s", end=", ")
            print(f"cold {cold:.2f} s, ratio {cold / peer:.3f}; explain after it {again:.2f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
