"""Times `check` on the whole corpus, beside the simple scan that a maintainer could write in ten minutes."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

from common import KBUILD, WORK, Timing, corpus, cpu_seconds, fresh, manifests, median_seconds, report, sample, timed


def baseline(root: Path) -> None:
    """Reads each source once, checks its digest, and searches it for a 256-bit access."""
    wide = re.compile(rb"(?:ld|st)\.global[\w.:]*\.(?:v8\.[bfsu]32|v4\.[bfsu]64)")
    for path in manifests(root):
        digests = {}
        for entry in json.loads(path.read_bytes())["libraries"]:
            digests.update(entry["sha256"])
        for name, digest in digests.items():
            content = (path.parent / name).read_bytes()
            if wide.search(content) and hashlib.sha256(content).hexdigest() == digest:
                print(name)
            elif hashlib.sha256(content).hexdigest() != digest:
                print(name, "has changed")


def check(root: Path, cache: Path, *paths: object) -> Timing:
    return timed([*KBUILD, "check", *paths], root, {"KBUILD_CACHE_DIR": cache}, ok=(0, 1))


def time_validation(root: Path) -> None:
    """Times the quick pass of `manifest/validate` beside jsonschema, including the time to import jsonschema."""

    def seconds_with(definition: str) -> float:
        script = (
            f"import json, sys; from kbuild.project.manifest import validate; {definition}; "
            "assert all(is_valid(json.load(open(path, 'rb'))) for path in sys.argv[1:])"
        )
        return cpu_seconds([sys.executable, "-c", script, *manifests(root)], root, fresh("check-cache"))

    quick_seconds = seconds_with("is_valid = validate.quick_test('cake-build-1')")
    jsonschema_seconds = seconds_with(
        "import jsonschema; is_valid = jsonschema.Draft202012Validator(validate.schema('cake-build-1')).is_valid"
    )
    report("validating the manifests", quick_seconds, "jsonschema", jsonschema_seconds)


def main() -> None:
    root = corpus()
    time_validation(root)
    baseline_seconds = median_seconds(3, lambda: timed([sys.executable, __file__, root], root))
    cache = fresh("check-cache")
    cold = check(root, cache)
    report("cold", cold.seconds, "baseline", baseline_seconds)
    print(f"  the largest process takes {cold.peak_mib:.0f} MiB; {cold.output.splitlines()[-1]}")
    report("warm", median_seconds(5, lambda: check(root, cache)), "baseline", baseline_seconds)

    source = next((root / "flashinfer/experimental/cake_kda_det_train_kcp/csrc").glob("*c811c1b5*kernel.cu"))
    original = shutil.copy(source, WORK / "original.cu")

    def edit_and_check() -> Timing:
        source.write_bytes(Path(original).read_bytes() + f"// {time.time()}\n".encode())
        return check(root, cache, source)

    try:
        report(
            "one source changed",
            median_seconds(5, edit_and_check),
            "import click",
            median_seconds(5, lambda: timed([sys.executable, "-c", "import click"], root)),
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
    if len(sys.argv) > 1:
        baseline(Path(sys.argv[1]))
    else:
        main()
