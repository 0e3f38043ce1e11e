"""Runs a release's C++ front end over its own headers.

Some releases have no nvcc to be had. For those, the nearest nvcc reads their headers under their version.
"""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kbuild.cuda import releases, targets
from kbuild.toolchain.toolkit import Toolkit


class FrontEnd:
    def __init__(self, toolkit: Toolkit, toolkits: Sequence[Toolkit]) -> None:
        self.toolkit = toolkit
        self.release = toolkit.release
        lenders = [other for other in toolkits if other.nvcc and other.release >= toolkit.release]
        self.lender = min(lenders, key=lambda other: other.release)

    def has_target(self, target: str) -> bool:
        both = releases.only(self.release) | releases.only(self.lender.release)
        return targets.available(target) & both == both

    def run(self, text: str, target: str, *flags: str) -> subprocess.CompletedProcess[str]:
        command = [str(self.lender.nvcc), "-allow-unsupported-compiler", "-w", "-std=c++17", targets.gencode(target)]
        if self.lender is not self.toolkit:
            command += [f"-I{folder}" for folder in self.toolkit.include_dirs]
            parts = {"MAJOR": self.release.major, "MINOR": self.release.minor}
            text = (
                "".join(f"#undef __CUDACC_VER_{p}__\n#define __CUDACC_VER_{p}__ {n}\n" for p, n in parts.items()) + text
            )
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "probe.cu").write_text(text)
            return subprocess.run(
                [*command, *flags, "probe.cu"], cwd=scratch, capture_output=True, text=True, errors="replace"
            )
