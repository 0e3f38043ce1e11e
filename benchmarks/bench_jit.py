"""Times a warm JIT lookup in a new process, beside a hit in CuPy's disk cache. It needs a GPU and CuPy."""

from __future__ import annotations

import statistics
import sys
import time
from pathlib import Path

from common import fresh, report, timed

REPOSITORY = Path(__file__).parent.parent
# Both sides have a context before the clock starts, and both end with a kernel that is loaded.
KBUILD_SCRIPT = """
import time
from cuda.bindings import driver
driver.cuInit(0); driver.cuDevicePrimaryCtxRetain(0)
start = time.perf_counter()
import kbuild, kbuild.api.loading
imported = time.perf_counter()
kbuild.load("manifests/build.json#rmsnorm", engine="nvrtc")["rmsnorm"]
print(imported - start, time.perf_counter() - imported)
"""
CUPY_SCRIPT = """
import time
start = time.perf_counter()
import cupy
spent = time.perf_counter() - start
cupy.cuda.runtime.free(0)
imported = time.perf_counter()
cupy.RawKernel(open("kernels_src/rmsnorm.cu").read(), "rmsnorm").compile()
print(spent, time.perf_counter() - imported)
"""

environment = {"KBUILD_CACHE_DIR": fresh("jit-cache"), "CUPY_CACHE_DIR": fresh("cupy-cache")}


def measure(script: str) -> tuple[float, float]:
    """Fills the cache, and returns the median time of the lookup alone and of the lookup with the imports."""
    command = [sys.executable, "-c", script]
    timed(command, REPOSITORY, environment)
    time.sleep(2)
    lookups = []
    totals = []
    for _ in range(7):
        output = timed(command, REPOSITORY, environment).output
        import_seconds, lookup_seconds = map(float, output.split()[-2:])
        lookups.append(lookup_seconds)
        totals.append(import_seconds + lookup_seconds)
    return statistics.median(lookups), statistics.median(totals)


kbuild_lookup, kbuild_total = measure(KBUILD_SCRIPT)
cupy_lookup, cupy_total = measure(CUPY_SCRIPT)
report("the lookup", kbuild_lookup, "CuPy", cupy_lookup)
report("the lookup and the imports", kbuild_total, "CuPy", cupy_total)
