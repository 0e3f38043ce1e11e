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
