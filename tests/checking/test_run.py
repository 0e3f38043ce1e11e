"""`check`, `explain` and `scan` as commands: selecting, reporting, configuring."""

import json
import os
import time

import pytest
from samples import NEEDS_12_9, PLAIN, kernel


def test_the_json_follows_the_contract(wrong):
    result = wrong.json("check", status=1)
    builds_on = ["12.9", "13.0", "13.1", "13.2", "13.3", "13.4", "13.5"]
    entry = {"manifest": "build.json", "name": "k_sm_100a", "arch": "sm_100a", "declared": "12.8", "floor": "12.9"}
    assert result["entries"] == [{**entry, "builds_on": builds_on, "certain": True, "read": True, "proved": []}]
    expected = {
        "code": "floor-too-low",
        "severity": "error",
        "entry": "k_sm_100a",
        "path": "k.cu",
        "line": 2,
        "column": 17,
    }
    assert result["diagnostics"][0].items() >= expected.items()


def test_remembered_results_follow_every_kind_of_change(project):
    project.write("k.cu", kernel("#if W\nWIDE\n#endif", "#include <w.h>"))
    header = project.write("second/w.h", "#define W 0")
    project.manifest(include_dirs=["first", "second"])
    time.sleep(2.1)  # until the files are old enough for their stamps to be trusted
    assert project.codes() == project.codes() == []
    before = header.stat()
    header.write_text("#define W 1")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.codes() == ["floor-too-low"]
    project.write("first/w.h", "#define W 0")
    assert project.codes() == []
    for path in (project.cache / "check").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert project.codes() == []


def test_many_sources_are_analysed_in_parallel_and_grouped_by_cause(project):
    for n in range(120):
        project.write(f"k{n}.cu", NEEDS_12_9 if n % 2 else PLAIN)
    project.manifest(*({"name": f"k{n}", "sources": [f"k{n}.cu"]} for n in range(120)))
    assert [found["entry"] for found in project.json("check")["diagnostics"]] == [
        f"k{n}_sm_100a" for n in range(1, 120, 2)
    ]
    assert len(project.run("check", status=1).stdout.splitlines()) < 20


@pytest.mark.parametrize("option", ["-I", "-isystem="])
def test_a_toolkits_own_include_folder_changes_no_verdict(project, toolkit, option):
    includes = "#include <cuda_runtime.h>\n#include <cuda_bf16.h>\n#include <cub/block/block_reduce.cuh>\n"
    project.write("k.cu", includes + "__global__ void k(double4_32a* p) {}\n")
    table = {"name": "plain", "sources": ["k.cu"], "targets": ["sm_80"], "min_cuda": "13.0"}
    flags = [f"{option}{folder}" for folder in toolkit.include_dirs]
    kernels = [table, {**table, "name": "with_folders", "flags": flags}]
    project.write("build.json", json.dumps({"schema": "kbuild/1", "kernels": kernels}))
    plain, with_folders = project.json("check", "--strict", status=0)["entries"]
    assert with_folders["builds_on"] == plain["builds_on"]
    assert plain["builds_on"][0] == "13.0"
