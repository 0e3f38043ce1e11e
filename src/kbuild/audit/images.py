"""Makes an image of a cubin's or of PTX's bytes."""

from __future__ import annotations

import re
import struct

from kbuild.audit.cubin import Cubin
from kbuild.audit.model import DamagedError, Image
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Code, Kind
from kbuild.cuda.targets import Target

_VERSION = re.compile(rb"^[ \t]*\.version[ \t]+(\d{1,2})\.(\d{1,2})\b", re.M)
_TARGET = re.compile(rb"\.target[ \t]+sm_(\d{2,3})([af]?)\b")
_ENTRY = re.compile(rb"\.entry\s+([\w$%]+)")
_COMMENT = re.compile(rb"//[^\n]*")


def of_cubin(content: bytes, *, with_symbols: bool, with_resources: bool) -> tuple[Image, tuple[str, ...]]:
    try:
        cubin = Cubin(content)
        target, release = cubin.identity()
        kernels = tuple(cubin.kernels(release)) if with_resources else ()
        symbols = [one.symbol for one in kernels] if with_resources or not with_symbols else cubin.entries().values()
    except (struct.error, OverflowError):
        raise DamagedError("a cubin is cut short or corrupt") from None
    return Image(Code(Kind.CUBIN, target, release), len(content), kernels), tuple(symbols)


def of_ptx(content: bytes) -> tuple[Image, tuple[str, ...]]:
    text = _COMMENT.sub(b"", content)
    if not (version := _VERSION.search(text)) or not (target := _TARGET.search(text, version.end())):
        raise DamagedError("some PTX has no version or no target")
    if text.count(b"{") != text.count(b"}") or text.rfind(b".entry") > max(map(text.rfind, (b"}", b";"))):
        raise DamagedError("some PTX is cut short")
    code = Code(Kind.PTX, Target(int(target[1]), target[2].decode()), Release(int(version[1]), int(version[2])))
    return Image(code, len(content)), tuple(name.decode() for name in _ENTRY.findall(text))
