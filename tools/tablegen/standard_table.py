"""Measures which headers of the C++ library may declare each word, by the words that they preprocess to."""

from __future__ import annotations

import subprocess
from collections import defaultdict
from collections.abc import Sequence

from kbuild.cuda import headers
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.project.sources import text
from tablegen import common


def _words(header: str) -> set[str]:
    """A header that this host compiler lacks has none."""
    command = ["g++", "-std=c++20", "-E", "-P", "-x", "c++", "-"]
    done = subprocess.run(command, input=f"#include <{header}>\n", capture_output=True, text=True, check=False)
    return set() if done.returncode else {word for word in text.words(done.stdout) if word[0].islower()}


def generate(_: Sequence[Toolkit]) -> None:
    found = dict(zip(headers.STANDARD, common.in_parallel(_words, headers.STANDARD), strict=True))
    measured = [header for header, words in found.items() if words]
    groups = defaultdict(list)
    for word in sorted(set().union(*found.values())):
        bits = sum(1 << index for index, header in enumerate(measured) if word in found[header])
        groups[f"{bits:x}"].append(word)
    record = {"headers": " ".join(measured), "words": {bits: " ".join(words) for bits, words in groups.items()}}
    common.write_table("standard", record)
