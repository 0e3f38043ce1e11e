import pytest

from kbuild.errors import KbuildError
from kbuild.system import limits


def test_the_budget_and_the_free_memory_follow_the_cgroup(project):
    project.write("proc/self/cgroup", "0::/job\n")
    project.write("sys/fs/cgroup/job/memory.max", str(1000 << 20))
    project.write("sys/fs/cgroup/job/memory.stat", f"anon {300 << 20}\nfile {600 << 20}\nanon_thp 5\n")
    assert limits.memory_budget(str(project.root)) == 850 << 20
    assert limits.free_memory(str(project.root)) == 700 << 20


def test_a_setting_replaces_the_budget(monkeypatch):
    monkeypatch.setenv("KBUILD_MEMORY", "24G")
    assert limits.memory_budget() == 24 << 30
    monkeypatch.setenv("KBUILD_MEMORY", "plenty")
    with pytest.raises(KbuildError, match="KBUILD_MEMORY: 'plenty' is not a size"):
        limits.memory_budget()
