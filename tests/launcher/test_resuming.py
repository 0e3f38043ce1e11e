"""Compilers that resume after their headers write what plain ones do, and nothing of them lingers."""

import itertools
import os
import re
import signal
import time
from pathlib import Path

import pytest
from launching import compare

from kbuild.nvcc.resume import shelf

HEADER = "#include <map>\n#include <string>\n#include <vector>\ninline __device__ void warns() { int idle; }\n"
SOURCE = '#include "{name}.h"\nnamespace {{ __global__ void k(int* p) {{ *p = {value}; }} }}\nvoid go_{name}(int* p) {{ k<<<1, 1>>>(p); }}\n'


@pytest.fixture
def project(project, toolkit, tmp_path):
    (tmp_path / "tmp").mkdir()
    project.environment |= {
        "KBUILD_NVCC": str(toolkit.nvcc),
        "TMPDIR": str(tmp_path / "tmp"),
        "KBUILD_RESUME_IDLE": "60",
    }
    project.write("w/common.h", HEADER)
    yield project
    for pid in paused(project):
        os.kill(pid, signal.SIGKILL)


def build(project, name, *flags, value="1", depth=0, **environment):
    """Compares a source that reaches the common header through its own, and `depth` further ones."""
    headers = [f"{name}.h", *(f"{name}_{level}.h" for level in range(depth)), "common.h"]
    for header, included in itertools.pairwise(headers):
        project.write(f"w/{header}", "\n" * len(name) + f'#include "{included}"\n')
    project.write(f"w/{name}.cu", SOURCE.format(name=name, value=value))
    return compare(project, "w", "-c", *flags, f"{name}.cu", **environment)


def paused(project):
    return list(filter(None, map(shelf.process_of, Path(project.environment["TMPDIR"]).glob("kbuild-shelf-*/*"))))


@pytest.mark.parametrize("name", ["12.1", "13.5"])
def test_sources_with_other_names_share_the_paused_compilers_and_a_header(project, release, name):
    project.environment["KBUILD_NVCC"] = str(release(name, nvcc=True).nvcc)
    logs = [build(project, source, "-lineinfo") for source in ("a", "second", "the_third")]
    for tool in ("cudafe++", "cicc", "the host compiler"):
        assert f"{tool}: resumed" in logs[-1]
    assert len(paused(project)) == 2
    assert "cudafe++: resumed" in build(project, "typo", "-lineinfo", value="nope")


@pytest.mark.parametrize("flags", [["-lineinfo"], ["-Xcompiler=-g"]])
def test_sources_that_nest_their_headers_differently_share_the_paused_compilers(project, flags):
    logs = [build(project, f"depth{depth}", *flags, depth=depth) for depth in (1, 0, 3, 2)]
    sizes = [int(size.replace(",", "")) for log in logs[1:] for size in re.findall(r"([\d,]+) bytes took", log)]
    assert len(paused(project)) == 2
    assert len(sizes) == 6
    assert max(sizes) < 1.1 * min(sizes)


def test_an_edited_source_keeps_its_precompiled_header(project):
    functions = [f"int function_{index}(int value) {{ return value + {index}; }}\n" for index in range(2000)]
    for edited in (1999, 1998, 1997, 0):
        functions[edited] = functions[edited].replace("+", "-")
        project.write("w/long.cu", '#include "common.h"\n' + "".join(functions))
        log = compare(project, "w", "-c", "long.cu")
    assert "the host compiler: resumed" in log
    assert "c++-header" not in log


def test_a_killed_compiler_costs_only_time_and_an_idle_one_ends(project):
    project.environment["KBUILD_RESUME_IDLE"] = "8"
    build(project, "a")
    build(project, "b")
    for pid in paused(project):
        os.kill(pid, signal.SIGKILL)
    assert "cicc: not resumed" in build(project, "c")
    assert project.json("cache", "stats")["not_resumed"] == {"the paused compiler is gone": 2}
    assert "cicc: resumed" in build(project, "d")
    deadline = time.monotonic() + 60
    while os.listdir(project.environment["TMPDIR"]) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert (os.listdir(project.environment["TMPDIR"]), paused(project)) == ([], [])


def test_pruning_leaves_nothing_in_the_temporary_folder(project):
    build(project, "a")
    build(project, "b")
    assert paused(project)
    project.run("cache", "prune")
    assert os.listdir(project.environment["TMPDIR"]) == []


@pytest.mark.parametrize("setting", [{"KBUILD_RESUME": "0"}, {"KBUILD_MEMORY": "300M"}])
def test_nothing_is_paused_if_that_is_off_or_has_no_room(project, setting):
    for name in "ab":
        assert "cicc: resumed" not in build(project, name, **setting)
    assert paused(project) == []


def test_a_pause_after_the_module_id_is_made_is_refused_before_the_job_and_not_tried_for_ever(project):
    # Some of ggml's headers make the tool derive an id from the slot. This name looks the same in its memory.
    project.write("w/common.h", "extern int id_kbuild_slot_1;\n" + HEADER)
    logs = [build(project, name) for name in "abcd"]
    assert "".join(logs).count("cicc: not resumed: the module id is made within the headers") == 2
    assert "cicc: not resumed" not in logs[-1]
