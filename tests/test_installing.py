"""pre-commit, `init`, `matrix`, `select`, `doctor`, and installs outside the checkout."""

import shutil
import subprocess
import sys

import pytest
from conftest import GIT, REPOSITORY
from samples import PLAIN, WIDE, cake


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
            f"repos:\n- repo: {repository.as_uri()}\n  rev: v0\n  hooks:\n  - id: {name}\n",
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

    assert "loader-rejects" in project.run("run", "-a", command=["pre-commit"]).stdout, "a warning is shown"
    project.write("--strict", "a name, and no option")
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
