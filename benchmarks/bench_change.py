"""Plants faults in a project, one at a time, and times `verify --since HEAD --budget` with an empty cache.

Each fault is on one target or one release, but for a header that two releases lack. It goes at the start of a function,
in a file that a seeded choice picks. A run is stopped once it has reported a failing trial, since the rest of the
budget cannot take that back. It installs every nvcc from 12.4 on, and exits 1 if it misses two faults.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from common import KBUILD, fresh
from user_project import Project

from kbuild.cuda import flags, releases
from kbuild.nvcc.toolkits import install, libraries

_FLOOR = releases.named("12.4")
_TARGETS = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90"]
_IDENTITY = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
# Where a fault goes. A template's faults depend on its use, so only kernels that are no template are taken.
_KERNEL = re.compile(r"\n\n(?:static )?__global__ void [^;{}<>#]*\)\s*\{")
_FUNCTION = re.compile(r"^(?!.*(?:constexpr|#)).*__device__.*\) \{$", re.M)
_START_OF_FILE = re.compile(r"\A")


class Fault(NamedTuple):
    kind: str
    place: re.Pattern[str]  # the code goes on a line of its own, after a match
    code: str
    blamed: str  # a pattern of the release or the target that must be blamed


FAULTS = [
    Fault("an instruction that the oldest target lacks", _KERNEL, 'asm volatile("cp.async.commit_group;");', "sm_75"),
    Fault("an intrinsic that the oldest target lacks", _KERNEL, "__reduce_add_sync(~0u, 1);", "sm_75"),
    Fault("a typo under a test of the target", _FUNCTION, "#if __CUDA_ARCH__ == 860\nnope;\n#endif", "sm_86"),
    Fault("an assertion on one target", _FUNCTION, "#if __CUDA_ARCH__ == 900\nstatic_assert(0);\n#endif", "sm_90"),
    Fault("a typo under a test of the release", _FUNCTION, "#if CUDART_VERSION / 10 == 1301\nnope;\n#endif", "13.1"),
    Fault("a version test in code", _FUNCTION, "static_assert(CUDART_VERSION != 12060);", "12.6"),
    Fault(
        "a runtime function that the floor lacks",
        _FUNCTION,
        "(void) sizeof(&cudaGetDriverEntryPointByVersion);",
        "12.4",
    ),
    Fault(
        "too much shared memory on one target",
        _KERNEL,
        "#if __CUDA_ARCH__ == 890\n__shared__ volatile float big[20000]; big[threadIdx.x] = 1;\n#endif",
        "sm_89",
    ),
    Fault("a header that came in 12.8", _START_OF_FILE, "#include <cuda_fp4.h>", "12.[46]"),
    Fault(
        "an error of the host pass on one release",
        _FUNCTION,
        "#if !defined(__CUDA_ARCH__) && CUDART_VERSION == 12090\nnope;\n#endif",
        "12.9",
    ),
]


def _first_failure(tree: Path, budget: float) -> str:
    command = [*KBUILD, "verify", "build.json", "--since=HEAD", f"--budget={budget}", "--jobs=2"]
    environment = {**os.environ, "KBUILD_CACHE_DIR": str(fresh("change-cache"))}
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tree, env=environment, text=True, **merged) as process:
        failure = next((line.strip() for line in process.stdout if line.endswith(": fails\n") or "error[" in line), "")
        process.terminate()
    return failure


def main(project: Project, budget: float) -> bool:
    for release in flags.with_nvcc().since(_FLOOR):
        install.install(release, print, nvcc=True)
        libraries.install(release, ["cublas"], print)
    project.write_manifest(project.units(), _TARGETS, str(_FLOOR))
    project.git("add", "-f", "build.json")
    project.git(*_IDENTITY, "commit", "-qm", "Add a manifest")
    names = sorted(set().union(*project.files_of(project.units()).values()))
    texts = {name: (project.tree / name).read_text() for name in names if name.endswith((".cu", ".cuh"))}
    chance = random.Random(0)
    caught = 0
    for fault in FAULTS:
        name, offset = chance.choice(
            [(name, match.end()) for name in texts for match in fault.place.finditer(texts[name])]
        )
        (project.tree / name).write_text(f"{texts[name][:offset]}\n{fault.code}\n{texts[name][offset:]}")
        started_at = time.monotonic()
        failure = _first_failure(project.tree, budget)
        (project.tree / name).write_text(texts[name])
        caught += bool(re.search(fault.blamed, failure))
        print(f"{fault.kind} ({name}): {time.monotonic() - started_at:.0f} s, {failure or 'missed'}", flush=True)
    print(f"found {caught} of {len(FAULTS)}")
    return caught >= len(FAULTS) - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    Project.add_arguments(parser)
    parser.add_argument("--budget", type=float, default=600)
    arguments = parser.parse_args()
    sys.exit(not main(Project(arguments.checkout, arguments.compile_commands), arguments.budget))
