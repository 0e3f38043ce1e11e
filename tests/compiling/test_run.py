import sys

import pytest
from samples import NEEDS_12_9, PLAIN, cake, statuses

pytestmark = pytest.mark.usefixtures("toolkit")
BINDING = (
    '#include <tvm/ffi/function.h>\nextern "C" __global__ void k(unsigned*);\nconst char* about = "__device__ x";\n'
)


@pytest.mark.parametrize("engine", ["nvcc", "nvrtc"])
def test_the_examples_build_for_all_four_targets_once(engine, examples):
    assert examples.codes("manifests", "--strict", status=0) == []
    first = examples.json("compile", "manifests", "--engine", engine, "--out=out", status=0)
    assert {(e["arch"], e["status"], e["engine"]) for e in first["entries"]} == {
        (f"sm_{n}a", "compiled", engine) for n in (90, 100, 103, 107)
    }
    assert all(examples.read(entry["outputs"][0]).startswith(b"\x7fELF") for entry in first["entries"])
    assert set(statuses(examples.json("compile", "manifests", "--engine", engine)).values()) == {"cached"}


def test_a_cubin_is_what_nvcc_gives_by_hand_and_a_binding_gives_none(project, toolkit):
    project.write("k.cu", "__global__ void k(float* p) { *p = sinf(*p) * SCALE; }")
    project.write("binding.cu", BINDING)
    conditional = [{"cuda": ">=12.9", "flags": ["-DSCALE=3"]}, {"cuda": "==12.8", "flags": ["-DSCALE=4"]}]
    project.write(
        "build.json",
        cake({"sources": ["k.cu", "binding.cu"], "nvcc_flags_if": conditional}, nvcc_flags=["--use_fast_math"]),
    )
    (entry,) = project.json("compile", "--out=out", status=0)["entries"]
    assert entry["outputs"] == ["out/k0_sm_100a.cubin"]
    assert project.read(entry["outputs"][0]) == project.by_hand(toolkit, "--use_fast_math", "-DSCALE=3")
    assert b".entry" in project.build("--emit=ptx")[1]


@pytest.mark.parametrize(("flags", "cubins"), [([], 1), (["-rdc=true"], 2)])
def test_device_functions_alone_make_a_cubin_only_under_rdc(flags, cubins, project):
    project.write("k.cu", PLAIN)
    project.write("helper.cu", "__device__ int twice(int x) { return 2 * x; }")
    project.manifest({"sources": ["k.cu", "helper.cu"], "flags": flags}, link_flags=["-lcudart"])
    assert len(project.json("compile", status=0)["entries"][0]["outputs"]) == cubins
    project.run("compile", "--emit=so")
    project.run("-c", "import ctypes; ctypes.CDLL('aot/k_sm_100a.so')", command=[sys.executable])


def test_a_floor_above_the_toolkit(project):
    project.write("k.cu", PLAIN)
    project.manifest({}, {"name": "future", "min_cuda": "99.0", "targets": ["sm_90a"]})
    assert statuses(project.json("compile", status=0)) == {"k_sm_100a": "compiled", "future_sm_90a": "skipped"}
    assert "needs CUDA 99.0" in project.json("compile", "build.json#future", status=1)["entries"][0]["reason"]
    assert "nothing is left to build" in project.run("compile", "--arch=sm_90a", status=2).stderr


def test_a_failure_says_its_cause_and_stops_nothing_else(project, release):
    release("12.8", nvcc=True)
    project.write("k.cu", NEEDS_12_9)
    project.write("plain.cu", PLAIN)
    project.manifest({}, {"name": "plain", "sources": ["plain.cu"]})
    stale = project.write("out/k_sm_100a.cubin", "from an earlier build")
    failed, built = project.json("compile", "--cuda=12.8", "--out=out", status=1)["entries"]
    assert "Illegal vector size: 8" in failed["log"]
    assert "needs CUDA 12.9" in failed["reason"]
    assert (built["status"], built["cuda"], stale.exists()) == ("compiled", "12.8", False)


def test_without_a_host_compiler_auto_means_nvrtc(project):
    project.write(
        "k.cu", "#include <cstdint>\n#include <cuda_fp8.h>\n__global__ void k(std::uint32_t* p) { *p = __int128(1); }"
    )
    project.manifest(flags=["-O3", "--compiler-options=-fPIC", "-Xfatbin=-compress-all", "--expt-relaxed-constexpr"])
    assert [(e["engine"], e["status"]) for _ in "12" for e in project.json("compile", PATH="")["entries"]] == [
        ("nvrtc", "compiled"),
        ("nvrtc", "cached"),
    ]
    assert "host compiler" in project.run("compile", "--engine=nvcc", PATH="", status=2).stderr


def test_a_crash_of_nvrtc_fails_one_entry(project):
    project.write("k.cu", PLAIN)
    project.write("crash.cu", PLAIN + "// longer, so it goes first")
    project.manifest({}, {"name": "crash", "sources": ["crash.cu"]})
    hook = "import os, sys\nsys.addaudithook(lambda e, a: e == 'open' and a[0] == 'crash.cu' and 'worker' in sys.argv[0] and os.abort())"
    site = project.write("site/sitecustomize.py", hook).parent
    result = project.json("compile", "--engine=nvrtc", "-j1", status=1, PYTHONPATH=site)
    assert statuses(result) == {"k_sm_100a": "compiled", "crash_sm_100a": "failed"}


def test_resources_are_reported_on_hits_too(project, toolkit):
    project.write(
        "k.cu", 'extern "C" __global__ void k(int* p) { __shared__ int s[64]; s[*p] = 1; __syncthreads(); *p = s[3]; }'
    )
    project.manifest()
    for status in ("compiled", "cached"):
        (entry,) = project.json("compile", "--resources")["entries"]
        (kernel,) = entry["kernels"]
        assert (entry["status"], kernel["name"], kernel["shared"], kernel["spill_stores"]) == (status, "k", 256, 0)
        assert kernel["registers"] > 0
        assert project.read(entry["outputs"][0]) == project.by_hand(toolkit)


@pytest.mark.parametrize(
    ("library", "emit"),
    [
        ({"name": "../escaped"}, "cubin"),
        ({"path": "../../escaped.so"}, "so"),
        ({"nvcc_flags": ["-DA=$(touch ../escaped)"]}, "cubin"),
    ],
)
def test_a_manifest_cannot_write_outside_the_output_folder(library, emit, project):
    project.write("k.cu", PLAIN)
    project.write("build.json", cake(library))
    project.run("compile", "--out=out", "--emit", emit, status=1)
    assert not list(project.root.parent.rglob("escaped*"))


def test_a_binding_is_known_by_the_kernels_beside_it_in_either_order(project):
    project.write("k.cu", PLAIN)
    project.write("binding.cu", '#include "generated_later.h"\n')
    for sources in (["k.cu", "binding.cu"], ["binding.cu", "k.cu"]):
        project.manifest({"sources": sources})
        assert len(project.json("compile", status=0)["entries"][0]["outputs"]) == 1
