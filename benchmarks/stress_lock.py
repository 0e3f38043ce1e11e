"""Stresses the lock file with random edits, merges and broken machines.

After each step, whatever an up-to-date proof calls certain must agree with nvcc and the linker.

usage: stress_lock.py STEPS SEED NVCC...

The kernel `sum` builds only if the numbers that it gathers from its inputs have an even sum, so any edit that a proof
overlooks changes the result. `guarded` hides faults behind version tests, in one release's headers and in its command.
`use` and `call` need a kernel and a device function from `give` and `callee`, and are judged by linking the real
programs.
"""

import collections
import functools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import KBUILD

from kbuild.nvcc.toolkits.discover import toolkit_from_nvcc_option
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.system.limits import usable_cores

SUM = """#include "outer.h"
#define NAME <computed.h>
#include NAME
#include <dep/dep.h>
#if __has_include("optional.h")
#include "optional.h"
#else
#define OPTIONAL 0
#endif
#ifndef __CUDA_ARCH__
#define ON_THE_HOST <host_pass.h>
#include ON_THE_HOST
#endif
#ifndef SHADOWS_THE_TOOLKIT
#define SHADOWS_THE_TOOLKIT 0
#endif
#ifndef SHADOWS_THE_LIBRARY
#define SHADOWS_THE_LIBRARY 0
#endif
#ifndef __CUDA_ARCH__
static_assert((OWN + INNER + COMPUTED + DEP + BEHIND + BASE + OPTIONAL + FLAG + OPTION + FORCED + HOST
    + SHADOWS_THE_TOOLKIT + SHADOWS_THE_LIBRARY) % 2 == 0, "Cannot allocate: out of memory");
#endif
__global__ void k() {}
"""
GUARDED = (
    "",
    "#if !defined(__CUDA_ARCH__) && CUDART_VERSION >= 13020 && CUDART_VERSION < 13040\nint a = nope;\n#endif",
    "#if !defined(__CUDA_ARCH__) && __CUDACC_VER_MINOR__ == 6\nint a = nope;\n#endif",
    "template <class T> void f(T p) { if constexpr (CUDART_VERSION == 12040) p->nope(); }\nvoid g() { f(0); }",
    "constexpr int minor_version = __CUDACC_VER_MINOR__;\nstatic_assert(minor_version != 2);",
    "#define AT_LEAST(v) (CUDART_VERSION >= (v))\nstatic_assert(AT_LEAST(13030) || !AT_LEAST(13010));",
    "constexpr int listed[] = {__CUDA_ARCH_LIST__};\nstatic_assert(sizeof(listed) == sizeof(int));",
    "#include <array>\nstruct Declared;\nstd::array<Declared, 2> table;",
    # These depend on what the toolkit's headers happen to include, which differs between releases.
    "#include <cooperative_groups.h>\nint refused() { return EINVAL; }",
    "#include <cooperative_groups.h>\nint last_error() { return errno; }",
    "#include <cuda_fp16.h>\nuint32_t word;",
    "#include <cuda/std/type_traits>\nint most = INT_MAX + sizeof(std::uint8_t) * 0;",
)
COMMANDS = {
    "-gencode=arch=compute_90,code=sm_90": ["sm_90"],
    "-gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_80,code=sm_80": ["sm_90", "sm_80"],
}
KERNEL = "template <class T> __global__ void fill(T* p)"
GIVE = (
    f"{KERNEL} {{}}\ntemplate __global__ void fill(int*);\n__global__ void plain(int*) {{}}",
    "__global__ void plain(int*) {}",
    "#if CUDART_VERSION != 12060\n__global__ void plain(int*) {}\n#endif",
    "__global__ void plain(float*) {}",
)
USE = (
    "__global__ void plain(int*);\nint main() { plain<<<1, 1>>>(0); }",
    f"{KERNEL};\nint main() {{ fill<int><<<1, 1>>>(0); }}",
    "int main() {}",
)
CALLEE = ("__device__ int f() { return 1; }", "__device__ int g() { return 1; }", "__device__ int both, f();")
CALL = "__device__ int f();\n__global__ void k(int* p) { *p = f(); }\nint main() {}"
FLAGS = ("-DFLAG={}", "--options-file=options", "-include=forced.h")
PROGRAMS = {"use": ("use", "give"), "call": ("call", "callee")}

