"""Stresses the compile cache with random edits, respelled options, toolkit swaps, kills and damaged cache files.

After each step, kbuild's result must be the same as that of a fresh build.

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

from kbuild.nvcc.toolkits.discover import toolkit_from_nvcc_option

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
# Ways to make the compiler search `first` and then `second`, each as flags and environment variables.
SEARCHES = (
    (["-Ifirst", "-Isecond"], {}),
    (["--include-path", "first,second"], {}),
    (["-Xcompiler", "-iquote,first", "-Isecond"], {}),
    (["-Xcompiler=-isystemfirst,-isystemsecond"], {}),
    (["-Xcompiler", "@folders"], {}),
    ([], {"INCLUDES": "-Ifirst -Isecond"}),
    ([], {"CPATH": "first:second"}),
)
# Ways to make the compiler read the file that defines OPTION, in the same form.
OPTIONS = (
    (["--options-file", "options"], {}),
    (["-optf=outer"], {}),
    (["-Xcompiler", "@options"], {}),
    (["-Xcompiler=@nested"], {}),
    ([], {"NVCC_PREPEND_FLAGS": "--options-file options"}),
)
LINKS = (["-Llib", "-llinked"], ["-L", "lib", "-l:liblinked.a"], ["-Wl,lib/liblinked.a"], ["script.ld"])
MODES = ("nvcc", "nvrtc", "library", "cluster", "no compiler")
# The number of values that each part of the state can take.
CHOICES = {
    **dict.fromkeys(("source", "header", "shadow", "flag", "option", "variable", "toolkit", "symlink", "archive"), 2),
    "include": len(INCLUDES),
    "search": len(SEARCHES),
    "options": len(OPTIONS),
    "link": len(LINKS),
    "mode": len(MODES),
}


class Scenario:
    """Holds a project, its toolkits and its cache. `state` determines the project's files and how it is built."""

    def __init__(self, root: Path, nvccs: list[str], cluster: str, rng: random.Random) -> None:
        self.root = root
        self.cluster = cluster
        self.rng = rng
        self.toolkits = [toolkit_from_nvcc_option(nvcc) for nvcc in nvccs]
        self.state = dict.fromkeys(CHOICES, 0)
        self.expected: dict[object, object] = {}
        for name in ("first/inner", "one/inner", "other/inner", "lib"):
            (root / name).mkdir(parents=True)
        for value in (0, 1):
            (root / "linked.c").write_text(f"int linked(void) {{ return {value}; }}")
            subprocess.run(f"gcc -fPIC -c linked.c && ar rcD {value}.a linked.o", shell=True, cwd=root, check=True)
        self.write_files()

    @property
    def mode(self) -> str:
        return MODES[self.state["mode"]]

    def _write(self, name: str, content: str | bytes) -> None:
        """Writes a file but keeps its time, and usually its size, as a quick edit or a restored archive does."""
        path = self.root / name
        data = content.encode() if isinstance(content, str) else content
        if not path.exists() or path.read_bytes() != data:
            path.write_bytes(data)
            os.utime(path, (1e9, 1e9))

    def _link(self, name: str, target: Path) -> None:
        """Points a symbolic link at the target, atomically."""
        link = self.root / name
        if not link.is_symlink() or link.readlink() != target:
            (self.root / "new-link").symlink_to(target)
            (self.root / "new-link").replace(link)

    def flags(self) -> list[str]:
        defines = [f"-DFLAG={self.state['flag']}", f"-DLIBRARY={int(self.mode == 'library')}"]
        return [*defines, *SEARCHES[self.state["search"]][0], *OPTIONS[self.state["options"]][0]]

    def write_files(self) -> None:
        """Brings the project's files and links into line with the state."""
        state = self.state
        kernel = {"name": "k", "sources": ["k.cu"], "targets": ["sm_90"], "min_cuda": "11.8", "flags": self.flags()}
        manifest = {"schema": "kbuild/1", "link_flags": [*LINKS[state["link"]], "-lcudart"], "kernels": [kernel]}
        contents = {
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
        }
        for name, content in contents.items():
            self._write(name, content)
        if state["shadow"]:
            self._write("first/value.h", "#define VALUE 7\n")
        else:
            (self.root / "first/value.h").unlink(missing_ok=True)
        self._link("second", Path("other" if state["symlink"] else "one"))
        self._link("cuda", self.toolkits[state["toolkit"]].root)

    def environment(self, cache: str = "cache") -> dict[str, str]:
        variables = {**os.environ, **SEARCHES[self.state["search"]][1], **OPTIONS[self.state["options"]][1]}
        if self.state["variable"]:
            variables["NVCC_APPEND_FLAGS"] = "-DENV=1"
        folders = {"KBUILD_CACHE_DIR": cache, "KBUILD_TOOLCHAIN_DIR": "none", "TMPDIR": ""}
        return variables | {name: str(self.root / folder) for name, folder in folders.items()}

    def start(self, *options: str, cache: str = "cache") -> subprocess.Popen[bytes]:
        """Starts `kbuild compile` with these options, or with those of the current mode if none are given."""
        options_by_mode = {
            "nvcc": ["--nvcc=cuda/bin/nvcc"],
            "nvrtc": ["--engine=nvrtc"],
            "library": ["--nvcc=cuda/bin/nvcc", "--emit=so", f"--out={cache}-out"],
            "cluster": [f"--cluster={self.cluster}"],
            "no compiler": [f"--cuda={self.toolkits[1].release}"],
        }
        command = [*KBUILD, "compile", "build.json", "--format=json"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(
            [*command, *(options or options_by_mode[self.mode])], cwd=self.root, env=self.environment(cache), **streams
        )

    def build(self, *options: str, cache: str = "cache") -> tuple[str, object]:
        """Builds with kbuild, and returns the entry's status and its result.

        nvcc puts temporary names in host code, so a library's result is its return value and its device code.
        """
        entries = json.loads(self.start(*options, cache=cache).communicate()[0])["entries"]
        if not entries or not entries[0]["outputs"]:
            return f"failed ({entries[0].get('reason') if entries else 'no entry'})", None
        status = entries[0]["status"]
        path = self.root / entries[0]["outputs"][0]
        if self.mode != "library":
            return status, path.read_bytes()
        call = [sys.executable, "-S", "-c", f"import ctypes; print(ctypes.CDLL('{path}').all())"]
        subprocess.run(["objcopy", "-Obinary", "-j.nv_fatbin", path, self.root / "fatbin"], check=True)
        return status, (subprocess.check_output(call), (self.root / "fatbin").read_bytes())

    def _fresh_build(self) -> object:
        """Returns the expected result, from nvcc itself where that is possible and otherwise from an empty cache."""
        if self.mode in ("nvrtc", "library"):
            for name in ("fresh", "fresh-out"):
                shutil.rmtree(self.root / name, ignore_errors=True)
            return self.build(cache="fresh")[1]
        if self.mode == "cluster":
            toolkit = self.toolkits[0]
        elif self.mode == "no compiler":
            toolkit = self.toolkits[1]
        else:
            toolkit = self.toolkits[self.state["toolkit"]]
        command = [toolkit.nvcc, "-cubin", "-gencode=arch=compute_90,code=sm_90", *self.flags(), "k.cu"]
        subprocess.run([*command, "-o", "fresh.cubin"], cwd=self.root, env=self.environment(), check=True)
        return (self.root / "fresh.cubin").read_bytes()

    def build_and_compare(self) -> str:
        """Builds and returns the status. Ends the run if the result differs from that of a fresh build."""
        status, result = self.build()
        if self.mode == "no compiler" and result is None:
            # A miss is correct here. Build as another machine would, so that later steps can find the result.
            status = "missed"
            _, result = self.build(f"--nvcc={self.toolkits[1].nvcc}")
        key = tuple(self.state.values())
        if key not in self.expected:
            self.expected[key] = self._fresh_build()
        # NVRTC refuses some spellings; nothing else may fail.
        failed_unexpectedly = result is None and self.mode != "nvrtc"
        if result != self.expected[key] or failed_unexpectedly:
            sys.exit(f"a wrong result, {status}, in {self.state}")
        return status

    def change(self, name: str) -> None:
        """Gives one part of the state a different value."""
        self.state[name] = (self.state[name] + self.rng.randrange(1, CHOICES[name])) % CHOICES[name]
        self.write_files()

    def _damage(self, cache_files: list[Path]) -> None:
        """Flips a bit in each of the newest cache files, or truncates the file."""
        count = self.rng.randint(1, 4)
        for path in sorted(cache_files, key=os.path.getmtime)[-count:]:
            content = bytearray(path.read_bytes() or b"\0")
            position = self.rng.randrange(len(content))
            content[position] ^= 1 << self.rng.randrange(8)
            length = self.rng.choice([position, len(content)])
            path.write_bytes(content[:length])

    def _disturb_a_build(self, cache_files: list[Path], *, kill: bool) -> None:
        """Deletes a few cache files and starts a build. Then it kills the build, or edits an input while it runs."""
        for path in self.rng.sample(cache_files, len(cache_files) // 50):
            path.unlink()
        self.change("source")
        with self.start() as process:
            time.sleep(self.rng.uniform(0.05, 1.2))
            if kill:
                process.kill()
            else:
                self.change(self.rng.choice(["header", "option", "archive"]))
            process.communicate()

    def step(self) -> str:
        """Takes one random action, and returns its name."""
        action = self.rng.choice([*CHOICES, "mode", "kill", "damage", "edit during a build", "nothing"])
        cache_files = sorted(path for path in (self.root / "cache").rglob("*") if path.is_file())
        if action in CHOICES:
            self.change(action)
        elif action == "damage":
            self._damage(cache_files)
        elif action != "nothing":
            self._disturb_a_build(cache_files, kill=action == "kill")
        return action


def main(steps: int, seed: int, *nvccs: str) -> None:
    import servers

    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, servers.dask(Path(folder), 1) as dask:
        root = Path(folder, "project")
        root.mkdir()
        scenario = Scenario(root, list(nvccs), dask.address, random.Random(seed))
        for number in range(steps):
            print(number, scenario.step(), scenario.mode, file=sys.stderr, flush=True)
            counts[f"{scenario.mode}, {scenario.build_and_compare()}"] += 1
    print(f"{steps} steps, no wrong byte: {dict(sorted(counts.items()))}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
