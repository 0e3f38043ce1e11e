"""Holds `check` to "certain implies nvcc agrees", on generated inputs. Exits 1 if it does not hold.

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

# Each alone, since what a header brings into sight comes and goes too.
_COMMON = """cuda_runtime.h cuda_fp8.h mma.h cooperative_groups.h cublas_v2.h cusolverDn.h curand_kernel.h cub/cub.cuh
    cub/block/block_reduce.cuh thrust/device_vector.h thrust/sort.h thrust/complex.h cuda/barrier cuda/std/tuple"""


def programs(first: int, count: int) -> bool:
    nvcc = install.install(releases.named(generated_programs.RELEASE), common.log).nvcc
    tally: Counter[str] = Counter()
    with ThreadPoolExecutor(usable_cores()) as pool:
        while (missing := count - tally.total() + tally["ill-formed"]) > 0:
            seeds = range(first, first := first + missing)
            made = list(map(generated_programs.program, seeds))
            verdicts = pool.map(lambda one: generated_programs.compiled(*one, nvcc), made)
            for seed, one, builds in zip(seeds, made, verdicts, strict=True):
                read = generated_programs.read(*one)
                grade = "uncertain" if read is None else "exact" if read == builds else "wrong"
                tally["ill-formed" if builds is None else grade] += 1
                if builds is not None and grade == "wrong":
                    print(f"seed {seed}: nvcc {'builds' if builds else 'rejects'} it")
    print(dict(+tally))
    return not tally["wrong"]


def _compare(job: tuple[str, list[str], str, FrontEnd]) -> generated_names.Outcome:
    title, headers, target, front = job
    outcome = generated_names.compare(headers, target, front)
    print(f"{front.release} {target} {title}: {outcome}", flush=True)
    return outcome


def names(wanted: list[str]) -> bool:
    toolkits = [install.install(releases.named(name), common.log) for name in wanted]
    jobs = []
    for front in (FrontEnd(toolkit, toolkits) for toolkit in toolkits):
        jobs += [(part.value, umbrella.headers_of(front, part), "sm_90", front) for part in Part]
        others = (name for name in ("sm_70", "sm_75", "sm_80", "sm_100a") if front.has_target(name))
        jobs += [("core", umbrella.headers_of(front, Part.CORE), target, front) for target in others]
        jobs += [(header, [header], "sm_90", front) for header in _COMMON.split()]
    outcomes = common.in_parallel(_compare, jobs)
    uses, rejected, found, doubted = (sum(column) for column in list(zip(*outcomes, strict=True))[:4])
    false_errors = sum(len(outcome.false_errors) for outcome in outcomes)
    print(f"{uses} uses, {false_errors} false errors; of {rejected} rejected, {found} certain and {doubted} possible")
    return not false_errors


if __name__ == "__main__":
    holds = programs(*map(int, sys.argv[2:])) if sys.argv[1] == "programs" else names(sys.argv[2:])
    sys.exit(not holds)