State = dict[str, str | None]  # each file's text, or None if the file is absent
# Maps each input that can change to the states that it can have. The project starts in the first state of each.
SUM_INPUTS: dict[str, list[State]] = {
    "a header": [{"second/inner.h": f"#define INNER {n}"} for n in (0, 1)],
    "a shadowing header": [{"first/inner.h": text} for text in (None, "#define INNER 0", "#define INNER 1")],
    "a computed header": [{"second/computed.h": f"#define COMPUTED {n}"} for n in (0, 1)],
    "a header that shadows that": [{"first/computed.h": text} for text in (None, "#define COMPUTED 1")],
    "a computed header of the host pass": [{"second/host_pass.h": f"#define HOST {n}"} for n in (0, 1)],
    "an optional header": [{"optional.h": text} for text in (None, "#define OPTIONAL 1")],
    "a dependency": [{"vendor/dep/inner.h": f"#define DEP {n}"} for n in (0, 1)],
    "a header behind a dependency": [{"second/user_config.h": f"#define BEHIND {n}"} for n in (0, 1)],
    "a dependency behind a dependency": [{"base/base/base.h": f"#define BASE {n}"} for n in (0, 1)],
    "a file of options": [{"options": f"-DOPTION={n}"} for n in (0, 1)],
    "a forced header": [{"forced.h": f"#define FORCED {n}"} for n in (0, 1)],
    "a header of the toolkit's": [
        {"first/limits.h": text} for text in (None, "#include_next <limits.h>\n#define SHADOWS_THE_TOOLKIT 1")
    ],
    "an inner header of the C library's": [
        {"first/gnu/stubs.h": text} for text in (None, "#include_next <gnu/stubs.h>\n#define SHADOWS_THE_LIBRARY 1")
    ],
    "the source": [{"sum.cu": f"#define OWN {n}\n{SUM}"} for n in (0, 1)],
    "a flag": [{"flag": str(n)} for n in (0, 1)],
}
OTHER_INPUTS: dict[str, list[State]] = {
    "a version test": [{"guarded.cu": f"{text}\n__global__ void k() {{}}"} for text in GUARDED],
    "the command": [{"command": text} for text in COMMANDS],
    "a kernel's definition": [{"give.cu": text} for text in GIVE],
    "a launch": [{"use.cu": text} for text in USE],
    "a device function": [{"callee.cu": text} for text in CALLEE],
}
INPUTS = SUM_INPUTS | OTHER_INPUTS
FIXED_FILES: State = {
    "outer.h": "#include <inner.h>",
    "vendor/dep/dep.h": '#include "inner.h"\n#include <user_config.h>\n#include <base/base.h>',
    "pyproject.toml": '[tool.kbuild.dependencies]\ndep = "vendor"\nbase = "base"',
    "call.cu": CALL,
}
# Each breakage has a shell pattern for the host compiler's arguments, and what the compiler does when they match.
# ONCE is true only the first time.
BREAKAGES = {
    "a g++ that is too new": ("*-E*.cu*", 'echo "/opt/gcc/type_traits(9): error: bad type" >&2; exit 1'),
    "a full disk": ("*.cudafe1.cpp*", 'echo "x.cpp:1:1: fatal error: cannot write" >&2; exit 1'),
    "a compiler that is killed": ("*.cudafe1.cpp*", "ONCE && kill -9 $$"),
    "a compiler that gives up once": ("*.cudafe1.cpp*", 'ONCE && echo "x.cpp:1:1: fatal error: no" >&2 && exit 1'),
    "a save during the run": ("*sum.cu*", 'ONCE && sed -i "s/OWN 0/OWN 2/; s/OWN 1/OWN 0/; s/OWN 2/OWN 1/" sum.cu'),
}

ACTION_WEIGHTS = {"edit": 28, "lock": 7, "lock_on_a_broken_machine": 3, "lay_out_anew": 3, "merge": 1}


