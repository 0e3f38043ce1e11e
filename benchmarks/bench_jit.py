"""A warm JIT lookup in a new process, beside a hit in CuPy's disk cache. It needs a GPU and CuPy."""

from __future__ import annotations

import statistics
import sys
import time
from pathlib import Path

from common import fresh, report, timed

REPOSITORY = Path(__file__).parent.parent
# Both sides have a context before the clock starts, and both end with a kernel that is loaded.
OURS = """
import time
from cuda.bindings import driver
driver.cuInit(0); driver.cuDevicePrimaryCtxRetain(0)
start = time.perf_counter()
import kbuild, kbuild.api.loading
imported = time.perf_counter()
kbuild.load("manifests/build.json#rmsnorm", engine="nvrtc")["rmsnorm"]
print(imported - start, time.perf_counter() - imported)
"""
CUPY = """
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
results = []
for script in (OURS, CUPY):
    timed([sys.executable, "-c", script], REPOSITORY, environment)
    time.sleep(2)
    runs = [
        list(map(float, timed([sys.executable, "-c", script], REPOSITORY, environment).output.split()[-2:]))
        for _ in range(7)
    ]
    results.append((statistics.median(run[1] for run in runs), statistics.median(map(sum, runs))))
report("the lookup", results[0][0], "CuPy", results[1][0])
report("the lookup and the imports", results[0][1], "CuPy", results[1][1])
