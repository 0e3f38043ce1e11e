"""Times cold builds of whole packages to `.so`, beside one nvcc command for each entry.

usage: bench_libraries.py X.Y [PACKAGE...]
"""

from __future__ import annotations

import json
import shlex
import shutil
import sys

from common import KBUILD, corpus, fresh, manifests, nvcc_flags, report, timed

from kbuild.cuda import releases
from kbuild.nvcc.toolkits.choose import choose
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.dependencies.tvm_ffi import installed
from kbuild.system.limits import usable_cores

OPEN_ALL = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("cake_build", sys.argv[1])
spec.loader.exec_module(loader := importlib.util.module_from_spec(spec))
opened = 0
for name in loader.libraries_by_name():
    try:
        opened += bool(loader.load_library(name).run)
    except RuntimeError as error:
        assert "libcuda.so.1" in str(error), error
print(f"the loader opens {opened} of {len(loader.libraries_by_name())}; any others need a driver")
"""

toolkit = choose(Engine.NVCC, None, releases.named(sys.argv[1])).toolkit
packages = sys.argv[2:] or ["cake_kda_det_train_kcp"]
root = fresh("libraries")
jobs = usable_cores()
for package in packages:
    shutil.copytree(next((corpus() / "flashinfer").rglob(package)), root / "flashinfer" / package)

# nvcc uses the same toolkit. Its wheels have no unversioned libcudart.so, so the runtime is linked by its path.
runtimes = []
for folder in toolkit.library_dirs:
    runtimes += folder.glob("libcudart.so*")
runtime = runtimes[0]
lines = [f"rule nvcc\n  command = {toolkit.nvcc} -shared $flags $in --cudart=none -Xlinker {runtime} -o $out"]
for path in manifests(root):
    manifest = json.loads(path.read_bytes())
    for entry in manifest["libraries"]:
        folders = [*(path.parent / folder for folder in manifest["common"]["include_dirs"]), *installed().include_dirs]
        flags = [*nvcc_flags(manifest, entry, toolkit.release), *(f"-I{folder}" for folder in folders)]
        sources = " ".join(str(path.parent / source) for source in entry["sources"])
        lines.append(f"build ninja-out/{len(lines)}.so: nvcc {sources}\n  flags = {shlex.join(flags)}")
(root / "build.ninja").write_text("\n".join(lines) + "\n")

command = [*KBUILD, "compile", "--emit", "so", "--cuda", toolkit.release, "-j", jobs]
timing = timed(command, root, {"KBUILD_CACHE_DIR": fresh("libraries-cache")})
print(f"{timing.seconds:.1f} s: {timing.output.splitlines()[-1]}", flush=True)
for package in packages:
    print(
        timed([sys.executable, "-c", OPEN_ALL, root / "flashinfer" / package / "cake_build.py"], root).output,
        end="",
        flush=True,
    )
report(f"cold, {len(lines) - 1} libraries", timing.seconds, "nvcc", timed(["ninja", f"-j{jobs}"], root).seconds)
