"""Tests the verdict on a whole library: `explain MANIFEST`, `check --cuda` and the JSON's `libraries`."""

import pytest
from samples import NEEDS_12_9, PLAIN

USES_TWO_REMOVED_NAMES = """#include <cub/cub.cuh>
int speed(cudaDeviceProp p) { return p.clockRate; }
__global__ void k(int* p) { *p = cub::Max()(p[1], p[2]); }
int twice(cudaDeviceProp p) { return 2 * p.clockRate; }
"""


@pytest.fixture
def library(project):
    """Has a library that CUDA 13 breaks, a program that takes it, and a program that does not."""
    project.write("old.cu", USES_TWO_REMOVED_NAMES)
    project.write("k.cu", PLAIN)
    kernels = [
        {"name": "old", "sources": ["old.cu"], "max_cuda": "12.9", "linked_into": ["libx.so"]},
        {"name": "user", "linked_into": ["user"]},
        {"name": "tool", "linked_into": ["tool"]},
    ]
    project.manifest(*kernels, links={"libx.so": [], "user": ["libx.so"], "tool": []})
    return project


def libraries(project, *arguments):
    return {library["name"]: library for library in project.json("check", *arguments)["libraries"]}


def test_each_link_gets_a_verdict_with_every_cause_and_place(library):
    library.run("check")  # this stores a summary that stopped at the first cause
    for found in (libraries(library), libraries(library)):
        assert found["libx.so"]["builds_on"] == found["user"]["builds_on"] == ["12.8", "12.9"]
        assert ("13.0" in found["tool"]["builds_on"], found["user"]["certain"]) == (True, True)
        causes = found["user"]["blocked_by"]["13.0"]
        assert sorted([place["line"] for place in cause["places"]] for cause in causes) == [[2, 4], [3]]
        assert [cause["entries"] for cause in causes] == [["old_sm_100a"]] * 2
        assert "sm_100a needs CUDA 12.8" in found["tool"]["blocked_by"]["12.6"][0]["cause"]


def test_a_part_of_a_manifest_gets_no_verdict_as_a_library(library):
    assert libraries(library, "build.json#tool") == {}
    library.run("check")
    assert libraries(library, "build.json#tool") == {}


def test_explain_groups_the_causes_and_names_their_replacements(library):
    page = library.run("explain", "build.json").stdout
    assert "libx.so, user: builds on CUDA 12.8 to 12.9." in page
    assert "use cudaDeviceGetAttribute with cudaDevAttrClockRate (1 source)\n    at old.cu:2, old.cu:4\n" in page
    table = library.run("explain", "build.json", "--format=markdown").stdout.splitlines()
    assert (table[0], table[3]) == ("| CUDA | libx.so, user | tool |", "| 12.8 to 12.9 | yes | yes |")


def test_check_cuda_lists_the_work_whatever_is_declared_and_then_passes(library):
    library.run("check")
    found = library.json("check", "--cuda=13.0", status=1)["diagnostics"]
    assert sorted((finding["code"], finding["line"]) for finding in found) == [("blocked", line) for line in (2, 3, 4)]
    assert "also: old.cu:4" in library.run("check", "--cuda=13.0", status=1).stdout
    library.run("check", "--cuda=12.9")
    library.write("old.cu", NEEDS_12_9)
    library.run("check", status=1)
    assert library.codes("--cuda=13.0", status=0) == []
    library.run("check", "--cuda=12.8", status=1)
    assert library.codes("--cuda=12.4", "--strict", status=1) == ["missing-target"]
    (library.root / "k.cu").unlink()
    assert set(library.codes("--cuda=13.0", status=1)) == {"missing-source"}


def test_a_release_that_lacks_a_target_builds_the_library_only_without_it(project):
    project.write("k.cu", PLAIN)
    project.manifest({"targets": ["sm_70", "sm_90"], "min_cuda": "11.8"})
    (found,) = libraries(project).values()
    assert (found["builds_on"][-1], found["with_fewer_targets"][0]) == ("12.9", "13.0")
    assert project.codes("--cuda=13.0", "--strict", status=0) == ["missing-target"]
    project.manifest({"targets": ["all-major"], "min_cuda": "11.8"})
    (found,) = libraries(project).values()
    assert found["blocked_by"] == {}


def test_markdown_shows_a_name_as_text(project):
    project.write("k.cu", PLAIN)
    project.manifest({"linked_into": ["a|<b>"]}, links={"a|<b>": []})
    assert project.run("check", "--format=markdown").stdout.startswith("| CUDA | a\\|\\<b\\> |")
