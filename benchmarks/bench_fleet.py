"""Times the shared cache beside sccache on one S3 server, and a Dask cluster beside a local build.

usage: bench_fleet.py X.Y remote | cluster | overhead [JOBS]
"""

from __future__ import annotations

import json
import shutil
import sys
import time
from pathlib import Path

import peers
import servers
from common import KBUILD, SMALL, Timing, children_cpu_seconds, fresh, median_seconds, report, sample, timed

from kbuild.cuda import releases
from kbuild.nvcc.toolkits.choose import choose
from kbuild.nvcc.toolkits.engines import Engine

toolkit = choose(Engine.NVCC, None, releases.named(sys.argv[1])).toolkit
FAKE_NVCC = """#!/bin/sh
case "$*" in *-cubin*) ;; *) exec {nvcc} "$@";; esac
for word; do
    case $previous in -MF) depfile=$word;; -o) output=$word;; esac
    case $word in *.cu) source=$word;; esac
    previous=$word
done
echo "o: $source" > "$depfile"
echo "$source" > "$output"
"""


def kbuild(root: Path, *options: object, **environment: object) -> Timing:
    command = [*KBUILD, "compile", "--cuda", toolkit.release, "--out", "out", *options]
    return timed(command, root, {"KBUILD_CACHE_DIR": fresh("fleet-cache"), **environment})


def time_remote_cache() -> None:
    """Times a second machine's build from S3, and what a stalled or stopped server costs.

    Run it with CUDA 13.0, because sccache 0.16 caches nothing with nvcc 13.4.
    """
    first = sample("first-machine", 100, SMALL, "sm_107a")

    def second_checkout() -> Path:
        return Path(shutil.copytree(first / "flashinfer", fresh("second-machine") / "flashinfer")).parent

    with servers.s3(Path(shutil.which("weed") or "weed"), fresh("s3")) as s3:
        remote_cache = {**s3.environment, "KBUILD_REMOTE_CACHE": f"s3://{s3.bucket}/kbuild"}
        storage = {
            **s3.environment,
            "SCCACHE_BUCKET": s3.bucket,
            "SCCACHE_ENDPOINT": s3.endpoint,
            "SCCACHE_REGION": "us-east-1",
        }
        kbuild(first, **remote_cache)
        print(" ", kbuild(second_checkout(), **remote_cache).output.splitlines()[-1])
        seconds = median_seconds(3, lambda: kbuild(second_checkout(), **remote_cache))
        for root in (first, second_checkout()):
            with peers.sccache(root, storage) as environment:
                sccache_seconds = peers.ninja(root, toolkit, 2, "sccache", environment).seconds
        report("100 entries from S3", seconds, "sccache", sccache_seconds)

        small_tree = sample("few", 6, SMALL, "sm_107a")
        local_seconds = kbuild(small_tree).seconds
        with s3.stalled():
            print(f"stalled server: {kbuild(small_tree, **remote_cache).seconds - local_seconds:+.1f} s")
    print(f"stopped server: {kbuild(small_tree, **remote_cache).seconds - local_seconds:+.1f} s")


def time_cluster() -> None:
    """Times a build on two Dask workers beside a local one, and compares their cubins."""
    root = sample("clustered", 40)
    local = kbuild(root, "-j", 2).seconds
    (root / "out").rename(root / "local")
    with servers.dask(fresh("dask"), workers=2) as cluster:
        report("40 entries on two workers", kbuild(root, "--cluster", cluster.address).seconds, "local", local)
    pairs = [(path, root / "local" / path.relative_to(root / "out")) for path in (root / "out").rglob("*.cubin")]
    identical_count = sum(remote_path.read_bytes() == local_path.read_bytes() for remote_path, local_path in pairs)
    print(f"  {identical_count} of {len(pairs)} cubins are byte-identical")


def time_overhead(count: int = 5000) -> None:
    """Measures the overhead of a job, with a fake nvcc that costs almost nothing.

    The client's share of that overhead limits how many workers one client can keep busy.
    """
    root = fresh("overhead")
    (root / "bin").mkdir()
    (root / "bin/nvcc").write_text(FAKE_NVCC.format(nvcc=toolkit.nvcc))
    (root / "bin/nvcc").chmod(0o755)
    kernels = [
        {"name": f"k{n}", "sources": [f"k{n}.cu"], "targets": ["sm_90"], "min_cuda": "11.8"} for n in range(count)
    ]
    for kernel in kernels:
        (root / kernel["sources"][0]).write_text(f"__global__ void {kernel['name']}() {{}}\n")
    (root / "build.json").write_text(json.dumps({"schema": "kbuild/1", "kernels": kernels}))
    time.sleep(2)
    print(
        f"local: {kbuild(root, '--nvcc', root / 'bin/nvcc').seconds / count * 1000:.1f} ms of wall time a job",
        flush=True,
    )
    with servers.dask(fresh("dask"), workers=2, environment={"PATH": f"{root / 'bin'}:/usr/bin:/bin"}) as cluster:
        before = children_cpu_seconds()
        seconds = kbuild(root, "--nvcc", root / "bin/nvcc", "--cluster", cluster.address).seconds
        client = children_cpu_seconds() - before
        scheduler = cluster.scheduler_seconds()
    print(
        f"cluster, ms a job: wall {seconds / count * 1000:.1f}, client CPU {client / count * 1000:.1f}, "
        f"scheduler CPU {scheduler / count * 1000:.1f}"
    )


COMMANDS = {"remote": time_remote_cache, "cluster": time_cluster, "overhead": time_overhead}
COMMANDS[sys.argv[2]](*map(int, sys.argv[3:]))
