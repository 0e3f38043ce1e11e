"""Random edits and merges; after each, a proof that `check` calls fresh must be what a new compile gives.

usage: stress_lock.py STEPS SEED NVCC

Each kernel builds only if the numbers that it gathers from its inputs have an even sum, so any edit that a proof
overlooks flips the truth.
"""

import collections
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from common import KBUILD

from kbuild.toolchain.discover import given_nvcc

KERNELS = ("a", "b")
SOURCE = """#include "outer.h"
#define NAME <computed.h>
#include NAME
#include <dep/dep.h>
#if __has_include("optional.h")
#include "optional.h"
#else
#define OPTIONAL 0
#endif
#ifndef SHADOWS_THE_TOOLKIT
#define SHADOWS_THE_TOOLKIT 0
#endif
static_assert((OWN + INNER + COMPUTED + DEP + OPTIONAL + FLAG + OPTION + FORCED + SHADOWS_THE_TOOLKIT) % 2 == 0, "odd");
__global__ void k() {}
"""
# For each thing that can change, the files that it stands for in each of its states.
STATES: dict[str, list[dict[str, str | None]]] = {
    "a header": [{"second/inner.h": f"#define INNER {n}"} for n in (0, 1)],
    "a shadowing header": [{"first/inner.h": text} for text in (None, "#define INNER 0", "#define INNER 1")],
    "a computed header": [{"second/computed.h": f"#define COMPUTED {n}"} for n in (0, 1)],
    "a header that shadows that": [{"first/computed.h": text} for text in (None, "#define COMPUTED 1")],
    "an optional header": [{"optional.h": text} for text in (None, "#define OPTIONAL 1")],
    "a dependency": [{"vendor/dep/inner.h": f"#define DEP {n}"} for n in (0, 1)],
    "a file of options": [{"options": f"-DOPTION={n}"} for n in (0, 1)],
    "a forced header": [{"forced.h": f"#define FORCED {n}"} for n in (0, 1)],
    "a header of the toolkit's": [
        {"first/limits.h": text} for text in (None, "#include_next <limits.h>\n#define SHADOWS_THE_TOOLKIT 1")
    ],
    **{f"source {name}": [{f"{name}.cu": f"#define OWN {n}\n{SOURCE}"} for n in (0, 1)] for name in KERNELS},
    "a flag": [
        {
            "kbuild.toml": 'schema = "kbuild/1"\ndepends = ["dep"]\ninclude_dirs = ["first", "second"]\n'
            f'flags = ["-DFLAG={n}", "--options-file=options", "-include=forced.h"]\n'
            + "".join(
                f'[[kernels]]\nname = "{name}"\nsources = ["{name}.cu"]\ntargets = ["sm_90"]\nmin_cuda = "12.0"\n'
                for name in KERNELS
            )
        }
        for n in (0, 1)
    ],
}
FIXED = {
    "outer.h": "#include <inner.h>",
    "vendor/dep/dep.h": '#include "inner.h"',
    "pyproject.toml": '[tool.kbuild.dependencies]\ndep = "vendor"',
}


class World:
    def __init__(self, root: Path, nvcc: str, dice: random.Random) -> None:
        self.root, self.toolkit, self.dice = root, given_nvcc(nvcc), dice
        self.release = str(self.toolkit.release)
        self.truths: dict[object, bool] = {}
        self.write({name: text for states in (*STATES.values(), [FIXED]) for name, text in states[0].items()})
        self.git("init", "-q", "--initial-branch=main")
        self.lock()

    def write(self, contents: dict[str, str | None]) -> None:
        for name, text in contents.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True) if text is None else path.write_text(text + "\n")

    def git(self, *words: str) -> int:
        identity = ["-c", "user.name=stress", "-c", "user.email=stress@example.invalid"]
        return subprocess.run(["git", *identity, *words], cwd=self.root, capture_output=True).returncode

    def kbuild(self, *words: str) -> dict[str, object]:
        environment = {**os.environ, "KBUILD_CACHE_DIR": str(self.root.parent / "cache")}
        done = subprocess.run(
            [*KBUILD, *words, "--format=json"],
            cwd=self.root,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        return json.loads(done.stdout)

    def commit(self) -> None:
        self.git("add", "-A")
        self.git("commit", "-qm", "step")

    def lock(self) -> None:
        self.kbuild("verify", "--lock", f"--nvcc={self.toolkit.nvcc}", f"--cuda={self.release}")

    def edit(self) -> str:
        name = self.dice.choice(list(STATES))
        self.write(self.dice.choice(STATES[name]))
        return name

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

    def builds(self, kernel: str) -> bool:
        names = sorted({name for states in STATES.values() for name in states[0]})
        texts = [(self.root / name).read_text() if (self.root / name).exists() else None for name in names]
        if (key := (kernel, *texts)) not in self.truths:
            flag = "-DFLAG=1" if "-DFLAG=1" in (self.root / "kbuild.toml").read_text() else "-DFLAG=0"
            words = [flag, "-optf=options", "-include=forced.h", "-Ifirst", "-Isecond", "-Ivendor", f"{kernel}.cu"]
            command = [self.toolkit.nvcc, "-ptx", "-arch=sm_90", *words, "-o", self.root.parent / "k.ptx"]
            self.truths[key] = subprocess.run(command, cwd=self.root, capture_output=True).returncode == 0
        return self.truths[key]


def main(steps: int, seed: int, nvcc: str) -> None:
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder, "project"), nvcc, random.Random(seed))
        for number in range(steps):
            action = world.dice.choices(["edit", "lock", "merge"], [10, 7, 1])[0]
            action = getattr(world, action)() or action
            for entry in world.kbuild("check")["entries"]:
                is_fresh, claimed = world.release in entry["proved"], world.release in entry["builds_on"]
                if is_fresh and claimed != world.builds(entry["name"][0]):
                    sys.exit(f"step {number} ({action}): the proof of {entry['name']} is fresh and wrong")
                counts["stale" if not is_fresh else "fresh, builds" if claimed else "fresh, fails"] += 1
    print(f"{steps} steps, no fresh proof is wrong: {dict(sorted(counts.items()))}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
