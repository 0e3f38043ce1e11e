import shutil

import pytest
from samples import NEEDS_12_9, PLAIN

CMAKE = """cmake_minimum_required(VERSION 3.24)
project(demo CXX CUDA)
add_library(kernels STATIC src/wide.cu "src/two words.cu" src/host.cpp)
target_include_directories(kernels PRIVATE include)
target_compile_definitions(kernels PRIVATE WIDTH=256 NAME="a b")
target_compile_options(kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math>)
set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES "90a;100a" POSITION_INDEPENDENT_CODE ON)
"""


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_a_cmake_project_needs_no_hand_edits(generator, project, toolkit):
    if generator != "Ninja" and not shutil.which("make"):
        pytest.skip("it needs make")
    project.write("CMakeLists.txt", CMAKE)
    project.write("include/wide.cuh", NEEDS_12_9)
    project.write(
        "src/wide.cu", "#if WIDTH == 256 && __CUDA_ARCH__ >= 1000\n#include <wide.cuh>\n#else\n" + PLAIN + "#endif"
    )
    project.write("src/two words.cu", "__global__ void other(char* p) { *p = NAME[2]; }")
    project.write("src/host.cpp", "int host;")
    options = [
        f"-DCMAKE_CUDA_COMPILER={toolkit.nvcc}",
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
        "-DCMAKE_BUILD_TYPE=Release",
    ]
    project.run("-Bbuild", "-G", generator, *options, command=["cmake"], LIBRARY_PATH=toolkit.library_dirs[0])
    project.run("init", "build/compile_commands.json")
    shutil.rmtree(project.root / "build")
    floors = {entry["name"]: entry["declared"] for entry in project.json("check", "--strict", status=0)["entries"]}
    assert floors == {
        "wide_sm_90a": "12.0",
        "wide_sm_100a": "12.9",
        "two_words_sm_90a": "12.0",
        "two_words_sm_100a": "12.8",
    }
    assert project.run("compile").stdout.endswith("4 compiled.\n")


def test_init_from_loose_sources(project):
    project.write("a/k.cu", NEEDS_12_9)
    project.write("b/k.cu", PLAIN)
    assert "--arch" in project.run("init", status=2).stderr
    assert "left out k for sm_70" in project.run("init", "--arch=sm_70,sm_100a").stderr
    assert [entry["name"] for entry in project.json("check", "--strict", status=0)["entries"]] == [
        "k_sm_100a",
        "k_2_sm_70",
        "k_2_sm_100a",
    ]
    assert "--force" in project.run("init", "--arch=sm_90", status=2).stderr
