"""The launcher survives a killed step, uses a cluster if it can, and records where the time went."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import servers
from launching import compare

from kbuild.system import procfs

SOURCE = "#include <vector>\nnamespace { __global__ void k(int* p) { int idle; *p = VALUE; } }\nvoid go(int* p) { k<<<1, 1>>>(p); }\n"


@pytest.fixture
def project(project, toolkit):
    project.environment |= {"KBUILD_NVCC": str(toolkit.nvcc), "KBUILD_RESUME": "0"}
    project.write("w/k.cu", SOURCE)
    return project


def runs(pid, program, word):
    try:
        words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    except OSError:
        return False
    return words[0].endswith(program) and any(candidate.endswith(word) for candidate in words)


@pytest.mark.parametrize(("program", "word"), [("cicc", ".ii"), ("cc1plus", ".cudafe1.cpp")])
def test_a_killed_step_runs_again(project, program, word):
    with project.start("-c", "-DVALUE=1", "w/k.cu", command=["kbuild-nvcc"], KBUILD_LOG="log") as launcher:
        while not (steps := [pid for pid in procfs.with_descendants([launcher.pid]) if runs(pid, program, word)]):
            assert launcher.poll() is None
            time.sleep(0.005)
        os.kill(steps[0], signal.SIGKILL)
        _, messages = launcher.communicate()
    assert (launcher.returncode, "Killed" in messages, (project.root / "k.o").exists()) == (0, False, True)
    assert b"a step was killed" in project.read("log")
    assert b"left to nvcc" not in project.read("log")


def test_steps_go_to_a_cluster_over_tls_and_its_end_costs_no_build(project, tmp_path):
    pem = tmp_path / "cluster.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*request, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    names = ("CA_FILE", "CLIENT__CERT", "CLIENT__KEY")
    project.environment |= {f"DASK_DISTRIBUTED__COMM__TLS__{name}": str(pem) for name in names}
    (tmp_path / "dask").mkdir()
    with servers.dask(tmp_path / "dask", 1, tls=pem) as cluster:
        project.environment["KBUILD_CLUSTER"] = cluster.address
        assert "cicc: sent" in compare(project, "w", "-c", "-DVALUE=1", "-lineinfo", project.root / "w/k.cu")
        project.write("k.cu", "__global__ void k() {}")
        project.manifest()
        assert "1 compiled" in project.run("compile", "--cluster", cluster.address).stdout
        cluster.workers[0].kill()
        project.write("w/other.cu", SOURCE)
        assert "the cluster is not used" in compare(project, "w", "-cubin", "-DVALUE=2", "other.cu")
    project.write("w/third.cu", SOURCE)
    project.environment["KBUILD_CLUSTER"] = f"tcp://127.0.0.1:{servers.free_port()}"
    assert "the cluster is not used" in compare(project, "w", "-cubin", "-DVALUE=3", "third.cu")


def test_profile_names_the_costly_steps_and_writes_a_trace(project):
    assert "no compile is recorded" in project.run("profile", status=2).stderr
    project.run("-c", "-DVALUE=1", "-arch=sm_90", "w/k.cu", command=["kbuild-nvcc"])
    assert "w/k.cu: cicc compute_90" in project.run("profile", "--trace=trace.json").stdout
    events = json.loads(project.read("trace.json"))["traceEvents"]
    assert {"cicc", "ptxas", "cudafe++", "the host compiler"} <= {event["cat"] for event in events}
    assert all(event["ph"] == "X" and event["dur"] > 0 for event in events)
    assert max(step["peak_bytes"] for step in project.json("profile")["steps"]) > 20 << 20
