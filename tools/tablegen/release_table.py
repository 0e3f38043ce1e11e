"""Measures each release's highest PTX ISA version, and its targets."""

from __future__ import annotations

import re
import subprocess
from collections import defaultdict
from collections.abc import Sequence

from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen.common import write_table
from tablegen.oracle import Ptxas, header

_EMPTY_KERNEL = ".visible .entry k() { ret; }\n"


def _highest_isa(ptxas: Ptxas) -> Release:
    """Reads the highest PTX ISA version from the error that ptxas gives for a version that is too high."""
    stderr = ptxas.run(header("99.9", "sm_80") + _EMPTY_KERNEL, "sm_80")[1]
    return releases.named(re.findall(r"current version is '(\d+\.\d+)'", stderr)[0])


def _accepts(ptxas: Ptxas, isa: Release, target: str) -> bool:
    return ptxas.run(header(isa, target) + _EMPTY_KERNEL, target)[0]


def generate(toolkits: Sequence[Toolkit]) -> None:
    assemblers = [Ptxas(toolkit) for toolkit in toolkits]
    isa = {ptxas.release: _highest_isa(ptxas) for ptxas in assemblers}
    record = {"ptx_isa": {str(release): str(version) for release, version in isa.items()}}
    # `releases.encode`, below, reads the list of releases from this table.
    write_table("releases", {**record, "targets": {}})

    assemblers_with = defaultdict(list)
    for ptxas in assemblers:
        usage = subprocess.run([ptxas.program, "--help"], capture_output=True, text=True, check=True).stdout
        for target in set(re.findall(r"'(sm_\d+[af]?)'", usage)):
            if _accepts(ptxas, isa[ptxas.release], target):
                assemblers_with[target].append(ptxas)
    versions = [Release(major, minor) for major in range(3, max(isa.values()).major + 1) for minor in range(10)]
    targets = {}
    for target in sorted(assemblers_with, key=lambda name: (int(name[3:].rstrip("af")), name)):
        available = releases.set_of(ptxas.release for ptxas in assemblers_with[target])
        newest = assemblers_with[target][-1]
        oldest_isa = next(version for version in versions if _accepts(newest, version, target))
        targets[target] = {"releases": releases.encode(available), "ptx_isa": str(oldest_isa)}
    write_table("releases", {**record, "targets": targets})
