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
    """Returns the words of the preprocessed header that start in lower case; none if g++ lacks the header."""
    command = ["g++", "-std=c++20", "-E", "-P", "-x", "c++", "-"]
    process = subprocess.run(command, input=f"#include <{header}>\n", capture_output=True, text=True, check=False)
    return set() if process.returncode else {word for word in text.words(process.stdout) if word[0].islower()}


def generate(_: Sequence[Toolkit]) -> None:
    words_by_header = dict(zip(headers.STANDARD, common.in_parallel(_words, headers.STANDARD), strict=True))
    measured = [header for header, words in words_by_header.items() if words]
    groups = defaultdict(list)
    for word in sorted(set().union(*words_by_header.values())):
        bits = sum(1 << index for index, header in enumerate(measured) if word in words_by_header[header])
        groups[f"{bits:x}"].append(word)
    record = {"headers": " ".join(measured), "words": {bits: " ".join(words) for bits, words in groups.items()}}
    common.write_table("standard", record)
