"""Random edits, merges and broken machines. Whatever a fresh proof calls certain must be what nvcc and the linker say.

usage: stress_lock.py STEPS SEED NVCC...

The kernel `sum` builds only if the numbers that it gathers from its inputs have an even sum, so any edit that a proof
overlooks flips the truth. `guarded` hides faults behind version tests, in one release's headers and in its command.
`use` and `call` need a kernel and a device function from `give` and `callee`, and are judged by linking the real
programs.
"""

import collections
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import KBUILD

from kbuild.nvcc.toolkits.discover import given_nvcc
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
    # These rest on what the toolkit's headers happen to include, which some releases do and others do not.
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

State = dict[str, str | None]
# For each thing that can change, the files that it stands for in each of its states.
OF_THE_SUM: dict[str, list[State]] = {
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
OF_THE_OTHERS: dict[str, list[State]] = {
    "a version test": [{"guarded.cu": f"{text}\n__global__ void k() {{}}"} for text in GUARDED],
    "the command": [{"command": text} for text in COMMANDS],
    "a kernel's definition": [{"give.cu": text} for text in GIVE],
    "a launch": [{"use.cu": text} for text in USE],
    "a device function": [{"callee.cu": text} for text in CALLEE],
}
STATES = OF_THE_SUM | OF_THE_OTHERS
FIXED: State = {
    "outer.h": "#include <inner.h>",
    "vendor/dep/dep.h": '#include "inner.h"\n#include <user_config.h>\n#include <base/base.h>',
    "pyproject.toml": '[tool.kbuild.dependencies]\ndep = "vendor"\nbase = "base"',
    "call.cu": CALL,
}
# On which arguments the host compiler of a broken machine does what. ONCE holds for one compile.
BREAKAGES = {
    "a g++ that is too new": ("*-E*.cu*", 'echo "/opt/gcc/type_traits(9): error: bad type" >&2; exit 1'),
    "a full disk": ("*.cudafe1.cpp*", 'echo "x.cpp:1:1: fatal error: cannot write" >&2; exit 1'),
    "a compiler that is killed": ("*.cudafe1.cpp*", "ONCE && kill -9 $$"),
    "a compiler that gives up once": ("*.cudafe1.cpp*", 'ONCE && echo "x.cpp:1:1: fatal error: no" >&2 && exit 1'),
    "a save during the run": ("*sum.cu*", 'ONCE && sed -i "s/OWN 0/OWN 2/; s/OWN 1/OWN 0/; s/OWN 2/OWN 1/" sum.cu'),
}

ACTIONS = {"edit": 28, "lock": 7, "lock_on_a_broken_machine": 3, "lay_out_anew": 3, "merge": 1}


class World:
    def __init__(self, root: Path, nvccs: list[str], dice: random.Random) -> None:
        self.root, self.dice = root, dice
        self.toolkits = {str(toolkit.release): toolkit for toolkit in map(given_nvcc, nvccs)}
        self.truths: dict[object, bool] = {}
        self.write({name: text for states in (*STATES.values(), [FIXED]) for name, text in states[0].items()})
        self.git("init", "-q", "--initial-branch=main")
        self.lock()

    def text(self, name: str) -> str | None:
        return (self.root / name).read_text().strip() if (self.root / name).exists() else None

    def manifest(self) -> str:
        def kernel(name: str, **keys: object) -> dict[str, object]:
            return {"name": name, "sources": [f"{name}.cu"], "targets": ["sm_90"], "min_cuda": "12.1", **keys}

        command, flags = str(self.text("command")), [flag.format(self.text("flag")) for flag in FLAGS]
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
        for name, text in contents.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True) if text is None else path.write_text(text + "\n")
        (self.root / "build.json").write_text(self.manifest())

    def git(self, *words: str) -> int:
        identity = ["-c", "user.name=stress", "-c", "user.email=stress@example.invalid"]
        return subprocess.run(["git", *identity, *words], cwd=self.root, capture_output=True).returncode

    def kbuild(self, *words: str, **variables: str) -> dict[str, object]:
        path = os.pathsep.join([os.environ["PATH"], *(str(one.nvcc.parent) for one in self.toolkits.values())])
        environment = {**os.environ, "KBUILD_CACHE_DIR": str(self.root.parent / "cache"), "PATH": path, **variables}
        command = [*KBUILD, *words, "--arch=sm_90", "--format=json"]
        done = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True)
        return json.loads(done.stdout or sys.exit(done.stderr))

    def commit(self) -> None:
        self.git("add", "-A")
        self.git("commit", "-qm", "step")

    def lock(self, **variables: str) -> None:
        only = [f"--nvcc={one.nvcc}" for one in self.toolkits.values()] + [f"--cuda={one}" for one in self.toolkits]
        self.kbuild("verify", "--lock", *(only if len(self.toolkits) == 1 else ()), **variables)

    def lock_on_a_broken_machine(self) -> str:
        name, home = self.dice.choice(list(BREAKAGES)), Path(tempfile.mkdtemp(dir=self.root.parent))
        when, what = BREAKAGES[name]
        fault = f'case "$*" in {when}) {what};; esac'.replace("ONCE", f"mkdir {home}/once 2> /dev/null")
        (home / "g++").write_text(f'#!/bin/sh\n{fault}\nexec {shutil.which("g++")} "$@"\n')
        (home / "g++").chmod(0o755)
        self.lock(NVCC_CCBIN=str(home / "g++"))
        return name

    def edit(self) -> str:
        states = self.dice.choice([OF_THE_SUM, OF_THE_OTHERS])
        name = self.dice.choice(list(states))
        self.write(self.dice.choice(states[name]))
        return name

    def lay_out_anew(self) -> None:
        path = self.dice.choice(sorted(one for one in self.root.rglob("*") if one.suffix in (".cu", ".h")))
        path.write_text("/* moved */\n\n" + "".join(f"  {line} // noted\n" for line in path.read_text().splitlines()))

    def merge(self) -> None:
        """Each side has renewed its proofs. A conflict is settled as people do, by taking one side's lines."""
        self.commit()
        self.git("checkout", "-qB", "side")
        for branch in ("side", "main"):
            self.git("checkout", "-q", branch)
            self.edit()
            self.lock()
            self.commit()
        if self.git("merge", "--no-edit", "-X", self.dice.choice(["ours", "theirs"]), "side"):
            self.git("merge", "--abort")
        self.write({})

    def command(self, kernel: str) -> tuple[list[str], list[str]]:
        """nvcc's arguments for the project's own build, and the files that they depend on."""
        if kernel == "sum":
            flags = [flag.format(self.text("flag")) for flag in FLAGS]
            names = sorted({name for states in OF_THE_SUM.values() for name in states[0]})
            return ["-arch=sm_90", "-c", *flags, "-Ifirst", "-Isecond", "-Ivendor", "-Ibase", "sum.cu"], names
        if kernel == "guarded":
            return [*str(self.text("command")).split(), "-c", "guarded.cu"], ["guarded.cu"]
        # A kernel that is missing is the fault of the source that launches it; a device link fails for all.
        sources = (
            [f"{name}.cu" for name in PROGRAMS["call" if kernel == "callee" else kernel]] if kernel != "give" else []
        )
        words = ["-rdc=true"] * kernel.startswith("call") + (sources or ["-c", "give.cu"])
        return ["-arch=sm_90", *words], sources or ["give.cu"]

    def builds(self, kernel: str, toolkit: Toolkit) -> bool:
        words, names = self.command(kernel)
        if (key := (toolkit.version, *words, *map(self.text, names))) not in self.truths:
            output = self.root.parent / f"output-{toolkit.version}"
            command = [toolkit.nvcc, *words, *(f"-L{folder}" for folder in toolkit.library_dirs), "-o", output]
            self.truths[key] = subprocess.run(command, cwd=self.root, capture_output=True).returncode == 0
        return self.truths[key]


