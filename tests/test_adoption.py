"""pre-commit, `init`, `matrix`, `select`, `doctor`, and installs outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import REPOSITORY
from samples import NEEDS_12_9, PLAIN, WIDE, cake

GIT = ["git", "-c", "user.name=kbuild tests", "-c", "user.email=tests@example.invalid"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that uncommitted changes are tested too."""
    if not shutil.which("git"):
        pytest.skip("it needs git")
    folder = tmp_path_factory.mktemp("kbuild")
    shutil.copytree(REPOSITORY / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".pre-commit-hooks.yaml"):
        shutil.copy(REPOSITORY / name, folder)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "kbuild"], ["tag", "v0"]):
        subprocess.run([*GIT, *command], cwd=folder, check=True)
    return folder


def test_the_hooks_with_real_pre_commit_and_git(project, repository):
    def hook(name):
        project.write(
            ".pre-commit-config.yaml",
            f"repos:\n- repo: {repository.as_uri()}\n  rev: v0\n  hooks:\n  - id: {name}\n    verbose: true\n",
        )

    def commit(status):
        project.run("add", "-A", command=GIT)
        return project.run("commit", "-m", "change", command=GIT, status=status).stderr

    project.environment["PRE_COMMIT_HOME"] = str(project.cache.parent / "pre-commit")
    project.write("pkg/k.cu", '#include "outer.cuh"\n__global__ void k(unsigned* p) { put(p); }')
    project.write("pkg/outer.cuh", '#include "inner.cuh"')
    project.write("pkg/inner.cuh", "__device__ void put(unsigned* p) { *p = 1; }")
    project.write("pkg/other.cu", PLAIN)
    project.write("pkg/build.json", cake({}, {"sources": ["other.cu"]}))
    hook("kbuild-check")
    project.run("init", "-q", command=GIT)
    project.run("install", command=["pre-commit"])
    assert "Checked 2 entries" in commit(0)

    project.write("notes.txt", "nothing to do with kernels")
    assert "Checked" not in commit(0)
    project.write("pkg/inner.cuh", f"__device__ void put(unsigned* p) {{ {WIDE} }}")
    said = commit(1)
    assert "floor-too-low" in said
    assert "Checked 1 entry" in said
    hook("kbuild-fix")
    assert "files were modified" in commit(1)
    commit(0)
    (project.root / "pkg/other.cu").unlink()
    assert "missing-source" in commit(1)


@pytest.mark.parametrize(("python", "route"), [("3.10", "wheel"), ("3.14", "git")])
def test_installed_outside_the_checkout_it_checks_and_compiles(
    python, route, examples, repository, conda_package, toolkit, tmp_path
):
    subprocess.run(
        [conda_package(f"python={python}") / "bin/python", "-m", "venv", "--without-pip", tmp_path / "venv"], check=True
    )
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, repository], check=True)
        source = next(tmp_path.glob("*.whl"))
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "-q", source], check=True
    )
    (site,) = (tmp_path / "venv/lib").glob("python3.??/site-packages")
    assert sum(path.stat().st_size for path in site.rglob("*") if path.is_file()) < 30e6
    installed = {"command": [str(tmp_path / "venv/bin/kbuild")], "CUDA_HOME": toolkit.root}
    assert examples.codes("docs/demo", "manifests", **installed) == ["floor-too-low"]
    assert examples.build("manifests#wgmma", **installed)[1].startswith(b"\x7fELF")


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


def test_matrix_finds_both_gaps_and_the_fewest_cells(project):
    project.write("k.cu", NEEDS_12_9)
    project.write("plain.cu", PLAIN)
    project.manifest({}, {"name": "p", "sources": ["plain.cu"], "targets": ["sm_90a"], "min_cuda": "12.4"})
    project.write("pyproject.toml", '[tool.kbuild.matrix]\n"13.0" = ["sm_100a"]')
    result = project.json("matrix", "--strict", status=1)
    assert [entry["name"] for entry in result["unbuilt"]] == ["p_sm_90a"]
    assert {"arch": "sm_100a", "cuda": "12.8", "entries": 0, "in_ci": False} in result["cells"]
    proposal = [{"arch": "sm_90a", "cuda": "12.4"}, {"arch": "sm_100a", "cuda": "12.8"}]
    assert json.loads(project.run("matrix", "--format=github").stdout) == {"include": proposal}
    assert len(project.json("matrix", "--cell=sm_90a:12.4")["proposal"]) == 2, (
        "the wrong floor's own cell builds nothing"
    )
    project.run("matrix", "--strict", "--cell=sm_90a:12.4,sm_100a:12.8,sm_100a:13.0")


@pytest.mark.parametrize(
    ("gpu", "cuda", "expected"),
    [
        ("B200", "13.0", "sm_100a"),
        ("B300", "13.0", "sm_100f"),
        ("B300", "12.8", "sm_100"),
        ("RTX 4090", "13.0", "sm_86"),
        ("A100", "13.0", "sm_80"),
        ("H100", "13.0", None),
    ],
)
def test_select(gpu, cuda, expected, project):
    project.write("k.cu", PLAIN)
    floors = {"sm_80": "11.8", "sm_86": "11.8", "sm_100": "12.8", "sm_100f": "12.9", "sm_100a": "12.8"}
    project.manifest({"targets": list(floors), "min_cuda": floors})
    entries = project.json("select", "--gpu", gpu, "--cuda", cuda, status=0)["entries"]
    assert [entry["arch"] for entry in entries if not entry["reason"]] == ([expected] if expected else [])


def test_doctor_says_what_to_do(project):
    out = project.run("doctor", PATH="").stdout
    assert "install g++" in out
    assert str(project.cache) in out