class Scenario:
    """Holds a git repository with a project and its lock file, and the actions that change them."""

    def __init__(self, root: Path, nvccs: list[str], rng: random.Random) -> None:
        self.root = root
        self.rng = rng
        self.toolkits = {str(toolkit.release): toolkit for toolkit in map(toolkit_from_nvcc_option, nvccs)}
        self.nvcc_verdicts: dict[object, bool] = {}
        initial_files: State = {}
        for states in INPUTS.values():
            initial_files |= states[0]
        self.write(initial_files | FIXED_FILES)
        self.git("init", "-q", "--initial-branch=main")
        self.lock()

    def read(self, name: str) -> str | None:
        path = self.root / name
        return path.read_text().strip() if path.exists() else None

    def manifest(self) -> str:
        def kernel(name: str, **keys: object) -> dict[str, object]:
            return {"name": name, "sources": [f"{name}.cu"], "targets": ["sm_90"], "min_cuda": "12.1", **keys}

        command = str(self.read("command"))
        flags = [flag.format(self.read("flag")) for flag in FLAGS]
        kernels = [
            kernel("sum", depends=["dep", "base"], include_dirs=["first", "second"], flags=flags),
            kernel("guarded", targets=COMMANDS[command], gencode=[command.split()]),
            *(kernel(name, linked_into=["use"]) for name in PROGRAMS["use"]),
            *(kernel(name, linked_into=["call"], flags=["-rdc=true"]) for name in PROGRAMS["call"]),
        ]
        return json.dumps(
            {"schema": "kbuild/1", "links": {name: [] for name in PROGRAMS}, "kernels": kernels}, indent=1
        )

    def write(self, contents: State) -> None:
        """Writes or deletes these files, and then writes the manifest again."""
        for name, text in contents.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                path.unlink(missing_ok=True)
            else:
                path.write_text(text + "\n")
        (self.root / "build.json").write_text(self.manifest())

    def git(self, *words: str) -> int:
        identity = ["-c", "user.name=stress", "-c", "user.email=stress@example.invalid"]
        return subprocess.run(["git", *identity, *words], cwd=self.root, capture_output=True).returncode

    def kbuild(self, *words: str, **variables: str) -> dict[str, object]:
        """Runs kbuild with every toolkit on PATH, and returns its JSON report."""
        path = os.pathsep.join([os.environ["PATH"], *(str(toolkit.nvcc.parent) for toolkit in self.toolkits.values())])
        environment = {**os.environ, "KBUILD_CACHE_DIR": str(self.root.parent / "cache"), "PATH": path, **variables}
        command = [*KBUILD, *words, "--arch=sm_90", "--format=json"]
        process = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True)
        if not process.stdout:
            sys.exit(process.stderr)
        return json.loads(process.stdout)

    def commit(self) -> None:
        self.git("add", "-A")
        self.git("commit", "-qm", "step")

    def lock(self, **variables: str) -> None:
        """Renews the proofs. If there is only one toolkit, it limits `verify` to that release."""
        options = []
        if len(self.toolkits) == 1:
            (toolkit,) = self.toolkits.values()
            options = [f"--nvcc={toolkit.nvcc}", f"--cuda={toolkit.release}"]
        self.kbuild("verify", "--lock", *options, **variables)

    def lock_on_a_broken_machine(self) -> str:
        """Renews the proofs with a faulty wrapper as the host compiler, and returns the name of the breakage."""
        name = self.rng.choice(list(BREAKAGES))
        folder = Path(tempfile.mkdtemp(dir=self.root.parent))
        pattern, behaviour = BREAKAGES[name]
        fault = f'case "$*" in {pattern}) {behaviour};; esac'.replace("ONCE", f"mkdir {folder}/once 2> /dev/null")
        wrapper = folder / "g++"
        wrapper.write_text(f'#!/bin/sh\n{fault}\nexec {shutil.which("g++")} "$@"\n')
        wrapper.chmod(0o755)
        self.lock(NVCC_CCBIN=str(wrapper))
        return name

    def edit(self) -> str:
        """Puts a random input in a random state, and returns the input's name."""
        inputs = self.rng.choice([SUM_INPUTS, OTHER_INPUTS])
        name = self.rng.choice(list(inputs))
        self.write(self.rng.choice(inputs[name]))
        return name

    def lay_out_anew(self) -> None:
        """Changes only the comments and the indentation of a random source or header."""
        path = self.rng.choice(sorted(file for file in self.root.rglob("*") if file.suffix in (".cu", ".h")))
        path.write_text("/* moved */\n\n" + "".join(f"  {line} // noted\n" for line in path.read_text().splitlines()))

    def merge(self) -> None:
        """Merges two branches that each made an edit and renewed their proofs.

        A conflict is resolved as people resolve it, by taking one side's lines.
        """
        self.commit()
        self.git("checkout", "-qB", "side")
        for branch in ("side", "main"):
            self.git("checkout", "-q", branch)
            self.edit()
            self.lock()
            self.commit()
        if self.git("merge", "--no-edit", "-X", self.rng.choice(["ours", "theirs"]), "side"):
            self.git("merge", "--abort")
        self.write({})

    def command(self, kernel: str) -> tuple[list[str], list[str]]:
        """Returns nvcc's arguments for the project's own build of a kernel, and the files that the build depends on."""
        if kernel == "sum":
            flags = [flag.format(self.read("flag")) for flag in FLAGS]
            names = set()
            for states in SUM_INPUTS.values():
                names.update(states[0])
            return ["-arch=sm_90", "-c", *flags, "-Ifirst", "-Isecond", "-Ivendor", "-Ibase", "sum.cu"], sorted(names)
        if kernel == "guarded":
            return [*str(self.read("command")).split(), "-c", "guarded.cu"], ["guarded.cu"]
        # A missing kernel is the fault of the source that launches it, so `give` only has to compile.
        if kernel == "give":
            return ["-arch=sm_90", "-c", "give.cu"], ["give.cu"]
        if kernel == "use":
            sources = [f"{name}.cu" for name in PROGRAMS["use"]]
            return ["-arch=sm_90", *sources], sources
        # A failed device link counts against both `call` and `callee`.
        sources = [f"{name}.cu" for name in PROGRAMS["call"]]
        return ["-arch=sm_90", "-rdc=true", *sources], sources

    def builds(self, kernel: str, toolkit: Toolkit) -> bool:
        """Tells whether nvcc builds the kernel as its files are at present."""
        words, names = self.command(kernel)
        key = (toolkit.version, *words, *map(self.read, names))
        if key not in self.nvcc_verdicts:
            output = self.root.parent / f"output-{toolkit.version}"
            command = [toolkit.nvcc, *words, *(f"-L{folder}" for folder in toolkit.library_dirs), "-o", output]
            self.nvcc_verdicts[key] = subprocess.run(command, cwd=self.root, capture_output=True).returncode == 0
        return self.nvcc_verdicts[key]


