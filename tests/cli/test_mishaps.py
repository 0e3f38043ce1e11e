"""What goes wrong around a run ends in a message, and leaves nothing behind."""

import signal
import sys
from pathlib import Path

import pytest
from samples import PLAIN, WIDE
from servers import wait_until

from kbuild.system.limits import usable_cores


def test_a_closed_stdout_and_an_unknown_user(wrong):
    assert "stdout is closed" in wrong.run("-c", "kbuild check >&-", command=["bash"], status=2).stderr
    assert "no such user" in wrong.run("check", status=2, KBUILD_CACHE_DIR="~nobody-at-all/cache").stderr


def test_a_locale_that_is_not_utf_8(project):
    project.write("k\xe9.cu", PLAIN)
    project.manifest({"sources": ["k\xe9.cu"]})
    assert project.codes(status=0, LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0) == []


def test_a_damaged_history_is_no_history(project, toolkit):
    project.write("k.cu", PLAIN)
    project.manifest()
    project.build()
    for book in project.cache.glob("history/*"):
        book.write_text('{"k_sm_100a k.cu cubin": [1, 2, 3, 4, 5]}')
    project.write("k.cu", PLAIN + "\n__global__ void other() {}")
    assert project.json("compile", "--why", status=0)["entries"][0]["why"] == "it was not built before"


def test_check_uses_the_configured_cache_and_no_relative_xdg_folder(wrong, tmp_path):
    elsewhere = {"KBUILD_CACHE_DIR": "", "XDG_CACHE_HOME": "relative", "HOME": tmp_path}
    wrong.run("check", status=1, **elsewhere)
    assert ((tmp_path / ".cache/kbuild/check").is_dir(), (wrong.root / "relative").exists()) == (True, False)
    wrong.write("pyproject.toml", '[tool.kbuild.cache]\ndir = ".kbuild"')
    wrong.run("check", status=1, **elsewhere)
    assert (wrong.root / ".kbuild/check").is_dir()


def _children(pid):
    return [path.name for path in Path("/proc").glob("[0-9]*") if _status(path.name)[1:2] == [str(pid)]]


def _status(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ["Z"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_check(number, project):
    for n in range(60):
        project.write(f"k{n}.cu", "__global__ void k(unsigned* p) {" + WIDE * 3000 + "}")
    project.manifest(*({"name": f"k{n}", "sources": [f"k{n}.cu"]} for n in range(60)))
    script = "from kbuild.checking.reading import workers; workers.usable_cores = lambda: 2; import kbuild.cli as c; c.main()"
    with project.start("-c", script, "check", command=[sys.executable]) as process:
        wait_until(lambda: len(_children(process.pid)) == 2, "the workers")
        workers = _children(process.pid)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    wait_until(lambda: all(_status(pid)[0] == "Z" for pid in workers), "the workers to end", 10)


def test_a_quota_of_cgroup_v1(tmp_path):
    for name, text in {
        "proc/self/cgroup": "4:cpu,cpuacct:/job",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(str(tmp_path)) == 1
