"""Tests that only the code that a kernel reaches counts, on samples whose labels nvcc confirms."""

import subprocess

import pytest
from samples import REACH, spelled


@pytest.mark.parametrize("name", REACH)
def test_only_what_a_kernel_reaches_counts(name, assess):
    emitted, source = REACH[name]
    assert spelled(assess(source)) == spelled(assess(source, thorough=True)) == ("12.9-" if emitted else "12.8-")


def test_nvcc_confirms_the_labels_on_reach(toolkit, tmp_path):
    for name, (emitted, source) in REACH.items():
        (tmp_path / "k.cu").write_text(source)
        subprocess.run([toolkit.nvcc, "-ptx", "-w", "-arch=sm_100a", "k.cu"], cwd=tmp_path, check=True)
        assert ("st.global.v8" in (tmp_path / "k.ptx").read_text()) == emitted, name
