"""Random edits, respellings, toolkit swaps, kills and damage; after each, the result must be that of a fresh build.

usage: stress.py STEPS SEED NVCC OTHER_NVCC

NVCC is the one that kbuild finds by itself, and OTHER_NVCC one of a release that it does not find.
"""

import collections
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import KBUILD

from kbuild.nvcc.toolkits.discover import given_nvcc

SOURCE = """{include}
#ifndef ENV
#define ENV 0
#endif
#define ALL VALUE * 10000 + FLAG * 1000 + OPTION * 100 + ENV * 10 + {number}
extern "C" __global__ void k(int* p) {{ *p = ALL; }}
#if LIBRARY
extern "C" int linked();
extern "C" int all() {{ return linked() * 100000 + ALL; }}
#endif
"""
INCLUDES = ('#include "value.h"', '#define NAME "value.h"\n#include NAME', '#include "inner/../value.h"')
# Ways to search `first` and then `second`: the flags, and the environment.
SEARCHES = (
    (["-Ifirst", "-Isecond"], {}),
    (["--include-path", "first,second"], {}),
    (["-Xcompiler", "-iquote,first", "-Isecond"], {}),
    (["-Xcompiler=-isystemfirst,-isystemsecond"], {}),
    (["-Xcompiler", "@folders"], {}),
    ([], {"INCLUDES": "-Ifirst -Isecond"}),
    ([], {"CPATH": "first:second"}),
)
# Ways to get at the file that defines OPTION.
OPTIONS = (
    (["--options-file", "options"], {}),
    (["-optf=outer"], {}),
    (["-Xcompiler", "@options"], {}),
    (["-Xcompiler=@nested"], {}),
    ([], {"NVCC_PREPEND_FLAGS": "--options-file options"}),
)
LINKS = (["-Llib", "-llinked"], ["-L", "lib", "-l:liblinked.a"], ["-Wl,lib/liblinked.a"], ["script.ld"])
MODES = ("nvcc", "nvrtc", "library", "cluster", "no compiler")
CHOICES = {
    **dict.fromkeys(("source", "header", "shadow", "flag", "option", "variable", "toolkit", "symlink", "archive"), 2),
    "include": len(INCLUDES),
    "search": len(SEARCHES),
    "options": len(OPTIONS),
    "link": len(LINKS),
    "mode": len(MODES),
}


