"""The CPU time of `check` on a whole project, cold and after an edit of one source, beside that of `nvcc -cubin`.

usage: bench_project.py NVCC MANIFEST [SAMPLE]

NVCC must have all the manifest's targets, and find its libraries' headers. Its time for the project is estimated from a
seeded sample of the entries. The sources that took it least and most nearly the median time are edited, and put back.
"""

from __future__ import annotations

import os
import random
import statistics
import sys
from pathlib import Path

from common import KBUILD, cpu_seconds, fresh, nvcc_command, report

from kbuild.manifest.load import load


def main(nvcc: str, manifest: str, count: int) -> None:
    entries, root, cache = load(manifest).entries, Path(manifest).parent, fresh("check-cache")
    cold = cpu_seconds([*KBUILD, "check", manifest], root, cache)
    sample = random.Random(0).sample(entries, count)
    times = {entry: cpu_seconds(nvcc_command(nvcc, entry), root, cache) for entry in sample}
    error = statistics.stdev(times.values()) / count**0.5 * len(entries)
    report(
        f"cold, {len(entries)} entries", cold, f"nvcc (+-{error:.0f})", statistics.mean(times.values()) * len(entries)
    )

    sample.sort(key=times.__getitem__)
    for source in (entry.sources[0].path for entry in (sample[0], sample[count // 2])):
        users = [entry for entry in entries if entry.sources[0].path == source]
        peer = sum(cpu_seconds(nvcc_command(nvcc, entry), root, cache) for entry in users)
        content = (root / source).read_bytes()
        try:
            (root / source).write_bytes(content + b"// edited\n")
            edit = cpu_seconds([*KBUILD, "check", "--changed", source], root, cache)
        finally:
            (root / source).write_bytes(content)
        report(f"after an edit of {source}, {len(users)} entries", edit, "nvcc", peer)


if __name__ == "__main__":
    main(sys.argv[1], os.path.abspath(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 40)
