import platform
import shutil

import pytest
import tomli
from samples import NEEDS_12_9, PLAIN

MAKEFILE = """app: wide.o plain.o
\tnvcc wide.o plain.o -o app
%.o: src/%.cu
\tnvcc -c -dlto -O3 -Iinclude --compiler-options "'-fPIC'" -gencode arch=compute_100f,code=sm_100 $(if $(filter wide.o,$@),-DWIDE) $< -o $@
"""
SETUP = """import subprocess, setuptools
subprocess.run(["nvcc", "-c", "-arch=sm_90a", "k.cu", "-o", "k.o"], check=True)
setuptools.setup(name="not-to-be-installed", py_modules=[])
"""


def test_make_is_recorded_in_a_copy_and_what_it_said_compiles(project, toolkit):
    if not shutil.which("make"):
        pytest.skip("it needs make")
    project.write("Makefile", MAKEFILE)
    project.write("include/wide.cuh", "double4_32a value;\n" + NEEDS_12_9)
    project.write("src/wide.cu", "#ifdef WIDE\n#include <wide.cuh>\n#endif")
    project.write("src/plain.cu", PLAIN)
    assert "double4_32a needs CUDA 13.0 (include/wide.cuh:1)" in project.run("init", "--", "make").stdout
    assert not [*project.root.glob("*.o"), *project.root.glob("app")]
    assert project.read("kbuild.toml").count(b"-O3") == 1, "what is common stands once"
    floors = {entry["name"]: entry["declared"] for entry in project.json("check", "--strict", status=0)["entries"]}
    assert floors == {"plain_sm_100f": "12.9", "wide_sm_100f": "13.0"}
    for engine in ("nvcc", "nvrtc"):
        assert project.run("compile", "--engine", engine).stdout.splitlines()[-1].startswith("2 compiled. Took ")


def test_a_folder_with_the_name_of_the_build_tool_does_not_hide_the_command(project):
    if not shutil.which("make"):
        pytest.skip("it needs make")
    project.write("Makefile", "include make/rules.mk\n")
    project.write("make/rules.mk", "k.o: k.cu\n\tnvcc -c -arch=sm_90a k.cu\n")
    project.write("k.cu", PLAIN)
    project.run("init", "--", "make")
    assert [entry["name"] for entry in project.json("check", status=0)["entries"]] == ["k_sm_90a"]


def test_pip_installs_nothing(project):
    project.write("setup.py", SETUP)
    project.write("k.cu", PLAIN)
    project.run("init", "--", "pip", "install", ".")
    assert [entry["name"] for entry in project.json("check", status=0)["entries"]] == ["k_sm_90a"]
    project.run("show", "not-to-be-installed", command=["pip"], status=1)


def test_a_build_that_compiles_nothing_says_what_it_said(project):
    assert "no luck" in project.run("init", "--", "sh", "-c", "echo no luck", status=2).stderr
    assert "No such file" in project.run("init", "--", "no-such-program", status=2).stderr


def recorded(project, script, *options, **environment):
    done = project.run("init", "--force", *options, "--", "sh", "-ec", script, **environment)
    return tomli.loads(project.read("kbuild.toml").decode()), done


FIND_CUDA = """cmake_minimum_required(VERSION 3.10)
project(p CXX)
find_package(CUDA 11.0 REQUIRED)
list(APPEND CUDA_NVCC_FLAGS -gencode arch=compute_80,code=sm_80 -DOLD_STYLE)
cuda_add_library(p SHARED plain.cc k.cu)
"""


