"""Runs a release's C++ front end over its own headers.

Some releases' nvcc cannot be installed. The next newer nvcc reads their headers, with their version macros set.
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
    """Compiles probes against one release's headers."""

    def __init__(self, toolkit: Toolkit, toolkits: Sequence[Toolkit], libraries: Path | None = None) -> None:
        self.toolkit = toolkit
        self.release = toolkit.release
        candidates = [candidate for candidate in toolkits if candidate.nvcc and candidate.release >= toolkit.release]
        self.nvcc_toolkit = min(candidates, key=lambda candidate: candidate.release)
        self.libraries = libraries or downloads.library_headers(self.release)

    @functools.cached_property
    def shipped(self) -> dict[str, Path]:
        """Maps the name by which each header is included to its path."""
        # A conda prefix has a folder of other packages' headers, beside the toolkit's.
        top_folder = self.toolkit.root / "include"
        folders = [folder for folder in self.toolkit.include_dirs if folder != top_folder or (folder / "crt").is_dir()]
        paths = {}
        for folder in (*reversed(folders), self.libraries):
            for path in sorted(folder.rglob("*")):
                name = path.relative_to(folder).as_posix()
                if path.is_file() and not name.startswith("cccl/") and not _OPTIONAL.match(name):
                    paths[name] = path
        return paths

    @functools.cached_property
    def _roots(self) -> list[str]:
        folders = (*self.toolkit.include_dirs, *self.nvcc_toolkit.include_dirs, self.libraries)
        return sorted({os.path.realpath(folder) + os.sep for folder in folders}, key=len, reverse=True)

    def name_of(self, path: str) -> str | None:
        """Returns the name by which a file is included; None if it is not the toolkit's."""
        real = os.path.realpath(path)
        return next((real.removeprefix(root) for root in self._roots if real.startswith(root)), None)

    @property
    def has_complete_cccl(self) -> bool:
        """Tells whether CCCL is complete. One release's wheel lacks the headers that have no suffix."""
        return "cuda/std/type_traits" in self.shipped

    def has_target(self, target: str) -> bool:
        """Tells whether both the release and the nvcc that reads its headers have the target."""
        both = releases.only(self.release) | releases.only(self.nvcc_toolkit.release)
        return targets.available(target) & both == both

    def run(self, text: str, target: str, *flags: str, dialect: str = "17") -> subprocess.CompletedProcess[str]:
        """Runs nvcc on the text, as `probe.cu` in a temporary folder."""
        command = [str(self.nvcc_toolkit.nvcc), "-allow-unsupported-compiler", "-w", f"-std=c++{dialect}"]
        command += [targets.gencode(target), f"-I{self.libraries}"]
        if self.nvcc_toolkit is not self.toolkit:
            command += [f"-I{folder}" for folder in self.toolkit.include_dirs]
            parts = {"MAJOR": self.release.major, "MINOR": self.release.minor}
            version = ""
            for part, number in parts.items():
                version += f"#undef __CUDACC_VER_{part}__\n#define __CUDACC_VER_{part}__ {number}\n"
            text = f"{version}#line 1\n{text}"
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "probe.cu").write_text(text)
            return subprocess.run(
                [*command, *flags, "probe.cu"], cwd=scratch, capture_output=True, text=True, errors="replace"
            )
