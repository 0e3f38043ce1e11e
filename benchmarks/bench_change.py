"""Plants faults in llama.cpp, one at a time, and times `verify --since HEAD --budget` with an empty cache.

usage: bench_change.py [BUDGET]

Each fault is on one target or one release, but for a header that two lack. A run is stopped once it has
reported a failing trial, since the rest of the budget cannot take that back.
It needs every nvcc from 12.4 on, which it installs, and exits 1 if it misses two.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import projects
from common import KBUILD, fresh
from histories import History

from kbuild.cuda import flags, releases
from kbuild.nvcc.toolkits import install, libraries

_FLOOR = releases.named("12.4")
_TARGETS = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90"]
_GIT = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]


class Fault(NamedTuple):
    kind: str
    file: str
    after: str  # the code goes on a line of its own, after the first brace that follows this
    code: str
    on: str  # a pattern of the release or the target that must be blamed


FAULTS = [
    Fault(
        "an instruction that the oldest target lacks",
        "common.cuh",
        "int ggml_cuda_dp4a(",
        'asm volatile("cp.async.commit_group;");',
        "sm_75",
    ),
    Fault(
        "a typo under a test of the target, in a template",
        "common.cuh",
        "float warp_reduce_max(",
        "#if __CUDA_ARCH__ == 860\nx = fmaxf(x, x.lowest);\n#endif",
        "sm_86",
    ),
    Fault(
        "a typo under a test of the release",
        "common.cuh",
        "float get_alibi_slope(",
        "#if CUDART_VERSION >= 13010 && CUDART_VERSION < 13020\nreturn nope;\n#endif",
        "13.1",
    ),
    Fault(
        "a runtime function that the floor lacks",
        "common.cuh",
        "static bool fast_fp16_hardware_available(",
        "(void) &cudaGetDriverEntryPointByVersion;",
        "12.4",
    ),
    Fault(
        "an assertion on one target, in a header of heavy units",
        "vecdotq.cuh",
        "float vec_dot_q4_0_q8_1_impl(",
        "#if __CUDA_ARCH__ == 900\nstatic_assert(vdr > 64);\n#endif",
        "sm_90",
    ),
    Fault(
        "a version test in code",
        "dequantize.cuh",
        "void dequantize_q8_0(",
        "static_assert(CUDART_VERSION != 12060);",
        "12.6",
    ),
    Fault(
        "too much shared memory on one target",
        "scale.cu",
        "void scale_f32(",
        "#if __CUDA_ARCH__ == 890\n__shared__ volatile float big[20000]; big[threadIdx.x] = 1;\n#endif",
        "sm_89",
    ),
    Fault(
        "a header that came in 12.8",
        "clamp.cu",
        "",
        "#include <cuda_fp4.h>",
        "12.[46]",
    ),
    Fault(
        "an error of the host pass on one release",
        "argmax.cu",
        "void ggml_cuda_argmax(",
        "#if !defined(__CUDA_ARCH__) && CUDART_VERSION == 12090\nctx.nope();\n#endif",
        "12.9",
    ),
    Fault(
        "an intrinsic that the oldest target lacks",
        "count-equal.cu",
        "void count_equal(",
        "dst[1] = __reduce_add_sync(~0u, 1);",
        "sm_75",
    ),
]


def _project() -> Path:
    ((_, labels),) = projects.labelled(["llama.cpp"])
    tree, unit = fresh("change"), labels["units"][0]
    shutil.copytree(projects.laid_out(labels) / "ggml", tree / "ggml")
    project = History("", "", "", (), "ggml/src/ggml-cuda/**/*.cu", tuple(unit["include_dirs"]), tuple(unit["flags"]))
    units = sorted(str(path.relative_to(tree)) for path in tree.glob(project.units))
    (tree / "build.json").write_text(project.manifest(units, _TARGETS, str(_FLOOR)))
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "as released"]):
        subprocess.run([*_GIT, *words], cwd=tree, check=True)
    print(f"{len(json.loads((tree / 'build.json').read_text())['kernels'])} units for {len(_TARGETS)} targets")
    return tree


def _first_failure(tree: Path, budget: float) -> str:
    command = [*KBUILD, "verify", "--since=HEAD", f"--budget={budget}", "--jobs=2"]
    environment = {**os.environ, "KBUILD_CACHE_DIR": str(fresh("change-cache"))}
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tree, env=environment, text=True, **merged) as process:
        found = next((line.strip() for line in process.stdout if line.endswith(": fails\n") or "error[" in line), "")
        process.terminate()
    return found


def main(budget: float) -> bool:
    for release in flags.with_nvcc().since(_FLOOR):
        install.install(release, print, nvcc=True)
        libraries.install(release, ["cublas"], print)
    tree, found = _project(), 0
    for fault in FAULTS:
        original = (path := tree / "ggml/src/ggml-cuda" / fault.file).read_text()
        at = original.index("{", original.index(fault.after)) + 1 if fault.after else 0
        path.write_text(f"{original[:at]}\n{fault.code}\n{original[at:]}")
        started, line = time.monotonic(), _first_failure(tree, budget)
        path.write_text(original)
        found += bool(re.search(fault.on, line))
        print(
            f"{fault.kind} ({fault.file}, {fault.on}): {time.monotonic() - started:.0f} s, {line or 'missed'}",
            flush=True,
        )
    print(f"found {found} of {len(FAULTS)}")
    return found >= len(FAULTS) - 1


if __name__ == "__main__":
    sys.exit(not main(float(sys.argv[1]) if sys.argv[1:] else 600))
