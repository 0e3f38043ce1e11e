"""The types of kernels' parameters. PTX has them, and a cubin keeps only their sizes."""

from __future__ import annotations

import re

from kbuild.system import encoding

_COMMENT = re.compile(rb"//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_ENTRY = re.compile(rb"\.entry\s+([\w$%]+)\s*(?:\(([^()]*)\))?")
_TYPE = re.compile(r"\.([bsuf]\d+)\b")
AGGREGATE = "bytes"


def _type(declaration: str) -> str:
    found = _TYPE.search(declaration)
    return found[1] if found and "[" not in declaration else AGGREGATE


def of_ptx(module: bytes) -> str:
    """A line for each kernel: its symbol, and then a word such as f32 for each parameter."""
    lines = []
    for symbol, listed in _ENTRY.findall(_COMMENT.sub(b"", module)):
        declarations = filter(str.strip, encoding.to_text(listed).split(","))
        lines.append(" ".join([symbol.decode(), *map(_type, declarations)]))
    return "\n".join(lines)


def parse(text: str) -> dict[str, list[str]]:
    return {words[0]: words[1:] for words in map(str.split, text.splitlines()) if words}