def _claimed_releases(entry: dict[str, Any], releases: Iterable[str]) -> list[str]:
    """Returns the releases that an entry's proof vouches for: all if the verdict is certain, else those it tried."""
    if entry["certain"] and entry["proved"]:
        return list(releases)
    return [release for release in releases if release in entry["proved"]]


def main(steps: int, seed: int, nvccs: list[str]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(usable_cores()) as pool:
        scenario = Scenario(Path(folder, "project"), nvccs, random.Random(seed))
        for number in range(steps):
            action = scenario.rng.choices(list(ACTION_WEIGHTS), list(ACTION_WEIGHTS.values()))[0]
            description = getattr(scenario, action)() or action
            for entry in scenario.kbuild("check")["entries"]:
                kernel = entry["name"].removesuffix("_sm_90")
                releases = _claimed_releases(entry, scenario.toolkits)
                toolkits = [scenario.toolkits[release] for release in releases]
                verdicts = pool.map(functools.partial(scenario.builds, kernel), toolkits)
                for release, builds in zip(releases, verdicts, strict=True):
                    if builds != (release in entry["builds_on"]):
                        _, inputs = scenario.command(kernel)
                        print(scenario.read("kbuild.lock"), *map(scenario.read, inputs), sep="\n")
                        sys.exit(f"step {number} ({description}): the proof of {entry['name']} is wrong on {release}")
                    basis = "tried" if release in entry["proved"] else "read"
                    counts[f"{basis}, {'builds' if builds else 'fails'}"] += 1
                counts["stale"] += 0 if releases else 1
            print(f"step {number}: {description}", file=sys.stderr, flush=True)
    print(f"{steps} steps, no fresh proof is wrong: {dict(sorted(counts.items()))}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
