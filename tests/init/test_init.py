import json
import re
import shlex
import shutil

import pytest
import tomli
from samples import NEEDS_12_9, PLAIN, statuses

CMAKE = """cmake_minimum_required(VERSION 3.24)
project(demo CXX CUDA)
add_library(kernels STATIC src/wide.cu "src/two words.cu" src/host.cpp)
target_include_directories(kernels PRIVATE include)
target_compile_definitions(kernels PRIVATE WIDTH=256 NAME="a b")
target_compile_options(kernels PRIVATE -Wall $<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math>)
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
    for engine in ("nvcc", "nvrtc"):
        assert project.run("compile", "--engine", engine).stdout.splitlines()[-1].startswith("4 compiled. Took ")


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


BY_HAND = """# Ours.
schema = "kbuild/1"

[[kernels]]
name = "kept"  # by hand
sources = ["kept.cu"]
targets = ["sm_100a"]
min_cuda = "13.0"
"""
GONE = '\n# About to go.\n[[kernels]]\nname = "gone"\nsources = ["gone.cu"]\ntargets = ["sm_100a"]\nmin_cuda = "12.8"\n'


def test_update_adds_and_drops_and_keeps_the_rest(project):
    project.write("kbuild.toml", BY_HAND + GONE)
    project.write("kept.cu", PLAIN)
    project.write("NEW.CU", NEEDS_12_9)
    assert project.codes(status=1) == ["missing-source", "unlisted-source"]
    project.run("init", "--update")
    text = project.read("kbuild.toml").decode()
    assert (text.startswith(BY_HAND), "About to go" in text, 'min_cuda = "12.9"' in text) == (True, False, True)
    assert project.codes("--strict", status=0) == []
    project.run("init", "--update")
    assert project.read("kbuild.toml").decode() == text


def test_a_windows_command_line(project):
    project.write("my src/k.cu", "#include <h.h>\n#if ON\n" + NEEDS_12_9 + "#endif")
    project.write("my inc/h.h", "")
    command = r'"C:\Program Files\CUDA\bin\nvcc.exe" -DON=1 -I"..\my inc" -arch=sm_100a -c "..\my src\k.cu" -o k.obj'
    listed = [{"directory": ".", "file": "..\\my src\\k.cu", "command": command}]
    project.run("init", project.write("build/compile_commands.json", json.dumps(listed)))
    (entry,) = project.json("check", "--strict", status=0)["entries"]
    assert entry["declared"] == "12.9"


def test_a_ceiling_has_its_reason_too(project):
    project.write("k.cu", "#include <cub/cub.cuh>\n__global__ void k(int* p) { *p = cub::Max()(1, 2); }")
    assert (
        "cub::Max was removed after CUDA 12.9; use cuda::maximum"
        in project.run("init", TORCH_CUDA_ARCH_LIST="8.9;9.0a").stdout
    )


def test_a_long_list_gets_a_line_for_each_item(project):
    project.write("k.cu", "__global__ void k() {}")
    project.run("init", "k.cu", "--arch=9.0", *(f"-DOPTION_{n}" for n in range(20)))
    assert b'  "-DOPTION_7",' in project.read("kbuild.toml").splitlines()
    assert project.codes(status=0) == []


def listing(project, *commands):
    listed = [{"directory": str(project.root), "file": text.split()[-1], "command": text} for text in commands]
    return project.write("commands.json", json.dumps(listed))


def images(toolkit, project, words):
    steps = project.run("--dryrun", "-c", *words, "k.cu", command=[str(toolkit.nvcc)]).stderr
    return sorted(re.findall(r"kind=\w+,sm=\w+", steps)), sorted(re.findall(r"cicc\b.* -arch (\w+)", steps))


@pytest.mark.parametrize(
    ("spelled", "arches"),
    [
        ("-gencode arch=compute_75,code=sm_86", "sm_86"),
        ("-gencode code=sm_86,arch=compute_80", "sm_86"),
        ("-arch compute_80 -code sm_80 -code sm_89,compute_80", "sm_80 sm_89"),
        ("--generate-code=arch=compute_90,code=[sm_90,compute_90] -gencode=arch=compute_80,code=sm_80", "sm_90 sm_80"),
        (
            "-gencode 'arch=compute_80,code=\"sm_80,sm_86\"' -gencode arch=compute_90,code=compute_90",
            "sm_80 sm_86 sm_90",
        ),
        ("--gpu-architecture=sm_80 -arch=sm_90a", "sm_90a"),
        ("-arch=compute_89", "sm_89"),
        ("-arch=sm_80 -gencode arch=compute_100f,code=sm_100", "sm_100f sm_80"),
    ],
)
def test_every_spelling_of_the_targets_means_the_same_to_nvcc(spelled, arches, project, toolkit):
    project.write("k.cu", PLAIN)
    project.run("init", listing(project, f"nvcc {spelled} -c k.cu"))
    manifest = tomli.loads(project.read("kbuild.toml").decode())
    assert manifest["targets"] == arches.split()
    assert images(toolkit, project, manifest["gencode"][0]) == images(toolkit, project, shlex.split(spelled))


def test_a_virtual_target_sets_the_macro_and_the_ceiling(project, toolkit):
    project.write("k.cu", "#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 750\n#error other code\n#endif\n" + PLAIN)
    project.write("old.cu", PLAIN)
    commands = [
        "nvcc -gencode arch=compute_75,code=sm_86 -c k.cu",
        "nvcc -gencode arch=compute_70,code=sm_86 -c old.cu",
    ]
    assert "old on sm_86: max_cuda is 12.9: the target sm_70" in project.run("init", listing(project, *commands)).stdout
    assert project.codes("--strict", status=0) == []
    assert project.run("compile", ".#k").stdout.splitlines()[-1].startswith("1 compiled. Took ")
    assert "NVRTC cannot build sm_86" in project.run("compile", ".#k", "--engine=nvrtc", status=1).stdout


def test_a_fresh_clone_lacks_generated_files_and_passes(project, toolkit):
    project.write(".gitignore", "build/\n")
    project.write("k.cu", "#include <settings.h>\n#ifndef HAVE_IT\n#error configure first\n#endif\n" + PLAIN)
    project.write("build/include/settings.h", "#define HAVE_IT")
    project.write("build/made.cu", PLAIN)
    project.commit()
    commands = (f"nvcc -arch=sm_100a -Ibuild/include -c {name}" for name in ("k.cu", "build/made.cu"))
    assert "A fresh clone lacks build" in project.run("init", listing(project, *commands)).stdout
    shutil.rmtree(project.root / "build")
    assert set(project.codes(status=0)) == {"not-generated", "possibly-fails"}
    assert statuses(project.json("compile", ".#*made*", status=None)) == {"made_sm_100a": "skipped"}
    project.run("init", "--update")
    project.write("build/include/settings.h", "#define HAVE_IT")
    project.write("build/made.cu", NEEDS_12_9)
    assert project.codes(status=1) == ["floor-too-low"]


def test_a_submodule_that_is_not_checked_out_may_replace_cccl(project):
    project.write("k.cu", "#include <cub/cub.cuh>\n__global__ void k(int* p) { *p = cub::Max()(1, 2); }")
    project.manifest(include_dirs=["third_party/cccl/cub"])
    (project.root / "third_party/cccl").mkdir(parents=True)
    assert project.codes(status=1) == ["ceiling-in-range"]
    project.write(".gitmodules", '[submodule "cccl"]\n\tpath = third_party/cccl\n')
    assert project.codes(status=0) == ["possibly-fails"]
