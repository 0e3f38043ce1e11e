import os
import subprocess
import sys

import pytest

from kbuild.system import cores, memory, procfs
from kbuild.system.cores import Lanes


@pytest.fixture(autouse=True)
def _an_idle_machine(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.setattr(memory, "running_steps", lambda: 0)
    monkeypatch.setattr(procfs, "other_runnable_threads", lambda: 0)
    monkeypatch.setattr(procfs, "ancestors_commands", lambda: iter([["/bin/sh", "-c", "..."]]))


def granted(lanes):
    count = 0
    while lanes.try_to_add(count):
        count += 1
    return count


@pytest.mark.parametrize(
    ("makeflags", "options", "count"), [("", {}, 8), ("", {"threads": 1}, 1), ("", {"jobs": 3}, 3), ("s -j1", {}, 1)]
)
def test_idle_cores_are_used_within_any_stated_limit(makeflags, options, count):
    assert granted(Lanes({"MAKEFLAGS": makeflags}, **options)) == count


def test_ninjas_limit_and_a_busy_machine_count(monkeypatch):
    monkeypatch.setattr(procfs, "ancestors_commands", lambda: iter([["sh"], ["/bin/ninja", "-v", "-j", "2"]]))
    assert granted(Lanes({})) == 2
    monkeypatch.setattr(procfs, "other_runnable_threads", os.cpu_count)
    assert granted(Lanes({})) == 1


def test_it_takes_only_the_free_slots_of_a_jobserver_and_gives_them_back(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    pipe = os.open(tmp_path / "fifo", os.O_RDWR | os.O_NONBLOCK)
    os.write(pipe, b"+-")
    flags = f"-j5 --jobserver-auth=fifo:{tmp_path}/fifo"
    first, second = Lanes({"MAKEFLAGS": flags}), Lanes({"MAKEFLAGS": flags})
    assert (granted(first), granted(second)) == (3, 1)
    first.close()
    second.close()
    assert sorted(os.read(pipe, 9)) == sorted(b"+-")
    os.close(pipe)


@pytest.mark.parametrize("mark", ["", "+"])
def test_a_recipe_of_make_gets_the_free_slots(tmp_path, mark):
    (tmp_path / "ask.py").write_text(
        "import os\nfrom kbuild.system.cores import Lanes\nlanes = Lanes(os.environ, threads=8)\n"
        "print([lanes.try_to_add(count) for count in range(5)].count(True))\nlanes.close()\n"
    )
    (tmp_path / "Makefile").write_text(f"all:\n\t{mark}@{sys.executable} ask.py\n")
    made = subprocess.run(["make", "-j3"], cwd=tmp_path, capture_output=True, text=True)
    assert (made.stdout, made.stderr) == ("3\n", "")
