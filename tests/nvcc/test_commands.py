"""The ladder as the commands use it."""

import os

from kbuild.cache.store import Store

# The optimiser's work on it dwarfs the front end's.
HEAVY = """#include "shared.h"
extern "C" __global__ void k(float* p) {
  float x = p[threadIdx.x];
  #pragma unroll
  for (int i = 0; i < 420; i++) x = sinf(x + i);
  p[threadIdx.x] = x;
}
"""


def built(project, **variables):
    (entry,) = project.json("compile", "--why", status=0, **variables)["entries"]
    return entry.get("rung"), entry.get("why"), project.read(entry["outputs"][0])


def test_why_names_the_rung_here_and_from_the_shared_cache(project, toolkit, tmp_path):
    project.environment["KBUILD_REMOTE_CACHE"] = f"file://{tmp_path}/shared"
    project.write("k.cu", HEAVY)
    project.write("shared.h", "")
    project.manifest()
    rung, _, cubin = built(project)
    assert (rung, built(project)[0]) == (None, "files")
    project.write("shared.h", "// a comment\n")
    assert built(project) == ("tokens", "shared.h changed; the same tokens, so cicc and ptxas were spared", cubin)
    other = project.elsewhere(own_cache=True)
    other.write("shared.h", "inline int on_the_host() { return 1; }\n")
    assert built(other)[::2] == ("device-code", cubin)


def test_a_light_unit_gets_no_run_of_the_front_end(project, toolkit):
    project.write("k.cu", "__global__ void k() {}")
    project.manifest()
    built(project)
    project.write("k.cu", "int declared();\n__global__ void k() {}")
    assert built(project)[0] == "ptx"


def test_storing_looks_at_the_whole_cache_only_when_it_may_be_full(tmp_path, monkeypatch):
    looked, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: looked.append(path) or scandir(path))
    scans = []
    for number in range(24):
        looked.clear()
        store = Store(tmp_path, max_bytes=200_000)
        store.write(f"{number:064x}", ".o", bytes(9_000))
        store.trim()
        scans.append(bool(looked))
        assert store.usage().size <= 200_000
    assert [number for number, scanned in enumerate(scans) if scanned] == [0, 22]
