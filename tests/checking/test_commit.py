"""`check --changed` fails whatever `check` fails, also where pre-commit names no file."""

import pytest
from conftest import Project
from samples import WIDE

GOOD, BAD = "#define BODY\n", f"#define BODY {WIDE}\n"


@pytest.fixture
def project(project):
    project.write("k.cu", '#include "h.cuh"\n__global__ void k(unsigned* p) { BODY }')
    project.manifest(include_dirs=["first", "second"])
    return project


def is_caught(project, change):
    project.commit()
    assert project.codes("--changed", status=0) == []
    change()
    project.git("add", "-A")
    return project.codes("--changed", status=1) == ["floor-too-low"]


def test_a_submodule_that_moves(project):
    inner = Project(project.root / "first", project.cache)
    inner.write("h.cuh", GOOD)
    inner.commit()
    assert is_caught(project, lambda: inner.write("h.cuh", BAD) and inner.commit())


def test_an_overriding_header_that_is_deleted(project):
    project.write("second/h.cuh", BAD)
    assert is_caught(project, project.write("first/h.cuh", GOOD).unlink)


def test_a_link_that_is_pointed_elsewhere(project):
    project.write("good.h", GOOD)
    project.write("bad.h", BAD)
    project.link("h.cuh", "good.h")
    assert is_caught(project, lambda: project.link("h.cuh", "bad.h"))


def test_a_new_source_that_no_entry_lists(project):
    project.write("h.cuh", GOOD)
    project.commit()
    project.write("NEW.CU", "")
    project.git("add", "-A")
    assert project.codes("--changed", status=0) == ["unlisted-source"]


def test_a_header_behind_a_link_and_two_dots_is_the_one_that_the_compiler_reads(project):
    project.write("x/y/h.cuh", '#include "../z.h"')
    project.write("x/z.h", BAD)
    project.write("z.h", GOOD)
    project.link("first", "x/y")
    assert project.codes(status=1) == ["floor-too-low"]
