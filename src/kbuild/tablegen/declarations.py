"""Reads candidate names out of a toolkit's preprocessed headers, and has its compiler judge them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from kbuild.analysis import asm, source
from kbuild.analysis.structure import Definition, Structure
from kbuild.cuda import types
from kbuild.tablegen import bench
from kbuild.tablegen.frontend import FrontEnd
from kbuild.tablegen.header_table import shipped_by

_CORE = """cuda.h cuda_fp16.h cuda_bf16.h cuda_fp8.h cuda_fp6.h cuda_fp4.h cuda_tf32.h mma.h cuda_pipeline_primitives.h
    cuda_awbarrier_primitives.h math_constants.h cooperative_groups.h cooperative_groups/reduce.h
    cooperative_groups/scan.h cooperative_groups/memcpy_async.h cudaTypedefs.h"""
_CCCL = re.compile(r"cub/cub\.cuh|cuda/(?:std/)?[a-z_]+|thrust/(?:iterator/)?\w+\.h")
_ROOTS = {"core": ("cooperative_groups", "nvcuda"), "cccl": ("cub", "thrust", "cuda")}
_INLINE_NAMESPACE = re.compile(r"extern|__v?\d+|(?:CUB|THRUST|_V)_\d\w*|__version_bump\w*")
_LINE_MARK = re.compile(r'^# \d+ "([^"]*)".*', re.M)


def umbrella(front: FrontEnd, part: str, target: str) -> str:
    """A source that includes as much of this part of the toolkit as can be included together."""
    shipped = shipped_by(front.toolkit)
    wanted = _CORE.split() if part == "core" else sorted(filter(_CCCL.fullmatch, shipped)) if part == "cccl" else []
    lines = [f"#include <{name}>" for name in wanted if name in shipped]

    def prune() -> str:
        while (said := front.run("\n".join(lines) + "\n", target, "-E", "-o", "/dev/null")).returncode:
            blamed = re.findall(r"probe\.cu:(\d+)", said.stderr[: said.stderr.find("error")])
            del lines[int(blamed[-1]) - 1]
        return "\n".join(lines) + "\n"

    return bench.saved(front.toolkit, ["umbrella", lines[:], target], prune)


def _own_text(preprocessed: str) -> str:
    """The parts that come from the toolkit, and not from the host's headers."""
    parts = _LINE_MARK.split(preprocessed)
    return "".join(text for path, text in zip(parts[1::2], parts[2::2], strict=True) if not path.startswith("/usr/"))


def _public_name(definition: Definition, part: str) -> str | None:
    scope = [name for name in definition.scope if not _INLINE_NAMESPACE.fullmatch(name)]
    if definition.head == "static constexpr int":
        scope = scope[:-1]
    if definition.owner or not re.fullmatch(r"\w+", definition.name) or definition.kind == "statement":
        return None
    if not scope:
        return definition.name if part != "cccl" else None
    hidden = any(
        name.startswith(("_", "detail", "cuda_cub", "internal")) or not name for name in (*scope, definition.name)
    )
    return "::".join((*scope, definition.name)) if scope[0] in _ROOTS.get(part, ()) and not hidden else None


def _parameter_types(function: Definition) -> str:
    spelled = (types.without_qualifiers(parameter.type) for parameter in function.parameters)
    return ",".join((types.built_in(kind.rstrip("*")) or "?") + "*" * kind.count("*") for kind in spelled)


def _statements(text: str, function: Definition) -> list[tuple[str, dict[str, str]]]:
    blocks = (block for block in asm.find(text, function.body, function.end) if block.complete)
    return [(asm.template(block.literals), asm.widths(asm.operands(text, block))) for block in blocks]


def survey(front: FrontEnd, part: str, target: str) -> dict[str, Any]:
    """Candidate names and members, the device functions' overloads, and the PTX in each overload."""
    includes = umbrella(front, part, target)

    def ask() -> dict[str, Any]:
        text = source.clean(_own_text(front.run(includes, target, "-E").stdout).encode().decode("latin-1"))
        text = re.sub(r"__attribute__\(\(device\)\)", "__device__", text)
        names, overloads, wrappers = set(), set(), []
        for definition in Structure(text).definitions:
            name = _public_name(definition, part)
            owner = definition.owner
            if name and definition.kind in ("function", "prototype") and "__device__" in definition.specifiers:
                if part != "cccl" and "::" not in name:
                    overloads.add(f"{name}({_parameter_types(definition)})")
                if part == "core" and definition.kind == "function":
                    wrappers.append((name, len(definition.parameters), _statements(text, definition)))
            if part == "core" and owner and not owner.owner and definition.kind == "variable":
                is_api = owner.name.lower().startswith("cu") and definition.head != "static constexpr int"
                name = f"{owner.name}.{definition.name}" if is_api else None
            names.add(name)
        return {"names": sorted(filter(None, names)), "overloads": sorted(overloads), "wrappers": wrappers}

    return bench.saved(front.toolkit, ["survey", 1 if part == "cccl" else 2, includes, target], ask)


def ptx_wrappers(front: FrontEnd) -> list[tuple[str, int, list[tuple[str, dict[str, str]]]]]:
    """The overloads of `cuda::ptx`, read with every target's branch left in."""
    found = []
    for path in (path for folder in front.toolkit.include_dirs for path in folder.glob("cuda/**/*.h")):
        if "ptx" in path.as_posix().rpartition("/cuda/")[2]:
            text = source.clean(path.read_bytes().decode("latin-1"))
            for function in Structure(text).definitions:
                if function.kind == "function" and not function.name.startswith("_") and not function.owner:
                    # The branches of one overload are alternatives, so each counts as an overload of its own.
                    blocks = [[block] for block in _statements(text, function)] or [[]]
                    found += [(f"cuda::ptx::{function.name}", len(function.parameters), one) for one in blocks]
    return found


def _probe(name: str, number: int) -> str:
    if "." in name:
        record, member = name.split(".")
        return f"using probe{number} = decltype(static_cast<{record}*>(nullptr)->{member});"
    return f"namespace probe{number} {{ using ::{name}; }}"


def existing(front: FrontEnd, part: str, target: str, candidates: Sequence[str]) -> Iterable[str]:
    """The candidates that this release declares, or defines as macros."""
    includes = umbrella(front, part, target)

    def ask() -> list[str]:
        lines = []
        for number, name in enumerate(candidates):
            guard = "1" if re.search(r"[.:]", name) else f"!defined({name})"
            lines.append(f'#if {guard}\n#line {number + 1} "candidates"\n{_probe(name, number)}\n#endif\n')
        end = f'#line {len(candidates) + 1} "candidates"\n{_probe("no_such_name", -1).replace("-1", "")}\n'
        said = front.run(includes + "".join(lines) + end, target, "-ptx", "-Xcudafe=--error_limit=1000000").stderr
        rejected = {int(line) - 1 for line in re.findall(r"^candidates\((\d+)\): error", said, re.M)}
        if len(candidates) not in rejected:
            raise RuntimeError(f"CUDA {front.release} stopped before the last probe of {part}:\n{said[-2000:]}")
        return [name for number, name in enumerate(candidates) if number not in rejected]

    return bench.saved(front.toolkit, ["existing", includes, target, candidates], ask)
