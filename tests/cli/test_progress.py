import os
import pty
import subprocess
import sys
import time

from kbuild.cli import progress

SLOW_WORK = """
import time
from kbuild.cli import output, progress
with progress.display("compiling", 4) as tracker:
    tracker.finish("done.cu")
    tracker.start("[bold]slow\\x1b.cu")
    time.sleep(2.5)
    output.log("a message")
"""


def test_a_log_gets_a_line_now_and_then(capfd, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 0.2)
    with progress.display("compiling", 5) as tracker:
        tracker.start("a.cu")
        tracker.finish("b.cu")
        while not (line := capfd.readouterr().err):
            time.sleep(0.01)
    assert line.startswith("compiling: 1 of 5 done, about ")
    assert " left; running a.cu" in line


def test_a_terminal_gets_a_bar_in_which_names_stay_text():
    reader, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", SLOW_WORK], stderr=terminal, env={**os.environ, "TERM": "xterm"}, check=True)
    drawn = os.read(reader, 1 << 16).decode(errors="replace")
    os.close(reader)
    os.close(terminal)
    assert "1 of 4 done" in drawn
    assert "[bold]slow\ufffd" in drawn
