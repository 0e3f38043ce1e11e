"""Tests on generated inputs that nvcc agrees with every verdict that `check` calls certain. Exits 1 if it does not.

usage: generated.py programs FIRST_SEED COUNT
       generated.py names RELEASE...
"""

from __future__ import annotations

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kbuild.cuda import releases
from kbuild.cuda.catalog import Part
from kbuild.nvcc.toolkits import install
from kbuild.system.limits import usable_cores
from tablegen import common, umbrella
from tablegen.frontend import FrontEnd

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import generated_names
import generated_programs

# Each header is tried alone, because the names that a header pulls in also change between releases.
_HEADERS = """cuda_runtime.h cuda_fp8.h mma.h cooperative_groups.h cublas_v2.h cusolverDn.h curand_kernel.h cub/cub.cuh
    cub/block/block_reduce.cuh thrust/device_vector.h thrust/sort.h thrust/complex.h cuda/barrier cuda/std/tuple"""


def _grade(static_verdict: bool | None, builds: bool | None) -> str:
    if builds is None:
        return "ill-formed"
    if static_verdict is None:
        return "uncertain"
    return "exact" if static_verdict == builds else "wrong"


def check_programs(first_seed: int, count: int) -> bool:
    """Grades `count` well-formed generated programs. Returns True if no certain verdict is wrong."""
    nvcc = install.install(releases.named(generated_programs.RELEASE), common.log).nvcc
    tally: Counter[str] = Counter()
    next_seed = first_seed
    remaining = count
    with ThreadPoolExecutor(usable_cores()) as pool:
        while remaining > 0:
            seeds = range(next_seed, next_seed + remaining)
            next_seed = seeds.stop
            programs = list(map(generated_programs.program, seeds))
            verdicts = pool.map(lambda program: generated_programs.compiled(*program, nvcc), programs)
            for seed, program, builds in zip(seeds, programs, verdicts, strict=True):
                grade = _grade(generated_programs.read(*program), builds)
                tally[grade] += 1
                if grade != "ill-formed":
                    remaining -= 1
                if grade == "wrong":
                    print(f"seed {seed}: nvcc {'builds' if builds else 'rejects'} it")
    print(dict(tally))
    return not tally["wrong"]


def _compare(job: tuple[str, list[str], str, FrontEnd]) -> generated_names.Outcome:
    title, headers, target, front = job
    outcome = generated_names.compare(headers, target, front)
    print(f"{front.release} {target} {title}: {outcome}", flush=True)
    return outcome


def check_names(release_names: list[str]) -> bool:
    """Grades the uses of the toolkit's names on each release. Returns True if there is no false error."""
    toolkits = [install.install(releases.named(name), common.log) for name in release_names]
    jobs = []
    for toolkit in toolkits:
        front = FrontEnd(toolkit, toolkits)
        jobs += [(part.value, umbrella.headers_of(front, part), "sm_90", front) for part in Part]
        other_targets = (name for name in ("sm_70", "sm_75", "sm_80", "sm_100a") if front.has_target(name))
        jobs += [("core", umbrella.headers_of(front, Part.CORE), target, front) for target in other_targets]
        jobs += [(header, [header], "sm_90", front) for header in _HEADERS.split()]
    outcomes = common.in_parallel(_compare, jobs)
    uses = sum(outcome.uses for outcome in outcomes)
    rejected = sum(outcome.rejected for outcome in outcomes)
    certain = sum(outcome.found for outcome in outcomes)
    possible = sum(outcome.doubted for outcome in outcomes)
    false_errors = sum(len(outcome.false_errors) for outcome in outcomes)
    print(
        f"{uses} uses, {false_errors} false errors; of {rejected} rejected, {certain} certain and {possible} possible"
    )
    return not false_errors


if __name__ == "__main__":
    passed = check_programs(*map(int, sys.argv[2:])) if sys.argv[1] == "programs" else check_names(sys.argv[2:])
    sys.exit(not passed)
