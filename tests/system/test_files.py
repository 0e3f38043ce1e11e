"""Paths as Windows has them, as far as its path module can stand in for it."""

import ntpath
import types

import pytest

from kbuild.system import files


@pytest.fixture(autouse=True)
def _windows(monkeypatch):
    monkeypatch.setattr(
        files, "os", types.SimpleNamespace(path=ntpath, sep="\\", getcwd=lambda: "C:\\work", fspath=str)
    )


def test_shared_files_get_forward_slashes():
    assert files.portable(files.relative("C:\\work\\pkg\\build.json", "C:\\work")) == "pkg/build.json"


def test_a_path_on_another_drive_stays_whole():
    assert files.relative("D:\\k.cu", "C:\\work") == files.display_path("D:\\k.cu") == "D:\\k.cu"
