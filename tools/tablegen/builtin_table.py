"""Measures how many arguments the compiler's built-in functions take. No header declares them."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kbuild.cuda import releases
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import common
from tablegen.frontend import FrontEnd

_NAME = re.compile(rb"(?<=\0)__nv_\w+(?=\0)")
_COUNTS = range(9)
# The probes' arguments have the wrong types, so only these errors say that the count is wrong.
_REFUSAL = re.compile(r'^probe-(\d+)\(\d+\): error: (?:too (?:few|many) arguments|identifier "\w+" is undefined)', re.M)
Call = tuple[str, int]


def _candidates(toolkits: Sequence[Toolkit]) -> list[str]:
    """Lists the strings that start with `__nv_` in any toolkit's cicc."""
    programs = (path for toolkit in toolkits for path in toolkit.root.glob("nvvm/bin/cicc"))
    return sorted({name.decode() for path in programs for name in _NAME.findall(path.read_bytes())})


def _refused(calls: Sequence[Call], front: FrontEnd) -> list[int]:
    """Returns the indexes of the calls whose name or number of arguments the front end refuses."""

    def ask() -> list[int]:
        # The last call always fails, which shows that the front end read that far.
        lines = [f"{name}({', '.join('0' * count)});" for name, count in (*calls, ("no_such_name", 0))]
        text = "".join(f'#line 1 "probe-{n}"\n__device__ void f{n}() {{ {line} }}\n' for n, line in enumerate(lines))
        stderr = front.run(text, "sm_90", "-ptx", "-Xcudafe=--error_limit=1000000").stderr
        refused = sorted(set(map(int, _REFUSAL.findall(stderr))))
        if len(calls) not in refused:
            raise RuntimeError(f"CUDA {front.release} stopped before the last probe:\n{stderr[-2000:]}")
        return refused[:-1]

    return common.saved(front.toolkit, ["built-ins", calls], ask)


def generate(toolkits: Sequence[Toolkit]) -> None:
    """Writes the releases that take each number of arguments, where only some releases with the function do."""
    names = _candidates(toolkits)
    calls = [(name, count) for name in names for count in _COUNTS]
    with tempfile.TemporaryDirectory() as no_libraries:
        fronts = [FrontEnd(toolkit, toolkits, Path(no_libraries)) for toolkit in toolkits]
        refusals = common.in_parallel(functools.partial(_refused, calls), fronts)
    taken_on = dict.fromkeys(calls, releases.set_of(front.release for front in fronts))
    for front, refused in zip(fronts, refusals, strict=True):
        for index in refused:
            taken_on[calls[index]] -= releases.only(front.release)
    table = {}
    for name in names:
        known_on = releases.union(taken_on[name, count] for count in _COUNTS)
        for count in _COUNTS:
            if taken_on[name, count] and taken_on[name, count] != known_on:
                table[f"{name}/{count}"] = releases.encode(taken_on[name, count])
    common.write_table("builtins", table)
