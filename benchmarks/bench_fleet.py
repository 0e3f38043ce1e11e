"""The shared cache beside sccache on one S3 server, and a Dask cluster beside a local build.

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
from common import KBUILD, SMALL, Timing, fresh, median, report, sample, timed

from kbuild.cuda import releases
from kbuild.nvcc.toolkits.choose import choose
from kbuild.nvcc.toolkits.engines import Engine

toolkit = choose(Engine.NVCC, None, releases.named(sys.argv[1])).toolkit
STAND_IN = """#!/bin/sh
case "$*" in *-cubin*) ;; *) exec {nvcc} "$@";; esac
for word; do case $word in -Xcompiler=-MD*) deps=${{word##*,}};; *.cu) source=$word;; esac; output=$word; done
echo "o: $source" > "$deps"; echo "$source" > "$output"
"""


def kbuild(root: Path, *options: object, **environment: object) -> Timing:
    command = [*KBUILD, "compile", "--cuda", toolkit.release, "--out", "out", *options]
    return timed(command, root, {"KBUILD_CACHE_DIR": fresh("fleet-cache"), **environment})


def remote() -> None:
    """Run it with 13.0: sccache 0.16 caches nothing with nvcc 13.4."""
    first = sample("first-machine", 100, SMALL, "sm_107a")

    def second() -> Path:
        return Path(shutil.copytree(first / "flashinfer", fresh("second-machine") / "flashinfer")).parent

    with servers.s3(Path(shutil.which("weed") or "weed"), fresh("s3")) as s3:
        ours = {**s3.environment, "KBUILD_REMOTE_CACHE": f"s3://{s3.bucket}/kbuild"}
        storage = {
            **s3.environment,
            "SCCACHE_BUCKET": s3.bucket,
            "SCCACHE_ENDPOINT": s3.endpoint,
            "SCCACHE_REGION": "us-east-1",
        }
        kbuild(first, **ours)
        print(" ", kbuild(second(), **ours).output.splitlines()[-1])
        seconds = median(3, lambda: kbuild(second(), **ours))
        for root in (first, second()):
            with peers.sccache(root, storage) as environment:
                theirs = peers.ninja(root, toolkit, 2, "sccache", environment).seconds
        report("100 entries from S3", seconds, "sccache", theirs)

        few = sample("few", 6, SMALL, "sm_107a")
        alone = kbuild(few).seconds
        with s3.stalled():
            print(f"stalled server: {kbuild(few, **ours).seconds - alone:+.1f} s")
    print(f"stopped server: {kbuild(few, **ours).seconds - alone:+.1f} s")


def cluster() -> None:
    root = sample("clustered", 40)
    local = kbuild(root, "-j", 2).seconds
    (root / "out").rename(root / "local")
    with servers.dask(fresh("dask"), workers=2) as running:
        report("40 entries on two workers", kbuild(root, "--cluster", running.address).seconds, "local", local)
    pairs = [(path, root / "local" / path.relative_to(root / "out")) for path in (root / "out").rglob("*.cubin")]
    print(f"  {sum(a.read_bytes() == b.read_bytes() for a, b in pairs)} of {len(pairs)} cubins are byte-identical")


def overhead(count: int = 5000) -> None:
    """The stand-in costs almost nothing, so all the time is overhead; the client's own share bounds the fleet."""
    import resource

    root = fresh("overhead")
    (root / "bin").mkdir()
    (root / "bin/nvcc").write_text(STAND_IN.format(nvcc=toolkit.nvcc))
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
    with servers.dask(fresh("dask"), workers=2, environment={"PATH": f"{root / 'bin'}:/usr/bin:/bin"}) as running:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = kbuild(root, "--nvcc", root / "bin/nvcc", "--cluster", running.address).seconds
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        scheduler = running.scheduler_seconds()
    client = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(
        f"cluster, ms a job: wall {seconds / count * 1000:.1f}, client CPU {client / count * 1000:.1f}, "
        f"scheduler CPU {scheduler / count * 1000:.1f}"
    )


{"remote": remote, "cluster": cluster, "overhead": overhead}[sys.argv[2]](*map(int, sys.argv[3:]))