def test_find_cuda_is_recorded_from_a_tree_that_is_built_already(project, release):
    home = release("12.8", nvcc=True).root
    project.write("CMakeLists.txt", FIND_CUDA)
    project.write("k.cu", PLAIN)
    project.write("plain.cc", "int f();")
    runtime = home / f"targets/{platform.machine()}-linux"
    options = [f"-DCUDA_TOOLKIT_ROOT_DIR={home}", f"-DCMAKE_PREFIX_PATH={runtime}"]
    project.run("-Bbuild", "-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options, command=["cmake"])
    project.run("--build", "build", command=["cmake"])
    library = project.read("build/libp.so")
    assert "init -- cmake --build" in project.run("init", "build/compile_commands.json", status=2).stderr
    manifest, _ = recorded(project, "cmake --build build")
    assert ("-DOLD_STYLE" in manifest["flags"], manifest["links"]) == (True, {"libp.so": []})
    assert project.read("build/libp.so") == library
    assert "no work to do" in project.run("--build", "build", command=["cmake"]).stdout
    assert "clean" in project.run("init", "--force", "--real", "--", "cmake", "--build", "build", status=2).stderr


def test_the_users_toolkit_is_the_one_that_the_build_sees(project, release):
    project.write("k.cu", PLAIN)
    script = "$CUDA_HOME/bin/nvcc --version | grep 'release 12.8'; $CUDA_HOME/bin/nvcc -arch=sm_90 -c k.cu"
    assert recorded(project, script, CUDA_HOME=release("12.8", nvcc=True).root)[0]["kernels"][0]["name"] == "k"


def test_flags_from_the_environment_and_paths_for_the_host_compiler(project, toolkit):
    for name in ("a", "b", "c", "d"):
        project.write(f"{name}/{name}.h", f"#define {name.upper()} 1")
    project.write(
        "src/k.cu", "#include <a.h>\n#include <b.h>\n#include <c.h>\nint sum = A + B + C + D + E + F;\n" + PLAIN
    )
    variables = "NVCC_PREPEND_FLAGS='-DE -ccbin g++' NVCC_APPEND_FLAGS=-DF CPATH=../c PTXAS_FLAGS=-O1"
    command = "nvcc -arch=sm_90 -Xcompiler -I../a,-isystem,../b -Xcompiler '-O2 -include ../d/d.h' -c k.cu"
    _, done = recorded(project, f"cd src; {variables} {command}")
    assert ("left out -ccbin g++" in done.stderr, "left out PTXAS_FLAGS" in done.stderr) == (True, True)
    assert project.codes("--strict", status=0) == []
    project.run("compile")


def test_a_host_source_with_cudas_headers_is_part_of_the_floor(project, toolkit):
    project.write("k.cu", PLAIN)
    project.write("plain.cpp", "#include <vector>\nint f();")
    project.write("old.c", "#include <cuda.h>\nint class = CUDA_SUCCESS;")
    guard = "#if defined(__CUDACC__) || defined(__NVCC__) || __cplusplus < 202002 || !_FORTIFY_SOURCE\n#error not as built\n#endif\n"
    project.write(
        "host.cpp", f"#include <cuda_runtime.h>\n{guard}void f(cudaStream_t s, int* d) {{ cudaStreamGetDevice(s, d); }}"
    )
    host = "g++ -std=gnu++20 -O2 -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -Werror -c host.cpp plain.cpp; gcc -std=c11 -c old.c"
    _, done = recorded(project, f"nvcc -arch=sm_80 --use_fast_math -c k.cu; {host}")
    assert "no header of CUDA's: 1" in done.stderr
    floors = {entry["name"]: entry["declared"] for entry in project.json("check", "--strict", status=0)["entries"]}
    assert floors == {"host_sm_80": "12.8", "k_sm_80": "11.8", "old_sm_80": "11.8"}
    assert "3 built" in project.run("verify", "--cuda", toolkit.release).stdout


def test_what_is_linked_together(project):
    for name in "abcde":
        project.write(f"{name}.cu", PLAIN)
    project.write("vendor/libdevice.a", "__nv_relfatbin")
    project.commit()
    script = """nvcc -arch=sm_90 -dc a.cu b.cu c.cu; ar qc libab.a a.o; ar q libab.a b.o
        nvcc -arch=sm_90 -dlink c.o -o link.o; g++ -shared c.o link.o -o libc.so.1.2 -L. -lab -lm; ln -s libc.so.1.2 libc.so
        nvcc -arch=sm_90 d.cu -L. -Lvendor -lc -ldevice -o app; nvcc -arch=sm_90 -c e.cu"""
    manifest, _ = recorded(project, script)
    assert manifest["links"] == {"app": ["libc.so", "libdevice.a"], "libc.so": ["libab.a"]}
    homes = {kernel["name"]: kernel.get("linked_into", manifest.get("linked_into")) for kernel in manifest["kernels"]}
    assert homes == {"a": ["libab.a"], "b": ["libab.a"], "c": ["libc.so"], "d": ["app"], "e": []}


def test_whatever_is_left_out_or_capped_is_said(project):
    for name in ("k.cu", "unused.cu", "gen.cpp"):
        project.write(name, PLAIN)
    _, done = recorded(project, "g++ gen.cpp -o gen; ./gen; nvcc -arch=sm_60 -c k.cu")
    assert "max_cuda is 12.9: CUDA 13.0 retired the target" in done.stdout
    assert ("left out unused.cu" in done.stderr, "the build ran gen" in done.stderr) == (True, True)


def test_a_source_for_optix_is_left_out_and_no_phase_becomes_a_flag(project):
    for name in ("k.cu", "rays.cu"):
        project.write(name, PLAIN)
    manifest, done = recorded(project, "nvcc -arch=sm_90 --optix-ir rays.cu; nvcc -arch=sm_90 --link -O2 k.cu")
    assert ([kernel["name"] for kernel in manifest["kernels"]], manifest["flags"]) == (["k"], ["-O2"])
    assert "built for OptiX" in done.stderr
