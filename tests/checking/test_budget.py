"""`check --budget` reads the telling entries first, keeps what it learnt, and says what it left."""

import sys

import pytest
from samples import NEEDS_12_9, PLAIN, WIDE

from kbuild.checking.commit import Commit
from kbuild.checking.priority import reading_order
from kbuild.project import config
from kbuild.project.manifest.load import load
from kbuild.project.sources.reader import Reader


@pytest.fixture
def project(project):
    project.write("common.cuh", "__device__ inline void put(unsigned* p) { }\n")
    for number in range(8):
        call = "put(p);" * (number == 5)
        project.write(f"k{number}.cu", f'#include "common.cuh"\n__global__ void k(unsigned* p) {{ {call} }}\n')
    project.manifest(*({"name": f"k{number}", "sources": [f"k{number}.cu"]} for number in range(8)))
    project.commit()
    return project


def test_what_is_left_is_never_certain_and_fails_only_if_strict(project):
    project.write("k0.cu", NEEDS_12_9)
    assert "left 8 entries unread" in project.run("check", "--budget=0").stdout
    project.run("check", "--budget=0", "--strict", status=1)
    entries = project.json("check", "--budget=0", status=0)["entries"]
    assert [(entry["read"], entry["certain"]) for entry in entries] == [(False, False)] * 8
    assert "left 8 entries" in project.run("check", "--budget=0", "--format=concise").stderr
    assert project.codes(status=1) == ["floor-too-low"]


def test_what_was_read_once_needs_no_time(project):
    project.run("check", "--budget=600", "build.json#k3", "--jobs=1")
    entries = project.json("check", "--budget=0", status=0)["entries"]
    assert [entry["name"] for entry in entries if entry["read"] and entry["certain"]] == ["k3_sm_100a"]


def test_the_hook_leaves_alone_what_a_change_cannot_affect(project):
    project.write("k2.cu", PLAIN)
    assert [entry["name"] for entry in project.json("check", "--changed", "--budget=0")["entries"]] == ["k2_sm_100a"]
    assert "left" not in project.run("check", "--changed", "--budget=600").stdout
    assert sum(entry["read"] for entry in project.json("check", "--budget=0")["entries"]) == 1


def order_after(project, *changed):
    commit = Commit(list(map(str, changed)), config.Config())
    return reading_order(load(str(project.root / "build.json")).entries, commit, Reader())


def test_changed_sources_come_first_and_then_the_users_of_what_changed(project):
    header = project.write("common.cuh", f"__device__ inline void put(unsigned* p) {{ {WIDE} }}\n")
    source = project.write("k7.cu", PLAIN)
    order = order_after(project, header, source)
    assert [entry.program for entry in order] == ["k7", "k5", "k0", "k1", "k2", "k3", "k4", "k6"]


def test_the_budget_is_not_spent_on_a_toolkits_own_headers(project, toolkit):
    source = project.write("k0.cu", "#include <cuda_runtime.h>\n" + PLAIN)
    flags = [f"-isystem={folder}" for folder in toolkit.include_dirs]
    project.manifest({"name": "k0", "sources": ["k0.cu"], "flags": flags})
    reader = Reader()
    reading_order(load(str(project.root / "build.json")).entries, Commit([str(source)], config.Config()), reader)
    assert str(source) in reader.seen
    assert all(path.startswith(str(project.root)) for path in reader.seen)


@pytest.mark.parametrize("edit", [{"min_cuda": "12.9"}, {"flags": ["-DX"]}, {"name": "new"}])
def test_a_kernel_that_was_edited_in_the_manifest_comes_first(project, edit):
    project.manifest(*({"name": f"k{n}", "sources": [f"k{n}.cu"], **(edit if n == 6 else {})} for n in range(8)))
    order = order_after(project, project.root / "build.json")
    assert [entry.sources[0].path for entry in order[:2]] == ["k6.cu", "k0.cu"]


def test_a_slow_target_does_not_hold_up_the_others_of_its_source(project):
    project.manifest({"sources": ["k0.cu"], "targets": ["sm_80", "sm_90", "sm_100a"]})
    stall = "lambda unit, reader: time.sleep(1e6) if unit.target == 'sm_80' else analyse(unit, reader)"
    program = f"import time, kbuild.cli, kbuild.checking.reading.workers as w; analyse = w.analyse; w.analyse = {stall}; kbuild.cli.main()"
    assert (
        "left 1 entry" in project.run("check", "--budget=8", "--jobs=2", command=[sys.executable, "-c", program]).stdout
    )


def test_a_unit_that_never_ends_is_stopped(project):
    endless = "import time, kbuild.cli, kbuild.checking.reading.workers as w; w.analyse = lambda *_: time.sleep(1e6); kbuild.cli.main()"
    assert "left 8 entries" in project.run("check", "--budget=1", command=[sys.executable, "-c", endless]).stdout


def test_a_suppression_is_not_called_unused_for_an_entry_that_was_left(project):
    project.write("k0.cu", NEEDS_12_9)
    project.manifest({"sources": ["k0.cu"], "ignore": ["floor-too-low"]})
    project.write("pyproject.toml", '[tool.kbuild.ignore]\n"build.json" = ["possibly-fails"]\n')
    assert "unused" not in project.run("check", "--budget=0").stdout


@pytest.mark.parametrize("arguments", ["--budget=nan", "--budget=-1", "--budget=5 --write-baseline", "--jobs=0"])
def test_what_makes_no_sense_is_refused(project, arguments):
    project.run("check", *arguments.split(), status=2)


def test_a_finding_in_a_shared_header_is_one_concise_line(project):
    project.write("common.cuh", "#if CUDA_VERSION >= 12000\n#endif\n__device__ void put(unsigned*) {}")
    assert project.run("check", "--format=concise").stdout.count("\n") == 1
