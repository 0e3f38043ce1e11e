"""Runs a project's build with stand-ins for its compilers, and says what nvcc was asked to compile.

The build runs in a copy of the project, so that nothing made by a stand-in is ever taken for compiled code.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from kbuild.adopt.compilation import Compilation, of_command
from kbuild.cuda import releases
from kbuild.errors import KbuildError
from kbuild.system import files
from kbuild.toolchain import discover

_STAND_IN = os.path.join(os.path.dirname(__file__), "stand_in.py")
_HOST_TOOLS = (
    (
        "cc",
        "c++",
        "gcc",
        "g++",
        "clang",
        "clang++",
        f"{os.uname().machine}-linux-gnu-gcc",
        f"{os.uname().machine}-linux-gnu-g++",
    )
    if hasattr(os, "uname")
    else ()
)
_BUILT = (".o", ".so", ".a", ".obj", ".pyc")
_LARGEST_COPIED = 16 << 20
_LOG_LINES = 15


def _copy(folder: str, to: str) -> None:
    """Without what earlier builds left, which this one would take as done."""
    os.makedirs(to)
    for name, is_folder in files.listing(folder):
        path, copy = os.path.join(folder, name), os.path.join(to, name)
        inside = {child for child, _ in files.listing(path)} if is_folder else set()
        if name == ".git" or name.endswith(_BUILT) or inside & {"CMakeCache.txt", ".ninja_log"}:
            continue
        if os.path.islink(path):
            os.symlink(os.readlink(path), copy)
        elif inside & {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"} or (
            not is_folder and os.path.getsize(path) > _LARGEST_COPIED
        ):
            os.symlink(path, copy)
        elif is_folder:
            _copy(path, copy)
        elif os.path.isfile(path):
            shutil.copy(path, copy)
            # To make, a CUDA source is newer than any program that was built from it.
            if not name.lower().endswith(".cu"):
                os.utime(copy, (os.path.getmtime(path),) * 2)


def _without_installing(command: Sequence[str], scratch: str) -> list[str]:
    """What pip would install holds no compiled code, so it goes to a folder that is thrown away."""
    words = [os.path.basename(word) for word in command[:4]]
    if "install" in words and any(word.startswith("pip") for word in words[: words.index("install")]):
        kept = [word for word in command if word not in ("-e", "--editable", "--user")]
        return [*kept, "--no-deps", "--target", os.path.join(scratch, "installed")]
    if "setup.py" in words and (verb := next((word for word in command if word in ("install", "develop")), None)):
        return [*command[: command.index(verb)], "build_ext"]
    return list(command)


def _stand_ins(scratch: str) -> dict[str, str]:
    """Makes a toolkit whose nvcc is the stand-in, and returns the variables that lead a build to it."""
    home, log = Path(scratch, "cuda"), Path(scratch, "log")
    (home / "bin").mkdir(parents=True)
    log.mkdir()
    toolkit = next((one for one in discover.discover() if one.nvcc), None)
    tools = {name: found for name in _HOST_TOOLS if (found := shutil.which(name))}
    if toolkit:
        tools["nvcc"] = str(toolkit.nvcc)
        runtime = next((folder for folder in toolkit.include_dirs if (folder / "cuda_runtime.h").exists()), None)
        for name, folder in (
            ("include", runtime),
            *((name, folder) for folder in toolkit.library_dirs[:1] for name in ("lib", "lib64")),
        ):
            if folder:
                (home / name).symlink_to(folder)
    release = releases.known()[-1]
    version = f"Cuda compilation tools, release {release}, V{release}.0"
    settings = {
        "tools": tools,
        "path": os.environ.get("PATH", ""),
        "log": str(log),
        "version": version,
        "scratch": scratch,
    }
    (home / "settings.json").write_text(json.dumps(settings))
    for name in {*tools, "nvcc"}:
        command = shlex.join([sys.executable, "-I", "-S", _STAND_IN, str(home / "settings.json"), name])
        (home / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (home / "bin" / name).chmod(0o755)
    variables = dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"), str(home))
    variables |= dict.fromkeys(("CUDACXX", "NVCC", "PYTORCH_NVCC"), str(home / "bin/nvcc"))
    variables |= {name: str(home / "bin" / tool) for name, tool in (("CC", "cc"), ("CXX", "c++")) if tool in tools}
    variables |= {"PATH": f"{home / 'bin'}{os.pathsep}{settings['path']}", "TMPDIR": scratch, "CCACHE_DISABLE": "1"}
    return variables | {"MAKEFLAGS": f"{os.environ.get('MAKEFLAGS', '')} -k".strip()}


def record(
    command: Sequence[str], project: str, arches: Sequence[str], warn: Callable[[str], object]
) -> list[Compilation]:
    """`arches` stand in for the GPU that many builds ask about."""
    if not _HOST_TOOLS:
        raise KbuildError("recording a build needs Linux or macOS; pass a compile_commands.json instead")
    with tempfile.TemporaryDirectory(prefix="kbuild-", ignore_cleanup_errors=True) as made:
        scratch = os.path.realpath(made)
        above, parent = os.path.join(scratch, "above"), os.path.dirname(project)
        copy = os.path.join(above, os.path.basename(project))
        _copy(project, copy)
        for name, _ in files.listing(parent):
            if name != os.path.basename(project):
                os.symlink(os.path.join(parent, name), os.path.join(above, name))
        here = os.path.normpath(os.path.join(copy, os.path.relpath(os.path.realpath(os.getcwd()), project)))
        os.makedirs(here, exist_ok=True)
        environment = {**os.environ, **_stand_ins(scratch), "PWD": here}
        if arches:
            numbers = [arch.removeprefix("sm_") for arch in arches]
            dotted = (
                f"{digits[:-1]}.{digits[-1]}{name[len(digits) :]}" for name in numbers if (digits := name.rstrip("af"))
            )
            environment |= {"TORCH_CUDA_ARCH_LIST": ";".join(dotted), "CUDAARCHS": ";".join(numbers)}
        words = [
            copy + word[len(project) :] if files.is_within(word, project) else word
            for word in _without_installing(command, scratch)
        ]
        done = subprocess.run(
            words, cwd=here, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

        def place(path: str) -> str:
            return os.path.normpath(parent + path[len(above) :]) if files.is_within(path, above) else path

        seen = sorted(json.loads(path.read_bytes()) for path in Path(scratch, "log").iterdir())
        found = [one for folder, arguments in seen for one in of_command(folder, arguments, project, place)]
    found = [one._replace(flags=tuple(flag.replace(copy, ".") for flag in one.flags)) for one in sorted(found)]
    said = "\n".join(os.fsdecode(done.stdout).replace(copy, project).splitlines()[-_LOG_LINES:])
    if not found:
        raise KbuildError(
            f"`{shlex.join(command)}` compiled nothing with nvcc, and ended with status {done.returncode}:\n{said}"
        )
    if done.returncode:
        warn(f"the build ended with status {done.returncode}, so it may have more sources. It said:\n{said}")
    return found
