"""Steps share one budget. Small Python programs stand in for compilers, since they take just what they are told to."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kbuild.system import memory
from kbuild.system.processes import Processes

MIB = 1 << 20
STEP = (
    "import sys, time; print(time.time()); held = b'x' * (int(sys.argv[1]) << 20); time.sleep(0.6); print(time.time())"
)


@pytest.fixture(autouse=True)
def _own_ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_folder", lambda: tmp_path)
    monkeypatch.setattr(memory, "_MOST_FOR_AN_OWNER", 0)
    monkeypatch.setenv("KBUILD_MEMORY", "500M")


def run(mebibytes, claim, program=STEP, attempts=None):
    processes = Processes(60)

    def attempt(watch):
        if attempts is not None:
            attempts.append(mebibytes)
        return processes.run([sys.executable, "-c", program, str(mebibytes)], os.curdir, os.environ, watch)

    try:
        return memory.run_within_budget(attempt, claim * MIB, lambda: False)
    finally:
        processes.close()


def most_at_once(results):
    spans = [tuple(map(float, result.stdout.split())) for result in results]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def test_steps_start_only_when_they_fit_and_one_too_big_still_runs():
    with ThreadPoolExecutor(5) as pool:
        small = [pool.submit(run, 10, 200) for _ in range(4)]
        big = pool.submit(run, 10, 900)
    assert most_at_once([future.result() for future in small]) == 2
    assert all(most_at_once([big.result(), future.result()]) == 1 for future in small)


def test_steps_that_outgrow_their_claims_back_off_and_all_succeed():
    attempts = []
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: run(300, 20, attempts=attempts), range(3)))
    assert [result.status for result in results] == [0] * 3
    assert (most_at_once(results), len(attempts) > 3) == (1, True)
    assert all(result.peak_bytes > 300 * MIB for result in results)


def test_a_step_that_is_always_killed_ends_and_says_why():
    result = run(0, 20, "import os; os.kill(os.getpid(), 9)")
    assert result.status == -signal.SIGKILL
    assert "for want of memory" in result.log


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_process_holds_no_share(tmp_path, number):
    program = f"""import pathlib, time
from kbuild.system import memory
memory._folder = lambda: pathlib.Path({str(tmp_path)!r})
memory.run_within_budget(lambda watch: time.sleep(100), 1 << 30, lambda: False)"""
    with subprocess.Popen([sys.executable, "-c", program]) as holder:
        while not memory.running_steps():
            time.sleep(0.02)
        holder.send_signal(number)
        assert run(1, 400).status == 0
        assert holder.poll() in (None, -signal.SIGKILL)
        holder.kill()


def test_commands_wait_until_the_budget_has_room_for_them(monkeypatch):
    monkeypatch.setenv("KBUILD_MEMORY", "1200M")

    def command(index):
        time.sleep(0.1 * index)
        with memory.room_for_a_command():
            start = time.time()
            time.sleep(1)
            return start, time.time()

    with ThreadPoolExecutor(5) as pool:
        spans = list(pool.map(command, range(5)))
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 3
