"""`check` on the whole corpus, beside the scan that a maintainer would write in ten minutes."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

from common import KBUILD, WORK, Timing, corpus, cpu_seconds, fresh, manifests, median, report, sample, timed


def baseline(root: Path) -> None:
    """Reads each source once, checks its digest, and searches it for a 256-bit access."""
    wide = re.compile(rb"(?:ld|st)\.global[\w.:]*\.(?:v8\.[bfsu]32|v4\.[bfsu]64)")
    for path in manifests(root):
        entries = json.loads(path.read_bytes())["libraries"]
        for name, digest in {name: digest for entry in entries for name, digest in entry["sha256"].items()}.items():
            content = (path.parent / name).read_bytes()
            if wide.search(content) and hashlib.sha256(content).hexdigest() == digest:
                print(name)
            elif hashlib.sha256(content).hexdigest() != digest:
                print(name, "has changed")


def check(root: Path, cache: Path, *paths: object) -> Timing:
    return timed([*KBUILD, "check", *paths], root, {"KBUILD_CACHE_DIR": cache}, ok=(0, 1))


def validation(root: Path) -> None:
    """Times what `manifest/validate` spares by its own quick pass, jsonschema's import included."""
    start = "import json, sys; from kbuild.project.manifest import validate; "
    loop = "; assert all(is_valid(json.load(open(path, 'rb'))) for path in sys.argv[1:])"
    ours = "is_valid = validate.quick_test('cake-build-1')"
    theirs = "import jsonschema; is_valid = jsonschema.Draft202012Validator(validate.schema('cake-build-1')).is_valid"
    quick, general = (
        cpu_seconds([sys.executable, "-c", start + way + loop, *manifests(root)], root, fresh("check-cache"))
        for way in (ours, theirs)
    )
    report("validating the manifests", quick, "jsonschema", general)


def main() -> None:
    root = corpus()
    validation(root)
    scan = median(3, lambda: timed([sys.executable, __file__, root], root))
    cold = check(root, cache := fresh("check-cache"))
    report("cold", cold.seconds, "baseline", scan)
    print(f"  the largest process takes {cold.peak_mib:.0f} MiB; {cold.output.splitlines()[-1]}")
    report("warm", median(5, lambda: check(root, cache)), "baseline", scan)

    source = next((root / "flashinfer/experimental/cake_kda_det_train_kcp/csrc").glob("*c811c1b5*kernel.cu"))
    original = shutil.copy(source, WORK / "original.cu")

    def edited() -> Timing:
        source.write_bytes(Path(original).read_bytes() + f"// {time.time()}\n".encode())
        return check(root, cache, source)

    try:
        report(
            "one source changed",
            median(5, edited),
            "import click",
            median(5, lambda: timed([sys.executable, "-c", "import click"], root)),
        )
    finally:
        shutil.copy(original, source)
    report(
        "ten times the entries",
        cold.seconds,
        "a tenth of them",
        check(sample("tenth", 494), fresh("check-cache")).seconds,
    )


if __name__ == "__main__":
    baseline(Path(sys.argv[1])) if sys.argv[1:] else main()
