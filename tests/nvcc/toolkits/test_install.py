import importlib.util
import os
import sys

import pytest
from samples import NEEDS_12_9

from kbuild.nvcc.toolkits import installers


@pytest.fixture
def project(project, toolkit):
    project.write("k.cu", NEEDS_12_9)
    project.manifest()
    return project


def test_installs_are_atomic_shared_and_removable(project, tmp_path):
    home = {"KBUILD_TOOLCHAIN_DIR": tmp_path / "toolchains"}

    def installed():
        return [
            toolkit["cuda"]
            for toolkit in project.json("toolchain", "list", **home)["toolkits"]
            if toolkit["origin"] == "kbuild"
        ]

    assert (
        "pip could not install"
        in project.run("toolchain", "install", "11.8", status=2, PIP_NO_INDEX=1, PIP_FIND_LINKS="", **home).stderr
    )
    (tmp_path / "toolchains/.11.8.partial/left/by/a/killed/run").mkdir(parents=True)
    assert installed() == []
    both = [project.start("toolchain", "install", "11.8", **home) for _ in "12"]
    assert sum(process.communicate()[1].count("installing CUDA") for process in both) == 1
    assert (installed(), [process.returncode for process in both]) == (["11.8"], [0, 0])
    project.run("toolchain", "remove", "11.8", **home)
    assert list((tmp_path / "toolchains").iterdir()) == []
    assert "there is no CUDA 12.7" in project.run("toolchain", "install", "12.7", status=2).stderr


def test_a_python_without_pip_uses_the_one_on_the_path(project, tmp_path, monkeypatch):
    pip = project.script("bin/pip", f'PATH="{os.environ["PATH"]}" exec {sys.executable} -m pip "$@"')
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(pip.parent))
    assert installers.pip_install(tmp_path / "site", ["tomli"]) is None
    assert (tmp_path / "site/tomli").is_dir()