class World:
    def __init__(self, root: Path, nvccs: list[str], cluster: str, dice: random.Random) -> None:
        self.root, self.cluster, self.dice = root, cluster, dice
        self.toolkits = [given_nvcc(nvcc) for nvcc in nvccs]
        self.state = dict.fromkeys(CHOICES, 0)
        self.expected: dict[object, object] = {}
        for name in ("first/inner", "one/inner", "other/inner", "lib"):
            (root / name).mkdir(parents=True)
        for value in (0, 1):
            (root / "linked.c").write_text(f"int linked(void) {{ return {value}; }}")
            subprocess.run(f"gcc -fPIC -c linked.c && ar rcD {value}.a linked.o", shell=True, cwd=root, check=True)
        self.lay_out()

    @property
    def mode(self) -> str:
        return MODES[self.state["mode"]]

    def _write(self, name: str, content: str | bytes) -> None:
        """The time stays, and mostly the size, as they do in a quick edit or a restore from an archive."""
        path, data = self.root / name, content.encode() if isinstance(content, str) else content
        if not path.exists() or path.read_bytes() != data:
            path.write_bytes(data)
            os.utime(path, (1e9, 1e9))

    def _link(self, name: str, target: Path) -> None:
        if not (link := self.root / name).is_symlink() or link.readlink() != target:
            (self.root / "new-link").symlink_to(target)
            (self.root / "new-link").replace(link)

    def flags(self) -> list[str]:
        own = [f"-DFLAG={self.state['flag']}", f"-DLIBRARY={int(self.mode == 'library')}"]
        return [*own, *SEARCHES[self.state["search"]][0], *OPTIONS[self.state["options"]][0]]

    def lay_out(self) -> None:
        state = self.state
        kernel = {"name": "k", "sources": ["k.cu"], "targets": ["sm_90"], "min_cuda": "11.8", "flags": self.flags()}
        manifest = {"schema": "kbuild/1", "link_flags": [*LINKS[state["link"]], "-lcudart"], "kernels": [kernel]}
        for name, content in {
            "build.json": json.dumps(manifest),
            "k.cu": SOURCE.format(include=INCLUDES[state["include"]], number=state["source"]),
            "one/value.h": f"#define VALUE {state['header']}\n",
            "other/value.h": f"#define VALUE {state['header'] + 2}\n",
            "options": f"-DOPTION={state['option']}",
            "outer": "--options-file options",
            "nested": "@options",
            "folders": "-Ifirst -Isecond",
            "script.ld": "INPUT(lib/liblinked.a)",
            "lib/liblinked.a": (self.root / f"{state['archive']}.a").read_bytes(),
        }.items():
            self._write(name, content)
        if state["shadow"]:
            self._write("first/value.h", "#define VALUE 7\n")
        else:
            (self.root / "first/value.h").unlink(missing_ok=True)
        self._link("second", Path(("one", "other")[state["symlink"]]))
        self._link("cuda", self.toolkits[state["toolkit"]].root)

    def environment(self, cache: str = "cache") -> dict[str, str]:
        chosen = {**SEARCHES[self.state["search"]][1], **OPTIONS[self.state["options"]][1]}
        chosen |= {"NVCC_APPEND_FLAGS": "-DENV=1"} if self.state["variable"] else {}
        places = {"KBUILD_CACHE_DIR": cache, "KBUILD_TOOLCHAIN_DIR": "none", "TMPDIR": ""}
        return {**os.environ, **chosen, **{name: str(self.root / place) for name, place in places.items()}}

    def start(self, *options: str, cache: str = "cache") -> subprocess.Popen[bytes]:
        usual = {
            "nvcc": ["--nvcc=cuda/bin/nvcc"],
            "nvrtc": ["--engine=nvrtc"],
            "library": ["--nvcc=cuda/bin/nvcc", "--emit=so", f"--out={cache}-out"],
            "cluster": [f"--cluster={self.cluster}"],
            "no compiler": [f"--cuda={self.toolkits[1].release}"],
        }
        command = [*KBUILD, "compile", "build.json", "--format=json"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(
            [*command, *(options or usual[self.mode])], cwd=self.root, env=self.environment(cache), **streams
        )

    def build(self, *options: str, cache: str = "cache") -> tuple[str, object]:
        """Its status and its result. nvcc puts temporary names in host code, so that is judged by what it returns."""
        entries = json.loads(self.start(*options, cache=cache).communicate()[0])["entries"]
        if not entries or not entries[0]["outputs"]:
            return "failed", None
        status, path = entries[0]["status"], self.root / entries[0]["outputs"][0]
        if self.mode != "library":
            return status, path.read_bytes()
        call = [sys.executable, "-S", "-c", f"import ctypes; print(ctypes.CDLL('{path}').all())"]
        subprocess.run(["objcopy", "-Obinary", "-j.nv_fatbin", path, self.root / "fatbin"], check=True)
        return status, (subprocess.check_output(call), (self.root / "fatbin").read_bytes())

    def _fresh_build(self) -> object:
        if self.mode in ("nvrtc", "library"):
            for name in ("fresh", "fresh-out"):
                shutil.rmtree(self.root / name, ignore_errors=True)
            return self.build(cache="fresh")[1]
        toolkit = self.toolkits[{"cluster": 0, "no compiler": 1}.get(self.mode, self.state["toolkit"])]
        command = [toolkit.nvcc, "-cubin", "-gencode=arch=compute_90,code=sm_90", *self.flags(), "k.cu"]
        subprocess.run([*command, "-o", "fresh.cubin"], cwd=self.root, env=self.environment(), check=True)
        return (self.root / "fresh.cubin").read_bytes()

    def judged_build(self) -> str:
        status, result = self.build()
        if self.mode == "no compiler" and result is None:
            # A miss is right. Another machine then makes the result, for later steps to find.
            status, result = "missed", self.build(f"--nvcc={self.toolkits[1].nvcc}")[1]
        if (key := tuple(self.state.values())) not in self.expected:
            self.expected[key] = self._fresh_build()
        # NVRTC refuses some spellings; nothing else may fail.
        if result != self.expected[key] or (result is None and self.mode != "nvrtc"):
            sys.exit(f"a wrong result, {status}, in {self.state}")
        return status

    def change(self, name: str) -> None:
        self.state[name] = (self.state[name] + self.dice.randrange(1, CHOICES[name])) % CHOICES[name]
        self.lay_out()

    def step(self) -> str:
        dice = self.dice
        action = dice.choice([*CHOICES, "mode", "kill", "damage", "edit during a build", "nothing"])
        stored = sorted(path for path in (self.root / "cache").rglob("*") if path.is_file())
        if action in CHOICES:
            self.change(action)
        elif action == "damage":
            for path in sorted(stored, key=os.path.getmtime)[-dice.randint(1, 4) :]:
                content = bytearray(path.read_bytes() or b"\0")
                content[position := dice.randrange(len(content))] ^= 1 << dice.randrange(8)
                path.write_bytes(content[: dice.choice([position, len(content)])])
        elif action != "nothing":
            for path in dice.sample(stored, len(stored) // 50):
                path.unlink()
            self.change("source")
            with self.start() as process:
                time.sleep(dice.uniform(0.05, 1.2))
                process.kill() if action == "kill" else self.change(dice.choice(["header", "option", "archive"]))
                process.communicate()
        return action


def main(steps: int, seed: int, *nvccs: str) -> None:
    import servers

    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, servers.dask(Path(folder), 1) as dask:
        (root := Path(folder, "project")).mkdir()
        world = World(root, list(nvccs), dask.address, random.Random(seed))
        for number in range(steps):
            print(number, world.step(), world.mode, file=sys.stderr, flush=True)
            counts[f"{world.mode}, {world.judged_build()}"] += 1
    print(f"{steps} steps, no wrong byte: {dict(sorted(counts.items()))}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
