"""Runs a release's C++ front end over its own headers.

Some releases have no nvcc to be had. For those, the nearest nvcc reads their headers under their version.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kbuild.cuda import releases, targets
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import downloads

# Parts of the compiler's own packages, which only some ways of installing it bring.
_OPTIONAL = re.compile(r"nvvm|nvPTX|fatbinary|CL/|.*__init__|.*\.(?:txt|cmake|in|md)$|.*LICENSE")


class FrontEnd:
    def __init__(self, toolkit: Toolkit, toolkits: Sequence[Toolkit], libraries: Path | None = None) -> None:
        self.toolkit = toolkit
        self.release = toolkit.release
        lenders = [other for other in toolkits if other.nvcc and other.release >= toolkit.release]
        self.lender = min(lenders, key=lambda other: other.release)
        self.libraries = libraries or downloads.library_headers(self.release)

    @functools.cached_property
    def shipped(self) -> dict[str, Path]:
        """Each header, by the name that `#include` knows it by."""
        # A conda prefix has a folder of other packages' headers, beside the toolkit's.
        folders = [d for d in self.toolkit.include_dirs if d != self.toolkit.root / "include" or (d / "crt").is_dir()]
        found = {
            path.relative_to(folder).as_posix(): path
            for folder in (*reversed(folders), self.libraries)
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        }
        return {
            name: path for name, path in found.items() if not name.startswith("cccl/") and not _OPTIONAL.match(name)
        }

    @functools.cached_property
    def _roots(self) -> list[str]:
        folders = (*self.toolkit.include_dirs, *self.lender.include_dirs, self.libraries)
        return sorted({os.path.realpath(folder) + os.sep for folder in folders}, key=len, reverse=True)

    def name_of(self, path: str) -> str | None:
        """Returns the name by which a file is included; None if it is not the toolkit's."""
        real = os.path.realpath(path)
        return next((real.removeprefix(root) for root in self._roots if real.startswith(root)), None)

    @property
    def has_whole_cccl(self) -> bool:
        """One release's CCCL wheel lacks the headers that have no suffix."""
        return "cuda/std/type_traits" in self.shipped

    def has_target(self, target: str) -> bool:
        both = releases.only(self.release) | releases.only(self.lender.release)
        return targets.available(target) & both == both

    def run(self, text: str, target: str, *flags: str, dialect: str = "17") -> subprocess.CompletedProcess[str]:
        command = [str(self.lender.nvcc), "-allow-unsupported-compiler", "-w", f"-std=c++{dialect}"]
        command += [targets.gencode(target), f"-I{self.libraries}"]
        if self.lender is not self.toolkit:
            command += [f"-I{folder}" for folder in self.toolkit.include_dirs]
            parts = {"MAJOR": self.release.major, "MINOR": self.release.minor}
            version = "".join(f"#undef __CUDACC_VER_{p}__\n#define __CUDACC_VER_{p}__ {n}\n" for p, n in parts.items())
            text = f"{version}#line 1\n{text}"
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "probe.cu").write_text(text)
            return subprocess.run(
                [*command, *flags, "probe.cu"], cwd=scratch, capture_output=True, text=True, errors="replace"
            )
