"""Random edits, toolkit swaps, kills and damage; after each, the cubin must be what nvcc gives for those inputs.

usage: stress.py STEPS SEED NVCC OTHER_NVCC
"""

from __future__ import annotations

import collections
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SOURCE = (
    '#include <value.h>\nextern "C" __global__ void k(int* p) {{ *p = VALUE * 1000 + FLAG * 100 + ENV * 10 + {}; }}\n'
)
HEADER = "#define VALUE {}\n#ifndef ENV\n#define ENV 0\n#endif\n"


class World:
    def __init__(self, root: Path, toolkits: list[Path], dice: random.Random) -> None:
        self.root, self.toolkits, self.dice = root, toolkits, dice
        self.state = dict.fromkeys(("source", "header", "shadow", "flag", "variable", "toolkit"), 0)
        self.expected: dict[object, bytes] = {}
        for name in ("first", "second"):
            (root / name).mkdir()
        for name in self.state:
            self.set(name, 0)

    def set(self, name: str, value: int) -> None:
        self.state[name] = value
        root = self.root
        if name in ("source", "header"):
            # The size and the time stay, as they do in a quick edit or a restore from an archive.
            path, text = (root / "k.cu", SOURCE) if name == "source" else (root / "second/value.h", HEADER)
            path.write_text(text.format(value))
            os.utime(path, (1e9, 1e9))
        elif name == "shadow":
            (root / "first/value.h").unlink(missing_ok=True)
            if value:
                (root / "first/value.h").write_text(HEADER.format(7))
        elif name == "flag":
            kernel = {
                "name": "k",
                "sources": ["k.cu"],
                "targets": ["sm_90"],
                "min_cuda": "11.8",
                "flags": [f"-DFLAG={value}"],
            }
            (root / "build.json").write_text(
                json.dumps({"schema": "kbuild/1", "include_dirs": ["first", "second"], "kernels": [kernel]})
            )
        elif name == "toolkit":
            (root / "cuda").unlink(missing_ok=True)
            (root / "cuda").symlink_to(self.toolkits[value])

    @property
    def environment(self) -> dict[str, str]:
        flags = {"NVCC_APPEND_FLAGS": "-DENV=1"} if self.state["variable"] else {}
        return {**os.environ, "KBUILD_CACHE_DIR": str(self.root / "cache"), "TMPDIR": str(self.root), **flags}

    def start(self) -> subprocess.Popen[bytes]:
        command = [
            sys.executable,
            "-m",
            "kbuild",
            "compile",
            "build.json",
            "--nvcc",
            "cuda/bin/nvcc",
            "--format",
            "json",
        ]
        return subprocess.Popen(
            command, cwd=self.root, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def fresh_compile(self) -> bytes:
        key = tuple(self.state.values())
        if key not in self.expected:
            nvcc = self.toolkits[self.state["toolkit"]] / "bin/nvcc"
            flags = ["-gencode=arch=compute_90,code=sm_90", f"-DFLAG={self.state['flag']}", "-Ifirst", "-Isecond"]
            subprocess.run(
                [nvcc, "-cubin", *flags, "k.cu", "-o", "fresh.cubin"], cwd=self.root, env=self.environment, check=True
            )
            self.expected[key] = (self.root / "fresh.cubin").read_bytes()
        return self.expected[key]

    def step(self) -> str:
        dice = self.dice
        action = dice.choice([*self.state, "kill", "damage", "edit during a build"])
        stored = sorted(path for path in (self.root / "cache").rglob("*") if path.is_file())
        if action in self.state:
            self.set(action, 1 - self.state[action])
        elif action == "damage":
            for path in dice.sample(stored, min(len(stored), 4)):
                content = bytearray(path.read_bytes() or b"\0")
                content[position := dice.randrange(len(content))] ^= 1 << dice.randrange(8)
                path.write_bytes(content[: dice.choice([position, len(content)])])
        else:
            for path in dice.sample(stored, len(stored) // 20):
                path.unlink()
            self.set("source", 1 - self.state["source"])
            with self.start() as process:
                time.sleep(dice.uniform(0.05, 0.6))
                process.kill() if action == "kill" else self.set("header", 1 - self.state["header"])
                process.communicate()
        return action


def main(steps: int, seed: int, *compilers: str) -> None:
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        world = World(Path(folder), [Path(nvcc).resolve().parent.parent for nvcc in compilers], random.Random(seed))
        for number in range(steps):
            action = world.step()
            (entry,) = json.loads(world.start().communicate()[0])["entries"]
            if not entry["outputs"] or (world.root / entry["outputs"][0]).read_bytes() != world.fresh_compile():
                sys.exit(f"step {number} ({action}): a wrong result in {world.state}: {entry}")
            counts.update([action, entry["status"]])
    print(f"{steps} steps, no wrong cubin: {dict(counts)}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
