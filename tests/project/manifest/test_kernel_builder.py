import json

import pytest
from samples import NEEDS_12_9, PLAIN

BUILD = """[general]
name = "demo"
backends = ["cuda", "metal"]

[torch]
src = ["torch-ext/binding.cpp"]

[kernel.wide]
backend = "cuda"
cuda-capabilities = ["10.0a"]
cuda-minver = "12.8"  # as tested
cuda-flags = ["-DWIDE"]
include = ["include"]
depends = ["torch"]
src = ["wide.cu", "include/wide.cuh"]

[kernel.plain]
backend = "cuda"
depends = ["torch"]
src = ["plain.cu"]

[kernel.apple]
backend = "metal"
src = ["plain.metal"]
"""


def test_it_is_read_with_the_builders_defaults_and_fixed_in_place(project):
    project.write("build.toml", BUILD)
    project.write("wide.cu", "#include <torch/all.h>\n#ifdef WIDE\n#include <wide.cuh>\n#endif")
    project.write("include/wide.cuh", NEEDS_12_9)
    project.write("plain.cu", PLAIN)
    result = project.json("check", status=1)
    declared = {entry["name"]: entry["declared"] for entry in result["entries"]}
    assert (
        declared.items()
        >= {"wide_sm_100a": "12.8", "plain_sm_80": "12.6", "plain_sm_100": "12.8", "plain_sm_110": "13.0"}.items()
    )
    assert [(found["code"], found["entry"]) for found in result["diagnostics"]] == [("floor-too-low", "wide_sm_100a")]
    project.run("check", "--fix")
    assert project.read("build.toml").decode() == BUILD.replace("12.8", "12.9")


def test_a_package_that_declares_nothing_gets_a_floor(project):
    project.write("build.toml", '[general]\nname = "a"\n[kernel.k]\ncuda-capabilities = ["9.0"]\nsrc = ["k.cu"]\n')
    project.write("k.cu", "double4_32a value;\n" + PLAIN)
    project.run("check", "--fix")
    assert project.read("build.toml").endswith(b'[general.cuda]\nminver = "13.0"\n')


def test_another_tools_file_of_that_name_is_passed_over(wrong):
    wrong.write("other/build.toml", '[package]\nname = "other"')
    assert wrong.codes() == ["foreign-file", "floor-too-low"]


def test_a_device_lambda_compiles_as_it_does_in_the_builder(project, toolkit):
    project.write(
        "build.toml",
        '[general]\nname = "k"\n[kernel.k]\nbackend = "cuda"\nsrc = ["k.cu"]\ncuda-capabilities = ["9.0"]\ndepends = []',
    )
    project.write(
        "k.cu", "template <class F> __global__ void k(F f) { f(); }\nvoid run() { k<<<1, 1>>>([] __device__ () {}); }"
    )
    assert project.codes(status=0) == []
    assert project.build("--engine=nvcc")[0] == "compiled"


def build_toml(project, *kernels, framework="torch"):
    tables = (
        f"[kernel.k{number}]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in {"backend": "cuda", "depends": [], "src": ["k.cu"], **kernel}.items())
        for number, kernel in enumerate(kernels)
    )  # fmt: skip
    project.write(
        "build.toml", f'[general]\nname = "k"\nbackends = ["cuda"]\n[{framework}]\nsrc = []\n' + "".join(tables)
    )


@pytest.mark.parametrize(
    ("capabilities", "built"),
    [
        (["9.0", "9.0a"], {"sm_90a": "12.6"}),
        (["8.0", "12.0"], {"sm_80": "12.6", "sm_120": "12.8"}),
        (["9.0", "10.3a"], {"sm_90": "12.6"}),
        (["9.0+PTX", "9.0a"], {"sm_90": "12.8", "sm_90a": "12.6"}),
    ],
)
def test_the_targets_are_those_that_the_builder_picks(capabilities, built, project):
    project.write("k.cu", PLAIN)
    build_toml(project, {"cuda-capabilities": capabilities})
    assert {entry["arch"]: entry["declared"] for entry in project.json("check", status=0)["entries"]} == built


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        ({"cuda-capabilities": ["10.0a"]}, 'cuda-minver = "12.8"'),
        ({"cuda-capabilities": ["10.3a"]}, "offers none of the capabilities"),
        ({"cuda-capabilities": ["sm_90"]}, "does not read 'sm_90'"),
        ({"cuda_flags": []}, "write cuda-flags"),
    ],
)
def test_what_the_builder_rejects_does_not_pass(kernel, said, project):
    project.write("k.cu", PLAIN)
    build_toml(project, kernel)
    assert said in project.run("check", "--strict", status=1).stdout


def test_another_kernels_cutlass_and_the_common_folder_serve_every_kernel(project, toolkit, tmp_path):
    project.write("../cutlass/include/cutlass/cutlass.h", "#define THEIRS 1")
    project.write("../cutlass/CMakeLists.txt", "project(CUTLASS VERSION 2.10.0 LANGUAGES CXX)")
    project.write("csrc/common.h", "#define OURS 1")
    project.write("k.cu", '#include "common.h"\n#include <cutlass/cutlass.h>\n' + PLAIN.replace("1", "OURS + THEIRS"))
    build_toml(project, {"cuda-capabilities": ["9.0"]}, {"cuda-capabilities": ["9.0"], "depends": ["cutlass_2_10"]})
    assert "git clone --depth 1 -b v2.10.0" in project.run("check").stdout
    project.run("check", "--strict", CUTLASS_PATH=tmp_path / "cutlass")
    assert project.build(".#k0", CUTLASS_PATH=tmp_path / "cutlass")[0] == "compiled"


@pytest.mark.parametrize(("framework", "status"), [("torch", 0), ("tvm-ffi", 1)])
def test_only_a_pytorch_extension_has_relaxed_constexpr(framework, status, project, toolkit):
    project.write("k.cu", "constexpr int twice(int x) { return 2 * x; }\n" + PLAIN.replace("1", "twice(*p)"))
    build_toml(project, {"cuda-capabilities": ["9.0"]}, framework=framework)
    project.run("compile", "--engine=nvcc", status=status)
