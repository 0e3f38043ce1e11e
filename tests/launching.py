"""Runs `kbuild-nvcc` beside plain nvcc, and compares all that they write and print."""

import re
import shutil
import subprocess

_TEMPORARY_NAME = re.compile(r"/\S*?(?:tmpxft_\w+-\d+_|kbuild-[\w-]+/)")
_EM_CUDA = 190  # the ELF machine type of a cubin


def _comparable(path):
    """Returns a file's bytes. A host object is stripped of nvcc's temporary names."""
    content = path.read_bytes()
    if content.startswith(b"\x7fELF") and content[18] != _EM_CUDA:
        subprocess.run(["objcopy", "--strip-unneeded", path], check=True)
    return path.read_bytes()


def _run_and_clean(project, folder, command, environment):
    """Returns the status, the messages and the files of a command, and puts the folder back as it was."""
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    finished = project.run(command=["env", "-C", folder, *map(str, command)], status=None, **environment)
    after = [path for path in folder.rglob("*") if path.is_file()]
    contents = {str(path.relative_to(folder)): _comparable(path) for path in after}
    for path in set(after) - before.keys():
        path.unlink()
    # A line table may hold a source's time, so a file that is as it was is left alone.
    for path, content in before.items():
        if contents.get(str(path.relative_to(folder))) != content:
            path.write_bytes(content)
    return finished.returncode, finished.stdout, _TEMPORARY_NAME.sub("", finished.stderr), contents


def compare(project, folder, *arguments, **environment):
    """Asserts that the launcher does what nvcc does in the folder, and returns the launcher's log."""
    folder = project.root / folder
    folder.mkdir(parents=True, exist_ok=True)
    log = project.root.parent / "log"
    log.write_text("")
    nvcc = project.environment["KBUILD_NVCC"]
    actual = _run_and_clean(project, folder, ["kbuild-nvcc", *arguments], {**environment, "KBUILD_LOG": log})
    assert actual == _run_and_clean(project, folder, [nvcc, *arguments], environment)
    return log.read_text()


def tools_that_ran(log):
    return set(re.findall(r"\] ([\w+ ]+): ran", log))


def copy(project, source, destination):
    shutil.copytree(project.root / source, project.root / destination)
    return project.root / destination
