import json
import shutil
import sys

import pytest
from samples import PLAIN, cake, statuses

pytestmark = pytest.mark.usefixtures("toolkit")
BINDING = (
    '#include <tvm/ffi/function.h>\nextern "C" __global__ void k(unsigned*);\nconst char* about = "__device__ x";\n'
)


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


def test_a_library_that_kbuild_did_not_make_stops_the_build(project):
    project.write("k.cu", PLAIN)
    project.manifest({"targets": ["sm_90a", "sm_100a"]})
    theirs = {"aot/k_sm_100a.so": b"built by the package itself", "aot/build_info.json": b"{}"}
    for name, content in theirs.items():
        project.write(name, content)
    said = project.run("compile", "--emit=so", "--arch=sm_90a", status=2).stderr
    assert all(word in said for word in (*theirs, "--overwrite"))
    assert {f"aot/{path.name}": path.read_bytes() for path in project.root.glob("aot/*")} == theirs
    project.run("compile", "--emit=so", "--arch=sm_90a", "--overwrite")
    assert [path.name for path in project.root.glob("aot/*.so")] == ["k_sm_90a.so"]
    project.write("aot/k_sm_90a.so", project.read("aot/k_sm_90a.so") + b"signed since")
    assert "k_sm_90a.so" in project.run("compile", "--emit=so", status=2).stderr
