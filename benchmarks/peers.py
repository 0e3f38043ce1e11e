"""Builds a sample with ninja and nvcc, alone or behind ccache or sccache."""

from __future__ import annotations

import contextlib
import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from common import Timing, manifests, nvcc_flags, timed
from servers import free_port

from kbuild.nvcc.toolkits.toolkit import Toolkit


def kernels(root: Path, toolkit: Toolkit) -> Iterator[tuple[str, Path, list[str]]]:
    """Yields each entry's name, source and flags. Paths are relative, so that a cache can hit from another checkout."""
    for path in manifests(root):
        manifest = json.loads(path.read_bytes())
        folder = path.parent.relative_to(root)
        for entry in manifest["libraries"]:
            flags = nvcc_flags(manifest, entry, toolkit.release)
            flags += [f"-I{folder / include_dir}" for include_dir in manifest["common"]["include_dirs"]]
            yield entry["name"], folder / entry["sources"][0], flags


def ninja(
    root: Path, toolkit: Toolkit, jobs: int, launcher: str = "", environment: Mapping[str, object] = {}
) -> Timing:
    """Writes a build.ninja that compiles each entry to a cubin, and times its run."""
    # ccache caches a cubin only if -c is there too.
    mode = "-c -cubin" if launcher == "ccache" else "-cubin"
    lines = [f"rule nvcc\n  command = {launcher} {toolkit.nvcc} {mode} $flags -MD -MF $out.d $in -o $out"]
    lines.append("  depfile = $out.d\n  deps = gcc")
    for index, (name, source, flags) in enumerate(kernels(root, toolkit)):
        lines.append(f"build ninja-out/{index}-{name}.cubin: nvcc {source}\n  flags = {shlex.join(flags)}")
    (root / "build.ninja").write_text("\n".join(lines) + "\n")
    return timed(["ninja", f"-j{jobs}"], root, environment)


def ccache(root: Path, cache: Path) -> dict[str, object]:
    """Returns the environment that lets ccache share its results between checkouts."""
    return {"CCACHE_DIR": cache, "CCACHE_BASEDIR": root, "CCACHE_NOHASHDIR": 1, "CCACHE_DEPEND": 1}


@contextlib.contextmanager
def sccache(root: Path, storage: Mapping[str, object]) -> Iterator[dict[str, object]]:
    """Runs an sccache server and yields the environment for it. Prints the hits and the misses when it stops."""
    environment = {**storage, "SCCACHE_BASEDIRS": root, "SCCACHE_SERVER_PORT": free_port()}
    timed(["sccache", "--start-server"], root, environment)
    try:
        yield environment
    finally:
        statistics = timed(["sccache", "--stop-server"], root, environment).output
        totals = [line for line in statistics.splitlines() if line.startswith(("Cache hits  ", "Cache misses  "))]
        print("  sccache:", "; ".join(" ".join(line.split()) for line in totals))
