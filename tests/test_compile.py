import json
import shutil
import sys

import pytest
from samples import NEEDS_12_9, PLAIN, cake

import kbuild
from kbuild.compiler import translate
from kbuild.compiler.engines import default_jobs
from kbuild.cuda import flags

pytestmark = pytest.mark.usefixtures("toolkit")
BINDING = (
    '#include <tvm/ffi/function.h>\nextern "C" __global__ void k(unsigned*);\nconst char* about = "__device__ x";\n'
)


def statuses(result):
    return {entry["name"]: entry["status"] for entry in result["entries"]}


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


@pytest.mark.parametrize("flag", ["-Xcicc=-O0", "-Xcompiler=-funsigned-char", "--no-such-flag"])
def test_nvrtc_refuses_a_flag_that_may_change_device_code(flag):
    with pytest.raises(translate.UntranslatableError):
        translate.for_nvrtc(flags.parse((flag,)))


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


def test_shards_are_even_and_cover_everything_once(examples):
    from kbuild.compiler import shard
    from kbuild.manifest.load import load

    entries = load(str(examples.root / "manifests/build.json")).entries
    parts = [shard.take(entries, index, 4) for index in (1, 2, 3, 4)]
    assert sorted(entry.name for part in parts for entry in part) == sorted(entry.name for entry in entries)
    assert {len(part) for part in parts} == {4, 5}
    assert examples.json("compile", "manifests#wgmma", "--shard=2/2", status=0)["entries"] == []


def test_the_default_job_count_fits_the_cgroups_memory(project):
    project.write("proc/self/cgroup", "0::/job\n")
    project.write("sys/fs/cgroup/job/memory.max", str(3 << 29))
    assert default_jobs(str(project.root)) == 1


def test_check_and_compile_from_python(examples, monkeypatch):
    monkeypatch.chdir(examples.root)
    result = kbuild.check("docs/demo")
    assert (result.ok, result.entries[0].floor, result.diagnostics[0].code) == (False, "12.9", "floor-too-low")
    (built,) = kbuild.compile("manifests#saxpy", arch="sm_90a", out="out")
    assert built.outputs == ("out/saxpy_sm_90a.cubin",)
    with pytest.raises(kbuild.SelectionError):
        kbuild.check("manifests#nothing")
    assert all(getattr(kbuild, name) for name in kbuild.__all__)


class TestLibraries:
    BINDING = """#include <tvm/ffi/function.h>
#include "answer.h"
extern "C" __global__ void k(unsigned*);
int run() { return reinterpret_cast<void*>(&k) ? ANSWER : 0; }
int version() { return CUDART_VERSION; }
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(build_cuda_version, version);
"""

    @pytest.fixture
    def package(self, project):
        project.write("k.cu", PLAIN)
        project.write("binding.cu", self.BINDING)
        project.write("answer.h", "#define ANSWER 41")
        libraries = [
            {"name": f"k_{arch}", "arch": arch, "sources": ["k.cu", "binding.cu"]} for arch in ("sm_90a", "sm_100a")
        ]
        project.write(
            "build.json", cake(*libraries, nvcc_flags=["-std=c++17"], link_flags=["-shared", "-lcudart", "-lcuda"])
        )
        return project

    def call(self, project, name, function="run"):
        script = f"import tvm_ffi; print(tvm_ffi.load_module('aot/{name}.so').{function}())"
        return int(project.run("-c", script, command=[sys.executable]).stdout)

    def info(self, project):
        return json.loads(project.read("aot/build_info.json"))

    def test_builds_merge_and_nothing_stale_stays(self, package, toolkit):
        package.run("compile", "--emit=so", "--arch=sm_90a")
        assert statuses(package.json("compile", "--emit=so", "--arch=sm_100a")) == {"k_sm_100a": "compiled"}
        version = self.call(package, "k_sm_90a", "build_cuda_version")
        assert self.info(package) == {
            "schema": "cake-build-info/1",
            "cuda": toolkit.version,
            "cudart_version": version,
            "arches": ["sm_100a", "sm_90a"],
        }
        assert len(list(package.cache.rglob("*.o"))) == 3, "the binding is compiled once"
        assert set(statuses(package.json("compile", "--emit=so")).values()) == {"cached"}

        package.write("answer.h", "#define ANSWER 42")
        package.run("compile", "--emit=so", "--arch=sm_100a")
        assert self.call(package, "k_sm_100a") == 42
        assert [path.name for path in package.root.glob("aot/*.so")] == ["k_sm_100a.so"]
        assert self.info(package)["arches"] == ["sm_100a"]

    def test_another_toolkit_replaces_the_whole_folder(self, package, release):
        release("12.8", nvcc=True)
        package.run("compile", "--emit=so", "--arch=sm_100a")
        package.run("compile", "--emit=so", "--arch=sm_90a", "--cuda=12.8")
        assert [path.name for path in package.root.glob("aot/*.so")] == ["k_sm_90a.so"]
        assert self.info(package)["cudart_version"] == self.call(package, "k_sm_90a", "build_cuda_version") == 12080

    def test_bindings_share_a_precompiled_header_and_fall_back_to_nvcc(self, package):
        package.write("second.cu", self.BINDING.replace("ANSWER", "ANSWER + 1"))
        package.write("third.cu", self.BINDING.replace("ANSWER", "max(ANSWER, 43)"))  # only nvcc has a global max
        package.write(
            "build.json",
            cake(
                *({"sources": ["k.cu", name]} for name in ("binding.cu", "second.cu", "third.cu")),
                link_flags=["-lcudart"],
            ),
        )
        spy = package.script("bin/g++", f'echo "$@" >> {package.root}/calls\nexec {shutil.which("g++")} "$@"')
        package.run("compile", "--emit=so", PATH=f"{spy.parent}:/usr/bin:/bin")
        assert package.read("calls").count(b"c++-header") == 1
        assert [self.call(package, f"k{n}_sm_100a") for n in range(3)] == [41, 42, 43]

    def test_an_nvrtc_record_is_embedded(self, package):
        declaration = (
            'extern "C" const char __tvm_ffi__cubin_k0[], __tvm_ffi__cubin_k0_end[];\n#define k __tvm_ffi__cubin_k0'
        )
        binding = self.BINDING.replace('extern "C" __global__ void k(unsigned*);', declaration)
        package.write(
            "binding.cu", binding.replace("reinterpret_cast<void*>(&k) ? ANSWER : 0", "__tvm_ffi__cubin_k0_end - k")
        )
        record = {"source": "k.cu", "options": ["-std=c++17", "-default-device", "--use_fast_math"]}
        package.write("build.json", cake({"sources": ["binding.cu"], "nvrtc": record}, link_flags=["-lcudart"]))
        assert package.json("compile", "--emit=so", status=0)["entries"][0]["engine"] == "nvrtc"
        status, cubin = package.build()
        assert (status, self.call(package, "k0_sm_100a")) == ("cached", len(cubin))
        assert cubin in package.read("aot/k0_sm_100a.so")
