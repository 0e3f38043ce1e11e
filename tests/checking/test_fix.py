"""Rewrites lose nothing: not an edit, a link, an owner or a mode."""

import os

import pytest
from samples import NEEDS_12_9, PLAIN

# It holds each write back, so that every run has read the file before any has replaced it.
SLOW_DISK = "import sys, time\nsys.addaudithook(lambda event, _: event == 'os.rename' and time.sleep(0.3))"


@pytest.mark.parametrize(
    ("option", "name", "mark"),
    [("--fix", "build.json", b"12.9"), ("--write-baseline", "kbuild-baseline.json", b"floor-too-low")],
)
def test_runs_at_once_keep_each_others_edits(option, name, mark, wrong):
    wrong.manifest(*({"name": f"k{n}"} for n in range(3)))
    site = wrong.write("site/sitecustomize.py", SLOW_DISK).parent
    for process in [wrong.start("check", option, f"build.json#k{n}", PYTHONPATH=site) for n in range(3)]:
        process.communicate()
    assert wrong.read(name).count(mark) == 3


def test_links_and_the_owner_stay(wrong):
    os.link(wrong.root / "build.json", wrong.root / "twin")
    wrong.write("real.json", '{"schema": "kbuild-baseline/1", "findings": {}}')
    wrong.link("kbuild-baseline.json", "real.json")
    owner = 1234 if os.getuid() == 0 else os.getuid()
    os.chown(wrong.root / "real.json", owner, -1)
    wrong.run("check", "--write-baseline")
    assert (b"floor-too-low" in wrong.read("real.json"), (wrong.root / "real.json").stat().st_uid) == (True, owner)
    wrong.run("check", "--fix", "--write-baseline")
    assert b"12.9" in wrong.read("twin")
    assert b"floor-too-low" not in wrong.read("real.json"), "what can be fixed belongs in no baseline"

    wrong.link("kbuild.toml", wrong.write("real.toml", "").name)
    wrong.run("init", "--force", "--arch=sm_100a")
    assert b"12.9" in wrong.read("real.toml")


def test_a_read_only_file_is_left_alone(wrong):
    (wrong.root / "build.json").chmod(0o444)
    assert "read-only" in wrong.run("check", "--fix", status=2).stderr
    assert b"12.9" not in wrong.read("build.json")


def test_a_damaged_baseline_can_be_written_again(wrong):
    wrong.write("kbuild-baseline.json", "{}")
    assert "--write-baseline" in wrong.run("check", status=2).stderr
    wrong.run("check", "--write-baseline")
    assert wrong.codes(status=0) == []


def test_an_emptied_manifest_does_not_pass(project):
    project.write("k.cu", PLAIN)
    project.manifest()
    project.write("other/kbuild.toml", "")
    assert "it is empty" in project.run("check", status=2).stderr


def test_the_diff_of_many_entries_applies(project):
    project.write("k.cu", NEEDS_12_9)
    project.manifest(*({"name": f"k{n}", "min_cuda": "12.8" if n % 3 else "13.0"} for n in range(50)))
    fixed = project.read("build.json").replace(b"12.8", b"12.9")
    project.write("fix.patch", project.run("check", "--diff", status=1).stdout)
    project.git("apply", "fix.patch")
    assert project.read("build.json") == fixed
