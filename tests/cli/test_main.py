import sys


def test_check_starts_no_program_and_imports_nothing_heavy(wrong):
    script = """
import sys
sys.addaudithook(lambda event, _: event.startswith(("subprocess", "os.exec", "os.system", "socket")) and print("AUDIT", event))
from kbuild.cli import main
main(["check"], standalone_mode=False)
print("HEAVY", sorted({"boto3", "jsonschema", "obstore", "distributed", "kbuild.compiling"} & sys.modules.keys()))
"""
    out = wrong.run("-c", script, command=[sys.executable]).stdout
    assert "floor-too-low" in out
    assert "AUDIT" not in out
    assert "HEAVY []" in out


def test_help_has_examples_and_the_shell_completes(project):
    from kbuild.cli import COMMANDS

    for command in COMMANDS:
        assert f"kbuild {command}" in project.run(command, "--help").stdout.partition("Example")[2]
    words = {"_KBUILD_COMPLETE": "bash_complete", "COMP_WORDS": "kbuild check --arch sm_103", "COMP_CWORD": 3}
    assert "plain,sm_103a" in project.run(command=["kbuild"], **words).stdout


def test_check_needs_nothing_that_only_linux_has(wrong):
    script = """import os, signal, sys, click, shutil, subprocess, tempfile
sys.platform, sys.modules["fcntl"], sys.modules["resource"] = "win32", None, None
for module, names in ((os, "sched_getaffinity sysconf uname chown fork killpg O_NONBLOCK"), (signal, "setitimer SIGALRM SIGKILL SIGHUP")):
    for name in names.split():
        delattr(module, name)
from kbuild.cli import main
main()"""
    for arguments in (
        ["--help"],
        ["verify", "--help"],
        ["check", "--fix"],
        ["check", "--write-baseline"],
        ["explain", "build.json"],
        ["init", "--arch=10.0"],
    ):
        wrong.run("-c", script, *arguments, command=[sys.executable])


def test_help_groups_the_commands_and_a_typo_gets_a_suggestion(project):
    text = project.run("--help").stdout
    assert text.index("Read sources") < text.index("Run the compilers:\n  verify")
    assert "kbuild-nvcc" in text
    assert "did you mean compile?" in project.run("compiel", status=2).stderr
    assert project.run("explain", "-h").stdout.startswith("Usage")
