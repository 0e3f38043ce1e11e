"""Reads the types of kernels' parameters from PTX. A cubin keeps only their sizes."""

from __future__ import annotations

import re

from kbuild.system import encoding

_COMMENT = re.compile(rb"//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_ENTRY = re.compile(rb"\.entry\s+([\w$%]+)\s*(?:\(([^()]*)\))?")
_TYPE = re.compile(r"\.([bsuf]\d+)\b")
AGGREGATE = "bytes"


def _parameter_type(declaration: str) -> str:
    match = _TYPE.search(declaration)
    return match[1] if match and "[" not in declaration else AGGREGATE


def from_ptx(module: bytes) -> str:
    """Returns a line for each kernel: its symbol, and then a word such as f32 for each parameter."""
    lines = []
    for symbol, parameters in _ENTRY.findall(_COMMENT.sub(b"", module)):
        declarations = filter(str.strip, encoding.to_text(parameters).split(","))
        lines.append(" ".join([symbol.decode(), *map(_parameter_type, declarations)]))
    return "\n".join(lines)


def parse(text: str) -> dict[str, list[str]]:
    """Maps each kernel's symbol to its parameters' types, given the text that `from_ptx` returns."""
    return {words[0]: words[1:] for words in map(str.split, text.splitlines()) if words}