def main(steps: int, seed: int, nvccs: list[str]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(usable_cores()) as pool:
        world = World(Path(folder, "project"), nvccs, random.Random(seed))
        for number in range(steps):
            action = world.dice.choices(list(ACTIONS), list(ACTIONS.values()))[0]
            action = getattr(world, action)() or action
            for entry in world.kbuild("check")["entries"]:
                kernel = entry["name"].removesuffix("_sm_90")
                is_whole = entry["certain"] and entry["proved"]
                claims = [release for release in world.toolkits if release in entry["proved"] or is_whole]
                truths = pool.map(lambda release, kernel=kernel: world.builds(kernel, world.toolkits[release]), claims)
                for release, truth in zip(claims, truths, strict=True):
                    if truth != (release in entry["builds_on"]):
                        print(world.text("kbuild.lock"), *map(world.text, world.command(kernel)[1]), sep="\n")
                        sys.exit(f"step {number} ({action}): the proof of {entry['name']} is wrong on {release}")
                    counts[
                        f"{'tried' if release in entry['proved'] else 'read'}, {'builds' if truth else 'fails'}"
                    ] += 1
                counts["stale"] += not claims
            print(f"step {number}: {action}", file=sys.stderr, flush=True)
    print(f"{steps} steps, no fresh proof is wrong: {dict(sorted(counts.items()))}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
