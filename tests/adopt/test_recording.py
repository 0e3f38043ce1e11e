import shutil

import pytest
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
        assert project.run("compile", "--engine", engine).stdout.endswith("2 compiled.\n")


def test_pip_installs_nothing(project):
    project.write("setup.py", SETUP)
    project.write("k.cu", PLAIN)
    project.run("init", "--", "pip", "install", ".")
    assert [entry["name"] for entry in project.json("check", status=0)["entries"]] == ["k_sm_90a"]
    project.run("show", "not-to-be-installed", command=["pip"], status=1)


def test_a_build_that_compiles_nothing_says_what_it_said(project):
    assert "no luck" in project.run("init", "--", "sh", "-c", "echo no luck", status=2).stderr
