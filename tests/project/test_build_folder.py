"""Tests projects whose build generates a header, in a folder that each developer names differently."""

import json
import shutil

import pytest

SOURCE = '#include "config.h"\n#if OLD\n#include <texture_fetch_functions.h>\n#endif\n__global__ void k() {}\n'


@pytest.fixture
def configured(project):
    project.write("out/debug/CMakeCache.txt", f"CMAKE_HOME_DIRECTORY:INTERNAL={project.root}\n")
    project.write("out/debug/include/config.h", "#define OLD 0\n")
    project.write(".gitignore", "out/\n")
    commands = []
    for name in ("a.cu", "b.cu"):
        project.write(name, SOURCE)
        command = f"nvcc -arch=sm_100a -isystem include -c ../../{name}"
        commands.append({"directory": str(project.root / "out/debug"), "file": f"../../{name}", "command": command})
    project.write("out/debug/compile_commands.json", json.dumps(commands))
    project.commit()
    project.run("init", "out/debug/compile_commands.json")
    return project


@pytest.mark.parametrize("elsewhere", ["mine", "../outside"])
def test_a_proof_rests_on_what_was_generated_and_not_on_where(configured, toolkit, elsewhere):
    project = configured
    project.run("verify", "--lock", f"--cuda={toolkit.release}")
    lock = project.read("kbuild.lock")
    shutil.move(project.root / "out/debug", project.root / elsewhere)
    result = project.json("check", f"--build-dir={elsewhere}", status=0)
    assert (result["diagnostics"], result["libraries"][0]["certain"]) == ([], True)
    assert all(entry["proved"] for entry in result["entries"])
    (project.root / "kbuild.lock").unlink()
    project.run("verify", "--lock", f"--cuda={toolkit.release}", KBUILD_BUILD_DIR=elsewhere)
    assert project.read("kbuild.lock") == lock
    project.write(f"{elsewhere}/include/config.h", "#define OLD 1\n")
    assert set(project.codes(KBUILD_BUILD_DIR=elsewhere, status=1)) == {"ceiling-in-range", "stale-proof"}


def test_a_fresh_clone_gets_one_note_with_the_command(configured, toolkit):
    configured.run("verify", "--lock", f"--cuda={toolkit.release}")
    configured.run("check")
    shutil.rmtree(configured.root / "out")
    result = configured.json("check", status=0)
    (note,) = result["diagnostics"]
    assert (note["code"], "run `cmake -B out/debug`" in note["fix"]) == ("not-generated", True)
    assert not result["libraries"][0]["certain"]
    configured.run("check", "--locked", status=1)
